package valkeystore

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/valkey-io/valkey-go"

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
	for _, l := range *s.lanes.Load() {
		l.mu.Lock()
		clear(l.claimed)
		l.mu.Unlock()
	}
	for _, limit := range limits {
		if l, err := s.lane(limit.Budget); err == nil && counted(limit) {
			l.tableOf(limit).window.Store(windowOf(limit.Window))
		}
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

// apply carries use into windows that have changed, and warns of orphans.
func (s *Store) apply(ctx context.Context, limits []*budget.Limit) error {
	if err := s.importSnapshot(); err != nil {
		return err
	}
	lanes, err := s.lanesOf(ctx, "")
	if err != nil {
		return err
	}
	orphans := map[budget.TableID]int{}
	for _, l := range lanes {
		clock, state, err := l.readState(ctx)
		if err == nil {
			err = s.register(ctx, l.name)
		}
		if err != nil {
			return err
		}
		for field, window := range state {
			id, ok := parseTableField(l.name, field)
			if !ok {
				continue
			}
			t := l.table(id)
			switch i := slices.IndexFunc(limits, func(limit *budget.Limit) bool { return limit.Table() == id }); {
			case i < 0:
				orphans[id], err = s.liveKeys(ctx, t, clock.Wall)
			case counted(limits[i]) && window != strconv.Itoa(t.window.Load().sum):
				err = l.carry(ctx, t, clock.Instant)
			}
			if err != nil {
				return err
			}
		}
	}
	for id, keys := range orphans {
		if keys > 0 {
			budget.WarnOrphan(s.log(), id, keys)
		}
	}
	return nil
}

// carry moves what counts at one moment into the table's window. It may be
// repeated, by any gateway, because it leaves the slots of that window alone.
func (l *lane) carry(ctx context.Context, t *table, at budget.Instant) error {
	w := t.window.Load()
	err := l.store.scan(ctx, t, func(keysAndValues []string) error {
		return l.do(func(c *call) {
			for i := 0; i < len(keysAndValues); i += 2 {
				p := c.step(stepCarry)
				p.count(c.counter(t, keysAndValues[i], ""))
				p.times(at.Wall, w.Span(at.Wall).Expires, at.Running+w.Life(at.Wall))
			}
		}, nil)
	})
	if err != nil {
		return err
	}
	return l.do(func(c *call) { c.set(t.field, strconv.Itoa(w.sum)) }, nil)
}

// scan passes every counter of t to visit, some at a time and perhaps more than once.
func (s *Store) scan(ctx context.Context, t *table, visit func(keysAndValues []string) error) error {
	for cursor := uint64(0); ; {
		page, err := ask(ctx, s, func(ctx context.Context, c valkey.Client) (valkey.ScanEntry, error) {
			return c.Do(ctx, c.B().Hscan().Key(t.keys[0]).Cursor(cursor).Count(500).Build()).AsScanEntry()
		})
		if err == nil {
			err = visit(page.Elements)
		}
		if cursor = page.Cursor; err != nil || cursor == 0 {
			return err
		}
	}
}

func (s *Store) liveKeys(ctx context.Context, t *table, wall budget.Micros) (int, error) {
	n, err := ask(ctx, s, func(ctx context.Context, c valkey.Client) (int64, error) {
		return c.Do(ctx, c.B().Zcount().Key(t.keys[1]).Min(formatTime(wall+1)).Max("+inf").Build()).AsInt64()
	})
	return int(n), err
}
