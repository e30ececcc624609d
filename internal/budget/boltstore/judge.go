package boltstore

import (
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// judge picks the charge's counter and fills in its standing. It returns the
// counter, if there is one yet.
func (t *table) judge(charge *budget.Charge, now budget.Instant) *counter {
	c := t.lookUp(charge)
	if charge.MayShare() && !c.live(now) && t.full(charge.Limit.MaxKeys, now) {
		charge.Key, charge.Revealed = budget.OverflowKey, ""
		c = t.lookUp(charge)
	}
	t.stand(c, charge, now)
	return c
}

// judgeOwn is judge for a charge that stays with its key.
func (t *table) judgeOwn(charge *budget.Charge, now budget.Instant) {
	t.stand(t.lookUp(charge), charge, now)
}

// lookUp gives the charge the amount that is set for its key, and returns its counter.
func (t *table) lookUp(charge *budget.Charge) *counter {
	if !charge.Limit.Window.HasCounters() {
		return nil
	}
	if amount, ok := t.amounts[charge.Key]; ok {
		charge.SetAmount(amount)
	}
	return t.counters[charge.Key]
}

func (t *table) stand(c *counter, charge *budget.Charge, now budget.Instant) {
	if !charge.Limit.Window.HasCounters() {
		charge.Judge(nil, charge.Limit.Window, now)
		return
	}
	slots := c.allSlots()
	if charge.MayShare() && !c.live(now) {
		slots = t.inheritance(now)
	}
	charge.Judge(slots, t.windowFor(charge.Limit), now)
	charge.UseUp(t.lostUntil(charge.Key, now))
}

func (t *table) inheritance(now budget.Instant) []budget.Slot {
	return budget.Inherit(t.counters[budget.OverflowKey].allSlots(), now)
}

func (t *table) full(maxKeys int, now budget.Instant) bool {
	if maxKeys == 0 || len(t.counters) < maxKeys {
		return false
	}
	keys := t.live(now)
	if t.counters[budget.OverflowKey].live(now) {
		keys--
	}
	return keys >= maxKeys
}

// claim returns the counter that is to take a charge: c, unless that is nil. One
// that is not live starts with the use that its key may have left in the overflow.
func (t *table) claim(c *counter, charge *budget.Charge, now budget.Instant) *counter {
	if c == nil {
		c = t.counter(charge.Key)
	}
	if charge.MayShare() && !c.live(now) {
		before := c.until()
		for _, slot := range t.inheritance(now) {
			slot.Born = t.nextBorn(now)
			c.slots = append(c.slots, slot)
		}
		t.recount(c, before)
	}
	return c
}

// abandon tidies a counter after a charge was given back or came to nothing. If
// only inherited use is left, the counter is emptied, which frees its place.
func (t *table) abandon(c *counter, charge *budget.Charge) {
	if charge.MayShare() && !slices.ContainsFunc(c.slots, func(s budget.Slot) bool { return s.Member != budget.Inherited }) {
		t.drop(c, func(budget.Slot) bool { return true })
	}
	if len(c.slots) > 0 || t.counters[c.key] != c {
		return
	}
	if t.touch(c); t.concurrent {
		t.forgetIfEmpty(c)
	}
}
