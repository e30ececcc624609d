package budget

import (
	"fmt"
	"sync/atomic"
	"time"
)

// RequestWindow returns the window of a limit that caps each request by itself.
func RequestWindow() *Window { return timelessWindow(PerRequest, "per request") }

// EverWindow returns a window that never resets. Its grants never end either.
func EverWindow() *Window { return timelessWindow(Ever, "in all") }

// ConcurrentWindow returns the window of a limit on what is in flight at once.
func ConcurrentWindow() *Window { return timelessWindow(Concurrent, "at once") }

func timelessWindow(period Period, phrase string) *Window {
	return &Window{period: period, zone: time.UTC, name: string(period), phrase: phrase, timing: timeless{}}
}

// timeless is the timing of charges that no clock ends.
type timeless struct{}

func (timeless) span(Micros) Span     { return Span{To: Never, Expires: Never} }
func (timeless) length(Micros) Micros { return 0 }

// RollingWindow returns a window in which no stretch of the given length, a
// millisecond or more, holds more than the limit.
func RollingWindow(length time.Duration) *Window {
	r := rolling(length.Microseconds())
	return &Window{period: Rolling, zone: time.UTC, name: r.String(), phrase: "per " + r.String(), timing: r}
}

// grains is how many slots a rolling window is cut into. It bounds a counter's
// memory, and makes room return at most one hundredth of the window late.
const grains = 100

// rolling is the length of a rolling window.
type rolling Micros

func (r rolling) span(now Micros) Span {
	grain := Micros(r) / grains
	from := now - now%grain
	return Span{From: from, To: from + grain, Expires: from + grain + Micros(r)}
}

func (r rolling) length(Micros) Micros { return Micros(r) }

func (r rolling) String() string {
	for _, unit := range []struct {
		length       Micros
		name, suffix string
	}{{86400 * Second, "24h", "d"}, {3600 * Second, "hour", "h"}, {60 * Second, "minute", "m"}, {Second, "second", "s"}} {
		if Micros(r) == unit.length {
			return unit.name
		}
		if Micros(r)%unit.length == 0 {
			return fmt.Sprint(int64(Micros(r)/unit.length), unit.suffix)
		}
	}
	return (time.Duration(r) * time.Microsecond).String()
}

// CalendarWindow returns a Day, Week or Month in zone. A week starts on Monday.
func CalendarWindow(period Period, zone *time.Location) *Window {
	switch period {
	case Month:
		return MonthWindow(1, zone)
	case Week:
		return calendarWindow(Week, "week", "this week's", zone, func(today Date) (Date, Date) {
			monday := today - Date(today.Time().Weekday()+6)%7
			return monday, monday + 7
		})
	}
	return calendarWindow(Day, "day", "today's", zone, func(today Date) (Date, Date) { return today, today + 1 })
}

// MonthWindow returns a month that starts on a day from 1 to 31, or on the last
// day of a month that is shorter.
func MonthWindow(day int, zone *time.Location) *Window {
	name := "month"
	if day != 1 {
		name = fmt.Sprint("month from ", day)
	}
	w := calendarWindow(Month, name, "this month's", zone, func(today Date) (Date, Date) {
		year, month, _ := today.Time().Date()
		start := func(month time.Month) Date { return min(NewDate(year, month, day), NewDate(year, month+1, 0)) }
		if today < start(month) {
			month--
		}
		return start(month), start(month + 1)
	})
	w.phrase = "per month"
	return w
}

func calendarWindow(period Period, name, current string, zone *time.Location, bounds func(Date) (first, next Date)) *Window {
	return &Window{period: period, zone: zone, name: name, phrase: "per " + name, current: current, timing: &calendar{zone: zone, bounds: bounds}}
}

// calendar is the timing of windows that are whole days.
type calendar struct {
	zone *time.Location
	// bounds returns the first day of the window that holds today, and of the next.
	bounds func(today Date) (first, next Date)
	latest atomic.Pointer[Span]
}

func (c *calendar) span(now Micros) Span {
	if s := c.latest.Load(); s != nil && s.From <= now && now < s.To {
		return *s
	}
	first, next := c.bounds(DateOf(now, c.zone))
	s := &Span{From: first.Start(c.zone), To: next.Start(c.zone)}
	s.Expires = s.To
	c.latest.Store(s)
	return *s
}

func (c *calendar) length(now Micros) Micros {
	s := c.span(now)
	return s.To - s.From
}
