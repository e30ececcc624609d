package storetest

import (
	"fmt"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// noteRefusal has charges refused, and tells the store.
func (f *fixture) noteRefusal(charges ...budget.Charge) budget.Micros {
	f.Helper()
	r := f.refuse(charges...)
	f.store.NoteRefusal(r.Request)
	return r.At
}

func (f *fixture) wantRefusing(want ...budget.Refusing) {
	f.Helper()
	f.wantState(budget.State{Refusing: want})
}

var refusingTests = []test{
	{"reports a shared limit while it would refuse the same request again, for an hour", func(f *fixture) {
		caller := f.limit("caller", 0, daily(), keyed)
		b, a := f.limit("b", 5*one, daily()), f.limit("a", 5*one, daily())
		midnight := f.at("2030-01-10T00:00:00Z")
		f.spend(charge(a, "", 3*one), charge(b, "", 3*one))
		f.noteRefusal(charge(caller, "k", one), charge(a, "", one))
		f.wantRefusing()

		at := f.noteRefusal(charge(b, "", 3*one), charge(a, "", 3*one))
		f.spend(charge(a, "", one)) // a smaller one changes nothing
		f.wantRefusing(budget.Refusing{Limit: "a", At: at, Until: midnight}, budget.Refusing{Limit: "b", At: at, Until: midnight})
		f.grant(a, "", 2*one)
		f.reopen(0)
		f.advanceTo(at + budget.RefusingFor - 2*budget.Second)
		f.wantRefusing(budget.Refusing{Limit: "b", At: at, Until: midnight})
		f.clock.Advance(2 * time.Second)
		f.wantRefusing()
	}},

	{"stops reporting a limit when its window ends or its amount is raised", func(f *fixture) {
		l := f.limit("daily", one, daily())
		f.advanceTo(f.at("2030-01-09T23:59:00Z"))
		f.spend(charge(l, "", one))
		at := f.noteRefusal(charge(l, "", one))
		refusing := budget.Refusing{Limit: "daily", At: at, Until: f.at("2030-01-10T00:00:00Z")}
		f.wantRefusing(refusing)
		f.configure(newLimit("daily", 2*one, daily()))
		f.wantRefusing()
		f.configure(l)
		f.wantRefusing(refusing)
		f.clock.Advance(time.Minute)
		f.wantRefusing()
	}},

	{"reports a limit of 0, but not one that refused an oversized request or is in shadow", func(f *fixture) {
		none, some, trial := f.limit("none", 0, daily()), f.limit("some", 2*one, daily()), f.limit("trial", 0, daily(), shadow)
		at := f.noteRefusal(charge(none, "", one), charge(some, "", 3*one), charge(trial, "", one))
		f.wantRefusing(budget.Refusing{Limit: "none", At: at})
	}},

	{"tells which keys are refusing, also those with no counter", func(f *fixture) {
		l := f.limit("caller", 5*one, daily(), keyed)
		for _, key := range []string{"full", "granted", "oversized", "quiet"} {
			f.spend(charge(l, key, 4*one))
		}
		at := f.noteRefusal(charge(l, "full", 2*one))
		f.noteRefusal(charge(l, "granted", 2*one))
		f.noteRefusal(charge(l, "oversized", 6*one))
		f.noteRefusal(budget.Charge{Limit: l, Key: "nothing", Listed: true, Cost: one})
		f.grant(l, "granted", one)
		f.clock.Advance(time.Second)
		q := budget.CounterQuery{Limit: l, Count: 10, Amounts: map[string]budget.Amount{"nothing": 0}}
		full := budget.Counter{Key: "full", RefusedAt: at, Standing: budget.Standing{
			Allowance: 5 * one, Used: 4 * one, Verdict: budget.Exhausted, ResetsAt: f.at("2030-01-10T00:00:00Z"),
		}}
		live := f.counters(q)
		equal(f, "live keys", f.keysOf(q), []string{"full", "granted", "oversized", "quiet"})
		equal(f, "the first", live[0], full)
		equal(f, "the others", live[1].RefusedAt+live[2].RefusedAt+live[3].RefusedAt, 0)
		q.Refusing = true
		equal(f, "refusing", f.counters(q), []budget.Counter{full, {Key: "nothing", RefusedAt: at, Standing: budget.Standing{Verdict: budget.Denied}}})
		f.clock.Advance(time.Hour)
		equal(f, "an hour later", f.counters(q), nil)
	}},

	{"remembers only so many refused keys, and among them the last", func(f *fixture) {
		l := f.limit("caller", 0, daily(), keyed)
		const keys = 5000
		for n := range keys {
			c := charge(l, fmt.Sprint(n), one)
			c.Standing.Verdict = budget.Denied
			if r := request(c); n%100 == 99 {
				f.noteRefusal(c)
				f.clock.Advance(time.Millisecond)
			} else {
				r.At = f.now()
				f.store.NoteRefusal(r)
			}
		}
		f.clock.Advance(time.Second)
		if n := len(f.counters(budget.CounterQuery{Limit: l, Count: keys, Refusing: true})); n < 100 || n > keys/2 {
			f.Errorf("%d of %d are remembered", n, keys)
		}
		f.noteRefusal(charge(l, "last", one))
		f.clock.Advance(time.Second)
		equal(f, "the last", f.keysOf(budget.CounterQuery{Limit: l, Refusing: true, Containing: "last"}), []string{"last"})
	}},
}
