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
	var cause error
	for range 3 {
		l.mu.Lock()
		if refused, err := l.refuseLocked(r); refused {
			l.mu.Unlock()
			return nil, err
		}
		j := &job{reservation: reservation{request: r}, reserving: true}
		switch err := l.awaitUnlock(j); {
		case errors.Is(err, errOvertaken):
			cause = err
		case errors.Is(err, errNoMemory):
			if cause = s.freeMemory(); cause != nil {
				return nil, s.unavailable(cause)
			}
			cause = err
		case err != nil || j.flight == nil:
			return nil, err
		default:
			return &j.reservation, nil
		}
	}
	return nil, s.unavailable(cause)
}

// Peek implements budget.Store.
func (s *Store) Peek(_ context.Context, r *budget.Request, freshness budget.Freshness) error {
	l, err := s.lane(r.Budget)
	if err != nil {
		return err
	}
	l.mu.Lock()
	if freshness == budget.Recent && l.recallLocked(r, s.clock()) {
		l.applyAmountsLocked(r)
		l.mu.Unlock()
		return nil
	}
	return l.awaitUnlock(&job{reservation: reservation{request: r}, recent: freshness == budget.Recent})
}

// read hands a reply to the group's jobs.
func (g *group) read(r *reply, f *flight) {
	for _, j := range g.jobs {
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
	for _, j := range slices.Backward(g.jobs) {
		if j.flight != nil {
			j.replay(r, f)
		}
	}
}

// judge fills in the standings of a request that has not been charged.
func (j *job) judge(r *reply, verdicts []byte) {
	request, l := j.request, r.message.lane
	request.At = r.clock.Wall
	for i := range request.Charges {
		c := &request.Charges[i]
		applyFlags(c, verdicts[1+i]&flagOverflowed)
		r.judge(c)
	}
	switch {
	case verdicts[0] == verdictPaused:
		j.err = budget.ErrPaused
	case verdicts[0] == verdictNoMemory:
		j.err = errNoMemory
	case j.reserving && request.Refusal() == nil:
		j.err = errOvertaken
	case (j.reserving || j.recent) && !l.store.options.forgetful:
		l.remember(r, request)
	}
}

// replay fills in the standings of a request that was admitted, and takes its
// charges out of the reply's slots.
func (j *job) replay(r *reply, f *flight) {
	j.request.At = f.at.Wall
	for i := range j.request.Charges {
		c := &j.request.Charges[i]
		applyFlags(c, f.verdicts()[j.offset+1+i])
		limit := f.limitOf(c.Limit)
		counter := r.counter(limit.table, c)
		for n := len(counter.slots) - 1; n >= 0 && c.Cost > 0; n-- {
			if s := &counter.slots[n]; s.Expires == limit.expires && s.Member == c.Member && s.Used > 0 {
				s.Used, s.Held, s.Member = s.Used.Minus(c.Cost), s.Held.Minus(c.Cost), 0
				break
			}
		}
		cost := c.Cost
		counter.judge(c, limit.table, f.at)
		if c.Cost = cost; !c.Limit.Shadow {
			c.Standing.Verdict = budget.Fits // the reply to a repeated message shows the counters as they are by then
		}
		if counted(c.Limit) {
			c.Charged(limit.expires)
		}
	}
}
