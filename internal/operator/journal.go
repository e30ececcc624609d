package operator

import (
	"cmp"
	"context"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Entry is a charge, spending that went around the gateway, a gap that a crash
// left, or something that an operator did.
type Entry struct {
	Time   time.Time     `json:"time"`
	Budget string        `json:"budget"`
	Action budget.Action `json:"action"`
	// Origin is the caller's own, whether or not it is listed.
	Origin string `json:"origin"`
	Keys   []Line `json:"keys"`
	Size   string `json:"size"`
	// Cost is a charge's cost in its first priced limit, or else in its first;
	// the amount that was granted or set; or the use that a reset cleared.
	Cost    budget.Amount  `json:"cost"`
	Unit    string         `json:"unit,omitempty"`
	Outcome budget.Outcome `json:"outcome"`
	// Status is the upstream's, or 0 if it gave none.
	Status    int    `json:"status"`
	RequestID string `json:"request_id"`
	// Details may hold a batch id, which is all that anyone needs to use a stamp.
	Details map[string]string `json:"details,omitempty"`
}

// Line is the part of an entry that concerns one counter.
type Line struct {
	Limit string `json:"limit"`
	KeyAmount
}

// HasCost is false for an entry that is not about an amount.
func (e Entry) HasCost() bool {
	return e.Action != budget.ActionPause && e.Action != budget.ActionResume && e.Action != budget.ActionUnset
}

// Journal is a page of entries, the latest first.
type Journal struct {
	Entries []Entry `json:"entries"`
	Next    string  `json:"next,omitempty"`
}

// Journal returns a page of the journal, of one action unless that is empty. It also
// answers for a budget that has left the config, so that a rename does not hide the evidence.
func (c *Console) Journal(ctx context.Context, store budget.Store, q budget.JournalQuery, action budget.Action) (*Journal, error) {
	q.Count = cmp.Or(q.Count, DefaultPage)
	read := store.Journal
	if action != "" {
		read = func(ctx context.Context, q budget.JournalQuery) ([]budget.Entry, string, error) {
			return entriesWith(ctx, store, q, action)
		}
	}
	entries, next, err := read(ctx, q)
	if err != nil {
		return nil, err
	}
	if _, err := c.budgetOrAll(q.Budget); err != nil && len(entries) == 0 && q.After == "" && next == "" {
		return nil, err
	}
	return &Journal{Entries: c.entriesOf(entries), Next: next}, nil
}

// entriesWith is Store.Journal for the entries of one action.
func entriesWith(ctx context.Context, store budget.Store, q budget.JournalQuery, action budget.Action) (found []budget.Entry, next string, _ error) {
	wanted := q.Count
	for q.Count = 5 * DefaultPage; ; {
		entries, next, err := store.Journal(ctx, q)
		if err != nil {
			return nil, "", err
		}
		var places []int
		for i := range entries {
			if entries[i].Action == action {
				places = append(places, i)
			}
		}
		// A cursor only ever points to the end of a page, so this one is read again, shorter.
		if room := wanted - len(found); len(places) > room {
			q.Count = places[room]
			continue
		}
		for _, i := range places {
			found = append(found, entries[i])
		}
		if q.After = next; next == "" || len(found) == wanted {
			return found, next, nil
		}
	}
}

func (c *Console) entriesOf(entries []budget.Entry) []Entry {
	shown := make([]Entry, len(entries))
	for i := range entries {
		shown[i] = c.entryOf(&entries[i])
	}
	return shown
}

func (c *Console) entryOf(e *budget.Entry) Entry {
	entry := Entry{
		Time: e.At.Time(), Budget: e.Budget, Action: e.Action, Origin: e.Origin, Keys: make([]Line, len(e.Lines)),
		Size: e.Size, Cost: e.Cost, Outcome: e.Outcome, Status: e.Status, RequestID: e.RequestID,
	}
	priced := false
	for i, line := range e.Lines {
		l := c.limit(e.Budget, line.Limit)
		entry.Keys[i] = Line{line.Limit, KeyAmount{callerKeyOf(l, line.Key, line.Revealed), line.Amount}}
		if l != nil && !priced && (i == 0 || l.Priced) {
			entry.Unit, priced = l.Unit, l.Priced
		}
		if e.Action == budget.ActionGrant || e.Action == budget.ActionReset || e.Action == budget.ActionSet {
			entry.Cost = line.Amount
		}
	}
	if e.Action == budget.ActionOutside {
		entry.Unit = walletUnit(c.byName[e.Budget])
	}
	if len(e.Details) > 0 {
		entry.Details = make(map[string]string, len(e.Details))
	}
	for _, detail := range e.Details {
		entry.Details[detail.Name] = detail.Value
	}
	return entry
}
