package budget

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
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

// Window says for how long a charge counts. It is safe for concurrent use.
type Window struct {
	period Period
	zone   *time.Location
	// name is the window as a config has it. See Phrase and Current for the other two.
	name, phrase, current string
	timing                timing
}

// timing dates the charges of one kind of window.
type timing interface {
	span(now Micros) Span
	length(now Micros) Micros
}

// Span is a stretch of wall time in which all charges share one expiry.
type Span struct {
	From, To Micros // To is not included
	Expires  Micros
}

// ParseWindow reads a window as a config has it, after the word "per" if there is one.
func ParseWindow(text string, zone *time.Location) (*Window, error) {
	w, err := parseWindow(text, zone)
	if err == nil {
		w.zone = zone
	}
	return w, err
}

func parseWindow(text string, zone *time.Location) (*Window, error) {
	const shortest, longest = time.Millisecond, 3660 * 24 * time.Hour
	name := strings.ToLower(strings.Join(strings.Fields(text), " "))
	switch period := Period(name); period {
	case Day, Week, Month:
		return CalendarWindow(period, zone), nil
	case PerRequest:
		return RequestWindow(), nil
	case Ever:
		return EverWindow(), nil
	case Concurrent:
		return ConcurrentWindow(), nil
	case "second", "minute", "hour":
		name = "1" + name[:1]
	}
	if rest, ok := strings.CutPrefix(name, "month from"); ok {
		day, err := strconv.Atoi(strings.TrimSpace(rest))
		if err != nil || day < 1 || day > 31 {
			return nil, fmt.Errorf("window %q needs a day of the month from 1 to 31, as in month from 15", text)
		}
		return MonthWindow(day, zone), nil
	}
	length, err := ParseDuration(name)
	switch {
	case err != nil || strings.HasSuffix(text, "M"): // "1M" may well mean a month
		return nil, fmt.Errorf("window %q is unknown; write request, second, minute, hour, day, week, month, or a duration such as 90m or 30d; "+
			"there are also month from <day>, ever and concurrent", text)
	case length < shortest || length > longest:
		return nil, fmt.Errorf("window %q must be from 1ms to 3660d", text)
	}
	return RollingWindow(length), nil
}

var inDays = regexp.MustCompile(`[0-9.]+d`)

// ParseDuration is time.ParseDuration with the unit "d" for 24 hours.
func ParseDuration(text string) (time.Duration, error) {
	var bad error
	length, err := time.ParseDuration(inDays.ReplaceAllStringFunc(text, func(match string) string {
		days, err := strconv.ParseFloat(strings.TrimSuffix(match, "d"), 64)
		bad = errors.Join(bad, err)
		return strconv.FormatFloat(24*days, 'f', -1, 64) + "h"
	}))
	return length, errors.Join(bad, err)
}

// Period returns the kind of the window.
func (w *Window) Period() Period { return w.period }

// HasCounters is false for a window that caps each request by itself.
func (w *Window) HasCounters() bool { return w.period != PerRequest }

// Concurrent reports whether a charge counts only while its request is in flight.
func (w *Window) Concurrent() bool { return w.period == Concurrent }

// Accumulates reports whether a charge still counts after its request has ended.
func (w *Window) Accumulates() bool { return w.HasCounters() && !w.Concurrent() }

// Calendar reports whether the window resets at fixed times.
func (w *Window) Calendar() bool { return w.period == Day || w.period == Week || w.period == Month }

// Rolling reports whether each charge counts for one length from when it was made.
func (w *Window) Rolling() bool { return w.period == Rolling }

// Resets reports whether room returns as time passes.
func (w *Window) Resets() bool { return w.Calendar() || w.Rolling() }

// Span returns the span that holds now. It expires Never unless the window resets.
func (w *Window) Span(now Micros) Span { return w.timing.span(now) }

// Length returns the length of the window that holds now, or 0 unless the window resets.
func (w *Window) Length(now Micros) Micros { return w.timing.length(now) }

// Life returns the running time after which a charge made now has expired,
// whatever the wall clock says by then.
func (w *Window) Life(now Micros) Micros {
	if !w.Resets() {
		return Never
	}
	length := w.Length(now)
	return length + 2*length/grains
}

// GrantExpires returns the wall time at which a grant made now ends.
func (w *Window) GrantExpires(now Micros) Micros {
	if w.Rolling() {
		return now + w.Length(now)
	}
	return w.Span(now).Expires
}

// String returns the window as a config has it: "day", "90m", "month from 15", "ever".
func (w *Window) String() string { return w.name }

// Phrase returns the words that follow an amount in a sentence: "per day", "at once", "in all".
func (w *Window) Phrase() string { return w.phrase }

// Current returns "today's", "this week's" or "this month's", and "" unless the
// window follows the calendar.
func (w *Window) Current() string { return w.current }

// Zone returns the time zone of the calendar, and of the days in a report.
func (w *Window) Zone() *time.Location { return w.zone }

// Signature is equal for two windows exactly when they expire charges alike.
// Ledgers keep it, so it is part of their format.
func (w *Window) Signature() string {
	if w.Calendar() {
		return w.name + " " + w.zone.String()
	}
	return w.name + " UTC"
}
