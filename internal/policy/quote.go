package policy

import (
	"context"
	"net/http"
	"slices"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Quote appends to charges the request's charge to each limit that applies to it.
// An error is a refusal, or else a clause that tells the caller why the answer is 400.
func (r *Reading) Quote(ctx context.Context, store budget.Store, hasher *budget.Hasher, charges []budget.Charge) ([]budget.Charge, error) {
	p := r.policy
	if err := r.Finish(); err != nil {
		return nil, err
	}
	if p.Profile.LooksUp {
		if err := r.learn(ctx, p.needs); err != nil {
			return nil, err
		}
	}
	for _, rule := range p.rules {
		if r.Request == nil && !rule.needsNoCaller() {
			continue
		}
		charge, applies, err := r.chargeTo(rule, hasher)
		if err == nil && applies && p.Profile.LooksUp && p.mayBeFinite(ctx, store, charge) {
			err = r.learn(ctx, rule.needs())
		}
		switch {
		case err != nil && rule.Shadow && !p.Shadow:
			logs.Throttled(zap.WarnLevel, "a limit in shadow could not price a request, and would have refused it", logs.Limit(rule.Limit)...).Log(nil)
		case err != nil:
			return nil, err
		case applies:
			charges = append(charges, charge)
		}
	}
	// Only now is all known about the order that will be.
	for i := range charges {
		if rule := p.Rule(charges[i].Limit); rule.fromOrder {
			charges[i].Cost = r.Order.Cost(rule.orderUnit())
		}
	}
	// What costs nothing needs no room, unless its true cost comes later or the limit is closed.
	return slices.DeleteFunc(charges, func(charge budget.Charge) bool {
		rule := p.Rule(charge.Limit)
		return charge.Cost == 0 && rule.settle == nil && !rule.Metered && (charge.Amount != 0 || rule.fromOrder)
	}), nil
}

// mayBeFinite reports whether a charge's counter has a finite amount: in the
// config, or because the operator has set one in the ledger.
func (p *Policy) mayBeFinite(ctx context.Context, store budget.Store, charge budget.Charge) bool {
	if charge.Amount != budget.Unlimited {
		return true
	}
	asked := budget.Request{Budget: p.Name, Charges: []budget.Charge{charge}}
	return store.Peek(ctx, &asked, budget.Current) != nil || asked.Charges[0].Amount != budget.Unlimited
}

// QuoteHead appends the charges that are certain before the body has been read.
func (r *Reading) QuoteHead(hasher *budget.Hasher, charges []budget.Charge) []budget.Charge {
	for _, rule := range r.policy.rules {
		if rule.Priced || rule.match != nil || r.policy.Profile.TakesPayments && rule.freeOnly || !rule.keyInHead() {
			continue
		}
		if charge, err := r.Counter(rule, hasher, "", budget.One); err == nil {
			charges = append(charges, charge)
		}
	}
	return charges
}

// SplitFreeOnly separates the charges that a request which pays can skip.
func (p *Policy) SplitFreeOnly(charges []budget.Charge) (always, freeOnly []budget.Charge) {
	always = charges[:0]
	for _, charge := range charges {
		if p.Rule(charge.Limit).freeOnly {
			freeOnly = append(freeOnly, charge)
		} else {
			always = append(always, charge)
		}
	}
	return always, freeOnly
}

func (r *Reading) learn(ctx context.Context, needs api.Need) error {
	err := r.Order.Learn(ctx, needs)
	if r.policy.size == nil {
		r.Size = r.Order.Value(budget.BySize)
	}
	return err
}

// needs returns what must be looked up for a finite amount of the limit to hold.
func (rule *Rule) needs() api.Need {
	switch {
	case !rule.fromOrder:
		return api.NeedViable
	case rule.Priced:
		return api.NeedViable | api.NeedCost
	}
	return api.NeedViable | api.NeedAllowance
}

func (rule *Rule) orderUnit() string {
	if rule.Priced {
		return rule.Unit
	}
	return ""
}

func (rule *Rule) needsNoCaller() bool {
	return rule.match == nil && rule.cost == nil && rule.settle == nil && !rule.Metered &&
		!slices.ContainsFunc(rule.By, func(d budget.Dimension) bool { return d != budget.BySize })
}

// keyInHead reports whether the request's head alone says which counter is the caller's.
func (rule *Rule) keyInHead() bool {
	for i, d := range rule.By {
		if p := rule.by[i]; d != budget.ByOrigin && d != budget.ByIP && (p.name == "" || !p.inHead()) {
			return false
		}
	}
	return true
}

// chargeTo returns the request's charge to one limit, unless its matchers leave it out.
func (r *Reading) chargeTo(rule *Rule, hasher *budget.Hasher) (charge budget.Charge, applies bool, err error) {
	if rule.match != nil {
		if applies, err = r.Matches(rule.match.Matches); err != nil || !applies {
			return charge, false, err
		}
	}
	cost := budget.One
	switch {
	case rule.Metered:
		cost = budget.Amount(min(max(r.Request.ContentLength, 0), budget.MaxAmount.Whole()+1)) * budget.One
	case rule.cost != nil:
		cost, err = rule.cost.evaluate(r.value)
	}
	if err == nil && rule.settle.reads(fromBody) {
		err = r.readMembers().err // by the time of settling, it is too late to refuse
	}
	if err == nil {
		charge, err = r.Counter(rule, hasher, r.Size, min(cost, budget.TooMuch))
	}
	return charge, err == nil, err
}

// Counter returns a charge to the caller's counter of a limit, for the given size.
func (r *Reading) Counter(rule *Rule, hasher *budget.Hasher, size string, cost budget.Amount) (budget.Charge, error) {
	var room [4]string
	values := room[:0]
	for i, d := range rule.By {
		var value string
		switch {
		case d == budget.ByOrigin:
			value = r.BucketIn(rule.Limit)
		case d == budget.BySize:
			value = size
		case d == budget.ByIP:
			value = d.Normalize(r.policy.server.Address(r.Request))
		case rule.by[i].name == "":
			value = r.Order.Value(d)
		default:
			text, err := r.value(rule.by[i])
			if err != nil {
				return budget.Charge{}, err
			}
			value = d.Normalize(text)
		}
		values = append(values, value)
	}
	return rule.Charge(hasher, values, cost), nil
}

// BucketIn returns the entry under which a limit counts the request's origin.
func (r *Reading) BucketIn(l *budget.Limit) string {
	if l.Name == budget.Allowance || !l.Keeps(budget.ByOrigin) {
		return r.Bucket
	}
	return r.policy.Bucket(l, r.Origin)
}

// Counters returns a charge of nothing to each counter that the caller can draw
// on, and the size of each. It leaves out those that only a spending request can name.
func (r *Reading) Counters(hasher *budget.Hasher) (charges []budget.Charge, sizes []string, err error) {
	p := r.policy
	for _, rule := range p.rules {
		if slices.ContainsFunc(rule.by, func(p placeholder) bool { return p.source == fromBody }) || slices.ContainsFunc(p.Profile.Dimensions, rule.Keeps) {
			continue
		}
		kept := []string{""}
		if rule.Keeps(budget.BySize) {
			kept = p.Sizes
		}
		for _, size := range kept {
			charge, err := r.Counter(rule, hasher, size, 0)
			if err != nil {
				return nil, nil, refusal.Invalid(http.StatusBadRequest, err)
			}
			charges, sizes = append(charges, charge), append(sizes, size)
		}
	}
	return charges, sizes, nil
}
