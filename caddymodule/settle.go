package caddymodule

import (
	"context"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// settlesOnBody reports whether the response's body can change a charge.
func (c *call) settlesOnBody() bool {
	return c.gate.api == swarm.Pool || slices.ContainsFunc(c.request.Charges, func(charge budget.Charge) bool {
		return slices.ContainsFunc(c.gate.rule(charge.Limit).settle, func(p placeholder) bool { return p.source == fromResponseBody })
	})
}

// settle books what each charge comes to in the end.
func (x *exchange) settle(res result) {
	c := x.call
	x.settled.Store(true)
	if c.stopped {
		res = result{}
	}
	x.outcome = outcomeOf(c.gate.api, res)
	settlement := budget.Settlement{Outcome: x.outcome, Status: res.status}
	var worth int64
	if c.gate.api == swarm.Pool && settlement.Outcome == budget.Kept {
		settlement.Size, worth = x.upgrade()
	}
	kept, header := false, x.Header()
	for i := range c.request.Charges {
		charge := &c.request.Charges[i]
		r := c.gate.rule(charge.Limit)
		if givesBack(c.gate.api, r.Name, r.config.Refund, res, header) {
			continue
		}
		charge.Final, kept = x.trueCost(r, charge.Cost, res), true
		if settlement.Size != "" && r.Keeps(budget.BySize) {
			if move, err := c.counter(r, settlement.Size, charge.Final); err == nil {
				charge.Move = &move
			}
			charge.Final = charge.Final.Times(worth)
		}
	}
	// A limit's own rules may have overturned the usual outcome.
	if kept && settlement.Outcome == budget.Refunded {
		settlement.Outcome = budget.Kept
	} else if !kept && len(c.request.Charges) > 0 {
		settlement.Outcome = budget.Refunded
	}

	c.meter.settle(context.Background(), x.reservation, settlement)
	c.releaseStore()
	refusal.QuotaOf(&c.request).AddTo(header, c.r.Header["Origin"] != nil)
	if shadow := c.request.ShadowRefusal(); shadow != nil {
		c.logAccess("shadow_refused", shadow)
	} else {
		c.logAccess(string(settlement.Outcome), nil)
	}
}

// upgrade returns the size of the batch that the pool handed over, if that is
// larger than the one asked for, and how many of those it is worth.
func (x *exchange) upgrade() (size string, worth int64) {
	err := x.answerErr
	if err == nil {
		size, worth, err = x.call.order.Upgrade(x.answer)
	}
	if err != nil {
		x.warnUnread("depth", err)
	}
	return size, worth
}

// trueCost returns what the limit's settle line reads from the response, or else cost.
func (x *exchange) trueCost(r *rule, cost budget.Amount, res result) budget.Amount {
	if r.settle == nil || res.status == 0 {
		return cost
	}
	settled, err := x.call.product(r.settle)
	if err == nil {
		return settled
	}
	if outcomeOf(x.call.gate.api, res) == budget.Kept {
		x.warnUnread("the cost in limit "+r.Name, err)
	}
	return cost
}

func (x *exchange) warnUnread(what string, err error) {
	name := x.call.Name
	throttleFor("unread", name, what).log(zap.WarnLevel, "a response does not say what it cost, so the charge stands as it was made",
		func() []zap.Field {
			return []zap.Field{zap.String("budget", name), zap.String("missing", what), zap.Error(err)}
		})
}

// value returns a placeholder of the response, which is empty until there is one.
func (x *exchange) value(p placeholder) (string, error) {
	switch {
	case x == nil:
		return "", nil
	case p.source == fromResponseHeader:
		return strings.Join(x.Header()[p.field], ","), nil
	case x.parsed == nil && x.answerErr == nil:
		x.parsed, x.answerErr = strictjson.Parse(x.answer)
	}
	if x.answerErr != nil {
		return "", x.answerErr
	}
	v, err := x.parsed.Find(p.field)
	return v.Text(), err
}
