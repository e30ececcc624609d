// Package budget is the domain: amounts, windows, limits, charges, and the
// contract of a store. It knows nothing of Caddy, HTTP or Swarm.
package budget

import (
	"context"
	"errors"
	"io"
	"time"
)

// Patience is how long a store may take before it gives up with ErrUnavailable.
const Patience = 1500 * time.Millisecond

var (
	// ErrUnavailable is wrapped by every error that means the store cannot be used now.
	ErrUnavailable = errors.New("the ledger is unavailable")
	// ErrPaused refuses a request to a budget that the operator has paused.
	ErrPaused = errors.New("the budget is paused")
	// ErrBadCursor refuses a page cursor that the store did not issue.
	ErrBadCursor = errors.New("the page cursor is not valid")
)

// Store keeps the counters, and the record of what happened to them. It is safe
// for concurrent use. A store that is down fails within Patience, and recovers
// by itself.
type Store interface {
	// Configure puts limits in force. Use is carried over where a window has
	// changed, and live counters that no limit claims are logged and kept. A
	// store that is down does all this when it is back. A limit that was never
	// configured can be charged all the same.
	Configure(limits []*Limit, retain time.Duration)
	// Hasher returns the hasher for keys. Its secret lasts as long as the ledger.
	Hasher(ctx context.Context) (*Hasher, error)

	// Reserve judges every charge and fills in its Standing. If one refuses, it
	// changes nothing and returns nil. Otherwise it makes them all, durably. A
	// charge to a PerRequest limit has no counter, but is recorded like the rest.
	// The store keeps r until the reservation is settled, and not past a refusal.
	Reserve(ctx context.Context, r *Request) (Reservation, error)
	// NoteRefusal counts a request that was refused, or that a shadow limit
	// would have refused, in the history and in State. One in which every charge
	// fits, as under a pause, counts as refused by the budget. It never blocks.
	NoteRefusal(r *Request)
	// Peek is Reserve without the charging, and without regard to a pause.
	Peek(ctx context.Context, r *Request, freshness Freshness) error
	// State tells what troubles a budget. It is cheap, and may be a second old.
	State(ctx context.Context, budget string) (State, error)

	// Grant gives a counter c.Cost more room, for as long as a charge made now
	// would count. It fills in c.Standing. A grant with the id of an earlier one
	// in the same budget changes nothing, and reports false. An empty id never
	// repeats. Grant and Reset fail as Limit.NeedUse does.
	Grant(ctx context.Context, c *Charge, id string) (granted bool, err error)
	// SetAmount gives one counter an amount that wins over the config's, or with
	// nil returns it to the config. Whatever judges a charge to that counter from
	// then on replaces the charge's Amount, as Charge.SetAmount does. An amount of 0
	// blocks the key, grants and all. It fills in c.Standing, and c.Amount must be the config's.
	SetAmount(ctx context.Context, c *Charge, amount *Amount) error
	// SetAmounts returns what SetAmount has put in force for each limit, by key.
	SetAmounts(ctx context.Context, limits []*Limit) ([]map[string]Amount, error)
	// Reset clears a counter's use, also what it inherited (see Cleared), and keeps
	// its grants. It fills in c.Standing.
	// It also ends StoredCounter.LostUntil: for that key, or with no key for the whole limit.
	Reset(ctx context.Context, c *Charge) error
	// SetPaused stops or resumes all spending in a budget.
	SetPaused(ctx context.Context, budget string, paused bool) error

	// Counters returns a page of one limit's live counters.
	Counters(ctx context.Context, q CounterQuery) ([]Counter, error)
	// Summary returns the store's totals for limits.
	Summary(ctx context.Context, limits []*Limit) (Summary, error)
	// Journal returns entries, the last written first, and a cursor if there may
	// be more. Requests in flight come first of all, as Pending.
	Journal(ctx context.Context, q JournalQuery) (entries []Entry, next string, err error)
	// History returns the hours of a budget, or of all, from the one that holds
	// since. They are sorted by start, budget and limit.
	History(ctx context.Context, budget string, since Micros) ([]Hour, error)
	// Report returns what each key spent, whatever the journal has dropped. Rows
	// are sorted by day, if that is asked for, and then by key.
	Report(ctx context.Context, q ReportQuery) ([]ReportRow, error)
	// Record journals, durably, an entry that charges no limit. An At of 0 is filled in.
	Record(ctx context.Context, e *Entry) error
	// Confirm makes an Uncertain entry, as Journal returned it, Kept, and adds details
	// to it. It does nothing if the journal has no such entry any more.
	Confirm(ctx context.Context, e *Entry, details Details) error

	// Memo returns the text kept under a name in a budget, or "". Memos are how
	// gateways agree, across restarts and a fleet, on what has been done already.
	Memo(ctx context.Context, budget, name string) (string, error)
	// SwapMemo durably replaces a memo if it still holds old, and reports whether
	// it did. The text "" deletes it. It lasts for keep, or with 0 until replaced.
	SwapMemo(ctx context.Context, budget, name, old, text string, keep time.Duration) (bool, error)

	// Backup writes a consistent copy of the ledger, or returns errors.ErrUnsupported.
	Backup(ctx context.Context, w io.Writer) error

	// Close forfeits nothing, but leaves reservations that are still open Uncertain.
	Close() error
}

