package storetest

import (
	"errors"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func (f *fixture) renew(r flight) bool {
	f.Helper()
	fits, err := r.reservation.Renew(f.ctx)
	f.must(err)
	return fits
}

func (f *fixture) grow(r flight, charge int, more budget.Amount) budget.Amount {
	f.Helper()
	added, err := r.reservation.Grow(f.ctx, charge, more)
	f.must(err)
	return added
}

var flightTests = []test{
	{"renews charges to rolling windows, and no others", func(f *fixture) {
		rolling, calendar := f.limit("hourly", 2*one, hourly()), f.limit("daily", 2*one, daily())
		f.advanceTo(f.at("2030-01-09T23:40:00Z"))
		r := f.admit(charge(rolling, "", 2*one), charge(calendar, "", one))
		equal(f, "fits at once", f.renew(r), true)
		f.clock.Advance(30 * time.Minute)
		equal(f, "fits in the room that it holds", f.renew(r), true)
		f.wantUsed(rolling, "", 2*one)
		f.wantUsed(calendar, "", 0)
		f.reopen(59 * time.Minute)
		f.wantUsed(rolling, "", 2*one)
		f.clock.Advance(2 * time.Minute)
		f.wantUsed(rolling, "", 0)
		equal(f, "spent", f.totals(rolling).Spent, 2*one)
	}},

	{"renews an expired charge only if there is room, and then all or none", func(f *fixture) {
		long, short := f.limit("hourly", 5*one, hourly()), f.limit("second", one, budget.RollingWindow(time.Second))
		r := f.admit(charge(long, "", one), charge(short, "", one))
		f.clock.Advance(40 * time.Minute)
		f.spend(charge(short, "", one))
		equal(f, "fits", f.renew(r), false)
		equal(f, "refused by", r.Refusal().Limit.Name, "second")
		f.wantUsed(short, "", one)
		f.clock.Advance(21 * time.Minute)
		f.wantUsed(long, "", 0)
		f.refund(r)

		r = f.admit(charge(short, "", one))
		f.clock.Advance(time.Minute)
		equal(f, "fits once more", f.renew(r), true)
		equal(f, "in flight", f.refuse(charge(short, "", one)).Refusal().Standing.InFlight, true)
		f.refund(r)
		f.wantUsed(short, "", 0)
	}},

	{"grows a charge as far as there is room", func(f *fixture) {
		other, l := f.limit("other", 9*one, daily()), f.limit("bytes", 10*one, daily(), keyed, priced)
		f.spend(charge(l, "k", one))
		r := f.admit(charge(other, "", one), charge(l, "k", 0))
		equal(f, "added", []budget.Amount{f.grow(r, 1, 4*one), f.grow(r, 1, 7*one), f.grow(r, 1, 1)}, []budget.Amount{4 * one, 5 * one, 0})
		equal(f, "costs", costs(r), []budget.Amount{one, 9 * one})
		equal(f, "in flight", f.refuse(charge(l, "k", 9*one)).Refusal().Standing.InFlight, true)
		f.settle(r, kept, one, 6*one)
		f.wantUsed(l, "k", 7*one)
		equal(f, "in flight, once settled", f.refuse(charge(l, "k", 4*one)).Refusal().Standing.InFlight, false)
		equal(f, "cost on record", f.journal(budget.JournalQuery{})[0].Cost, 6*one)
	}},

	{"keeps what an unsettled charge grew by", func(f *fixture) {
		l := f.limit("bytes", 10*one, daily(), priced)
		f.grow(f.admit(charge(l, "", one)), 0, 3*one)
		f.reopen(0)
		f.wantUsed(l, "", 4*one)
		equal(f, "spent", f.totals(l).Spent, 4*one)
		equal(f, "cost on record", f.journal(budget.JournalQuery{})[0].Cost, 4*one)
	}},

	{"grows into the window that holds now, and gives that back first", func(f *fixture) {
		l := f.limit("bytes", 5*one, hourly())
		r := f.admit(charge(l, "", 5*one))
		f.clock.Advance(2 * time.Hour)
		equal(f, "added", []budget.Amount{f.grow(r, 0, 9*one), f.grow(r, 0, one)}, []budget.Amount{5 * one, 0})
		f.settle(r, kept, 8*one)
		f.wantUsed(l, "", 3*one)
		equal(f, "spent", f.totals(l).Spent, 8*one)
	}},

	{"grows without bound in shadow, and up to the cap on one request", func(f *fixture) {
		trial, single := f.limit("trial", one, daily(), shadow), f.limit("single", 3*one, budget.RequestWindow())
		r := f.admit(charge(trial, "", one), charge(single, "", one))
		equal(f, "added", []budget.Amount{f.grow(r, 0, 9*one), f.grow(r, 1, 9*one)}, []budget.Amount{9 * one, 2 * one})
		f.keep(r)
		f.wantUsed(trial, "", 10*one)
	}},

	{"books a settlement after Close, or says that it could not", func(f *fixture) {
		l := f.limit("tokens", 100*one, daily())
		r := f.admit(charge(l, "", one))
		f.close()
		r.Charges[0].Final = 40 * one
		err := r.reservation.Settle(f.ctx, kept)
		if f.reopen(0); !errors.Is(err, budget.ErrUnavailable) {
			f.wantUsed(l, "", 40*one)
		}
	}},

	{"holds concurrent room until each request is settled", func(f *fixture) {
		l, total := f.limit("parallel", 2*one, budget.ConcurrentWindow(), keyed), f.limit("total", 9*one, daily())
		first, second := f.admit(charge(l, "k", one), charge(total, "", one)), f.admit(charge(l, "k", one))
		equal(f, "admitted", second.Charges[0].Standing, budget.Standing{Allowance: 2 * one, Used: 2 * one})
		f.clock.Advance(10 * time.Second)
		equal(f, "refused", f.refuse(charge(l, "k", one)).Refusal().Standing,
			budget.Standing{Allowance: 2 * one, Used: 2 * one, Verdict: budget.Exhausted, InFlight: true})
		equal(f, "counters", f.keysOf(budget.CounterQuery{Limit: l}), []string{"k"})
		f.keep(first)
		f.wantUsed(l, "k", one)
		f.settle(second, uncertain, 7*one)
		f.wantUsed(l, "k", 0)
		equal(f, "totals", f.totals(l), budget.LimitSummary{})
		equal(f, "lines", f.journal(budget.JournalQuery{})[1].Lines, []budget.Line{{Limit: "total", Amount: one}})
		c := charge(l, "k", one)
		if _, err := f.store.Grant(f.ctx, &c, ""); err == nil || f.store.Reset(f.ctx, &c) == nil {
			f.Errorf("a concurrent limit took a grant or a reset")
		}
	}},

	{"frees concurrent room when the gateway stops", func(f *fixture) {
		l := f.limit("parallel", one, budget.ConcurrentWindow())
		f.admit(charge(l, "", one))
		f.reopen(0)
		f.spend(charge(l, "", one))
	}},

	{"carries no use into or out of a concurrent limit", func(f *fixture) {
		byDay := f.limit("quota", 3*one, daily())
		f.spend(charge(byDay, "", 2*one))
		atOnce := newLimit("quota", 3*one, budget.ConcurrentWindow())
		f.configure(atOnce)
		r := f.admit(charge(atOnce, "", 3*one))
		f.configure(byDay)
		f.wantUsed(byDay, "", 2*one)
		f.keep(r)
		f.wantUsed(byDay, "", 2*one)
	}},
}
