package boltstore

import (
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// leaseShare is the part of a limit that may be written ahead: a hundredth.
	leaseShare = 100
	// busyHits is how many charges within a second make a counter busy.
	busyHits = 8
	// beat is the step in which pace is measured. Two make a second.
	beat = budget.Second / 2
	// markReach is for how long a mark on a rolling window stays usable.
	markReach = 2 * budget.Second
)

// lease lets a busy counter admit without waiting for the disk. Each commit
// writes a mark: the counter's use, and some more. A charge that stays under
// the mark is on disk already. A crash forfeits the rest of the mark, so it is
// kept within a hundredth of the limit and the last second's use.
type lease struct {
	table   *table
	counter *counter
	// During a commit the disk may hold either mark, so a charge must fit both.
	disk, writing mark
	// most is the largest lead that the limit and the room left allow.
	most budget.Amount
	// priced is false if the counter counts requests, so that a lead is a whole number.
	priced bool

	beatStart          budget.Micros
	thisBeat, lastBeat budget.Amount
}

// mark is room that was written ahead of use, and what has happened since.
type mark struct {
	lead, spent, refunded budget.Amount
	expires               budget.Micros
}

// leasable reports whether a mark could ever cover the charge.
func leasable(c *budget.Charge) bool {
	return c.Amount >= leaseShare*budget.One && c.Cost <= c.Amount/leaseShare && c.Member == 0
}

func (m *mark) covers(cost budget.Amount, expires budget.Micros) bool {
	return cost <= m.lead-m.spent && expires <= m.expires
}

// covers reports whether a charge that expires at the given time is on disk already.
func (l *lease) covers(cost budget.Amount, expires budget.Micros) bool {
	return l != nil && l.disk.covers(cost, expires) && l.writing.covers(cost, expires)
}

// spend takes a covered charge, and reports whether the mark is due for renewal.
func (l *lease) spend(cost budget.Amount) (low bool) {
	l.disk.spent += cost
	l.writing.spent += cost
	return l.writing.spent > l.writing.lead/2
}

// absorbs notes a refund, and reports whether a crash may forfeit it.
func (l *lease) absorbs(refund budget.Amount) bool {
	if l == nil {
		return false
	}
	absorbed := true
	for _, m := range [...]*mark{&l.disk, &l.writing} {
		m.refunded = m.refunded.Plus(refund)
		absorbed = absorbed && m.refunded.Plus(m.lead-m.spent) <= min(l.most, m.lead.Plus(m.lead))
	}
	return absorbed
}

// revoke makes the next commit write the exact use, and charges wait for it.
func (l *lease) revoke() {
	l.most, l.disk.expires, l.writing.expires = 0, 0, 0
	l.table.touch(l.counter)
}

// target returns how far ahead a mark written now should be.
func (l *lease) target(now budget.Instant) budget.Amount {
	if beats := (now.Running - l.beatStart) / beat; beats > 0 {
		l.beatStart += beats * beat
		if l.lastBeat, l.thisBeat = l.thisBeat, 0; beats > 1 {
			l.lastBeat = 0
		}
	}
	return min(l.most, l.thisBeat.Plus(l.lastBeat))
}

// renew starts a new mark, and returns it as the slot that a crash would leave.
func (l *lease) renew(now budget.Instant) (slot budget.Slot) {
	lead, window := l.target(now), l.table.window
	if !l.priced {
		lead -= lead % budget.One
	}
	if lead == 0 || window.Period() == budget.PerRequest {
		l.writing = mark{}
		return slot
	}
	reach := markReach
	if window.Calendar() {
		reach = 0
	}
	slot = l.table.newSlot(window, window.Span(now.Wall+reach).Expires, now)
	slot.Fades += reach
	slot.Used = lead
	l.writing = mark{lead: lead, expires: slot.Expires}
	return slot
}

// paceLocked follows a charge to c, and gives c a lease once it is busy.
func (s *Store) paceLocked(t *table, c *counter, charge *budget.Charge, now budget.Instant) {
	l := c.lease
	if l == nil {
		if second := uint16(now.Running / budget.Second); second != c.second {
			c.second, c.hits = second, 0
		}
		if c.hits++; c.hits < busyHits {
			return
		}
		l = &lease{table: t, counter: c, beatStart: now.Running}
		c.lease, c.hits, s.leases = l, 0, append(s.leases, l)
	}
	l.target(now)
	l.thisBeat = l.thisBeat.Plus(charge.Cost)
	l.most, l.priced = charge.Amount/leaseShare, charge.Limit.Priced
	if !charge.Limit.Shadow {
		l.most = min(l.most, charge.Standing.Remaining())
	}
}

// reviewLeasesLocked takes back marks that are ahead of their counter's pace,
// and ends the leases of counters that have gone quiet.
func (s *Store) reviewLeasesLocked(now budget.Instant) {
	kept := s.leases[:0]
	for _, l := range s.leases {
		target := l.target(now)
		if l.writing.lead > target {
			l.table.touch(l.counter)
		}
		if target > 0 || l.disk.lead > 0 || l.writing.lead > 0 {
			kept = append(kept, l)
		} else {
			l.counter.lease = nil
		}
	}
	clear(s.leases[len(kept):])
	s.leases = kept
}
