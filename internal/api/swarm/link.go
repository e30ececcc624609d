package swarm

import (
	"cmp"
	"context"
	"math/big"
	"slices"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// link is what the doors of one Bee node share. It outlives configs, so that a
// purchase which entered before a reload is still followed after it.
//
// The pool passes nothing on by which a purchase could be known again. So the link
// compares what callers have ordered with what arrives at the wallet door. Orders
// that are alike cannot be told apart, but they cost the same, so it is enough that
// each attempt at the wallet door explains one order, and that none is left over
// when a charge is given back.
type link struct {
	node *node

	mu sync.Mutex
	// open holds the orders that the pool has not answered yet, oldest first.
	open []*expected
}

// expected is an order that was admitted at the front door.
type expected struct {
	order
	id string
	// decided is closed once the wallet door has admitted or refused the order, or it has ended.
	decided chan struct{}

	// The rest is guarded by the link.
	isDecided, arrived, ended bool
	// attempts holds those for the same depth or batch that arrived while it was open.
	attempts []*attempt
}

// attempt is a request that arrived at the wallet door.
type attempt struct {
	// fits holds the orders that would lead to this very request, and orderedBy the
	// one that most likely did.
	fits      []*expected
	orderedBy *expected

	// The rest is guarded by the link. An attempt is taken once it explains an order.
	fate
	taken bool
}

// fate is what is known of an attempt.
type fate struct {
	outcome budget.Outcome
	// why is set if the outcome is Refunded.
	why       *refusal.Refusal
	amount    *big.Int
	depth     int
	batch, tx string
}

func (e *expected) decide() {
	if !e.isDecided {
		e.isDecided = true
		close(e.decided)
	}
}

// expect opens an order. If inTurn, it first waits a moment for the orders before
// it to reach the wallet door, so that each gives its own id to the entry there.
func (l *link) expect(ctx context.Context, o order, id string, inTurn bool) *expected {
	ctx, cancel := context.WithTimeout(ctx, budget.Patience)
	defer cancel()
	l.mu.Lock()
	defer l.mu.Unlock()
	for inTurn && ctx.Err() == nil {
		i := slices.IndexFunc(l.open, func(e *expected) bool { return !e.isDecided })
		if i < 0 {
			break
		}
		before := l.open[i].decided
		l.mu.Unlock()
		select {
		case <-before:
		case <-ctx.Done():
		}
		l.mu.Lock()
	}
	e := &expected{order: o, id: id, decided: make(chan struct{})}
	l.open = append(l.open, e)
	return e
}

// sameTarget reports whether Bee's order buys the depth, or tops up the batch, that e is for.
func (e *expected) sameTarget(bee *order) bool {
	return e.op == opBuy && bee.op == opBeeBuy && e.depth == bee.depth ||
		e.op == opExtend && bee.op == opBeeTopUp && e.batch == bee.batch
}

// announce tells the open orders of a request at the wallet door.
func (l *link) announce(ctx context.Context, bee order) *attempt {
	fits := func(e *expected) bool { return e.comesTo(bee.amount, e.rate) }
	if l.unexplained(&bee, fits) {
		// It is the pool's own purchase, or the price has changed since the quote.
		ctx, cancel := context.WithTimeout(ctx, budget.Patience)
		defer cancel()
		now, err := l.node.askRate(ctx, time.Now())
		fits = func(e *expected) bool {
			return e.comesTo(bee.amount, e.rate) || e.comesTo(bee.amount, now) || err != nil && e.hours != nil
		}
	}
	a := &attempt{fate: fate{outcome: budget.Pending, amount: bee.amount}}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.open {
		if !e.sameTarget(&bee) {
			continue
		}
		if e.attempts = append(e.attempts, a); !fits(e) {
			continue
		}
		if a.fits = append(a.fits, e); a.orderedBy == nil && !e.arrived {
			a.orderedBy, e.arrived = e, true
		}
	}
	return a
}

// unexplained reports whether no awaited order fits Bee's, though one might at another price.
func (l *link) unexplained(bee *order, fits func(*expected) bool) (might bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.open {
		if !e.arrived && e.sameTarget(bee) {
			if fits(e) {
				return false
			}
			might = might || e.hours != nil
		}
	}
	return might
}

// record notes what the wallet door or Bee did with an attempt.
func (l *link) record(a *attempt, f fate) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f.amount = a.amount
	if a.fate = f; a.orderedBy != nil {
		a.orderedBy.decide()
	}
}

// resolve ends an order, given the pool's status, the outcome that its answer shows
// and the batch that it names. It returns the fate of the attempt that explains it.
func (l *link) resolve(e *expected, status int, outcome budget.Outcome, batch string) (_ fate, found bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open = slices.DeleteFunc(l.open, func(open *expected) bool { return open == e })
	e.ended = true
	e.decide()
	var a *attempt
	switch outcome {
	case budget.Kept:
		a = e.bought(batch)
	case budget.Refunded: // later pools pass the status of a refusal on
		a = e.first(func(a *attempt) bool { return a.why != nil && a.why.Status == status })
	default:
		a = e.failed(status != 0)
	}
	e.attempts = nil
	if a == nil {
		return fate{}, false
	}
	a.taken = true
	return a.fate, true
}

// bought returns the attempt that best explains a success.
func (e *expected) bought(batch string) (best *attempt) {
	bestProof := 0
	for _, a := range e.attempts {
		if a.taken || a.outcome == budget.Refunded || a.batch != "" && batch != "" && a.batch != batch {
			continue
		}
		proof := 0
		if a.outcome == budget.Kept && a.batch == batch {
			proof += 2
		}
		if slices.Contains(a.fits, e) {
			proof++
		}
		if proof > bestProof {
			best, bestProof = a, proof
		}
	}
	return best
}

// failed returns the attempt that best explains a failure. A refusal explains none
// until the pool has answered, because it may still be on its way to the wallet door.
func (e *expected) failed(answered bool) *attempt {
	return cmp.Or(
		e.first(func(a *attempt) bool { return a.outcome == budget.Uncertain && a.orderedBy == e }),
		e.leftOver(),
		e.first(func(a *attempt) bool { return a.outcome == budget.Refunded && answered }),
		e.first(func(a *attempt) bool { return a.outcome == budget.Uncertain }),
	)
}

// leftOver returns an attempt that fits e and was let through, and that no other
// open order can answer for. Successes are handed out first, as they are least likely e's.
func (e *expected) leftOver() *attempt {
	answering := map[*expected]bool{}
	for _, outcome := range [...]budget.Outcome{budget.Kept, budget.Pending, budget.Uncertain} {
		left := e.first(func(a *attempt) bool {
			if a.outcome != outcome {
				return false
			}
			// The newest order is used up first, as it can answer for the fewest.
			for _, other := range slices.Backward(a.fits) {
				if !other.ended && !answering[other] {
					answering[other] = true
					return false
				}
			}
			return true
		})
		if left != nil {
			return left
		}
	}
	return nil
}

// first returns the first wanted attempt that fits e and is not taken.
func (e *expected) first(wanted func(*attempt) bool) *attempt {
	for _, a := range e.attempts {
		if !a.taken && slices.Contains(a.fits, e) && wanted(a) {
			return a
		}
	}
	return nil
}
