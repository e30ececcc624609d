package boltstore

import (
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// clock continues the ledger's running time from one process to the next, and
// notices when the wall clock is set.
type clock struct {
	read  budget.Clock
	start budget.Micros // the ledger's running time when read's was 0
	clockState
}

// clockState is the part of a clock that each commit records.
type clockState struct {
	last budget.Instant
	// behind is how far the wall clock has been set back since the running time
	// behindSince, and not forward again.
	behind, behindSince budget.Micros
}

// resume continues from a recorded state. Time spent down is not running time.
func (c *clock) resume(recorded clockState) {
	now := c.read()
	c.clockState, c.start = recorded, recorded.last.Running-now.Running
	c.last.Wall = max(c.last.Wall, now.Wall)
}

func (s *Store) nowLocked() budget.Instant {
	c := &s.clock
	now := c.read()
	now.Running += c.start
	step := now.Wall - c.last.Wall - (now.Running - c.last.Running)
	c.last = now
	switch {
	case step < -budget.Second:
		if c.behind == 0 {
			c.behindSince = now.Running
		}
		c.behind -= step
	case step > budget.Second && c.behind > 0:
		// Use that was dated while the clock ran behind would now look expired.
		correction := min(step, c.behind)
		c.behind -= correction
		before := budget.Instant{Wall: now.Wall - step, Running: now.Running}
		for _, t := range s.tables {
			if t.window != nil && t.window.Resets() {
				s.carryLocked(t, carry{at: before, bornSince: c.behindSince, expires: t.window.Span(before.Wall + correction).Expires})
			}
		}
	}
	return now
}
