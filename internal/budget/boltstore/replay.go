package boltstore

import (
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// replay rebuilds memory from the log.
type replay struct {
	*memory
	clock clockState
	// open holds the requests in flight, by id.
	open map[int64]budget.Entry
	// number is the segment that is being read, and writtenIn the last that had
	// counters of each table.
	number    int64
	writtenIn map[*table]int64
}

func newReplay() *replay {
	return &replay{memory: newMemory(), open: map[int64]budget.Entry{}, writtenIn: map[*table]int64{}}
}

// counters applies a segment's counters record.
func (r *replay) counters(record []byte) error {
	d := &budget.Decoder{Data: record}
	d.Int()
	return r.rows(d)
}

// history applies a segment's history record. It returns the tables that the
// segment changed, and whether it knows them.
func (r *replay) history(record []byte) (changed []budget.TableID, known bool, _ error) {
	d := &budget.Decoder{Data: record}
	n := d.Int()
	for ; int64(len(changed)) < n && d.Err == nil; changed = append(changed, decodeTableID(d)) {
	}
	return changed, n != unknownTables, r.rows(d)
}

func micros(d *budget.Decoder) budget.Micros { return budget.Micros(d.Int()) }
func amount(d *budget.Decoder) budget.Amount { return budget.Amount(d.Int()) }

func decodeTableID(d *budget.Decoder) budget.TableID {
	return budget.TableID{Budget: d.Text(), Limit: d.Text(), By: d.Text()}
}

func (r *replay) rows(d *budget.Decoder) error {
	r.logBytes += len(d.Data)
	for len(d.Data) > 0 {
		if kind := d.Int(); !r.counterRow(kind, d) && !r.historyRow(kind, d) && !r.settingRow(kind, d) {
			d.Fail()
		}
	}
	return d.Err
}

func (r *replay) counterRow(kind int64, d *budget.Decoder) bool {
	switch kind {
	case rowCounters:
		t := r.datedTable(d)
		r.writtenIn[t] = r.number
		for range d.Count() {
			decodeCounter(d, t)
		}
	case rowCarry:
		r.datedTable(d).carryOver(carry{
			at: budget.Instant{Wall: micros(d), Running: micros(d)}, bornSince: micros(d), expires: micros(d), fades: micros(d),
		})
	default:
		return false
	}
	return true
}

func (r *replay) historyRow(kind int64, d *budget.Decoder) bool {
	switch kind {
	case rowTotals:
		a := r.book(d.Text()).account(d.Text())
		a.spent, a.refused = amount(d), budget.Refused{At: micros(d), Cost: amount(d)}
		a.loadZone(d.Text())
	case rowAccountFormat1:
		a := r.book(d.Text()).account(d.Text())
		a.spent, a.refused = amount(d), budget.Refused{At: micros(d)}
		if paused := d.Int() != 0; a == a.book.whole {
			a.book.paused = paused
		}
	case rowHour:
		h := &hour{Hour: budget.Hour{
			Budget: d.Text(), Limit: d.Text(), Start: micros(d), Spent: amount(d), Refused: d.Int(), ShadowRefused: d.Int(),
		}, touched: micros(d)}
		r.book(h.Budget).account(h.Limit).hours[h.Start] = h
	case rowDay:
		day := r.book(d.Text()).account(d.Text()).openDay(budget.Date(d.Int()), d.Int())
		for range d.Count() {
			row := decodeDayRow(d, day.Day)
			i := day.Add(row.Key, row.Revealed, 0)
			day.Rows[i].Spent = row.Spent
		}
	case rowOpen:
		id := d.Int()
		r.open[id] = d.Entry()
	case rowSettled:
		delete(r.open, d.Int())
	case rowHole:
		clear(r.open) // the lost record may have settled them, and they must not count twice
	default:
		return false
	}
	return true
}

func (r *replay) settingRow(kind int64, d *budget.Decoder) bool {
	switch kind {
	case rowClock:
		r.clock = clockState{last: budget.Instant{Wall: micros(d), Running: micros(d)}, behind: micros(d), behindSince: micros(d)}
		r.journal.next = d.Int()
	case rowChanged:
		r.changed = micros(d)
	case rowPause:
		b := r.book(d.Text())
		b.paused = d.Int() != 0
	case rowAmount:
		t, key, set, n := r.table(decodeTableID(d)), d.Text(), d.Int() != 0, amount(d)
		if t.amounts[key] = n; !set {
			delete(t.amounts, key)
		}
	case rowMemo:
		r.book(d.Text()).putMemo(d.Text(), memo{text: d.Text(), expires: micros(d), fades: micros(d)})
	case rowLoss:
		t := r.table(decodeTableID(d))
		if t.loss = nil; d.Int() != 0 {
			t.loss = newLoss()
			t.loss.slot = budget.Slot{Expires: micros(d), Fades: micros(d)}
		}
	case rowFreed:
		if t, key := r.table(decodeTableID(d)), d.Text(); t.loss != nil {
			t.loss.freed[key] = true
		}
	case rowAllLost:
		r.allLost = d.Int() != 0
	default:
		return false
	}
	return true
}

// datedTable reads a table and the signature of its window.
func (r *replay) datedTable(d *budget.Decoder) *table {
	t := r.table(decodeTableID(d))
	t.signature = d.Text()
	return t
}

// loadZone gives the account a time zone by name, unless this machine does not know it.
func (a *account) loadZone(name string) {
	if a.zone == nil || a.zone.String() != name {
		if zone, err := time.LoadLocation(name); err == nil {
			a.zone = zone
		}
	}
}

// decodeCounter reads a counter, with its lead as a slot whose use is all Held.
func decodeCounter(d *budget.Decoder, t *table) {
	c := t.counter(d.Text())
	before := c.until()
	c.reveal(d.Text())
	c.slots = c.slots[:0]
	for left := d.Count(); left >= 0; left-- {
		slot := budget.Slot{Used: amount(d)}
		if slot.Used == 0 {
			continue
		}
		slot.Born, slot.Expires = micros(d), micros(d)
		slot.Fades, slot.Member = slot.Born+micros(d), uint64(d.Int())
		if slot.Member == budget.Cleared {
			slot.Used = 0
		}
		if left == 0 {
			slot.Held = slot.Used
		}
		c.slots, t.lastBorn = append(c.slots, slot), max(t.lastBorn, slot.Born)
	}
	t.recount(c, before)
	t.forgetIfEmpty(c)
}
