package operator

import (
	"cmp"
	"context"
	"regexp"
	"strings"
	"time"

	"github.com/prometheus/common/model"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Entry is a charge, a gap that a crash left, or something that an operator did.
type Entry struct {
	Time   time.Time     `json:"time"`
	Budget string        `json:"budget"`
	Action budget.Action `json:"action"`
	// Origin is the caller's own, whether or not it is listed.
	Origin string `json:"origin"`
	Keys   []Line `json:"keys"`
	Size   string `json:"size"`
	// Cost is a charge's cost in its first priced limit, or else in its first;
	// the amount of a grant; or the use that a reset cleared.
	Cost    budget.Amount  `json:"cost"`
	Unit    string         `json:"unit,omitempty"`
	Outcome budget.Outcome `json:"outcome"`
	// Status is the upstream's, or 0 if it gave none.
	Status    int    `json:"status"`
	RequestID string `json:"request_id"`
}

// Line is the part of an entry that concerns one counter.
type Line struct {
	Limit string `json:"limit"`
	KeyAmount
}

// Name returns the key as a person best knows it.
func (k KeyAmount) Name() string { return cmp.Or(k.Revealed, k.Key) }

// Journal is a page of entries, the latest first.
type Journal struct {
	Entries []Entry `json:"entries"`
	Next    string  `json:"next,omitempty"`
}

// Journal returns a page of the journal. It also answers for a budget that has
// left the config, so that a rename does not hide the evidence.
func (c *Console) Journal(ctx context.Context, store budget.Store, q budget.JournalQuery) (*Journal, error) {
	q.Count = cmp.Or(q.Count, DefaultPage)
	entries, next, err := store.Journal(ctx, q)
	if err != nil {
		return nil, err
	}
	if _, err := c.budgetOrAll(q.Budget); err != nil && len(entries) == 0 && q.After == "" && next == "" {
		return nil, err
	}
	journal := &Journal{Entries: make([]Entry, len(entries)), Next: next}
	for i := range entries {
		journal.Entries[i] = c.entryOf(&entries[i])
	}
	return journal, nil
}

func (c *Console) entryOf(e *budget.Entry) Entry {
	entry := Entry{
		Time: e.At.Time(), Budget: e.Budget, Action: e.Action, Origin: e.Origin, Keys: make([]Line, len(e.Lines)),
		Size: e.Size, Cost: e.Cost, Outcome: e.Outcome, Status: e.Status, RequestID: e.RequestID,
	}
	priced := false
	for i, line := range e.Lines {
		entry.Keys[i] = Line{line.Limit, KeyAmount{Key: line.Key, Amount: line.Amount}}
		if line.Revealed != line.Key {
			entry.Keys[i].Revealed = line.Revealed
		}
		if l := c.limit(e.Budget, line.Limit); l != nil && !priced && (i == 0 || l.Priced) {
			entry.Unit, priced = l.Unit, l.Priced
		}
		if e.Action == budget.ActionGrant || e.Action == budget.ActionReset {
			entry.Cost = line.Amount
		}
	}
	return entry
}

// limit returns the limit in force under these names, or nil.
func (c *Console) limit(budgetName, name string) *budget.Limit {
	for _, b := range c.budgets {
		if b.Name == budgetName {
			return b.Limit(name)
		}
	}
	return nil
}

// Hour is what happened to one limit in one hour. With an empty Limit it is
// about the whole budget, and Spent counts requests.
type Hour struct {
	Hour          time.Time     `json:"hour"`
	Budget        string        `json:"budget"`
	Limit         string        `json:"limit"`
	Spent         budget.Amount `json:"spent"`
	Unit          string        `json:"unit,omitempty"`
	Refused       int64         `json:"refused"`
	ShadowRefused int64         `json:"shadow_refused"`
}

// History is the hours in which something happened, the earliest first.
type History struct {
	Hours []Hour `json:"hours"`
}

// History returns the hours of one budget, which may have left the config, or
// of all for an empty name.
func (c *Console) History(ctx context.Context, store budget.Store, name string, since budget.Micros) (*History, error) {
	hours, err := store.History(ctx, name, since)
	if err != nil {
		return nil, err
	}
	if _, err := c.budgetOrAll(name); err != nil && len(hours) == 0 {
		return nil, err
	}
	history := &History{Hours: make([]Hour, len(hours))}
	for i, h := range hours {
		history.Hours[i] = Hour{
			Hour: h.Start.Time(), Budget: h.Budget, Limit: h.Limit, Spent: h.Spent, Refused: h.Refused, ShadowRefused: h.ShadowRefused,
		}
		if l := c.limit(h.Budget, h.Limit); l != nil {
			history.Hours[i].Unit = l.Unit
		}
	}
	return history, nil
}

var (
	// lostPlus finds the "+" of a time's offset, which a query string turns into a space.
	lostPlus = regexp.MustCompile(`(:\d\d(?:\.\d+)?) +\+?(\d\d:?\d\d)$`)
	layouts  = []string{
		time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly,
	}
)

// parseSince reads a time, a date, or a duration before now. Without an offset
// they are in UTC. Empty text is the beginning of the record.
func parseSince(text string, now time.Time) (budget.Micros, error) {
	if text == "" {
		return 0, nil
	}
	stamp := lostPlus.ReplaceAllString(strings.TrimSuffix(strings.ToUpper(text), " UTC"), "$1+$2")
	stamp = strings.Replace(stamp, " ", "T", 1)
	for _, layout := range layouts {
		if at, err := time.Parse(layout, stamp); err == nil {
			return max(budget.MicrosOf(at), 0), nil
		}
	}
	span := strings.TrimPrefix(strings.ToLower(strings.ReplaceAll(text, " ", "")), "-")
	ago, err := time.ParseDuration(span) // knows fractions
	if err != nil {
		var long model.Duration // knows days and weeks
		long, err = model.ParseDuration(span)
		ago = time.Duration(long)
	}
	if err != nil {
		return 0, invalid("since %q is not a time; write it like 2027-01-02T15:04:05Z, 2027-01-02, 90m or 7d", budget.Clip(text, 100))
	}
	return max(budget.MicrosOf(now.Add(-ago)), 0), nil
}
