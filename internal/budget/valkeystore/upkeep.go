package valkeystore

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// lease is how long a gateway may be silent before others settle its
	// requests in flight as uncertain.
	lease = 5 * budget.Second
	// idleBeats is how many seconds pass between upkeeps while nothing is in flight.
	idleBeats = 5
	// historyEvery is the running time between two prunings of the history.
	historyEvery = 3600 * budget.Second
)

// keepUp renews the lane's lease, and cleans up after the budget. A step that
// fails is tried again at the next beat, and the lane logs the outage.
func (l *lane) keepUp(ctx context.Context) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	var u upkeep
	for beat := 1; ; beat++ {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		l.mu.Lock()
		l.forgetOldLocked(l.store.clock())
		busy := l.inFlight > 0
		l.mu.Unlock()
		if busy {
			l.hurry()
		}
		if busy || u.othersInFlight || beat%idleBeats == 1 {
			_ = u.run(ctx, l)
		}
	}
}

type upkeep struct {
	othersInFlight bool
	// first is the first time on the server's wall clock and this gateway's running one.
	first           budget.Instant
	historyPrunedAt budget.Micros
}

func (u *upkeep) run(ctx context.Context, l *lane) error {
	s := l.store
	state, err := s.hash(ctx, l.keys.state)
	if err != nil {
		return err
	}
	l.mu.Lock()
	contact := l.contact
	l.mu.Unlock()
	if u.first.Wall == 0 && contact.clock.serial != 0 {
		u.first = budget.Instant{Wall: contact.clock.Wall, Running: contact.sent}
	}
	// A wall clock that jumps ahead while we run deletes nothing.
	horizon := min(contact.clock.Wall, u.first.Wall+contact.sent-u.first.Running) - s.retain()

	var clock serverClock
	var self string
	for more := true; more; {
		if err := l.do(func(c *call) {
			for field := range state {
				if id, ok := parseTableField(l.name, field); ok {
					numberIn(&c.tables, l.table(id))
				}
			}
			c.step(stepTidy).times(horizon)
			self = c.owners[0]
		}, func(r *reply) { clock, more = r.clock, r.status == statusMore }); err != nil {
			return err
		}
	}
	err = errors.Join(s.register(ctx, l.name), u.reap(ctx, l, self, clock.Running))
	if horizon > 0 && horizon-u.historyPrunedAt >= min(historyEvery, s.retain()) {
		u.historyPrunedAt = horizon
		err = errors.Join(err, l.pruneHistory(ctx, horizon))
	}
	return err
}

// reap settles the requests of gateways that have gone.
func (u *upkeep) reap(ctx context.Context, l *lane, self string, running budget.Micros) error {
	owners, err := l.owners(ctx)
	owners = slices.DeleteFunc(owners, func(owner valkey.ZScore) bool { return owner.Member == self })
	u.othersInFlight = len(owners) > 0
	l.mu.Lock()
	// After an outage, the others get as long to come back as they would have had.
	steady := l.cause == nil && l.contact.received-l.contact.steadySince >= lease
	l.mu.Unlock()
	for _, owner := range owners {
		if steady && running-budget.Micros(owner.Score) >= lease {
			err = errors.Join(err, l.closeFlights(ctx, owner.Member))
		}
	}
	return err
}

func (l *lane) owners(ctx context.Context) ([]valkey.ZScore, error) {
	return ask(ctx, l.store, func(ctx context.Context, c valkey.Client) ([]valkey.ZScore, error) {
		return c.Do(ctx, c.B().Zrange().Key(l.keys.owners).Min("0").Max("-1").Withscores().Build()).AsZScores()
	})
}

// closeFlights settles all that an owner has open as uncertain.
func (l *lane) closeFlights(ctx context.Context, owner string) error {
	fields, err := l.store.hash(ctx, owner)
	if err != nil {
		return err
	}
	open, err := l.restoreAll(owner, fields)
	if err != nil {
		return err
	}
	slices.SortFunc(open, func(a, b reservation) int { return a.position().compare(b.position()) })
	l.settleAll(open, budget.Uncertain)
	return l.do(func(c *call) { numberIn(&c.owners, owner) }, nil)
}

func (l *lane) pruneHistory(ctx context.Context, horizon budget.Micros) error {
	_, err := ask(ctx, l.store, func(ctx context.Context, c valkey.Client) (int64, error) {
		fields, err := c.Do(ctx, c.B().Hkeys().Key(l.keys.history).Build()).AsStrSlice()
		fields = slices.DeleteFunc(fields, func(field string) bool {
			start, _, _ := parseHistoryField(field)
			return start >= budget.HourOf(horizon)
		})
		if len(fields) == 0 {
			return 0, err
		}
		return c.Do(ctx, c.B().Hdel().Key(l.keys.history).Field(fields...).Build()).AsInt64()
	})
	return err
}

// finish writes what the lane has put off, and settles what is still open.
func (l *lane) finish(ctx context.Context) error {
	l.mu.Lock()
	unused, open := l.contact.clock.serial == 0 && len(l.queue) == 0, l.inFlight > 0
	l.mu.Unlock()
	if unused {
		return nil
	}
	var self string
	if err := l.do(func(c *call) { self = c.owners[0] }, nil); err != nil {
		return err
	}
	if open {
		if err := l.closeFlights(ctx, self); err != nil {
			return err
		}
	}
	return l.store.register(ctx, l.name)
}
