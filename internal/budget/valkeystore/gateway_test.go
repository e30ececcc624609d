//go:build unix

package valkeystore

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const one = budget.One

// gateway is a store as one process has it, on the server's real clock.
type gateway struct {
	*Store
	t    *testing.T
	logs *observer.ObservedLogs
}

func open(t *testing.T, url string, options Options, limits ...*budget.Limit) gateway {
	t.Helper()
	core, logs := observer.New(zap.InfoLevel)
	options.Log, options.configureWait = func() *zap.Logger { return zap.New(core) }, harness.Patience
	g := gateway{Open(parse(t, url), options), t, logs}
	t.Cleanup(g.kill)
	g.Configure(limits, budget.DefaultRetain)
	return g
}

// kill ends the gateway without another word to the server.
func (g gateway) kill() {
	g.cancel()
	go g.Close() // it can write nothing now, and takes a while to find that out
}

func hourly(name string, amount budget.Amount, by ...budget.Dimension) *budget.Limit {
	return &budget.Limit{Budget: "api", Name: name, Amount: amount, Window: budget.RollingWindow(time.Hour), By: by, MaxKeys: budget.DefaultMaxKeys}
}

func charge(l *budget.Limit, key string, cost budget.Amount) budget.Charge {
	return budget.Charge{Limit: l, Key: key, Amount: l.Amount, Cost: cost}
}

func request(charges ...budget.Charge) *budget.Request {
	return &budget.Request{Budget: charges[0].Limit.Budget, Charges: charges}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func settle(t *testing.T, reservation budget.Reservation, r *budget.Request, outcome budget.Outcome) error {
	for i := range r.Charges {
		if outcome != budget.Refunded {
			r.Charges[i].Final = r.Charges[i].Cost
		}
	}
	return reservation.Settle(t.Context(), budget.Settlement{Outcome: outcome})
}

// spend reserves and keeps, and reports whether it was admitted.
func (g gateway) spend(charges ...budget.Charge) (bool, error) {
	r := request(charges...)
	reservation, err := g.Reserve(g.t.Context(), r)
	if reservation == nil {
		return false, err
	}
	return true, settle(g.t, reservation, r, budget.Kept)
}

// admit reserves a request that must fit, as soon as the store is up.
func (g gateway) admit(charges ...budget.Charge) (reservation budget.Reservation, r *budget.Request) {
	g.t.Helper()
	harness.Eventually(g.t, "the store to be up", func() bool {
		var err error
		r = request(charges...)
		reservation, err = g.Reserve(g.t.Context(), r)
		return err == nil
	})
	if reservation == nil {
		g.t.Fatalf("refused: %+v", r.Refusal().Standing)
	}
	return reservation, r
}

func (g gateway) mustSpend(charges ...budget.Charge) {
	g.t.Helper()
	reservation, r := g.admit(charges...)
	must(g.t, settle(g.t, reservation, r, budget.Kept))
}

// standing waits until the store is up.
func (g gateway) standing(c budget.Charge) budget.Standing {
	g.t.Helper()
	r := request(c)
	harness.Eventually(g.t, "the store to be up", func() bool { return g.Peek(g.t.Context(), r, budget.Current) == nil })
	return r.Charges[0].Standing
}

func (g gateway) wantUsed(l *budget.Limit, key string, want budget.Amount) {
	g.t.Helper()
	if got := g.standing(charge(l, key, 0)).Used; got != want {
		g.t.Fatalf("limit %s has used %s, want %s", l.Name, got, want)
	}
}

// outcomes counts the journal's entries by outcome, or else by action.
func (g gateway) outcomes() string {
	g.t.Helper()
	entries, _, err := g.Journal(g.t.Context(), budget.JournalQuery{Count: 10_000})
	must(g.t, err)
	counts := map[string]int{}
	for _, e := range entries {
		if e.Outcome != "" {
			counts[string(e.Outcome)]++
		} else {
			counts[string(e.Action)]++
		}
	}
	return strings.TrimPrefix(fmt.Sprint(counts), "map")
}

func (g gateway) wantOutcomes(want string) {
	g.t.Helper()
	if got := g.outcomes(); got != want {
		g.t.Fatalf("the journal has %s, want %s", got, want)
	}
}

func (g gateway) logText() string {
	var text strings.Builder
	for _, line := range g.logs.All() {
		fmt.Fprintln(&text, line.Level, line.Message, line.ContextMap())
	}
	return text.String()
}

func (g gateway) waitLog(text string) {
	g.t.Helper()
	harness.Eventually(g.t, "the log to say "+text, func() bool { return strings.Contains(g.logText(), text) })
}

// spendAll has each of many callers spend until it is refused, through outages,
// and returns how much was admitted. It calls midway once half of want is.
func spendAll(gateways []gateway, want int64, midway func(), charges ...budget.Charge) int64 {
	var admitted atomic.Int64
	var group sync.WaitGroup
	for i := range 30 {
		group.Go(func() {
			for deadline := time.Now().Add(harness.Patience); time.Now().Before(deadline); {
				switch ok, err := gateways[i%len(gateways)].spend(append([]budget.Charge(nil), charges...)...); {
				case ok && admitted.Add(1) == want/2:
					midway()
				case err != nil:
					time.Sleep(10 * time.Millisecond)
				case !ok:
					return
				}
			}
		})
	}
	group.Wait()
	return admitted.Load()
}

// takeOverAll settles the flights of all other gateways without waiting for their silence.
func (g gateway) takeOverAll() {
	g.t.Helper()
	l, err := g.lane("api")
	must(g.t, err)
	owners, err := l.owners(g.t.Context())
	must(g.t, err)
	for _, owner := range owners {
		must(g.t, l.takeOver(g.t.Context(), owner.Member))
	}
}

func windowed(l *budget.Limit, w *budget.Window) *budget.Limit {
	l.Window = w
	return l
}
