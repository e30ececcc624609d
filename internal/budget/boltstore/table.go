package boltstore

import (
	"cmp"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// table is the counters of one limit.
type table struct {
	id        budget.TableID
	window    *budget.Window // nil until a limit claims the table
	signature string         // of the window that the slots are dated by
	account   *account
	counters  map[string]*counter
	// liveUntil counts counters by the expiry of their last slot, so that the
	// live ones can be counted without visiting them.
	liveUntil map[budget.Micros]int
	dirty     []*counter
	touched   *bool // the store's dirty flag
	sweptAt   budget.Micros
	lastBorn  budget.Micros
}

// counter is kept to 64 bytes, because there may be millions.
type counter struct {
	key      string
	slots    []budget.Slot
	revealed *string
	lease    *lease
	// hits counts charges within one second, to tell when a lease is due.
	second uint16
	hits   uint8
	dirty  bool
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

func (t *table) live(now budget.Instant) (keys int) {
	for until, n := range t.liveUntil {
		if until > now.Wall {
			keys += n
		}
	}
	return keys
}

// judge fills in the charge's standing, and returns its counter if there is one.
func (t *table) judge(charge *budget.Charge, now budget.Instant) *counter {
	if charge.Limit.Window.Period() == budget.PerRequest {
		charge.Judge(nil, charge.Limit.Window, now)
		return nil
	}
	c := t.counters[charge.Key]
	if !charge.Listed && t.full(charge.Limit.MaxKeys, now) && (c == nil || c.until() <= now.Wall) {
		charge.Key, charge.Revealed = budget.OverflowKey, ""
		c = t.counters[charge.Key]
	}
	var slots []budget.Slot
	if c != nil {
		slots = c.slots
	}
	charge.Judge(slots, t.windowFor(charge.Limit), now)
	return c
}

// windowFor returns the window that dates a charge to l, which has counters.
func (t *table) windowFor(l *budget.Limit) *budget.Window {
	if t.window.Period() == budget.PerRequest {
		return l.Window
	}
	return t.window
}

func (t *table) full(maxKeys int, now budget.Instant) bool {
	if maxKeys == 0 || len(t.counters) < maxKeys {
		return false
	}
	keys := t.live(now)
	if overflow := t.counters[budget.OverflowKey]; overflow != nil && overflow.until() > now.Wall {
		keys--
	}
	return keys >= maxKeys
}

func (t *table) counter(key string) *counter {
	c := t.counters[key]
	if c == nil {
		c = &counter{key: key}
		t.counters[key] = c
	}
	return c
}

// forget deletes a counter that has no slots.
func (t *table) forget(c *counter) {
	if t.counters[c.key] == c {
		delete(t.counters, c.key)
	}
}

func (t *table) touch(c *counter) {
	*t.touched = true
	if !c.dirty {
		c.dirty = true
		t.dirty = append(t.dirty, c)
	}
}

// recount follows a change to c, which was live until the given time before it.
func (t *table) recount(c *counter, before budget.Micros) {
	after := c.until()
	if after == before {
		return
	}
	if before != 0 {
		if t.liveUntil[before]--; t.liveUntil[before] == 0 {
			delete(t.liveUntil, before)
		}
	}
	if after != 0 {
		t.liveUntil[after]++
	}
}

// drop deletes the slots of c that unwanted picks.
func (t *table) drop(c *counter, unwanted func(budget.Slot) bool) {
	before := c.until()
	c.slots = slices.DeleteFunc(c.slots, unwanted)
	t.recount(c, before)
}

// slotFor returns the slot of c that takes use made now, or else an empty one
// that c does not hold yet.
func (t *table) slotFor(c *counter, window *budget.Window, expires budget.Micros, now budget.Instant) budget.Slot {
	for _, slot := range slices.Backward(c.slots) {
		// A slot that was dated by a wrong clock may fade before this use expires.
		if slot.Expires == expires && slot.Used > 0 && slot.Member == 0 && slot.Ends(now) == expires {
			return slot
		}
	}
	return t.newSlot(window, expires, now)
}

func (t *table) newSlot(window *budget.Window, expires budget.Micros, now budget.Instant) budget.Slot {
	t.lastBorn = max(t.lastBorn+1, now.Running)
	return budget.Slot{Born: t.lastBorn, Expires: expires, Fades: now.Running + window.Life(now.Wall)}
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

// add puts use into the slot of c that is like the given one, which it creates
// if need be. It returns that slot.
func (t *table) add(c *counter, like budget.Slot, used budget.Amount, now budget.Instant) *budget.Slot {
	t.touch(c)
	if slot := c.find(like.Born); slot != nil {
		slot.Used = slot.Used.Plus(used)
		return slot
	}
	before := c.until()
	c.slots = slices.DeleteFunc(c.slots, func(s budget.Slot) bool {
		renewed := like.Member != 0 && s.Member == like.Member
		if renewed {
			used = max(used, s.Used)
		}
		return renewed || s.Fades <= now.Running
	})
	like.Used, like.Held = used, 0
	c.slots = append(c.slots, like)
	t.recount(c, before)
	return &c.slots[len(c.slots)-1]
}

// subtract gives use back to a slot of c.
func (t *table) subtract(c *counter, slot *budget.Slot, used budget.Amount) {
	t.touch(c)
	if left := slot.Used.Minus(used); left > 0 {
		slot.Used = left
		return
	}
	born := slot.Born
	t.drop(c, func(s budget.Slot) bool { return s.Born == born })
}

// carry moves the slots that count at one moment into another window.
type carry struct {
	at        budget.Instant
	bornSince budget.Micros
	expires   budget.Micros
	fades     budget.Micros // 0 leaves each slot's own
}

func (to carry) apply(slot *budget.Slot) {
	if slot.Counts(to.at) && slot.Born >= to.bornSince {
		slot.Expires, slot.Fades = to.expires, cmp.Or(to.fades, slot.Fades)
	}
}

func (t *table) carryOver(to carry) {
	for _, c := range t.counters {
		before := c.until()
		for i := range c.slots {
			to.apply(&c.slots[i])
		}
		t.recount(c, before)
		if c.lease != nil {
			c.lease.revoke()
		}
	}
}
