package boltstore

import (
	"context"
	"iter"
	"runtime"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// scanStride is how many counters a scan visits before it lets requests in.
	scanStride = 2048
	// indexIdle is for how long an index is kept after its last page.
	indexIdle = 60 * budget.Second
)

// keyIndex is a table's counters in the order of their keys. It exists only
// while somebody pages through them, so that a page need not visit them all.
type keyIndex struct {
	sorted []*counter
	// added holds the counters that were made after the sorting began.
	added  []*counter
	usedAt budget.Micros // running time
}

// Counters implements budget.Store.
func (s *Store) Counters(_ context.Context, q budget.CounterQuery) ([]budget.Counter, error) {
	continued := q.After != "" && !q.MostUsed && !q.Refusing && !q.Limit.Window.Concurrent()
	if continued {
		s.indexing.Lock()
		defer s.indexing.Unlock()
	}
	now, err := s.lock()
	if err != nil {
		return nil, err
	}
	t, page := s.tableLocked(q.Limit, now), budget.NewPage(q)
	if !q.Refusing {
		page.Expect(len(t.counters))
	}
	add := func(c *counter) {
		stored := t.stored(c, now)
		page.Add(&stored, now)
	}
	switch {
	case q.Refusing:
		for key, revealed := range t.refusals.Keys {
			stored := t.storedUnder(key, now)
			stored.Revealed = revealed
			page.Add(&stored, now)
		}
		if q.Limit.Shared() {
			stored := t.storedUnder("", now)
			page.Add(&stored, now)
		}
	case continued:
		index := s.indexLocked(t, now)
		from, _ := slices.BinarySearchFunc(index.sorted, q.After, func(c *counter, key string) int { return strings.Compare(c.key, key) })
		for c := range s.scanLocked(slices.Values(index.sorted[from:])) {
			if add(c); page.Full() {
				break
			}
		}
		for c := range s.scanLocked(slices.Values(index.added)) {
			add(c)
		}
	default:
		for c := range s.scanLocked(t.all) {
			add(c)
		}
	}
	s.mu.Unlock()
	return page.Counters(), nil
}

// indexLocked returns an index of t with few added counters. It lets go of the lock to make one.
func (s *Store) indexLocked(t *table, now budget.Instant) *keyIndex {
	if index := t.index; index != nil && len(index.added) <= len(index.sorted)/16 {
		index.usedAt = now.Running
		return index
	}
	index := &keyIndex{usedAt: now.Running}
	t.index = index
	all := slices.AppendSeq(make([]*counter, 0, len(t.counters)), s.scanLocked(t.all))
	s.mu.Unlock()
	order := budget.OrderByKey(len(all), func(i int) string { return all[i].key })
	sorted := make([]*counter, len(order))
	for n, i := range order {
		sorted[n] = all[i]
	}
	s.mu.Lock()
	index.sorted = sorted
	return index
}

// scanLocked yields counters, and lets go of the lock between strides.
func (s *Store) scanLocked(counters iter.Seq[*counter]) iter.Seq[*counter] {
	return func(yield func(*counter) bool) {
		visited := 0
		for c := range counters {
			if !yield(c) {
				return
			}
			if visited++; visited%scanStride == 0 {
				s.mu.Unlock()
				runtime.Gosched()
				s.mu.Lock()
			}
		}
	}
}

func (t *table) storedUnder(key string, now budget.Instant) budget.StoredCounter {
	c := t.counters[key]
	if c == nil {
		c = &counter{key: key}
	}
	return t.stored(c, now)
}

func (t *table) stored(c *counter, now budget.Instant) budget.StoredCounter {
	stored := budget.StoredCounter{Key: c.key, Revealed: c.plain(), Slots: c.slots, Refused: t.account.refused, LostUntil: t.lostUntil(c.key, now)}
	if t.id.By != "" {
		stored.Refused = t.refusals.Last(c.key)
	}
	if amount, ok := t.amounts[c.key]; ok {
		stored.Set = new(amount)
	}
	return stored
}
