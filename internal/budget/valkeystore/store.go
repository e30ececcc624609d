// Package valkeystore keeps one ledger for many gateways, on Valkey or Redis.
//
// The server decides. Each budget has a lane, which sends all the requests that
// are waiting as one call of one script, so they share a round trip and a sync.
// The script checks counters against thresholds and adds to them. Go works out
// the thresholds and the dates before, and the verdicts after. Whatever nobody
// waits for, such as a settlement that changes no counter, rides on the next call.
package valkeystore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/valkey-io/valkey-go"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// attemptTimeout is how long a connection may be silent before another is tried.
// It is above budget.Patience, so that a slow server is not made slower by repeats.
const attemptTimeout = 3 * time.Second

// Options are the surroundings of a Store. The zero value is ready for use.
type Options struct {
	// Clock defaults to the system's. Windows go by the server's wall clock, not this one.
	Clock budget.Clock
	// Log returns the logger that is current. The default discards.
	Log func() *zap.Logger
	// Recovered is told the budget of each charge that a gateway which has gone left uncertain.
	Recovered func(budget string)
	// Import, if set, reads a ledger whose live use this one takes over, once.
	// Nothing is admitted until that is done.
	Import func() (*budget.Snapshot, error)

	// These are for tests. With lendClock, the server uses Clock's time in place
	// of its own. A forgetful store remembers no counter to refuse with.
	lendClock, forgetful bool
	journalCap           int
	configureWait        time.Duration
}

// Store is a budget.Store on a server that other gateways may share.
type Store struct {
	config   Config
	options  Options
	clock    budget.Clock
	log      func() *zap.Logger
	troubles troubles

	// snapshot is what Options.Import returned, until imported is set.
	snapshot atomic.Pointer[budget.Snapshot]
	imported atomic.Bool

	ctx     context.Context // ends when the store closes
	cancel  context.CancelFunc
	workers sync.WaitGroup
	closed  atomic.Bool
	closing sync.Once

	// link is nil until the server has been reached and found fit.
	link atomic.Pointer[link]
	// tried is closed once the first attempt at that is over.
	tried chan struct{}
	inspector

	settings atomic.Pointer[settings]
	// configured asks for the settings to be applied to the ledger.
	configured chan struct{}

	mu    sync.Mutex // guards changes to lanes
	lanes atomic.Pointer[map[string]*lane]
}

var _ budget.Store = (*Store)(nil)

// Open returns a store that connects in the background, and is down until then.
func Open(config Config, options Options) *Store {
	if options.Clock == nil {
		options.Clock = budget.SystemClock()
	}
	if options.Log == nil {
		options.Log = zap.NewNop
	}
	if options.Recovered == nil {
		options.Recovered = func(string) {}
	}
	options.journalCap = cmp.Or(options.journalCap, budget.JournalCap)
	options.configureWait = cmp.Or(options.configureWait, configureWait)
	s := &Store{
		config: config, options: options, clock: options.Clock,
		log:   func() *zap.Logger { return options.Log().With(zap.Stringer("server", config)) },
		tried: make(chan struct{}), configured: make(chan struct{}, 1),
	}
	s.troubles.log = s.log
	s.imported.Store(options.Import == nil)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.settings.Store(&settings{retain: budget.Micros(budget.DefaultRetain.Microseconds())})
	s.lanes.Store(&map[string]*lane{})
	s.workers.Go(s.watch)
	s.workers.Go(s.keepConfigured)
	return s
}

var errClosed = fmt.Errorf("%w: it is closed", budget.ErrUnavailable)

// lane returns the lane of a budget, which it starts if need be.
func (s *Store) lane(name string) (*lane, error) {
	if l := (*s.lanes.Load())[name]; l != nil && !s.closed.Load() {
		return l, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return nil, errClosed
	}
	lanes := maps.Clone(*s.lanes.Load())
	if lanes[name] == nil {
		l := newLane(s, name)
		lanes[name] = l
		s.lanes.Store(&lanes)
		s.workers.Go(func() { l.run(s.ctx) })
		s.workers.Go(func() { l.keepUp(s.ctx) })
	}
	return lanes[name], nil
}

