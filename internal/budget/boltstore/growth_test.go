package boltstore

import (
	"fmt"
	"os"
	"runtime"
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
	before := heapBytes()
	r.spendOnKeys(keys, hashLike)
	must(t, r.flush())
	if each := (heapBytes() - before) / keys; each > 200 {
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

func TestAFullJournalDropsRefundsFirstAndThenTheOldest(t *testing.T) {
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
	record(10, budget.Kept, 200)
	record(20_000, budget.Refunded, 409)
	record(budget.JournalCap-10, budget.Kept, 201)
	if got := count(); got[200] != 10 || got[409] != 0 || got[201] != budget.JournalCap-10 {
		t.Fatalf("at the cap the journal has %v", got)
	}
	record(10, budget.Kept, 202)
	if got := count(); got[200] != 0 || got[202] != 10 {
		t.Fatalf("past the cap the journal has %v", got)
	}
}
