package swarm

import (
	"context"
	"errors"
	"math/big"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	blocksPerHour = 720
	// unitHours is the life that one unit of allowance is good for.
	unitHours = 168
	// minHours is the life that Bee wants a new batch to exceed.
	minHours = 24
)

// plurPerStep is how many PLUR make the smallest budget.Amount of BZZ.
var plurPerStep = big.NewInt(1e16 / int64(budget.One))

// Fact is something that only Bee can tell about an order.
type Fact uint8

// The facts. Each can take a look-up, so only those that a limit needs are asked for.
const (
	FactSize Fact = 1 << iota
	FactUnits
	FactCost
	FactViable
)

// Learn asks Bee for whatever the facts need and the order does not say.
func (o *Order) Learn(ctx context.Context, node *Node, facts Fact) (err error) {
	if o.depth == 0 && facts&(FactSize|FactCost) != 0 {
		if o.depth, err = node.Depth(ctx, o.batch); err != nil {
			return err
		}
	}
	byHours := o.hours != nil && facts&FactCost != 0
	byAmount := o.amount != nil && (facts&FactUnits != 0 || facts&FactViable != 0 && o.op == Buy)
	if o.price == nil && (byHours || byAmount) {
		o.price, err = node.Price(ctx)
	}
	return err
}

// worthOf returns the amount, in PLUR per chunk, that lasts for hours at price.
func worthOf(hours, price *big.Int) *big.Int {
	worth := new(big.Int).Mul(hours, big.NewInt(blocksPerHour))
	return worth.Mul(worth, price)
}

// Cost returns the order's price in BZZ, rounded up, or 0 if that is not known.
func (o *Order) Cost() budget.Amount {
	if o.depth == 0 || o.amount == nil && (o.hours == nil || o.price == nil) {
		return 0
	}
	return o.costAt(o.depth, o.price)
}

func (o *Order) costAt(depth int, price *big.Int) budget.Amount {
	amount := o.amount
	if amount == nil {
		amount = worthOf(o.hours, price)
	}
	return budget.Amount(divideUp(new(big.Int).Lsh(amount, uint(depth)), plurPerStep))
}

// Units returns how much allowance the order takes: one unit for each started
// stretch of unitHours, and one if its life is not known.
func (o *Order) Units() budget.Amount {
	switch {
	case o.hours != nil:
		return budget.One.Times(divideUp(o.hours, big.NewInt(unitHours)))
	case o.amount != nil && o.price != nil:
		return budget.One.Times(divideUp(o.amount, worthOf(big.NewInt(unitHours), o.price)))
	}
	return budget.One
}

// divideUp divides, rounds up, and stops at budget.TooMuch.
func divideUp(n, by *big.Int) int64 {
	quotient, rest := new(big.Int).QuoRem(n, by, new(big.Int))
	if !quotient.IsInt64() || quotient.Int64() >= int64(budget.TooMuch) {
		return int64(budget.TooMuch)
	}
	return quotient.Int64() + int64(rest.Sign())
}

// Doomed says why Bee is sure to reject the order, as far as is known. Such an
// order must not be sent: the failure would be kept, and use up shared limits for free.
func (o *Order) Doomed() error {
	if o.op == Buy && o.amount != nil && o.price != nil {
		if least := worthOf(big.NewInt(minHours), o.price); o.amount.Cmp(least) <= 0 {
			return errors.New(`"amount" must be above ` + least.String() + ", which is 24 hours' worth at today's price")
		}
	}
	return nil
}

// Absurd reports whether the order costs more than any limit can be, at any price and depth.
func (o *Order) Absurd() bool {
	return (o.amount != nil || o.hours != nil) && o.costAt(max(o.depth, minDepth), big.NewInt(1)) == budget.TooMuch
}
