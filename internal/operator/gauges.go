package operator

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// plan is every counter that a limit can have, where the config decides that:
// a shared limit, or one that is kept by origin and size only.
type plan struct {
	keys    []string
	amounts map[string]budget.Amount
}

func (c *Console) plan() map[*budget.Limit]plan {
	plans := map[*budget.Limit]plan{}
	for _, b := range c.budgets {
		for _, l := range b.Limits {
			if l.Hashed() {
				continue
			}
			p := plan{amounts: map[string]budget.Amount{}}
			for _, values := range combinations(b, l, l.By) {
				charge := l.Charge(nil, values, 0)
				p.keys, p.amounts[charge.Key] = append(p.keys, charge.Key), charge.Amount
			}
			plans[l] = p
		}
	}
	return plans
}

func combinations(b *budget.Budget, l *budget.Limit, by []budget.Dimension) (all [][]string) {
	if len(by) == 0 {
		return [][]string{nil}
	}
	values := b.Sizes
	if by[0] == budget.ByOrigin {
		values = []string{origin.Unlisted}
		for _, name := range b.Origins.Buckets() {
			entry, _ := origin.ParseEntry(name) // a bucket is named for its entry
			values = append(values, b.Bucket(l, entry))
		}
		slices.Sort(values)
		values = slices.Compact(values)
	}
	rests := combinations(b, l, by[1:])
	for _, value := range values {
		for _, rest := range rests {
			all = append(all, append([]string{value}, rest...))
		}
	}
	return all
}

// Gauges is the state of every limit, for a scrape.
type Gauges struct {
	Created time.Time
	Budgets []Budget
	Limits  []LimitGauges
}

// LimitGauges is the state of one limit.
type LimitGauges struct {
	Limit
	budget.LimitSummary
	// Levels has one item for each key that the config allows, used or not. It
	// is empty where callers choose the keys.
	Levels []Level
}

// Level is how full one counter is.
type Level struct {
	Key       string
	Used, Max budget.Amount
}

// Gauges returns figures whose number follows the config, and not the traffic.
func (c *Console) Gauges(ctx context.Context, store budget.Store) (*Gauges, error) {
	return c.survey(ctx, store, func(l *budget.Limit, g *LimitGauges) error {
		if l.Hashed() {
			return nil
		}
		counters, err := c.counters(ctx, store, budget.CounterQuery{Limit: l, Count: math.MaxInt32})
		live := make(map[string]*Counter, len(counters))
		for i := range counters {
			live[counters[i].Key] = &counters[i]
		}
		p := c.planned()[l]
		g.Levels = make([]Level, len(p.keys))
		for i, key := range p.keys {
			g.Levels[i] = Level{Key: key, Max: p.amounts[key]}
			if counter := live[key]; counter != nil {
				g.Levels[i].Used, g.Levels[i].Max = counter.Used, counter.Allowance
			}
		}
		return err
	})
}

// survey reads the state of every budget and the totals of every limit, and calls visit for each limit.
func (c *Console) survey(ctx context.Context, store budget.Store, visit func(*budget.Limit, *LimitGauges) error) (*Gauges, error) {
	limits, _ := limitsNamed(c.budgets, "")
	summary, err := store.Summary(ctx, limits)
	if err != nil {
		return nil, err
	}
	gauges := &Gauges{Created: summary.Created.Time()}
	for _, b := range c.budgets {
		state, err := store.State(ctx, b.Name)
		if err != nil {
			return nil, err
		}
		gauges.Budgets = append(gauges.Budgets, budgetOf(b, state))
		for _, l := range b.Limits {
			g := LimitGauges{Limit: limitOf(l, state), LimitSummary: summary.Limits[len(gauges.Limits)]}
			if err := visit(l, &g); err != nil {
				return nil, err
			}
			gauges.Limits = append(gauges.Limits, g)
		}
	}
	return gauges, nil
}
