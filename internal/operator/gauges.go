package operator

import (
	"context"
	"slices"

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
			if slices.ContainsFunc(l.By, func(d budget.Dimension) bool { return d != budget.ByOrigin && d != budget.BySize }) {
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

// Gauges is the state of every budget, for a scrape. Its size follows the config, and not the traffic.
type Gauges struct {
	*survey
	// levels has a level for each key that the config allows, used or not.
	levels map[*budget.Limit][]level
}

// level is how full one counter is.
type level struct {
	key       string
	used, max budget.Amount
}

// Gauges reads the figures of a scrape.
func (c *Console) Gauges(ctx context.Context, store budget.Store) (*Gauges, error) {
	g := &Gauges{levels: map[*budget.Limit][]level{}}
	planned := where(limitsOf(c.budgets), func(l *budget.Limit) bool { return c.planned()[l].keys != nil })
	var live [][]budget.Counter
	var set setAmounts
	if err := together(
		func() (err error) { g.survey, err = c.survey(ctx, store); return err },
		func() (err error) { set, err = readSetAmounts(ctx, store, where(planned, hasKeys)); return err },
		func() (err error) {
			live, err = each(planned, func(l *budget.Limit) ([]budget.Counter, error) {
				if !hasKeys(l) {
					return nil, nil
				}
				return c.liveCounters(ctx, store, budget.CounterQuery{Limit: l, Count: everything})
			})
			return err
		},
	); err != nil {
		return nil, err
	}
	for i, l := range planned {
		standings := map[string]budget.Standing{}
		for _, counter := range slices.Concat(set.unused(l), live[i]) {
			standings[counter.Key] = counter.Standing
		}
		if shared := g.states[l.Budget].shared[l]; shared != nil {
			standings[""] = shared.Standing
		}
		p := c.planned()[l]
		for _, key := range p.keys {
			standing, known := standings[key]
			if !known {
				standing.Allowance = p.amounts[key]
			}
			g.levels[l] = append(g.levels[l], level{key, standing.Used, standing.Allowance})
		}
	}
	return g, nil
}
