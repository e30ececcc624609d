package valkeystore

import (
	"context"
	"errors"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// errOvertaken says that the script refused a request which fits by the time of its reply.
var errOvertaken = errors.New("the counters changed under a refusal")

// Reserve implements budget.Store.
func (s *Store) Reserve(_ context.Context, r *budget.Request) (budget.Reservation, error) {
	l, err := s.lane(r.Budget)
	if err != nil {
		return nil, err
	}
	if !s.imported.Load() {
		return nil, errImporting
	}
	for range 3 {
		l.mu.Lock()
		if refused, err := l.refuseLocked(r); refused {
			l.mu.Unlock()
			return nil, err
		}
		j := &job{reservation: reservation{request: r}, reserving: true}
		switch err := l.awaitUnlock(j); {
		case errors.Is(err, errOvertaken):
		case err != nil || j.flight == nil:
			return nil, err
		default:
			return &j.reservation, nil
		}
	}
	return nil, s.unavailable(errOvertaken)
}

// Peek implements budget.Store.
func (s *Store) Peek(_ context.Context, r *budget.Request, freshness budget.Freshness) error {
	l, err := s.lane(r.Budget)
	if err != nil {
		return err
	}
	l.mu.Lock()
	if freshness == budget.Recent && l.recallLocked(r, s.clock()) {
		l.mu.Unlock()
		return nil
	}
	return l.awaitUnlock(&job{reservation: reservation{request: r}, recent: freshness == budget.Recent})
}

// read hands a reply to the batch's jobs.
func (b *batch) read(r *reply, f *flight) {
	for _, j := range b.jobs {
		switch {
		case j.read != nil:
			j.read(r)
		case j.request == nil:
		case f.verdicts()[j.offset] == verdictAdmitted:
			j.flight = f
			f.open++
		default:
			j.judge(r, f.verdicts()[j.offset:])
		}
	}
	f.lane.opened(f)
	// The reply shows the counters after the last charge. Taking the charges out
	// again, from the last, shows each request what it was judged on.
	for _, j := range slices.Backward(b.jobs) {
		if j.flight != nil {
			j.replay(r, f)
		}
	}
}

// judge fills in the standings of a request that has not been charged.
func (j *job) judge(r *reply, verdicts []byte) {
	request, l := j.request, r.call.lane
	request.At = r.clock.Wall
	for i := range request.Charges {
		c := &request.Charges[i]
		heed(c, verdicts[1+i]&flagOverflowed)
		t := r.call.tableOf(c.Limit)
		c.Judge(r.slotsFor(t, c), t.windowFor(c.Limit), r.clock.Instant)
	}
	switch {
	case verdicts[0] == verdictPaused:
		j.err = budget.ErrPaused
	case j.reserving && request.Refusal() == nil:
		j.err = errOvertaken
	case (j.reserving || j.recent) && !l.store.options.forgetful:
		l.remember(r, request)
	}
}

func (r *reply) slotsFor(t *table, c *budget.Charge) []budget.Slot {
	if !counted(c.Limit) {
		return nil
	}
	return r.slotsOf(t, c.Key)
}

// heed changes a charge as the script did.
func heed(c *budget.Charge, flags byte) {
	if flags&flagOverflowed != 0 {
		c.Key, c.Revealed = budget.OverflowKey, ""
	}
	if flags&flagKnown != 0 {
		c.Cost = 0
	}
}

// replay fills in the standings of a request that was admitted, and takes its
// charges out of the reply's slots.
func (j *job) replay(r *reply, f *flight) {
	j.request.At = f.at.Wall
	for i := range j.request.Charges {
		c := &j.request.Charges[i]
		heed(c, f.verdicts()[j.offset+1+i])
		d := f.datingOf(c.Limit)
		slots := r.slotsFor(d.table, c)
		for n := len(slots) - 1; n >= 0 && c.Cost > 0; n-- {
			if s := &slots[n]; s.Expires == d.expires && s.Member == c.Member && s.Used > 0 {
				s.Used, s.Held, s.Member = s.Used.Minus(c.Cost), s.Held.Minus(c.Cost), 0
				break
			}
		}
		cost := c.Cost
		c.Judge(slots, d.table.windowFor(c.Limit), f.at)
		if c.Cost = cost; !c.Limit.Shadow {
			c.Standing.Verdict = budget.Fits // a repeated call shows the counters as they are by then
		}
		if counted(c.Limit) {
			c.Charged(d.expires)
		}
	}
}
