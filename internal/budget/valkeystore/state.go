package valkeystore

import (
	"context"
	"slices"
	"sync"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// refusedKeys is how many of a limit's keys the server is sure to remember the last refusal of.
const refusedKeys = 1000

// lastRefusal is the last request that a counter refused, at any gateway. Whether
// the counter is refusing is worked out from it anew each time.
type lastRefusal struct {
	budget.Refused
	revealed string
}

func (m *message) noteRefusals(t *table, refusals map[string]lastRefusal) {
	p := m.step(stepRefused)
	p.count(numberIn(&m.keys, t.refused[0]))
	p.count(numberIn(&m.keys, t.refused[1]))
	p.count(refusedKeys)
	p.count(int(budget.RefusingFor.Seconds()))
	p.count(len(refusals))
	var value packer
	for key, refusal := range refusals {
		p.text(key)
		value = value[:0]
		value.times(refusal.At)
		value.amount(refusal.Cost)
		p.text(string(value), refusal.revealed)
	}
}

func (s *Store) lastRefusals(ctx context.Context, t *table) (map[string]lastRefusal, error) {
	var hashes [2]map[string]string
	err := concurrently(t.refused[:], func(i int, key string) (err error) {
		hashes[i], err = s.hash(ctx, key)
		return err
	})
	refusals := map[string]lastRefusal{}
	for _, fields := range slices.Backward(hashes[:]) {
		for key, value := range fields {
			u := unpacker{data: value}
			refused := budget.Refused{At: u.time(), Cost: u.amount()}
			refusals[key] = lastRefusal{refused, u.data}
		}
	}
	return refusals, err
}

// stateCache is the last answer of State, which one caller at a time renews.
type stateCache struct {
	mu       sync.Mutex
	refusing []budget.Refusing
	seen     budget.Micros // this gateway's running time
	valid    bool
}

// State implements budget.Store.
func (s *Store) State(ctx context.Context, name string) (budget.State, error) {
	l, err := s.lane(name)
	if err != nil {
		return budget.State{}, err
	}
	cache := &l.state
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if now := s.clock().Running; !cache.valid || now-cache.seen >= recentFor {
		cache.refusing, err = l.refusing(ctx)
		if cache.valid, cache.seen = err == nil, now; err != nil {
			return budget.State{}, err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return budget.State{Paused: l.paused, Refusing: cache.refusing}, l.down
}

// refusing judges the last refusal of each shared limit again, by this gateway's config.
func (l *lane) refusing(ctx context.Context) ([]budget.Refusing, error) {
	l.mu.Lock()
	shared := slices.DeleteFunc(slices.Clone(l.configured), func(limit *budget.Limit) bool { return !limit.Shared() })
	l.mu.Unlock()
	counters := make([]budget.StoredCounter, len(shared))
	var now budget.Instant
	err := l.do(func(m *message) {
		for _, limit := range shared {
			m.counter(m.tableOf(limit), "", "")
		}
	}, func(r *reply) {
		now = r.clock.Instant
		for i, limit := range shared {
			counter := r.counter(r.message.tableOf(limit), &budget.Charge{Limit: limit})
			if counters[i].Slots = slices.Clone(counter.slots); counter.set {
				counters[i].Set = &counter.amount
			}
		}
	})
	if err != nil {
		return nil, err
	}
	if err := concurrently(shared, func(i int, limit *budget.Limit) error {
		refusals, err := l.store.lastRefusals(ctx, l.tableOf(limit))
		counters[i].Refused = refusals[""].Refused
		return err
	}); err != nil {
		return nil, err
	}
	var state budget.State
	for i, limit := range shared {
		state.AddRefusing(limit, &counters[i], now)
	}
	return state.Refusing, nil
}
