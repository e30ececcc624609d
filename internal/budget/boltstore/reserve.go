package boltstore

import (
	"context"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// reservation is a request in flight. Those that are open form a list.
type reservation struct {
	store        *Store
	request      *budget.Request
	book         *book
	id           int64
	older, newer *reservation
	// written says that the log holds it as open, and fresh that the next
	// commit need not write it.
	written, fresh bool
	waited         bool
	tickets        []ticket
	room           [3]ticket
}

// ticket is where one charge was put. A per-request limit has no counter.
type ticket struct {
	table   *table
	counter *counter
	slot    budget.Slot
}

// Peek implements budget.Store.
func (s *Store) Peek(_ context.Context, r *budget.Request, _ budget.Freshness) error {
	now, err := s.lock()
	if err != nil {
		return err
	}
	defer s.mu.Unlock()
	r.At = now.Wall
	for i := range r.Charges {
		s.tableLocked(r.Charges[i].Limit, now).judge(&r.Charges[i], now)
	}
	return nil
}

// Reserve implements budget.Store.
func (s *Store) Reserve(_ context.Context, r *budget.Request) (budget.Reservation, error) {
	res, commit, err := s.reserve(r)
	if res == nil {
		return nil, err
	}
	if err := commit.wait(); err != nil {
		for i := range r.Charges {
			r.Charges[i].Final, r.Charges[i].Move = 0, nil
		}
		res.settle(budget.Settlement{Outcome: budget.Refunded})
		return nil, err
	}
	return res, nil
}

// reserve charges r in memory. It returns the commit to wait for, if any.
func (s *Store) reserve(r *budget.Request) (*reservation, *batch, error) {
	now, err := s.lock()
	if err != nil {
		return nil, nil, err
	}
	defer s.mu.Unlock()
	r.At = now.Wall
	b := s.book(r.Budget)
	if b.whole.paused {
		return nil, nil, budget.ErrPaused
	}
	var room [8]ticket
	tickets := room[:0]
	refused, busy := false, true
	for i := range r.Charges {
		charge := &r.Charges[i]
		t := s.tableLocked(charge.Limit, now)
		tickets = append(tickets, ticket{table: t, counter: t.judge(charge, now)})
		refused = refused || charge.Refuses()
		// A mark is of no use if the request waits for another of its counters.
		busy = busy && (leasable(charge) || !counted(charge))
	}
	if refused {
		return nil, nil, nil
	}

	res := &reservation{store: s, request: r, book: b}
	res.tickets = append(res.room[:0], tickets...)
	covered := busy && !s.journal.backlogged()
	for i := range r.Charges {
		charge, tk := &r.Charges[i], &res.tickets[i]
		tk.table.account.admit()
		if !counted(charge) {
			continue
		}
		tk.charge(charge, now)
		covered = covered && tk.counter.lease.covers(charge.Cost, tk.slot.Expires)
		if busy {
			s.paceLocked(tk.table, tk.counter, charge, now)
		} else if tk.counter.lease != nil {
			tk.counter.lease.most = 0
		}
	}
	s.openLocked(res)
	if res.waited = !covered || !res.spendMarks(); res.waited {
		return res, s.awaitLocked(), nil
	}
	return res, nil, nil
}

func counted(c *budget.Charge) bool { return c.Limit.Window.Period() != budget.PerRequest }

// spendMarks takes the request's charges from their leases. It reports false if
// there are none, because then nothing on disk stands for the request.
func (res *reservation) spendMarks() (spent bool) {
	for i, tk := range res.tickets {
		if tk.counter != nil {
			spent = true
			if tk.counter.lease.spend(res.request.Charges[i].Cost) {
				res.store.hurryLocked()
			}
		}
	}
	return spent
}

func (tk *ticket) charge(charge *budget.Charge, now budget.Instant) {
	t, window := tk.table, tk.table.windowFor(charge.Limit)
	if tk.counter == nil {
		tk.counter = t.counter(charge.Key)
	}
	c := tk.counter
	c.reveal(charge.Revealed)
	expires := window.Span(now.Wall).Expires
	if charge.Member != 0 {
		tk.slot = t.newSlot(window, expires, now)
		tk.slot.Member = charge.Member
		t.add(c, tk.slot, charge.Cost, now)
	} else if tk.slot = t.slotFor(c, window, expires, now); charge.Cost > 0 {
		slot := t.add(c, tk.slot, charge.Cost, now)
		slot.Held = slot.Held.Plus(charge.Cost)
	}
	t.touch(c)
	charge.Charged(expires)
}

func (s *Store) openLocked(res *reservation) {
	s.reservations++
	res.id, res.older = s.reservations, s.newest
	if s.newest != nil {
		s.newest.newer = res
	}
	s.newest, s.dirty = res, true
}

func (s *Store) closeLocked(res *reservation) {
	if res.older != nil {
		res.older.newer = res.newer
	}
	if res.newer != nil {
		res.newer.older = res.older
	} else {
		s.newest = res.older
	}
	res.older, res.newer = nil, nil
	if res.written {
		encodeSettled(&s.events, res.id)
	}
}

// Settle implements budget.Reservation.
func (res *reservation) Settle(_ context.Context, outcome budget.Settlement) error {
	return res.settle(outcome).wait()
}

// settle books the outcome in memory, even while the store is down. It returns
// the commit to wait for, if any.
func (res *reservation) settle(outcome budget.Settlement) *batch {
	s, r := res.store, res.request
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.nowLocked()
	mustWait := false
	for i := range r.Charges {
		charge, tk := &r.Charges[i], &res.tickets[i]
		if charge.Member != 0 {
			charge.Final = charge.Cost
		} else if tk.counter != nil && !tk.settle(charge, now) {
			mustWait = true
		}
		tk.table.account.spend(r.At, charge.Final, now)
		if outcome.Outcome != budget.Refunded {
			charge.Cost = charge.Final
		}
	}
	if outcome.Outcome != budget.Refunded {
		res.book.whole.spend(r.At, budget.One, now)
	}
	s.closeLocked(res)
	var lines [8]budget.Line
	entry := r.Entry(outcome, lines[:0])
	s.recordLocked(&entry)

	switch {
	case s.down != nil:
	case mustWait:
		return s.awaitLocked()
	case res.waited && s.eager > 0:
		// There is time to spare, so a crash need not leave this outcome uncertain.
		s.eager--
		return s.awaitLocked()
	default:
		s.nudgeLocked()
	}
	return nil
}

// settle changes the charge to its final amount, and reports whether the disk
// is close enough to that already.
func (tk *ticket) settle(charge *budget.Charge, now budget.Instant) (durable bool) {
	t := tk.table
	slot := tk.counter.find(tk.slot.Born)
	if slot != nil {
		slot.Held = slot.Held.Minus(charge.Cost)
	}
	if charge.Final == charge.Cost && charge.Move == nil {
		return true
	}
	if move := charge.Move; move != nil {
		if t.judge(move, now); !move.Refuses() {
			if slot != nil {
				t.subtract(tk.counter, slot, charge.Cost)
			}
			target := t.counter(move.Key)
			target.reveal(move.Revealed)
			tk.addTo(target, move.Cost, now)
			charge.MoveTo(move)
			charge.Restate(target.slots, t.windowFor(charge.Limit), now)
			return false
		}
	}
	c := t.counter(charge.Key) // the first one may have emptied and gone
	switch extra := charge.Final - charge.Cost; {
	case extra > 0:
		c.reveal(charge.Revealed)
		tk.addTo(c, extra, now)
		if durable = c.lease.covers(extra, tk.slot.Expires); durable {
			c.lease.spend(extra)
		}
	case extra < 0 && slot != nil:
		t.subtract(c, slot, -extra)
		durable = c.lease.absorbs(-extra)
	default:
		t.touch(c) // so that it goes again if it is empty
		durable = true
	}
	charge.Restate(c.slots, t.windowFor(charge.Limit), now)
	return durable
}

// addTo books use in c, in the window that the ticket was charged in.
func (tk *ticket) addTo(c *counter, used budget.Amount, now budget.Instant) {
	like := tk.slot
	for _, slot := range c.slots {
		if slot.Expires == like.Expires && slot.Fades >= like.Fades && slot.Used > 0 {
			like = slot
		}
	}
	tk.table.add(c, like, used, now)
}
