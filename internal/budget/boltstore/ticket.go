package boltstore

import (
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// ticket is where one charge was put. A per-request limit has no counter.
type ticket struct {
	table   *table
	counter *counter
	// slot dates the latest part of the charge. The counter does not hold it
	// while that part's cost is 0.
	slot budget.Slot
	cost budget.Amount
	// earlier holds the parts from before the charge grew into that slot.
	earlier []part
}

// part is some of a charge, in the slot that was born at a certain time.
type part struct {
	born budget.Micros
	cost budget.Amount
}

// parts yields the parts of the charge, the latest first.
func (tk *ticket) parts(yield func(part) bool) {
	if !yield(part{tk.slot.Born, tk.cost}) {
		return
	}
	for _, p := range slices.Backward(tk.earlier) {
		if !yield(p) {
			return
		}
	}
}

// put books a cost as in flight, in the window that holds now. A ticket whose
// counter may have been forgotten since it was looked up must have none.
func (tk *ticket) put(charge *budget.Charge, cost budget.Amount, now budget.Instant) {
	t, window := tk.table, tk.table.windowFor(charge.Limit)
	c := t.claim(tk.counter, charge, now)
	c.reveal(charge.Revealed)
	t.touch(c)
	expires := window.Span(now.Wall).Expires
	if tk.counter = c; charge.Member != 0 {
		tk.slot = t.newSlot(window, expires, now)
		tk.slot.Member = charge.Member
		t.add(c, tk.slot, cost, now)
		return
	}
	slot := t.slotFor(c, window, expires, now)
	if tk.cost > 0 && slot.Born != tk.slot.Born {
		tk.earlier, tk.cost = append(tk.earlier, part{tk.slot.Born, tk.cost}), 0
	}
	if tk.slot, tk.cost = slot, tk.cost.Plus(cost); cost > 0 {
		held := t.add(c, slot, cost, now)
		held.Held = held.Held.Plus(cost)
	}
}

// release ends the charge's time in flight, and gives back some of it, the
// latest part first. It returns how much of that the counter still held.
func (tk *ticket) release(back budget.Amount) (returned budget.Amount) {
	for p := range tk.parts {
		n := min(back, p.cost)
		back -= n
		if slot := tk.counter.find(p.born); slot != nil {
			if slot.Held = slot.Held.Minus(p.cost); n > 0 {
				tk.table.subtract(tk.counter, slot, n)
				returned += n
			}
		}
	}
	tk.cost, tk.earlier = 0, nil
	return returned
}

// book adds settled use to the charge's counter, in the window of the ticket's slot.
func (tk *ticket) book(charge *budget.Charge, used budget.Amount, now budget.Instant) {
	tk.counter = tk.table.claim(nil, charge, now)
	tk.counter.reveal(charge.Revealed)
	like := tk.slot
	for _, slot := range tk.counter.slots {
		if slot.Expires == like.Expires && slot.Fades >= like.Fades && slot.Used > 0 && slot.Member == 0 {
			like = slot
		}
	}
	tk.table.add(tk.counter, like, used, now)
}

// outdated reports whether the charge is in a rolling window, and would expire
// later if it were made now.
func (tk *ticket) outdated(charge *budget.Charge, now budget.Instant) bool {
	if tk.counter == nil || charge.Member != 0 {
		return false
	}
	window := tk.table.windowFor(charge.Limit)
	return window.Rolling() && (len(tk.earlier) > 0 || tk.slot.Ends(now) < window.Span(now.Wall).Expires)
}

// expired returns how much of the charge counts no longer.
func (tk *ticket) expired(now budget.Instant) (cost budget.Amount) {
	for p := range tk.parts {
		if slot := tk.counter.find(p.born); slot == nil || !slot.Counts(now) {
			cost = cost.Plus(p.cost)
		}
	}
	return cost
}
