package boltstore

import (
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// change runs apply under the lock, and waits until its changes are on disk.
func (s *Store) change(apply func(now budget.Instant)) error {
	now, err := s.lock()
	if err != nil {
		return err
	}
	apply(now)
	commit := s.awaitLocked()
	s.mu.Unlock()
	if err := commit.wait(); err != nil {
		return fmt.Errorf("%w; the change will be written if the ledger recovers before Caddy stops", err)
	}
	return nil
}

// changeCounter is change for one counter. It fills in the charge's standing afterwards.
func (s *Store) changeCounter(charge *budget.Charge, apply func(*table, budget.Instant)) error {
	return s.change(func(now budget.Instant) {
		t := s.tableLocked(charge.Limit, now)
		apply(t, now)
		after := *charge
		after.Cost = 0
		t.judgeOwn(&after, now)
		charge.Standing = after.Standing
	})
}

// claimForOperator returns the counter that an operator's change goes to. A key
// that was typed as its hash does not erase what a request has revealed.
func (t *table) claimForOperator(charge *budget.Charge, now budget.Instant) *counter {
	named := *charge
	t.lookUp(&named)
	c := t.claim(nil, &named, now)
	if charge.Revealed != "" {
		c.reveal(charge.Revealed)
	}
	t.touch(c)
	return c
}

// Grant implements budget.Store. A repeat waits for the disk too, since the first may not be there yet.
func (s *Store) Grant(_ context.Context, charge *budget.Charge, id string) (granted bool, _ error) {
	if err := charge.Limit.NeedUse(); err != nil {
		return false, err
	}
	err := s.changeCounter(charge, func(t *table, now budget.Instant) {
		b := t.account.book
		if id != "" {
			if b.memo(budget.GrantMemo(id), now) != "" {
				return
			}
			s.writeMemoLocked(b, budget.GrantMemo(id), "granted", 0, now)
		}
		t.grant(t.claimForOperator(charge, now), t.windowFor(charge.Limit), charge.Cost, now)
		s.recordLocked(b, new(charge.GrantEntry(now.Wall, id)))
		granted = true
	})
	return granted, err
}

// Reset implements budget.Store.
func (s *Store) Reset(_ context.Context, charge *budget.Charge) error {
	if err := charge.Limit.NeedUse(); err != nil {
		return err
	}
	return s.changeCounter(charge, func(t *table, now budget.Instant) {
		var used budget.Amount
		if c := t.counters[charge.Key]; c != nil {
			used = budget.Judge(c.slots, t.windowFor(charge.Limit), charge.Amount, 0, now).Used
			t.drop(c, func(slot budget.Slot) bool { return slot.Used >= 0 })
			t.touch(c)
			c.lead.revoke()
		}
		if charge.MayShare() && len(t.inheritance(now)) > 0 {
			window := t.windowFor(charge.Limit)
			cleared := t.newSlot(window, window.Span(now.Wall).Expires, now)
			cleared.Member = budget.Cleared
			t.add(t.counter(charge.Key), cleared, 0, now)
		}
		s.freeLocked(t, charge.Key)
		s.recordLocked(t.account.book, new(charge.Entry(now.Wall, budget.ActionReset, used)))
	})
}

// SetAmount implements budget.Store.
func (s *Store) SetAmount(_ context.Context, charge *budget.Charge, amount *budget.Amount) error {
	if err := charge.Limit.NeedCounters(); err != nil {
		return err
	}
	return s.changeCounter(charge, func(t *table, now budget.Instant) {
		if !t.concurrent {
			// The key is about to stop sharing the overflow, and its lead was sized for another amount.
			t.claimForOperator(charge, now).lead.revoke()
		}
		if delete(t.amounts, charge.Key); amount != nil {
			t.amounts[charge.Key] = *amount
		}
		encodeAmount(s.settings(), t, charge.Key)
		s.recordLocked(t.account.book, new(charge.SetEntry(now.Wall, amount)))
	})
}

// SetAmounts implements budget.Store.
func (s *Store) SetAmounts(_ context.Context, limits []*budget.Limit) ([]map[string]budget.Amount, error) {
	now, err := s.lock()
	if err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	amounts := make([]map[string]budget.Amount, len(limits))
	for i, l := range limits {
		if l.Window.HasCounters() {
			amounts[i] = maps.Clone(s.tableLocked(l, now).amounts)
		}
	}
	return amounts, nil
}

// SetPaused implements budget.Store.
func (s *Store) SetPaused(_ context.Context, name string, paused bool) error {
	return s.change(func(now budget.Instant) {
		b := s.book(name)
		b.paused = paused
		encodePause(s.settings(), b)
		s.recordLocked(b, new(budget.PauseEntry(now.Wall, name, paused)))
	})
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
