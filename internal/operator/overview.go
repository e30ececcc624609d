package operator

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

const (
	// sampleSize is how many of the latest journal entries tell who calls, and how fast.
	sampleSize = 5000
	// candidates is how many of a hashed limit's most used counters are searched for the fullest.
	candidates = 200
	// fewestForPace is how many recent charges make a pace, and not a coincidence.
	fewestForPace = 5
	// Days is how far back an overview's history goes.
	Days = 30

	fullestShown = 4
	callersShown = 8
	entriesShown = 12
)

// Overview is everything that the dashboard shows.
type Overview struct {
	Now, Created time.Time
	Budgets      []BudgetOverview
	Hours        []Hour
	// Callers is counted over the Sampled latest entries, of which Entries has the first few.
	Callers []Caller
	Sampled int64
	Entries []Entry
}

// BudgetOverview is a budget and its limits.
type BudgetOverview struct {
	Budget
	Limits []LimitOverview
}

// LimitOverview is a limit and its fullest counters.
type LimitOverview struct {
	Limit
	Priced, Calendar bool
	// Keys is the number of live counters. UsedUp of them, or more if Partial, have no room.
	Keys, UsedUp int
	Partial      bool
	Fullest      []Forecast
}

// Forecast is a counter, and when it runs out at its present pace. That is the
// zero time if room returns before then.
type Forecast struct {
	Counter
	RunsOut time.Time
}

// Caller is an origin or a hashed key, whichever its budget counts by. Name is empty for requests with neither.
type Caller struct {
	Budget, Name string
	// Unlisted says that the budget keeps counters by origin, and does not list this one.
	Unlisted bool
	// Charged counts requests that were not given back. TurnedAway is known for unlisted origins only.
	Charged, TurnedAway int64
}

// Overview returns the state at now. turnedAway holds the refusals of unlisted
// origins by budget and origin, which the journal does not record.
func (c *Console) Overview(ctx context.Context, store budget.Store, now time.Time, turnedAway map[string]map[string]int64) (*Overview, error) {
	journal, err := c.Journal(ctx, store, budget.JournalQuery{Count: sampleSize})
	if err != nil {
		return nil, err
	}
	history, err := c.History(ctx, store, "", budget.MicrosOf(now.AddDate(0, 0, -Days)))
	if err != nil {
		return nil, err
	}
	limits := map[string][]LimitOverview{}
	gauges, err := c.survey(ctx, store, func(l *budget.Limit, g *LimitGauges) error {
		limit := LimitOverview{Limit: g.Limit, Priced: l.Priced, Calendar: l.Window.Calendar(), Keys: g.Keys}
		counters, err := c.fullest(ctx, store, l, &limit)
		for _, counter := range counters {
			limit.Fullest = append(limit.Fullest, Forecast{counter, runsOut(counter, l.Window, now, journal)})
		}
		limits[l.Budget] = append(limits[l.Budget], limit)
		return err
	})
	if err != nil {
		return nil, err
	}
	o := &Overview{
		Now: now, Created: gauges.Created, Hours: history.Hours, Callers: c.topCallers(journal.Entries, turnedAway),
		Sampled: int64(len(journal.Entries)), Entries: slices.Clone(first(journal.Entries, entriesShown)),
	}
	for _, b := range gauges.Budgets {
		o.Budgets = append(o.Budgets, BudgetOverview{b, limits[b.Budget]})
	}
	return o, nil
}

func first[T any](items []T, n int) []T { return items[:min(len(items), n)] }

// fullest returns the counters of l that are nearest their allowance, and notes in limit how many have reached it.
func (c *Console) fullest(ctx context.Context, store budget.Store, l *budget.Limit, limit *LimitOverview) ([]Counter, error) {
	q := budget.CounterQuery{Limit: l, Count: math.MaxInt32, MostUsed: true}
	if l.Hashed() {
		q.Count = candidates
	}
	counters, err := c.counters(ctx, store, q)
	slices.SortStableFunc(counters, func(a, b Counter) int { return cmp.Compare(b.Fullness(), a.Fullness()) })
	for _, counter := range counters {
		if counter.Remaining == 0 {
			limit.UsedUp++
		}
	}
	limit.Partial = limit.UsedUp == q.Count
	return first(counters, fullestShown), err
}

