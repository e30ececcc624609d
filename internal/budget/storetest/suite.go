// Package storetest is the one suite that every budget.Store must pass.
package storetest

import (
	"sync"
	"testing"
	"time"
	_ "time/tzdata" // the calendar tests name zones

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Open opens a ledger: an empty one at first, and the same one after each Close.
// The store must take all its time from clock, whose Running part starts anew
// at each call.
type Open func(clock budget.Clock, log func() *zap.Logger) (budget.Store, error)

// Run tests a kind of store. It calls newLedger once for each ledger it needs.
func Run(t *testing.T, newLedger func(t *testing.T) Open) {
	for _, group := range []struct {
		name  string
		tests []test
	}{
		{"reserve", reserveTests}, {"settle", settleTests}, {"windows", windowTests},
		{"keys", keyTests}, {"steering", steeringTests}, {"record", recordTests},
		{"flight", flightTests}, {"refusing", refusingTests}, {"settings", settingTests}, {"evidence", evidenceTests},
	} {
		t.Run(group.name, func(t *testing.T) {
			for _, test := range group.tests {
				t.Run(test.name, func(t *testing.T) {
					f := newFixture(t, newLedger(t))
					defer f.close()
					test.run(f)
				})
			}
		})
	}
	t.Run("model", func(t *testing.T) { runModel(t, newLedger) })
}

type test struct {
	name string
	run  func(f *fixture)
}

// Clock is a clock that moves only when it is told to. It is safe for concurrent use.
type Clock struct {
	mu  sync.Mutex
	now budget.Instant
}

// NewClock returns a clock that shows wall.
func NewClock(wall time.Time) *Clock {
	return &Clock{now: budget.Instant{Wall: budget.MicrosOf(wall)}}
}

// Now is a budget.Clock.
func (c *Clock) Now() budget.Instant {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now
}

// Advance lets time pass.
func (c *Clock) Advance(d time.Duration) { c.move(d, d) }

// Step sets the wall clock forward or back, while no time passes.
func (c *Clock) Step(d time.Duration) { c.move(d, 0) }

func (c *Clock) move(wall, running time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.now.Wall += micros(wall)
	c.now.Running += micros(running)
}

// restart starts the running time anew, as a new process does.
func (c *Clock) restart() { c.move(0, -duration(c.Now().Running)) }

func micros(d time.Duration) budget.Micros   { return budget.Micros(d.Microseconds()) }
func duration(m budget.Micros) time.Duration { return time.Duration(m) * time.Microsecond }
