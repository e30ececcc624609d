package boltstore

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func TestACrashForfeitsNothingOfALimitUnder100(t *testing.T) {
	r := openRig(t, newPath(t), daily(99))
	for i := range int64(90) {
		r.spend("a", 1)
		must(t, r.try("a", budget.Refunded))
		if i%10 == 9 {
			r.crash().wantUsed("a", i+1)
		}
	}
}

func TestACrashLeavesARequestInFlightChargedAndUncertain(t *testing.T) {
	r := openRig(t, newPath(t), daily(10))
	r.spend("a", 2)
	_, err := r.Reserve(ctx, r.request("a"))
	must(t, err)

	after := r.crash()
	must(t, after.flush())
	for _, run := range []*rig{after, after.crash()} { // the second must not book it again
		run.wantUsed("a", 3)
		summary, err := run.Summary(ctx, []*budget.Limit{r.limit})
		must(t, err)
		entries := run.entries()
		if len(entries) != 3 || entries[0].Outcome != budget.Uncertain || entries[1].Outcome != budget.Kept || summary.Limits[0].Spent != 3*budget.One {
			t.Fatalf("the journal is %+v and the total %v", entries, summary.Limits[0].Spent)
		}
	}
}

func TestABusyCounterWaitsForNoDiskAndForfeitsAtMostOnePercent(t *testing.T) {
	for _, window := range []*budget.Window{daily(0).Window, budget.RollingWindow(time.Hour)} {
		l := daily(20_000)
		l.Window = window
		r := openRig(t, newPath(t), l)
		r.spend("a", 5000)
		must(t, r.flush())

		res, commit, err := r.reserve(r.request("a"))
		if err != nil || res == nil || commit != nil {
			t.Fatalf("a busy counter got %v, %v and had to wait for %v", res, err, commit)
		}
		after := r.crash()
		used := after.used("a")
		if used < 5001 || used > 5001+200 {
			t.Fatalf("after a crash %d are used, want from 5001 to 5201", used)
		}
		var journalled budget.Amount
		for _, entry := range after.entries() {
			journalled += entry.Cost
		}
		if gap := after.entries()[0]; gap.Action != budget.ActionGap || gap.Outcome != budget.Uncertain || journalled.Whole() != used {
			t.Fatalf("the journal starts with %+v and adds up to %v, want a gap and %d", gap, journalled, used)
		}
	}
}

func TestALeadIsAtMostTheLastSecondsUseAndGoesWhenTheCounterRests(t *testing.T) {
	r := openRig(t, newPath(t), daily(1e9))
	for range 30 {
		r.time.Advance(100 * time.Millisecond)
		r.spend("a", 50)
	}
	must(t, r.flush())
	if forfeited := r.crash().used("a") - 1500; forfeited <= 0 || forfeited > 500 {
		t.Fatalf("a crash forfeits %d at 500 a second", forfeited)
	}
	r.time.Advance(time.Second)
	eventually(t, "the lead is taken back", func() bool { return r.crash().used("a") == 1500 })
}

func TestACleanStopTakesTheLeadBack(t *testing.T) {
	path := newPath(t)
	r := openRig(t, path, daily(1e9))
	r.spend("busy", 3000)
	must(t, r.Close())
	openRig(t, path, r.limit).wantUsed("busy", 3000)
}

func TestTheDiskAlwaysCoversWhatWasAdmitted(t *testing.T) {
	const workers, limit = 16, 100_000
	r := openRig(t, newPath(t), daily(limit))
	var kept atomic.Int64
	var stop atomic.Bool
	var all sync.WaitGroup
	defer all.Wait()
	defer stop.Store(true)
	for range workers {
		all.Go(func() {
			for i := 0; !stop.Load() && kept.Load() < limit/2; i++ {
				if i%3 == 0 {
					_ = r.try("a", budget.Refunded)
				} else if r.try("a", budget.Kept) == nil {
					kept.Add(1)
				}
			}
		})
	}
	for range 20 {
		before := kept.Load()
		used := r.crash().used("a")
		if most := kept.Load() + workers + limit/100; used < before || used > most {
			t.Fatalf("the disk says %d, want from %d to %d", used, before, most)
		}
	}
}

func TestAChangedWindowSurvivesACrash(t *testing.T) {
	l := daily(10)
	l.Window = budget.RollingWindow(time.Minute)
	r := openRig(t, newPath(t), l)
	r.spend("a", 4)
	r.limit = daily(10)
	r.Configure([]*budget.Limit{r.limit}, budget.DefaultRetain)
	must(t, r.flush())
	after := r.crash()
	after.time.Advance(11 * time.Hour)
	after.wantUsed("a", 4)
	after.time.Advance(time.Hour)
	after.wantUsed("a", 0)
}

func TestACostThatComesAfterAChangeOfWindowIsBookedInTheNewOne(t *testing.T) {
	l := daily(10)
	l.Window = budget.RollingWindow(time.Minute)
	r := openRig(t, newPath(t), l)
	request := r.request("a")
	request.Charges[0].Cost = 0
	reservation, err := r.Reserve(ctx, request)
	must(t, err)
	r.limit = daily(10)
	r.Configure([]*budget.Limit{r.limit}, budget.DefaultRetain)
	r.time.Advance(time.Hour)
	request.Charges[0].Final = 7 * budget.One
	must(t, reservation.Settle(ctx, budget.Settlement{Outcome: budget.Kept}))
	r.wantUsed("a", 7)
}

