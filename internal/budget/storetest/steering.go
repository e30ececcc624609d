package storetest

import (
	"errors"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var steeringTests = []test{
	{"grants room to one key until the day ends", func(f *fixture) {
		l := f.limit("daily", 2*one, daily(), keyed)
		f.spend(charge(l, "a", 2*one))
		f.refuse(charge(l, "a", one))
		f.grant(l, "a", one)
		s := f.grant(l, "a", 2*one)
		equal(f, "allowance and use", []budget.Amount{s.Allowance, s.Used}, []budget.Amount{5 * one, 2 * one})
		f.spend(charge(l, "a", one))
		f.reopen(0)
		f.spend(charge(l, "a", 2*one))
		f.refuse(charge(l, "a", 1))
		equal(f, "another key", f.peek(charge(l, "b", 0)).Allowance, 2*one)
		f.advanceTo(f.at("2030-01-10T00:00:00Z"))
		equal(f, "the next day", f.peek(charge(l, "a", 0)).Allowance, 2*one)
	}},

	{"grants room for one length of a rolling window, also in a limit of 0", func(f *fixture) {
		l := f.limit("hourly", 0, hourly(), keyed)
		f.grant(l, "a", 2*one)
		equal(f, "counters", len(f.counters(budget.CounterQuery{Limit: l, Count: 5})), 1)
		f.clock.Advance(59 * time.Minute)
		f.spend(charge(l, "a", one))
		f.clock.Advance(2 * time.Minute)
		f.refuse(charge(l, "a", one))
	}},

	{"leaves an unlimited amount unlimited after a grant", func(f *fixture) {
		l := f.limit("open", budget.Unlimited, daily())
		equal(f, "allowance", f.grant(l, "", budget.MaxAmount).Allowance, budget.Unlimited)
		f.spend(charge(l, "", budget.MaxAmount))
	}},

	{"resets one counter's use, and keeps its grants and the totals", func(f *fixture) {
		l := f.limit("daily", 2*one, daily(), keyed)
		f.grant(l, "a", one)
		f.spend(charge(l, "a", 3*one))
		f.spend(charge(l, "b", one))
		f.refuse(charge(l, "a", one))
		s := f.reset(l, "a")
		equal(f, "allowance and use", []budget.Amount{s.Allowance, s.Used}, []budget.Amount{3 * one, 0})
		f.spend(charge(l, "a", one))
		f.reset(l, "never used")
		f.reopen(0)
		f.wantUsed(l, "a", one)
		f.wantUsed(l, "b", one)
		equal(f, "totals", f.totals(l), budget.LimitSummary{Keys: 2, Spent: 5 * one})
	}},

	{"pauses one budget at once and across a restart", func(f *fixture) {
		l, other := f.limit("daily", 5*one, daily()), f.limit("daily", 5*one, daily(), inBudget("other"))
		wantPaused := func() {
			f.Helper()
			if reservation, err := f.store.Reserve(f.ctx, request(charge(l, "", one))); reservation != nil || !errors.Is(err, budget.ErrPaused) {
				f.Fatalf("got %v and %v, want ErrPaused", reservation, err)
			}
		}
		f.spend(charge(l, "", one))
		r := f.admit(charge(l, "", one))
		f.must(f.store.SetPaused(f.ctx, "api", true))
		wantPaused()
		f.refund(r)
		f.spend(charge(other, "", one))
		f.reopen(3 * time.Hour)
		wantPaused()
		f.wantState(budget.State{Paused: true})
		f.wantUsed(l, "", one)
		f.must(f.store.SetPaused(f.ctx, "api", false))
		f.spend(charge(l, "", one))
		f.wantState(budget.State{})
	}},
}
