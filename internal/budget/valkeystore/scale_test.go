//go:build unix

package valkeystore

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

// At 20 ms each, a second has room for 50 round trips.
func TestAHundredBudgetsTakeNoMoreRoundTripsThanAFew(t *testing.T) {
	relay := newRelay(t, valkeytest.Start(t, noSync).Addr)
	var limits []*budget.Limit
	for i := range 100 {
		caller, ceiling := hourly("caller", 9*one, budget.ByOrigin), hourly("ceiling", 9*one)
		caller.Budget, ceiling.Budget = fmt.Sprint("api", i), fmt.Sprint("api", i)
		limits = append(limits, caller, ceiling)
	}
	relay.inRounds.Store(true)
	within := func(most int64, what string, do func() error) {
		t.Helper()
		before := relay.rounds.Load()
		must(t, do())
		rounds := relay.rounds.Load() - before
		if t.Logf("%s: %d round trips", what, rounds); rounds > most {
			t.Errorf("%s took %d round trips, want at most %d", what, rounds, most)
		}
	}
	var g gateway
	for _, start := range []string{"the first start", "another start"} {
		within(40, start, func() error {
			g = open(t, relay.url, Options{}, limits...)
			return concurrently(limits, func(_ int, l *budget.Limit) error {
				_, err := g.spend(charge(l, strings.Repeat("k", len(l.By)), one))
				return err
			})
		})
		if start == "the first start" {
			must(t, g.Close())
		}
	}
	ctx := t.Context()
	for what, read := range map[string]func() error{
		"Summary":    func() error { _, err := g.Summary(ctx, limits); return err },
		"SetAmounts": func() error { _, err := g.SetAmounts(ctx, limits); return err },
		"History":    func() error { _, err := g.History(ctx, "", 0); return err },
		"Journal":    func() error { _, _, err := g.Journal(ctx, budget.JournalQuery{Count: 12}); return err },
		"each State": func() error {
			return concurrently(limits, func(_ int, l *budget.Limit) error { _, err := g.State(ctx, l.Budget); return err })
		},
		"each Counters": func() error {
			return concurrently(limits, func(_ int, l *budget.Limit) error {
				_, err := g.Counters(ctx, budget.CounterQuery{Limit: l, Count: 5, MostUsed: true})
				return err
			})
		},
	} {
		within(20, what, read)
	}
}

// spendOnKeys spends one unit for each of so many keys.
func spendOnKeys(g gateway, l *budget.Limit, keys int) {
	const callers = 200
	must(g.t, concurrently(make([]int, callers), func(first, _ int) (err error) {
		for i := first; i < keys && err == nil; i += callers {
			_, err = g.spend(charge(l, fmt.Sprintf("k%06d", i), one))
		}
		return err
	}))
}

func TestPagingReadsEachCounterOnce(t *testing.T) {
	t.Parallel()
	const keys = 5000
	server, l := valkeytest.Start(t, noSync), hourly("caller", 9*one, budget.ByOrigin)
	g := open(t, server.URL(), Options{}, l)
	spendOnKeys(g, l, keys)
	read := func(count int) (bytes int64) {
		seen, before := 0, server.BytesSent()
		for q := (budget.CounterQuery{Limit: l, Count: count}); ; {
			page, err := g.Counters(t.Context(), q)
			must(t, err)
			for _, c := range page {
				if q.After = c.Key; c.Key != fmt.Sprintf("k%06d", seen) {
					t.Fatalf("counter %d is %s", seen, c.Key)
				}
				seen++
			}
			if len(page) < count && seen != keys {
				t.Fatalf("pages of %d hold %d counters, want %d", count, seen, keys)
			} else if len(page) < count {
				return server.BytesSent() - before
			}
		}
	}
	if whole, paged := read(math.MaxInt32), read(100); paged > 2*whole {
		t.Errorf("the server sent %d bytes for one page, and %d for fifty", whole, paged)
	}
}

// BenchmarkSpend reserves and keeps from 64 callers at once, as a busy gateway does.
func BenchmarkSpend(b *testing.B) {
	for _, keys := range []int{1, 1000} {
		b.Run(fmt.Sprint(keys, " keys"), func(b *testing.B) {
			server, l := valkeytest.Start(b, noSync), windowed(hourly("caller", budget.MaxAmount, budget.ByOrigin), budget.CalendarWindow(budget.Day, time.UTC))
			store := Open(parse(b, server.URL()), Options{})
			defer store.Close()
			store.Configure([]*budget.Limit{l}, budget.DefaultRetain)
			names := make([]string, keys)
			for i := range names {
				names[i] = fmt.Sprintf("h:%014d", i)
			}
			b.ReportAllocs()
			b.ResetTimer()
			const callers = 64
			if err := concurrently(make([]int, callers), func(first, _ int) error {
				r := request(charge(l, "", one))
				for i := first; i < b.N; i += callers {
					r.Charges[0] = charge(l, names[i%keys], one)
					reservation, err := store.Reserve(b.Context(), r)
					if r.Charges[0].Final = one; err == nil {
						err = reservation.Settle(b.Context(), budget.Settlement{Outcome: budget.Kept})
					}
					if err != nil {
						return err
					}
				}
				return nil
			}); err != nil {
				b.Fatal(err)
			}
			b.ReportMetric(float64(b.N)/float64(server.Calls("evalsha")), "ops/message")
			b.ReportMetric(server.CPU().Seconds()*1e9/float64(b.N), "server-ns/op")
		})
	}
}
