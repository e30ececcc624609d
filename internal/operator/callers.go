package operator

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// Caller is whom requests came from: an origin, the key of a counter, or both.
type Caller struct {
	// Origin is nil unless the caller is known by it, and empty for requests that had none.
	Origin *string `json:"origin,omitempty"`
	// Bucket is what the origin is counted under, in a budget that lists origins.
	Bucket string `json:"bucket,omitempty"`
	Limit  string `json:"limit,omitempty"`
	CallerKey
}

// Title returns the caller's name.
func (c Caller) Title() string {
	if c.Origin != nil {
		return origin.Name(*c.Origin)
	}
	return c.Label()
}

// Unlisted reports whether the caller has an origin that its budget could list, and does not.
func (c Caller) Unlisted() bool { return c.Bucket == origin.Unlisted && *c.Origin != "" }

// Nameless reports whether nothing at all tells the caller from others, as at the wallet door.
func (c Caller) Nameless() bool {
	return c.Key == "" && c.Bucket == "" && (c.Origin == nil || *c.Origin == "")
}

func originCaller(b *budget.Budget, from string) Caller {
	caller := Caller{Origin: &from}
	if b != nil && slices.ContainsFunc(b.Limits, func(l *budget.Limit) bool { return l.Keeps(budget.ByOrigin) && !saysNothing(l) }) {
		parsed, _ := origin.Parse(from) // what is no origin is unlisted
		caller.Bucket = b.Bucket(nil, parsed)
	}
	return caller
}

// saysNothing reports whether l is one of the two limits that an API always has, and the config left it unlimited.
func saysNothing(l *budget.Limit) bool {
	return (l.Name == budget.Allowance || l.Name == budget.Ceiling) && !l.EverFinite()
}

// callerOf returns whom an entry is about. A charge is known by its origin if a
// limit counted it by that, and otherwise by its first hashed key.
func (c *Console) callerOf(e Entry) Caller {
	var byKey *Caller
	for _, line := range e.Keys {
		switch l := c.limit(e.Budget, line.Limit); {
		case e.Action != budget.ActionCharge:
			return Caller{Limit: line.Limit, CallerKey: line.CallerKey}
		case l == nil:
		case l.Keeps(budget.ByOrigin):
			if e.Origin != "" {
				return originCaller(c.byName[e.Budget], e.Origin)
			}
		case l.Hashed() && byKey == nil:
			byKey = &Caller{Limit: line.Limit, CallerKey: line.CallerKey}
		}
	}
	switch {
	case byKey != nil:
		return *byKey
	case e.Action != budget.ActionCharge:
		return Caller{}
	}
	return originCaller(c.byName[e.Budget], e.Origin)
}

// Ranking is who spent most in one budget today.
type Ranking struct {
	Budget string
	// Unit is empty if the budget only counts requests.
	Unit string
	// Spenders is empty if every caller is Nameless.
	Spenders []Spender
	// Others is how many more callers there are, and Total what all of them spent.
	Others int
	Total  budget.Amount
	// Latest, if not 0, says that only so many of the latest entries were counted.
	Latest int
}

// Spender is what one caller spent.
type Spender struct {
	Caller
	Spent budget.Amount
	// Sizes holds the number of requests of each size, where the journal was read.
	Sizes map[string]int64
}

const (
	// journalSample is the most journal entries that are read for a ranking.
	journalSample = 2000
	spendersShown = 6
)

// ranking reads a day's journal if that is short, because only the journal knows
// origins that are not listed, and what each cost. Otherwise it takes the day's
// totals of the limit that says most about callers.
func (c *Console) ranking(ctx context.Context, store budget.Store, b *budget.Budget, s *Status) (Ranking, error) {
	limits := slices.SortedStableFunc(slices.Values(where(b.Limits, spends)), func(a, b *budget.Limit) int {
		return compareUnits(priceUnit(a), priceUnit(b))
	})
	r := Ranking{Budget: b.Name}
	var err error
	keyed := where(limits, func(l *budget.Limit) bool {
		return !l.Shared() && !slices.Equal(l.By, []budget.Dimension{budget.BySize})
	})
	if len(keyed) > 0 && s.requestsToday(b.Name).Spent > journalSample/2*budget.One {
		err = r.fillFromTotals(ctx, store, keyed[0], budget.MicrosOf(s.Time))
	} else if len(limits) > 0 {
		r.Unit = priceUnit(limits[0])
		err = c.fillFromJournal(ctx, store, &r, s.calendar.today)
	}
	slices.SortFunc(r.Spenders, func(a, b Spender) int {
		return cmp.Or(cmp.Compare(b.Spent, a.Spent), cmp.Compare(a.Key, b.Key), cmp.Compare(a.Title(), b.Title()))
	})
	for _, spender := range r.Spenders {
		r.Total = r.Total.Plus(spender.Spent)
	}
	r.Others = max(len(r.Spenders)-spendersShown, 0)
	r.Spenders = slices.Clone(first(r.Spenders, spendersShown))
	return r, err
}

func (r *Ranking) fillFromTotals(ctx context.Context, store budget.Store, l *budget.Limit, now budget.Micros) error {
	today := budget.DateOf(now, l.Window.Zone())
	rows, err := store.Report(ctx, budget.ReportQuery{Limit: l, From: today, To: today})
	r.Unit = priceUnit(l)
	for _, row := range rows {
		r.Spenders = append(r.Spenders, Spender{Caller: Caller{Limit: l.Name, CallerKey: callerKeyOf(l, row.Key, row.Revealed)}, Spent: row.Spent})
	}
	return err
}

func (c *Console) fillFromJournal(ctx context.Context, store budget.Store, r *Ranking, since budget.Micros) error {
	entries, next, err := store.Journal(ctx, budget.JournalQuery{Budget: r.Budget, Since: since, Count: journalSample})
	if next != "" && len(entries) == journalSample {
		r.Latest = journalSample
	}
	byName := map[string]Spender{}
	for _, e := range c.entriesOf(entries) {
		if e.Action != budget.ActionCharge || e.Outcome != budget.Kept && e.Outcome != budget.Uncertain {
			continue
		}
		caller := c.callerOf(e)
		spender, known := byName[caller.Title()]
		if !known {
			spender = Spender{Caller: caller, Sizes: map[string]int64{}}
		}
		spender.Sizes[e.Size]++
		spender.Spent = spender.Spent.Plus(c.costIn(e, r.Unit))
		byName[caller.Title()] = spender
	}
	r.Spenders = slices.Collect(maps.Values(byName))
	return err
}

// costIn returns what a charge cost in a unit, or one request for the empty unit.
func (c *Console) costIn(e Entry, unit string) (cost budget.Amount) {
	if unit == "" {
		return budget.One
	}
	for _, line := range e.Keys {
		if priceUnit(c.limit(e.Budget, line.Limit)) == unit {
			cost = max(cost, line.Amount)
		}
	}
	return cost
}
