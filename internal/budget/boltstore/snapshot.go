package boltstore

import (
	"errors"
	"os"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// ReadSnapshot returns the live use in a ledger that no process has open.
func ReadSnapshot(path string) (*budget.Snapshot, error) {
	if _, err := os.Stat(path); err != nil {
		return nil, err // Open would create it
	}
	s, err := Open(path, Options{})
	if err != nil {
		return nil, err
	}
	snapshot, err := s.snapshot()
	return snapshot, errors.Join(err, s.Close())
}

func (s *Store) snapshot() (*budget.Snapshot, error) {
	now, err := s.lock()
	if err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	snapshot := &budget.Snapshot{Secret: s.file.identity.secret[:], Now: now}
	for name, b := range s.books {
		if b.whole.paused {
			snapshot.Paused = append(snapshot.Paused, name)
		}
	}
	for id, t := range s.tables {
		table := budget.TableSnapshot{ID: id, Window: t.signature}
		for _, c := range t.counters {
			slots := slices.DeleteFunc(slices.Clone(c.slots), func(slot budget.Slot) bool { return slot.Used == 0 || !slot.Counts(now) })
			if len(slots) > 0 {
				table.Counters = append(table.Counters, budget.CounterSnapshot{Key: c.key, Revealed: c.plain(), Slots: slots})
			}
		}
		if len(table.Counters) > 0 {
			snapshot.Tables = append(snapshot.Tables, table)
		}
	}
	return snapshot, nil
}
