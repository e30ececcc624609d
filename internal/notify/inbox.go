package notify

import (
	"hash/maphash"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// maxCounted is how many sightings of one group are told apart at a time.
	maxCounted = 100
	// A group is taken once it has been quiet for gatherQuiet, or after gatherLongest,
	// so that a burst becomes one summary.
	gatherQuiet   = 750 * time.Millisecond
	gatherLongest = 5 * time.Second

	// shortestWindow is the least time between two messages about one counter, and
	// longestWindow the time for a limit that never resets.
	shortestWindow = 3600 * budget.Second
	longestWindow  = 366 * 24 * shortestWindow
	// nearlyPercent is how much of an allowance is nearly all of it.
	nearlyPercent = 80
)

// group is the events that may be merged into one summary.
type group struct {
	Event         budget.EventName
	Budget, Limit string
	// Listed keeps the callers that the config names apart from a flood of others.
	Listed bool
}

// sighting is something that may have to be told: about a counter, if it has a
// charge, and otherwise in its own words.
type sighting struct {
	charge budget.Charge
	at     budget.Micros
	event  budget.Event
}

// pile is the sightings of one group.
type pile struct {
	group     group
	sightings []sighting
	// more says that there were more than maxCounted.
	more bool
	// Requests only set grew, to avoid reading the clock. take then updates first and last.
	grew        bool
	first, last time.Time
}

func (p *pile) add(s *sighting) {
	if len(p.sightings) < maxCounted {
		p.sightings = append(p.sightings, *s)
	} else {
		p.more = true
	}
	p.grew = true
}

// gathered is piles, at most one for each group.
type gathered []*pile

func (g *gathered) add(piles gathered) {
	for _, p := range piles {
		i := slices.IndexFunc(*g, func(other *pile) bool { return other.group == p.group })
		if i < 0 {
			*g = append(*g, p)
			continue
		}
		(*g)[i].more = (*g)[i].more || p.more
		for j := range p.sightings {
			(*g)[i].add(&p.sightings[j])
		}
	}
}

// inbox is the side of a notifier that requests see. Its methods do not block,
// and allocate only for the first maxCounted sightings of a group.
type inbox struct {
	// seen lets the requests to a counter that was already sighted skip the lock
	// below. It is only a cache: the record decides what is told.
	seen    [1 << 14]seenSlot
	failure atomic.Pointer[error]
	serial  atomic.Int64

	pilesMu sync.Mutex
	piles   map[group]*pile
}

// seenSlot remembers one sighting.
type seenSlot struct {
	// mark has a fingerprint in its high half, and in its low half the second at which it lapses.
	mark atomic.Uint64
	// againAt, if not 0, is the use at which it lapses sooner.
	againAt atomic.Int64
}

var seed = maphash.MakeSeed()

// Decided notes the limits that refused a request.
func (in *inbox) Decided(r *budget.Request, admitted bool) {
	if admitted {
		return
	}
	for i := range r.Charges {
		// A request that can never fit, or a key that the operator has blocked, is no news.
		if c := &r.Charges[i]; c.Refuses() && c.Limit.Window.HasCounters() &&
			c.Standing.Verdict != budget.TooCostly && (!c.Set || c.Amount > 0) {
			in.sight(budget.EventRefusing, c, r.At)
		}
	}
}

// Settled notes the counters that a request left nearly spent, and an uncertain outcome.
func (in *inbox) Settled(r *budget.Request, s budget.Settlement) {
	if s.Outcome == budget.Refunded {
		return
	}
	for i := range r.Charges {
		if c := &r.Charges[i]; nearlySpent(c.Standing) && c.Limit.Window.Accumulates() {
			in.sight(budget.EventNearlySpent, c, r.At)
		}
	}
	if s.Outcome == budget.Uncertain {
		in.uncertain(r.Budget, func() string { return uncertainText(r, s.Status) })
	}
}

// Crashed notes a charge that a gateway left uncertain when it stopped.
func (in *inbox) Crashed(budgetName string) {
	in.uncertain(budgetName, func() string { return crashText(budgetName) })
}

// Failed notes that a request could not use the store.
func (in *inbox) Failed(_ string, err error) {
	if in.failure.Load() == nil {
		in.failure.Store(new(err))
	}
}

// Report notes an event that comes with its own text.
func (in *inbox) Report(e budget.Event) {
	in.add(group{Event: e.Name, Budget: e.Budget, Limit: e.Limit}, &sighting{event: e})
}

