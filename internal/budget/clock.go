package budget

import "time"

// Micros is a time or a duration in microseconds.
type Micros int64

// Second is one second.
const Second Micros = 1_000_000

// Never is the expiry of what no clock ends. With 30 years of running time added,
// it is still a number that a float64 holds exactly.
const Never Micros = 8e15

// MicrosOf returns t as microseconds since 1970.
func MicrosOf(t time.Time) Micros { return Micros(t.UnixMicro()) }

// Time reads m as microseconds since 1970, in UTC.
func (m Micros) Time() time.Time { return time.UnixMicro(int64(m)).UTC() }

// Seconds returns a duration in whole seconds, rounded up.
func (m Micros) Seconds() int64 { return int64((m + Second - 1) / Second) }

// Instant is a moment on two clocks. The wall clock says which window it is,
// but may be set wrongly. The running clock cannot be set: it only adds up time
// that has certainly passed, so it says when use is too old to matter.
type Instant struct {
	Wall    Micros // since 1970
	Running Micros // since any fixed point
}

// Clock tells a store the time.
type Clock func() Instant

// SystemClock returns the machine's clock, with a running time that starts now.
func SystemClock() Clock {
	start := time.Now()
	return func() Instant {
		now := time.Now()
		return Instant{Wall: MicrosOf(now), Running: Micros(now.Sub(start).Microseconds())}
	}
}