// lanesOf returns the lane of one budget, or with no name, of each in the
// ledger. They are sorted by name.
func (s *Store) lanesOf(ctx context.Context, name string) (lanes []*lane, _ error) {
	fields, err := s.hash(ctx, s.ledgerKey())
	if err != nil {
		return nil, err
	}
	names := slices.Collect(maps.Keys(*s.lanes.Load()))
	for field := range fields {
		if name, ok := strings.CutPrefix(field, fieldBudget); ok {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	for _, other := range slices.Compact(names) {
		if name == "" || name == other {
			l, err := s.lane(other)
			if err != nil {
				return nil, err
			}
			lanes = append(lanes, l)
		}
	}
	return lanes, nil
}

// usable returns the link to the server, or why it may not be used.
func (s *Store) usable(ctx context.Context) (*link, error) {
	if link := s.link.Load(); link != nil {
		return link, nil
	}
	select {
	case <-s.tried:
	case <-ctx.Done():
		return nil, errSlow
	}
	if link := s.link.Load(); link != nil {
		return link, nil
	}
	return nil, *s.refusal.Load()
}

// run makes one attempt at a call.
func (s *Store) run(ctx context.Context, c *call, keys, args []string) (*reply, error) {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	link, err := s.usable(ctx)
	if err != nil {
		return nil, err
	}
	return c.decode(script.Exec(ctx, link.client, keys, args))
}

// ask sends a command that does not go through a lane, and decodes its result.
func ask[T any](ctx context.Context, s *Store, send func(context.Context, valkey.Client) (T, error)) (result T, err error) {
	ctx, cancel := context.WithTimeout(ctx, budget.Patience)
	defer cancel()
	link, err := s.usable(ctx)
	if err == nil {
		if result, err = send(ctx, link.client); isDisconnect(err) {
			result, err = send(ctx, link.client) // an idle connection may have been closed long ago
		}
	}
	if err != nil {
		return result, s.unavailable(err)
	}
	return result, nil
}

func isDisconnect(err error) bool {
	_, answered := valkey.IsValkeyErr(err)
	return err != nil && !answered
}

func (s *Store) hash(ctx context.Context, key string) (map[string]string, error) {
	return ask(ctx, s, func(ctx context.Context, c valkey.Client) (map[string]string, error) {
		return c.Do(ctx, c.B().Hgetall().Key(key).Build()).AsStrMap()
	})
}

// unavailable returns cause as the store reports it. Servers quote commands that
// they do not know, AUTH included, so only its text is kept, without passwords.
func (s *Store) unavailable(cause error) error {
	if errors.Is(cause, budget.ErrUnavailable) {
		return cause
	}
	if errors.Is(cause, errUnfit) {
		return fmt.Errorf("%w: %s: %w", budget.ErrUnavailable, s.config, cause)
	}
	if errors.Is(cause, context.DeadlineExceeded) {
		cause = errSlow
	}
	text := cause.Error()
	for _, password := range s.config.Passwords() {
		text = strings.ReplaceAll(text, password, "(password)")
	}
	return fmt.Errorf("%w: %s: %s", budget.ErrUnavailable, s.config, text)
}

// Hasher implements budget.Store.
func (s *Store) Hasher(ctx context.Context) (*budget.Hasher, error) {
	if h := s.hasher.Load(); h != nil {
		return h, nil
	}
	return ask(ctx, s, func(context.Context, valkey.Client) (*budget.Hasher, error) { return s.hasher.Load(), nil })
}

// Backup implements budget.Store. A copy that a gateway read key by key would
// not be consistent, and the server makes one that is.
func (s *Store) Backup(context.Context, io.Writer) error {
	return fmt.Errorf("%w: the ledger is on a Valkey or Redis server, so back that up, for example with valkey-cli --rdb", errors.ErrUnsupported)
}

// Close implements budget.Store.
func (s *Store) Close() (err error) {
	s.closing.Do(func() {
		s.mu.Lock()
		s.closed.Store(true)
		s.mu.Unlock()
		lanes := slices.Collect(maps.Values(*s.lanes.Load()))
		errs := make([]error, len(lanes))
		var group sync.WaitGroup
		for i, l := range lanes {
			group.Go(func() { errs[i] = l.finish(s.ctx) })
		}
		group.Wait()
		err = errors.Join(errs...)
		s.cancel()
		// A connection attempt to a frozen server cannot be called off, and need not be waited for.
		go func() {
			s.workers.Wait()
			if s.client != nil {
				s.client.Close()
			}
		}()
	})
	return err
}
