package boltstore

import (
	"context"
	"errors"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Settle implements budget.Reservation.
func (res *reservation) Settle(_ context.Context, outcome budget.Settlement) error {
	commit, err := res.settle(outcome)
	if err != nil {
		return err
	}
	return commit.wait()
}

// settle books the outcome in memory, even while the store is down. It returns
// the commit to wait for, if any.
func (res *reservation) settle(outcome budget.Settlement) (*batch, error) {
	s, r := res.store, res.request
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down != nil && errors.Is(s.down, errClosed) {
		return nil, errClosed
	}
	defer res.recycle()
	now := s.nowLocked()
	mustWait := false
	r.Settle(outcome, func(i int, charge *budget.Charge) {
		tk := &res.tickets[i]
		if tk.counter != nil && charge.Member == 0 && !s.settleChargeLocked(tk, charge, now) {
			mustWait = true
		}
		tk.table.account.spend(r.At, charge.Key, charge.Revealed, charge.Final, now)
	})
	if outcome.Outcome != budget.Refunded {
		res.book.countRequest(r.At, now)
	}
	s.closeLocked(res)
	var lines [8]budget.Line
	entry := r.Entry(outcome, lines[:0])
	s.recordLocked(res.book, &entry)

	switch {
	case s.down != nil && mustWait:
		return nil, s.down
	case s.down != nil:
	case mustWait:
		return s.awaitLocked(), nil
	case res.waited && s.eager > 0:
		// There is time to spare, so a crash need not leave this outcome uncertain.
		s.eager--
		return s.awaitLocked(), nil
	default:
		s.nudgeLocked()
	}
	return nil, nil
}

// settleChargeLocked changes a charge to its final amount, and reports whether
// the disk is close enough to that already.
func (s *Store) settleChargeLocked(tk *ticket, charge *budget.Charge, now budget.Instant) (durable bool) {
	t := tk.table
	if charge.Final == charge.Cost && charge.Move == nil && charge.Cost > 0 {
		tk.release(0)
		return true
	}
	moves := false
	if charge.Move != nil {
		t.judge(charge.Move, now)
		moves = !charge.Move.Refuses()
	}
	switch extra := charge.Final - charge.Cost; {
	case moves:
		tk.release(charge.Cost)
		t.abandon(tk.counter, charge)
		charge.MoveTo(charge.Move)
		tk.book(charge, charge.Final, now)
	case extra > 0:
		tk.release(0)
		tk.book(charge, extra, now)
		durable = s.spendLeadLocked(tk, extra)
	default:
		returned := tk.release(-extra)
		durable = returned == 0 || t.concurrent || tk.counter.lead.absorbs(returned)
		t.abandon(tk.counter, charge)
	}
	// The ticket's counter may have emptied, and another have taken its place.
	charge.Restate(t.counters[charge.Key].allSlots(), t.windowFor(charge.Limit), now)
	return durable
}
