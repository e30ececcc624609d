package boltstore

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// act makes an operator's change under the lock, and journals it durably.
func (s *Store) act(change func(now budget.Instant) budget.Entry) error {
	now, err := s.lock()
	if err != nil {
		return err
	}
	entry := change(now)
	s.recordLocked(&entry)
	commit := s.awaitLocked()
	s.mu.Unlock()
	if err := commit.wait(); err != nil {
		return fmt.Errorf("%w; the change will be written if the ledger recovers before Caddy stops", err)
	}
	return nil
}

// adjust changes one counter, and journals the amount that change returns.
func (s *Store) adjust(charge *budget.Charge, action budget.Action, change func(*table, *counter, budget.Instant) budget.Amount) error {
	if err := charge.Limit.NeedCounters(); err != nil {
		return err
	}
	return s.act(func(now budget.Instant) budget.Entry {
		t := s.tableLocked(charge.Limit, now)
		c := t.counter(charge.Key)
		if charge.Revealed != "" {
			c.reveal(charge.Revealed)
		}
		amount := change(t, c, now)
		t.touch(c)
		charge.Standing = budget.Judge(c.slots, t.windowFor(charge.Limit), charge.Amount, 0, now)
		return charge.Entry(now.Wall, action, amount)
	})
}

// Grant implements budget.Store.
func (s *Store) Grant(_ context.Context, charge *budget.Charge, _ string) (bool, error) {
	return true, s.grant(charge)
}

func (s *Store) grant(charge *budget.Charge) error {
	return s.adjust(charge, budget.ActionGrant, func(t *table, c *counter, now budget.Instant) budget.Amount {
		window := t.windowFor(charge.Limit)
		expires := now.Wall + window.Length(now.Wall)
		if window.Calendar() {
			expires = window.Span(now.Wall).Expires
		}
		t.add(c, t.newSlot(window, expires, now), -charge.Cost, now)
		return charge.Cost
	})
}

// Reset implements budget.Store.
func (s *Store) Reset(_ context.Context, charge *budget.Charge) error {
	return s.adjust(charge, budget.ActionReset, func(t *table, c *counter, now budget.Instant) budget.Amount {
		used := budget.Judge(c.slots, t.windowFor(charge.Limit), charge.Amount, 0, now).Used
		t.drop(c, func(slot budget.Slot) bool { return slot.Used >= 0 })
		if c.lease != nil {
			c.lease.revoke()
		}
		return used
	})
}

// SetPaused implements budget.Store.
func (s *Store) SetPaused(_ context.Context, name string, paused bool) error {
	return s.act(func(now budget.Instant) budget.Entry {
		whole := s.book(name).whole
		whole.paused = paused
		whole.touch()
		return budget.PauseEntry(now.Wall, name, paused)
	})
}

// Counters implements budget.Store.
func (s *Store) Counters(_ context.Context, q budget.CounterQuery) ([]budget.Counter, error) {
	now, err := s.lock()
	if err != nil {
		return nil, err
	}
	page := budget.NewPage(q)
	for c := range s.strollLocked(s.tableLocked(q.Limit, now)) {
		page.Offer(c.key, c.plain(), c.slots, now)
	}
	s.mu.Unlock()
	return page.Counters(), nil
}

// stride is how many counters a walk visits before it lets requests in.
const stride = 2048

// strollLocked walks the counters of t, and lets go of the lock between strides.
func (s *Store) strollLocked(t *table) func(yield func(*counter) bool) {
	return func(yield func(*counter) bool) {
		visited := 0
		for _, c := range t.counters {
			if !yield(c) {
				return
			}
			if visited++; visited%stride == 0 {
				s.mu.Unlock()
				runtime.Gosched()
				s.mu.Lock()
			}
		}
	}
}

// flush commits all that has happened so far.
func (s *Store) flush() error {
	if _, err := s.lock(); err != nil {
		return err
	}
	commit := s.awaitLocked()
	s.mu.Unlock()
	return commit.wait()
}

// Backup implements budget.Store. It goes through a temporary file, because a
// slow reader of the ledger itself would block commits.
func (s *Store) Backup(_ context.Context, w io.Writer) error {
	if err := s.flush(); err != nil {
		return err
	}
	temp, err := os.CreateTemp(filepath.Dir(s.file.path), filepath.Base(s.file.path)+".backup-*")
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	defer temp.Close()
	var size int64
	if err := s.file.view(func(tx *bbolt.Tx) (err error) {
		size, err = tx.WriteTo(temp)
		return err
	}); err != nil {
		return err
	}
	_, err = io.Copy(w, io.NewSectionReader(temp, 0, size))
	return err
}
