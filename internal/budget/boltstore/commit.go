package boltstore

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// tick is how late a change that nobody waits for may be written.
	tick = 250 * time.Millisecond
	// gatherFor is the longest that a commit waits for more callers.
	gatherFor = 2 * time.Millisecond
	// heartbeat is how often an idle store commits, to record its running time.
	heartbeat = 60 * budget.Second
	// eagerCommits is the most that Store.eager holds.
	eagerCommits = 64
	// retryAfter is the shortest pause between attempts to use a failing file.
	retryAfter = 300 * time.Millisecond
	// recreateAfter is how long a file that was unusable must be missing before a
	// new one is made, so that putting a backup in its place opens no empty ledger.
	recreateAfter = 5 * time.Second
)

var errStalled = errors.New("the disk has not finished a write in time")

// batch is one commit, as those who wait for it see it.
type batch struct {
	done     chan struct{}
	err      error
	once     sync.Once
	watchdog *time.Timer // set once somebody waits
	hurried  bool
	// full is closed once enough callers are waiting, if the committer has asked for that.
	full              chan struct{}
	waiters, expected int
	gatheringSince    budget.Micros
}

func newBatch() *batch { return &batch{done: make(chan struct{})} }

// enough reports whether to start the commit: all expected callers have joined, or
// half have and the rest are late. The late ones keep the CPU busy while the disk works.
func (b *batch) enough(running budget.Micros) bool {
	const prompt = 300 * budget.Second / 1e6
	return b.waiters >= b.expected || 2*b.waiters >= b.expected && running-b.gatheringSince > prompt
}

func (b *batch) finish(err error) {
	b.once.Do(func() {
		if err != nil {
			b.err = fmt.Errorf("%w: %w", budget.ErrUnavailable, err)
		}
		close(b.done)
	})
}

// wait returns once the batch is on disk, or has failed. A nil batch is on disk.
func (b *batch) wait() error {
	if b == nil {
		return nil
	}
	<-b.done
	return b.err
}

// hurryLocked starts the next commit as soon as the current one is done.
func (s *Store) hurryLocked() {
	if s.dirty = true; !s.next.hurried {
		s.next.hurried = true
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}

// nudgeLocked hurries the next commit if the store has time to spare.
func (s *Store) nudgeLocked() {
	if s.dirty && s.eager > 0 && !s.next.hurried {
		s.eager--
		s.hurryLocked()
	}
}

// awaitLocked returns the commit that will hold every change made so far.
func (s *Store) awaitLocked() *batch {
	b := s.next
	if b.waiters++; b.full != nil && b.enough(s.clock.last.Running) {
		close(b.full)
		b.full = nil
	}
	if b.watchdog == nil {
		b.watchdog = time.AfterFunc(budget.Patience, func() { b.finish(errStalled) })
		s.hurryLocked()
	}
	return b
}

// run is the only goroutine that writes to the file.
func (s *Store) run() {
	var janitor sync.WaitGroup
	var err error
	if s.hasher.Load() != nil || s.loadEventually() {
		janitor.Go(s.tidy)
		err = s.commitUntilStopped()
	}
	janitor.Wait()
	s.stopped <- errors.Join(err, s.file.close())
}

func (s *Store) loadEventually() bool {
	lastSeen := time.Now()
	return s.retry(func() error {
		if !s.file.missing() {
			lastSeen = time.Now()
		} else if time.Since(lastSeen) > recreateAfter {
			if err := s.create(); err != nil {
				return err
			}
		}
		return s.load()
	})
}

// retry repeats attempt until it works, and reports false if the store closes first.
func (s *Store) retry(attempt func() error) bool {
	for pause := retryAfter; ; {
		select {
		case <-s.stop:
			return false
		case <-time.After(pause):
		}
		start := time.Now()
		err := attempt()
		if err == nil {
			s.revive()
			return true
		}
		s.fail(err)
		pause = max(retryAfter, 4*time.Since(start))
	}
}

func (s *Store) commitUntilStopped() error {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	gathering := time.NewTimer(gatherFor)
	var seg segment
	for {
		select {
		case <-s.stop:
			return s.commit(&seg)
		case <-s.wake:
			s.gather(gathering)
		case <-ticker.C:
			if !s.due(&seg) {
				continue
			}
		}
		if err := s.commit(&seg); err != nil {
			// Memory has moved on from this commit, so no later one makes sense without it.
			if !s.retry(func() error { return s.file.rewrite(&seg) }) {
				return err
			}
			s.wrote(&seg, 0)
		}
	}
}

// gather waits a moment for as many callers as the last commit served, since a
// commit costs about the same for one as for many. A lone caller is never delayed.
func (s *Store) gather(timer *time.Timer) {
	s.mu.Lock()
	b := s.next
	if b.waiters == 0 || b.waiters >= b.expected {
		s.mu.Unlock()
		return
	}
	full := make(chan struct{})
	b.full, b.gatheringSince = full, s.nowLocked().Running
	s.mu.Unlock()
	timer.Reset(gatherFor)
	select {
	case <-full:
	case <-timer.C:
	}
}

// due reports whether there is a reason to commit that nobody is waiting for.
func (s *Store) due(last *segment) bool {
	s.mu.Lock()
	now := s.nowLocked()
	s.reviewLeadsLocked(now)
	dirty := s.dirty
	if !dirty {
		s.eager = min(s.eager+2, eagerCommits)
	}
	s.mu.Unlock()
	return dirty || now.Running-last.at.Running > heartbeat || s.file.untidy || s.file.check() != nil
}

func (s *Store) commit(seg *segment) error {
	s.mu.Lock()
	b := s.next
	s.next = newBatch()
	s.fillSegmentLocked(seg, s.nowLocked())
	s.mu.Unlock()

	stalled := make(chan struct{})
	alarm := time.AfterFunc(budget.Patience, func() {
		s.fail(errStalled)
		close(stalled)
	})
	err := s.file.write(seg)
	if !alarm.Stop() {
		if <-stalled; err == nil {
			s.revive()
		}
	}
	if err == nil {
		s.wrote(seg, b.waiters)
	} else {
		s.fail(err) // before the waiters wake, so that no more join them
	}
	if b.watchdog != nil {
		b.watchdog.Stop()
	}
	b.finish(err)
	return err
}

func (s *Store) wrote(seg *segment, served int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.next.expected = s.next.waiters + served
	for _, l := range seg.leads {
		l.disk = l.writing
	}
	s.journal.wrote(seg)
	for _, closed := range seg.closedDays {
		closed.account.days = slices.DeleteFunc(closed.account.days, func(d *openDay) bool { return d == closed })
	}
}
