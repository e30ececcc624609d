package boltstore

import (
	"errors"
	"maps"
	"os"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var errLossOpen = errors.New("a repair has left limits in this ledger used up, which no other store can take over; " +
	"run Caddy on it until their windows end, or reset them")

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
	if s.allLost {
		return nil, errLossOpen
	}
	snapshot := &budget.Snapshot{Secret: s.file.identity.secret[:], Now: now, Changed: s.changed}
	for name, b := range s.books {
		if b.paused {
			snapshot.Paused = append(snapshot.Paused, name)
		}
		for memoName, m := range b.memos {
			if b.memo(memoName, now) != "" {
				snapshot.Memos = append(snapshot.Memos, budget.MemoSnapshot{Budget: name, Name: memoName, Text: m.text, Expires: m.expires})
			}
		}
	}
	for id, t := range s.tables {
		if t.loss != nil && (t.loss.slot.Expires == 0 || t.loss.slot.Counts(now)) {
			return nil, errLossOpen
		}
		table := budget.TableSnapshot{ID: id, Window: t.signature, Set: maps.Clone(t.amounts)}
		for c := range t.all {
			slots := slices.DeleteFunc(slices.Clone(c.slots), func(slot budget.Slot) bool { return slot.Empty() || !slot.Counts(now) })
			if len(slots) > 0 {
				table.Counters = append(table.Counters, budget.CounterSnapshot{Key: c.key, Revealed: c.plain(), Slots: slots})
			}
		}
		if len(table.Counters)+len(table.Set) > 0 {
			snapshot.Tables = append(snapshot.Tables, table)
		}
	}
	return snapshot, nil
}
