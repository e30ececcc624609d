package budget

import (
	"cmp"
	"slices"
)

// Slot is use, or granted room, that ends at one time. A counter is a list of slots.
//
// A slot counts while the wall clock is before Expires and the running clock is
// before Fades, and is deleted only when it has faded. So a wall clock that is
// set forward and corrected erases nothing, and one that is set back neither
// returns room nor holds it for longer than a window.
type Slot struct {
	Born    Micros // running time; names the slot within its counter
	Expires Micros // wall time
	Fades   Micros // running time
	Used    Amount // negative for a grant
	Held    Amount // the part of Used whose requests are still in flight
	Member  uint64 // see Charge.Member
}

// Empty reports whether a store may drop the slot.
func (s *Slot) Empty() bool { return s.Used == 0 && s.Member != Cleared }

// Counts reports whether the slot is in force.
func (s *Slot) Counts(now Instant) bool { return now.Wall < s.Expires && now.Running < s.Fades }

// Ends returns the wall time at which the slot stops counting.
func (s *Slot) Ends(now Instant) Micros { return min(s.Expires, now.Wall+s.Fades-now.Running) }

// Verdict says whether a counter has room for a cost.
type Verdict uint8

// The verdicts, from the mildest.
const (
	Fits      Verdict = iota
	Exhausted         // the room is used up
	TooCostly         // it costs more than the whole limit
	Denied            // the limit is 0
)

// Standing is the state of a counter, and its verdict on one cost.
type Standing struct {
	Allowance Amount // the limit's amount, plus grants
	Used      Amount
	// ResetsAt is when the cost will fit if it does not now, and otherwise when
	// room next returns. It is 0 if time alone brings neither.
	ResetsAt Micros
	Verdict  Verdict
	// InFlight says that the cost would fit if the requests in flight were given back.
	InFlight bool
	// Lost says that the counter counts as used up because a repair may have lost some of its use.
	Lost bool
}

// Remaining returns the room that is left, which is Unlimited if the limit is.
func (s Standing) Remaining() Amount { return s.Allowance.Minus(s.Used) }

// Judge decides whether a counter of the given amount has room for cost. A cost
// of 0 is one that is not known yet, and needs some room.
func Judge(slots []Slot, window *Window, amount, cost Amount, now Instant) Standing {
	s := Standing{Allowance: amount}
	var held Amount
	for i := range slots {
		slot := &slots[i]
		switch {
		case !slot.Counts(now) || slot.Used == 0:
		case slot.Used > 0:
			s.Used, held = s.Used.Plus(slot.Used), held.Plus(slot.Held)
			if ends := slot.Ends(now); s.ResetsAt == 0 || ends < s.ResetsAt {
				s.ResetsAt = ends
			}
		case amount != Unlimited:
			s.Allowance = s.Allowance.Plus(-slot.Used)
		}
	}
	if amount == 0 || !window.Resets() {
		s.ResetsAt = 0
	} else if s.ResetsAt == 0 && window.Calendar() {
		s.ResetsAt = window.Span(now.Wall).Expires
	}
	prepaid := amount == 0 // a balance that is too low has run out, however little was granted so far
	if !window.Resets() {
		amount = s.Allowance // its grants last as long as its amount does
	}

	need := max(cost, 1)
	switch {
	case cost < TooMuch && need <= s.Remaining():
	case cost < TooMuch && need <= s.Allowance.Minus(s.Used.Minus(held)):
		s.Verdict, s.InFlight = Exhausted, true
	case amount == 0:
		s.Verdict = Denied
	case need > amount && !prepaid || cost >= TooMuch:
		s.Verdict = TooCostly
	default:
		s.Verdict = Exhausted
	}
	if s.Verdict != Fits {
		if s.ResetsAt = 0; s.Verdict == Exhausted && need <= amount && window.Resets() {
			s.ResetsAt = fitsAt(slots, s, need, now)
		}
	}
	return s
}

// longerThan reports whether s makes a caller wait longer than other does.
func (s Standing) longerThan(other Standing) bool {
	switch {
	case s.Verdict != other.Verdict:
		return s.Verdict > other.Verdict
	case s.InFlight != other.InFlight:
		return other.InFlight
	}
	return cmp.Or(s.ResetsAt, Never) > cmp.Or(other.ResetsAt, Never)
}

// fitsAt returns the time from which need always fits, if nothing more is spent.
func fitsAt(slots []Slot, s Standing, need Amount, now Instant) Micros {
	byEnd := func(a, b Slot) int { return cmp.Compare(a.Ends(now), b.Ends(now)) }
	if !slices.IsSortedFunc(slots, byEnd) {
		slots = slices.SortedFunc(slices.Values(slots), byEnd)
	}
	var at Micros
	for i := range slots {
		slot := &slots[i]
		if !slot.Counts(now) {
			continue
		}
		if need > s.Remaining() {
			at = slot.Ends(now)
		}
		if slot.Used < 0 {
			s.Allowance = s.Allowance.Minus(-slot.Used)
		} else {
			s.Used = s.Used.Minus(slot.Used)
		}
	}
	return at
}
