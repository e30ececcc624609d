package swarm

import (
	"errors"
	"fmt"
	"math/big"
	"strconv"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm/reconcile"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	blocksPerHour = 720
	// unitHours is the life that one unit of allowance is good for.
	unitHours = 168
	// minHours is the shortest extension, and the life that a new batch must exceed
	// unless Bee names another.
	minHours = 24
	// marginPercent is what later versions of swarm_connect add to an amount that
	// they work out from hours.
	marginPercent = 5
)

// plurPerStep is how many PLUR make the smallest budget.Amount of BZZ.
var plurPerStep = big.NewInt(1e16 / int64(budget.One))

// worth returns the amount, in PLUR per chunk, that lasts for so many hours.
func (r *rate) worth(hours *big.Int) *big.Int {
	return times(new(big.Int).Mul(hours, r.price), blocksPerHour)
}

// floor returns the amount that a new batch must exceed.
func (r *rate) floor() *big.Int { return times(r.price, r.minBlocks) }

func times(n *big.Int, factor int64) *big.Int { return new(big.Int).Mul(n, big.NewInt(factor)) }

func withMargin(amount *big.Int) *big.Int {
	more := times(amount, 100+marginPercent)
	return more.Quo(more, big.NewInt(100))
}

// amounts returns the least and the most that any version of swarm_connect pays
// for each chunk, or nil if that takes a rate and there is none.
func (o *order) amounts(r *rate) (least, most *big.Int) {
	if o.amount != nil || o.hours == nil || r == nil {
		return o.amount, o.amount
	}
	least = r.worth(o.hours)
	if floor := r.floor(); floor.Cmp(least) > 0 && o.op != opForOwner {
		return least, withMargin(floor)
	}
	return least, withMargin(least)
}

// comesTo reports whether swarm_connect, at that rate, may ask Bee for this amount.
func (o *order) comesTo(amount *big.Int, r *rate) bool {
	least, most := o.amounts(r)
	if least == nil {
		return false
	}
	if o.amount == nil && r.floor().Cmp(least) >= 0 { // it was raised to some amount above the floor
		return amount.Cmp(least) >= 0 && amount.Cmp(most) <= 0
	}
	// The margin is added in floating point, so it can be one off.
	return amount.Cmp(least) == 0 || o.amount == nil && new(big.Int).Sub(amount, most).BitLen() <= 1
}

// plur returns the most that the order costs, or nil if that is not known.
func (o *order) plur() *big.Int {
	_, most := o.amounts(o.rate)
	if most == nil || o.depth == 0 {
		return nil
	}
	return new(big.Int).Lsh(most, uint(o.depth))
}

// cost returns the order's price in BZZ, rounded up, or 0 if that is not known.
func (o *order) cost() budget.Amount {
	plur := o.plur()
	if plur == nil {
		return 0
	}
	return budget.Amount(divideUp(plur, plurPerStep))
}

// units returns how much allowance the order takes: one unit for each started
// stretch of unitHours, and one if its life is not known.
func (o *order) units() budget.Amount {
	switch {
	case o.hours != nil:
		return budget.One.Times(divideUp(o.hours, big.NewInt(unitHours)))
	case o.amount != nil && o.rate != nil:
		return budget.One.Times(divideUp(o.amount, o.rate.worth(big.NewInt(unitHours))))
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

// checkLife rejects a purchase that Bee would, and an extension that costs next to
// nothing. Either would use up limits that count requests, and keep Bee busy, for free.
func (o *order) checkLife() error {
	day := big.NewInt(minHours)
	switch {
	case o.op == opExtend && o.hours != nil && o.hours.Cmp(day) < 0:
		return fmt.Errorf(`"duration_hours" must be at least %d`, minHours)
	case o.amount == nil || o.rate == nil:
	case o.op == opExtend && o.amount.Cmp(o.rate.worth(day)) < 0:
		return fmt.Errorf(`"amount" must be at least %d, which is %d hours' worth at today's price`, o.rate.worth(day), minHours)
	case o.op == opBuy && o.amount.Cmp(o.rate.floor()) <= 0:
		return fmt.Errorf(`"amount" must be above %d, which is %.4g hours' worth at today's price`, o.rate.floor(), float64(o.rate.minBlocks)/blocksPerHour)
	}
	return nil
}

// checkPossible rejects an order that costs more than any limit can be, at any price and depth.
func (o *order) checkPossible() error {
	cheapest := *o
	cheapest.depth, cheapest.rate = max(o.depth, minDepth), &rate{price: big.NewInt(1)}
	if cheapest.cost() == budget.TooMuch {
		return errors.New("it would cost more BZZ than there are")
	}
	return nil
}

// details returns what the journal can say of the order.
func (o *order) details() budget.Details {
	details := withDetail(make(budget.Details, 0, 6), reconcile.DetailOperation, operationNames[o.op])
	details = withDetail(details, reconcile.DetailBatch, o.batch)
	if o.depth != 0 {
		details = withDetail(details, reconcile.DetailDepth, strconv.Itoa(o.depth))
	}
	if o.amount == nil { // the exact price of an order by hours is not known yet
		return details
	}
	details = withDetail(details, reconcile.DetailAmount, o.amount.String())
	if plur := o.plur(); plur != nil {
		details = withDetail(details, reconcile.DetailPLUR, plur.String())
	}
	return details
}

// withDetail adds a detail, unless its value is empty.
func withDetail(details budget.Details, name, value string) budget.Details {
	if value == "" {
		return details
	}
	return append(details, budget.Detail{Name: name, Value: value})
}
