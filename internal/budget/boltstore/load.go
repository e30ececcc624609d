package boltstore

import (
	"maps"
	"slices"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// load opens the file and makes its contents the store's memory.
func (s *Store) load() error {
	var r *replay
	if err := s.file.open(func(sv *survey) (err error) {
		s.file.identity = sv.identity
		r, _, err = sv.replay()
		return err
	}); err != nil {
		return err
	}

	s.mu.Lock()
	s.memory = r.memory
	s.clock.resume(r.clock)
	gaps := s.recoverLocked(r, s.nowLocked())
	s.hasher.Store(budget.NewHasher(s.file.identity.secret[:]))
	configured := s.limits != nil
	s.mu.Unlock()
	if len(r.open)+gaps > 0 {
		s.log().Warn("the last run did not stop cleanly; what it may have spent stays charged, and is journalled as uncertain",
			zap.Int("requests_in_flight", len(r.open)), zap.Int("busy_counters", gaps))
	}
	if configured {
		s.applyLimits()
	}
	return nil
}

// recoverLocked books what a crash left undecided: the requests that were in
// flight, and the leads of busy counters. It returns the number of leads.
func (s *Store) recoverLocked(r *replay, now budget.Instant) (gaps int) {
	book := func(entry budget.Entry) *book {
		b := s.book(entry.Budget)
		for _, line := range entry.Lines {
			b.account(line.Limit).spend(entry.At, line.Key, line.Revealed, line.Amount, now)
		}
		s.recordLocked(b, &entry)
		s.recovered(entry.Budget)
		return b
	}
	for _, id := range slices.Sorted(maps.Keys(r.open)) {
		book(r.open[id]).countRequest(r.open[id].At, now)
		ints(&s.requestRows, rowSettled, id)
	}
	for _, t := range s.tables {
		for c := range t.all {
			lead := &c.slots[len(c.slots)-1]
			if lead.Held == 0 {
				continue
			}
			book(budget.Entry{
				At: r.clock.last.Wall, Action: budget.ActionGap, Budget: t.id.Budget, Outcome: budget.Uncertain, Cost: lead.Held,
				Lines: []budget.Line{{Limit: t.id.Limit, Key: c.key, Revealed: c.plain(), Amount: lead.Held}},
			})
			lead.Held = 0
			t.touch(c)
			gaps++
		}
	}
	return gaps
}
