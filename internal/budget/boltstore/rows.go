package boltstore

import (
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// A segment of the log is two records, each a list of rows that start with their
// kind. A later row replaces an earlier one about the same thing. The kinds, and
// the fields of each, are part of the ledger's format.
//
// The counters record starts with the number of the log's first segment. The
// history record starts with the tables that the counters record changes, so that
// a repair can tell what it has lost.
const (
	// These are in the counters record.
	rowCounters = 2 // some counters of one table; one without slots is gone
	rowCarry    = 3 // a carry, for the counters that came before it

	// These are in the history record.
	rowHour    = 5
	rowOpen    = 6 // a request in flight, as a journal entry
	rowSettled = 7 // the end of a rowOpen
	rowTotals  = 8
	rowDay     = 9  // some rows of an open day
	rowHole    = 10 // stands for a history record that was lost

	// These settings are in both records, so either can be lost.
	rowClock   = 1 // the ledger's clock, and the journal's next number
	rowChanged = 11
	rowPause   = 12
	rowAmount  = 13
	rowMemo    = 14
	rowLoss    = 15
	rowFreed   = 16
	rowAllLost = 17

	// Only format 1 wrote this. It had one record for each segment.
	rowAccountFormat1 = 4
)

// unknownTables starts a history record that cannot say which tables were changed.
const unknownTables = -1

// segment is all that one commit writes. Its buffers are used again by the next.
type segment struct {
	number, first     int64 // the log is now the segments from first to number
	counters, history budget.Encoder
	chunks            []*chunk
	confirmations     []confirmation
	nextEntry         int64
	closedDays        []*openDay
	leads             []*lead
	at                budget.Instant
	retain            budget.Micros
}

// fillSegmentLocked turns all that is dirty into the next segment.
func (s *Store) fillSegmentLocked(seg *segment, now budget.Instant) {
	seg.number, seg.first, seg.at, seg.retain = s.nextSegment, s.firstSegment, now, s.retain
	encodeClock(&s.settingRows, s.clock.clockState, s.journal.next, s.changed)

	seg.counters, seg.history, seg.leads = emptied(seg.counters), emptied(seg.history), seg.leads[:0]
	seg.counters.Int(seg.first)
	seg.counters = append(append(seg.counters, s.carryRows...), s.settingRows...)
	seg.history.Int(int64(len(s.dirtyTables)))
	for _, t := range s.dirtyTables {
		encodeTableID(&seg.history, t.id)
		seg.addCounters(t, now)
	}
	seg.history = append(append(seg.history, s.settingRows...), s.requestRows...)
	s.encodeHistoryLocked(&seg.history)
	s.takeJournalLocked(seg)
	seg.closedDays, s.closingDays = s.closingDays, nil

	s.carryRows, s.settingRows, s.requestRows = emptied(s.carryRows), emptied(s.settingRows), emptied(s.requestRows)
	s.dirtyTables, s.dirty = s.dirtyTables[:0], false
	s.nextSegment++
	s.logBytes += len(seg.counters) + len(seg.history)
}

func (seg *segment) addCounters(t *table, now budget.Instant) {
	if t.listedDirty = false; len(t.dirty) == 0 {
		return
	}
	e := &seg.counters
	encodeTable(e, rowCounters, t)
	e.Text(t.signature)
	e.Int(int64(len(t.dirty)))
	for _, c := range t.dirty {
		encodeCounter(e, c, now)
		if c.dirty = false; c.lead != nil {
			seg.leads = append(seg.leads, c.lead)
		} else {
			t.forgetIfEmpty(c)
		}
	}
	clear(t.dirty)
	t.dirty = t.dirty[:0]
}

func (s *Store) encodeHistoryLocked(e *budget.Encoder) {
	for _, a := range s.dirtyAccounts {
		a.dirty = false
		encodeTotals(e, a)
	}
	for _, h := range s.dirtyHours {
		h.dirty = false
		encodeName(e, rowHour, h.Budget, h.Limit)
		ints(e, int64(h.Start), int64(h.Spent), h.Refused, h.ShadowRefused, int64(h.touched))
	}
	for _, d := range s.dirtyDays {
		encodeName(e, rowDay, d.account.book.name, d.account.limit)
		ints(e, int64(d.Day), d.number, int64(len(d.dirty)))
		for _, row := range d.dirty {
			d.isDirty[row] = false
			encodeDayRow(e, &d.Rows[row])
		}
		d.dirty = d.dirty[:0]
	}
	for res := s.newest; res != nil && !res.upToDate; res = res.older {
		res.written, res.upToDate = true, true
		encodeOpen(e, res)
	}
	clear(s.dirtyDays)
	s.dirtyAccounts, s.dirtyHours, s.dirtyDays = s.dirtyAccounts[:0], s.dirtyHours[:0], s.dirtyDays[:0]
}

func ints[T ~int64](e *budget.Encoder, values ...T) {
	for _, v := range values {
		e.Int(int64(v))
	}
}

func bit(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

func encodeName(e *budget.Encoder, kind int64, budgetName, name string) {
	e.Int(kind)
	e.Text(budgetName)
	e.Text(name)
}

func encodeTableID(e *budget.Encoder, id budget.TableID) {
	e.Text(id.Budget)
	e.Text(id.Limit)
	e.Text(id.By)
}

func encodeTable(e *budget.Encoder, kind int64, t *table) {
	e.Int(kind)
	encodeTableID(e, t.id)
}

func encodeClock(e *budget.Encoder, c clockState, nextEntry int64, changed budget.Micros) {
	ints(e, rowClock, c.last.Wall, c.last.Running, c.behind, c.behindSince, budget.Micros(nextEntry))
	ints(e, rowChanged, changed)
}

func encodeCounter(e *budget.Encoder, c *counter, now budget.Instant) {
	e.Text(c.key)
	e.Text(c.plain())
	e.Int(int64(len(c.slots)))
	for i := range c.slots {
		encodeSlot(e, &c.slots[i])
	}
	var lead budget.Slot
	if c.lead != nil {
		lead = c.lead.next(now)
	}
	encodeSlot(e, &lead)
}

// encodeSlot writes an empty slot as a lone 0. A Cleared slot is therefore written with a use of 1.
func encodeSlot(e *budget.Encoder, slot *budget.Slot) {
	if e.Int(int64(slot.Used) + bit(slot.Member == budget.Cleared)); !slot.Empty() {
		ints(e, slot.Born, slot.Expires, slot.Fades-slot.Born, budget.Micros(slot.Member))
	}
}

func encodeCarry(e *budget.Encoder, t *table, c carry) {
	encodeTable(e, rowCarry, t)
	e.Text(t.signature)
	ints(e, c.at.Wall, c.at.Running, c.bornSince, c.expires, c.fades)
}

func encodeTotals(e *budget.Encoder, a *account) {
	encodeName(e, rowTotals, a.book.name, a.limit)
	ints(e, int64(a.spent), int64(a.refused.At), int64(a.refused.Cost))
	e.Text(a.zone.String())
}

func encodeOpen(e *budget.Encoder, res *reservation) {
	var lines [8]budget.Line
	entry := res.request.Entry(budget.Settlement{Outcome: budget.Uncertain}, lines[:0])
	ints(e, rowOpen, res.id)
	e.Entry(&entry)
}

func encodePause(e *budget.Encoder, b *book) {
	e.Int(rowPause)
	e.Text(b.name)
	e.Int(bit(b.paused))
}

func encodeAmount(e *budget.Encoder, t *table, key string) {
	amount, set := t.amounts[key]
	encodeTable(e, rowAmount, t)
	e.Text(key)
	ints(e, bit(set), int64(amount))
}

func encodeMemo(e *budget.Encoder, b *book, name string, m memo) {
	encodeName(e, rowMemo, b.name, name)
	e.Text(m.text)
	ints(e, m.expires, m.fades)
}

// encodeLoss writes the table's loss whole, or that it has none.
func encodeLoss(e *budget.Encoder, t *table) {
	encodeTable(e, rowLoss, t)
	if e.Int(bit(t.loss != nil)); t.loss != nil {
		ints(e, t.loss.slot.Expires, t.loss.slot.Fades)
		for key := range t.loss.freed {
			encodeFreed(e, t, key)
		}
	}
}

func encodeFreed(e *budget.Encoder, t *table, key string) {
	encodeTable(e, rowFreed, t)
	e.Text(key)
}

// encodeSettings writes every setting that is in force.
func (m *memory) encodeSettings(e *budget.Encoder) {
	for _, b := range m.books {
		encodePause(e, b)
		for name, memo := range b.memos {
			encodeMemo(e, b, name, memo)
		}
	}
	for _, t := range m.tables {
		for key := range t.amounts {
			encodeAmount(e, t, key)
		}
		if t.loss != nil {
			encodeLoss(e, t)
		}
	}
	ints(e, rowAllLost, bit(m.allLost))
}
