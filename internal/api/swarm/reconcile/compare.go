package reconcile

import (
	"cmp"
	"fmt"
	"maps"
	"math/big"
	"slices"
	"strconv"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	minute = 60 * budget.Second
	day    = 24 * 60 * minute
	week   = 7 * day

	// beeLag bounds how long after a payment Bee lists its batch. Bee follows the
	// chain up to nine blocks behind, which is 45 seconds.
	beeLag = 3 * minute
	// flightTime is for how long a request with no batch to show explains a fall of the balance.
	flightTime = 20 * minute
	// claimLife is for how long a request explains a batch: a transaction can be mined late.
	claimLife = day
	// minDepth is the least depth of a batch.
	minDepth = 17
)

// comparison is one pass over Bee's record and the journal. It asks nothing and
// writes nothing: it changes the state, and lists what is to be journalled.
type comparison struct {
	*state
	budget string
	now    budget.Micros
	claims []*claim
	// patient lets a fall of the balance wait for the batch that it may have paid for.
	patient bool
	// interrupted says that Bee could not be read last time.
	interrupted bool

	// byBatch holds the open claims that name a batch, and nameless the purchases
	// that do not, by their amount.
	byBatch, nameless map[string][]*claim
	// waiting is the price of what Bee shows and a request in flight may explain.
	waiting   *big.Int
	confirmed []confirmation
}

// confirmation is an uncertain entry that Bee's record proves, and what that adds to it.
type confirmation struct {
	entry   budget.Entry
	details budget.Details
}

func (c *comparison) run(r *record) {
	if c.Balance == nil || c.Wallet != r.wallet {
		c.begin(r)
	}
	c.Fall, c.Balance, c.waiting = sum(c.Fall, less(c.Balance, r.balance)), r.balance, new(big.Int)
	c.indexClaims()

	// What the journal explains comes off the fall first, so that the rest can price what it does not.
	listed := make(map[string]bool, len(r.batches))
	unexplained := make([]*big.Int, len(r.batches))
	before := maps.Clone(c.Batches)
	for i, b := range r.batches {
		listed[digest(b.id)], unexplained[i] = true, c.explain(b)
	}
	for i, b := range r.batches {
		if unexplained[i].Sign() > 0 {
			c.spentAround(b, before[digest(b.id)], unexplained[i])
		}
	}
	// A batch that is missing has expired, or will be back when Bee has synced.
	for id, known := range c.Batches {
		if !listed[id] {
			known.Gone = cmp.Or(known.Gone, c.now)
			if c.Batches[id] = known; c.now-known.Gone > week {
				delete(c.Batches, id)
			}
		}
	}
	c.judgeBalance()
	c.closeClaims()
}

// begin takes what Bee has as what was there before.
func (c *comparison) begin(r *record) {
	*c.state = state{
		Wallet: r.wallet, Balance: r.balance, Batches: map[string]knownBatch{}, Claims: map[string]bool{},
		Fall: new(big.Int), Suspect: new(big.Int), Transfer: new(big.Int), Spent: map[budget.Micros]budget.Amount{}, Began: c.now,
	}
	for _, b := range r.batches {
		c.Batches[digest(b.id)] = knownBatch{Amount: b.amount, Depth: b.depth}
	}
	for _, claim := range c.claims {
		_, listed := c.Batches[digest(claim.batch)]
		claim.done = !claim.is(budget.Pending) && (claim.buys() && listed || c.now-claim.entry.At > beeLag)
		c.Began = min(c.Began, claim.entry.At)
	}
}

func (c *comparison) indexClaims() {
	c.byBatch, c.nameless = map[string][]*claim{}, map[string][]*claim{}
	for _, claim := range c.claims {
		switch claim.done = claim.done || c.Claims[claim.digest]; {
		case claim.done:
		case claim.batch != "":
			c.byBatch[claim.batch] = append(c.byBatch[claim.batch], claim)
		case claim.buys() && claim.amount != nil:
			c.nameless[claim.amount.String()] = append(c.nameless[claim.amount.String()], claim)
		}
	}
}

// explain matches what is new about a batch with claims, and returns the amount
// that none of them can explain.
func (c *comparison) explain(b batch) *big.Int {
	known := c.Batches[digest(b.id)]
	fresh, diluted := known.fresh(), false
	rest := less(b.amount, cmp.Or(known.Amount, new(big.Int)))
	// open is the part that a request in flight may explain. It is judged again next time.
	open := new(big.Int)
	for _, claim := range c.byBatch[b.id] {
		switch {
		case claim.operation == opDilute:
			if diluted = true; b.depth >= claim.depth && !claim.is(budget.Pending) {
				c.settle(claim, b)
			}
		case claim.buys():
			if fresh {
				rest, fresh = less(rest, cmp.Or(claim.amount, rest)), false
			}
			c.settle(claim, b)
		case claim.amount == nil || claim.amount.Cmp(rest) > 0:
		case claim.is(budget.Pending):
			rest, open = less(rest, claim.amount), sum(open, claim.amount)
		default:
			rest = less(rest, claim.amount)
			c.settle(claim, b)
		}
	}
	seen := cmp.Or(known.Waits, c.now)
	known = knownBatch{Depth: b.depth}
	// Only a request that began before the batch was first seen can have bought it.
	buyers := c.nameless[rest.String()]
	if i := slices.IndexFunc(buyers, func(claim *claim) bool {
		return fresh && !claim.done && claim.entry.At <= seen && (claim.depth == b.depth || diluted && claim.depth < b.depth)
	}); i >= 0 {
		if buyers[i].is(budget.Pending) {
			known.Waits, open = seen, sum(open, rest)
		} else {
			c.settle(buyers[i], b)
		}
		rest = new(big.Int)
	}
	known.Amount = less(b.amount, open)
	c.Batches[digest(b.id)], c.waiting = known, sum(c.waiting, price(open, b.depth))
	return rest
}

