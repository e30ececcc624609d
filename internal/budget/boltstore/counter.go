package boltstore

import (
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// counter is kept to 64 bytes, because there may be millions.
type counter struct {
	key      string
	slots    []budget.Slot
	revealed *string
	lead     *lead
	place    int32 // in table.list
	// hits counts charges within one second, to tell when a lead is due.
	second uint16
	hits   uint8
	dirty  bool
}

func (c *counter) plain() string {
	if c.revealed == nil {
		return ""
	}
	return *c.revealed
}

// reveal keeps plain beside the key, or forgets it if it is empty.
func (c *counter) reveal(plain string) {
	if plain == "" {
		c.revealed = nil
	} else if plain != c.plain() {
		c.revealed = new(plain)
	}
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
		if !slot.Empty() && slot.Expires > now.Wall {
			return true
		}
	}
	return false
}

// until returns the wall time at which the counter is back at zero.
func (c *counter) until() (until budget.Micros) {
	for i := range c.slots {
		if !c.slots[i].Empty() {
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
