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
// The pool sends Bee no id of the caller's request. So the link compares what callers
// have ordered with the attempts that arrive at the wallet door. Like orders cannot be
// told apart, but they cost the same. It is enough that each attempt explains at most
// one order, and that no charge is given back while an attempt that spent is unexplained.
type link struct {
	node *node

	mu sync.Mutex
	// open holds the orders that the pool has not answered yet, oldest first.
	open []*expected
}

// expected is an order that was admitted at the front door.
type expected struct {
	order
	id     string
	opened time.Time
	// decided is closed once the wallet door has admitted or refused the order, or it has ended.
	decided chan struct{}

	// The rest is guarded by the link.
	sent, isDecided, ended bool
	// latest is the last attempt that was taken to be this order's, or nil.
	latest *attempt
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

// turn says which open orders must reach the wallet door before a new one is sent to the pool.
type turn uint8

const (
	atOnce turn = iota
	// afterLike waits for those that it could be taken for, so that each gives its own id to the entry there.
	afterLike
	// afterAll is for a payer, who must know what room the others leave before paying.
	afterAll
)

// payerPatience is long enough for the pool to settle a payment on the chain.
const payerPatience = 10 * time.Second

// expect opens an order, and returns when it may be sent. Orders that come later
// never hold it up, nor does one that has been open for longer than a moment.
func (l *link) expect(ctx context.Context, o order, id string, turn turn) *expected {
	patience := budget.Patience
	if turn == afterAll {
		patience = payerPatience
	}
	e := &expected{order: o, id: id, opened: time.Now(), decided: make(chan struct{})}
	l.mu.Lock()
	earlier := slices.Clone(l.open)
	l.open = append(l.open, e)
	l.mu.Unlock()
	for _, before := range earlier {
		if turn == afterAll || turn == afterLike && before.isLike(&o) {
			select {
			case <-before.decided:
			case <-time.After(patience - time.Since(before.opened)):
			case <-ctx.Done():
			}
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	e.sent = true
	return e
}

// isLike reports whether the pool may send Bee the same request for o as for e.
func (e *expected) isLike(o *order) bool {
	if e.op != o.op || e.batch != o.batch || e.op == opBuy && e.depth != o.depth {
		return false
	}
	least, most := e.amounts(e.rate)
	otherLeast, otherMost := o.amounts(o.rate)
	return least == nil || otherLeast == nil || least.Cmp(otherMost) <= 0 && otherLeast.Cmp(most) <= 0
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
	var first, retried *expected
	for _, e := range l.open {
		if !e.sent || !e.sameTarget(&bee) {
			continue
		}
		if e.attempts = append(e.attempts, a); !fits(e) {
			continue
		}
		if a.fits = append(a.fits, e); e.latest == nil {
			first = cmp.Or(first, e)
		} else if e.latest.outcome == budget.Refunded { // the pool tries again when Bee is busy
			retried = cmp.Or(retried, e)
		}
	}
	if a.orderedBy = cmp.Or(first, retried); a.orderedBy != nil {
		a.orderedBy.latest = a
	}
	return a
}

// unexplained reports whether no awaited order fits Bee's, though one might at another price.
func (l *link) unexplained(bee *order, fits func(*expected) bool) (might bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.open {
		if e.sent && e.latest == nil && e.sameTarget(bee) {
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
	e.attempts, e.latest = nil, nil
	if a == nil {
		return fate{}, false
	}
	a.taken = true
	return a.fate, true
}

// bought returns the attempt that best explains a success: by the batch that it bought, or else by its amount.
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

// failed returns the attempt that best explains a failure. If the pool has not answered,
// a refused attempt proves nothing, because the order may still reach the wallet door.
func (e *expected) failed(answered bool) *attempt {
	return cmp.Or(
		e.first(func(a *attempt) bool { return a.outcome == budget.Uncertain && a.orderedBy == e }),
		e.leftOver(),
		e.first(func(a *attempt) bool { return a.outcome == budget.Refunded && answered }),
		e.first(func(a *attempt) bool { return a.outcome == budget.Uncertain }),
	)
}

// leftOver returns an attempt that fits e and was let through, if one remains once each
// other open order has been given one. The others get the successes first, because e failed.
func (e *expected) leftOver() *attempt {
	answering := map[*expected]bool{}
	for _, outcome := range [...]budget.Outcome{budget.Kept, budget.Pending, budget.Uncertain} {
		left := e.first(func(a *attempt) bool {
			if a.outcome != outcome {
				return false
			}
			// The newest order is given one first, because the fewest attempts fit it.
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