// settle notes that Bee's record shows what a claim paid for.
func (c *comparison) settle(claim *claim, b batch) {
	if claim.plur.Sign() == 0 && claim.amount != nil {
		claim.plur = price(claim.amount, b.depth)
	}
	claim.done, c.Fall = true, less(c.Fall, claim.plur)
	if claim.is(budget.Uncertain) {
		c.confirmed = append(c.confirmed, confirmation{claim.entry, budget.Details{{Name: detailBatch, Value: b.id}}})
	}
}

// spentAround journals an amount of a batch that no claim explains.
func (c *comparison) spentAround(b batch, before knownBatch, amount *big.Int) {
	operation, least := opTopUp, before.Depth
	if before.fresh() {
		operation, least = opBuy, minDepth
	}
	// The batch may have been diluted since it was paid for. Then the balance tells.
	depth := b.depth
	for d := least; d < b.depth; d++ {
		if price(amount, d).Cmp(c.Fall) == 0 {
			depth = d
		}
	}
	plur := price(amount, depth)
	switch paid := plur.Cmp(c.Fall) <= 0; {
	case !paid && operation == opTopUp && (c.interrupted || before.Gone != 0):
		return // a node that syncs anew adds old top-ups again
	case !paid && plur.Cmp(c.Transfer) <= 0 && c.now-c.TransferAt < flightTime:
		c.Transfer = less(c.Transfer, plur) // journalled already, before Bee listed it
		return
	}
	c.Fall, c.Suspect = less(c.Fall, plur), less(c.Suspect, plur)
	c.outside(plur, budget.Details{
		{Name: detailOperation, Value: operation}, {Name: detailBatch, Value: b.id},
		{Name: detailDepth, Value: strconv.Itoa(depth)}, {Name: detailAmount, Value: amount.String()},
	})
}

// judgeBalance journals a fall of the balance that no batch and no claim explains.
func (c *comparison) judgeBalance() {
	explained := c.waiting
	for _, claim := range c.claims {
		switch age := c.now - claim.entry.At; {
		case claim.done:
		case claim.is(budget.Pending) || age < flightTime:
			explained = sum(explained, claim.plur)
		case claim.is(budget.Kept) && c.At-claim.entry.At < flightTime:
			// It was paid for, and its batch has expired unseen.
			c.Fall = less(c.Fall, claim.plur)
		}
	}
	unexplained := less(c.Fall, explained)
	if c.Suspect.Sign() == 0 {
		c.Suspect, c.SuspectAt = unexplained, c.now
	} else if unexplained.Cmp(c.Suspect) < 0 || !c.patient {
		c.Suspect = unexplained
	}
	if c.Suspect.Sign() > 0 && (!c.patient || c.now-c.SuspectAt >= beeLag) {
		c.outside(c.Suspect, budget.Details{{Name: detailOperation, Value: opTransfer}})
		c.Fall, c.Transfer, c.TransferAt, c.Suspect = less(c.Fall, c.Suspect), c.Suspect, c.now, new(big.Int)
	}
}

func (c *comparison) outside(plur *big.Int, details budget.Details) {
	c.spend(c.now, plur)
	c.Unwritten = append(c.Unwritten, budget.Entry{
		At: c.now, Action: budget.ActionOutside, Budget: c.budget, Cost: costOf(plur),
		RequestID: fmt.Sprintf("outside-%d-%d", c.now, len(c.Unwritten)+1),
		Details:   append(details, budget.Detail{Name: detailPLUR, Value: plur.String()}),
	})
}

func (c *comparison) spend(at budget.Micros, plur *big.Int) {
	hour := budget.HourOf(at)
	c.Spent[hour] = c.Spent[hour].Plus(costOf(plur))
}

// closeClaims adds the claims that are proved to the week's spending, and
// remembers those that the next comparison will read again.
func (c *comparison) closeClaims() {
	// A request can enter the journal a moment after its own time.
	c.At, c.Since = c.now, c.now-minute
	for _, claim := range c.claims {
		if !claim.done && (claim.is(budget.Pending) || c.now-claim.entry.At < claimLife) {
			c.Since = min(c.Since, claim.entry.At)
		}
	}
	remembered := map[string]bool{}
	for _, claim := range c.claims {
		_, counted := c.Claims[claim.digest]
		if !counted && !claim.done && !claim.is(budget.Kept) {
			continue
		}
		if !counted {
			c.spend(claim.entry.At, claim.plur)
		}
		if claim.entry.At >= c.Since {
			remembered[claim.digest] = claim.done
		}
	}
	c.Claims = remembered
	maps.DeleteFunc(c.Spent, func(hour budget.Micros, _ budget.Amount) bool { return hour < budget.HourOf(c.now-week) })
}

// pace returns what was spent a day: over the last week, or over as much of it
// as is on record, but never less than a day.
func (s *state) pace() budget.Amount {
	var spent budget.Amount
	for _, amount := range s.Spent {
		spent = spent.Plus(amount)
	}
	return budget.Amount(float64(spent) * float64(day) / float64(min(max(s.At-s.Began, day), week)))
}
