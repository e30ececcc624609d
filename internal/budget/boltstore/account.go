package boltstore

import (
	"context"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// book is what the ledger holds about one budget, beside its counters.
type book struct {
	memory   *memory
	name     string
	whole    *account // the account of the empty limit name
	accounts map[string]*account
	paused   bool
	memos    map[string]memo
	// filling holds the chunks that take the next entries.
	filling [budget.Shelves]*chunk
}

// account is the totals of one limit name, or of a whole budget.
type account struct {
	book    *book
	limit   string
	spent   budget.Amount
	refused budget.Refused // of a shared limit
	// inForce is the limit that has this name now, or nil.
	inForce *budget.Limit
	zone    *time.Location // nil is UTC
	days    []*openDay
	hours   map[budget.Micros]*hour
	dirty   bool
}

// hour is one row of history.
type hour struct {
	budget.Hour
	touched budget.Micros // running time
	dirty   bool
}

func (m *memory) book(name string) *book {
	b := m.books[name]
	if b == nil {
		b = &book{memory: m, name: name, accounts: map[string]*account{}, memos: map[string]memo{}}
		b.whole = b.account("")
		m.books[name] = b
	}
	return b
}

func (b *book) account(limit string) *account {
	a := b.accounts[limit]
	if a == nil {
		a = &account{book: b, limit: limit, hours: map[budget.Micros]*hour{}}
		b.accounts[limit] = a
	}
	return a
}

func (a *account) touch() {
	if m := a.book.memory; !a.dirty {
		a.dirty, m.dirty, m.dirtyAccounts = true, true, append(m.dirtyAccounts, a)
	}
}

func (a *account) touchHour(h *hour) {
	if m := a.book.memory; !h.dirty {
		h.dirty, m.dirty, m.dirtyHours = true, true, append(m.dirtyHours, h)
	}
}

// hour returns the row of the hour that holds at, for a change.
func (a *account) hour(at budget.Micros, now budget.Instant) *hour {
	start := budget.HourOf(at)
	h := a.hours[start]
	if h == nil {
		h = &hour{Hour: budget.Hour{Start: start, Budget: a.book.name, Limit: a.limit}}
		a.hours[start] = h
	}
	h.touched = now.Running
	a.touchHour(h)
	return h
}

// follow makes l the account's limit.
func (a *account) follow(l *budget.Limit) {
	if zone := l.Window.Zone(); zone.String() != a.zone.String() {
		a.zone = zone
		a.touch()
	}
	a.inForce = l
}

// spend books what a key spent in a request that was admitted at a wall time.
func (a *account) spend(at budget.Micros, key, revealed string, amount budget.Amount, now budget.Instant) {
	if amount > 0 {
		a.addToTotals(at, amount, now)
		day := a.day(at)
		day.touch(day.Add(key, revealed, amount))
	}
}

// countRequest books a request that was not given back.
func (b *book) countRequest(at budget.Micros, now budget.Instant) {
	b.whole.addToTotals(at, budget.One, now)
}

func (a *account) addToTotals(at budget.Micros, amount budget.Amount, now budget.Instant) {
	h := a.hour(at, now)
	a.spent, h.Spent = a.spent.Plus(amount), h.Spent.Plus(amount)
	a.touch()
}

// NoteRefusal implements budget.Store.
func (s *Store) NoteRefusal(r *budget.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down != nil {
		return
	}
	now := s.clock.last // the request has just been judged
	if r.At != now.Wall {
		now = s.nowLocked()
	}
	b := s.book(r.Budget)
	r.CountRefusals(func(limit string) *budget.Hour { return &b.account(limit).hour(now.Wall, now).Hour })
	for i := range r.Charges {
		c := &r.Charges[i]
		refused, ok := c.Refused(now.Wall)
		if !ok {
			continue
		}
		if t := s.tableLocked(c.Limit, now); c.Limit.Shared() {
			t.account.refused = refused
			t.account.touch()
		} else {
			t.refusals.Note(c.Key, c.Revealed, refused)
		}
	}
	s.nudgeLocked()
}

// State implements budget.Store.
func (s *Store) State(_ context.Context, name string) (budget.State, error) {
	now, err := s.lock()
	if err != nil {
		return budget.State{}, err
	}
	defer s.mu.Unlock()
	b := s.book(name)
	state := budget.State{Paused: b.paused}
	for _, a := range b.accounts {
		if l := a.inForce; l != nil && l.Shared() && a.refused.Recent(now.Wall) {
			stored := s.tableLocked(l, now).storedUnder("", now)
			state.AddRefusing(l, &stored, now)
		}
	}
	return state, nil
}

// History implements budget.Store.
func (s *Store) History(_ context.Context, name string, since budget.Micros) ([]budget.Hour, error) {
	now, err := s.lock()
	if err != nil {
		return nil, err
	}
	from := budget.HourOf(max(since, now.Wall-s.retain))
	var hours []budget.Hour
	for a := range s.eachAccount {
		if name != "" && a.book.name != name {
			continue
		}
		for start, h := range a.hours {
			if start >= from {
				hours = append(hours, h.Hour)
			}
		}
	}
	s.mu.Unlock()
	budget.SortHours(hours)
	return hours, nil
}

func (m *memory) eachAccount(yield func(*account) bool) {
	for _, b := range m.books {
		for _, a := range b.accounts {
			if !yield(a) {
				return
			}
		}
	}
}

// Summary implements budget.Store.
func (s *Store) Summary(_ context.Context, limits []*budget.Limit) (budget.Summary, error) {
	now, err := s.lock()
	if err != nil {
		return budget.Summary{}, err
	}
	defer s.mu.Unlock()
	summary := budget.Summary{Now: now.Wall, Created: s.created}
	for _, l := range limits {
		t := s.tableLocked(l, now)
		summary.Limits = append(summary.Limits, budget.LimitSummary{Keys: t.live(now), Spent: t.account.spent})
	}
	return summary, nil
}
