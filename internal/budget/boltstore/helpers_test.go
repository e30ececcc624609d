package boltstore

import (
	"context"
	"errors"
	"flag"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/storetest"
)

var (
	noon = time.Date(2027, time.January, 2, 12, 0, 0, 0, time.UTC)
	ctx  = context.Background()
	full = flag.Bool("full", false, "run the tests of scale and of flipped bits at their full size")
)

// size picks how large a test is.
func size(quick, whole int) int {
	if *full {
		return whole
	}
	return quick
}

// rig is a store on a clock that stands still until it is moved.
type rig struct {
	*Store
	t     testing.TB
	time  *storetest.Clock
	logs  *observer.ObservedLogs
	limit *budget.Limit
	more  []*budget.Limit
}

func daily(amount int64) *budget.Limit {
	return &budget.Limit{
		Budget: "api", Name: "calls", Amount: budget.Amount(amount) * budget.One,
		Window: budget.CalendarWindow(budget.Day, time.UTC), By: []budget.Dimension{budget.ByIP},
	}
}

func newPath(t testing.TB) string { return filepath.Join(t.TempDir(), "ledger.db") }

func openRig(t testing.TB, path string, l *budget.Limit, more ...*budget.Limit) *rig {
	t.Helper()
	core, logs := observer.New(zap.InfoLevel)
	r := &rig{t: t, time: storetest.NewClock(noon), logs: logs, limit: l, more: more}
	var err error
	r.Store, err = Open(path, Options{Clock: r.time.Now, Log: func() *zap.Logger { return zap.New(core) }})
	must(t, err)
	t.Cleanup(func() { _ = r.Close() })
	r.Configure(append([]*budget.Limit{l}, more...), budget.DefaultRetain)
	return r
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r *rig) request(key string) *budget.Request {
	return &budget.Request{Budget: r.limit.Budget, Charges: []budget.Charge{{Limit: r.limit, Key: key, Amount: r.limit.Amount, Cost: budget.One}}}
}

var errRefused = errors.New("refused")

// try charges one unit to key, and settles it with the given outcome.
func (r *rig) try(key string, outcome budget.Outcome) error {
	request := r.request(key)
	reservation, err := r.Reserve(ctx, request)
	if reservation == nil {
		return errors.Join(err, errRefused)
	}
	if outcome != budget.Refunded {
		request.Charges[0].Final = budget.One
	}
	return reservation.Settle(ctx, budget.Settlement{Outcome: outcome})
}

func (r *rig) spend(key string, times int) {
	r.t.Helper()
	for range times {
		must(r.t, r.try(key, budget.Kept))
	}
}

// spendOnKeys charges one unit to each of n keys, many at a time.
func (r *rig) spendOnKeys(n int, key func(int) string) {
	const workers = 500
	var all sync.WaitGroup
	for worker := range workers {
		all.Go(func() {
			for i := worker; i < n; i += workers {
				if err := r.try(key(i), budget.Kept); err != nil {
					r.t.Error(err)
					return
				}
			}
		})
	}
	all.Wait()
}

func (r *rig) peek(key string) (int64, error) {
	request := r.request(key)
	err := r.Peek(ctx, request, budget.Current)
	return request.Charges[0].Standing.Used.Whole(), err
}

func (r *rig) used(key string) int64 {
	r.t.Helper()
	used, err := r.peek(key)
	must(r.t, err)
	return used
}

func (r *rig) wantUsed(key string, want int64) {
	r.t.Helper()
	if got := r.used(key); got != want {
		r.t.Fatalf("%s has used %d, want %d", key, got, want)
	}
}

func (r *rig) entries() []budget.Entry {
	r.t.Helper()
	entries, _, err := r.Journal(ctx, budget.JournalQuery{Count: 2 * budget.JournalCap})
	must(r.t, err)
	return entries
}

// crash opens what the file holds between two commits, as a new process would.
func (r *rig) crash() *rig {
	r.t.Helper()
	return openRig(r.t, writeFile(r.t, r.image()), r.limit, r.more...)
}

// image returns what the file holds between two commits.
func (r *rig) image() []byte {
	r.t.Helper()
	tx, err := r.file.db.Begin(true)
	must(r.t, err)
	data, err := os.ReadFile(r.file.path)
	must(r.t, errors.Join(err, tx.Rollback()))
	return data
}

// in returns the same store, with another limit to charge.
func (r *rig) in(l *budget.Limit) *rig {
	other := *r
	other.limit = l
	return &other
}

func (r *rig) charge(key string, cost budget.Amount) *budget.Charge {
	return &budget.Charge{Limit: r.limit, Key: key, Amount: r.limit.Amount, Cost: cost}
}

func (r *rig) grant(key string, units budget.Amount, id string) bool {
	r.t.Helper()
	granted, err := r.Grant(ctx, r.charge(key, units*budget.One), id)
	must(r.t, err)
	return granted
}

// report returns what each key spent on all days, in whole units.
func (r *rig) report() map[string]int64 {
	r.t.Helper()
	rows, err := r.Report(ctx, budget.ReportQuery{Limit: r.limit, To: math.MaxInt32})
	must(r.t, err)
	spent := map[string]int64{}
	for _, row := range rows {
		spent[row.Key] = row.Spent.Whole()
	}
	return spent
}

func (r *rig) compact() {
	r.t.Helper()
	r.tidying.Lock()
	now, err := r.lock()
	must(r.t, err)
	r.compactLocked(now)
	r.mu.Unlock()
	r.tidying.Unlock()
	must(r.t, r.flush())
}

// repair repairs a ledger and opens the result.
func repair(t testing.TB, damaged string, l *budget.Limit, more ...*budget.Limit) (*rig, RepairResult) {
	t.Helper()
	fresh := newPath(t)
	result, err := Repair(damaged, fresh)
	must(t, err)
	return openRig(t, fresh, l, more...), result
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func writeFile(t testing.TB, data []byte) (path string) {
	t.Helper()
	path = newPath(t)
	must(t, os.WriteFile(path, data, 0o600))
	return path
}

func readFile(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func (r *rig) waitUntilUp() {
	r.t.Helper()
	eventually(r.t, "the store is up", func() bool { return r.flush() == nil })
}

func (r *rig) wantRemedy(text string) {
	r.t.Helper()
	for _, line := range r.logs.FilterLevelExact(zap.ErrorLevel).All() {
		if fields := line.ContextMap(); fields["file"] == r.file.path && strings.Contains(fields["remedy"].(string), text) {
			return
		}
	}
	r.t.Fatalf("no error names the file and the remedy %q: %v", text, r.logs.All())
}

var numbered = strconv.Itoa
