package budget

import (
	"cmp"
	"slices"
)

const (
	// ReportedKeys is how many keys of one limit have a total of their own each day.
	ReportedKeys = 10_000
	// OtherKey holds the day's total of all keys beyond those.
	OtherKey = "(other)"
)

// ReportQuery selects totals of one limit. Days are those of the limit's time
// zone, and a request counts on the day on which it was admitted.
type ReportQuery struct {
	Limit *Limit
	// From and To are both included.
	From, To Date
	// Key, if set, selects one key.
	Key string
	// ByDay gives each day its own rows.
	ByDay bool
}

// ReportRow is what was kept, or is uncertain, for one key.
type ReportRow struct {
	// Day is 0 unless the query is by day.
	Day           Date
	Key, Revealed string
	Spent         Amount
}

// Report adds up day totals into the answer to a query.
type Report struct {
	query ReportQuery
	rows  []ReportRow
	index map[ReportRow]int // by day and key
}

// NewReport returns an empty report. It leaves out the days that ended more than retain ago.
func NewReport(q ReportQuery, now, retain Micros) *Report {
	q.From = max(q.From, DateOf(now-retain, q.Limit.Window.Zone()))
	return &Report{query: q, index: map[ReportRow]int{}}
}

// Days returns the first and the last day that the report covers.
func (r *Report) Days() (from, to Date) { return r.query.From, r.query.To }

// Add counts one key's total, or a part of it, if the query selects it.
func (r *Report) Add(total ReportRow) {
	q := &r.query
	if total.Day < q.From || total.Day > q.To || q.Key != "" && total.Key != q.Key {
		return
	}
	id := ReportRow{Key: total.Key}
	if q.ByDay {
		id.Day = total.Day
	}
	i, ok := r.index[id]
	if !ok {
		i, r.rows = len(r.rows), append(r.rows, id)
		r.index[id] = i
	}
	row := &r.rows[i]
	row.Revealed, row.Spent = cmp.Or(row.Revealed, total.Revealed), row.Spent.Plus(total.Spent)
}

// Rows returns the rows, in order. Nothing is added after it.
func (r *Report) Rows() []ReportRow {
	slices.SortFunc(r.rows, func(a, b ReportRow) int { return cmp.Or(cmp.Compare(a.Day, b.Day), cmp.Compare(a.Key, b.Key)) })
	return r.rows
}

// DayTotals is what each key spent in one limit on one day. The first
// ReportedKeys keys have a row each, and the rest share that of OtherKey.
type DayTotals struct {
	Day   Date
	Rows  []ReportRow
	index map[string]int
	keys  int // rows other than that of OtherKey
}

// Add counts what a key spent, and returns the index of the row that took it.
func (t *DayTotals) Add(key, revealed string, spent Amount) int {
	i, ok := t.index[key]
	if !ok && t.keys >= ReportedKeys {
		key, revealed = OtherKey, ""
		i, ok = t.index[key]
	}
	if !ok {
		if t.index == nil {
			t.index = map[string]int{}
		}
		i, t.Rows = len(t.Rows), append(t.Rows, ReportRow{Day: t.Day, Key: key})
		if t.index[key] = i; key != OtherKey {
			t.keys++
		}
	}
	t.Rows[i].Revealed, t.Rows[i].Spent = revealed, t.Rows[i].Spent.Plus(spent)
	return i
}
