package boltstore

import (
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// A segment of the log is a list of rows, each of which starts with its kind.
// A later row replaces an earlier one about the same thing. The kinds, and the
// fields of each, are part of the ledger's format.
const (
	rowClock    = 1 // the ledger's clock, and the journal's next number
	rowCounters = 2 // some counters of one table; one without slots is gone
	rowCarry    = 3 // a carry, for the counters that came before it
	rowAccount  = 4
	rowHour     = 5
	rowOpen     = 6 // a request in flight, as a journal entry
	rowSettled  = 7 // the end of a rowOpen
)

// segment is all that one commit writes.
type segment struct {
	number, first int64 // the log is now the segments from first to number
	rows          budget.Encoder
	journal       [2][]chunk
	at            budget.Instant
	retain        budget.Micros
}

// snapshotLocked turns all that is dirty into the next segment.
func (s *Store) snapshotLocked(w *writing, now budget.Instant) {
	const keptBuffer = 1 << 20
	e := w.segment.rows[:0]
	if cap(e) > keptBuffer {
		e = nil
	}
	ints(&e, rowClock, now.Wall, now.Running, s.clock.behind, s.clock.behindSince, budget.Micros(s.journal.next))
	e, s.events = append(e, s.events...), s.events[:0]

	w.leases = w.leases[:0]
	for _, t := range s.tables {
		if len(t.dirty) == 0 {
			continue
		}
		encodeTable(&e, rowCounters, t)
		e.Int(int64(len(t.dirty)))
		for _, c := range t.dirty {
			encodeCounter(&e, c, now)
			if c.dirty = false; c.lease != nil {
				w.leases = append(w.leases, c.lease)
			} else if len(c.slots) == 0 {
				t.forget(c)
			}
		}
		clear(t.dirty)
		t.dirty = t.dirty[:0]
	}
	for _, a := range s.dirtyAccounts {
		var paused int64
		if a.dirty = false; a.paused {
			paused = 1
		}
		encodeName(&e, rowAccount, a.book.name, a.limit)
		ints(&e, int64(a.spent), int64(a.refusedAt), paused)
	}
	for _, h := range s.dirtyHours {
		h.dirty = false
		encodeName(&e, rowHour, h.Budget, h.Limit)
		ints(&e, int64(h.Start), int64(h.Spent), h.Refused, h.ShadowRefused, int64(h.touched))
	}
	var lines [8]budget.Line
	for res := s.newest; res != nil && !res.fresh; res = res.older {
		res.written, res.fresh = true, true
		ints(&e, rowOpen, res.id)
		entry := res.request.Entry(budget.Settlement{Outcome: budget.Uncertain}, lines[:0])
		e.Entry(&entry)
	}

	w.segment = segment{number: s.nextSegment, first: s.firstSegment, rows: e, journal: s.journal.take(), at: now, retain: s.retain}
	s.dirtyAccounts, s.dirtyHours, s.dirty = s.dirtyAccounts[:0], s.dirtyHours[:0], false
	s.nextSegment++
	s.logBytes += len(e)
}

func ints[T ~int64](e *budget.Encoder, values ...T) {
	for _, v := range values {
		e.Int(int64(v))
	}
}

func encodeName(e *budget.Encoder, kind int64, name, limit string) {
	e.Int(kind)
	e.Text(name)
	e.Text(limit)
}

func encodeTable(e *budget.Encoder, kind int64, t *table) {
	encodeName(e, kind, t.id.Budget, t.id.Limit)
	e.Text(t.id.By)
	e.Text(t.signature)
}

func encodeCounter(e *budget.Encoder, c *counter, now budget.Instant) {
	e.Text(c.key)
	e.Text(c.plain())
	e.Int(int64(len(c.slots)))
	for i := range c.slots {
		encodeSlot(e, &c.slots[i])
	}
	var mark budget.Slot
	if c.lease != nil {
		mark = c.lease.renew(now)
	}
	encodeSlot(e, &mark)
}

// encodeSlot writes a slot without use as just that.
func encodeSlot(e *budget.Encoder, slot *budget.Slot) {
	if e.Int(int64(slot.Used)); slot.Used != 0 {
		ints(e, slot.Born, slot.Expires, slot.Fades-slot.Born, budget.Micros(slot.Member))
	}
}

func encodeCarry(e *budget.Encoder, t *table, c carry) {
	encodeTable(e, rowCarry, t)
	ints(e, c.at.Wall, c.at.Running, c.bornSince, c.expires, c.fades)
}

func encodeSettled(e *budget.Encoder, id int64) { ints(e, rowSettled, id) }

// replay rebuilds memory from the log.
type replay struct {
	*memory
	clock clockState
	open  map[int64][]byte
}

func (r *replay) segment(rows []byte) error {
	d := &budget.Decoder{Data: rows}
	micros := func() budget.Micros { return budget.Micros(d.Int()) }
	for len(d.Data) > 0 {
		switch d.Int() {
		case rowClock:
			r.clock = clockState{last: budget.Instant{Wall: micros(), Running: micros()}, behind: micros(), behindSince: micros()}
			r.journal.next = d.Int()
		case rowCounters:
			t := r.decodeTable(d)
			for range d.Count() {
				decodeCounter(d, t)
			}
		case rowCarry:
			r.decodeTable(d).carryOver(carry{
				at: budget.Instant{Wall: micros(), Running: micros()}, bornSince: micros(), expires: micros(), fades: micros(),
			})
		case rowAccount:
			a := r.book(d.Text()).account(d.Text())
			a.spent, a.refusedAt, a.paused = budget.Amount(d.Int()), micros(), d.Int() != 0
		case rowHour:
			h := &hour{Hour: budget.Hour{
				Budget: d.Text(), Limit: d.Text(), Start: micros(), Spent: budget.Amount(d.Int()), Refused: d.Int(), ShadowRefused: d.Int(),
			}, touched: micros()}
			r.book(h.Budget).account(h.Limit).hours[h.Start] = h
		case rowOpen:
			id, from := d.Int(), d.Data
			d.SkipEntry()
			r.open[id] = from[:len(from)-len(d.Data)]
		case rowSettled:
			delete(r.open, d.Int())
		default:
			d.Fail()
		}
	}
	r.logBytes += len(rows)
	return d.Err
}

func (r *replay) decodeTable(d *budget.Decoder) *table {
	t := r.table(budget.TableID{Budget: d.Text(), Limit: d.Text(), By: d.Text()})
	t.signature = d.Text()
	return t
}

// decodeCounter reads a counter, with its mark as a slot whose use is all Held.
func decodeCounter(d *budget.Decoder, t *table) {
	c := t.counter(d.Text())
	before := c.until()
	c.reveal(d.Text())
	c.slots = c.slots[:0]
	for left := d.Count(); left >= 0; left-- {
		slot := budget.Slot{Used: budget.Amount(d.Int())}
		if slot.Used == 0 {
			continue
		}
		slot.Born, slot.Expires = budget.Micros(d.Int()), budget.Micros(d.Int())
		slot.Fades, slot.Member = slot.Born+budget.Micros(d.Int()), uint64(d.Int())
		if left == 0 {
			slot.Held = slot.Used
		}
		c.slots, t.lastBorn = append(c.slots, slot), max(t.lastBorn, slot.Born)
	}
	t.recount(c, before)
	if len(c.slots) == 0 {
		t.forget(c)
	}
}
