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
	// doubtsPerSecond is how many requests that are sure to be refused may still
	// go to the server, to learn the rest of what their refusal says.
	doubtsPerSecond = 50
	// refusalsLinger is how long counts of refusals wait for a call to ride on.
	refusalsLinger = 200 * time.Millisecond
)

// refusals is what a lane needs to refuse without the server.
type refusals struct {
	recent map[counterID]recentCounter
	doubts *rate.Limiter
	// hours and refusedAt hold what NoteRefusal has not written yet.
	hours     map[hourID]*budget.Hour
	refusedAt map[string]budget.Micros
	linger    linger
}

type recentCounter struct {
	slots []budget.Slot
	seen  budget.Micros // this gateway's running time
}

type hourID struct {
	start budget.Micros
	limit string
}

func newRefusals(hurry func()) refusals {
	return refusals{
		recent: map[counterID]recentCounter{}, doubts: rate.NewLimiter(doubtsPerSecond, doubtsPerSecond),
		hours: map[hourID]*budget.Hour{}, refusedAt: map[string]budget.Micros{}, linger: linger{fire: hurry},
	}
}

// remember keeps the counters of a request that the reply has judged.
func (l *lane) remember(r *reply, request *budget.Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range request.Charges {
		if c := &request.Charges[i]; counted(c.Limit) && (len(l.recent) < maxRecent || c.Limit.Shared()) {
			t := l.tableOfLocked(c.Limit)
			l.recent[counterID{t, c.Key}] = recentCounter{slices.Clone(r.slotsOf(t, c.Key)), l.contact.sent}
		}
	}
}

// refreshLocked keeps what is remembered in step with a reply. It forgets a
// counter that the call has changed, so an admitting counter costs nothing here.
func (l *lane) refreshLocked(r *reply, seen budget.Micros) {
	if len(l.recent) == 0 {
		return
	}
	for i, id := range r.call.counters {
		if old, ok := l.recent[id]; ok && slices.Equal(old.slots, r.slots[i]) {
			l.recent[id] = recentCounter{old.slots, seen}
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
		var slots []budget.Slot
		if counted(c.Limit) {
			if seen, ok := l.recent[counterID{t, c.Key}]; ok && local.Running-seen.seen < recentFor {
				slots = seen.slots
			} else {
				complete = false
			}
		}
		cost := c.Cost
		c.Judge(slots, t.windowFor(c.Limit), now)
		c.Cost = cost // only the server can say that a member is known
	}
	return complete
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
	return sure && (complete && !inFlight || !l.doubts.AllowN(local.Running.Time(), 1)), nil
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
		l.refusals.linger.start(refusalsLinger)
	}
	r.CountRefusal(func(limit string) *budget.Hour {
		id := hourID{budget.HourOf(at), limit}
		h := l.hours[id]
		if h == nil {
			h = new(budget.Hour)
			l.hours[id] = h
		}
		return h
	}, func(limit string) { l.refusedAt[limit] = at })
}

func (l *lane) writeRefusalsLocked(c *call) {
	if len(l.hours) == 0 {
		return
	}
	for id, h := range l.hours {
		c.tally(id.start, figureRefused, id.limit, budget.Amount(h.Refused))
		c.tally(id.start, figureShadowRefused, id.limit, budget.Amount(h.ShadowRefused))
	}
	for limit, at := range l.refusedAt {
		c.set(fieldRefused+limit, formatTime(at))
	}
	clear(l.hours)
	clear(l.refusedAt)
}
