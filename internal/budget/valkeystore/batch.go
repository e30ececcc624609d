package valkeystore

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// batch is the jobs that one call will do.
type batch struct {
	jobs  []*job
	timer *time.Timer
	done  chan struct{}
	// mu guards the data of the jobs, which their callers take back once over is set.
	mu   sync.Mutex
	over bool
	err  error
}

// job is a caller's part in a call: a request to judge, or else steps to write
// and a reply to read.
type job struct {
	reservation
	reserving bool
	// recent asks that the request's counters be remembered.
	recent bool
	write  func(*call)
	read   func(*reply)
	err    error
}

// do has a call made with the steps that write adds, and passes its reply to
// read. Either may be nil.
func (l *lane) do(write func(*call), read func(*reply)) error {
	l.mu.Lock()
	return l.awaitUnlock(&job{write: write, read: read})
}

// sync writes all that the lane has put off, and returns the budget's time.
func (l *lane) sync() (clock serverClock, err error) {
	err = l.do(nil, func(r *reply) { clock = r.clock })
	return clock, err
}

// awaitUnlock queues a job, lets go of the lock, and waits for the job.
func (l *lane) awaitUnlock(j *job) error {
	if err := l.down; err != nil {
		l.mu.Unlock()
		return err
	}
	if n := len(l.queue); n == 0 || len(l.queue[n-1].jobs) == maxBatch {
		b := &batch{jobs: make([]*job, 0, 32), done: make(chan struct{})}
		b.timer = time.AfterFunc(budget.Patience, func() { l.giveUp(b) })
		l.queue = append(l.queue, b)
		l.signal()
	}
	b := l.queue[len(l.queue)-1]
	b.jobs = append(b.jobs, j)
	l.mu.Unlock()
	<-b.done
	if b.err != nil {
		return b.err
	}
	return j.err
}

var errSlow = fmt.Errorf("no answer within %s", budget.Patience)

// giveUp fails a batch that has waited too long, and with it all later jobs
// until the server answers.
func (l *lane) giveUp(b *batch) {
	b.unlessOver(func() {
		l.mu.Lock()
		if l.cause == nil {
			l.cause = l.store.unavailable(errSlow)
		}
		l.down, b.err = l.cause, l.cause
		l.queue = slices.DeleteFunc(l.queue, func(other *batch) bool { return other == b })
		l.mu.Unlock()
		l.store.troubles.begin(l, b.err)
		b.end()
	})
}

// unlessOver runs use if the batch's callers are still waiting, and reports whether they were.
func (b *batch) unlessOver(use func()) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.over {
		return false
	}
	use()
	return true
}

func (b *batch) end() {
	b.over = true
	close(b.done)
}

func (b *batch) write(c *call) {
	for _, j := range b.jobs {
		if j.write != nil {
			j.write(c)
		}
	}
	for _, reserving := range [...]bool{true, false} {
		for _, j := range b.jobs {
			if j.request != nil && j.reserving == reserving {
				j.offset = c.request(j.request, reserving)
			}
		}
	}
}
