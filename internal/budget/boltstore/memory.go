package boltstore

import (
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// memory is everything that the log holds, and what is still to be appended to it.
type memory struct {
	created budget.Micros
	tables  map[budget.TableID]*table
	tableOf map[*budget.Limit]*table // a cache of tables
	books   map[string]*book
	leases  []*lease

	// newest is the end of the list of open reservations.
	newest       *reservation
	reservations int64

	dirty         bool
	dirtyAccounts []*account
	dirtyHours    []*hour
	events        budget.Encoder // rows that are written once, as they happen
	journal       journalTail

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
		t = &table{
			id: id, account: m.book(id.Budget).account(id.Limit), touched: &m.dirty,
			counters: map[string]*counter{}, liveUntil: map[budget.Micros]int{},
		}
		m.tables[id] = t
	}
	return t
}

// tableLocked returns the counters of l. Their window is the configured one, and
// not l's, if l is left over from an earlier config or part of a rejected one.
func (s *Store) tableLocked(l *budget.Limit, now budget.Instant) *table {
	t := s.tableOf[l]
	if t == nil {
		t = s.table(l.Table())
		if t.window == nil {
			s.setWindowLocked(t, l.Window, now)
		}
		s.tableOf[l] = t
	}
	return t
}

func (s *Store) setWindowLocked(t *table, window *budget.Window, now budget.Instant) {
	t.window = window
	// A per-request limit reads no counters, so they stay as they are.
	if window.Period() == budget.PerRequest || t.signature == window.Signature() {
		return
	}
	t.signature = window.Signature()
	s.carryLocked(t, carry{at: now, expires: window.Span(now.Wall).Expires, fades: now.Running + window.Life(now.Wall)})
}

// carryLocked logs the carry itself, which is one row however many counters it moves.
func (s *Store) carryLocked(t *table, c carry) {
	if len(t.counters) > 0 {
		t.carryOver(c)
		encodeCarry(&s.events, t, c)
		s.dirty = true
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
