package budget

import (
	"fmt"
	"slices"
)

// StoredCounter is all that a store knows about one key of a limit.
type StoredCounter struct {
	Key, Revealed string
	Slots         []Slot
	// Set is the amount from Store.SetAmount, or nil.
	Set     *Amount
	Refused Refused
	// LostUntil, if not 0, makes the counter used up until that wall time,
	// because a repair may have lost some of its use.
	LostUntil Micros
}

// Live reports whether the counter has use, a grant or a reset in force.
func (s *StoredCounter) Live(now Instant) bool {
	return slices.ContainsFunc(s.Slots, func(slot Slot) bool { return !slot.Empty() && slot.Counts(now) })
}

// Counter returns how the counter stands in l, whose Limit.Amounts are given.
// It is refusing if it refused lately, and would refuse the same request now.
func (s *StoredCounter) Counter(l *Limit, amounts map[string]Amount, now Instant) Counter {
	c := Charge{Limit: l, Amount: l.AmountOf(amounts, s.Key, s.Revealed)}
	if s.Set != nil {
		c.SetAmount(*s.Set)
	}
	judge := func(cost Amount) Standing {
		c.Cost = cost
		c.Judge(s.Slots, l.Window, now)
		c.UseUp(s.LostUntil)
		return c.Standing
	}
	counter := Counter{Key: s.Key, Revealed: s.Revealed}
	if s.Refused.Recent(now.Wall) {
		counter.Standing = judge(s.Refused.Cost)
		if _, refusing := c.Refused(now.Wall); refusing {
			counter.RefusedAt = s.Refused.At
			return counter
		}
	}
	counter.Standing = judge(0)
	return counter
}

// MayShare reports whether the charge's key is subject to MaxKeys. While such a key
// has no live counter, it is charged to OverflowKey if the limit is full. Otherwise it
// gets a counter that starts with the slots of Inherit, since it may have shared before.
// A concurrent limit needs no overflow: it has no more counters than requests in flight.
func (c *Charge) MayShare() bool {
	return !c.Listed && c.Key != OverflowKey && !c.Limit.Shared() && c.Limit.Window.Accumulates()
}

// These values of Slot.Member say where a slot came from. Real members are odd.
const (
	// Inherited marks a slot that Inherit made.
	Inherited = 2
	// Cleared marks a slot without use. A reset leaves one while OverflowKey has use,
	// so that the counter stays live and neither inherits that use nor shares it.
	Cleared = 4
)

// Inherit returns the use that a new counter takes over from the slots of OverflowKey.
func Inherit(overflow []Slot, now Instant) (slots []Slot) {
	for _, slot := range overflow {
		if slot.Used > 0 && slot.Counts(now) {
			if slot.Held = 0; slot.Member == 0 {
				slot.Member = Inherited
			}
			slots = append(slots, slot)
		}
	}
	return slots
}

// NeedUse returns an error if the limit keeps no use that a grant or a reset could change.
func (l *Limit) NeedUse() error {
	if l.Window.Concurrent() {
		return fmt.Errorf("limit %s counts only requests in flight, so there is nothing to grant or reset; use set to change its amount", l.Name)
	}
	return l.NeedCounters()
}
