package storetest

import (
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var windowTests = []test{
	calendar("resets once in a day of 23 hours", "day", "America/New_York",
		"2030-03-10T00:00:00-05:00", "2030-03-11T00:00:00-04:00", "2030-03-12T00:00:00-04:00"),
	calendar("resets once in a day of 25 hours", "day", "America/New_York",
		"2030-11-03T00:00:00-04:00", "2030-11-04T00:00:00-05:00", "2030-11-05T00:00:00-05:00"),
	calendar("resets once where midnight is skipped", "day", "America/Havana",
		"2030-03-09T00:00:00-05:00", "2030-03-10T01:00:00-04:00", "2030-03-11T00:00:00-04:00"),
	calendar("resets once where midnight comes twice", "day", "America/Havana",
		"2030-11-02T00:00:00-04:00", "2030-11-03T00:00:00-04:00", "2030-11-04T00:00:00-05:00"),
	calendar("starts a week on Monday", "week", "UTC",
		"2030-01-14T00:00:00Z", "2030-01-21T00:00:00Z", "2030-01-28T00:00:00Z"),
	calendar("gives each month its days, a leap February too", "month", "Asia/Kolkata",
		"2032-01-01T00:00:00+05:30", "2032-02-01T00:00:00+05:30", "2032-03-01T00:00:00+05:30", "2032-04-01T00:00:00+05:30"),
	calendar("starts a month on its day", "month from 15", "America/New_York",
		"2030-02-15T00:00:00-05:00", "2030-03-15T00:00:00-04:00", "2030-04-15T00:00:00-04:00"),
	calendar("starts a month on the last day of one that is too short", "month from 31", "UTC",
		"2031-12-31T00:00:00Z", "2032-01-31T00:00:00Z", "2032-02-29T00:00:00Z", "2032-03-31T00:00:00Z", "2032-04-30T00:00:00Z", "2032-05-31T00:00:00Z"),

	{"keeps a prepaid balance for ever, whatever the clock does", func(f *fixture) {
		l := f.limit("balance", 0, budget.EverWindow(), keyed)
		equal(f, "before a grant", f.refuse(charge(l, "a", one)).Refusal().Standing, budget.Standing{Verdict: budget.Denied})
		f.grant(l, "a", 3*one)
		equal(f, "more than was ever granted", f.refuse(charge(l, "a", 4*one)).Refusal().Standing, budget.Standing{Allowance: 3 * one, Verdict: budget.Exhausted})
		r := f.admit(charge(l, "a", 2*one))
		equal(f, "admitted", r.Charges[0].Standing, budget.Standing{Allowance: 3 * one, Used: 2 * one})
		want := budget.Standing{Allowance: 3 * one, Used: 2 * one, Verdict: budget.Exhausted, InFlight: true}
		equal(f, "in flight", f.refuse(charge(l, "a", 2*one)).Refusal().Standing, want)
		f.keep(r)
		f.clock.Advance(4000 * day)
		f.reopen(day)
		f.clock.Step(-5000 * day)
		want.InFlight = false
		equal(f, "years later", f.refuse(charge(l, "a", 2*one)).Refusal().Standing, want)
		f.grant(l, "a", one)
		f.spend(charge(l, "a", 2*one))
		f.refuse(charge(l, "a", 1))
		equal(f, "keys", f.totals(l).Keys, 1)
	}},

	{"carries use into a window that never resets, and out again", func(f *fixture) {
		byDay := f.limit("quota", 5*one, daily())
		f.spend(charge(byDay, "", 3*one))
		ever := newLimit("quota", 5*one, budget.EverWindow())
		f.configure(ever)
		f.clock.Advance(400 * day)
		f.reopen(0)
		f.wantUsed(ever, "", 3*one)
		f.configure(byDay)
		f.wantUsed(byDay, "", 3*one)
		f.clock.Advance(day)
		f.wantUsed(byDay, "", 0)
	}},

	{"names the moment when enough room returns", func(f *fixture) {
		l := f.limit("hourly", 3*one, hourly())
		first := f.now()
		for range 3 {
			f.spend(charge(l, "", one))
			f.clock.Advance(10 * time.Minute)
		}
		due := f.refuse(charge(l, "", 2*one)).Refusal().Standing.ResetsAt
		if late := duration(due-first) - 70*time.Minute; late < 0 || late > time.Hour/100 {
			f.Fatalf("room for two is said to return %s after the second spend has left the window", late)
		}
		f.advanceTo(due - 1)
		f.refuse(charge(l, "", 2*one))
		f.advanceTo(due)
		f.spend(charge(l, "", 2*one))
	}},

	{"lets no span of a rolling window hold more than the amount", func(f *fixture) {
		l := f.limit("second", 3*one, budget.RollingWindow(time.Second))
		var times []budget.Micros
		for range 300 {
			if r := f.try(request(charge(l, "", one))); r.reservation != nil {
				f.keep(r)
				times = append(times, r.At)
			}
			f.clock.Advance(17 * time.Millisecond)
		}
		equal(f, "admitted in 5.1 s", len(times), 15)
		for i := 3; i < len(times); i++ {
			if gap := times[i] - times[i-3]; gap < budget.Second {
				f.Errorf("four requests passed within %s", duration(gap))
			}
		}
	}},

	{"carries use into a longer window", func(f *fixture) {
		f.spend(charge(f.limit("quota", 5*one, hourly(), keyed), "a", 3*one))
		l := newLimit("quota", 5*one, budget.CalendarWindow(budget.Month, time.UTC), keyed)
		f.configure(l)
		f.clock.Advance(20 * day)
		f.reopen(0)
		f.wantUsed(l, "a", 3*one)
		equal(f, "keys", f.totals(l).Keys, 1)
		f.advanceTo(f.at("2030-02-01T00:00:00Z"))
		f.wantUsed(l, "a", 0)
	}},

	{"carries use into a shorter window, across a restart and only once", func(f *fixture) {
		f.spend(charge(f.limit("quota", 5*one, daily()), "", 3*one))
		l := newLimit("quota", 5*one, hourly())
		f.limits = []*budget.Limit{l}
		f.reopen(2 * time.Hour)
		f.clock.Advance(59 * time.Minute)
		f.reopen(0)
		f.wantUsed(l, "", 3*one)
		f.clock.Advance(2 * time.Minute)
		f.wantUsed(l, "", 0)
	}},

	{"carries use into another time zone, but not use that is over", func(f *fixture) {
		utc := f.limit("quota", 5*one, daily())
		f.spend(charge(utc, "", one))
		f.clock.Advance(20 * time.Hour)
		f.spend(charge(utc, "", 2*one))
		l := newLimit("quota", 5*one, budget.CalendarWindow(budget.Day, f.zone("America/New_York")))
		f.configure(l)
		f.advanceTo(f.at("2030-01-10T23:59:59-05:00"))
		f.wantUsed(l, "", 2*one)
		f.clock.Advance(time.Second)
		f.wantUsed(l, "", 0)
	}},

	{"gives back a charge whose window changed in flight", func(f *fixture) {
		r := f.admit(charge(f.limit("quota", 5*one, hourly()), "", 3*one))
		l := newLimit("quota", 5*one, daily())
		f.configure(l)
		f.spend(charge(l, "", one))
		f.refund(r)
		f.wantUsed(l, "", one)
	}},

	{"warns of counters that no limit claims, and keeps them", func(f *fixture) {
		old, idle := f.limit("before", 5*one, daily(), keyed), f.limit("idle", one, daily())
		f.spend(charge(old, "a", 3*one))
		for name, other := range map[string]*budget.Limit{
			"name":   newLimit("after", 5*one, daily(), keyed),
			"by":     newLimit("before", 5*one, daily()),
			"budget": newLimit("before", 5*one, daily(), keyed, inBudget("renamed")),
		} {
			f.logs.TakeAll()
			f.configure(other)
			equal(f, "limits warned of after a change of "+name, f.warnedLimits(), []any{"before"})
			f.wantUsed(other, "a", 0)
			f.reopen(0)
			f.logs.TakeAll()
			f.configure(old, idle)
			equal(f, "limits warned of once it is undone", f.warnedLimits(), nil)
			f.wantUsed(old, "a", 3*one)
		}
	}},

	{"returns no room when the clock steps back, and holds it no longer than a window", func(f *fixture) {
		l := f.limit("daily", one, daily())
		f.spend(charge(l, "", one))
		life := duration(l.Window.Life(f.now()))
		f.clock.Step(-400 * day)
		r := f.refuse(charge(l, "", one))
		if wait := duration(r.Refusal().Standing.ResetsAt - r.At); wait > life {
			f.Errorf("the wait is %s", wait)
		}
		f.clock.Advance(life)
		f.spend(charge(l, "", one))
	}},

	{"keeps what was spent while the clock was behind", func(f *fixture) {
		daily, hourly := f.limit("daily", 5*one, daily()), f.limit("hourly", 5*one, hourly())
		f.clock.Step(-3 * day)
		f.spend(charge(daily, "", one), charge(hourly, "", one))
		f.clock.Advance(time.Minute)
		f.clock.Step(3 * day)
		f.wantUsed(hourly, "", one)
		f.reopen(0)
		f.wantUsed(daily, "", one)
		equal(f, "counters", len(f.counters(budget.CounterQuery{Limit: daily, Count: 5})), 1)
		f.clock.Advance(duration(daily.Window.Life(f.now())))
		f.wantUsed(daily, "", 0)
	}},

	{"counts earlier use again once a jump forward is corrected", func(f *fixture) {
		l := f.limit("daily", 5*one, daily(), keyed)
		f.spend(charge(l, "before", 5*one))
		f.clock.Step(400 * day)
		f.spend(charge(l, "during", 5*one))
		f.clock.Advance(10 * time.Minute)
		f.spend(charge(l, "before", one))
		f.reopen(0)
		f.clock.Step(-400 * day)
		f.refuse(charge(l, "before", one))
		f.clock.Advance(duration(l.Window.Life(f.now())))
		f.spend(charge(l, "before", 5*one))
		f.spend(charge(l, "during", 5*one))
	}},
}

// calendar tests windows that follow one another at the given times.
func calendar(name, per, zone string, starts ...string) test {
	return test{name, func(f *fixture) {
		window, err := budget.ParseWindow(per, f.zone(zone))
		f.must(err)
		l := f.limit("quota", one, window)
		for i, next := range starts[1:] {
			f.advanceTo(f.at(starts[i]))
			f.spend(charge(l, "", one))
			for _, wall := range []budget.Micros{f.now() + 3600*budget.Second, f.now() + 7200*budget.Second, f.at(next) - 1} {
				f.advanceTo(wall)
				equal(f, "reset", f.refuse(charge(l, "", one)).Refusal().Standing.ResetsAt.Time(), f.at(next).Time())
			}
		}
	}}
}

// warnedLimits returns the limits that the log has named.
func (f *fixture) warnedLimits() (names []any) {
	for _, line := range f.logs.FilterFieldKey("limit").All() {
		names = append(names, line.ContextMap()["limit"])
	}
	return names
}
