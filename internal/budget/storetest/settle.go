package storetest

import (
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var settleTests = []test{
	{"makes room that was given back usable at once", func(f *fixture) {
		l := f.limit("daily", 2*one, daily())
		f.spend(charge(l, "", one))
		r := f.admit(charge(l, "", one))
		f.refuse(charge(l, "", one))
		f.refund(r)
		equal(f, "cost on record", r.Charges[0].Cost, one)
		equal(f, "used", r.Charges[0].Standing.Used, one)
		f.spend(charge(l, "", one))
	}},

	{"settles each limit by itself", func(f *fixture) {
		back, less, more := f.limit("back", 10*one, daily()), f.limit("less", 10*one, hourly()), f.limit("more", 10*one, daily())
		r := f.admit(charge(back, "", 4*one), charge(less, "", 4*one), charge(more, "", 4*one))
		finals := []budget.Amount{0, one, 25 * one}
		f.settle(r, uncertain, finals...)
		equal(f, "costs", costs(r), finals)
		f.reopen(0)
		for i, c := range r.Charges {
			equal(f, "standing of "+c.Limit.Name, c.Standing.Used, finals[i])
			f.wantUsed(c.Limit, "", finals[i])
			equal(f, "spent in "+c.Limit.Name, f.totals(c.Limit).Spent, finals[i])
		}
		f.refuse(charge(more, "", 1))
	}},

	{"books a cost that was unknown at first", func(f *fixture) {
		l := f.limit("tokens", 10*one, daily(), keyed)
		a, b := f.admit(charge(l, "k", 0)), f.admit(charge(l, "k", 0))
		f.settle(a, kept, 3*one)
		f.settle(b, kept, 4*one)
		f.wantUsed(l, "k", 7*one)
		equal(f, "totals", f.totals(l), budget.LimitSummary{Keys: 1, Spent: 7 * one})
	}},

	{"adds no room to the next day", func(f *fixture) {
		l := f.limit("daily", 2*one, daily())
		f.advanceTo(f.at("2030-01-09T23:59:59Z"))
		r := f.admit(charge(l, "", one))
		f.clock.Advance(2 * time.Second)
		f.spend(charge(l, "", 2*one))
		f.refund(r)
		f.refuse(charge(l, "", one))
	}},

	{"carries no excess into the next day", func(f *fixture) {
		l := f.limit("daily", 2*one, daily())
		f.advanceTo(f.at("2030-01-09T23:59:59Z"))
		known, unknown := f.admit(charge(l, "", one)), f.admit(charge(l, "", 0))
		f.clock.Advance(2 * time.Second)
		f.settle(known, kept, 8*one)
		f.settle(unknown, kept, 8*one)
		f.wantUsed(l, "", 0)
	}},

	{"gives back the moment of a rolling window that was charged", func(f *fixture) {
		l := f.limit("hourly", 5*one, hourly())
		r := f.admit(charge(l, "", 2*one))
		f.clock.Advance(30 * time.Minute)
		f.spend(charge(l, "", 3*one))
		f.refund(r)
		f.clock.Advance(45 * time.Minute)
		f.wantUsed(l, "", 3*one)
	}},

	{"takes nothing from use that came after a reset", func(f *fixture) {
		l := f.limit("daily", 2*one, daily())
		r := f.admit(charge(l, "", 2*one))
		f.reset(l, "")
		f.spend(charge(l, "", 2*one))
		f.refund(r)
		f.wantUsed(l, "", 2*one)
	}},

	{"leaves what was never settled charged, and uncertain", func(f *fixture) {
		l := f.limit("daily", 2*one, daily())
		f.admit(charge(l, "", 2*one))
		f.reopen(0)
		equal(f, "in flight", f.refuse(charge(l, "", one)).Refusal().Standing.InFlight, false)
		entries := f.journal(budget.JournalQuery{})
		equal(f, "entries", len(entries), 1)
		equal(f, "outcome", entries[0].Outcome, budget.Uncertain)
		equal(f, "spent", f.totals(l).Spent, 2*one)
	}},

	{"moves a charge to a counter that has room", func(f *fixture) {
		sized, ceiling := f.limit("sized", 10*one, daily(), keyed), f.limit("ceiling", 10*one, hourly())
		r := f.admit(charge(sized, "small", one), charge(ceiling, "", one))
		r.Charges[0].Move = &budget.Charge{Limit: sized, Key: "medium", Amount: one, Cost: one}
		f.settle(r, budget.Settlement{Outcome: budget.Kept, Status: 200, Size: "medium"}, 8*one, one)
		c := r.Charges[0]
		equal(f, "how it ended", []any{c.Key, c.Cost, c.Standing.Used, c.Standing.Allowance}, []any{"medium", one, one, one})
		equal(f, "in flight", f.refuse(budget.Charge{Limit: sized, Key: "medium", Amount: one, Cost: one}).Refusal().Standing.InFlight, false)
		f.reopen(0)
		f.wantUsed(sized, "small", 0)
		f.wantUsed(sized, "medium", one)
		f.wantUsed(ceiling, "", one)
		equal(f, "totals", f.totals(sized), budget.LimitSummary{Keys: 1, Spent: one})
		entry := f.journal(budget.JournalQuery{})[0]
		equal(f, "size", entry.Size, "medium")
		equal(f, "lines", entry.Lines, []budget.Line{{Limit: "sized", Key: "medium", Amount: one}, {Limit: "ceiling", Amount: one}})
	}},

	{"books the final cost when the other counter has no room", func(f *fixture) {
		l := f.limit("sized", 2*one, daily(), keyed)
		f.spend(charge(l, "medium", 2*one))
		r := f.admit(charge(l, "small", one))
		r.Charges[0].Move = new(charge(l, "medium", one))
		f.settle(r, kept, 8*one)
		equal(f, "how it ended", []any{r.Charges[0].Key, r.Charges[0].Cost}, []any{"small", 8 * one})
		f.wantUsed(l, "small", 8*one)
		f.wantUsed(l, "medium", 2*one)
	}},

	{"moves a charge within the day that it was made in, and under a pause", func(f *fixture) {
		l := f.limit("sized", 2*one, daily(), keyed)
		f.advanceTo(f.at("2030-01-09T23:59:59Z"))
		early, late := f.admit(charge(l, "small", one)), f.admit(charge(l, "small", one))
		early.Charges[0].Move, late.Charges[0].Move = new(charge(l, "medium", one)), new(charge(l, "medium", one))
		f.must(f.store.SetPaused(f.ctx, "api", true))
		f.settle(early, kept, 8*one)
		f.wantUsed(l, "medium", one)
		f.clock.Advance(2 * time.Second)
		f.settle(late, kept, 8*one)
		f.wantUsed(l, "small", 0)
		f.wantUsed(l, "medium", 0)
	}},
}
