package budget

import (
	"cmp"
	"slices"
)

// CountRefusal does what Store.NoteRefusal says. It counts in the rows that hour
// returns, and passes each shared limit that refused to refusing.
func (r *Request) CountRefusal(hour func(limit string) *Hour, refusing func(limit string)) {
	for i := range r.Charges {
		switch c := &r.Charges[i]; {
		case c.Refuses():
			hour(c.Limit.Name).Refused++
			if c.Limit.Shared() {
				refusing(c.Limit.Name)
			}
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

// AddRefusal lists a limit that has admitted nothing since it refused at the
// given time, unless that is too long ago.
func (s *State) AddRefusal(limit string, at, now Micros) {
	if at != 0 && max(now-at, at-now) < RefusingFor {
		s.Refusing = append(s.Refusing, Refusing{Limit: limit, At: at})
		slices.SortFunc(s.Refusing, func(a, b Refusing) int { return cmp.Compare(a.Limit, b.Limit) })
	}
}

// SortHours puts hours in the order that Store.History promises.
func SortHours(hours []Hour) {
	slices.SortFunc(hours, func(a, b Hour) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.Budget, b.Budget), cmp.Compare(a.Limit, b.Limit))
	})
}
