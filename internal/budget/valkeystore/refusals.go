package valkeystore

import (
	"maps"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// recentFor is how long a counter that was seen may refuse requests here. It
	// is how late a grant, a refund or a resume at another gateway takes effect.
	recentFor = budget.Second / 2
	// maxRecent bounds the counters that are remembered.
	maxRecent = 100_000
	// rechecksPerSecond is how many requests that are sure to be refused may still
	// go to the server, to learn the rest of what their refusal says.
	rechecksPerSecond = 50
	// refusalDelay is the longest that what NoteRefusal was told waits to be sent.
	refusalDelay = 200 * time.Millisecond
)

// refusals is what a lane needs to refuse without the server.
type refusals struct {
	recent   map[counterID]recentCounter
	rechecks *rate.Limiter
	// hours and refused hold what NoteRefusal has not written yet.
	hours   map[hourID]*budget.Hour
	refused map[*table]map[string]lastRefusal
}

type recentCounter struct {
	counterState
	seen budget.Micros // this gateway's running time
}

type hourID struct {
	start budget.Micros
	limit string
}

func newRefusals() refusals {
	return refusals{
		recent: map[counterID]recentCounter{}, rechecks: rate.NewLimiter(rechecksPerSecond, rechecksPerSecond),
		hours: map[hourID]*budget.Hour{}, refused: map[*table]map[string]lastRefusal{},
	}
}

// remember keeps the counters of a request that the reply has judged.
func (l *lane) remember(r *reply, request *budget.Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range request.Charges {
		if c := &request.Charges[i]; counted(c.Limit) && (len(l.recent) < maxRecent || c.Limit.Shared()) {
			t := l.tableOfLocked(c.Limit)
			counter := r.counter(t, c)
			counter.slots = slices.Clone(counter.slots)
			l.recent[counterID{t, c.Key}] = recentCounter{counter, l.contact.sent}
		}
	}
}

// refreshLocked keeps what is remembered in step with a reply. It forgets a
// counter that the message has changed, so an admitting counter costs nothing here.
func (l *lane) refreshLocked(r *reply, seen budget.Micros) {
	if len(l.recent) == 0 {
		return
	}
	for i := range r.counters {
		id, now := r.message.counters[i].counterID, &r.counters[i]
		if old, ok := l.recent[id]; ok && slices.Equal(old.slots, now.slots) && old.set == now.set && old.amount == now.amount {
			l.recent[id] = recentCounter{old.counterState, seen}
		} else if ok {
			delete(l.recent, id)
		}
	}
}

func (l *lane) forgetOldLocked(local budget.Instant) {
	maps.DeleteFunc(l.recent, func(_ counterID, c recentCounter) bool { return local.Running-c.seen >= recentFor })
}

// recallLocked judges r on the counters that were seen recently, and on empty
// ones in place of the others. It reports whether there were no others.
func (l *lane) recallLocked(r *budget.Request, local budget.Instant) (complete bool) {
	now := l.nowLocked(local)
	r.At = now.Wall - (l.contact.received - l.contact.sent) // so that no wait comes out too short
	complete = l.down == nil && l.contact.clock.serial != 0
	for i := range r.Charges {
		c := &r.Charges[i]
		t := l.tableOfLocked(c.Limit)
		var counter counterState
		if counted(c.Limit) {
			if seen, ok := l.recent[counterID{t, c.Key}]; ok && local.Running-seen.seen < recentFor {
				counter = seen.counterState
			} else {
				complete = false
			}
		}
		trial := *c // the charge may yet go to the server, and must do so unchanged
		counter.judge(&trial, t, now)
		c.Standing = trial.Standing
	}
	return complete
}

// applyAmountsLocked completes a request whose recalled standings are its answer.
func (l *lane) applyAmountsLocked(r *budget.Request) {
	for i := range r.Charges {
		c := &r.Charges[i]
		l.recent[counterID{l.tableOfLocked(c.Limit), c.Key}].applyAmount(c)
	}
}

// refuseLocked refuses r if what was seen recently is enough for that.
func (l *lane) refuseLocked(r *budget.Request) (refused bool, err error) {
	if len(l.recent) == 0 && !l.paused || l.down != nil {
		return false, nil
	}
	local := l.store.clock()
	if local.Running-l.contact.sent >= recentFor {
		return false, nil
	}
	complete := l.recallLocked(r, local)
	if l.paused {
		return true, budget.ErrPaused
	}
	sure, inFlight := false, false
	for i := range r.Charges {
		if c := &r.Charges[i]; c.Refuses() {
			// A counter that was not seen may hold a grant.
			seen, ok := l.recent[counterID{l.tableOfLocked(c.Limit), c.Key}]
			sure = sure || !counted(c.Limit) || ok && local.Running-seen.seen < recentFor
			inFlight = inFlight || c.Standing.InFlight
		}
	}
	if refused = sure && (complete && !inFlight || !l.rechecks.AllowN(local.Running.Time(), 1)); refused {
		l.applyAmountsLocked(r)
	}
	return refused, nil
}

// NoteRefusal implements budget.Store.
func (s *Store) NoteRefusal(r *budget.Request) {
	l, err := s.lane(r.Budget)
	if err != nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	at := r.At
	if at == 0 {
		at = l.nowLocked(s.clock()).Wall
	}
	if len(l.hours) == 0 {
		l.flushWithinLocked(refusalDelay)
	}
	r.CountRefusals(func(limit string) *budget.Hour {
		id := hourID{budget.HourOf(at), limit}
		h := l.hours[id]
		if h == nil {
			h = new(budget.Hour)
			l.hours[id] = h
		}
		return h
	})
	for i := range r.Charges {
		c := &r.Charges[i]
		if refused, ok := c.Refused(at); ok {
			t := l.tableOfLocked(c.Limit)
			if l.refused[t] == nil {
				l.refused[t] = map[string]lastRefusal{}
			}
			if _, known := l.refused[t][c.Key]; known || len(l.refused[t]) < refusedKeys {
				l.refused[t][c.Key] = lastRefusal{refused, c.Revealed}
			}
		}
	}
}

func (l *lane) writeRefusalsLocked(m *message) {
	if len(l.hours) == 0 {
		return
	}
	for id, h := range l.hours {
		m.history(id.start, figureRefused, id.limit, budget.Amount(h.Refused))
		m.history(id.start, figureShadowRefused, id.limit, budget.Amount(h.ShadowRefused))
	}
	for t, refusals := range l.refused {
		if len(refusals) > 0 {
			m.noteRefusals(t, refusals)
			clear(refusals)
		}
	}
	clear(l.hours)
}
