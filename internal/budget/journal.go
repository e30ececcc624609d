package budget

import "time"

const (
	// JournalCap is the most entries that a journal holds. At the cap, charges
	// that were given back are dropped first, and then the oldest entries.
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

	// The rest is for charges, but a gap has Cost and Outcome too.
	Origin, Size, RequestID string
	Cost                    Amount
	Outcome                 Outcome
	Status                  int
	Details                 Details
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

// Line is the part of an entry that concerns one counter.
type Line struct {
	Limit, Key, Revealed string
	Amount               Amount
}

// Entry returns the request's journal entry, with its lines appended to lines.
func (r *Request) Entry(s Settlement, lines []Line) Entry {
	for i := range r.Charges {
		c := &r.Charges[i]
		lines = append(lines, Line{Limit: c.Limit.Name, Key: c.Key, Revealed: c.Revealed, Amount: c.Cost})
	}
	size := r.Size
	if s.Size != "" {
		size = s.Size
	}
	return Entry{
		At: r.At, Action: ActionCharge, Budget: r.Budget, Lines: lines,
		Origin: r.Origin, Size: size, RequestID: r.ID, Cost: r.Cost(), Outcome: s.Outcome, Status: s.Status,
	}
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

// JournalQuery selects a page of the journal.
type JournalQuery struct {
	Budget string // empty for all
	Since  Micros
	After  string // the cursor that the previous page returned
	Count  int
	// Limit and Key, if set, select the entries that have a line with them.
	Limit, Key string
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
