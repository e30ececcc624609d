package budget

const (
	// ReportedKeys is how many keys of one limit have a total of their own each day.
	ReportedKeys = 10_000
	// OtherKey holds the day's total of all keys beyond those.
	OtherKey = "(other)"
)

// Date is a day of the calendar, counted from 1 January 1970.
type Date int32

// ReportQuery selects totals of one limit. Days are those of the limit's time zone.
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
