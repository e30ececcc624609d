// Package operatortest gives tests three budgets on a real ledger, with a clock that they set.
package operatortest

import (
	"context"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
	"github.com/caddy-budget/caddy-budget/internal/meter"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// Noon is where a gateway's clock starts.
var Noon = time.Date(2026, time.June, 10, 12, 0, 0, 0, time.UTC)

// Gateway has these budgets, whose limits a test may change before Start:
//
//	pool    allowance: 20 per day of each size for https://app.example, but 2 large; 3 for the unlisted
//	        ceiling:   30 per hour
//	wallet  ceiling:   10 per hour;  single: 2 BZZ per request;  daily: 5 BZZ per day
//	api     tokens:    100000 per month by Authorization, but 2000000 for "bearer gold"
type Gateway struct {
	*operator.Console
	Store             budget.Store
	Pool, Wallet, API *budget.Budget
	// More holds further budgets.
	More []*budget.Budget
	// Activity is by budget.
	Activity map[string]*meter.Activity

	t   testing.TB
	now atomic.Int64
}

// New returns a gateway that is not started.
func New(t testing.TB) *Gateway {
	const one = budget.One
	day, hour := budget.CalendarWindow(budget.Day, time.UTC), budget.RollingWindow(time.Hour)
	g := &Gateway{t: t, Activity: map[string]*meter.Activity{}}
	g.Set(Noon)
	g.Pool = &budget.Budget{Name: "pool", API: "swarm_pool", Sizes: []string{"small", "medium", "large"}, ListsAllowances: true, Limits: []*budget.Limit{
		{Name: budget.Allowance, Window: day, By: []budget.Dimension{budget.ByOrigin, budget.BySize}, For: map[string]budget.Amount{}},
		{Name: budget.Ceiling, Amount: 30 * one, Window: hour},
	}}
	g.Allow("https://app.example", "", 20)
	g.Allow("https://app.example", "large", 2)
	g.Allow(origin.Unlisted, "", 3)
	g.Wallet = &budget.Budget{Name: "wallet", API: "bee", Limits: []*budget.Limit{
		{Name: budget.Ceiling, Amount: 10 * one, Window: hour},
		{Name: "single", Amount: 2 * one, Unit: "BZZ", Priced: true, Window: budget.RequestWindow()},
		{Name: "daily", Amount: 5 * one, Unit: "BZZ", Priced: true, Window: day},
	}}
	g.API = &budget.Budget{Name: "api", Limits: []*budget.Limit{{
		Name: "tokens", Amount: 100_000 * one, Unit: "tokens", Priced: true, Window: budget.CalendarWindow(budget.Month, time.UTC),
		By: []budget.Dimension{budget.ByAuthorization}, For: map[string]budget.Amount{"bearer gold": 2_000_000 * one},
	}}}
	return g
}

// Allow adds an allowance line to the pool. An empty size stands for all.
func (g *Gateway) Allow(name, size string, amount budget.Amount) {
	l := g.Pool.Limit(budget.Allowance)
	line := budget.AllowanceLine{Origin: name, Sizes: strings.Fields(size), Amount: amount * budget.One}
	if err := g.Pool.AddAllowance(l, line, g.Pool.Sizes); err != nil {
		g.t.Fatal(err)
	}
	g.Pool.Origins.Merge(l.Origins)
}

// Start opens a new ledger and puts the budgets in force.
func (g *Gateway) Start() *Gateway {
	store, err := boltstore.Open(filepath.Join(g.t.TempDir(), "ledger.db"), boltstore.Options{Clock: func() budget.Instant {
		now := budget.Micros(g.now.Load())
		return budget.Instant{Wall: now, Running: now}
	}})
	if err != nil {
		g.t.Fatal(err)
	}
	g.t.Cleanup(func() { store.Close() })
	budgets := append([]*budget.Budget{g.Pool, g.Wallet, g.API}, g.More...)
	var limits []*budget.Limit
	for _, b := range budgets {
		g.Activity[b.Name] = new(meter.Activity)
		for _, l := range b.Limits {
			l.Budget, l.MaxKeys = b.Name, budget.DefaultMaxKeys
			limits = append(limits, l)
		}
	}
	store.Configure(limits, budget.DefaultRetain)
	g.Store, g.Console = store, g.ConsoleOf(budgets...)
	return g
}

// ConsoleOf returns the console of a config that has only these budgets.
func (g *Gateway) ConsoleOf(budgets ...*budget.Budget) *operator.Console {
	return operator.NewConsole(budgets, operator.Options{
		Now: g.Now, Retain: budget.DefaultRetain, Activity: func(name string) *meter.Activity { return g.Activity[name] },
	})
}

// Consult is for a dashboard.
func (g *Gateway) Consult(ask func(*operator.Console, budget.Store) error) error {
	return ask(g.Console, g.Store)
}

// AddStamps adds a front door whose purchases the wallet pays for:
//
//	stamps  allowance: unlimited;  caller: 0.5 BZZ per day by ip;  daily: 2 BZZ per day
func (g *Gateway) AddStamps() *budget.Budget {
	day := budget.CalendarWindow(budget.Day, time.UTC)
	b := &budget.Budget{Name: "stamps", API: "swarm_stamps", Sizes: g.Pool.Sizes, PaidBy: g.Wallet.Name, Limits: []*budget.Limit{
		{Name: budget.Allowance, Amount: budget.Unlimited, Window: day, By: []budget.Dimension{budget.ByOrigin, budget.BySize}},
		{Name: "caller", Amount: budget.One / 2, Unit: "BZZ", Priced: true, Window: day, By: []budget.Dimension{budget.ByIP}},
		{Name: "daily", Amount: 2 * budget.One, Unit: "BZZ", Priced: true, Window: day},
	}}
	g.More = append(g.More, b)
	return b
}

// Fund gives the wallet a balance and a daily pace in BZZ, as if it had just been reconciled.
func (g *Gateway) Fund(balance, pace float64) {
	g.Wallet.Reconciled = func() (*budget.Reconciliation, error) {
		return &budget.Reconciliation{
			At: budget.MicrosOf(g.Now().Add(-20 * time.Second)), Balance: amount(balance), Pace: amount(pace), Gas: amount(0.48), Unit: "BZZ", GasUnit: "xDAI",
		}, nil
	}
	g.Wallet.Reconcile = func(context.Context, budget.Store) (*budget.Reconciliation, error) { return g.Wallet.Reconciled() }
}

// GoAround records that the wallet paid for a batch around the gateway.
func (g *Gateway) GoAround(price float64, batchID string) {
	if err := g.Store.Record(g.t.Context(), &budget.Entry{
		Action: budget.ActionOutside, Budget: g.Wallet.Name, Cost: amount(price), Details: budget.Details{{Name: "batch_id", Value: batchID}},
	}); err != nil {
		g.t.Error(err)
	}
}

func amount(n float64) budget.Amount { return budget.Amount(n*float64(budget.One) + 0.5) }

// Set moves the clock.
func (g *Gateway) Set(now time.Time) { g.now.Store(now.UnixMicro()) }

// Now reads the clock.
func (g *Gateway) Now() time.Time { return budget.Micros(g.now.Load()).Time() }

// Call is a spending request. Its zero Outcome is Kept.
type Call struct {
	Origin, Size, Key string
	Price             float64
	Outcome           budget.Outcome
	Details           budget.Details
}

// Spend makes a call to b n times, and returns how many were admitted.
func (g *Gateway) Spend(b *budget.Budget, n int, call Call) (admitted int) {
	ctx := g.t.Context()
	hasher, err := g.Store.Hasher(ctx)
	for ; n > 0 && err == nil; n-- {
		r := call.request(b, hasher)
		var reservation budget.Reservation
		if reservation, err = g.Store.Reserve(ctx, r); reservation == nil || r.ShadowRefusal() != nil {
			g.Store.NoteRefusal(r)
			g.Activity[b.Name].NoteRefusal(r)
		}
		if reservation == nil {
			continue
		}
		admitted++
		err = reservation.Settle(ctx, map[budget.Outcome]budget.Settlement{
			"":               {Outcome: budget.Kept, Status: 200},
			budget.Refunded:  {Outcome: budget.Refunded, Status: 409},
			budget.Uncertain: {Outcome: budget.Uncertain, Status: 500},
		}[call.Outcome])
	}
	if err != nil {
		g.t.Error(err)
	}
	return admitted
}

func (call Call) request(b *budget.Budget, hasher *budget.Hasher) *budget.Request {
	r := &budget.Request{Budget: b.Name, Origin: call.Origin, Size: call.Size, Details: call.Details, ID: "0b5a1c9e-7d52-4c7e-9f0a-3f6f1d2e8a41"}
	caller, _ := origin.Parse(call.Origin)
	for _, l := range b.Limits {
		values := make([]string, len(l.By))
		for i, d := range l.By {
			switch values[i] = d.Normalize(call.Key); d {
			case budget.ByOrigin:
				values[i] = b.Bucket(l, caller)
			case budget.BySize:
				values[i] = call.Size
			}
		}
		charge := l.Charge(hasher, values, budget.One)
		if l.Priced {
			charge.Cost = amount(call.Price)
		}
		if call.Outcome != budget.Refunded {
			charge.Final = charge.Cost
		}
		r.Charges = append(r.Charges, charge)
	}
	return r
}
