package notify

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
)

const secret = "/hooks/s3cret"

// rig is a notifier that the test steps, a real ledger on the same clock, and a webhook.
type rig struct {
	*Notifier
	t      *testing.T
	config *Config
	store  *breakable
	budget *budget.Budget
	logs   *observer.ObservedLogs
	now    atomic.Int64

	hookMu   sync.Mutex
	answer   http.HandlerFunc
	tries    int
	received []payload
}

// breakable is a store that can no longer write, as on a full disk.
type breakable struct {
	budget.Store
	broken bool
}

func (b *breakable) SwapMemo(ctx context.Context, budgetName, name, old, text string, keep time.Duration) (bool, error) {
	if b.broken {
		return false, budget.ErrUnavailable
	}
	return b.Store.SwapMemo(ctx, budgetName, name, old, text, keep)
}

// newRig has one limit, "calls", and has told that its ledger is new.
func newRig(t *testing.T, amount budget.Amount, window string, by ...budget.Dimension) *rig {
	g := &rig{Notifier: new(Notifier), t: t}
	g.now.Store(int64(budget.MicrosOf(time.Date(2026, time.June, 10, 12, 0, 0, 0, time.UTC))))
	store, err := boltstore.Open(filepath.Join(t.TempDir(), "ledger.db"), boltstore.Options{Clock: func() budget.Instant {
		return budget.Instant{Wall: budget.Micros(g.now.Load()), Running: budget.Micros(g.now.Load())}
	}})
	g.check(err)
	t.Cleanup(func() { _ = store.Close() })
	w, err := budget.ParseWindow(window, time.UTC)
	g.check(err)
	g.budget = &budget.Budget{Name: "api", Limits: []*budget.Limit{
		{Budget: "api", Name: "calls", Amount: amount * budget.One, Window: w, By: by, MaxKeys: budget.DefaultMaxKeys, Reveal: len(by) > 0},
	}}
	store.Configure(g.budget.Limits, budget.DefaultRetain)
	server := httptest.NewServer(http.HandlerFunc(g.serve))
	t.Cleanup(server.Close)
	webhooks, err := ParseWebhooks([]string{server.URL + secret})
	g.check(err)
	core, logs := observer.New(zap.InfoLevel)
	g.store, g.logs = &breakable{Store: store}, logs
	g.config = &Config{Store: g.store, Budgets: []*budget.Budget{g.budget}, Webhooks: webhooks, Emit: func(budget.Event) {}, Log: zap.New(core)}
	g.want("ledger_new")
	return g
}

func (g *rig) check(err error) {
	g.t.Helper()
	if err != nil {
		g.t.Fatal(err)
	}
}

func (g *rig) serve(w http.ResponseWriter, r *http.Request) {
	g.hookMu.Lock()
	defer g.hookMu.Unlock()
	var p payload
	if g.tries++; g.answer != nil {
		g.answer(w, r)
	} else if err := json.NewDecoder(r.Body).Decode(&p); err == nil {
		g.received = append(g.received, p)
	}
}

// answerWith makes the webhook fail, or with nil work again. It returns the tries since the last call.
func (g *rig) answerWith(answer http.HandlerFunc) (tries int) {
	g.hookMu.Lock()
	defer g.hookMu.Unlock()
	g.answer, tries, g.tries = answer, g.tries, 0
	return tries
}

func (g *rig) skip(d time.Duration) { g.now.Add(d.Microseconds()) }

// run steps the notifier, and any others, through a stretch of time.
func (g *rig) run(d time.Duration, others ...*Notifier) {
	for range d / tick {
		g.skip(tick)
		for _, n := range append(others, g.Notifier) {
			n.step(g.t.Context(), g.config, budget.Micros(g.now.Load()).Time())
			for _, s := range n.senders {
				s.wait(g.t.Context())
			}
		}
	}
}

// want lets ten seconds pass, and checks the events that have arrived since the last call.
func (g *rig) want(events ...string) (received []payload) {
	g.t.Helper()
	g.run(10 * time.Second)
	g.hookMu.Lock()
	defer g.hookMu.Unlock()
	received, g.received = g.received, nil
	var got []string
	for _, p := range received {
		got = append(got, string(p.Event))
		g.t.Log(p.Text)
	}
	if !slices.Equal(got, events) {
		g.t.Fatalf("the webhook got %q, want %q", got, events)
	}
	return received
}

func (g *rig) charge(key string, cost budget.Amount) budget.Charge {
	hasher, err := g.store.Hasher(g.t.Context())
	g.check(err)
	l := g.budget.Limits[0]
	return l.Charge(hasher, []string{key}[:len(l.By)], cost*budget.One)
}

// begin puts a request to the ledger, as the gateway does. It returns nil if that is refused.
func (g *rig) begin(key string, cost budget.Amount) (end func(budget.Outcome)) {
	r := &budget.Request{Budget: "api", Charges: []budget.Charge{g.charge(key, cost)}}
	reservation, err := g.store.Reserve(g.t.Context(), r)
	g.check(err)
	if g.Decided(r, reservation != nil); reservation == nil {
		return nil
	}
	return func(outcome budget.Outcome) {
		if outcome != budget.Refunded {
			r.Charges[0].Final = r.Charges[0].Cost
		}
		g.check(reservation.Settle(g.t.Context(), budget.Settlement{Outcome: outcome}))
		g.Settled(r, budget.Settlement{Outcome: outcome})
	}
}

func (g *rig) spend(key string, times int) {
	for range times {
		if end := g.begin(key, 1); end != nil {
			end(budget.Kept)
		}
	}
}

func (g *rig) grant(key string, amount budget.Amount) {
	_, err := g.store.Grant(g.t.Context(), new(g.charge(key, amount)), "")
	g.check(err)
}

func (g *rig) wantWords(text string, words ...string) {
	g.t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			g.t.Errorf("%q is not in %q", word, text)
		}
	}
}
