package meter

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// MaxCallers is how many origins, and how many keys, are counted in a budget each day.
const MaxCallers = 1000

const day = 86400 * budget.Second

// Refused is how often one caller was refused for one reason.
type Refused struct {
	// By is the limit that refused, and is empty for a pause or any other reason.
	By, Size string
	// Count is never too high, and is too low by at most Refusals.Margin.
	Count int64
	Last  budget.Micros
	// Origin, and the counter that Limit and Key name, are those of the last request.
	Origin, Limit, Key, Revealed string
}

// Refusals is the callers that were refused today and yesterday, in UTC. A flood
// may vary its origin or its address, so each request is counted under both.
type Refusals struct {
	// Origins leaves out requests that only a hashed key tells apart. Keys has hashed keys only.
	Origins, Keys []Refused
	// Margin is at most one in MaxCallers of all refusals, and 0 with fewer callers than that.
	Margin int64
}

// NoteRefusal counts a request that was refused, or that a limit in shadow would have.
func (a *Activity) NoteRefusal(r *budget.Request) {
	refused := Refused{Size: r.Size, Last: r.At, Origin: r.Origin}
	reason := cmp.Or(r.Refusal(), r.ShadowRefusal())
	var byOrigin, byKey *budget.Charge
	for i := range r.Charges {
		switch c := &r.Charges[i]; {
		case c.Limit.Hashed() && (byKey == nil || c == reason):
			byKey = c
		case !c.Limit.Hashed() && c.Limit.Keeps(budget.ByOrigin) && (byOrigin == nil || c == reason):
			byOrigin = c
		}
	}
	if reason != nil {
		refused.By = reason.Limit.Name
	}

	log := &a.refusals
	log.mu.Lock()
	defer log.mu.Unlock()
	log.advanceLocked(r.At)
	if byOrigin != nil || byKey == nil {
		log.today.origins.add(r.Origin, refused.in(byOrigin))
	}
	if byKey != nil {
		log.today.keys.add(byKey.Key, refused.in(byKey))
	}
}

func (r Refused) in(c *budget.Charge) Refused {
	if c != nil {
		r.Limit, r.Key, r.Revealed = c.Limit.Name, c.Key, c.Revealed
	}
	return r
}

// Refusals returns the callers that were refused, in no order.
func (a *Activity) Refusals(now budget.Micros) Refusals {
	log := &a.refusals
	log.mu.Lock()
	defer log.mu.Unlock()
	log.advanceLocked(now)
	before, today := &log.yesterday, &log.today
	return Refusals{
		Origins: before.origins.plus(today.origins), Keys: before.keys.plus(today.keys),
		Margin: max(before.origins.margin+today.origins.margin, before.keys.margin+today.keys.margin),
	}
}

type refusalLog struct {
	mu               sync.Mutex
	date             budget.Micros // of today, in days
	today, yesterday refusalDay
}

type refusalDay struct{ origins, keys frequent }

func (l *refusalLog) advanceLocked(now budget.Micros) {
	date := now / day
	if date == l.date || date == l.date-1 { // a request from just before midnight may come late
		return
	}
	if l.yesterday = (refusalDay{}); date == l.date+1 {
		l.yesterday = l.today
	}
	l.today, l.date = refusalDay{}, date
}

// frequent finds the most frequent of any number of callers in bounded memory,
// by the method of Misra and Gries: a caller for whom there is no place takes
// one off every count.
type frequent struct {
	counts map[refusedID]Refused
	margin int64
}

type refusedID struct{ caller, by, size string }

func (f *frequent) add(caller string, r Refused) {
	if f.counts == nil {
		f.counts = map[refusedID]Refused{}
	}
	id := refusedID{caller, r.By, r.Size}
	if r.Count = f.counts[id].Count + 1; r.Count > 1 || len(f.counts) < MaxCallers {
		f.counts[id] = r
		return
	}
	f.margin++
	for id, other := range f.counts {
		if other.Count--; other.Count == 0 {
			delete(f.counts, id)
		} else {
			f.counts[id] = other
		}
	}
}

func (f frequent) plus(later frequent) []Refused {
	sum := make(map[refusedID]Refused, len(f.counts))
	maps.Copy(sum, f.counts)
	for id, r := range later.counts {
		r.Count += sum[id].Count
		sum[id] = r
	}
	return slices.Collect(maps.Values(sum))
}
