package storetest

import (
	"slices"
	"time"

	"pgregory.net/rapid"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func drawCost(t *rapid.T) budget.Amount {
	return rapid.SampledFrom([]budget.Amount{one, 2 * one, 3 * one, 1, one / 3, 0, 9 * one}).Draw(t, "cost")
}

func (m *model) reserve(t *rapid.T) {
	key := rapid.SampledFrom(modelKeys).Draw(t, "key")
	r := m.try(request(charge(m.limits[0], key, drawCost(t)), charge(m.limits[1], "", drawCost(t)), charge(m.limits[2], key, one)))
	mustFit := true
	for _, c := range r.Charges {
		least, most := m.room(c.Limit, c.Key)
		if r.reservation != nil && max(c.Cost, 1) > most {
			t.Fatalf("%s %q admitted %s, with room for %s", c.Limit.Name, c.Key, c.Cost, most)
		}
		mustFit = mustFit && max(c.Cost, 1) <= least
	}
	if r.reservation == nil {
		if mustFit {
			t.Fatalf("refused although there is room: %+v", r.Refusal().Standing)
		}
		return
	}
	open := &modelFlight{flight: r}
	for _, c := range r.Charges {
		open.parts = append(open.parts, []*use{m.add(c.Limit, c.Key, c.Cost)})
	}
	m.flights = append(m.flights, open)
}

func (m *model) drawFlight(t *rapid.T) *modelFlight {
	if len(m.flights) == 0 {
		t.Skip("nothing is in flight")
	}
	return m.flights[rapid.IntRange(0, len(m.flights)-1).Draw(t, "flight")]
}

// drawCurrentFlight picks one whose limits and amounts are still in force.
func (m *model) drawCurrentFlight(t *rapid.T) *modelFlight {
	r := m.drawFlight(t)
	if r.Charges[0].Limit != m.limits[0] || r.Charges[1].Limit != m.limits[1] {
		t.Skip("its limits have changed")
	}
	for _, c := range r.Charges {
		if c.Set && m.amounts[[2]string{c.Limit.Name, c.Key}] == nil {
			t.Skip("it keeps an amount that has been unset")
		}
	}
	return r
}

func (m *model) settleOne(t *rapid.T) {
	r := m.drawFlight(t)
	m.flights = slices.DeleteFunc(m.flights, func(other *modelFlight) bool { return other == r })
	s := rapid.SampledFrom([]budget.Settlement{kept, refunded, uncertain}).Draw(t, "outcome")
	finals := costs(r.flight)
	for n, parts := range r.parts {
		if s.Outcome == budget.Refunded {
			finals[n] = 0
		} else if rapid.Bool().Draw(t, "another cost") {
			finals[n] = drawCost(t)
		}
		left, excess := finals[n], *parts[0]
		if r.Charges[n].Limit.Window.Concurrent() {
			left = 0
		}
		for _, u := range parts {
			u.amount = min(u.amount, left)
			left -= u.amount
			// An excess may be booked with any of the parts.
			excess.must, excess.may, excess.fades = min(excess.must, u.must), max(excess.may, u.may), max(excess.fades, u.fades)
		}
		excess.amount = left
		m.uses = append(m.uses, &excess)
	}
	m.settle(r.flight, s, finals...)
}

func (m *model) growOne(t *rapid.T) {
	r, n, more := m.drawCurrentFlight(t), rapid.IntRange(0, 1).Draw(t, "charge"), drawCost(t)
	c := r.Charges[n]
	least, most := m.room(c.Limit, c.Key)
	added := m.grow(r.flight, n, more)
	if added < min(more, least) || added > min(more, most) || r.Charges[n].Cost != c.Cost+added {
		t.Fatalf("%s %q grew by %s of %s to %s, with room for %s to %s", c.Limit.Name, c.Key, added, more, r.Charges[n].Cost, least, most)
	}
	if added > 0 {
		r.parts[n] = append(r.parts[n], m.add(c.Limit, c.Key, added))
	}
}

func (m *model) renewOne(t *rapid.T) {
	r, now := m.drawCurrentFlight(t), m.trueNow()
	mustFit, mayFit := true, true
	for n, c := range r.Charges {
		if !c.Limit.Window.Rolling() {
			continue
		}
		var expired budget.Amount
		for _, u := range r.parts[n] {
			if mustFit = mustFit && now < u.must; now >= u.may {
				expired += u.amount
			}
		}
		_, most := m.room(c.Limit, c.Key)
		mayFit = mayFit && expired <= most
	}
	fits := m.renew(r.flight)
	if fits && !mayFit || !fits && mustFit {
		t.Fatalf("renewing gave %t", fits)
	}
	for n, c := range r.Charges {
		for _, u := range r.parts[n] {
			if fits && c.Limit.Window.Rolling() && u.may != budget.Never {
				m.date(u, c.Limit.Window)
			}
		}
	}
}

func (m *model) wait(t *rapid.T) {
	m.clock.Advance(rapid.SampledFrom([]time.Duration{
		time.Millisecond, time.Second, 45 * time.Second, 90 * time.Second, 20 * time.Minute, time.Hour, 7 * time.Hour, day, 9 * day,
	}).Draw(t, "wait"))
}

func (m *model) restart(*rapid.T) {
	m.flights = nil
	m.uses = slices.DeleteFunc(m.uses, func(u *use) bool { return u.limit == m.limits[2].Name })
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
		if u.limit != l.Name || now >= u.may {
			continue
		}
		if now < u.must {
			m.date(u, l.Window)
		} else if u.must != 0 || u.may != budget.Never {
			m.date(u, l.Window)
			u.must = 0
		}
	}
	m.forgiveUnknownCosts()
}

