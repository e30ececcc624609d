package boltstore

import (
	"maps"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// rowBytes is about the size of one counter in the log.
	rowBytes = 64
	// spareLog is how much outdated log is never worth a compaction.
	spareLog = 1 << 20
	// compactStride is how many counters a compaction adds to one commit.
	compactStride = 4096
)

// tidy prunes memory and the log until the store closes.
func (s *Store) tidy() {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-s.stop:
			return
		case <-ticker.C:
			s.tidyOnce()
		}
	}
}

func (s *Store) tidyOnce() {
	s.tidying.Lock()
	defer s.tidying.Unlock()
	now, err := s.lock()
	if err != nil {
		return
	}
	defer s.mu.Unlock()
	rows := 0
	for _, t := range s.tables {
		if now.Running-t.sweptAt >= t.sweepEvery(now) {
			s.sweepLocked(t, now)
		}
		if t.index != nil && now.Running-t.index.usedAt > indexIdle {
			t.index = nil
		}
		rows += len(t.counters)
	}
	if now.Running-s.historySweptAt >= min(heartbeat, s.retain) {
		s.historySweptAt = now.Running
		for a := range s.eachAccount {
			maps.DeleteFunc(a.hours, func(start budget.Micros, h *hour) bool {
				return outlived(budget.Instant{Wall: start + 3600*budget.Second, Running: h.touched}, s.retain, now)
			})
			s.closeDaysLocked(a, now)
		}
		for _, b := range s.books {
			maps.DeleteFunc(b.memos, func(_ string, m memo) bool { return m.fades <= now.Running })
		}
	}
	for a := range s.eachAccount {
		rows += len(a.hours)
		for _, d := range a.days {
			rows += len(d.Rows)
		}
	}
	// A daily compaction also rids the file of keys that have expired.
	if s.logBytes > spareLog+max(3*rows*rowBytes, 2*s.compactedBytes) || now.Running-s.compactedAt > 86400*budget.Second {
		s.compactLocked(now)
	}
}

// outlived reports whether a record is older than retain on both clocks, so
// that a wall clock that is wrong deletes nothing.
func outlived(written budget.Instant, retain budget.Micros, now budget.Instant) bool {
	return now.Wall-written.Wall > retain && now.Running-written.Running > retain
}

func (t *table) sweepEvery(now budget.Instant) budget.Micros {
	const longest = 600 * budget.Second
	if t.window == nil {
		return longest
	}
	return min(t.window.Life(now.Wall)/4, longest)
}

// sweepLocked deletes what has faded. The log needs no word of it, because it
// will have faded when it is read too.
func (s *Store) sweepLocked(t *table, now budget.Instant) {
	t.sweptAt = now.Running
	for c := range s.scanLocked(t.all) {
		t.drop(c, func(slot budget.Slot) bool { return slot.Fades <= now.Running })
		if c.lead == nil && !c.dirty {
			t.forgetIfEmpty(c)
		}
	}
}

// compactLocked writes everything again, a little in each commit, and then lets
// go of the segments from before it began.
func (s *Store) compactLocked(now budget.Instant) {
	first, outdated := s.nextSegment, s.logBytes
	for a := range s.eachAccount {
		a.touch()
		for _, h := range a.hours {
			a.touchHour(h)
		}
	}
	s.encodeSettings(s.settings())
	for res := s.newest; res != nil; res = res.older {
		res.upToDate = false
	}
	commit := func() bool {
		if s.down != nil {
			return false
		}
		b := s.awaitLocked()
		s.mu.Unlock()
		defer s.mu.Lock()
		return b.wait() == nil
	}
	written := 0
	for _, t := range s.tables {
		for c := range t.all {
			t.touch(c)
			if written++; written%compactStride == 0 && !commit() {
				return
			}
		}
	}
	for a := range s.eachAccount {
		for _, d := range slices.Clone(a.days) {
			for row := range d.Rows {
				d.touch(row)
			}
			if len(d.Rows) >= compactStride/4 && !commit() {
				return
			}
		}
	}
	if commit() {
		s.firstSegment, s.logBytes, s.dirty = first, s.logBytes-outdated, true
		s.compactedBytes, s.compactedAt = s.logBytes, now.Running
	}
}
