package valkeystore

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/valkey-io/valkey-go"
	"golang.org/x/sync/errgroup"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// readAtOnce is how many counters one command reads. It bounds how long the server is kept from others.
const readAtOnce = 1000

// Counters implements budget.Store.
func (s *Store) Counters(ctx context.Context, q budget.CounterQuery) ([]budget.Counter, error) {
	l, err := s.lane(q.Limit.Budget)
	if err != nil || !counted(q.Limit) {
		return nil, err
	}
	r := counterReader{store: s, table: l.tableOf(q.Limit), page: budget.NewPage(q)}
	if r.clock, err = l.sync(); err != nil {
		return nil, err
	}
	var state map[string]string
	var reads errgroup.Group
	reads.Go(func() (err error) {
		state, err = s.fields(ctx, l.keys.state, []string{r.table.field, r.table.amountsField})
		return err
	})
	reads.Go(func() (err error) {
		r.refusals, err = s.lastRefusals(ctx, r.table)
		return err
	})
	if err := reads.Wait(); err != nil {
		return nil, err
	}
	r.hasAmounts = state[r.table.amountsField] != ""

	switch {
	case q.Refusing:
		err = r.readKeys(ctx, slices.Collect(maps.Keys(r.refusals)))
	// A table of format 1 is mixed until all its counters are in the index.
	case q.MostUsed || q.Containing != "" || q.After == "" && q.Count > 10*readAtOnce || state[r.table.field] == windowMixed:
		err = s.scan(ctx, r.table.counters, func(values map[string]string) error {
			return r.add(ctx, slices.Collect(maps.Keys(values)), values)
		})
	default:
		err = r.readInOrder(ctx, q)
	}
	return r.page.Counters(), err
}

// counterReader fills a page with the counters of one table.
type counterReader struct {
	store      *Store
	table      *table
	clock      serverClock
	refusals   map[string]lastRefusal
	hasAmounts bool
	page       *budget.Page
}

// readInOrder reads only as far as the page reaches.
func (r *counterReader) readInOrder(ctx context.Context, q budget.CounterQuery) error {
	from, count := "-", min(q.Count, readAtOnce)
	if q.After != "" {
		from = "(" + q.After
	}
	for !r.page.Full() {
		keys, err := ask(ctx, r.store, func(ctx context.Context, c valkey.Client) ([]string, error) {
			return c.Do(ctx, c.B().Zrange().Key(r.table.order).Min(from).Max("+").Bylex().Limit(0, int64(count)).Build()).AsStrSlice()
		})
		if err == nil {
			err = r.readKeys(ctx, keys)
		}
		if err != nil || len(keys) < count {
			return err
		}
		from, count = "("+keys[len(keys)-1], readAtOnce
	}
	return nil
}

func (r *counterReader) readKeys(ctx context.Context, keys []string) error {
	values, err := r.store.fields(ctx, r.table.counters, keys)
	if err != nil {
		return err
	}
	return r.add(ctx, keys, values)
}

func (r *counterReader) add(ctx context.Context, keys []string, values map[string]string) (err error) {
	var amounts map[string]string
	if r.hasAmounts {
		if amounts, err = r.store.fields(ctx, r.table.amounts, keys); err != nil {
			return err
		}
	}
	var stored budget.StoredCounter
	for _, key := range keys {
		stored = budget.StoredCounter{Key: key, Slots: stored.Slots[:0]}
		if stored.Revealed, stored.Slots, err = decodeCounter(stored.Slots, values[key], &r.clock); err != nil {
			return r.store.unavailable(err)
		}
		if amount, set := amounts[key]; set {
			stored.Set = new(decodeAmount(amount))
		}
		last := r.refusals[key]
		stored.Refused, stored.Revealed = last.Refused, cmp.Or(stored.Revealed, last.revealed)
		r.page.Add(&stored, r.clock.Instant)
	}
	return nil
}

// scan passes every field of a hash to visit, some at a time and perhaps more than once.
func (s *Store) scan(ctx context.Context, hash string, visit func(fields map[string]string) error) error {
	fields := map[string]string{}
	for cursor := uint64(0); ; {
		page, err := ask(ctx, s, func(ctx context.Context, c valkey.Client) (valkey.ScanEntry, error) {
			return c.Do(ctx, c.B().Hscan().Key(hash).Cursor(cursor).Count(readAtOnce).Build()).AsScanEntry()
		})
		clear(fields)
		for pair := range slices.Chunk(page.Elements, 2) {
			fields[pair[0]] = pair[1]
		}
		if err == nil {
			err = visit(fields)
		}
		if cursor = page.Cursor; err != nil || cursor == 0 {
			return err
		}
	}
}

// SetAmounts implements budget.Store.
func (s *Store) SetAmounts(ctx context.Context, limits []*budget.Limit) ([]map[string]budget.Amount, error) {
	amounts := make([]map[string]budget.Amount, len(limits))
	return amounts, concurrently(limits, func(i int, limit *budget.Limit) error {
		l, err := s.lane(limit.Budget)
		if err != nil {
			return err
		}
		amounts[i] = map[string]budget.Amount{}
		return s.scan(ctx, l.tableOf(limit).amounts, func(fields map[string]string) error {
			for key, value := range fields {
				amounts[i][key] = decodeAmount(value)
			}
			return nil
		})
	})
}

// Summary implements budget.Store.
func (s *Store) Summary(ctx context.Context, limits []*budget.Limit) (budget.Summary, error) {
	var lanes []*lane
	byLane := map[*lane][]int{}
	for i, limit := range limits {
		l, err := s.lane(limit.Budget)
		if err != nil {
			return budget.Summary{}, err
		}
		if byLane[l] = append(byLane[l], i); len(byLane[l]) == 1 {
			lanes = append(lanes, l)
		}
	}
	summary := budget.Summary{Now: s.clock().Wall, Limits: make([]budget.LimitSummary, len(limits))}
	if err := concurrently(lanes, func(n int, l *lane) error {
		clock, state, err := l.readState()
		if err != nil {
			return err
		} else if n == 0 {
			summary.Now = clock.Wall
		}
		return concurrently(byLane[l], func(_, i int) (err error) {
			if summary.Limits[i].Spent = decodeAmount(state[fieldSpent+limits[i].Name]); counted(limits[i]) {
				summary.Limits[i].Keys, err = s.liveKeys(ctx, l.tableOf(limits[i]), clock.Wall)
			}
			return err
		})
	}); err != nil {
		return budget.Summary{}, err
	}
	ledger, err := s.fields(ctx, s.ledgerKey(), []string{fieldCreated})
	summary.Created = parseTime(ledger[fieldCreated])
	return summary, err
}

func (s *Store) liveKeys(ctx context.Context, t *table, wall budget.Micros) (int, error) {
	n, err := ask(ctx, s, func(ctx context.Context, c valkey.Client) (int64, error) {
		return c.Do(ctx, c.B().Zcount().Key(t.live).Min(formatTime(wall+1)).Max("+inf").Build()).AsInt64()
	})
	return int(n), err
}
