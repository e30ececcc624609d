package valkeystore

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// settings is what Configure was last given.
type settings struct {
	limits []*budget.Limit
	retain budget.Micros
	// tried is closed after the first attempt to apply them to the ledger.
	tried chan struct{}
}

func (s *Store) retain() budget.Micros { return s.settings.Load().retain }

// configureWait is how long Configure waits. Requests may be waiting for it, and
// then for budget.Patience, and must have an answer within two seconds.
const configureWait = 250 * time.Millisecond

// Configure implements budget.Store. What takes long, such as carrying very
// many counters into another window, goes on in the background.
func (s *Store) Configure(limits []*budget.Limit, retain time.Duration) {
	byLane := map[*lane][]*budget.Limit{}
	for _, limit := range limits {
		if l, err := s.lane(limit.Budget); err == nil {
			byLane[l] = append(byLane[l], limit)
		}
	}
	for _, l := range *s.lanes.Load() {
		l.configure(byLane[l])
	}
	wanted := &settings{limits: limits, retain: budget.Micros(retain.Microseconds()), tried: make(chan struct{})}
	s.settings.Store(wanted)
	select {
	case s.configured <- struct{}{}:
	default:
	}
	select {
	case <-wanted.tried:
	case <-time.After(s.options.configureWait):
	}
}

func (l *lane) configure(limits []*budget.Limit) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.configured = limits
	clear(l.claimed)
	for _, limit := range limits {
		if counted(limit) {
			l.tableOfLocked(limit).window.Store(windowOf(limit.Window))
		}
	}
}

func (s *Store) keepConfigured() {
	var retry <-chan time.Time
	var last *settings
	for {
		select {
		case <-s.configured:
		case <-retry:
		case <-s.ctx.Done():
			return
		}
		wanted := s.settings.Load()
		if wanted == last && retry == nil {
			continue
		}
		if retry = nil; s.apply(s.ctx, wanted.limits) != nil {
			retry = time.After(retryEvery)
		}
		if wanted != last {
			close(wanted.tried)
		}
		last = wanted
	}
}

// apply carries use into windows that have changed, completes an upgrade from
// format 1, and warns of counters that no limit claims.
func (s *Store) apply(ctx context.Context, limits []*budget.Limit) error {
	if err := s.importSnapshot(); err != nil {
		return err
	}
	lanes, err := s.lanesOf(ctx, "")
	if err != nil {
		return err
	}
	orphans := make([]map[budget.TableID]int, len(lanes))
	if err := concurrently(lanes, func(i int, l *lane) (err error) {
		orphans[i], err = l.apply(ctx, limits)
		return err
	}); err != nil {
		return err
	}
	for _, some := range orphans {
		for id, keys := range some {
			if keys > 0 {
				budget.WarnOrphan(s.log(), id, keys)
			}
		}
	}
	return nil
}

// apply returns how many live counters each table has that no limit claims.
func (l *lane) apply(ctx context.Context, limits []*budget.Limit) (orphans map[budget.TableID]int, _ error) {
	clock, state, err := l.readState()
	if err == nil {
		err = l.store.register(ctx, l.name)
	}
	if err != nil {
		return nil, err
	}
	orphans = map[budget.TableID]int{}
	for _, t := range l.tablesIn(state) {
		switch i := slices.IndexFunc(limits, func(limit *budget.Limit) bool { return limit.Budget == l.name && idOf(limit) == t.id }); {
		case t.id.concurrent:
		case i < 0:
			orphans[t.id.TableID], err = l.store.liveKeys(ctx, t, clock.Wall)
		case counted(limits[i]) && state[t.field] != strconv.Itoa(t.window.Load().sum):
			err = l.carry(ctx, t, clock.Instant)
		}
		if err != nil {
			return nil, err
		}
	}
	if last := state[fieldUpgraded]; last != "" {
		err = l.totalOldJournal(ctx, last)
	}
	return orphans, err
}

// tablesIn returns the tables that a budget's state lists.
func (l *lane) tablesIn(state map[string]string) (tables []*table) {
	for field := range state {
		if id, ok := parseTableField(l.name, field); ok {
			tables = append(tables, l.table(id))
		}
	}
	return tables
}

// carry moves what counts at one moment into the table's window. It may be
// repeated, by any gateway, because it leaves the slots of that window alone.
func (l *lane) carry(ctx context.Context, t *table, at budget.Instant) error {
	w := t.window.Load()
	err := l.store.scan(ctx, t.counters, func(counters map[string]string) error {
		return l.do(func(m *message) {
			for key := range counters {
				p := m.step(stepCarry)
				p.count(m.counter(t, key, ""))
				p.times(at.Wall, w.Span(at.Wall).Expires, at.Running+w.Life(at.Wall))
			}
		}, nil)
	})
	if err != nil {
		return err
	}
	return l.do(func(m *message) { m.setState(t.field, strconv.Itoa(w.sum)) }, nil)
}
