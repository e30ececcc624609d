package valkeystore

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// group is the jobs that one message will do.
type group struct {
	jobs  []*job
	timer *time.Timer
	done  chan struct{}
	// mu guards the data of the jobs, which their callers take back once over is set.
	mu   sync.Mutex
	over bool
	err  error
}

// job is a caller's part in a message: a request to judge, or else steps to write
// and a reply to read.
type job struct {
	reservation
	reserving bool
	// recent asks that the request's counters be remembered.
	recent bool
	write  func(*message)
	read   func(*reply)
	err    error
}

// do sends a message with the steps that write adds, and passes its reply to
// read. Either may be nil.
func (l *lane) do(write func(*message), read func(*reply)) error {
	l.mu.Lock()
	return l.awaitUnlock(&job{write: write, read: read})
}

// sync writes all that the lane has put off, and returns the budget's time.
func (l *lane) sync() (clock serverClock, err error) {
	err = l.do(nil, func(r *reply) { clock = r.clock })
	return clock, err
}

// readState returns the budget's time and the fields of its state, after a sync.
func (l *lane) readState() (serverClock, map[string]string, error) {
	clock, err := l.sync()
	if err != nil {
		return clock, nil, err
	}
	state, err := l.store.hash(l.store.ctx, l.keys.state)
	return clock, state, err
}

// awaitUnlock queues a job, lets go of the lock, and waits for the job.
func (l *lane) awaitUnlock(j *job) error {
	if err := l.down; err != nil {
		l.mu.Unlock()
		return err
	}
	if n := len(l.queue); n == 0 || len(l.queue[n-1].jobs) == maxGroup {
		g := &group{jobs: make([]*job, 0, 32), done: make(chan struct{})}
		g.timer = time.AfterFunc(budget.Patience, func() { l.giveUp(g) })
		l.queue = append(l.queue, g)
		l.wakeLocked()
	}
	g := l.queue[len(l.queue)-1]
	g.jobs = append(g.jobs, j)
	l.mu.Unlock()
	<-g.done
	if g.err != nil {
		return g.err
	}
	return j.err
}

var errSlow = fmt.Errorf("no answer within %s", budget.Patience)

// giveUp fails a group that has waited too long, and with it all later jobs
// until the server answers.
func (l *lane) giveUp(g *group) {
	g.unlessOver(func() {
		l.mu.Lock()
		if l.cause == nil {
			l.cause = l.store.unavailable(errSlow)
		}
		l.down, g.err = l.cause, l.cause
		l.queue = slices.DeleteFunc(l.queue, func(other *group) bool { return other == g })
		l.mu.Unlock()
		l.store.outages.begin(l, g.err)
		g.end()
	})
}

// unlessOver runs use if the group's callers are still waiting, and reports whether they were.
func (g *group) unlessOver(use func()) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.over {
		return false
	}
	use()
	return true
}

func (g *group) end() {
	g.over = true
	close(g.done)
}

func (g *group) write(m *message) {
	for _, j := range g.jobs {
		if j.write != nil {
			j.write(m)
		}
	}
	for _, reserving := range [...]bool{true, false} {
		for _, j := range g.jobs {
			if j.request != nil && j.reserving == reserving {
				j.offset = m.request(j.request, reserving)
			}
		}
	}
}
