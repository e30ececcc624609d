package boltstore

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// testdata/format1.db must never change. It was left by a crash at noon, and has
// a row of every kind, a lead, a grant, a member, and entries on both shelves.
func TestALedgerOfFormat1OpensWhole(t *testing.T) {
	wantFormat1Whole(t, writeFile(t, readFile(t, "testdata/format1.db")))
}

// A kill leaves the folder as it is at that moment, so the test copies it at each
// step. What is written before the rename may also be incomplete, or all zeroes.
func TestAKillAtAnyStepOfAMigrationLosesNothing(t *testing.T) {
	path := writeFile(t, readFile(t, "testdata/format1.db"))
	var copies []string
	inject(t, func(bool) error {
		copies = append(copies, t.TempDir())
		return os.CopyFS(copies[len(copies)-1], os.DirFS(filepath.Dir(path)))
	})
	f := file{path: path, log: zap.NewNop}
	must(t, errors.Join(f.open(func(*survey) error { return nil }), f.close()))
	fault.Store(nil)
	equal(t, "steps", len(copies), 3)
	for _, dir := range copies {
		wantFormat1Whole(t, filepath.Join(dir, filepath.Base(path)))
		files, err := os.ReadDir(dir)
		must(t, err)
		equal(t, "files left", len(files), 1)
	}
}

func TestAMigrationThatFailsChangesNothingAndIsTriedAgain(t *testing.T) {
	old := readFile(t, "testdata/format1.db")
	path := writeFile(t, old)
	inject(t, func(bool) error { return syscall.ENOSPC })
	r := openRig(t, path, daily(10_000))
	if _, err := r.peek("busy"); !errors.Is(err, syscall.ENOSPC) || !bytes.Equal(readFile(t, path), old) {
		t.Fatalf("got %v, or the file was changed", err)
	}
	fault.Store(nil)
	r.waitUntilUp()
	r.wantUsed("busy", 63)
}

func TestALedgerOfFormat1WithADamagedJournalIsMigrated(t *testing.T) {
	data := readFile(t, "testdata/format1.db")
	sv := surveyOf(t, data)
	data[sv.oldChunks[0].offset+sv.oldChunks[0].size-1] ^= 1
	r := openRig(t, writeFile(t, data), daily(10_000))
	r.spend("busy", 1)
	r.wantUsed("busy", 64)
}

var writeGolden = flag.String("golden", "", "write the ledger that TestALedgerOfFormat2OpensWhole reads to this file")

// testdata/format2.db must never change. It is a busyLedger that was repaired
// once, so it has a closed day, a lead, and every kind of setting.
func TestALedgerOfFormat2OpensWhole(t *testing.T) {
	if *writeGolden != "" {
		must(t, os.WriteFile(*writeGolden, newBusyLedger(t, true).image, 0o600))
	}
	limits := busyLimits()
	r := openRig(t, writeFile(t, readFile(t, "testdata/format2.db")), limits[0], limits[1:]...)
	ceiling, balance, lost := r.in(limits[1]), r.in(limits[2]), r.in(limits[3])
	hasher, err := r.Hasher(ctx)
	must(t, err)
	equal(t, "hash", hasher.Hash("203.0.113.7"), "h:woufa7hdmfidie")
	equal(t, "use", []int64{r.used("0"), r.used("in flight"), ceiling.used(""), balance.used("ann"), lost.used("x"), lost.used("freed")},
		[]int64{5, 1, 1020, 7, 10, 0})
	report := r.report()
	equal(t, "report", []int64{int64(len(report)), report["0"], report["in flight"], report["closed"]}, []int64{22, 5, 1, 2})
	equal(t, "a repeated grant", balance.grant("ann", 10, "payment"), false)
	equal(t, "a blocked key", errors.Is(r.try("blocked", budget.Kept), errRefused), true)
	memo, err := r.Memo(ctx, "api", "note")
	must(t, err)
	state, err := r.State(ctx, "paused")
	must(t, err)
	equal(t, "memo and pause", []any{memo, state.Paused}, []any{"kept", true})
	kinds := map[string]int{}
	for _, e := range r.entries() {
		kinds[strings.Join(strings.Fields(fmt.Sprint(e.Budget, " ", e.Action, " ", e.Outcome, " ", e.Details.Get("id"))), " ")]++
	}
	equal(t, "journal", kinds, map[string]int{
		"api charge kept": 1103, "api charge refunded": 20, "api charge uncertain": 1, "api gap uncertain": 1, "api set": 1, "api reset": 1,
		"shop grant payment": 1, "shop charge kept": 7, "paused pause": 1,
	})
}

func wantFormat1Whole(t *testing.T, path string) {
	calls := daily(10_000)
	devices := &budget.Limit{Budget: "keys", Name: "devices", Amount: 3 * budget.One, Window: budget.RollingWindow(30 * 24 * time.Hour)}
	r := openRig(t, path, calls)
	equal(t, "report", r.report(), map[string]int64{"busy": 63, "carried": 2, "in flight": 1, "reset": 1})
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
	want("state", state, budget.State{Paused: true}, err)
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
