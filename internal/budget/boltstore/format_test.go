package boltstore

import (
	"os"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// testdata/format1.db must never change. It was left by a crash at noon, and has
// a row of every kind, a mark, a grant, a member, and entries on both shelves.
func TestALedgerOfFormat1OpensWhole(t *testing.T) {
	path := newPath(t)
	must(t, os.WriteFile(path, readFile(t, "testdata/format1.db"), 0o600))
	calls := daily(10_000)
	devices := &budget.Limit{Budget: "keys", Name: "devices", Amount: 3 * budget.One, Window: budget.RollingWindow(30 * 24 * time.Hour)}
	r := openRig(t, path, calls)
	want := func(what string, got, want any, err error) {
		t.Helper()
		must(t, err)
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", what, diff)
		}
	}
	const one = budget.One
	at, midnight := budget.MicrosOf(noon), budget.MicrosOf(noon.Add(12*time.Hour))

	hasher, err := r.Hasher(ctx)
	want("hash", hasher.Hash("203.0.113.7"), "h:ew6wk7xmytnh3u", err)
	counters, err := r.Counters(ctx, budget.CounterQuery{Limit: calls, Count: 10})
	want("counters", counters, []budget.Counter{
		{Key: "busy", Standing: budget.Standing{Allowance: 10_000 * one, Used: 63 * one, ResetsAt: midnight}},
		{Key: "carried", Standing: budget.Standing{Allowance: 10_000 * one, Used: 2 * one, ResetsAt: midnight}},
		{Key: "granted", Revealed: "203.0.113.7", Standing: budget.Standing{Allowance: 10_000*one + one/2, ResetsAt: midnight}},
		{Key: "in flight", Standing: budget.Standing{Allowance: 10_000 * one, Used: one, ResetsAt: midnight}},
	}, err)
	known := budget.Request{Budget: "keys", Charges: []budget.Charge{{Limit: devices, Amount: devices.Amount, Cost: one, Member: 77}}}
	err = r.Peek(ctx, &known, budget.Current)
	want("a known member's cost and use", []budget.Amount{known.Charges[0].Cost, known.Charges[0].Standing.Used}, []budget.Amount{0, one}, err)
	state, err := r.State(ctx, "keys")
	want("state", state, budget.State{Paused: true, Refusing: []budget.Refusing{{Limit: "devices", At: at}}}, err)
	summary, err := r.Summary(ctx, []*budget.Limit{calls, devices})
	want("summary", summary, budget.Summary{Now: at, Created: at, Limits: []budget.LimitSummary{{Keys: 4, Spent: 67 * one}, {Keys: 1, Spent: one}}}, err)
	hours, err := r.History(ctx, "keys", 0)
	want("history", hours, []budget.Hour{
		{Start: at, Budget: "keys", Spent: one, Refused: 1}, {Start: at, Budget: "keys", Limit: "devices", Spent: one, Refused: 1},
	}, err)

	entries := r.entries()
	kinds := map[string]int{}
	for _, entry := range entries {
		kinds[string(entry.Action)+" "+string(entry.Outcome)]++
	}
	want("journal", kinds, map[string]int{
		"charge kept": 39, "charge refunded": 1, "charge uncertain": 1, "gap uncertain": 1, "grant ": 1, "reset ": 1, "pause ": 1,
	}, nil)
	want("the request in flight", entries[1], budget.Entry{
		At: at, Action: budget.ActionCharge, Budget: "api", Lines: []budget.Line{{Limit: "calls", Key: "in flight", Amount: one}},
		Origin: "https://app.example", Size: "small", RequestID: "request-1", Cost: one, Outcome: budget.Uncertain,
	}, nil)
}
