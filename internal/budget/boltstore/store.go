// Package boltstore keeps a ledger in one bbolt file.
//
// Requests are judged in memory. Every change marks its row as dirty,
// and one goroutine appends the dirty rows to a log, in a commit that all
// waiting requests share. Appending costs the same however many keys there are.
// A busy counter does not wait at all: see lead.
package boltstore

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Options are the surroundings of a Store. The zero value is ready for use.
type Options struct {
	// Clock defaults to the system's.
	Clock budget.Clock
	// Log returns the logger that is current. The default discards.
	Log func() *zap.Logger
	// Recovered is told the budget of each charge that a crash has left uncertain.
	Recovered func(budget string)
}

// Store is a budget.Store in a file that one process holds.
type Store struct {
	log       func() *zap.Logger
	recovered func(budget string)
	file      file
	hasher    atomic.Pointer[budget.Hasher] // nil until the file has been loaded

	wake           chan struct{} // asks for a commit now
	stop           chan struct{}
	stopped        chan error
	closing        sync.Once
	tidying        sync.Mutex
	indexing       sync.Mutex // held while a keyIndex is made or used
	warnedOfDamage atomic.Bool

	mu     sync.Mutex
	down   error // why the store cannot be used, or nil
	clock  clock
	limits []*budget.Limit
	retain budget.Micros
	*memory
	next *batch // collects what the next commit will write
	// eager is how many more commits may be made just to keep the record fresh.
	// It runs out under load, and is refilled when the store is quiet.
	eager int
}

var _ budget.Store = (*Store)(nil)

// Open loads the ledger at path, and creates it if there is none. It fails only
// if it cannot be created. If the file is locked, or its counters are damaged,
// the store is down until it opens, and the file is left as it is.
func Open(path string, options Options) (*Store, error) {
	if options.Clock == nil {
		options.Clock = budget.SystemClock()
	}
	if options.Log == nil {
		options.Log = zap.NewNop
	}
	if options.Recovered == nil {
		options.Recovered = func(string) {}
	}
	s := &Store{
		log: options.Log, recovered: options.Recovered, file: file{path: path, log: options.Log}, clock: clock{read: options.Clock},
		wake: make(chan struct{}, 1), stop: make(chan struct{}), stopped: make(chan error, 1),
		retain: budget.Micros(budget.DefaultRetain.Microseconds()),
		memory: newMemory(), next: newBatch(), eager: eagerCommits,
	}
	if s.file.missing() {
		if err := s.create(); err != nil {
			return nil, err
		}
	}
	if err := s.load(); err != nil {
		s.fail(err)
	}
	go s.run()
	return s, nil
}

func (s *Store) create() error {
	if err := s.file.create(s.clock.read().Wall); err != nil {
		return fmt.Errorf("cannot create the ledger %s: %w", s.file.path, err)
	}
	s.log().Warn("created a new, empty ledger; if there was one before, every budget has just been refilled",
		zap.String("file", s.file.path))
	return nil
}

// fail takes the store down, and logs each new cause once.
func (s *Store) fail(cause error) {
	err := fmt.Errorf("%w: %s: %w", budget.ErrUnavailable, s.file.path, cause)
	if errors.Is(cause, errDamaged) {
		err = fmt.Errorf("%w; see caddy budget repair", err)
	}
	s.mu.Lock()
	previous := s.down
	if !errors.Is(previous, errClosed) {
		s.down = err
	}
	s.mu.Unlock()
	if previous == nil || previous.Error() != err.Error() {
		s.log().Error("the ledger cannot be used, so spending requests get 503",
			zap.String("file", s.file.path), zap.Error(cause), zap.String("remedy", remedy(cause)))
	}
}

// revive undoes fail.
func (s *Store) revive() {
	s.mu.Lock()
	wasDown := s.down != nil && !errors.Is(s.down, errClosed)
	if wasDown {
		s.down = nil
	}
	s.mu.Unlock()
	if wasDown {
		s.log().Info("the ledger works again", zap.String("file", s.file.path))
	}
}

// lock takes the store's lock and reads the clock, unless the store is down.
func (s *Store) lock() (budget.Instant, error) {
	s.mu.Lock()
	if err := s.down; err != nil {
		s.mu.Unlock()
		return budget.Instant{}, err
	}
	return s.nowLocked(), nil
}

// Hasher implements budget.Store.
func (s *Store) Hasher(context.Context) (*budget.Hasher, error) {
	if h := s.hasher.Load(); h != nil {
		return h, nil
	}
	if _, err := s.lock(); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	return s.hasher.Load(), nil
}

// Configure implements budget.Store.
func (s *Store) Configure(limits []*budget.Limit, retain time.Duration) {
	s.mu.Lock()
	s.limits, s.retain = limits, budget.Micros(retain.Microseconds())
	s.mu.Unlock()
	if s.hasher.Load() != nil {
		s.applyLimits()
	}
}

func (s *Store) applyLimits() {
	s.mu.Lock()
	now := s.nowLocked()
	clear(s.tableOf)
	for a := range s.eachAccount {
		a.inForce = nil
	}
	claimed := map[*table]bool{}
	for _, l := range s.limits {
		t := s.tableLocked(l, now)
		s.setWindowLocked(t, l.Window, now)
		t.account.follow(l)
		claimed[t] = true
	}
	if len(s.limits) > 0 {
		s.dropUndatedLossesLocked()
	}
	orphans := map[budget.TableID]int{}
	var usedUp []budget.TableID
	for id, t := range s.tables {
		if keys := t.live(now); keys > 0 && !claimed[t] {
			orphans[id] = keys
		}
		if claimed[t] && t.lostUntil("", now) != 0 {
			usedUp = append(usedUp, id)
		}
	}
	s.nudgeLocked()
	s.mu.Unlock()
	for id, keys := range orphans {
		budget.WarnOrphan(s.log(), id, keys)
	}
	for _, id := range usedUp {
		s.log().Warn("a repair may have lost some of this limit's use, so it is used up until its window ends; caddy budget reset frees it sooner",
			zap.String("budget", id.Budget), zap.String("limit", id.Limit))
	}
}

var errClosed = fmt.Errorf("%w: it is closed", budget.ErrUnavailable)

// Close implements budget.Store.
func (s *Store) Close() (err error) {
	s.closing.Do(func() {
		s.mu.Lock()
		s.down = errClosed
		for _, l := range s.leads {
			l.revoke()
		}
		s.mu.Unlock()
		close(s.stop)
		select {
		case err = <-s.stopped:
		case <-time.After(4 * budget.Patience):
			err = fmt.Errorf("closing %s: %w", s.file.path, errStalled)
		}
	})
	return err
}