// forgiveUnknownCosts follows a change of dates. A cost that is not known yet has
// left nothing to carry over, so it may be booked by the old dates or the new.
func (m *model) forgiveUnknownCosts() {
	for _, r := range m.flights {
		for _, parts := range r.parts {
			if u := parts[0]; u.amount == 0 {
				u.must, u.may = 0, budget.Never
			}
		}
	}
}

func (m *model) drawCounter(t *rapid.T, limits int) (*budget.Limit, string) {
	l := m.limits[rapid.IntRange(0, limits-1).Draw(t, "limit")]
	if l.Shared() {
		return l, ""
	}
	return l, rapid.SampledFrom(modelKeys).Draw(t, "key")
}

func (m *model) grantOne(t *rapid.T) {
	l, key := m.drawCounter(t, 2)
	id := rapid.SampledFrom([]string{"", "", "first", "second"}).Draw(t, "id")
	fresh := id == "" || !m.grantIDs[id]
	if granted := m.grantOnce(l, key, id, 2*one); granted != fresh {
		t.Fatalf("the grant with id %q gave %t", id, granted)
	}
	if m.grantIDs[id] = true; fresh {
		m.add(l, key, -2*one)
	}
}

func (m *model) setOne(t *rapid.T) {
	l, key := m.drawCounter(t, 3)
	amount := rapid.SampledFrom([]*budget.Amount{nil, nil, new(budget.Amount(0)), new(4 * one), new(300 * one)}).Draw(t, "amount")
	m.set(l, key, amount)
	m.amounts[[2]string{l.Name, key}] = amount
}

func (m *model) resetOne(t *rapid.T) {
	l, key := m.drawCounter(t, 2)
	m.reset(l, key)
	for _, u := range m.uses {
		if u.limit == l.Name && u.key == key && u.amount >= 0 {
			u.must, u.may = 0, 0
		}
	}
	// A request in flight may still be renewed, or turn out to cost more.
	for _, r := range m.flights {
		for _, u := range slices.Concat(r.parts...) {
			if u.limit == l.Name && u.key == key {
				u.may = budget.Never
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
