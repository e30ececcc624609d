package valkeystore

import (
	"context"
	"fmt"
	"strings"
	"sync"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// change is do for an operator, who must know that a failure may not be one.
func (l *lane) change(write func(*call), read func(*reply)) error {
	if err := l.do(write, read); err != nil {
		return fmt.Errorf("%w; the change may still take effect, so look before you repeat it", err)
	}
	return nil
}

// adjust changes one counter. It looks first, and journals the amount that write
// returns for the counter's standing then.
func (s *Store) adjust(charge *budget.Charge, action budget.Action, write func(c *call, counter int) budget.Amount) error {
	if err := charge.Limit.NeedCounters(); err != nil {
		return err
	}
	l, err := s.lane(charge.Limit.Budget)
	if err != nil {
		return err
	}
	t := l.tableOf(charge.Limit)
	var at budget.Micros
	judge := func(r *reply) {
		at = r.clock.Wall
		charge.Standing = budget.Judge(r.slotsOf(t, charge.Key), t.windowFor(charge.Limit), charge.Amount, 0, r.clock.Instant)
	}
	if err := l.do(func(c *call) { c.counter(t, charge.Key, "") }, judge); err != nil {
		return err
	}
	return l.change(func(c *call) {
		c.record(charge.Entry(at, action, write(c, c.counter(t, charge.Key, charge.Revealed))))
	}, judge)
}

// Grant implements budget.Store.
func (s *Store) Grant(_ context.Context, charge *budget.Charge, _ string) (bool, error) {
	return true, s.grant(charge)
}

func (s *Store) grant(charge *budget.Charge) error {
	return s.adjust(charge, budget.ActionGrant, func(c *call, counter int) budget.Amount {
		if charge.Cost > 0 {
			c.step(stepGrant).count(counter)
			c.steps.amount(-charge.Cost)
		}
		return charge.Cost
	})
}

// Reset implements budget.Store.
func (s *Store) Reset(_ context.Context, charge *budget.Charge) error {
	return s.adjust(charge, budget.ActionReset, func(c *call, counter int) budget.Amount {
		c.step(stepClear).count(counter)
		return charge.Standing.Used
	})
}

// SetPaused implements budget.Store.
func (s *Store) SetPaused(_ context.Context, name string, paused bool) error {
	l, err := s.lane(name)
	if err != nil {
		return err
	}
	clock, err := l.sync()
	if err != nil {
		return err
	}
	return l.change(func(c *call) {
		if paused {
			c.set(fieldPaused, "1")
		} else {
			c.set(fieldPaused, "")
		}
		c.record(budget.PauseEntry(clock.Wall, name, paused))
	}, nil)
}

// readState returns the budget's time and the fields of its state, with all
// that this gateway has put off.
func (l *lane) readState(ctx context.Context) (serverClock, map[string]string, error) {
	clock, err := l.sync()
	if err != nil {
		return clock, nil, err
	}
	state, err := l.store.hash(ctx, l.keys.state)
	return clock, state, err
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
		clock, fields, err := l.readState(ctx)
		if cache.valid = err == nil; err != nil {
			return budget.State{}, err
		}
		var state budget.State
		for field, at := range fields {
			if limit, ok := strings.CutPrefix(field, fieldRefused); ok {
				state.AddRefusal(limit, parseTime(at), clock.Wall)
			}
		}
		cache.refusing, cache.seen = state.Refusing, now
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return budget.State{Paused: l.paused, Refusing: cache.refusing}, l.down
}

// Counters implements budget.Store.
func (s *Store) Counters(ctx context.Context, q budget.CounterQuery) ([]budget.Counter, error) {
	l, err := s.lane(q.Limit.Budget)
	if err != nil || !counted(q.Limit) {
		return nil, err
	}
	clock, err := l.sync()
	if err != nil {
		return nil, err
	}
	page := budget.NewPage(q)
	var slots []budget.Slot
	err = s.scan(ctx, l.tableOf(q.Limit), func(keysAndValues []string) (err error) {
		for i := 0; i+1 < len(keysAndValues); i += 2 {
			var revealed string
			if revealed, slots, err = decodeCounter(slots[:0], keysAndValues[i+1], &clock); err != nil {
				return s.unavailable(err)
			}
			page.Offer(keysAndValues[i], revealed, slots, clock.Instant)
		}
		return nil
	})
	return page.Counters(), err
}

// Summary implements budget.Store.
func (s *Store) Summary(ctx context.Context, limits []*budget.Limit) (budget.Summary, error) {
	summary := budget.Summary{Now: s.clock().Wall, Limits: make([]budget.LimitSummary, len(limits))}
	states := map[*lane]map[string]string{}
	for i, limit := range limits {
		l, err := s.lane(limit.Budget)
		if err == nil && states[l] == nil {
			var clock serverClock
			clock, states[l], err = l.readState(ctx)
			summary.Now = clock.Wall
		}
		if err == nil && counted(limit) {
			summary.Limits[i].Keys, err = s.liveKeys(ctx, l.tableOf(limit), summary.Now)
		}
		if err != nil {
			return budget.Summary{}, err
		}
		summary.Limits[i].Spent = (&unpacker{data: states[l][fieldSpent+limit.Name]}).amount()
	}
	ledger, err := s.hash(ctx, s.ledgerKey())
	summary.Created = parseTime(ledger[fieldCreated])
	return summary, err
}

// History implements budget.Store.
func (s *Store) History(ctx context.Context, name string, since budget.Micros) (hours []budget.Hour, _ error) {
	lanes, err := s.lanesOf(ctx, name)
	if err != nil {
		return nil, err
	}
	for _, l := range lanes {
		clock, err := l.sync()
		if err != nil {
			return nil, err
		}
		fields, err := s.hash(ctx, l.keys.history)
		if err != nil {
			return nil, err
		}
		rows := map[hourID]budget.Hour{}
		for field, value := range fields {
			start, figure, limit := parseHistoryField(field)
			h := rows[hourID{start, limit}]
			h.Start, h.Budget, h.Limit = start, l.name, limit
			switch amount := (&unpacker{data: value}).amount(); figure {
			case figureSpent:
				h.Spent = amount
			case figureRefused:
				h.Refused = int64(amount)
			case figureShadowRefused:
				h.ShadowRefused = int64(amount)
			}
			rows[hourID{start, limit}] = h
		}
		for _, h := range rows {
			if h.Start >= budget.HourOf(max(since, clock.Wall-s.retain())) {
				hours = append(hours, h)
			}
		}
	}
	budget.SortHours(hours)
	return hours, nil
}
