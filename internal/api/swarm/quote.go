package swarm

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
)

// pricer is the part of an API that asks Bee.
type pricer struct {
	link    *link
	noPrice *logs.Throttle
}

func newPricer(setup api.Setup) (pricer, error) {
	address, err := parseAddress(setup.Address)
	if err != nil {
		return pricer{}, err
	}
	return pricer{
		link:    linkAt(address),
		noPrice: logs.Throttled(zap.ErrorLevel, "Bee gives no price, so spending requests get 503", zap.String("budget", setup.Budget)),
	}, nil
}

// quote is the part of an api.Order that knows its size and its price in BZZ.
type quote struct {
	api.Defaults
	order
	pricer
	// deadline is shared by all of the order's look-ups.
	deadline time.Time
}

// Learn implements api.Order.
func (q *quote) Learn(ctx context.Context, needs api.Need) error {
	if q.deadline.IsZero() {
		q.deadline = time.Now().Add(budget.Patience)
	}
	switch err := q.ask(ctx, needs); {
	case err == nil || errors.Is(err, errBatchNotFound):
		return err
	case ctx.Err() == nil:
		q.noPrice.Log(err)
	}
	return errNoPrice
}

// ask asks Bee for whatever is needed and the order does not say.
func (q *quote) ask(ctx context.Context, needs api.Need) (err error) {
	if q.depth == 0 && needs&(api.NeedSize|api.NeedCost) != 0 {
		ctx, cancel := context.WithDeadline(ctx, q.deadline)
		defer cancel()
		if q.depth, err = q.link.node.depth(ctx, q.batch); err != nil {
			return err
		}
	}
	byHours := q.hours != nil && needs&api.NeedCost != 0
	checksLife := needs&api.NeedViable != 0 && (q.op == opBuy || q.op == opExtend)
	if q.rate == nil && (byHours || q.amount != nil && (checksLife || needs&api.NeedAllowance != 0)) {
		if q.rate, err = q.link.node.rate(ctx, q.deadline); err == nil && q.rate.slow {
			q.deadline = time.Now().Add(budget.Patience)
		}
	}
	return err
}

// Cost implements api.Order.
func (q *quote) Cost(unit string) budget.Amount {
	if unit == "" {
		return q.units()
	}
	return q.cost()
}

// Value implements api.Order. The size is empty while the depth is not known.
func (q *quote) Value(budget.Dimension) string {
	if q.depth == 0 {
		return ""
	}
	return sizeOf(q.depth)
}

// Review implements api.Order.
func (q *quote) Review(_ context.Context, terms api.Terms) (api.Plan, error) {
	err := q.checkLife()
	if err == nil && !terms.TooCostly {
		err = q.checkPossible()
	}
	return api.Plan{Details: q.details()}, err
}
