package caddymodule

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

var (
	errNoPrice = &refusal.Refusal{
		Status: http.StatusServiceUnavailable, Code: refusal.Unavailable,
		Message: "This gateway cannot get a price from its Bee node just now, so it spends nothing. Nothing was charged; try again in a minute.",
	}
	errUnknownBatch = &refusal.Refusal{
		Status: http.StatusNotFound, Code: swarm.BatchNotFound,
		Message: "The Bee node does not know this batch. Check its id; a new batch takes about a minute to appear.",
	}
)

// price works out the request's charge to each limit that applies to it.
func (c *call) price() error {
	g, lookups := c.gate, c.r.Context()
	if g.api.Buys() {
		var cancel context.CancelFunc
		lookups, cancel = context.WithTimeout(lookups, budget.Patience)
		defer cancel()
		if err := c.learn(lookups, g.facts); err != nil {
			return err
		}
	}

	c.request = budget.Request{Budget: g.Name, Origin: c.origin.String(), Size: c.size, Charges: slices.Grow(c.charges[:0], len(g.rules))}
	for _, r := range g.rules {
		charge, applies, err := c.chargeTo(r)
		if err == nil && applies && g.api.Buys() && charge.Amount != budget.Unlimited {
			err = c.learn(lookups, r.needs())
		}
		switch {
		case err != nil && r.Shadow && !g.Shadow:
			throttleFor("shadow unreadable", g.Name, r.Name).log(zap.WarnLevel, "a limit in shadow could not price a request, and would have refused it",
				func() []zap.Field { return describe(r.Limit) })
		case err != nil:
			return err
		case applies:
			c.request.Charges = append(c.request.Charges, charge)
		}
	}
	if g.api.Buys() {
		if err := c.pricePurchase(); err != nil {
			return err
		}
	}
	// What costs nothing needs no room, unless its true cost comes later or the limit is closed.
	c.request.Charges = slices.DeleteFunc(c.request.Charges, func(charge budget.Charge) bool {
		r := g.rule(charge.Limit)
		return charge.Cost == 0 && r.settle == nil && (charge.Amount != 0 || r.inBZZ)
	})
	c.request.ID = c.requestID()
	return nil
}

func (g *gate) rule(l *budget.Limit) *rule { return g.rules[slices.Index(g.Limits, l)] }

// countsUnits reports whether a long life takes more of the limit.
func (r *rule) countsUnits() bool { return r.Name == budget.Allowance && !r.Priced }

// needs returns what Bee must tell for a finite amount of the limit to hold.
func (r *rule) needs() swarm.Fact {
	switch {
	case r.inBZZ:
		return swarm.FactViable | swarm.FactCost
	case r.countsUnits():
		return swarm.FactViable | swarm.FactUnits
	}
	return swarm.FactViable
}

func (c *call) learn(ctx context.Context, facts swarm.Fact) error {
	err := c.order.Learn(ctx, c.gate.node, facts)
	c.size = c.order.Size()
	switch {
	case err == nil:
		return nil
	case errors.Is(err, swarm.ErrUnknownBatch):
		return errUnknownBatch
	case c.r.Context().Err() == nil:
		throttleFor("price", c.Name).log(zap.ErrorLevel, "Bee gives no price, so spending requests get 503",
			func() []zap.Field { return []zap.Field{zap.String("budget", c.Name), zap.Error(err)} })
	}
	return errNoPrice
}

// pricePurchase fills in the costs that come from the order, now that all that
// will be known about it is.
func (c *call) pricePurchase() error {
	if err := c.order.Doomed(); err != nil {
		return unreadable(http.StatusBadRequest, err)
	}
	c.request.Size = c.size
	for i := range c.request.Charges {
		charge := &c.request.Charges[i]
		if r := c.gate.rule(charge.Limit); r.inBZZ {
			charge.Cost = c.order.Cost()
		} else if r.countsUnits() {
			charge.Cost = c.order.Units()
		}
	}
	if c.order.Absurd() && !slices.ContainsFunc(c.request.Charges, func(charge budget.Charge) bool {
		return charge.Cost == budget.TooMuch && !charge.Limit.Shadow
	}) {
		return unreadable(http.StatusBadRequest, errors.New("it would cost more BZZ than there are"))
	}
	return nil
}

// chargeTo returns the request's charge to one limit, unless its matchers leave it out.
func (c *call) chargeTo(r *rule) (charge budget.Charge, applies bool, err error) {
	if len(r.match) > 0 {
		c.unreadable = nil
		applies, err = r.match.AnyMatchWithError(c.r)
		if err != nil {
			err = errors.New("it cannot be compared with the conditions of limit " + r.Name)
		}
		if err = cmp.Or(c.unreadable, err); err == nil && !applies {
			return charge, false, nil
		}
	}
	cost := budget.One
	if err == nil && r.cost != nil {
		cost, err = c.product(r.cost)
	}
	if err == nil && slices.ContainsFunc(r.settle, func(p placeholder) bool { return p.source == fromBody }) {
		_, err = c.jsonBody() // by the time of settling it is gone
	}
	if err == nil {
		charge, err = c.counter(r, c.size, cost)
	}
	if err != nil {
		return charge, false, unreadable(http.StatusBadRequest, err)
	}
	return charge, true, nil
}

// counter returns a charge to the caller's counter of a limit, for the given size.
func (c *call) counter(r *rule, size string, cost budget.Amount) (budget.Charge, error) {
	var room [4]string
	values := room[:0]
	for i, d := range r.By {
		var value string
		switch d {
		case budget.ByOrigin:
			value = c.bucketIn(r.Limit)
		case budget.BySize:
			value = size
		case budget.ByIP:
			address, _ := caddyhttp.GetVar(c.r.Context(), caddyhttp.ClientIPVarKey).(string)
			value = d.Normalize(address)
		default:
			text, err := c.value(r.by[i])
			if err != nil {
				return budget.Charge{}, err
			}
			value = d.Normalize(text)
		}
		values = append(values, value)
	}
	return r.Charge(c.hasher, values, cost), nil
}

func (c *call) bucketIn(l *budget.Limit) string {
	if l.Name == budget.Allowance || !l.Keeps(budget.ByOrigin) {
		return c.bucket
	}
	return c.gate.Bucket(l, c.origin)
}

func (c *call) product(f factors) (budget.Amount, error) {
	var room [4]string
	texts := room[:0]
	for _, p := range f {
		text, err := c.value(p)
		if err != nil {
			return 0, err
		}
		texts = append(texts, text)
	}
	cost, culprit, err := budget.Product(texts...)
	if err != nil {
		return 0, fmt.Errorf("%s %w, and its cost depends on it", f[culprit].describe(), err)
	}
	return cost, nil
}
