package boltstore

import (
	"fmt"
	"math"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func BenchmarkBusyKey(b *testing.B) {
	r := openRig(b, newPath(b), daily(1e11))
	request := r.request("a")
	b.ReportAllocs()
	for b.Loop() {
		reservation, err := r.Reserve(ctx, request)
		request.Charges[0].Final = budget.One
		if err != nil || reservation.Settle(ctx, budget.Settlement{Outcome: budget.Kept}) != nil {
			b.Fatal("the ledger failed")
		}
	}
}

func BenchmarkNewKey(b *testing.B) {
	r := openRig(b, newPath(b), daily(1e11))
	b.ReportAllocs()
	b.ResetTimer()
	r.spendOnKeys(b.N, hashLike)
}

func BenchmarkListAllCounters(b *testing.B) {
	hasher := budget.NewHasher(nil)
	for _, keys := range []int{100_000, 1_000_000} {
		r := openRig(b, newPath(b), daily(10))
		r.spendOnKeys(keys, func(i int) string { return hasher.Hash(numbered(i)) })
		for _, count := range []int{1000, math.MaxInt32} {
			b.Run(fmt.Sprintf("keys=%d/page=%d", keys, count), func(b *testing.B) {
				for b.Loop() {
					now, _ := r.lock()
					r.tableLocked(r.limit, now).index = nil
					r.mu.Unlock()
					equal(b, "keys", r.pageThrough(count, func() {}), keys)
				}
			})
		}
		must(b, r.Close())
	}
}
