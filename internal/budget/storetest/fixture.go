package storetest

import (
	"context"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	one = budget.One
	day = 24 * time.Hour
)

// start is a Wednesday morning.
var start = time.Date(2030, time.January, 9, 10, 20, 0, 0, time.UTC)

// reporter is what testing.T and rapid.T have in common.
type reporter interface {
	Helper()
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// fixture is a store on a clock of its own. Its methods fail the test on any error.
type fixture struct {
	reporter
	ctx    context.Context
	clock  *Clock
	store  budget.Store
	open   Open
	log    *zap.Logger
	logs   *observer.ObservedLogs
	limits []*budget.Limit
}

func newFixture(t reporter, open Open) *fixture {
	core, logs := observer.New(zap.InfoLevel)
	f := &fixture{reporter: t, ctx: context.Background(), clock: NewClock(start), open: open, log: zap.New(core), logs: logs}
	f.reopen(0)
	return f
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatalf("unexpected error: %v", err)
	}
}

func equal[T any](f *fixture, what string, got, want T) {
	f.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		f.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func (f *fixture) close() {
	if f.store != nil {
		store := f.store
		f.store = nil
		f.must(store.Close())
	}
}

// reopen stops the store cleanly, and starts it with the same limits after downtime.
func (f *fixture) reopen(downtime time.Duration) {
	f.Helper()
	f.close()
	f.clock.Step(downtime)
	f.clock.restart()
	store, err := f.open(f.clock.Now, func() *zap.Logger { return f.log })
	f.must(err)
	f.store = store
	f.configure(f.limits...)
}

func (f *fixture) configure(limits ...*budget.Limit) {
	f.limits = limits
	f.store.Configure(limits, budget.DefaultRetain)
}

// limit puts one more limit of the budget "api" in force.
func (f *fixture) limit(name string, amount budget.Amount, window *budget.Window, options ...func(*budget.Limit)) *budget.Limit {
	l := newLimit(name, amount, window, options...)
	f.configure(append(f.limits, l)...)
	return l
}

func newLimit(name string, amount budget.Amount, window *budget.Window, options ...func(*budget.Limit)) *budget.Limit {
	l := &budget.Limit{Budget: "api", Name: name, Amount: amount, Window: window, MaxKeys: budget.DefaultMaxKeys}
	for _, option := range options {
		option(l)
	}
	return l
}

func keyed(l *budget.Limit)  { l.By = []budget.Dimension{budget.ByOrigin} }
func shadow(l *budget.Limit) { l.Shadow = true }
func priced(l *budget.Limit) { l.Priced = true }

func maxKeys(n int) func(*budget.Limit)     { return func(l *budget.Limit) { l.MaxKeys = n } }
func inBudget(b string) func(*budget.Limit) { return func(l *budget.Limit) { l.Budget = b } }

func daily() *budget.Window  { return budget.CalendarWindow(budget.Day, time.UTC) }
func hourly() *budget.Window { return budget.RollingWindow(time.Hour) }

func (f *fixture) zone(name string) *time.Location {
	zone, err := time.LoadLocation(name)
	f.must(err)
	return zone
}

func (f *fixture) now() budget.Micros { return f.clock.Now().Wall }

func (f *fixture) advanceTo(wall budget.Micros) { f.clock.Advance(duration(wall - f.now())) }

// at reads a time in RFC 3339 form.
func (f *fixture) at(text string) budget.Micros {
	t, err := time.Parse(time.RFC3339, text)
	f.must(err)
	return budget.MicrosOf(t)
}

func charge(l *budget.Limit, key string, cost budget.Amount) budget.Charge {
	return budget.Charge{Limit: l, Key: key, Amount: l.Amount, Cost: cost}
}

func request(charges ...budget.Charge) *budget.Request {
	return &budget.Request{Budget: charges[0].Limit.Budget, Charges: charges}
}

// flight is a request that a store has decided on.
type flight struct {
	*budget.Request
	reservation budget.Reservation // nil if it was refused
}

func (f *fixture) try(r *budget.Request) flight {
	f.Helper()
	reservation, err := f.store.Reserve(f.ctx, r)
	f.must(err)
	if refusal := r.Refusal(); (refusal == nil) != (reservation != nil) {
		f.Fatalf("the reservation is %v, but the refusal is %+v", reservation, refusal)
	}
	equal(f, "time of the decision", r.At, f.now())
	return flight{r, reservation}
}

// admit reserves charges that must fit.
func (f *fixture) admit(charges ...budget.Charge) flight {
	f.Helper()
	r := f.try(request(charges...))
	if c := r.Refusal(); c != nil {
		f.Fatalf("limit %s refused key %q: %+v", c.Limit.Name, c.Key, c.Standing)
	}
	return r
}

// refuse tries charges that must not fit.
func (f *fixture) refuse(charges ...budget.Charge) flight {
	f.Helper()
	r := f.try(request(charges...))
	if r.reservation != nil {
		f.Fatalf("admitted, with %+v", r.Charges[0].Standing)
	}
	return r
}

// settle ends a request with one Final for each charge.
func (f *fixture) settle(r flight, s budget.Settlement, finals ...budget.Amount) {
	f.Helper()
	for i, final := range finals {
		r.Charges[i].Final = final
	}
	f.must(r.reservation.Settle(f.ctx, s))
}

var (
	kept      = budget.Settlement{Outcome: budget.Kept, Status: 200}
	refunded  = budget.Settlement{Outcome: budget.Refunded, Status: 409}
	uncertain = budget.Settlement{Outcome: budget.Uncertain}
)

func costs(r flight) (amounts []budget.Amount) {
	for _, c := range r.Charges {
		amounts = append(amounts, c.Cost)
	}
	return amounts
}

func (f *fixture) keep(r flight)   { f.Helper(); f.settle(r, kept, costs(r)...) }
func (f *fixture) refund(r flight) { f.Helper(); f.settle(r, refunded) }

// spend admits and keeps.
func (f *fixture) spend(charges ...budget.Charge) flight {
	f.Helper()
	r := f.admit(charges...)
	f.keep(r)
	return r
}

func (f *fixture) peek(c budget.Charge) budget.Standing {
	f.Helper()
	r := request(c)
	f.must(f.store.Peek(f.ctx, r, budget.Current))
	return r.Charges[0].Standing
}

func (f *fixture) wantUsed(l *budget.Limit, key string, want budget.Amount) {
	f.Helper()
	if got := f.peek(charge(l, key, 0)).Used; got != want {
		f.Fatalf("at %s, limit %s has used %s for key %q, want %s", f.now().Time(), l.Name, got, key, want)
	}
}

func (f *fixture) grant(l *budget.Limit, key string, amount budget.Amount) budget.Standing {
	f.Helper()
	c := charge(l, key, amount)
	_, err := f.store.Grant(f.ctx, &c, "")
	f.must(err)
	return c.Standing
}

func (f *fixture) reset(l *budget.Limit, key string) budget.Standing {
	f.Helper()
	c := charge(l, key, 0)
	f.must(f.store.Reset(f.ctx, &c))
	return c.Standing
}

func (f *fixture) totals(l *budget.Limit) budget.LimitSummary {
	f.Helper()
	summary, err := f.store.Summary(f.ctx, []*budget.Limit{l})
	f.must(err)
	return summary.Limits[0]
}

func (f *fixture) counters(q budget.CounterQuery) []budget.Counter {
	f.Helper()
	counters, err := f.store.Counters(f.ctx, q)
	f.must(err)
	return counters
}

// keysOf returns the keys of all counters that q selects.
func (f *fixture) keysOf(q budget.CounterQuery) (keys []string) {
	f.Helper()
	q.Count = 1000
	for _, c := range f.counters(q) {
		keys = append(keys, c.Key)
	}
	return keys
}

// journal reads every page of q.
func (f *fixture) journal(q budget.JournalQuery) (all []budget.Entry) {
	f.Helper()
	if q.Count == 0 {
		q.Count = 100
	}
	for {
		entries, next, err := f.store.Journal(f.ctx, q)
		f.must(err)
		if len(entries) > q.Count {
			f.Fatalf("a page of %d holds %d entries", q.Count, len(entries))
		}
		all = append(all, entries...)
		if next == "" {
			return all
		}
		if next == q.After {
			f.Fatalf("the cursor %q does not move", next)
		}
		q.After = next
	}
}

func (f *fixture) history(name string, since budget.Micros) []budget.Hour {
	f.Helper()
	hours, err := f.store.History(f.ctx, name, since)
	f.must(err)
	return hours
}

// wantState allows for the second by which a state may be old.
func (f *fixture) wantState(want budget.State) {
	f.Helper()
	f.clock.Advance(time.Second)
	state, err := f.store.State(f.ctx, "api")
	f.must(err)
	equal(f, "state", state, want)
}
