package operator

import (
	"cmp"
	"context"
	"encoding/csv"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Period is a range of whole days as a person gives it: a month, or a first and
// a last day. An end that is left out is open.
type Period struct{ From, To, Month string }

// lastDate is the end of a period that is open.
var lastDate = budget.NewDate(9999, time.December, 31)

func (p Period) dates() (from, to budget.Date, err error) {
	if p.Month != "" {
		start, err := time.Parse("2006-1", p.Month)
		switch {
		case p.From != "" || p.To != "":
			return 0, 0, invalid("give either month, or from and to")
		case err != nil:
			return 0, 0, invalid("month %q is not a month; write it like 2027-01", budget.Clip(p.Month, 40))
		}
		return budget.NewDate(start.Date()), budget.NewDate(start.Year(), start.Month()+1, 0), nil
	}
	if from, err = parseDate("from", p.From, 0); err == nil {
		to, err = parseDate("to", p.To, lastDate)
	}
	if err == nil && from > to {
		err = invalid("from is after to")
	}
	return from, to, err
}

func parseDate(name, text string, open budget.Date) (budget.Date, error) {
	if text == "" {
		return open, nil
	}
	day, err := time.Parse("2006-1-2", text)
	if err != nil {
		return 0, invalid("%s %q is not a date; a report is for whole days, so write it like 2027-01-31", name, budget.Clip(text, 40))
	}
	return budget.NewDate(day.Date()), nil
}

// ReportQuery selects totals. Empty names select all.
type ReportQuery struct {
	Budget, Limit string
	Period
	// Daily gives each day its own rows.
	Daily bool
}

// Report is what each key spent, sorted by budget, limit, day and key.
type Report struct {
	Rows []ReportRow `json:"rows"`
	// Warning is set if the period begins before the ledger's records do.
	Warning string `json:"warning,omitempty"`
}

// ReportRow is what was kept, or is uncertain, for one key.
type ReportRow struct {
	Budget string `json:"budget"`
	Limit  string `json:"limit"`
	CallerKey
	Spent budget.Amount `json:"spent"`
	Unit  string        `json:"unit,omitempty"`
	Day   string        `json:"day,omitempty"`
}

// Report returns the totals of a period, whose days are those of each limit's time zone.
func (c *Console) Report(ctx context.Context, store budget.Store, q ReportQuery) (*Report, error) {
	limits, err := c.limits(q.Budget, q.Limit)
	if err != nil {
		return nil, err
	}
	from, to, err := q.dates()
	if err != nil {
		return nil, err
	}
	limits = where(limits, spends)
	totals, err := each(limits, func(l *budget.Limit) ([]budget.ReportRow, error) {
		return store.Report(ctx, budget.ReportQuery{Limit: l, From: from, To: to, ByDay: q.Daily})
	})
	if err != nil {
		return nil, err
	}
	report := &Report{Rows: []ReportRow{}}
	if oldest := budget.DateOf(budget.MicrosOf(c.options.Now().Add(-c.options.Retain)), time.UTC); q.From+q.Month != "" && from < oldest {
		report.Warning = "Days before " + oldest.String() + " are older than the retain option, so they are missing."
	}
	for i, l := range limits {
		for _, total := range totals[i] {
			row := ReportRow{Budget: l.Budget, Limit: l.Name, CallerKey: callerKeyOf(l, total.Key, total.Revealed), Spent: total.Spent, Unit: l.Unit}
			if q.Daily {
				row.Day = total.Day.String()
			}
			report.Rows = append(report.Rows, row)
		}
	}
	return report, nil
}

func (r *Report) daily() bool {
	return slices.ContainsFunc(r.Rows, func(row ReportRow) bool { return row.Day != "" })
}

// Print implements Answer.
func (r *Report) Print(w io.Writer) error {
	s, daily := newSheet(w), r.daily()
	row := func(day string, cells ...string) {
		if daily {
			cells = slices.Insert(cells, 0, day)
		}
		s.row(cells...)
	}
	if len(r.Rows) == 0 {
		s.say("Nothing was spent.")
	} else {
		row("DAY", "BUDGET", "LIMIT", "KEY", "SPENT")
	}
	for _, total := range r.Rows {
		row(total.Day, total.Budget, total.Limit, total.cell(), withUnit(total.Spent, total.Unit))
	}
	return s.Flush()
}

// formula finds where a spreadsheet would see the start of a formula. One that
// splits lines at semicolons, as is usual in much of Europe, also starts a cell after each.
var formula = regexp.MustCompile(`(^|;)([\s\pZ"]*[-=+@＝＋－＠])`)

// WriteCSV writes the report with a header line. Amounts are plain numbers.
func (r *Report) WriteCSV(w io.Writer) error {
	table, columns := csv.NewWriter(w), strings.Fields("budget limit key spent unit revealed day")
	if !r.daily() {
		columns = columns[:len(columns)-1]
	}
	err := table.Write(columns)
	for _, row := range r.Rows {
		cells := []string{row.Budget, row.Limit, row.Key, row.Spent.String(), row.Unit, row.Revealed, row.Day}[:len(columns)]
		for i, cell := range cells {
			cells[i] = formula.ReplaceAllString(budget.Printable(cell), "$1'$2")
		}
		err = cmp.Or(err, table.Write(cells))
	}
	table.Flush()
	return cmp.Or(err, table.Error())
}
