package boltstore

import (
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// leadShare is the part of a limit that may be written ahead: a hundredth.
	leadShare = 100
	// busyHits is how many charges within a second make a counter busy.
	busyHits = 8
	// paceStep is the step in which a counter's pace is measured. Two make a second.
	paceStep = budget.Second / 2
	// leadReach is for how long a lead on a rolling window stays usable.
	leadReach = 2 * budget.Second
)

// lead lets a busy counter admit without waiting for the disk. Each commit
// writes the counter's use and some more, so a charge that fits in that lead is
// on disk already. A crash forfeits the rest of it, so it is kept within a
// hundredth of the limit and the last second's use.
type lead struct {
	table   *table
	counter *counter
	// During a commit the disk may hold either, so a charge must fit both.
	disk, writing writtenLead
	// most is the largest lead that the limit and the room left allow.
	most budget.Amount
	// priced is false if the counter counts requests, so that a lead is a whole number.
	priced bool

	stepStart          budget.Micros
	thisStep, lastStep budget.Amount
}

// writtenLead is the lead that one commit wrote, and what has happened since.
type writtenLead struct {
	amount, spent, refunded budget.Amount
	expires                 budget.Micros
}

// fitsLead reports whether a lead could ever cover a cost in the charge's counter.
func fitsLead(c *budget.Charge, cost budget.Amount) bool {
	return c.Amount >= leadShare*budget.One && cost <= c.Amount/leadShare && c.Member == 0
}

func (w *writtenLead) covers(cost budget.Amount, expires budget.Micros) bool {
	return cost <= w.amount-w.spent && expires <= w.expires
}

// covers reports whether a charge that expires at the given time is on disk already.
func (l *lead) covers(cost budget.Amount, expires budget.Micros) bool {
	return l != nil && l.disk.covers(cost, expires) && l.writing.covers(cost, expires)
}

// spendLeadLocked takes a cost from the lead of the ticket's counter, if that
// covers it, and reports whether it did.
func (s *Store) spendLeadLocked(tk *ticket, cost budget.Amount) bool {
	l := tk.counter.lead
	if !l.covers(cost, tk.slot.Expires) {
		return false
	}
	l.disk.spent += cost
	if l.writing.spent += cost; l.writing.spent > l.writing.amount/2 {
		s.hurryLocked()
	}
	return true
}

// absorbs notes a refund, and reports whether it is small enough not to wait for the disk.
func (l *lead) absorbs(refund budget.Amount) bool {
	if l == nil {
		return false
	}
	absorbed := true
	for _, w := range [...]*writtenLead{&l.disk, &l.writing} {
		w.refunded = w.refunded.Plus(refund)
		absorbed = absorbed && w.refunded.Plus(w.amount-w.spent) <= min(l.most, w.amount.Plus(w.amount))
	}
	return absorbed
}

// revoke makes the next commit write the exact use, and charges wait for it.
func (l *lead) revoke() {
	if l != nil {
		l.most, l.disk.expires, l.writing.expires = 0, 0, 0
		l.table.touch(l.counter)
	}
}

// target returns how large a lead written now should be.
func (l *lead) target(now budget.Instant) budget.Amount {
	if steps := (now.Running - l.stepStart) / paceStep; steps > 0 {
		l.stepStart += steps * paceStep
		if l.lastStep, l.thisStep = l.thisStep, 0; steps > 1 {
			l.lastStep = 0
		}
	}
	return min(l.most, l.thisStep.Plus(l.lastStep))
}

// next starts the lead of a new commit, and returns it as the slot that a crash would leave.
func (l *lead) next(now budget.Instant) (slot budget.Slot) {
	amount, window := l.target(now), l.table.window
	if !l.priced {
		amount -= amount % budget.One
	}
	if amount == 0 || !window.Accumulates() {
		l.writing = writtenLead{}
		return slot
	}
	var reach budget.Micros
	if window.Rolling() {
		reach = leadReach
	}
	slot = l.table.newSlot(window, window.Span(now.Wall+reach).Expires, now)
	slot.Fades += reach
	slot.Used = amount
	l.writing = writtenLead{amount: amount, expires: slot.Expires}
	return slot
}

// paceLocked adds a cost to the measured pace of the ticket's counter, and gives
// the counter a lead once it is busy.
func (s *Store) paceLocked(tk *ticket, charge *budget.Charge, cost budget.Amount, now budget.Instant) {
	c := tk.counter
	l := c.lead
	if l == nil {
		if second := uint16(now.Running / budget.Second); second != c.second {
			c.second, c.hits = second, 0
		}
		if c.hits++; c.hits < busyHits {
			return
		}
		l = &lead{table: tk.table, counter: c, stepStart: now.Running}
		c.lead, c.hits, s.leads = l, 0, append(s.leads, l)
	}
	l.target(now)
	l.thisStep = l.thisStep.Plus(cost)
	l.most, l.priced = charge.Amount/leadShare, charge.Limit.Priced
	if !charge.Limit.Shadow {
		l.most = min(l.most, charge.Standing.Remaining())
	}
}

// reviewLeadsLocked shortens leads that are ahead of their counter's pace, and
// ends those of counters that have gone quiet.
func (s *Store) reviewLeadsLocked(now budget.Instant) {
	kept := s.leads[:0]
	for _, l := range s.leads {
		target := l.target(now)
		if l.writing.amount > target {
			l.table.touch(l.counter)
		}
		if target > 0 || l.disk.amount > 0 || l.writing.amount > 0 {
			kept = append(kept, l)
		} else if l.counter.lead = nil; !l.counter.dirty {
			l.table.forgetIfEmpty(l.counter)
		}
	}
	clear(s.leads[len(kept):])
	s.leads = kept
}
