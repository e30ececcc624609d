package boltstore

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// openDay is one limit's totals for a day that may still change. After the next
// day it is closed: written as one record, and dropped from memory. A charge
// that is settled later still opens the day again under another number.
type openDay struct {
	budget.DayTotals
	account *account
	number  int64 // of the segment that first held it
	closing bool
	dirty   []int // rows
	isDirty []bool
}

func (a *account) dayOf(at budget.Micros) budget.Date {
	return budget.DateOf(at, cmp.Or(a.zone, time.UTC))
}

// day returns the totals that take what was spent at a wall time.
func (a *account) day(at budget.Micros) *openDay {
	date := a.dayOf(at)
	for _, d := range slices.Backward(a.days) {
		if d.Day == date && !d.closing {
			return d
		}
	}
	return a.openDay(date, a.book.memory.nextSegment)
}

func (a *account) openDay(date budget.Date, number int64) *openDay {
	for _, d := range a.days {
		if d.Day == date && d.number == number {
			return d
		}
	}
	d := &openDay{DayTotals: budget.DayTotals{Day: date}, account: a, number: number}
	a.days = append(a.days, d)
	return d
}

func (d *openDay) touch(row int) {
	for len(d.isDirty) <= row {
		d.isDirty = append(d.isDirty, false)
	}
	if d.isDirty[row] {
		return
	}
	if m := d.account.book.memory; len(d.dirty) == 0 {
		m.dirty, m.dirtyDays = true, append(m.dirtyDays, d)
	}
	d.isDirty[row], d.dirty = true, append(d.dirty, row)
}

// closeDaysLocked hands the days before yesterday to the next commit.
func (s *Store) closeDaysLocked(a *account, now budget.Instant) {
	for _, d := range a.days {
		if !d.closing && d.Day < a.dayOf(now.Wall)-1 && d.number < s.nextSegment {
			d.closing, s.closingDays, s.dirty = true, append(s.closingDays, d), true
		}
	}
}

// A closed day's key is its date, budget, limit and number. Its value is the
// running time at which it was written, and its rows.

func dayPrefix(date budget.Date) []byte {
	return binary.BigEndian.AppendUint32([]byte{keyStartDay}, uint32(date))
}

func dateInKey(key []byte) budget.Date {
	if len(key) < 5 {
		return 0
	}
	return budget.Date(binary.BigEndian.Uint32(key[1:]))
}

func (d *openDay) key() []byte {
	key := budget.Encoder(dayPrefix(d.Day))
	key.Text(d.account.book.name)
	key.Text(d.account.limit)
	key.Int(d.number)
	return key
}

func (d *openDay) closed(running budget.Micros) (value budget.Encoder) {
	value.Int(int64(running))
	for i := range d.Rows {
		encodeDayRow(&value, &d.Rows[i])
	}
	return value
}

func encodeDayRow(e *budget.Encoder, row *budget.ReportRow) {
	e.Text(row.Key)
	e.Text(row.Revealed)
	e.Int(int64(row.Spent))
}

func decodeDayRow(d *budget.Decoder, date budget.Date) budget.ReportRow {
	return budget.ReportRow{Day: date, Key: d.Text(), Revealed: d.Text(), Spent: budget.Amount(d.Int())}
}

// writeDays writes the days that a segment closes, and deletes those that are too old.
func (f *file) writeDays(tx *bbolt.Tx, seg *segment) error {
	days := counted{tx.Bucket(bucketDays)}
	for _, d := range seg.closedDays {
		key := d.key()
		if err := days.add(key, f.values.seal(key, d.closed(seg.at.Running))); err != nil {
			return err
		}
	}
	var old [][]byte
	cursor := days.Cursor()
	for key, value := cursor.First(); key != nil && len(old) < maxDeletedPerCommit; key, value = cursor.Next() {
		d := budget.Decoder{Data: unsealed(value)}
		ended := budget.MicrosOf((dateInKey(key) + 2).Time()) // in every time zone
		if !outlived(budget.Instant{Wall: ended, Running: budget.Micros(d.Int())}, seg.retain, seg.at) {
			break
		}
		old = append(old, key)
	}
	return days.remove(old)
}

// Report implements budget.Store.
func (s *Store) Report(_ context.Context, q budget.ReportQuery) ([]budget.ReportRow, error) {
	now, err := s.lock()
	if err != nil {
		return nil, err
	}
	report := budget.NewReport(q, now.Wall, s.retain)
	from, to := report.Days()
	var rows []budget.ReportRow
	inMemory := map[string]bool{} // the file may have them too by the time it is read
	for _, d := range s.book(q.Limit.Budget).account(q.Limit.Name).days {
		if from <= d.Day && d.Day <= to {
			rows, inMemory[string(d.key())] = append(rows, d.Rows...), true
		}
	}
	s.mu.Unlock()
	for _, row := range rows {
		report.Add(row)
	}
	err = s.file.view(func(tx *bbolt.Tx) error {
		cursor := tx.Bucket(bucketDays).Cursor()
		for key, value := cursor.Seek(dayPrefix(max(from, 0))); len(key) > 5 && dateInKey(key) <= to; key, value = cursor.Next() {
			name := budget.Decoder{Data: key[5:]}
			if name.Text() != q.Limit.Budget || name.Text() != q.Limit.Name || inMemory[string(key)] || !s.sound(key, value) {
				continue
			}
			d := budget.Decoder{Data: unsealed(value)}
			for d.Int(); len(d.Data) > 0; {
				report.Add(decodeDayRow(&d, dateInKey(key)))
			}
		}
		return nil
	})
	return report.Rows(), err
}
