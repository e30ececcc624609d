package boltstore

import (
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func heapBytes() int64 {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func hashLike(i int) string { return fmt.Sprintf("h:%014d", i) }

func TestALiveKeyTakesAtMost200BytesHoweverLargeItsLimit(t *testing.T) {
	const keys = 125_000 // an eighth of a million fills the map's tables just as far
	r := openRig(t, newPath(t), daily(1e12))
	r.spendOnKeys(budget.ReportedKeys, hashLike) // the day's totals stop growing here
	before := heapBytes()
	r.spendOnKeys(keys-budget.ReportedKeys, func(i int) string { return hashLike(budget.ReportedKeys + i) })
	must(t, r.flush())
	each := (heapBytes() - before) / (keys - budget.ReportedKeys)
	if t.Log(each, "bytes"); each > 200 {
		t.Fatalf("a key takes %d bytes", each)
	}
	r.wantUsed(hashLike(keys-1), 1)
}

func TestFileAndHeapLevelOffOverMonths(t *testing.T) {
	const keysADay = 1500
	path := newPath(t)
	r := openRig(t, path, daily(10))
	r.Configure([]*budget.Limit{r.limit}, 30*24*time.Hour)
	start := heapBytes()
	var file, heap []int64
	for day := range 180 {
		r.spendOnKeys(keysADay, func(i int) string { return hashLike(day*keysADay + i) })
		r.time.Advance(24*time.Hour + time.Second)
		r.tidyOnce()
		if day%60 == 59 {
			must(t, r.flush())
			info, err := os.Stat(path)
			must(t, err)
			file, heap = append(file, info.Size()), append(heap, heapBytes()-start)
		}
	}
	t.Logf("after 60, 120 and 180 days, the file has %d bytes and the heap has grown by %d", file, heap)
	if file[2] > 2*file[0] || heap[2] > heap[0]+1<<20 { // unpruned, both would triple
		t.Fatal("they keep growing")
	}
	if n := len(r.entries()); n < 28*keysADay || n > 31*keysADay {
		t.Fatalf("the journal has %d entries, want 30 days of %d", n, keysADay)
	}
}

func TestAFullJournalDropsRefundsFirstThenItsOldestChargesAndNothingElse(t *testing.T) {
	r := openRig(t, newPath(t), daily(10))
	record := func(n int, outcome budget.Outcome, status int) {
		for ; n > 0; n -= 10_000 {
			now, _ := r.lock()
			for range min(n, 10_000) {
				r.recordLocked(r.book("api"), &budget.Entry{At: now.Wall, Budget: "api", Action: budget.ActionCharge, Outcome: outcome, Status: status})
			}
			r.mu.Unlock()
			must(t, r.flush())
		}
	}
	count := func() map[int]int {
		byStatus := map[int]int{}
		for _, entry := range r.entries() {
			byStatus[entry.Status]++
		}
		return byStatus
	}
	quiet := r.in(&budget.Limit{Budget: "quiet", Name: "calls", Amount: budget.Unlimited, Window: r.limit.Window})
	quiet.spend("", 3)
	r.grant("a", 1, "")
	must(t, r.Record(ctx, &budget.Entry{Budget: "api", Action: budget.ActionOutside}))
	record(10, budget.Kept, 200)
	record(20_000, budget.Refunded, 409)
	record(budget.JournalCap-10, budget.Kept, 201)
	if got := count(); got[200] != 10 || got[409] != 0 || got[201] != budget.JournalCap-10 {
		t.Fatalf("at the cap the journal has %v", got)
	}
	record(10, budget.Kept, 202)
	if got := count(); got[200] != 0 || got[202] != 10 || got[0] != 5 {
		t.Fatalf("past the cap the journal has %v", got)
	}
}

func TestTheReportIsExactWhateverTheJournalDrops(t *testing.T) {
	const keys, workers, days = 1000, 500, 5
	charges, path := size(20_000, 2_000_000), newPath(t)
	quiet := &budget.Limit{Budget: "quiet", Name: "stamps", Amount: budget.Unlimited, Window: budget.RollingWindow(time.Hour)}
	r := openRig(t, path, daily(1e9), quiet)
	var mu sync.Mutex
	billed := map[string]int64{} // as an upstream would count
	for day := range days {
		r.in(quiet).spend("", 10)
		var all sync.WaitGroup
		for worker := range workers {
			all.Go(func() {
				random := rand.New(rand.NewPCG(uint64(day), uint64(worker)))
				for range charges / days / workers {
					request, cost, outcome := r.request(numbered(random.IntN(keys))), random.Int64N(10), budget.Kept
					reservation, err := r.Reserve(ctx, request)
					if err != nil {
						t.Error(err)
						return
					}
					if request.Charges[0].Final = budget.Amount(cost) * budget.One; cost == 0 {
						outcome = budget.Refunded
					} else {
						mu.Lock()
						billed[request.Charges[0].Key] += cost
						mu.Unlock()
					}
					if err := reservation.Settle(ctx, budget.Settlement{Outcome: outcome}); err != nil {
						t.Error(err)
					}
				}
			})
		}
		all.Wait()
		r.time.Advance(24 * time.Hour)
		r.tidyOnce()
	}
	must(t, r.Close())
	r = openRig(t, path, r.limit, quiet)
	equal(t, "report", r.report(), billed)
	byBudget := map[string]int{}
	for _, entry := range r.entries() {
		byBudget[entry.Budget]++
	}
	t.Logf("after %d charges the journal has %v", charges, byBudget)
	if byBudget["quiet"] != 10*days || byBudget["api"] > budget.JournalCap {
		t.Fatal("the quiet budget has lost entries, or the busy one is past its cap")
	}
}

func TestARefundedRequestLeavesNothingInMemory(t *testing.T) {
	r := openRig(t, newPath(t), daily(10))
	for key := range 50 {
		must(t, r.try(numbered(key), budget.Refunded))
	}
	must(t, r.flush())
	now, _ := r.lock()
	defer r.mu.Unlock()
	table := r.tableLocked(r.limit, now)
	equal(t, "counters and days", len(table.counters)+len(table.account.days), 0)
}

func TestPagesOfCountersShareOneIndex(t *testing.T) {
	const keys = 3000
	r := openRig(t, newPath(t), daily(10))
	r.spendOnKeys(keys, hashLike)
	indexes := map[*keyIndex]bool{}
	listed := r.pageThrough(100, func() {
		now, _ := r.lock()
		defer r.mu.Unlock()
		if index := r.tableLocked(r.limit, now).index; index != nil {
			indexes[index] = true
		}
	})
	equal(t, "keys and indexes", []int{listed, len(indexes)}, []int{keys, 1})
}

// pageThrough counts all counters, and calls between after each page.
func (r *rig) pageThrough(count int, between func()) (listed int) {
	for q := (budget.CounterQuery{Limit: r.limit, Count: count}); ; between() {
		page, err := r.Counters(ctx, q)
		must(r.t, err)
		if listed += len(page); len(page) < count {
			return listed
		}
		q.After = page[len(page)-1].Key
	}
}
