package budget

import (
	"sort"
	"time"
)

// Date is a day of the calendar, counted from 1 January 1970.
type Date int32

const secondsPerDay = 86400

// NewDate returns a date. Like time.Date, it takes a month or day that is out of range.
func NewDate(year int, month time.Month, day int) Date {
	return Date(time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Unix() / secondsPerDay)
}

// DateOf returns the day that it is in zone at a wall time.
func DateOf(at Micros, zone *time.Location) Date {
	_, offset := at.Time().In(zone).Zone()
	return Date((int64(at/Second) + int64(offset)) / secondsPerDay)
}

// String returns the date like 2027-01-31.
func (d Date) String() string { return d.Time().Format(time.DateOnly) }

// Time returns the date's midnight in UTC.
func (d Date) Time() time.Time { return time.Unix(int64(d)*secondsPerDay, 0).UTC() }

// Start returns the first moment of the date in zone. It searches, because a
// zone may skip its midnight or have it twice.
func (d Date) Start(zone *time.Location) Micros {
	const reach = 26 * 3600
	earliest := int64(d)*secondsPerDay - reach
	n := sort.Search(2*reach, func(i int) bool { return DateOf(Micros(earliest+int64(i))*Second, zone) >= d })
	return Micros(earliest+int64(n)) * Second
}
