package storetest

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// runModel drives stores at random beside a plain list of everything that was
// spent. It has a fixed seed; -rapid.seed and -rapid.checks try others, and more.
func runModel(t *testing.T, newLedger func(*testing.T) Open) {
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for name, value := range map[string]string{"rapid.seed": "20300109", "rapid.checks": "40", "rapid.nofailfile": "true", "rapid.shrinktime": "5s"} {
		if !given[name] {
			if err := flag.Set(name, value); err != nil {
				t.Fatal(err)
			}
		}
	}
	check := func(name string, extra func(*model) map[string]func(*rapid.T)) {
		t.Run(name, func(outer *testing.T) {
			rapid.Check(outer, func(t *rapid.T) {
				m := &model{fixture: newFixture(t, newLedger(outer)), amounts: map[[2]string]*budget.Amount{}, grantIDs: map[string]bool{}}
				defer m.close()
				m.configure(m.drawLimit(t, "caller", keyed), m.drawLimit(t, "shared"), newLimit("parallel", 3*one, budget.ConcurrentWindow(), keyed))
				actions := extra(m)
				actions[""], actions["wait"], actions["settle"] = m.check, m.wait, m.settleOne
				actions["reserve"], actions["reserve again"] = m.reserve, m.reserve
				t.Repeat(actions)
			})
		})
	}
	check("no window ever holds more than the amount", func(m *model) map[string]func(*rapid.T) {
		return map[string]func(*rapid.T){
			"reconfigure": m.reconfigure, "grant": m.grantOne, "reset": m.resetOne, "set": m.setOne, "restart": m.restart,
			"grow": m.growOne, "renew": m.renewOne,
		}
	})
	check("a charge that grows or is renewed stays within the amount", func(m *model) map[string]func(*rapid.T) {
		return map[string]func(*rapid.T){"grow": m.growOne, "renew": m.renewOne, "wait again": m.wait}
	})
	check("a wrong clock erases nothing and locks nobody out for long", func(m *model) map[string]func(*rapid.T) {
		return map[string]func(*rapid.T){"jump": m.jump, "restart": m.restart}
	})
}

// use is an amount that was spent, or granted if it is negative. Its times are
// true ones. Between must and may, a store is free to count it or not.
type use struct {
	limit, key string
	amount     budget.Amount
	must, may  budget.Micros
	// fades is one window after it was made, whatever the clock does.
	fades budget.Micros
}

type model struct {
	*fixture
	uses     []*use
	flights  []*modelFlight
	amounts  map[[2]string]*budget.Amount // that are set, by limit and key
	grantIDs map[string]bool
	skew     time.Duration // of the wall clock
}

type modelFlight struct {
	flight
	parts [][]*use // for each charge, its cost and what it grew by
}

var modelKeys = []string{"a", "b"}

func (m *model) trueNow() budget.Micros { return m.now() - micros(m.skew) }

func (m *model) drawLimit(t *rapid.T, name string, options ...func(*budget.Limit)) *budget.Limit {
	windows := []*budget.Window{
		daily(), budget.CalendarWindow(budget.Day, m.zone("America/New_York")),
		budget.CalendarWindow(budget.Week, m.zone("Asia/Kolkata")), budget.CalendarWindow(budget.Month, time.UTC),
		hourly(), budget.RollingWindow(90 * time.Second), budget.RollingWindow(day),
		budget.MonthWindow(31, time.UTC), budget.MonthWindow(12, m.zone("America/New_York")), budget.EverWindow(),
	}
	window := windows[rapid.IntRange(0, len(windows)-1).Draw(t, "window")]
	amount := rapid.SampledFrom([]budget.Amount{5 * one, 8*one + 1, 3 * one, 200 * one, budget.Unlimited, 0}).Draw(t, "amount")
	return newLimit(name, amount, window, options...)
}

// expiry returns the earliest and the latest time at which a charge made now
// may expire. It does its own arithmetic, so as not to share a mistake with w.
func expiry(w *budget.Window, now budget.Micros) (earliest, latest budget.Micros) {
	local := now.Time().In(w.Zone())
	year, month, date := local.Date()
	switch w.Period() {
	case budget.Day:
		date++
	case budget.Week:
		date += 7 - (int(local.Weekday())+6)%7
	case budget.Month:
		first := 1
		_, _ = fmt.Sscanf(w.String(), "month from %d", &first) // a plain month has no number
		for starts := false; !starts; {
			date++
			next := time.Date(year, month, date, 12, 0, 0, 0, time.UTC)
			starts = next.Day() == first || next.Day() < first && next.AddDate(0, 0, 1).Day() == 1
		}
	case budget.Ever, budget.Concurrent:
		return budget.Never, budget.Never
	default:
		length := w.Length(now)
		return now + length, now + length + length/100
	}
	end := budget.MicrosOf(time.Date(year, month, date, 0, 0, 0, 0, w.Zone()))
	return end, end
}

// date says for how long u counts if it is made now.
func (m *model) date(u *use, w *budget.Window) {
	u.must, u.may = expiry(w, m.trueNow())
	u.fades = m.trueNow() + w.Life(m.now())
	if m.skew != 0 {
		wrong, _ := expiry(w, m.now())
		u.must, u.may = min(u.must, wrong-micros(m.skew)), u.fades
	}
}

func (m *model) add(l *budget.Limit, key string, amount budget.Amount) *use {
	u := &use{limit: l.Name, key: key, amount: amount}
	m.date(u, l.Window)
	m.uses = append(m.uses, u)
	return u
}

// bounds returns the least and the most that a counter may hold, of use if sign
// is 1 and of grants if it is -1.
func (m *model) bounds(l *budget.Limit, key string, sign budget.Amount) (least, most budget.Amount) {
	now := m.trueNow()
	for _, u := range m.uses {
		amount := u.amount * sign
		if u.limit != l.Name || u.key != key || amount < 0 {
			continue
		}
		if now < u.must && m.skew <= 0 {
			least += amount
		}
		if now < u.may {
			most += amount
		}
	}
	return least, most
}

func (m *model) eachCounter(visit func(l *budget.Limit, key string)) {
	for _, key := range modelKeys {
		visit(m.limits[0], key)
		visit(m.limits[2], key)
	}
	visit(m.limits[1], "")
}

// allowance returns the least and the most that a counter may allow.
func (m *model) allowance(l *budget.Limit, key string) (least, most budget.Amount) {
	amount, set := l.Amount, m.amounts[[2]string{l.Name, key}]
	if set != nil {
		amount = *set
	}
	if amount == budget.Unlimited || set != nil && amount == 0 {
		return amount, amount
	}
	least, most = m.bounds(l, key, -1)
	return amount + least, amount + most
}

// room returns the least and the most that a counter may have left.
func (m *model) room(l *budget.Limit, key string) (least, most budget.Amount) {
	leastUse, mostUse := m.bounds(l, key, 1)
	least, most = m.allowance(l, key)
	return max(least-mostUse, 0), max(most-leastUse, 0)
}

func (m *model) check(t *rapid.T) {
	m.eachCounter(func(l *budget.Limit, key string) {
		s := m.peek(charge(l, key, 0))
		if least, most := m.bounds(l, key, 1); s.Used < least || s.Used > most {
			t.Fatalf("%s %q has used %s, want %s to %s", l.Name, key, s.Used, least, most)
		}
		if least, most := m.allowance(l, key); s.Allowance < least || s.Allowance > most {
			t.Fatalf("%s %q allows %s, want %s to %s", l.Name, key, s.Allowance, least, most)
		}
	})
}
