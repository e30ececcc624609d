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
	// flightTime is for how long a request explains a fall of the balance while Bee lists no batch for it.
	flightTime = 20 * minute
	// chargeLife is for how long a request explains a batch: a transaction can be mined late.
	chargeLife = day
	// minDepth is the least depth of a batch.
	minDepth = 17
)

// comparison is one pass over Bee's record and the journal. It asks nothing and
// writes nothing: it changes the state, and lists what is to be journalled.
type comparison struct {
	*state
	budget  string
	now     budget.Micros
	charges []*charge
	// patient lets a fall of the balance wait for the batch that it may have paid for.
	patient bool
	// interrupted says that Bee could not be read last time.
	interrupted bool

	// byBatch holds the open charges that name a batch, and nameless the purchases
	// that do not, by their amount.
	byBatch, nameless map[string][]*charge
	// waiting is the price of the batches and top-ups that a request in flight may have paid for.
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
	c.indexCharges()

	// What the journal explains is taken off the fall first. What remains tells the price of the other batches.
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
	c.closeCharges()
}

// begin starts the state from Bee's record, so that earlier spending raises no alarm.
func (c *comparison) begin(r *record) {
	*c.state = state{
		Wallet: r.wallet, Balance: r.balance, Batches: map[string]knownBatch{}, Charges: map[string]bool{},
		Fall: new(big.Int), Suspect: new(big.Int), Transfer: new(big.Int), Spent: map[budget.Micros]budget.Amount{}, Began: c.now,
	}
	for _, b := range r.batches {
		c.Batches[digest(b.id)] = knownBatch{Amount: b.amount, Depth: b.depth}
	}
	for _, charge := range c.charges {
		_, listed := c.Batches[digest(charge.batch)]
		charge.done = !charge.is(budget.Pending) && (charge.buys() && listed || c.now-charge.entry.At > beeLag)
		c.Began = min(c.Began, charge.entry.At)
	}
}

func (c *comparison) indexCharges() {
	c.byBatch, c.nameless = map[string][]*charge{}, map[string][]*charge{}
	for _, charge := range c.charges {
		switch charge.done = charge.done || c.Charges[charge.digest]; {
		case charge.done:
		case charge.batch != "":
			c.byBatch[charge.batch] = append(c.byBatch[charge.batch], charge)
		case charge.buys() && charge.amount != nil:
			c.nameless[charge.amount.String()] = append(c.nameless[charge.amount.String()], charge)
		}
	}
}

