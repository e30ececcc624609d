package boltstore

import (
	"fmt"
	"maps"
	"slices"

	"go.etcd.io/bbolt"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// load opens the file and makes its contents the store's memory.
func (s *Store) load() error {
	identity, err := s.file.open()
	if err != nil {
		return err
	}
	r := replay{memory: newMemory(), open: map[int64][]byte{}}
	var open []openCharge
	err = s.file.view(func(tx *bbolt.Tx) (err error) {
		if r.firstSegment, r.nextSegment, err = readLog(tx, r.segment); err != nil {
			return err
		}
		for _, id := range slices.Sorted(maps.Keys(r.open)) {
			open = append(open, openCharge{id, (&budget.Decoder{Data: r.open[id]}).Entry()})
		}
		return checkJournal(tx)
	})
	if err != nil {
		_ = s.file.close() // the error that matters is the first
		return fmt.Errorf("%w: %w", errDamaged, err)
	}
	s.file.identity, r.created = identity, identity.created

	s.mu.Lock()
	s.memory = r.memory
	s.clock.resume(r.clock)
	gaps := s.recoverLocked(open, s.nowLocked())
	s.hasher.Store(budget.NewHasher(identity.secret[:]))
	configured := s.limits != nil
	s.mu.Unlock()
	if len(open)+gaps > 0 {
		s.log().Warn("the last run did not stop cleanly; what it may have spent stays charged, and is journalled as uncertain",
			zap.Int("requests_in_flight", len(open)), zap.Int("busy_counters", gaps))
	}
	if configured {
		s.applyLimits()
	}
	return nil
}

type openCharge struct {
	id    int64
	entry budget.Entry
}

// recoverLocked books what a crash left undecided: the requests that were in
// flight, and the marks of busy counters. It returns the number of marks.
func (s *Store) recoverLocked(open []openCharge, now budget.Instant) (gaps int) {
	book := func(entry *budget.Entry) {
		for _, line := range entry.Lines {
			s.book(entry.Budget).account(line.Limit).spend(entry.At, line.Amount, now)
		}
		s.recordLocked(entry)
		s.recovered(entry.Budget)
	}
	for _, charge := range open {
		book(&charge.entry)
		s.book(charge.entry.Budget).whole.spend(charge.entry.At, budget.One, now)
		encodeSettled(&s.events, charge.id)
	}
	for _, t := range s.tables {
		for _, c := range t.counters {
			mark := &c.slots[len(c.slots)-1]
			if mark.Held == 0 {
				continue
			}
			book(&budget.Entry{
				At: now.Wall, Action: budget.ActionGap, Budget: t.id.Budget, Outcome: budget.Uncertain, Cost: mark.Held,
				Lines: []budget.Line{{Limit: t.id.Limit, Key: c.key, Revealed: c.plain(), Amount: mark.Held}},
			})
			mark.Held = 0
			t.touch(c)
			gaps++
		}
	}
	return gaps
}
