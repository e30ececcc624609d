package reconcile

import (
	"context"
	"encoding/json"
	"fmt"
	"math/big"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
)

// At depth 17, this amount costs 1.31072 BZZ.
const (
	someAmount = 100_000_000_000
	someCost   = 1_310_720
)

// rig is a real ledger on a clock that the test sets, and a Bee which, like the
// real one, pays at once and lists what it bought lag later.
type rig struct {
	t      *testing.T
	store  budget.Store
	budget *budget.Budget
	others []*budget.Budget // in front of the same Bee
	*reconciler
	now atomic.Int64

	mu      sync.Mutex
	lag     budget.Micros
	down    error
	wallet  string
	balance *big.Int
	batches map[string]*batch
	changes []change
	made    int
	events  []budget.Event
}

type change struct {
	at    budget.Micros
	apply func()
}

func bzz(n int64) *big.Int { return new(big.Int).Mul(big.NewInt(n), big.NewInt(1e16)) }

// newRig has compared once, with a batch that was there before.
func newRig(t *testing.T) (g *rig, old string) {
	g = &rig{t: t, balance: bzz(100), batches: map[string]*batch{}}
	g.now.Store(int64(budget.MicrosOf(time.Date(2026, time.June, 10, 12, 0, 0, 0, time.UTC))))
	store, err := boltstore.Open(filepath.Join(t.TempDir(), "ledger.db"), boltstore.Options{Clock: func() budget.Instant {
		now := budget.Micros(g.now.Add(1))
		return budget.Instant{Wall: now, Running: now}
	}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = store.Close() })
	g.store = store
	g.budget = &budget.Budget{Name: "wallet", Limits: []*budget.Limit{
		{Budget: "wallet", Name: budget.Ceiling, Amount: budget.Unlimited, Window: budget.RollingWindow(time.Hour)},
	}}
	store.Configure(g.budget.Limits, budget.DefaultRetain)
	g.reconciler = g.gateway()
	old = g.buy(20)
	g.want()
	return g, old
}

// gateway returns a reconciler with no memory, as after a restart.
func (g *rig) gateway() *reconciler {
	return ForNode(func() []*budget.Budget { return append(g.others, g.budget) }, g.serve, func(e budget.Event) {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.events = append(g.events, e)
	}).(*reconciler)
}

func (g *rig) pass(d budget.Micros) { g.now.Add(int64(d)) }

func (g *rig) serve(_ context.Context, path string, into any) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for ; len(g.changes) > 0 && int64(g.changes[0].at) <= g.now.Load(); g.changes = g.changes[1:] {
		g.changes[0].apply()
	}
	answer := map[string]any{"bzzBalance": g.balance.String(), "nativeTokenBalance": "2500000000000000000", "walletAddress": g.wallet}
	if path == "stamps" {
		stamps := []any{}
		for id, b := range g.batches {
			stamps = append(stamps, map[string]any{"batchID": id, "depth": b.depth, "amount": b.amount.String()})
		}
		answer = map[string]any{"stamps": stamps}
	}
	if g.down != nil {
		return g.down
	}
	text, _ := json.Marshal(answer)
	return json.Unmarshal(text, into)
}

func (g *rig) transact(plur *big.Int, apply func()) {
	g.balance = new(big.Int).Sub(g.balance, plur)
	g.changes = append(g.changes, change{budget.Micros(g.now.Load()) + g.lag, apply})
}

func (g *rig) buy(depth int) (id string) {
	g.made++
	id = fmt.Sprintf("%064x", g.made)
	g.transact(price(big.NewInt(someAmount), depth), func() { g.batches[id] = &batch{depth: depth, amount: big.NewInt(someAmount)} })
	return id
}

// topUp is for a batch of depth 20.
func (g *rig) topUp(id string) {
	g.transact(price(big.NewInt(someAmount), 20), func() { g.batches[id].amount = sum(g.batches[id].amount, big.NewInt(someAmount)) })
}

func (g *rig) dilute(id string, depth int) {
	g.transact(new(big.Int), func() { g.batches[id].depth = depth })
}

func (g *rig) withdraw(plur *big.Int) { g.transact(plur, func() {}) }

// request starts one at the gateway. It is ended with the batch id that Bee answered with, if any.
func (g *rig) request(operation, id string, amount int64, depth int) (end func(budget.Outcome, string)) {
	g.made++
	details := budget.Details{{Name: DetailOperation, Value: operation}, {Name: DetailDepth, Value: strconv.Itoa(depth)}}
	if amount > 0 {
		details = append(details, budget.Detail{Name: DetailAmount, Value: fmt.Sprint(amount)})
	}
	if id != "" {
		details = append(details, budget.Detail{Name: DetailBatch, Value: id})
	}
	r := &budget.Request{Budget: g.budget.Name, ID: fmt.Sprint(g.made), Details: details, Charges: []budget.Charge{g.budget.Limits[0].Charge(nil, nil, budget.One)}}
	reservation, err := g.store.Reserve(g.t.Context(), r)
	if err != nil {
		g.t.Fatal(err)
	}
	return func(outcome budget.Outcome, id string) {
		s := budget.Settlement{Outcome: outcome}
		if outcome != budget.Refunded {
			r.Charges[0].Final = budget.One
		}
		if id != "" {
			s.Details = budget.Details{{Name: DetailBatch, Value: id}}
		}
		if err := reservation.Settle(g.t.Context(), s); err != nil {
			g.t.Fatal(err)
		}
	}
}

func (g *rig) compareNow(patient bool) *budget.Reconciliation {
	g.t.Helper()
	result, err := g.reconcile(g.t.Context(), g.store, patient)
	if err != nil {
		g.t.Fatal(err)
	}
	return result
}

// want compares as the operator does, and checks what is new: "buy 1.31072" or "confirmed".
func (g *rig) want(news ...string) *budget.Reconciliation {
	g.t.Helper()
	result := g.compareNow(false)
	var got []string
	for _, e := range result.Outside {
		got = append(got, e.Details.Get(DetailOperation)+" "+e.Cost.String())
	}
	for range result.Confirmed {
		got = append(got, "confirmed")
	}
	if fmt.Sprint(got) != fmt.Sprint(news) {
		g.t.Fatalf("reconciling found %q, want %q", got, news)
	}
	return result
}

func (g *rig) journal(action budget.Action) (entries []budget.Entry) {
	err := eachEntry(g.t.Context(), g.store, "wallet", 0, func(e budget.Entry) {
		if e.Action == action {
			entries = append(entries, e)
		}
	})
	if err != nil {
		g.t.Fatal(err)
	}
	return entries
}
