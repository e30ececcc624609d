package operator

import (
	"context"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/meter"
)

// budgetState is a budget's state, and the counters of its shared limits.
type budgetState struct {
	paused bool
	shared map[*budget.Limit]*budget.Counter
	// lost holds the limits that a repair has left used up for every key.
	lost map[*budget.Limit]bool
}

// readState is the one place where the operator's views learn which shared limits are refusing.
func readState(ctx context.Context, store budget.Store, b *budget.Budget) (budgetState, error) {
	r := budget.Request{Budget: b.Name}
	for _, l := range where(b.Limits, hasCounters) {
		if l.Shared() {
			r.Charges = append(r.Charges, l.Charge(nil, nil, 0))
		} else {
			// No caller has the empty key, so only a repair can have used it up.
			r.Charges = append(r.Charges, budget.Charge{Limit: l, Amount: budget.One, Listed: true})
		}
	}
	var state budget.State
	if err := together(
		func() (err error) { state, err = store.State(ctx, b.Name); return err },
		func() error { return store.Peek(ctx, &r, budget.Current) },
	); err != nil {
		return budgetState{}, err
	}
	s := budgetState{paused: state.Paused, shared: map[*budget.Limit]*budget.Counter{}, lost: map[*budget.Limit]bool{}}
	for _, charge := range r.Charges {
		if charge.Limit.Shared() {
			s.shared[charge.Limit] = &budget.Counter{Standing: charge.Standing}
		} else {
			s.lost[charge.Limit] = charge.Standing.Verdict != budget.Fits
		}
	}
	for _, refusing := range state.Refusing {
		if counter := s.shared[b.Limit(refusing.Limit)]; counter != nil {
			counter.RefusedAt, counter.Standing.ResetsAt = refusing.At, refusing.Until
		}
	}
	return s, nil
}

// refusing reports whether l is a shared limit that is refusing.
func (s budgetState) refusing(l *budget.Limit) bool {
	return s.shared[l] != nil && s.shared[l].RefusedAt != 0
}

func readStates(ctx context.Context, store budget.Store, budgets []*budget.Budget) (map[string]budgetState, error) {
	states, err := each(budgets, func(b *budget.Budget) (budgetState, error) { return readState(ctx, store, b) })
	byName := map[string]budgetState{}
	for i, b := range budgets {
		byName[b.Name] = states[i]
	}
	return byName, err
}

// standings is the state of some budgets, and the amounts that are set in them.
type standings struct {
	states map[string]budgetState
	set    setAmounts
}

func readStandings(ctx context.Context, store budget.Store, budgets []*budget.Budget) (s standings, err error) {
	err = together(
		func() (err error) { s.states, err = readStates(ctx, store, budgets); return err },
		func() (err error) { s.set, err = readSetAmounts(ctx, store, limitsOf(budgets)); return err },
	)
	return s, err
}

// survey is the state of all budgets. The findings and the metrics both come
// from it, so that the dashboard and the alerts cannot disagree.
type survey struct {
	now, created time.Time
	budgets      []budgetSurvey
	states       map[string]budgetState
	totals       map[*budget.Limit]budget.LimitSummary
}

type budgetSurvey struct {
	*budget.Budget
	upstream, price meter.Failure
	distrusting     bool
	// wallet is nil unless the budget is reconciled.
	wallet *Wallet
}

func (c *Console) survey(ctx context.Context, store budget.Store) (*survey, error) {
	s := &survey{now: c.options.Now(), totals: map[*budget.Limit]budget.LimitSummary{}}
	limits := limitsOf(c.budgets)
	var summary budget.Summary
	if err := together(
		func() (err error) { summary, err = store.Summary(ctx, limits); return err },
		func() (err error) { s.states, err = readStates(ctx, store, c.budgets); return err },
		func() (err error) {
			s.budgets, err = each(c.budgets, func(b *budget.Budget) (budgetSurvey, error) { return c.surveyBudget(ctx, store, b, s.now) })
			return err
		},
	); err != nil {
		return nil, err
	}
	s.created = summary.Created.Time()
	for i, l := range limits {
		s.totals[l] = summary.Limits[i]
	}
	return s, nil
}

func (c *Console) surveyBudget(ctx context.Context, store budget.Store, b *budget.Budget, now time.Time) (budgetSurvey, error) {
	s := budgetSurvey{Budget: b}
	s.upstream, s.price = c.options.Activity(b.Name).Failures(budget.MicrosOf(now))
	memo, err := store.Memo(ctx, b.Name, budget.DistrustMemo)
	if s.distrusting = memo != ""; err == nil && b.Reconcile != nil {
		s.wallet, err = c.wallet(ctx, store, b, now)
	}
	return s, err
}
