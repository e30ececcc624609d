package boltstore

import (
	"context"
	"sync"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// reservation is a request in flight. Those that are open form a list.
type reservation struct {
	store        *Store
	request      *budget.Request
	book         *book
	id           int64
	older, newer *reservation
	// written says that the log holds it as open, and upToDate that the next
	// commit need not write it.
	written, upToDate bool
	waited            bool
	tickets           []ticket // one for each charge
}

// spareReservations holds those that were settled, so that a request allocates nothing.
var spareReservations = sync.Pool{New: func() any { return new(reservation) }}

func (res *reservation) recycle() {
	clear(res.tickets)
	*res = reservation{tickets: res.tickets[:0]}
	spareReservations.Put(res)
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
		_, _ = res.settle(budget.Settlement{Outcome: budget.Refunded}) // it is written if the store recovers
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
	if b.paused {
		return nil, nil, budget.ErrPaused
	}
	res := spareReservations.Get().(*reservation)
	refused, small := false, true
	for i := range r.Charges {
		charge := &r.Charges[i]
		t := s.tableLocked(charge.Limit, now)
		res.tickets = append(res.tickets, ticket{table: t, counter: t.judge(charge, now)})
		refused = refused || charge.Refuses()
		// A lead is of no use if the request waits for another of its counters.
		small = small && (fitsLead(charge, charge.Cost) || !charge.Limit.Window.Accumulates())
	}
	if refused {
		res.recycle()
		return nil, nil, nil
	}
	res.store, res.request, res.book = s, r, b
	s.openLocked(res)
	if res.waited = !res.chargeLocked(small, now); res.waited {
		return res, s.awaitLocked(), nil
	}
	return res, nil, nil
}

// chargeLocked makes the request's charges, and reports whether it can go on
// without a commit. small says that a lead could cover each of them.
func (res *reservation) chargeLocked(small bool, now budget.Instant) (covered bool) {
	s, charges := res.store, res.request.Charges
	covered = small && !s.journal.backlogged()
	anyCounter := false
	for i := range charges {
		charge, tk := &charges[i], &res.tickets[i]
		if !charge.Limit.Window.HasCounters() {
			continue
		}
		anyCounter = true
		tk.put(charge, charge.Cost, now)
		charge.Charged(tk.slot.Expires)
		if tk.table.concurrent {
			continue
		}
		covered = covered && tk.counter.lead.covers(charge.Cost, tk.slot.Expires)
		if small {
			s.paceLocked(tk, charge, charge.Cost, now)
		} else if tk.counter.lead != nil {
			tk.counter.lead.most = 0
		}
	}
	// With no counter, only its own row can show after a crash that the request was made.
	if !covered || !anyCounter {
		return false
	}
	for i := range res.tickets {
		if tk := &res.tickets[i]; tk.counter != nil {
			s.spendLeadLocked(tk, charges[i].Cost)
		}
	}
	return true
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
	if res.written {
		ints(&s.requestRows, rowSettled, res.id)
	}
}

// Renew implements budget.Reservation.
func (res *reservation) Renew(context.Context) (bool, error) {
	fits, commit, err := res.renew()
	if err == nil {
		err = commit.wait()
	}
	return fits && err == nil, err
}

func (res *reservation) renew() (fits bool, commit *batch, _ error) {
	s, charges := res.store, res.request.Charges
	now, err := s.lock()
	if err != nil {
		return false, nil, err
	}
	defer s.mu.Unlock()
	fits = true
	for i := range charges {
		charge, tk := &charges[i], &res.tickets[i]
		if !tk.outdated(charge, now) {
			continue
		}
		if expired := tk.expired(now); expired > 0 || !tk.slot.Counts(now) {
			again := *charge
			again.Cost = expired
			if tk.table.judgeOwn(&again, now); again.Refuses() {
				charge.Standing, fits = again.Standing, false
			}
		}
	}
	if !fits {
		return false, nil, nil
	}
	durable := true
	for i := range charges {
		if charge, tk := &charges[i], &res.tickets[i]; tk.outdated(charge, now) {
			back := tk.release(charge.Cost)
			tk.counter = nil
			tk.put(charge, charge.Cost, now)
			if charge.Cost > 0 && (!tk.counter.lead.absorbs(back) || !s.spendLeadLocked(tk, charge.Cost)) {
				durable = false
			}
		}
	}
	if !durable {
		commit = s.awaitLocked()
	}
	return true, commit, nil
}

// Grow implements budget.Reservation.
func (res *reservation) Grow(_ context.Context, index int, more budget.Amount) (budget.Amount, error) {
	added, commit, err := res.grow(index, more)
	if err == nil {
		err = commit.wait()
	}
	if err != nil {
		return 0, err
	}
	return added, nil
}

func (res *reservation) grow(index int, more budget.Amount) (added budget.Amount, commit *batch, _ error) {
	s, charge, tk := res.store, &res.request.Charges[index], &res.tickets[index]
	now, err := s.lock()
	if err != nil {
		return 0, nil, err
	}
	defer s.mu.Unlock()
	extra := *charge
	if extra.Cost = more; tk.counter == nil {
		extra.Cost = more.Plus(charge.Cost)
	}
	tk.table.judgeOwn(&extra, now)
	charge.Standing = extra.Standing
	if added = charge.Room(more); added <= 0 {
		return 0, nil, nil
	}
	charge.Cost = charge.Cost.Plus(added)
	if res.written {
		encodeOpen(&s.requestRows, res)
		s.dirty = true
	}
	if tk.counter == nil {
		return added, nil, nil
	}
	tk.counter = nil
	tk.put(charge, added, now)
	charge.Standing.Used = charge.Standing.Used.Plus(added)
	if tk.table.concurrent {
		return added, nil, nil
	}
	if fitsLead(charge, added) {
		s.paceLocked(tk, charge, added, now)
	}
	if !s.spendLeadLocked(tk, added) {
		commit = s.awaitLocked()
	}
	return added, commit, nil
}
