package boltstore

import (
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// memory is everything that the log holds, and what is still to be appended to it.
type memory struct {
	created budget.Micros
	changed budget.Micros // see budget.Snapshot
	tables  map[budget.TableID]*table
	tableOf map[*budget.Limit]*table // a cache of tables
	books   map[string]*book
	leads   []*lead
	// allLost says that a repair could not tell what it lost. Until the next config
	// has claimed its tables, each new one starts used up.
	allLost bool

	// newest is the end of the list of open reservations.
	newest       *reservation
	reservations int64

	dirty                  bool
	dirtyTables            []*table
	dirtyAccounts          []*account
	dirtyHours             []*hour
	dirtyDays, closingDays []*openDay
	// These rows are encoded as their changes happen.
	carryRows, requestRows, settingRows budget.Encoder
	journal                             journalTail

	// The log is the segments from firstSegment to before nextSegment.
	firstSegment, nextSegment int64
	logBytes, compactedBytes  int
	// These are running times.
	compactedAt, historySweptAt budget.Micros
}

func newMemory() *memory {
	return &memory{
		tables: map[budget.TableID]*table{}, tableOf: map[*budget.Limit]*table{}, books: map[string]*book{},
		firstSegment: 1, nextSegment: 1,
	}
}

func (m *memory) table(id budget.TableID) *table {
	t := m.tables[id]
	if t == nil {
		t = newTable(id, m.book(id.Budget).account(id.Limit), map[string]budget.Amount{})
		if m.allLost {
			t.loss = newLoss()
		}
		m.tables[id] = t
	}
	return t
}

// settings returns where to encode a change of a setting.
func (m *memory) settings() *budget.Encoder {
	m.dirty = true
	return &m.settingRows
}

// tableLocked returns the counters of l. They keep the window of the config in
// force, even if l comes from an earlier config or from one that was rejected.
func (s *Store) tableLocked(l *budget.Limit, now budget.Instant) *table {
	t := s.tableOf[l]
	if t != nil {
		return t
	}
	if t = s.table(l.Table()); l.Window.Concurrent() {
		if t.inFlight == nil {
			t.inFlight = newTable(t.id, t.account, t.amounts)
			t.inFlight.window, t.inFlight.concurrent = l.Window, true
		}
		t = t.inFlight
	} else if t.window == nil {
		s.setWindowLocked(t, l.Window, now)
	}
	if t.account.inForce == nil {
		t.account.follow(l)
	}
	s.tableOf[l] = t
	return t
}

func (s *Store) setWindowLocked(t *table, window *budget.Window, now budget.Instant) {
	t.window = window
	s.dateLossLocked(t, now)
	// Any other limit reads none of these counters, so they stay as they are.
	if !window.Accumulates() || t.signature == window.Signature() {
		return
	}
	t.signature = window.Signature()
	s.carryLocked(t, carry{at: now, expires: window.Span(now.Wall).Expires, fades: now.Running + window.Life(now.Wall)})
}

// carryLocked logs the carry itself, which is one row however many counters it moves.
func (s *Store) carryLocked(t *table, c carry) {
	if len(t.counters) > 0 {
		t.carryOver(c)
		encodeCarry(&s.carryRows, t, c)
		t.listDirty()
	}
	if t.loss != nil {
		c.apply(&t.loss.slot)
		encodeLoss(s.settings(), t)
	}
	// A charge whose cost is not known yet has no slot but its ticket's.
	for res := s.newest; res != nil; res = res.older {
		for i := range res.tickets {
			if tk := &res.tickets[i]; tk.table == t {
				c.apply(&tk.slot)
			}
		}
	}
}
