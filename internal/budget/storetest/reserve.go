package storetest

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var reserveTests = []test{
	{"admits up to the amount and tells how the counter stands", func(f *fixture) {
		l := f.limit("daily", 3*one, daily())
		want := budget.Standing{Allowance: 3 * one, ResetsAt: f.at("2030-01-10T00:00:00Z")}
		equal(f, "unused", f.peek(charge(l, "", one)), want)
		for range 3 {
			r := f.admit(charge(l, "", one))
			want.Used += one
			equal(f, "admitted", r.Charges[0].Standing, want)
			f.keep(r)
		}
		want.Verdict = budget.Exhausted
		equal(f, "refused", f.refuse(charge(l, "", one)).Charges[0].Standing, want)
	}},

	{"charges every limit or none", func(f *fixture) {
		allowance, ceiling := f.limit("allowance", 2*one, daily(), keyed), f.limit("ceiling", 3*one, hourly())
		both := func(key string) []budget.Charge {
			return []budget.Charge{charge(allowance, key, one), charge(ceiling, "", one)}
		}
		f.spend(both("a")...)
		f.spend(both("a")...)
		r := f.refuse(both("a")...)
		equal(f, "refused by", r.Refusal().Limit.Name, "allowance")
		equal(f, "use of the limit that fits", r.Charges[1].Standing.Used, 2*one)
		f.spend(both("b")...)
		for range 2 {
			r = f.refuse(both("b")...)
			equal(f, "refused by", r.Refusal().Limit.Name, "ceiling")
			equal(f, "use of the limit that fits", r.Charges[0].Standing.Used, one)
		}
		equal(f, "the longest wait", f.refuse(both("a")...).Refusal().Limit.Name, "allowance")
		f.refuse(both("c")...)
		f.wantUsed(allowance, "b", one)
		f.wantUsed(ceiling, "", 3*one)
		equal(f, "keys", f.totals(allowance).Keys, 2)
	}},

	{"admits exactly the limit of many parallel requests", func(f *fixture) {
		allowance, ceiling := f.limit("allowance", 4*one, daily(), keyed), f.limit("ceiling", 10*one, hourly())
		var admitted [5]atomic.Int64
		f.inParallel(200, func(i int) error {
			reservation, err := f.store.Reserve(f.ctx, request(charge(allowance, fmt.Sprint(i%5), one), charge(ceiling, "", one)))
			if reservation != nil {
				admitted[i%5].Add(1)
			}
			return err
		})
		var total int64
		for key := range admitted {
			n := admitted[key].Load()
			if total += n; n > 4 {
				f.Errorf("key %d got %d of 4", key, n)
			}
			f.wantUsed(allowance, fmt.Sprint(key), budget.Amount(n)*one)
		}
		equal(f, "admitted", total, 10)
	}},

	{"stays exact on a busy counter, and forfeits nothing at a clean stop", func(f *fixture) {
		l := f.limit("large", 2000*one, daily())
		var keeps atomic.Int64
		load := func(each int) {
			f.inParallel(32, func(int) error {
				for n := range each {
					r := request(charge(l, "", one))
					reservation, err := f.store.Reserve(f.ctx, r)
					if reservation == nil {
						return err
					}
					s := refunded
					if n%4 != 0 {
						s, r.Charges[0].Final = kept, one
						keeps.Add(1)
					}
					if err := reservation.Settle(f.ctx, s); err != nil {
						return err
					}
				}
				return nil
			})
		}
		load(40)
		f.wantUsed(l, "", 960*one)
		f.reopen(0)
		f.wantUsed(l, "", 960*one)
		load(1000)
		for r := f.try(request(charge(l, "", one))); r.reservation != nil; r = f.try(request(charge(l, "", one))) {
			f.keep(r)
			keeps.Add(1)
		}
		equal(f, "kept", keeps.Load(), 2000)
		equal(f, "spent", f.totals(l).Spent, 2000*one)
	}},

	{"tells denied from too costly from exhausted", func(f *fixture) {
		none, some := f.limit("none", 0, daily()), f.limit("some", 5*one, daily())
		equal(f, "a limit of 0", f.refuse(charge(none, "", one)).Charges[0].Standing, budget.Standing{Verdict: budget.Denied})
		equal(f, "a cost of 0 in a limit of 0", f.refuse(charge(none, "", 0)).Refusal().Standing.Verdict, budget.Denied)
		equal(f, "a cost above the limit", f.refuse(charge(some, "", 5*one+1)).Charges[0].Standing,
			budget.Standing{Allowance: 5 * one, Verdict: budget.TooCostly})
		f.spend(charge(some, "", 5*one-1))
		f.spend(charge(some, "", 0))
		f.refuse(charge(some, "", 2))
		f.spend(charge(some, "", 1))
		equal(f, "an unknown cost with no room", f.refuse(charge(some, "", 0)).Refusal().Standing.Verdict, budget.Exhausted)
	}},

	{"counts under an unlimited amount, and applies a new amount to that use", func(f *fixture) {
		l := f.limit("daily", budget.Unlimited, daily())
		f.spend(charge(l, "", 7*one))
		equal(f, "a cost beyond every limit", f.refuse(charge(l, "", budget.TooMuch)).Refusal().Standing.Verdict, budget.TooCostly)
		lower, higher := newLimit("daily", 5*one, daily()), newLimit("daily", 8*one, daily())
		f.configure(lower)
		equal(f, "used", f.refuse(charge(lower, "", one)).Refusal().Standing.Used, 7*one)
		f.configure(higher)
		f.spend(charge(higher, "", one))
		f.refuse(charge(higher, "", one))
	}},

	{"is exact to the millionth above 2^53", func(f *fixture) {
		l := f.limit("huge", budget.MaxAmount, daily())
		f.spend(charge(l, "", budget.MaxAmount-4))
		r := f.admit(charge(l, "", 3))
		f.refuse(charge(l, "", 2))
		f.spend(charge(l, "", 1))
		f.refuse(charge(l, "", 1))
		f.refund(r)
		f.reopen(0)
		f.wantUsed(l, "", budget.MaxAmount-3)
		equal(f, "spent", f.totals(l).Spent, budget.MaxAmount-3)
		equal(f, "spent in the hour", f.history("api", 0)[1].Spent, budget.MaxAmount-3)
	}},

	{"never wraps a sum", func(f *fixture) {
		l := f.limit("huge", budget.MaxAmount, daily())
		var flights []flight
		for range 20 {
			flights = append(flights, f.admit(charge(l, "", 1)))
		}
		for _, r := range flights {
			f.settle(r, kept, budget.MaxAmount)
		}
		f.refuse(charge(l, "", 1))
		f.wantUsed(l, "", budget.Saturated)
		equal(f, "spent", f.totals(l).Spent, budget.Saturated)
	}},

	{"lets a shadow limit count and report but not refuse", func(f *fixture) {
		trial, ceiling := f.limit("trial", one, daily(), shadow), f.limit("ceiling", 3*one, daily())
		for n := range 3 {
			r := f.spend(charge(trial, "", one), charge(ceiling, "", one))
			equal(f, "would refuse", r.ShadowRefusal() != nil, n > 0)
		}
		f.refuse(charge(trial, "", one), charge(ceiling, "", one))
		f.wantUsed(trial, "", 3*one)
	}},

	{"caps each request by itself, and keeps no counter for that", func(f *fixture) {
		single, total := f.limit("single", 2*one, budget.RequestWindow()), f.limit("total", 100*one, daily())
		for range 3 {
			f.spend(charge(single, "", 2*one), charge(total, "", 2*one))
		}
		r := f.refuse(charge(single, "", 2*one+1), charge(total, "", 2*one+1))
		equal(f, "verdict", r.Refusal().Standing.Verdict, budget.TooCostly)
		f.refund(f.admit(charge(single, "", one)))
		f.wantUsed(total, "", 6*one)
		equal(f, "totals", f.totals(single), budget.LimitSummary{Spent: 6 * one})
	}},

	{"says when only requests in flight hold the room", func(f *fixture) {
		l := f.limit("daily", 3*one, daily())
		f.spend(charge(l, "", one))
		r := f.admit(charge(l, "", 2*one))
		equal(f, "in flight", f.refuse(charge(l, "", 2*one)).Refusal().Standing.InFlight, true)
		equal(f, "in flight, for more than they hold", f.refuse(charge(l, "", 3*one)).Refusal().Standing.InFlight, false)
		f.keep(r)
		equal(f, "in flight, once kept", f.refuse(charge(l, "", one)).Refusal().Standing.InFlight, false)
	}},

	{"peeks without charging", func(f *fixture) {
		l := f.limit("daily", 2*one, daily(), keyed)
		f.spend(charge(l, "a", 2*one))
		f.clock.Advance(time.Second)
		for _, freshness := range []budget.Freshness{budget.Recent, budget.Current, budget.Recent} {
			for key, want := range map[string]budget.Verdict{"a": budget.Exhausted, "b": budget.Fits} {
				r := request(charge(l, key, one))
				f.must(f.store.Peek(f.ctx, r, freshness))
				equal(f, "verdict", r.Charges[0].Standing.Verdict, want)
				equal(f, "time", r.At, f.now())
			}
		}
		equal(f, "totals", f.totals(l), budget.LimitSummary{Keys: 1, Spent: 2 * one})
	}},

	{"keeps budgets, limits and keys apart, whatever their names", func(f *fixture) {
		names := []string{"a", "b", "a:b", "a}b", "{a}", "a b", "é\n"}
		var limits []*budget.Limit
		for i, name := range names {
			limits = append(limits, newLimit(name, one, daily(), keyed, inBudget(name)),
				newLimit(names[(i+1)%len(names)], one, daily(), keyed, inBudget(name)))
		}
		f.configure(limits...)
		for _, l := range limits {
			for _, key := range []string{"a", "a\x00", "\xff|}"} {
				f.spend(charge(l, key, one))
				f.refuse(charge(l, key, one))
			}
		}
	}},

	{"charges a limit that was never configured", func(f *fixture) {
		l := newLimit("late", 2*one, daily())
		f.spend(charge(l, "", one))
		f.configure(l)
		f.spend(charge(l, "", one))
		f.refuse(charge(l, "", one))
	}},

	{"records a request that no limit matches", func(f *fixture) {
		f.keep(f.try(&budget.Request{Budget: "api", ID: "bare"}))
		equal(f, "journal", requestIDs(f.journal(budget.JournalQuery{})), []string{"bare"})
	}},

	{"gives no fresh budget at a restart", func(f *fixture) {
		l := f.limit("daily", 10*one, daily())
		for range 4 {
			f.spend(charge(l, "", one))
		}
		f.reopen(time.Minute)
		for range 6 {
			f.spend(charge(l, "", one))
		}
		f.refuse(charge(l, "", one))
		f.reopen(day)
		f.wantUsed(l, "", 0)
	}},

	{"is unavailable once closed", func(f *fixture) {
		l := f.limit("daily", one, daily())
		store := f.store
		f.close()
		if _, err := store.Reserve(f.ctx, request(charge(l, "", one))); !errors.Is(err, budget.ErrUnavailable) {
			f.Errorf("got %v, want ErrUnavailable", err)
		}
	}},
}

func (f *fixture) inParallel(n int, work func(i int) error) {
	f.Helper()
	errs := make([]error, n)
	var group sync.WaitGroup
	for i := range n {
		group.Go(func() { errs[i] = work(i) })
	}
	group.Wait()
	f.must(errors.Join(errs...))
}