func TestCompactionKeepsEverything(t *testing.T) {
	r := openRig(t, newPath(t), daily(10))
	r.spendOnKeys(3*compactStride, numbered)
	r.grant("granted", 1, "payment")
	must(t, r.SetAmount(ctx, r.charge("8", 0), new(50*budget.One)))
	must(t, r.Reset(ctx, &r.request("7").Charges[0]))
	must(t, r.SetPaused(ctx, "other", true))
	_, err := r.Reserve(ctx, r.request("in flight"))
	must(t, err)
	story := func() string {
		run := r.crash()
		counters, err := run.Counters(ctx, budget.CounterQuery{Limit: r.limit, Count: 1e6})
		must(t, err)
		hours, _ := run.History(ctx, "", 0)
		state, _ := run.State(ctx, "other")
		summary, _ := run.Summary(ctx, []*budget.Limit{r.limit})
		return fmt.Sprint(counters, hours, state, summary, len(run.entries()), run.report(), run.grant("granted", 1, "payment"))
	}
	before := story()

	r.compact()
	first := r.firstSegment
	if after := story(); first == 1 || after != before {
		t.Fatalf("the log starts at %d, and tells another story:\n%.300s\n%.300s", first, before, after)
	}
}

func TestACrashFreesConcurrentRoomWhichWaitsForNoDisk(t *testing.T) {
	l := daily(2)
	l.Window = budget.ConcurrentWindow()
	r := openRig(t, newPath(t), l)
	res, commit, err := r.reserve(r.request("a"))
	if err != nil || res == nil || commit != nil {
		t.Fatalf("got %v, %v and had to wait for %v", res, err, commit)
	}
	must(t, r.flush())
	r.wantUsed("a", 1)
	r.crash().wantUsed("a", 0)
}

func TestWhatARequestGrewByOrRenewedSurvivesACrash(t *testing.T) {
	l := daily(10)
	l.Window = budget.RollingWindow(time.Hour)
	r := openRig(t, newPath(t), l)
	request := r.request("a")
	request.Details = budget.Details{{Name: "operation", Value: "buy"}}
	reservation, err := r.Reserve(ctx, request)
	must(t, err)
	_, err = reservation.Grow(ctx, 0, 3*budget.One)
	must(t, err)
	after := r.crash()
	after.wantUsed("a", 4)
	equal(t, "report", after.report(), map[string]int64{"a": 4})
	equal(t, "details", after.entries()[0].Details, request.Details)

	r.time.Advance(50 * time.Minute)
	_, err = reservation.Renew(ctx)
	must(t, err)
	after = r.crash()
	after.time.Step(100 * time.Minute)
	after.wantUsed("a", 4)
}

func TestADayThatIsClosedIsReportedOnceThroughCrashesAndLateSettlements(t *testing.T) {
	r := openRig(t, newPath(t), daily(10))
	r.spend("a", 3)
	request := r.request("a")
	late, err := r.Reserve(ctx, request)
	must(t, err)
	r.time.Advance(23 * time.Hour) // less than a day of running, so that the log is not compacted
	r.time.Step(48 * time.Hour)
	r.tidyOnce()
	must(t, r.flush())
	equal(t, "days in memory", len(r.book("api").account("calls").days), 0)
	equal(t, "closed", r.report(), map[string]int64{"a": 3})
	equal(t, "after a crash", r.crash().report(), map[string]int64{"a": 4})
	request.Charges[0].Final = 5 * budget.One
	must(t, late.Settle(ctx, budget.Settlement{Outcome: budget.Kept}))
	for range 2 {
		equal(t, "settled late", r.crash().report(), map[string]int64{"a": 8})
		r.time.Advance(48 * time.Hour)
		r.tidyOnce()
		must(t, r.flush())
	}
}

func TestASnapshotCarriesSettingsAndChangesOnlyWithTheLedger(t *testing.T) {
	path := newPath(t)
	read := func(change func(*rig)) *budget.Snapshot {
		r := openRig(t, path, daily(10))
		change(r)
		must(t, r.Close())
		snapshot, err := ReadSnapshot(path)
		must(t, err)
		return snapshot
	}
	first := read(func(r *rig) {
		r.grant("a", 1, "payment")
		must(t, r.SetAmount(ctx, r.charge("b", 0), new(budget.One)))
	})
	equal(t, "memos", first.Memos, []budget.MemoSnapshot{{Budget: "api", Name: budget.GrantMemo("payment"), Text: "granted", Expires: budget.Never}})
	equal(t, "amounts", first.Tables[0].Set, map[string]budget.Amount{"b": budget.One})
	equal(t, "changed, by opening", read(func(*rig) {}).Changed, first.Changed)
	equal(t, "changed, by a charge", read(func(r *rig) { r.spend("a", 1) }).Changed > first.Changed, true)
}
