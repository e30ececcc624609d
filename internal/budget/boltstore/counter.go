package boltstore

import (
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// counter is kept to 64 bytes, because there may be millions.
type counter struct {
	key   string
	slots []budget.Slot
	label *label
	lead  *lead
	// hits counts charges within one second, to tell when a lead is due.
	second uint16
	hits   uint8
	dirty  bool
}

// label is what only some counters have to show the operator.
type label struct {
	revealed string
	// amount is budget.StoredCounter.Matched, if matched is set.
	amount  budget.Amount
	matched bool
}

func (c *counter) labelled() label {
	if c.label == nil {
		return label{}
	}
	return *c.label
}

func (c *counter) relabel(l label) {
	if l == (label{}) {
		c.label = nil
	} else if l != c.labelled() {
		c.label = new(l)
	}
}

// describe labels the counter as a charge to it says.
func (c *counter) describe(charge *budget.Charge) {
	l := c.labelled()
	l.revealed = charge.Revealed
	if !charge.Set {
		if l.amount, l.matched = 0, charge.Listed && c.key != budget.OverflowKey; l.matched {
			l.amount = charge.Amount
		}
	}
	c.relabel(l)
}

// allSlots returns the slots of a counter that may be nil.
func (c *counter) allSlots() []budget.Slot {
	if c == nil {
		return nil
	}
	return c.slots
}

// live reports whether a counter that may be nil has a place among its limit's MaxKeys.
func (c *counter) live(now budget.Instant) bool {
	for _, slot := range slices.Backward(c.allSlots()) {
		if slot.Used != 0 && slot.Expires > now.Wall {
			return true
		}
	}
	return false
}

// until returns the wall time at which the counter is back at zero.
func (c *counter) until() (until budget.Micros) {
	for i := range c.slots {
		if c.slots[i].Used != 0 {
			until = max(until, c.slots[i].Expires)
		}
	}
	return until
}

// find returns the slot that was born at the given time, or nil.
func (c *counter) find(born budget.Micros) *budget.Slot {
	for i := len(c.slots) - 1; i >= 0; i-- {
		if c.slots[i].Born == born {
			return &c.slots[i]
		}
	}
	return nil
}