// runsOut extends the faster of two paces: the average since the oldest use
// that still counts, and that of the last hour, which shows a runaway sooner.
func runsOut(c Counter, w *budget.Window, now time.Time, journal *Journal) time.Time {
	if c.Used == 0 || c.Remaining == 0 || c.Allowance == budget.Unlimited || c.ResetsAt == nil {
		return time.Time{}
	}
	length := time.Duration(w.Length(budget.MicrosOf(now))) * time.Microsecond
	left := c.ResetsAt.Sub(now)
	// A window's first moments say little, so they count as a quarter of it.
	average := c.Used.Float() / max(length-left, length/4).Seconds()
	seconds := c.Remaining.Float() / max(average, recentPace(c, min(length, time.Hour), now, journal))
	if seconds >= left.Seconds() {
		return time.Time{}
	}
	return now.Add(time.Duration(seconds * float64(time.Second)))
}

// recentPace returns what c was charged per second over span, or over as much of it as journal covers.
func recentPace(c Counter, span time.Duration, now time.Time, journal *Journal) float64 {
	if n := len(journal.Entries); n > 0 && journal.Next != "" {
		span = min(span, max(now.Sub(journal.Entries[n-1].Time), time.Second))
	}
	var spent budget.Amount
	charges := 0
	for i := range journal.Entries {
		e := &journal.Entries[i]
		if e.Budget != c.Budget || !e.charged() || now.Sub(e.Time) > span {
			continue
		}
		for _, line := range e.Keys {
			if line.Limit == c.Limit && line.Key == c.Key {
				spent, charges = spent.Plus(line.Amount), charges+1
			}
		}
	}
	if charges < fewestForPace {
		return 0
	}
	return min(spent, c.Used).Float() / span.Seconds()
}

func (e *Entry) charged() bool {
	return e.Action == budget.ActionCharge && e.Outcome != budget.Refunded
}

// Who returns the origin that an entry is about or else, if it has one, its first key that names a caller.
func (e Entry) Who() string {
	for _, line := range e.Keys {
		if e.Origin == "" && line.Key != "" && line.Key != e.Size {
			return line.Name()
		}
	}
	return e.Origin
}

func (c *Console) topCallers(entries []Entry, turnedAway map[string]map[string]int64) []Caller {
	tally := map[[2]string]*Caller{}
	caller := func(budgetName, name string) *Caller {
		id := [2]string{budgetName, name}
		if tally[id] == nil {
			tally[id] = &Caller{Budget: budgetName, Name: name, Unlisted: c.unlisted(budgetName, name)}
		}
		return tally[id]
	}
	for i := range entries {
		if e := &entries[i]; e.charged() {
			caller(e.Budget, c.callerOf(e)).Charged++
		}
	}
	for budgetName, origins := range turnedAway {
		for name, n := range origins {
			caller(budgetName, name).TurnedAway += n
		}
	}

	// Unlisted origins have places of their own, so that busy listed ones cannot hide whom to list.
	var top []Caller
	places := map[bool]int{}
	for _, caller := range slices.SortedFunc(maps.Values(tally), func(a, b *Caller) int {
		return cmp.Or(cmp.Compare(b.Charged+b.TurnedAway, a.Charged+a.TurnedAway), cmp.Compare(a.Budget, b.Budget), cmp.Compare(a.Name, b.Name))
	}) {
		if places[caller.Unlisted]++; places[caller.Unlisted] <= callersShown {
			top = append(top, *caller)
		}
	}
	return top
}

// callerOf returns the origin of e if a limit counted it by that, and otherwise
// its first key that comes from an address or a placeholder.
func (c *Console) callerOf(e *Entry) (name string) {
	for _, line := range e.Keys {
		switch l := c.limit(e.Budget, line.Limit); {
		case l == nil:
		case l.Keeps(budget.ByOrigin) && e.Origin != "":
			return e.Origin
		case l.Hashed():
			name = cmp.Or(name, line.Name())
		}
	}
	return cmp.Or(name, e.Origin)
}

func (c *Console) unlisted(budgetName, name string) bool {
	b, err := c.budget(budgetName)
	if err != nil || !slices.ContainsFunc(b.Limits, func(l *budget.Limit) bool { return l.Keeps(budget.ByOrigin) }) {
		return false
	}
	o, err := origin.Parse(name)
	return err == nil && b.Bucket(nil, o) == origin.Unlisted
}