func nearlySpent(s budget.Standing) bool {
	return s.Allowance != budget.Unlimited && s.Used > 0 && s.Used >= nearlyAll(s.Allowance)
}

func nearlyAll(allowance budget.Amount) budget.Amount { return allowance / 100 * nearlyPercent }

// uncertain asks for the text only if it will be used.
func (in *inbox) uncertain(budgetName string, text func() string) {
	g, s := group{Event: budget.EventUncertain, Budget: budgetName}, sighting{}
	in.pilesMu.Lock()
	defer in.pilesMu.Unlock()
	p := in.pileLocked(g)
	if len(p.sightings) < maxCounted {
		cause := strconv.FormatUint(maphash.Comparable(seed, in.serial.Add(1)), 36) // unlike any other gateway's
		s.event = budget.Event{Name: g.Event, Budget: budgetName, Text: text(), Cause: cause}
	}
	p.add(&s)
}

func (in *inbox) sight(name budget.EventName, c *budget.Charge, at budget.Micros) {
	slot, mark := in.slot(name, c)
	held, againAt := slot.mark.Load(), budget.Amount(slot.againAt.Load())
	if uint32(held>>32) == mark && uint32(at/budget.Second) < uint32(held) && (againAt == 0 || c.Standing.Used < againAt) {
		return
	}
	slot.againAt.Store(0)
	slot.mark.Store(uint64(mark)<<32 | uint64(uint32(windowEnd(c.Limit.Window, at)/budget.Second)))
	s := sighting{charge: *c, at: at}
	s.charge.Move = nil
	in.add(group{Event: name, Budget: c.Limit.Budget, Limit: c.Limit.Name, Listed: c.Listed && c.Key != budget.OverflowKey}, &s)
}

func (in *inbox) slot(name budget.EventName, c *budget.Charge) (slot *seenSlot, mark uint32) {
	hash := maphash.Comparable(seed, c.Standing.Allowance)
	for _, text := range [...]string{string(name), c.Limit.Budget, c.Limit.Name, c.Key} {
		hash = hash*31 + maphash.String(seed, text)
	}
	return &in.seen[hash%uint64(len(in.seen))], uint32(hash >> 32)
}

// falseAlarm is a sighting that was not told. It may be made again once the
// counter has used againAt, or at once if that is 0.
type falseAlarm struct {
	name    budget.EventName
	charge  *budget.Charge
	againAt budget.Amount
}

func (in *inbox) forget(alarm falseAlarm) {
	slot, _ := in.slot(alarm.name, alarm.charge)
	if slot.againAt.Store(int64(alarm.againAt)); alarm.againAt == 0 {
		slot.mark.Store(0)
	}
}

// windowEnd returns until when something seen at the given time is not told again.
func windowEnd(w *budget.Window, at budget.Micros) budget.Micros {
	switch {
	case w.Calendar():
		return w.Span(at).Expires
	case w.Rolling() || w.Concurrent():
		return at + max(w.Length(at), shortestWindow)
	}
	return at + longestWindow
}

func (in *inbox) add(g group, s *sighting) {
	in.pilesMu.Lock()
	defer in.pilesMu.Unlock()
	in.pileLocked(g).add(s)
}

func (in *inbox) pileLocked(g group) *pile {
	p := in.piles[g]
	if p == nil {
		if in.piles == nil {
			in.piles = map[group]*pile{}
		}
		p = &pile{group: g}
		in.piles[g] = p
	}
	return p
}

// take returns the piles that have been gathered for long enough, or all.
func (in *inbox) take(now time.Time, all bool) (ripe gathered) {
	in.pilesMu.Lock()
	defer in.pilesMu.Unlock()
	for g, p := range in.piles {
		if p.first.IsZero() {
			p.first = now
		}
		if p.grew {
			p.last, p.grew = now, false
		}
		if all || now.Sub(p.last) >= gatherQuiet || now.Sub(p.first) >= gatherLongest {
			ripe = append(ripe, p)
			delete(in.piles, g)
		}
	}
	// By name, nearly_spent comes before refusing.
	slices.SortFunc(ripe, func(a, b *pile) int { return slices.Compare(a.group.path(), b.group.path()) })
	return ripe
}

func (g group) path() []string {
	return []string{string(g.Event), g.Budget, g.Limit, strconv.FormatBool(g.Listed)}
}

func (in *inbox) takeFailure() error {
	if err := in.failure.Swap(nil); err != nil {
		return *err
	}
	return nil
}
