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
	// silentBeats is for how many seconds a gateway may be silent, while the server
	// answers, before others settle its requests in flight as uncertain. That also
	// frees its places in concurrent limits.
	silentBeats = 5
	// tidyBeats is how many seconds pass between two tidyings.
	tidyBeats = 5
	// pruneEvery is the time between two prunings of the history and the day totals.
	pruneEvery = 3600 * budget.Second
)

// upkeep is what a lane's cleaning up remembers from one beat to the next.
type upkeep struct {
	*lane
	// silences holds the gateways that have requests in flight.
	silences map[string]silence
	// first is the first time on the server's wall clock and this gateway's running one.
	first    budget.Instant
	prunedAt budget.Micros
	// neededAt is the last beat at which the budget was configured or had requests in flight.
	neededAt int
}

// silence is for how many beats in a row a gateway's last message has been the same.
type silence struct {
	serial float64
	beats  int
}

// keepUp cleans up after the budget, once a second. A step that fails is tried
// again later, and the lane logs the outage. It stops the lane when the store
// closes, or when the config lacks the budget and nothing is left to do.
func (l *lane) keepUp(ctx context.Context) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	u := upkeep{lane: l}
	for beat := 0; !u.stopIfDone(ctx, beat); beat++ {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			continue
		}
		l.mu.Lock()
		l.forgetOldLocked(l.store.clock())
		l.mu.Unlock()
		_ = u.settleAbandoned(ctx)
		if beat%tidyBeats == 0 {
			_ = u.tidy(ctx)
		}
	}
}

func (u *upkeep) stopIfDone(ctx context.Context, beat int) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.configured) > 0 || u.inFlight > 0 {
		u.neededAt = beat
	}
	// Another gateway's requests are watched for long enough to tell whether it has gone.
	unneeded := beat - u.neededAt
	done := ctx.Err() != nil || unneeded > 0 && len(u.silences) == 0 || unneeded > silentBeats+1
	if done {
		u.stopLocked()
	}
	return done
}

func (u *upkeep) tidy(ctx context.Context) error {
	s := u.store
	clock, state, err := u.readState()
	if err != nil {
		return err
	}
	running := s.clock().Running
	if u.first.Wall == 0 {
		u.first = budget.Instant{Wall: clock.Wall, Running: running}
	}
	// A wall clock that jumps ahead while we run deletes nothing.
	now := min(clock.Wall, u.first.Wall+running-u.first.Running)
	horizon := now - s.retain()
	for more := true; more; {
		if err := u.do(func(m *message) {
			for _, t := range u.tablesIn(state) {
				numberIn(&m.tables, t)
			}
			m.step(stepTidy).times(now, horizon)
		}, func(r *reply) { more = r.status == statusMore }); err != nil {
			return err
		}
	}
	if horizon-u.prunedAt >= min(pruneEvery, s.retain()) || horizon < u.prunedAt {
		if err := u.prune(ctx, horizon); err != nil {
			return err
		}
		u.prunedAt = horizon
	}
	return s.register(ctx, u.name)
}

// settleAbandoned settles the requests of gateways that have gone. An outage starts the
// count of their silence anew, so that they have time to come back from it.
func (u *upkeep) settleAbandoned(ctx context.Context) error {
	owners, err := u.owners(ctx)
	before := u.silences
	u.silences = map[string]silence{}
	if len(owners) > 0 {
		// This message is our own sign of life. It also proves that the others could
		// have sent theirs: a server that answers may still refuse to write.
		if _, err := u.sync(); err != nil {
			return err
		}
	}
	for _, owner := range owners {
		now := silence{serial: owner.Score}
		if last := before[owner.Member]; last.serial == now.serial {
			now.beats = last.beats + 1
		}
		if u.silences[owner.Member] = now; now.beats >= silentBeats {
			err = errors.Join(err, u.takeOver(ctx, owner.Member))
		}
	}
	return err
}

// takeOver settles a silent gateway's requests. That happens once whoever does
// it, and the claim is so that it is also reported once.
func (l *lane) takeOver(ctx context.Context, owner string) error {
	if claimed, err := l.swapMemo(memoClaim+owner, "", "1", silentBeats*budget.Second); err != nil || !claimed {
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
	return len(open), l.do(func(m *message) { numberIn(&m.owners, owner) }, nil)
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
	if err := l.do(func(m *message) { self = m.owners[0] }, nil); err != nil {
		return err
	}
	if open {
		if _, err := l.closeFlights(ctx, self); err != nil {
			return err
		}
	}
	return l.store.register(ctx, l.name)
}