// explain matches what is new about a batch with charges, and returns the amount
// that none of them can explain.
func (c *comparison) explain(b batch) *big.Int {
	known := c.Batches[digest(b.id)]
	fresh, diluted := known.fresh(), false
	rest := less(b.amount, cmp.Or(known.Amount, new(big.Int)))
	// open is the part that a request in flight may explain. It is judged again next time.
	open := new(big.Int)
	for _, charge := range c.byBatch[b.id] {
		switch {
		case charge.operation == OpDilute:
			if diluted = true; b.depth >= charge.depth && !charge.is(budget.Pending) {
				c.settle(charge, b)
			}
		case charge.buys():
			if fresh {
				rest, fresh = less(rest, cmp.Or(charge.amount, rest)), false
			}
			c.settle(charge, b)
		case charge.amount == nil || charge.amount.Cmp(rest) > 0:
		case charge.is(budget.Pending):
			rest, open = less(rest, charge.amount), sum(open, charge.amount)
		default:
			rest = less(rest, charge.amount)
			c.settle(charge, b)
		}
	}
	seen := cmp.Or(known.Waits, c.now)
	known = knownBatch{Depth: b.depth}
	// Only a request that began before the batch was first seen can have bought it.
	buyers := c.nameless[rest.String()]
	if i := slices.IndexFunc(buyers, func(charge *charge) bool {
		return fresh && !charge.done && charge.entry.At <= seen && (charge.depth == b.depth || diluted && charge.depth < b.depth)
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

// settle notes that Bee's record shows what a charge paid for.
func (c *comparison) settle(charge *charge, b batch) {
	if charge.plur.Sign() == 0 && charge.amount != nil {
		charge.plur = price(charge.amount, b.depth)
	}
	charge.done, c.Fall = true, less(c.Fall, charge.plur)
	if charge.is(budget.Uncertain) {
		c.confirmed = append(c.confirmed, confirmation{charge.entry, budget.Details{{Name: DetailBatch, Value: b.id}}})
	}
}

// spentAround journals an amount of a batch that no charge explains.
func (c *comparison) spentAround(b batch, before knownBatch, amount *big.Int) {
	operation, least := OpTopUp, before.Depth
	if before.fresh() {
		operation, least = OpBuy, minDepth
	}
	// The batch may have been diluted since it was paid for. Then the fall of the balance shows its depth at the time.
	depth := b.depth
	for d := least; d < b.depth; d++ {
		if price(amount, d).Cmp(c.Fall) == 0 {
			depth = d
		}
	}
	plur := price(amount, depth)
	switch paid := plur.Cmp(c.Fall) <= 0; {
	case !paid && operation == OpTopUp && (c.interrupted || before.Gone != 0):
		return // a node that syncs anew adds old top-ups again
	case !paid && plur.Cmp(c.Transfer) <= 0 && c.now-c.TransferAt < flightTime:
		c.Transfer = less(c.Transfer, plur) // journalled already, before Bee listed it
		return
	}
	c.Fall, c.Suspect = less(c.Fall, plur), less(c.Suspect, plur)
	c.outside(plur, budget.Details{
		{Name: DetailOperation, Value: operation}, {Name: DetailBatch, Value: b.id},
		{Name: DetailDepth, Value: strconv.Itoa(depth)}, {Name: DetailAmount, Value: amount.String()},
	})
}

// judgeBalance journals a fall of the balance that no batch and no charge explains.
func (c *comparison) judgeBalance() {
	explained := c.waiting
	for _, charge := range c.charges {
		switch age := c.now - charge.entry.At; {
		case charge.done:
		case charge.is(budget.Pending) || age < flightTime:
			explained = sum(explained, charge.plur)
		case charge.is(budget.Kept) && c.At-charge.entry.At < flightTime:
			// It was paid for, and its batch has expired unseen.
			c.Fall = less(c.Fall, charge.plur)
		}
	}
	unexplained := less(c.Fall, explained)
	if c.Suspect.Sign() == 0 {
		c.Suspect, c.SuspectAt = unexplained, c.now
	} else if unexplained.Cmp(c.Suspect) < 0 || !c.patient {
		c.Suspect = unexplained
	}
	if c.Suspect.Sign() > 0 && (!c.patient || c.now-c.SuspectAt >= beeLag) {
		c.outside(c.Suspect, budget.Details{{Name: DetailOperation, Value: opTransfer}})
		c.Fall, c.Transfer, c.TransferAt, c.Suspect = less(c.Fall, c.Suspect), c.Suspect, c.now, new(big.Int)
	}
}

func (c *comparison) outside(plur *big.Int, details budget.Details) {
	c.spend(c.now, plur)
	c.Unwritten = append(c.Unwritten, budget.Entry{
		At: c.now, Action: budget.ActionOutside, Budget: c.budget, Cost: costOf(plur),
		RequestID: fmt.Sprintf("outside-%d-%d", c.now, len(c.Unwritten)+1),
		Details:   append(details, budget.Detail{Name: DetailPLUR, Value: plur.String()}),
	})
}

func (c *comparison) spend(at budget.Micros, plur *big.Int) {
	hour := budget.HourOf(at)
	c.Spent[hour] = c.Spent[hour].Plus(costOf(plur))
}

// closeCharges adds the charges that are proved to the week's spending, and
// remembers those that the next comparison will read again.
func (c *comparison) closeCharges() {
	// A request can enter the journal a moment after its own time.
	c.At, c.Since = c.now, c.now-minute
	for _, charge := range c.charges {
		if !charge.done && (charge.is(budget.Pending) || c.now-charge.entry.At < chargeLife) {
			c.Since = min(c.Since, charge.entry.At)
		}
	}
	remembered := map[string]bool{}
	for _, charge := range c.charges {
		_, counted := c.Charges[charge.digest]
		if !counted && !charge.done && !charge.is(budget.Kept) {
			continue
		}
		if !counted {
			c.spend(charge.entry.At, charge.plur)
		}
		if charge.entry.At >= c.Since {
			remembered[charge.digest] = charge.done
		}
	}
	c.Charges = remembered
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
