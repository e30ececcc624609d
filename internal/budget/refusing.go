package budget

import (
	"cmp"
	"slices"
)

// RefusingFor is how long after its last refusal a counter can count as refusing.
const RefusingFor = 3600 * Second

// Refused is the last request that a counter refused. The zero value is none.
type Refused struct {
	At   Micros
	Cost Amount
}

// Refused returns what a store should remember of a charge that was judged at
// the given time, and false if that is nothing: the charge was not refused, or
// costs more than the whole limit.
func (c *Charge) Refused(at Micros) (Refused, bool) {
	return Refused{At: at, Cost: c.Cost}, c.Refuses() && c.Standing.Verdict != TooCostly
}

// Recent reports whether the refusal is within RefusingFor of a wall time.
func (r Refused) Recent(now Micros) bool { return r.At != 0 && max(now-r.At, r.At-now) < RefusingFor }

// refusedKeys is how many refused keys RecentRefusals is sure to remember.
const refusedKeys = 1000

// RecentRefusals holds the last refusal of each of a limit's keys that were
// refused most recently. The zero value is ready for use, by one goroutine at a time.
type RecentRefusals struct{ newer, older map[string]refusedKey }

type refusedKey struct {
	Refused
	revealed string
}

// Note remembers that a key was refused.
func (r *RecentRefusals) Note(key, revealed string, refused Refused) {
	if len(r.newer) >= refusedKeys {
		clear(r.older)
		r.newer, r.older = r.older, r.newer
	}
	if r.newer == nil {
		r.newer = map[string]refusedKey{}
	}
	delete(r.older, key)
	r.newer[key] = refusedKey{refused, revealed}
}

// Last returns the last refusal of a key.
func (r *RecentRefusals) Last(key string) Refused {
	if last, ok := r.newer[key]; ok {
		return last.Refused
	}
	return r.older[key].Refused
}

// Keys yields each key that is remembered, with its revealed form.
func (r *RecentRefusals) Keys(yield func(key, revealed string) bool) {
	for _, keys := range [...]map[string]refusedKey{r.newer, r.older} {
		for key, last := range keys {
			if !yield(key, last.revealed) {
				return
			}
		}
	}
}

// AddRefusing lists a shared limit if its counter is refusing.
func (s *State) AddRefusing(l *Limit, stored *StoredCounter, now Instant) {
	if c := stored.Counter(l, nil, now); c.RefusedAt != 0 {
		s.Refusing = append(s.Refusing, Refusing{Limit: l.Name, At: c.RefusedAt, Until: c.Standing.ResetsAt})
		slices.SortFunc(s.Refusing, func(a, b Refusing) int { return cmp.Compare(a.Limit, b.Limit) })
	}
}

// CountRefusals counts a request in the rows of history that hour returns, as
// Store.NoteRefusal says.
func (r *Request) CountRefusals(hour func(limit string) *Hour) {
	for i := range r.Charges {
		switch c := &r.Charges[i]; {
		case c.Refuses():
			hour(c.Limit.Name).Refused++
		case c.Standing.Verdict != Fits:
			hour(c.Limit.Name).ShadowRefused++
		}
	}
	if r.Refusal() == nil && r.ShadowRefusal() != nil {
		hour("").ShadowRefused++
	} else {
		hour("").Refused++
	}
}
