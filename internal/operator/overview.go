package operator

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// scanBound is the most live keys that an overview reads of one limit, to find its fullest.
	scanBound = 20_000
	// candidates is how many of a limit's most used counters are searched for the fullest.
	candidates = 500

	fullestShown = 4
	busiestShown = 5
	refusedShown = 10
	entriesShown = 10
)

// Overview is what the dashboard's front page shows beside the Status, for one budget or for all.
type Overview struct {
	Spent   []Spending
	Wallets []*Wallet
	// Requests is today's flow of requests, and Busiest its largest parts, by budget.
	Requests Flow
	Busiest  []Flow
	// Flows holds all flows of the last Days days.
	Flows []Flow
	// Rankings is for the busiest budgets.
	Rankings []Ranking
	Refusals *Refusals
	Budgets  []BudgetOverview
	Entries  []CallerEntry
}

// CallerEntry is an entry, and whom it is about.
type CallerEntry struct {
	Entry
	Caller Caller
}

// BudgetOverview is a budget, and those of its limits that limit anything.
type BudgetOverview struct {
	Budget
	// PaidBy names the budget whose refusals are this one's too.
	PaidBy string
	Limits []LimitOverview
}

// LimitOverview is a limit and its fullest counters.
type LimitOverview struct {
	Limit
	Config *budget.Limit
	// Keys is the number of live counters. Fullest is empty if they are very many.
	Keys    int
	Fullest []Counter
	// UsedUp is how many keys, at least, have no room or are refusing.
	UsedUp int
	// RunsOut is when a shared limit will be used up at its present pace, or the zero time if room returns first.
	RunsOut time.Time
}

// Overview returns the figures of one budget, or of all for an empty name.
func (c *Console) Overview(ctx context.Context, store budget.Store, s *Status, name string) (*Overview, error) {
	budgets, err := c.budgetOrAll(name)
	if err != nil {
		return nil, err
	}
	o := &Overview{Flows: s.flowsIn(budgets), Wallets: where(s.Wallets, func(w *Wallet) bool { return name == "" || w.Budget == name })}
	o.Spent = spendingOf(budgets, o.Flows, s.calendar)
	for _, b := range budgets {
		if today := s.requestsToday(b.Name); today != (Flow{Budget: b.Name}) {
			o.Requests.Add(today)
			o.Busiest = append(o.Busiest, today)
		}
	}
	slices.SortStableFunc(o.Busiest, func(a, b Flow) int { return cmp.Compare(b.Spent, a.Spent) })
	o.Busiest = first(o.Busiest, busiestShown)
	o.Refusals, _ = c.Refusals(name, refusedShown)
	return o, together(
		func() (err error) { o.Rankings, err = c.rankings(ctx, store, s, o.Busiest); return err },
		func() (err error) { o.Budgets, err = c.budgetOverviews(ctx, store, s, budgets); return err },
		func() (err error) {
			o.Entries, _, err = c.callerEntries(ctx, store, budget.JournalQuery{Budget: name, Count: entriesShown})
			return err
		},
	)
}

// Add adds the figures of another flow.
func (f *Flow) Add(other Flow) {
	f.Spent, f.Refused, f.ShadowRefused = f.Spent.Plus(other.Spent), f.Refused+other.Refused, f.ShadowRefused+other.ShadowRefused
}

func (s *Status) requestsToday(name string) Flow {
	sum := Flow{Budget: name}
	for _, f := range s.flows[name] {
		if f.Unit == "" && f.Start >= s.calendar.today {
			sum.Add(f)
		}
	}
	return sum
}

func (c *Console) callerEntries(ctx context.Context, store budget.Store, q budget.JournalQuery) (shown []CallerEntry, next string, err error) {
	entries, next, err := store.Journal(ctx, q)
	for _, e := range c.entriesOf(entries) {
		shown = append(shown, CallerEntry{e, c.callerOf(e)})
	}
	return shown, next, err
}

func (c *Console) rankings(ctx context.Context, store budget.Store, s *Status, busiest []Flow) ([]Ranking, error) {
	rankings, err := each(busiest, func(f Flow) (Ranking, error) { return c.ranking(ctx, store, c.byName[f.Budget], s) })
	for i, r := range rankings {
		if !slices.ContainsFunc(r.Spenders, func(s Spender) bool { return !s.Nameless() }) {
			rankings[i].Spenders = nil
		}
	}
	slices.SortStableFunc(rankings, func(a, b Ranking) int { return compareUnits(a.Unit, b.Unit) })
	return rankings, err
}

func (c *Console) budgetOverviews(ctx context.Context, store budget.Store, s *Status, budgets []*budget.Budget) ([]BudgetOverview, error) {
	limits := limitsOf(budgets)
	few := func(l *budget.Limit) bool { return s.survey.totals[l].Keys <= scanBound }
	standings := standings{states: s.survey.states}
	var live [][]budget.Counter
	var hasher *budget.Hasher
	if err := together(
		func() (err error) { hasher, err = store.Hasher(ctx); return err },
		func() (err error) { standings.set, err = readSetAmounts(ctx, store, where(limits, few)); return err },
		func() (err error) {
			live, err = each(limits, func(l *budget.Limit) ([]budget.Counter, error) {
				if shared := standings.states[l.Budget].shared[l]; shared != nil {
					return []budget.Counter{*shared}, nil
				}
				if !hasKeys(l) || !few(l) || s.survey.totals[l].Keys == 0 {
					return nil, nil
				}
				return c.liveCounters(ctx, store, budget.CounterQuery{Limit: l, Count: candidates, MostUsed: true})
			})
			return err
		},
	); err != nil {
		return nil, err
	}
	byBudget := map[string][]LimitOverview{}
	for i, l := range limits {
		if saysNothing(l) && len(standings.set[l]) == 0 {
			continue
		}
		limit := LimitOverview{Limit: standings.limitOf(l, hasher), Config: l, Keys: s.survey.totals[l].Keys, RunsOut: s.runsOut[l]}
		counters := standings.set.countersOf(l, live[i])
		urgency := func(c Counter) float64 { return min(c.Fullness(), 1) + map[bool]float64{true: 1}[c.Refusing] }
		slices.SortStableFunc(counters, func(a, b Counter) int { return cmp.Compare(urgency(b), urgency(a)) })
		limit.UsedUp = len(where(counters, func(c Counter) bool { return urgency(c) >= 1 }))
		limit.Fullest = slices.Clone(first(counters, fullestShown))
		byBudget[l.Budget] = append(byBudget[l.Budget], limit)
	}
	overviews := make([]BudgetOverview, len(budgets))
	for i, b := range budgets {
		overviews[i] = BudgetOverview{budgetOf(b, standings.states[b.Name]), b.PaidBy, byBudget[b.Name]}
	}
	return overviews, nil
}
