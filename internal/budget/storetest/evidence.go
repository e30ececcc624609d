package storetest

import (
	"fmt"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var startDay = budget.NewDate(start.Date())

func (f *fixture) report(q budget.ReportQuery) []budget.ReportRow {
	f.Helper()
	if q.To == 0 {
		q.To = startDay + 1000
	}
	rows, err := f.store.Report(f.ctx, q)
	f.must(err)
	return rows
}

var evidenceTests = []test{
	{"journals the details of a request and of its settlement", func(f *fixture) {
		l := f.limit("n", 9*one, daily())
		asked := budget.Details{{Name: "operation", Value: "buy"}, {Name: "depth", Value: "17"}}
		reserve := func() flight {
			r := request(charge(l, "", one))
			r.Details = asked
			return f.try(r)
		}
		f.settle(reserve(), budget.Settlement{Outcome: budget.Kept, Details: budget.Details{{Name: "depth", Value: "20"}, {Name: "batch_id", Value: "ab"}}}, one)
		reserve()
		for range 2 {
			entries := f.journal(budget.JournalQuery{})
			equal(f, "unsettled", entries[0].Details, budget.Details{{Name: "operation", Value: "buy"}, {Name: "depth", Value: "17"}})
			equal(f, "settled", entries[1].Details, budget.Details{{Name: "operation", Value: "buy"}, {Name: "depth", Value: "20"}, {Name: "batch_id", Value: "ab"}})
			f.reopen(0)
		}
	}},

	{"journals what a request finally cost, not a cap's estimate", func(f *fixture) {
		single, tokens := f.limit("single", 500*one, budget.RequestWindow(), priced), f.limit("tokens", 1e6*one, daily(), priced)
		f.settle(f.admit(charge(single, "", 100*one), charge(tokens, "", 100*one)), kept, 100*one, 90_054*one)
		equal(f, "cost", f.journal(budget.JournalQuery{})[0].Cost, 90_054*one)
	}},

	{"records an entry that charges nothing", func(f *fixture) {
		l := f.limit("n", one, daily())
		e := budget.Entry{Budget: "api", Action: budget.ActionOutside, Cost: 3 * one, Details: budget.Details{{Name: "batch_id", Value: "ab"}}}
		f.must(f.store.Record(f.ctx, new(e)))
		e.At = f.now()
		f.reopen(0)
		equal(f, "journal", f.journal(budget.JournalQuery{}), []budget.Entry{e})
		equal(f, "totals", f.totals(l), budget.LimitSummary{})
	}},

	{"confirms one uncertain entry, and counts it no second time", func(f *fixture) {
		l := f.limit("n", 9*one, daily())
		for _, id := range []string{"1", "2", "3"} {
			r := request(charge(l, "", one))
			r.ID, r.Details = id, budget.Details{{Name: "operation", Value: "buy"}}
			f.settle(f.try(r), uncertain, one)
		}
		want := f.journal(budget.JournalQuery{})
		for range 2 {
			f.must(f.store.Confirm(f.ctx, new(want[1]), budget.Details{{Name: "batch_id", Value: "ab"}}))
		}
		want[1].Outcome, want[1].Details = budget.Kept, budget.Details{{Name: "operation", Value: "buy"}, {Name: "batch_id", Value: "ab"}}
		for range 2 {
			equal(f, "journal", f.journal(budget.JournalQuery{Count: 2}), want)
			equal(f, "spent", f.totals(l).Spent, 3*one)
			f.reopen(0)
		}
	}},

	{"selects entries by limit and key", func(f *fixture) {
		a, b := f.limit("a", 9*one, daily(), keyed), f.limit("b", 9*one, daily(), keyed)
		for i, charges := range [][]budget.Charge{
			{charge(a, "x", one), charge(b, "y", one)}, {charge(a, "y", one)}, {charge(b, "xy", one)}, {charge(a, "x", one)},
		} {
			r := request(charges...)
			r.ID = fmt.Sprint(i)
			if open := f.try(r); i < 3 {
				f.keep(open)
			}
			f.clock.Advance(time.Second)
		}
		for q, want := range map[budget.JournalQuery][]string{
			{Limit: "b"}: {"2", "0"}, {Key: "y"}: {"1", "0"}, {Limit: "a", Key: "x"}: {"3", "0"}, {Limit: "b", Key: "x"}: nil,
		} {
			q.Count = 1
			equal(f, fmt.Sprint(q), requestIDs(f.journal(q)), want)
		}
	}},

	{"reports what each key kept, by the days of the limit's zone", func(f *fixture) {
		window, err := budget.ParseWindow("hour", f.zone("Asia/Tokyo"))
		f.must(err)
		l, other := f.limit("money", budget.Unlimited, window, keyed), f.limit("money", budget.Unlimited, window, keyed, inBudget("other"))
		revealed := charge(l, "a", one)
		revealed.Revealed = "Ann"
		f.spend(revealed)
		f.spend(charge(other, "a", 50*one))
		f.refund(f.admit(charge(l, "given back", one)))
		f.grant(l, "granted", one)
		f.advanceTo(f.at("2030-01-09T23:59:59+09:00"))
		slow := f.admit(charge(l, "b", one))
		f.clock.Advance(time.Second)
		f.settle(slow, uncertain, 2*one)
		f.spend(revealed)
		f.reset(l, "a")
		f.admit(charge(l, "b", 5*one))
		f.reopen(0)
		for range 2 {
			equal(f, "all", f.report(budget.ReportQuery{Limit: l}), []budget.ReportRow{{Key: "a", Revealed: "Ann", Spent: 2 * one}, {Key: "b", Spent: 7 * one}})
			byDay := []budget.ReportRow{
				{Day: startDay, Key: "a", Revealed: "Ann", Spent: one}, {Day: startDay, Key: "b", Spent: 2 * one},
				{Day: startDay + 1, Key: "a", Revealed: "Ann", Spent: one}, {Day: startDay + 1, Key: "b", Spent: 5 * one},
			}
			equal(f, "by day", f.report(budget.ReportQuery{Limit: l, ByDay: true}), byDay)
			equal(f, "the first day", f.report(budget.ReportQuery{Limit: l, ByDay: true, From: startDay, To: startDay}), byDay[:2])
			equal(f, "one key on the second", f.report(budget.ReportQuery{Limit: l, ByDay: true, From: startDay + 1, Key: "b"}), byDay[3:])
			f.clock.Advance(80 * day)
		}
		equal(f, "past the retention", f.report(budget.ReportQuery{Limit: l}), nil)
	}},

	{"reports so many keys a day exactly, and the rest as one", func(f *fixture) {
		l := f.limit("calls", budget.Unlimited, daily(), keyed)
		const workers, beyond = 250, 7
		f.inParallel(workers, func(worker int) error {
			for n := worker; n < budget.ReportedKeys; n += workers {
				r := request(charge(l, fmt.Sprint(n), one))
				reservation, err := f.store.Reserve(f.ctx, r)
				if err != nil {
					return err
				}
				r.Charges[0].Final = one
				if err := reservation.Settle(f.ctx, kept); err != nil {
					return err
				}
			}
			return nil
		})
		f.reopen(0)
		for n := range beyond {
			f.spend(charge(l, fmt.Sprint("late ", n), one))
		}
		f.spend(charge(l, "0", one))
		f.reopen(day)
		f.spend(charge(l, "late 0", one))
		rows := f.report(budget.ReportQuery{Limit: l})
		equal(f, "rows", len(rows), budget.ReportedKeys+2)
		equal(f, "the first", rows[:3], []budget.ReportRow{{Key: budget.OtherKey, Spent: beyond * one}, {Key: "0", Spent: 2 * one}, {Key: "1", Spent: one}})
		equal(f, "the last", rows[len(rows)-1], budget.ReportRow{Key: "late 0", Spent: one})
	}},
}
