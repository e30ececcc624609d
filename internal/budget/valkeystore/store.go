// Package valkeystore keeps one ledger for many gateways, on Valkey or Redis.
//
// The server decides. Each budget has a lane, which puts all the requests that
// are waiting in one message to one Lua script, so they share a round trip and a
// sync. The script checks counters and adds to them. Go works out the dates
// before, and the verdicts after. Whatever nobody waits for, such as a settlement
// that changes no counter, goes with the next message. docs/fleet.md lists the keys.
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
	"golang.org/x/sync/errgroup"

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
	config  Config
	options Options
	clock   budget.Clock
	log     func() *zap.Logger
	outages outageLog

	// snapshot is what Options.Import returned, until imported is set.
	snapshot atomic.Pointer[budget.Snapshot]
	imported atomic.Bool

	ctx     context.Context // ends when the store closes
	cancel  context.CancelFunc
	closed  atomic.Bool
	closing sync.Once

	checker
	memoryFreer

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
		log:     func() *zap.Logger { return options.Log().With(zap.Stringer("server", config)) },
		checker: checker{tried: make(chan struct{})}, configured: make(chan struct{}, 1),
	}
	s.outages.log, s.logDropping.Interval, s.logFailure.Interval = s.log, time.Minute, time.Minute
	s.imported.Store(options.Import == nil)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.settings.Store(&settings{retain: budget.Micros(budget.DefaultRetain.Microseconds())})
	s.lanes.Store(&map[string]*lane{})
	go s.keepChecking()
	go s.keepConfigured()
	return s
}

// lentTime returns the time that a script must use, or "" for the server's own.
func (s *Store) lentTime() string {
	if !s.options.lendClock {
		return ""
	}
	return formatTime(s.clock().Wall)
}

var errClosed = fmt.Errorf("%w: it is closed", budget.ErrUnavailable)

// lane returns the lane of a budget, which it makes if need be.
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
		lanes[name] = newLane(s, name)
		s.lanes.Store(&lanes)
	}
	return lanes[name], nil
}

// lanesOf returns the lane of one budget, or with no name, of each in the
// ledger. They are sorted by name.
func (s *Store) lanesOf(ctx context.Context, name string) (lanes []*lane, _ error) {
	if l := (*s.lanes.Load())[name]; l != nil && name != "" && !s.closed.Load() {
		return []*lane{l}, nil
	}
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

// concurrently visits all items at once. Their commands share one pipelined
// connection, so many budgets take no more round trips than one.
func concurrently[T any](items []T, visit func(i int, item T) error) error {
	var visits errgroup.Group
	for i, item := range items {
		visits.Go(func() error { return visit(i, item) })
	}
	return visits.Wait()
}

// sharedRun runs a function once for all who ask for it at about the same time.
// Each gets the result of a run that began after it asked.
type sharedRun struct {
	mu      sync.Mutex
	started atomic.Int64
	err     error
}

func (r *sharedRun) do(run func() error) error {
	asked := r.started.Load()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.started.CompareAndSwap(asked, asked+1) {
		r.err = run()
	}
	return r.err
}

// ask sends a command that does not go through a lane, and decodes its result.
func ask[T any](ctx context.Context, s *Store, send func(context.Context, valkey.Client) (T, error)) (result T, err error) {
	ctx, cancel := context.WithTimeout(ctx, budget.Patience)
	defer cancel()
	client, err := s.usable(ctx)
	if err == nil {
		if result, err = send(ctx, client); isDisconnect(err) {
			result, err = send(ctx, client) // an idle connection may have been closed long ago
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

// fields returns those of the named fields that a hash has.
func (s *Store) fields(ctx context.Context, key string, names []string) (map[string]string, error) {
	if len(names) == 0 {
		return nil, nil
	}
	values, err := ask(ctx, s, func(ctx context.Context, c valkey.Client) ([]valkey.ValkeyMessage, error) {
		return c.Do(ctx, c.B().Hmget().Key(key).Field(names...).Build()).ToArray()
	})
	fields := make(map[string]string, len(values))
	for i := range values {
		if value, err := values[i].ToString(); err == nil {
			fields[names[i]] = value
		}
	}
	return fields, err
}

// unavailable returns cause as the store reports it. Servers quote commands that
// they do not know, AUTH included, so only its text is kept, without passwords.
func (s *Store) unavailable(cause error) error {
	if errors.Is(cause, budget.ErrUnavailable) {
		return cause
	}
	if errors.Is(cause, errUnfit) || errors.Is(cause, errNoMemory) {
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
		err = concurrently(lanes, func(_ int, l *lane) error { return l.finish(s.ctx) })
		s.cancel()
	})
	return err
}
