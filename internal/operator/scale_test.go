package operator_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/dashboard"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

// gatheringStore lets the calls of one kind go on only when there are want of them at once.
type gatheringStore struct {
	budget.Store
	t     *testing.T
	want  int
	mu    sync.Mutex
	calls map[string]int
	full  map[string]chan struct{}
}

func (s *gatheringStore) gather(kind, budgetName string) {
	if !strings.HasPrefix(budgetName, "b") {
		return
	}
	s.mu.Lock()
	if s.full[kind] == nil {
		s.full[kind] = make(chan struct{})
	}
	full := s.full[kind]
	if s.calls[kind]++; s.calls[kind] == s.want {
		close(full)
	}
	s.mu.Unlock()
	if !s.t.Failed() {
		select {
		case <-full:
		case <-time.After(time.Minute):
			s.t.Errorf("the calls of %s wait for each other, so their round trips add up", kind)
		}
	}
}

func (s *gatheringStore) State(ctx context.Context, name string) (budget.State, error) {
	s.gather("State", name)
	return s.Store.State(ctx, name)
}

func (s *gatheringStore) Peek(ctx context.Context, r *budget.Request, freshness budget.Freshness) error {
	s.gather("Peek", r.Budget)
	return s.Store.Peek(ctx, r, freshness)
}

func (s *gatheringStore) Memo(ctx context.Context, name, memo string) (string, error) {
	s.gather("Memo", name)
	return s.Store.Memo(ctx, name, memo)
}

func (s *gatheringStore) History(ctx context.Context, name string, since budget.Micros) ([]budget.Hour, error) {
	s.gather("History", name)
	return s.Store.History(ctx, name, since)
}

func (s *gatheringStore) Counters(ctx context.Context, q budget.CounterQuery) ([]budget.Counter, error) {
	s.gather("Counters", q.Limit.Budget)
	return s.Store.Counters(ctx, q)
}

func TestAllBudgetsAreAskedAtOnce(t *testing.T) {
	g := operatortest.New(t)
	for i := range 100 {
		day := budget.CalendarWindow(budget.Day, time.UTC)
		g.More = append(g.More, &budget.Budget{Name: fmt.Sprint("b", i), Limits: []*budget.Limit{
			{Name: "each", Amount: budget.One, Window: day, By: []budget.Dimension{budget.ByOrigin}}, {Name: "all", Amount: budget.One, Window: day},
		}})
	}
	store := g.Start().Store
	inParallel(len(g.More), func(i int) { g.Spend(g.More[i], 1, call{}) })
	for name, view := range map[string]func(){
		"scrape": func() { scrape(t, g) },
		"usage":  func() { ask(t, g, "usage") },
		"dashboard": func() {
			(&dashboard.Dashboard{Consult: g.Consult}).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
		},
	} {
		gathering := &gatheringStore{Store: store, t: t, want: len(g.More), calls: map[string]int{}, full: map[string]chan struct{}{}}
		g.Store = gathering
		view()
		for _, kind := range []string{"State", "Peek", "Counters"} {
			if n := gathering.calls[kind]; n != len(g.More) {
				t.Errorf("%s calls %s %d times for %d budgets", name, kind, n, len(g.More))
			}
		}
	}
}

// Run these with: go test ./internal/operator -run '^$' -bench . -benchtime 5x

func BenchmarkMillionKeysAndFullJournal(b *testing.B) {
	g := operatortest.New(b).Start()
	g.Spend(g.Wallet, 1, call{Price: 1})
	inParallel(budget.DefaultMaxKeys-1, func(i int) { g.Spend(g.API, 1, call{Key: strconv.Itoa(i), Price: float64(1 + i%5000)}) })
	timeEverything(b, g, "api", `"budget": "api", "limit": "tokens", "key": "7"`)
}

func BenchmarkTenThousandListedOrigins(b *testing.B) {
	const origins = 10_000
	g := operatortest.New(b)
	g.Pool.Limit(budget.Ceiling).Amount = budget.Unlimited
	for i := range origins {
		g.Allow(fmt.Sprintf("https://*.site%d.example", i), "", 5)
	}
	g.Start()
	inParallel(3*origins, func(i int) {
		g.Spend(g.Pool, 1+i%3, call{Origin: fmt.Sprintf("https://www.site%d.example", i/3), Size: g.Pool.Sizes[i%3]})
	})
	timeEverything(b, g, "pool", `"budget": "pool", "limit": "allowance", "key": "https://www.site7.example|small"`)
}

func inParallel(n int, do func(i int)) {
	var next atomic.Int64
	var workers sync.WaitGroup
	for range 512 {
		workers.Go(func() {
			for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
				do(i - 1)
			}
		})
	}
	workers.Wait()
}

func timeEverything(b *testing.B, g *operatortest.Gateway, name, target string) {
	for _, c := range [][2]string{
		{"usage", "usage"}, {"usage-top", "usage?top=20"}, {"usage-largest-page", "usage?count=50000"}, {"usage-all", "usage?count=50000&all=true"},
		{"status", "status"}, {"report", "report"}, {"limits", "limits"},
		{"explain", `explain {"budget": "` + name + `"}`}, {"journal", "journal"}, {"journal-of-a-quiet-budget", "journal?budget=wallet"},
		{"history", "history"}, {"grant", "grant {" + target + `, "amount": 1}`}, {"reset", "reset {" + target + "}"},
		{"resume", `resume {"budget": "wallet"}`},
	} {
		timeBesideRequests(b, g, c[0], func() error {
			answer, err := try(g, c[1])
			if err != nil {
				return err
			}
			return json.NewEncoder(io.Discard).Encode(answer)
		})
	}
	timeBesideRequests(b, g, "backup", func() error { return operator.Backup(b.Context(), g.Store, io.Discard) })
	registry := prometheus.NewPedanticRegistry() // as Caddy's is
	registry.MustRegister(operator.Collector(func() (*operator.Gauges, error) { return g.Gauges(b.Context(), g.Store) }))
	timeBesideRequests(b, g, "scrape", func() error {
		w := httptest.NewRecorder()
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		if !bytes.Contains(w.Body.Bytes(), []byte("\ncaddy_budget_store_up 1")) {
			return errors.New("the scrape failed")
		}
		return nil
	})
	for page, target := range map[string]string{"dashboard": "/", "dashboard-search": "/?find=7"} {
		timeBesideRequests(b, g, page, func() error {
			w := httptest.NewRecorder()
			(&dashboard.Dashboard{Consult: g.Consult}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, target, nil))
			if w.Code != http.StatusOK {
				return errors.New("the page failed")
			}
			return nil
		})
	}
	timeBesideRequests(b, g, "idle", func() error {
		time.Sleep(200 * time.Millisecond)
		return nil
	})
}

// timeBesideRequests also reports the longest that a durable charge took meanwhile.
func timeBesideRequests(b *testing.B, g *operatortest.Gateway, name string, do func() error) {
	b.Run(name, func(b *testing.B) {
		var worst time.Duration
		var done atomic.Bool
		var requests sync.WaitGroup
		requests.Go(func() {
			for ; !done.Load(); time.Sleep(time.Millisecond) {
				start := time.Now()
				if g.Spend(g.Pool, 1, call{Origin: "https://app.example", Size: "large", Outcome: budget.Refunded}) != 1 {
					b.Error("a request was refused")
				}
				worst = max(worst, time.Since(start))
			}
		})
		for b.Loop() {
			if err := do(); err != nil {
				b.Error(err)
			}
		}
		done.Store(true)
		requests.Wait()
		b.ReportMetric(worst.Seconds()*1000, "worst-stall-ms")
	})
}
