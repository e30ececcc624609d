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
	// list has the counters roughly in the order in which they lie in memory. A scan
	// in the map's order would miss the CPU's cache at each one.
	list []*counter
	// amounts holds what SetAmount has put in force.
	amounts map[string]budget.Amount
	// liveUntil counts counters by the expiry of their last slot, so that the
	// live ones can be counted without visiting them.
	liveUntil map[budget.Micros]int
	refusals  budget.RecentRefusals // of a limit that is not shared
	loss      *loss
	index     *keyIndex

	// While the limit is concurrent it counts in the table inFlight, which has
	// concurrent set, shares amounts with this one, and is never written.
	inFlight   *table
	concurrent bool

	dirty       []*counter
	listedDirty bool // in memory.dirtyTables
	sweptAt     budget.Micros
	lastBorn    budget.Micros
}

func newTable(id budget.TableID, a *account, amounts map[string]budget.Amount) *table {
	return &table{id: id, account: a, amounts: amounts, counters: map[string]*counter{}, liveUntil: map[budget.Micros]int{}}
}

// all yields every counter, and may yield one twice if others are forgotten meanwhile.
// It goes backwards, because forgetIfEmpty moves the last counter into the gap.
func (t *table) all(yield func(*counter) bool) {
	for i := len(t.list) - 1; i >= 0 && yield(t.list[i]); i = min(i, len(t.list)) - 1 {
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

// windowFor returns the window that dates a charge to l, which has counters.
func (t *table) windowFor(l *budget.Limit) *budget.Window {
	if !t.window.HasCounters() {
		return l.Window
	}
	return t.window
}

func (t *table) counter(key string) *counter {
	c := t.counters[key]
	if c == nil {
		c = &counter{key: key, place: int32(len(t.list))}
		if t.counters[key], t.list = c, append(t.list, c); t.index != nil {
			t.index.added = append(t.index.added, c)
		}
	}
	return c
}

func (t *table) forgetIfEmpty(c *counter) {
	if len(c.slots) == 0 && t.counters[c.key] == c {
		delete(t.counters, c.key)
		end := len(t.list) - 1
		last := t.list[end]
		t.list[c.place], last.place = last, c.place
		t.list[end], t.list = nil, t.list[:end]
	}
}

// touch makes the next commit write c.
func (t *table) touch(c *counter) {
	if !c.dirty && !t.concurrent {
		c.dirty, t.dirty = true, append(t.dirty, c)
		t.listDirty()
	}
}

func (t *table) listDirty() {
	if m := t.account.book.memory; !t.listedDirty {
		t.listedDirty, m.dirty, m.dirtyTables = true, true, append(m.dirtyTables, t)
	}
}

// recount updates liveUntil after a change to c. before is what c.until returned before the change.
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
	return budget.Slot{Born: t.nextBorn(now), Expires: expires, Fades: now.Running + window.Life(now.Wall)}
}

func (t *table) nextBorn(now budget.Instant) budget.Micros {
	t.lastBorn = max(t.lastBorn+1, now.Running)
	return t.lastBorn
}

// grant adds room to c. Grants that end together share a slot, so a balance that
// is topped up for years stays small.
func (t *table) grant(c *counter, window *budget.Window, room budget.Amount, now budget.Instant) {
	expires := window.GrantExpires(now.Wall)
	for i := range c.slots {
		if slot := &c.slots[i]; slot.Used < 0 && slot.Expires == expires && slot.Ends(now) == expires {
			slot.Used = -room.Plus(-slot.Used)
			return
		}
	}
	t.add(c, t.newSlot(window, expires, now), -room, now)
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
	for c := range t.all {
		before := c.until()
		for i := range c.slots {
			to.apply(&c.slots[i])
		}
		t.recount(c, before)
		c.lead.revoke()
	}
}