// Reservation is a charge whose outcome is not known yet. If it is never
// settled, it stays charged. Its methods are called one at a time, and Settle
// last: a store may use the same Reservation for another request afterwards.
type Reservation interface {
	// Settle applies each charge's Final and Move to the window that the charge
	// was made in, and is called once. When it returns, room that was given back
	// is usable, and each charge's Key, Cost and Standing say how it ended,
	// except that a Refunded request keeps its costs for the record. A charge to
	// a concurrent limit is freed, whatever its Final. If the store is closed, or
	// is down and cannot write a change of cost yet, it returns ErrUnavailable.
	Settle(ctx context.Context, s Settlement) error
	// Renew makes the charges to rolling windows count as if they were made now,
	// durably, for a request that the upstream does not have yet. If one has
	// expired meanwhile and its counter has no room now, it changes nothing, fills
	// in that charge's Standing, and reports false.
	Renew(ctx context.Context) (fits bool, err error)
	// Grow durably adds to the Cost of the request's charge with that index: as
	// much of more as its counter has room for, which it returns. A limit in
	// shadow has room for all of it. What is added counts in the window that holds
	// now, and is the first to be given back.
	Grow(ctx context.Context, charge int, more Amount) (Amount, error)
}

// GrantMemo returns the name of the memo that records a grant's id, for good.
func GrantMemo(id string) string { return "grant id " + id }

// Freshness says how old an answer may be.
type Freshness uint8

// The degrees of freshness. Recent lets a store answer from what it saw within
// the last second, so that a flood of refusals does not reach it.
const (
	Current Freshness = iota
	Recent
)

// State is what troubles a budget.
type State struct {
	Paused bool
	// Refusing holds the shared limits that refused a request within RefusingFor,
	// and would refuse it again now, sorted by name. A request that costs more
	// than the whole limit does not count, but one to a limit of 0 does.
	Refusing []Refusing
}

// Refusing is a shared limit and the time of its last refusal.
type Refusing struct {
	Limit string
	At    Micros
	// Until is when the refused request will fit, or 0 if waiting will not help.
	Until Micros
}

// Counter is a counter that is live, in the sense of StoredCounter.Live.
type Counter struct {
	Key, Revealed string
	Standing      Standing
	// RefusedAt is when the counter last refused a request, if it is refusing in
	// the sense of State. Standing is then its verdict on that request.
	RefusedAt Micros
}

// Summary is a store's totals.
type Summary struct {
	Now, Created Micros
	Limits       []LimitSummary // in the order asked for
}

// LimitSummary is the totals of one limit.
type LimitSummary struct {
	// Keys is the number of live counters.
	Keys int
	// Spent is all that was ever kept or is uncertain under this budget and limit name.
	Spent Amount
}
