package valkeystore

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/valkey-io/valkey-go"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// leaseBeats is for how many seconds a gateway may be silent, while the server
	// answers, before others settle its requests in flight as uncertain.
	leaseBeats = 5
	// tidyBeats is how many seconds pass between two tidyings.
	tidyBeats = 5
	// historyEvery is the time between two prunings of the history.
	historyEvery = 3600 * budget.Second
)

// upkeep is what a lane's cleaning up remembers from one beat to the next.
type upkeep struct {
	*lane
	// silences holds the gateways that have requests in flight.
	silences map[string]silence
	// first is the first time on the server's wall clock and this gateway's running one.
	first           budget.Instant
	historyPrunedAt budget.Micros
}

// silence is for how many beats in a row a gateway's last call has been the same.
type silence struct {
	serial float64
	beats  int
}

// keepUp cleans up after the budget. A step that fails is tried again later, and
// the lane logs the outage.
func (l *lane) keepUp(ctx context.Context) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	u := upkeep{lane: l}
	for beat := 0; ; beat++ {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		l.mu.Lock()
		l.forgetOldLocked(l.store.clock())
		l.mu.Unlock()
		_ = u.reap(ctx)
		if beat%tidyBeats == 0 {
			_ = u.tidy(ctx)
		}
	}
}

func (u *upkeep) tidy(ctx context.Context) error {
	s := u.store
	clock, state, err := u.readState(ctx)
	if err != nil {
		return err
	}
	running := s.clock().Running
	if u.first.Wall == 0 {
		u.first = budget.Instant{Wall: clock.Wall, Running: running}
	}
	// A wall clock that jumps ahead while we run deletes nothing.
	horizon := min(clock.Wall, u.first.Wall+running-u.first.Running) - s.retain()
	for more := true; more; {
		if err := u.do(func(c *call) {
			for field := range state {
				if id, ok := parseTableField(u.name, field); ok {
					numberIn(&c.tables, u.table(id))
				}
			}
			c.step(stepTidy).times(horizon)
		}, func(r *reply) { more = r.status == statusMore }); err != nil {
			return err
		}
	}
	if horizon-u.historyPrunedAt >= min(historyEvery, s.retain()) {
		if err := u.pruneHistory(ctx, horizon); err != nil {
			return err
		}
		u.historyPrunedAt = horizon
	}
	return s.register(ctx, u.name)
}

// reap settles the requests of gateways that have gone. An outage starts the
// count of their silence anew, so that they have time to come back from it.
func (u *upkeep) reap(ctx context.Context) error {
	owners, err := u.owners(ctx)
	before := u.silences
	u.silences = map[string]silence{}
	if len(owners) > 0 {
		// This shows that we live, and that the others could: a server that answers
		// may still refuse to write, as when it is out of memory.
		if _, err := u.sync(); err != nil {
			return err
		}
	}
	for _, owner := range owners {
		now := silence{serial: owner.Score}
		if last := before[owner.Member]; last.serial == now.serial {
			now.beats = last.beats + 1
		}
		if u.silences[owner.Member] = now; now.beats >= leaseBeats {
			err = errors.Join(err, u.takeOver(ctx, owner.Member))
		}
	}
	return err
}

// takeOver settles a silent gateway's requests. That happens once whoever does
// it, and the claim is so that it is also reported once.
func (l *lane) takeOver(ctx context.Context, owner string) error {
	claimed, err := ask(ctx, l.store, func(ctx context.Context, c valkey.Client) (bool, error) {
		err := c.Do(ctx, c.B().Set().Key(owner+":claim").Value("1").Nx().ExSeconds(leaseBeats).Build()).Error()
		if valkey.IsValkeyNil(err) {
			return false, nil
		}
		return true, err
	})
	if err != nil || !claimed {
		return err
	}
	n, err := l.closeFlights(ctx, owner)
	if n > 0 {
		l.store.log().Warn("a gateway has stopped or lost the server; what it may have spent stays charged, and is journalled as uncertain",
			zap.String("budget", l.name), zap.Int("requests_in_flight", n))
	}
	for range n {
		l.store.options.Recovered(l.name)
	}
	return err
}

func (l *lane) owners(ctx context.Context) ([]valkey.ZScore, error) {
	return ask(ctx, l.store, func(ctx context.Context, c valkey.Client) ([]valkey.ZScore, error) {
		return c.Do(ctx, c.B().Zrange().Key(l.keys.owners).Min("0").Max("-1").Withscores().Build()).AsZScores()
	})
}

// closeFlights settles all that an owner has open as uncertain, and returns how many requests that is.
func (l *lane) closeFlights(ctx context.Context, owner string) (int, error) {
	fields, err := l.store.hash(ctx, owner)
	if err != nil {
		return 0, err
	}
	open, err := l.restoreAll(owner, fields)
	if err != nil {
		return 0, err
	}
	slices.SortFunc(open, func(a, b reservation) int { return a.position().compare(b.position()) })
	l.settleAll(open, budget.Uncertain)
	return len(open), l.do(func(c *call) { numberIn(&c.owners, owner) }, nil)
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
		if _, err := l.closeFlights(ctx, self); err != nil {
			return err
		}
	}
	return l.store.register(ctx, l.name)
}
