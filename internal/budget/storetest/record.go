package storetest

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var recordTests = []test{
	{"journals each charge and action, the last first", func(f *fixture) {
		caller := f.limit("caller", 9*one, daily(), keyed, func(l *budget.Limit) { l.Reveal = true })
		money := f.limit("money", 9*one, hourly(), priced)
		reserve := func(id string) flight {
			r := request(charge(caller, "h:k", one), charge(money, "", one/2))
			r.Charges[0].Revealed = "<b>\"k\"</b>"
			r.Origin, r.Size, r.ID = "https://app.example", "small", id
			return f.try(r)
		}
		var want []budget.Entry
		expect := func(e budget.Entry) {
			e.At, e.Budget = f.now(), "api"
			want = slices.Insert(want, 0, e)
			f.clock.Advance(time.Second)
		}
		expectCharge := func(id string, s budget.Settlement, cost budget.Amount) {
			expect(budget.Entry{
				Action: budget.ActionCharge, Origin: "https://app.example", Size: "small", RequestID: id,
				Cost: cost, Outcome: s.Outcome, Status: s.Status,
				Lines: []budget.Line{{Limit: "caller", Key: "h:k", Revealed: "<b>\"k\"</b>", Amount: one}, {Limit: "money", Amount: cost}},
			})
		}

		f.settle(reserve("1"), kept, one, one/4)
		expectCharge("1", kept, one/4)
		f.refund(reserve("2"))
		expectCharge("2", refunded, one/2)
		want[0].Cost = 0
		f.settle(reserve("3"), uncertain, one, one/2)
		expectCharge("3", uncertain, one/2)
		f.store.NoteRefusal(f.refuse(charge(money, "", 10*one)).Request)
		f.grant(money, "", 2*one)
		expect(budget.Entry{Action: budget.ActionGrant, Lines: []budget.Line{{Limit: "money", Amount: 2 * one}}})
		f.reset(money, "")
		expect(budget.Entry{Action: budget.ActionReset, Lines: []budget.Line{{Limit: "money", Amount: 3 * one / 4}}})
		f.must(f.store.SetPaused(f.ctx, "api", true))
		expect(budget.Entry{Action: budget.ActionPause})
		f.must(f.store.SetPaused(f.ctx, "api", false))
		expect(budget.Entry{Action: budget.ActionResume})
		reserve("4")
		expectCharge("4", budget.Settlement{Outcome: budget.Pending}, one/2)

		equal(f, "journal", f.journal(budget.JournalQuery{}), want)
		f.reopen(0)
		want[0].Outcome = budget.Uncertain
		equal(f, "journal after a restart", f.journal(budget.JournalQuery{Budget: "api"}), want)
	}},

	{"pages the journal without loss or repeat", func(f *fixture) {
		limits := []*budget.Limit{f.limit("n", budget.Unlimited, daily()), f.limit("n", budget.Unlimited, daily(), inBudget("other"))}
		var all, api []string
		var middle budget.Micros
		for n := range 30 {
			r := request(charge(limits[n/5%2], "", one))
			r.ID = fmt.Sprint(n)
			if n == 20 {
				middle = f.now()
			}
			switch flight := f.try(r); {
			case n >= 27:
			case n%3 == 0:
				f.refund(flight)
			default:
				f.keep(flight)
			}
			if all = slices.Insert(all, 0, r.ID); r.Budget == "api" {
				api = slices.Insert(api, 0, r.ID)
			}
			f.journal(budget.JournalQuery{Budget: r.Budget}) // a store may put off writing until it is read
			f.clock.Advance(time.Second)
		}
		for _, count := range []int{1, 2, 7, 30, 31} {
			equal(f, "all", requestIDs(f.journal(budget.JournalQuery{Count: count})), all)
			equal(f, "one budget", requestIDs(f.journal(budget.JournalQuery{Count: count, Budget: "api"})), api)
			equal(f, "since", requestIDs(f.journal(budget.JournalQuery{Count: count, Since: middle})), all[:10])
		}
		equal(f, "an unknown budget", f.journal(budget.JournalQuery{Budget: "unknown"}), nil)

		_, next, err := f.store.Journal(f.ctx, budget.JournalQuery{Count: 8})
		f.must(err)
		f.spend(charge(limits[0], "", one))
		equal(f, "the rest, after more was written", requestIDs(f.journal(budget.JournalQuery{After: next})), all[8:])
		for _, cursor := range []string{"?", "not a cursor", "-1.x"} {
			if _, _, err := f.store.Journal(f.ctx, budget.JournalQuery{After: cursor, Count: 1}); !errors.Is(err, budget.ErrBadCursor) {
				f.Errorf("cursor %q: got %v, want ErrBadCursor", cursor, err)
			}
		}
	}},

	{"journals each of many parallel requests once", func(f *fixture) {
		l := f.limit("n", budget.Unlimited, daily())
		want := make([]string, 300)
		f.inParallel(len(want), func(i int) error {
			r := request(charge(l, "", one))
			r.ID = fmt.Sprintf("%03d", i)
			want[i] = r.ID
			reservation, err := f.store.Reserve(f.ctx, r)
			if err != nil || i%3 == 0 {
				return err
			}
			r.Charges[0].Final = one
			return reservation.Settle(f.ctx, kept)
		})
		for range 2 {
			equal(f, "requests", slices.Sorted(slices.Values(requestIDs(f.journal(budget.JournalQuery{Count: 47})))), want)
			f.reopen(0)
		}
		equal(f, "spent", f.totals(l).Spent, 300*one)
	}},

	{"keeps history by the hour in which a charge was made", func(f *fixture) {
		money, trial := f.limit("money", 5*one, daily(), priced), f.limit("trial", 0, daily(), keyed, shadow)
		other := f.limit("n", one, daily(), inBudget("other"))
		ten, eleven := f.at("2030-01-09T10:00:00Z"), f.at("2030-01-09T11:00:00Z")
		f.spend(charge(money, "", 2*one))
		f.refund(f.admit(charge(money, "", one)))
		f.spend(charge(other, "", one))
		slow := f.admit(charge(money, "", one))
		f.advanceTo(eleven)
		f.settle(slow, kept, 2*one)
		for range 3 {
			f.store.NoteRefusal(f.refuse(charge(money, "", 2*one)).Request)
		}
		r := f.admit(charge(trial, "k", one))
		f.store.NoteRefusal(r.Request)
		f.keep(r)
		f.store.NoteRefusal(&budget.Request{Budget: "api", At: f.now()})

		want := []budget.Hour{
			{Start: ten, Budget: "api", Spent: 2 * one},
			{Start: ten, Budget: "api", Limit: "money", Spent: 4 * one},
			{Start: ten, Budget: "other", Spent: one},
			{Start: ten, Budget: "other", Limit: "n", Spent: one},
			{Start: eleven, Budget: "api", Spent: one, Refused: 4, ShadowRefused: 1},
			{Start: eleven, Budget: "api", Limit: "money", Refused: 3},
			{Start: eleven, Budget: "api", Limit: "trial", Spent: one, ShadowRefused: 1},
		}
		for range 2 {
			equal(f, "all", f.history("", 0), want)
			equal(f, "one budget", f.history("other", 0), want[2:4])
			equal(f, "since", f.history("api", eleven+budget.Second), want[4:])
			f.reopen(0)
		}
	}},

	{"forgets journal and history past the retention, but not the totals", func(f *fixture) {
		l := f.limit("n", budget.Unlimited, daily())
		f.store.Configure(f.limits, 2*day)
		f.spend(charge(l, "", one))
		f.journal(budget.JournalQuery{})
		f.clock.Advance(3 * day)
		f.spend(charge(l, "", one))
		// A store may forget in the background.
		for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
			if len(f.journal(budget.JournalQuery{})) == 1 && len(f.history("", 0)) == 2 {
				break
			}
			f.clock.Advance(time.Second)
		}
		equal(f, "entries", len(f.journal(budget.JournalQuery{})), 1)
		equal(f, "hours", len(f.history("", 0)), 2)
		equal(f, "spent", f.totals(l).Spent, 2*one)
	}},

	{"sums up limits in the order asked for, over windows and restarts", func(f *fixture) {
		a, b := f.limit("a", 9*one, daily(), keyed), f.limit("b", 9*one, daily(), inBudget("other"))
		f.spend(charge(a, "x", 2*one))
		f.reopen(day)
		f.spend(charge(a, "y", one))
		f.spend(charge(a, "z", one))
		f.spend(charge(b, "", 3*one))
		summary, err := f.store.Summary(f.ctx, []*budget.Limit{b, newLimit("unused", one, daily()), a, newLimit("a", one, hourly())})
		f.must(err)
		equal(f, "summary", summary, budget.Summary{
			Now: f.now(), Created: budget.MicrosOf(start),
			Limits: []budget.LimitSummary{{Keys: 1, Spent: 3 * one}, {}, {Keys: 2, Spent: 4 * one}, {Spent: 4 * one}},
		})
	}},

	{"writes a backup or says that it cannot", func(f *fixture) {
		var backup bytes.Buffer
		err := f.store.Backup(f.ctx, &backup)
		if errors.Is(err, errors.ErrUnsupported) {
			equal(f, "bytes written", backup.Len(), 0)
			return
		}
		f.must(err)
		equal(f, "anything written", backup.Len() > 0, true)
	}},
}

func requestIDs(entries []budget.Entry) (ids []string) {
	for _, e := range entries {
		ids = append(ids, e.RequestID)
	}
	return ids
}
