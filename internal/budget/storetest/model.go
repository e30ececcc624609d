package storetest

import (
	"flag"
	"slices"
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
				m := &model{fixture: newFixture(t, newLedger(outer))}
				defer m.close()
				m.configure(m.drawLimit(t, "caller", keyed), m.drawLimit(t, "shared"))
				actions := extra(m)
				actions[""], actions["wait"], actions["settle"] = m.check, m.wait, m.settleOne
				actions["reserve"], actions["reserve again"] = m.reserve, m.reserve
				t.Repeat(actions)
			})
		})
	}
	check("no window ever holds more than the amount", func(m *model) map[string]func(*rapid.T) {
		return map[string]func(*rapid.T){"reconfigure": m.reconfigure, "steer": m.steer, "restart": m.restart}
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
	uses    []*use
	flights []modelFlight
	skew    time.Duration // of the wall clock
}

type modelFlight struct {
	flight
	uses []*use // one for each charge
}

var modelKeys = []string{"a", "b"}

func (m *model) trueNow() budget.Micros { return m.now() - micros(m.skew) }

func (m *model) drawLimit(t *rapid.T, name string, options ...func(*budget.Limit)) *budget.Limit {
	windows := []*budget.Window{
		daily(), budget.CalendarWindow(budget.Day, m.zone("America/New_York")),
		budget.CalendarWindow(budget.Week, m.zone("Asia/Kolkata")), budget.CalendarWindow(budget.Month, time.UTC),
		hourly(), budget.RollingWindow(90 * time.Second), budget.RollingWindow(day),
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
		month, date = month+1, 1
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
	}
	visit(m.limits[1], "")
}

func (m *model) check(t *rapid.T) {
	m.eachCounter(func(l *budget.Limit, key string) {
		s := m.peek(charge(l, key, 0))
		if least, most := m.bounds(l, key, 1); s.Used < least || s.Used > most {
			t.Fatalf("%s %q has used %s, want %s to %s", l.Name, key, s.Used, least, most)
		}
		if least, most := m.bounds(l, key, -1); l.Amount != budget.Unlimited && (s.Allowance < l.Amount+least || s.Allowance > l.Amount+most) {
			t.Fatalf("%s %q allows %s, want %s and %s to %s more", l.Name, key, s.Allowance, l.Amount, least, most)
		}
	})
}

func drawCost(t *rapid.T) budget.Amount {
	return rapid.SampledFrom([]budget.Amount{one, 2 * one, 3 * one, 1, one / 3, 0, 9 * one}).Draw(t, "cost")
}

func (m *model) reserve(t *rapid.T) {
	key := rapid.SampledFrom(modelKeys).Draw(t, "key")
	r := m.try(request(charge(m.limits[0], key, drawCost(t)), charge(m.limits[1], "", drawCost(t))))
	mustFit := true
	for _, c := range r.Charges {
		leastUse, mostUse := m.bounds(c.Limit, c.Key, 1)
		leastGrant, mostGrant := m.bounds(c.Limit, c.Key, -1)
		if r.reservation != nil && leastUse+c.Cost-mostGrant > c.Amount {
			t.Fatalf("%s %q admitted %s on top of %s, of %s", c.Limit.Name, c.Key, c.Cost, leastUse, c.Amount)
		}
		mustFit = mustFit && mostUse+max(c.Cost, 1)-leastGrant <= c.Amount
	}
	if r.reservation == nil {
		if mustFit {
			t.Fatalf("refused although there is room: %+v", r.Refusal().Standing)
		}
		return
	}
	open := modelFlight{flight: r}
	for _, c := range r.Charges {
		open.uses = append(open.uses, m.add(c.Limit, c.Key, c.Cost))
	}
	m.flights = append(m.flights, open)
}

func (m *model) settleOne(t *rapid.T) {
	if len(m.flights) == 0 {
		t.Skip("nothing is in flight")
	}
	i := rapid.IntRange(0, len(m.flights)-1).Draw(t, "flight")
	r := m.flights[i]
	m.flights = slices.Delete(m.flights, i, i+1)
	s := rapid.SampledFrom([]budget.Settlement{kept, refunded, uncertain}).Draw(t, "outcome")
	finals := costs(r.flight)
	for n, u := range r.uses {
		if s.Outcome == budget.Refunded {
			finals[n] = 0
		} else if rapid.Bool().Draw(t, "another cost") {
			finals[n] = drawCost(t)
		}
		u.amount = finals[n]
	}
	m.settle(r.flight, s, finals...)
}

func (m *model) wait(t *rapid.T) {
	m.clock.Advance(rapid.SampledFrom([]time.Duration{
		time.Millisecond, time.Second, 45 * time.Second, 90 * time.Second, 20 * time.Minute, time.Hour, 7 * time.Hour, day, 9 * day,
	}).Draw(t, "wait"))
}

func (m *model) restart(*rapid.T) {
	m.flights = nil
	m.reopen(0)
}

func (m *model) reconfigure(t *rapid.T) {
	limits := slices.Clone(m.limits)
	i := rapid.IntRange(0, 1).Draw(t, "limit")
	old := limits[i]
	l := m.drawLimit(t, old.Name, func(l *budget.Limit) { l.By = old.By })
	limits[i] = l
	m.configure(limits...)
	if l.Window.Signature() == old.Window.Signature() {
		return
	}
	now := m.trueNow()
	for _, u := range m.uses {
		if u.limit == l.Name && now < u.may {
			certain := now < u.must
			if m.date(u, l.Window); !certain {
				u.must = 0
			}
		}
	}
	m.forgiveUnknownCosts()
}

// forgiveUnknownCosts follows a change of dates. A cost that is not known yet has
// left nothing to carry over, so it may be booked by the old dates or the new.
func (m *model) forgiveUnknownCosts() {
	for _, r := range m.flights {
		for i, u := range r.uses {
			if r.Charges[i].Cost == 0 {
				u.must, u.may = 0, m.trueNow()+micros(1000*day)
			}
		}
	}
}

func (m *model) steer(t *rapid.T) {
	l, key := m.limits[1], ""
	if rapid.Bool().Draw(t, "keyed") {
		l, key = m.limits[0], rapid.SampledFrom(modelKeys).Draw(t, "key")
	}
	if rapid.Bool().Draw(t, "grant") {
		m.grant(l, key, 2*one)
		m.add(l, key, -2*one)
		return
	}
	m.reset(l, key)
	for _, u := range m.uses {
		if u.limit == l.Name && u.key == key && u.amount >= 0 {
			u.must, u.may = 0, 0
		}
	}
	// What a request in flight turns out to cost beyond its charge may still be booked.
	for _, r := range m.flights {
		for _, u := range r.uses {
			if u.limit == l.Name && u.key == key {
				u.amount, u.may = 0, m.trueNow()+micros(1000*day)
			}
		}
	}
}

// jump sets the clock wrong, or right again.
func (m *model) jump(t *rapid.T) {
	var skew time.Duration
	if m.skew == 0 {
		skew = rapid.SampledFrom([]time.Duration{time.Minute, 50 * time.Minute, day, 40 * day, 800 * day}).Draw(t, "jump")
		if rapid.Bool().Draw(t, "back") {
			skew = -skew
		}
	}
	t.Log("the clock is off by", skew)
	m.clock.Advance(time.Millisecond)
	m.clock.Step(skew - m.skew)
	// A store cannot tell a correction from a new mistake, so from now on it may
	// hold on to use for as long as that could count.
	for _, u := range m.uses {
		u.may = u.fades
	}
	m.forgiveUnknownCosts()
	m.skew = skew
}
