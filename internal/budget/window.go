package budget

import (
	"fmt"
	"sort"
	"sync/atomic"
	"time"
)

// Period is the kind of a window.
type Period string

// The periods. Day, Week and Month follow the calendar.
const (
	Day        Period = "day"
	Week       Period = "week"
	Month      Period = "month"
	Rolling    Period = "rolling"
	PerRequest Period = "request"
	Ever       Period = "ever"
	Concurrent Period = "concurrent"
)

// grains is how many slots a rolling window is cut into. It bounds a counter's
// memory, and makes room return at most one hundredth of the window late.
const grains = 100

// Window says for how long a charge counts. It is safe for concurrent use.
type Window struct {
	period Period
	length Micros
	zone   *time.Location
	latest atomic.Pointer[Span]
}

// Span is a stretch of wall time in which all charges share one expiry.
type Span struct {
	From, To Micros // To is not included
	Expires  Micros
}

// CalendarWindow returns a Day, Week or Month in zone.
func CalendarWindow(period Period, zone *time.Location) *Window {
	return &Window{period: period, zone: zone}
}

// RollingWindow returns a window in which no stretch of the given length, a
// millisecond or more, holds more than the limit.
func RollingWindow(length time.Duration) *Window {
	return &Window{period: Rolling, length: Micros(length.Microseconds()), zone: time.UTC}
}

// RequestWindow returns the window of a limit that caps each request by itself.
func RequestWindow() *Window { return &Window{period: PerRequest, zone: time.UTC} }

// Period returns the kind of the window.
func (w *Window) Period() Period { return w.period }

// Calendar reports whether the window resets at fixed times.
func (w *Window) Calendar() bool { return w.period != Rolling && w.period != PerRequest }

// Span returns the span that holds now. A PerRequest window has none.
func (w *Window) Span(now Micros) Span {
	if w.period == Rolling {
		grain := w.length / grains
		from := now - now%grain
		return Span{From: from, To: from + grain, Expires: from + grain + w.length}
	}
	if s := w.latest.Load(); s != nil && s.From <= now && now < s.To {
		return *s
	}
	year, month, day := now.Time().In(w.zone).Date()
	first := time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
	next := first.AddDate(0, 0, 1)
	switch w.period {
	case Week:
		first = first.AddDate(0, 0, -(int(first.Weekday())+6)%7)
		next = first.AddDate(0, 0, 7)
	case Month:
		first = first.AddDate(0, 0, 1-day)
		next = first.AddDate(0, 1, 0)
	}
	s := &Span{From: w.dawn(first), To: w.dawn(next)}
	s.Expires = s.To
	w.latest.Store(s)
	return *s
}

// dawn finds the first moment of a date, given as its midnight in UTC. It
// searches, because a zone may skip its midnight or have it twice.
func (w *Window) dawn(date time.Time) Micros {
	const reach = 26 * 3600
	earliest := date.Unix() - reach
	n := sort.Search(2*reach, func(i int) bool {
		unix := earliest + int64(i)
		_, offset := time.Unix(unix, 0).In(w.zone).Zone()
		return unix+int64(offset) >= date.Unix()
	})
	return Micros(earliest+int64(n)) * Second
}

// Length returns the length of the window that holds now.
func (w *Window) Length(now Micros) Micros {
	if !w.Calendar() {
		return w.length
	}
	s := w.Span(now)
	return s.To - s.From
}

// Life returns the running time after which a charge made now has expired,
// whatever the wall clock says by then.
func (w *Window) Life(now Micros) Micros {
	length := w.Length(now)
	return length + 2*length/grains
}

// String returns the window as a config has it: "day", "hour", "90m".
func (w *Window) String() string {
	if w.period != Rolling {
		return string(w.period)
	}
	for _, unit := range []struct {
		length       Micros
		name, suffix string
	}{{86400 * Second, "24h", "d"}, {3600 * Second, "hour", "h"}, {60 * Second, "minute", "m"}, {Second, "second", "s"}} {
		if w.length == unit.length {
			return unit.name
		}
		if w.length%unit.length == 0 {
			return fmt.Sprint(int64(w.length/unit.length), unit.suffix)
		}
	}
	return (time.Duration(w.length) * time.Microsecond).String()
}

// Zone returns the time zone of a calendar window, and UTC for the others.
func (w *Window) Zone() *time.Location { return w.zone }

// Signature is equal for two windows exactly when they expire charges alike.
func (w *Window) Signature() string { return w.String() + " " + w.zone.String() }
