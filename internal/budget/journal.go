package budget

import (
	"cmp"
	"slices"
	"time"
)

const (
	// JournalCap is the most charges that one budget's journal holds. At the cap,
	// those that were given back are dropped first, and then the oldest. It holds
	// as many other entries again, which no number of charges pushes out.
	JournalCap = 500_000
	// DefaultRetain is how long journal and history are kept unless configured.
	DefaultRetain = 90 * 24 * time.Hour
)

// Action says what a journal entry records.
type Action string

// The actions. ActionGap is room that a crash forfeited: it was written ahead
// of use, and how much of it was used is not known.
const (
	ActionCharge Action = "charge"
	ActionGap    Action = "gap"
	ActionGrant  Action = "grant"
	ActionReset  Action = "reset"
	ActionPause  Action = "pause"
	ActionResume Action = "resume"
	ActionSet    Action = "set"
	ActionUnset  Action = "unset"
	// ActionOutside is spending that went around the gateway.
	ActionOutside Action = "outside"
)

// Entry is one line of the journal.
type Entry struct {
	At     Micros
	Action Action
	Budget string
	// Lines holds what each limit was charged in the end; for an entry that is
	// Refunded, what was given back; for a grant, its amount; for a reset, the
	// use that it cleared.
	Lines []Line

	// The rest is mostly for charges. Cost is what the request cost in the end,
	// and so is 0 if it was Refunded.
	Origin, Size, RequestID string
	Cost                    Amount
	Outcome                 Outcome
	Status                  int
	Details                 Details
}

// Shelf is a part of a budget's journal that is trimmed by itself. The numbers
// are part of the ledger's format.
type Shelf uint8

// The shelves.
const (
	ShelfCharges Shelf = iota
	ShelfRefunds
	ShelfActions // all but charges
	Shelves      // how many there are
)

// Shelf returns where the entry is kept.
func (e *Entry) Shelf() Shelf {
	switch {
	case e.Action != ActionCharge:
		return ShelfActions
	case e.Outcome == Refunded:
		return ShelfRefunds
	}
	return ShelfCharges
}

// OverCap returns the shelf whose oldest entries must go next, given how many
// entries each shelf of a budget holds. It reports false if none must.
func OverCap(held [Shelves]int64) (Shelf, bool) {
	switch {
	case held[ShelfCharges]+held[ShelfRefunds] <= JournalCap:
		return ShelfActions, held[ShelfActions] > JournalCap
	case held[ShelfRefunds] > 0:
		return ShelfRefunds, true
	}
	return ShelfCharges, true
}

// Confirm does to e what Store.Confirm says, if e is the uncertain entry that
// was asked for, and reports whether it is.
func (e *Entry) Confirm(asked *Entry, details Details) bool {
	same := e.Outcome == Uncertain && e.At == asked.At && e.RequestID == asked.RequestID && slices.Equal(e.Lines, asked.Lines)
	if same {
		e.Outcome, e.Details = Kept, e.Details.With(details)
	}
	return same
}

// Detail is a named fact in a journal entry, such as the id of what was bought.
type Detail struct{ Name, Value string }

// Details holds at most one Detail of each name.
type Details []Detail

// Get returns the value of a detail, or "".
func (d Details) Get(name string) string {
	for _, detail := range d {
		if detail.Name == name {
			return detail.Value
		}
	}
	return ""
}

// With returns d and more, whose details replace those of the same name. It changes neither.
func (d Details) With(more Details) Details {
	if len(d) == 0 {
		return more
	}
	if len(more) == 0 {
		return d
	}
	all := append(make(Details, 0, len(d)+len(more)), d...)
	for _, detail := range more {
		if i := slices.IndexFunc(all, func(other Detail) bool { return other.Name == detail.Name }); i >= 0 {
			all[i] = detail
		} else {
			all = append(all, detail)
		}
	}
	return all
}

// Line is the part of an entry that concerns one counter.
type Line struct {
	Limit, Key, Revealed string
	Amount               Amount
}

// Entry returns the request's journal entry, with its lines appended to lines.
// A charge to a concurrent limit spends nothing, and has no line.
func (r *Request) Entry(s Settlement, lines []Line) Entry {
	for i := range r.Charges {
		if c := &r.Charges[i]; !c.Limit.Window.Concurrent() {
			lines = append(lines, Line{Limit: c.Limit.Name, Key: c.Key, Revealed: c.Revealed, Amount: c.Cost})
		}
	}
	e := Entry{
		At: r.At, Action: ActionCharge, Budget: r.Budget, Lines: lines, Origin: r.Origin, Size: cmp.Or(s.Size, r.Size),
		RequestID: r.ID, Outcome: s.Outcome, Status: s.Status, Details: r.Details.With(s.Details),
	}
	if s.Outcome != Refunded {
		e.Cost = r.Cost()
	}
	return e
}

// GrantEntry returns the journal entry of granting the charge's cost.
func (c *Charge) GrantEntry(at Micros, id string) Entry {
	e := c.Entry(at, ActionGrant, c.Cost)
	if id != "" {
		e.Details = Details{{Name: "id", Value: id}}
	}
	return e
}

// SetEntry returns the journal entry of Store.SetAmount.
func (c *Charge) SetEntry(at Micros, amount *Amount) Entry {
	if amount == nil {
		return c.Entry(at, ActionUnset, 0)
	}
	return c.Entry(at, ActionSet, *amount)
}

// Entry returns the journal entry of an action on the charge's counter.
func (c *Charge) Entry(at Micros, action Action, amount Amount) Entry {
	return Entry{At: at, Action: action, Budget: c.Limit.Budget, Lines: []Line{
		{Limit: c.Limit.Name, Key: c.Key, Revealed: c.Revealed, Amount: amount},
	}}
}

// PauseEntry returns the journal entry of pausing or resuming a budget.
func PauseEntry(at Micros, budget string, paused bool) Entry {
	if paused {
		return Entry{At: at, Action: ActionPause, Budget: budget}
	}
	return Entry{At: at, Action: ActionResume, Budget: budget}
}

// Hour is what happened to one limit in one hour. With an empty Limit it is
// about the whole budget, and Spent counts the requests that were kept.
type Hour struct {
	Start         Micros
	Budget, Limit string
	// Spent is what was kept or is uncertain, in the hour in which it was charged.
	Spent                  Amount
	Refused, ShadowRefused int64
}

// HourOf returns the start of the hour that holds at.
func HourOf(at Micros) Micros { return at - at%(3600*Second) }

// SortHours puts hours in the order that Store.History promises.
func SortHours(hours []Hour) {
	slices.SortFunc(hours, func(a, b Hour) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.Budget, b.Budget), cmp.Compare(a.Limit, b.Limit))
	})
}
