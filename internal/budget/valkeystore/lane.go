package valkeystore

import (
	"context"
	"crypto/rand"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// maxBatch bounds the time for which one call keeps the server to itself.
	maxBatch = 256
	// retryEvery is the pause between attempts to reach a server that is down.
	retryEvery = 100 * time.Millisecond
	// grace is how long keys outlive their use. Gateways delete what has faded
	// long before that. The server would go by its wall clock, which may be wrong.
	grace = 400 * 24 * time.Hour
)

// lane is this gateway's line to one budget. It has one call under way at a
// time, and sends it again until it is answered. The calls are numbered, so
// the script does each once however many replies are lost.
type lane struct {
	store *Store
	name  string
	keys  keys
	wake  chan struct{}
	// entries numbers journal entries, to order those that one call writes.
	entries atomic.Int64

	// These belong to the goroutine that runs the lane.
	owner string // the key of the hash that lists our requests in flight
	seq   int64
	call  call

	mu      sync.Mutex
	tables  map[budget.TableID]*table
	claimed map[*budget.Limit]*table // a cache of tables
	queue   []*batch
	// due asks for a call even if nobody waits for one.
	due bool
	// down is set once an outage has cost a batch its patience, so that no more wait.
	down, cause error
	contact     contact
	paused      bool
	settlements
	refusals
	state stateCache
}

// contact is the last exchange with the server. Its own times are running times
// of this gateway.
type contact struct {
	clock          serverClock // zero before the first
	sent, received budget.Micros
}

func newLane(s *Store, name string) *lane {
	l := &lane{
		store: s, name: name, keys: keysOf(s.config.prefix, name), wake: make(chan struct{}, 1),
		tables: map[budget.TableID]*table{}, claimed: map[*budget.Limit]*table{},
	}
	l.call = call{lane: l, numbers: map[counterID]int{}}
	l.settlements.linger.fire, l.refusals = l.hurry, newRefusals(l.hurry)
	l.startAfresh()
	return l
}

// startAfresh takes a new name. What the old one leaves open on the server is
// then settled like the requests of any gateway that has gone.
func (l *lane) startAfresh() { l.owner, l.seq = l.keys.base+"flights:"+rand.Text(), 0 }

func (l *lane) tableOf(limit *budget.Limit) *table {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tableOfLocked(limit)
}

// tableOfLocked returns the counters of limit. Their window is the configured
// one, and not limit's, if that is left over from an earlier config.
func (l *lane) tableOfLocked(limit *budget.Limit) *table {
	t := l.claimed[limit]
	if t == nil {
		t = l.tableLocked(limit.Table())
		if counted(limit) {
			t.window.CompareAndSwap(nil, windowOf(limit.Window))
		}
		l.claimed[limit] = t
	}
	return t
}

func (l *lane) table(id budget.TableID) *table {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tableLocked(id)
}

func (l *lane) tableLocked(id budget.TableID) *table {
	if l.tables[id] == nil {
		l.tables[id] = newTable(&l.keys, id)
	}
	return l.tables[id]
}

// nowLocked estimates the server's time. It may be ahead by a round trip, but is never behind.
func (l *lane) nowLocked(local budget.Instant) budget.Instant {
	c := &l.contact
	passed := local.Running - c.sent
	now := budget.Instant{Wall: c.clock.Wall + passed, Running: c.clock.Running + passed}
	if c.clock.serial == 0 || l.store.options.lendClock {
		now.Wall = local.Wall
	}
	return now
}

func (l *lane) signal() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// hurry sends what has been put off.
func (l *lane) hurry() {
	l.mu.Lock()
	l.due = true
	l.mu.Unlock()
	l.signal()
}

func (l *lane) run(ctx context.Context) {
	for {
		for l.exchange(ctx) {
		}
		select {
		case <-l.wake:
		case <-ctx.Done():
			return
		}
	}
}

// exchange makes one call, and reports false if none was wanted.
func (l *lane) exchange(ctx context.Context) bool {
	c := &l.call
	c.reset()
	// A call costs the server much the same for one request as for many, so let
	// those that are ready to run join it.
	runtime.Gosched()
	l.mu.Lock()
	var b *batch
	if len(l.queue) > 0 {
		b, l.queue = l.queue[0], l.queue[1:]
	} else if !l.due || ctx.Err() != nil {
		l.mu.Unlock()
		return false
	}
	l.due = false
	l.writeSettlementsLocked(c)
	l.writeRefusalsLocked(c)
	l.mu.Unlock()
	if b != nil {
		b.unlessOver(func() { b.write(c) })
	}

	r, err := l.deliver(ctx, c)
	var f *flight
	if err == nil {
		f, err = l.newFlight(r)
	}
	if err != nil || r.previous < l.seq-1 {
		l.startAfresh() // the server's list of our requests is not what we think it is
	}
	answered := b != nil && b.unlessOver(func() {
		b.timer.Stop()
		if b.err = err; err == nil {
			b.read(r, f)
		}
		b.end()
	})
	if err == nil && !answered {
		// Its callers got an error, so nothing that it admitted was forwarded.
		f.giveBack(c.describedBody())
	}
	return true
}

var errInterrupted = errors.New("the server failed in the middle of a script")

// deliver sends a call until it is answered, or the store closes.
func (l *lane) deliver(ctx context.Context, c *call) (*reply, error) {
	s := l.store
	l.seq++
	var skew budget.Micros
	mayCreate := false
	for ctx.Err() == nil {
		sent := s.clock()
		header, wall := l.header(sent, mayCreate)
		keys, args := c.arguments(header, wall+skew)
		r, err := s.run(ctx, c, keys, args)
		switch {
		case err != nil:
		case r.status == statusStale:
			skew = r.clock.Wall - wall
			continue
		case r.status == statusEmpty:
			// This may be another server than the one that was checked.
			if err = s.inspect(ctx); err == nil {
				mayCreate = true
				continue
			}
		default:
			l.answered(r, sent)
			if r.head == "" {
				return nil, s.unavailable(errInterrupted)
			}
			return r, nil
		}
		mayCreate = false
		l.failed(err)
		select {
		case <-time.After(retryEvery):
		case <-ctx.Done():
		}
	}
	return nil, errClosed
}

// header starts the arguments of a call, and returns the server's likely time.
func (l *lane) header(local budget.Instant, mayCreate bool) (packer, budget.Micros) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c, now := &l.contact, l.nowLocked(local)
	var given, least, most budget.Micros
	if l.store.options.lendClock {
		given = local.Wall
	}
	if c.clock.serial != 0 {
		least, most = c.clock.Running+local.Running-c.received, now.Running+c.received-c.sent
	}
	p := make(packer, 0, 512)
	p.number(l.seq)
	p.flag(mayCreate)
	p.times(given, c.clock.Wall, c.clock.Running, least, most)
	p.number(l.store.retain().Seconds()*1000 + grace.Milliseconds())
	return p, now.Wall
}

func (l *lane) failed(cause error) {
	err := l.store.unavailable(cause)
	l.mu.Lock()
	if l.down != nil || errors.Is(cause, errUnfit) {
		l.down = err
	}
	// One failure is often just a connection that the server closed while it was idle.
	again := l.cause != nil
	l.cause = err
	l.mu.Unlock()
	if again && l.store.ctx.Err() == nil {
		l.store.troubles.begin(l, err)
	}
}

func (l *lane) answered(r *reply, sent budget.Instant) {
	s := l.store
	received := s.clock().Running
	if s.options.lendClock {
		received = sent.Running
	}
	l.mu.Lock()
	c := &l.contact
	known, troubled := c.clock.serial != 0, l.cause != nil
	c.clock, c.sent, c.received = r.clock, sent.Running, received
	l.down, l.cause, l.paused = nil, nil, r.paused
	l.refreshLocked(r, sent.Running)
	l.mu.Unlock()

	if troubled {
		s.troubles.end(l)
	}
	if r.status == statusCreated {
		s.budgetCreated(l.name, known, r.clock.Wall)
	} else if r.previous < l.seq-1 {
		s.writesLost(l.name)
	}
}

// linger calls fire a little after something has been put off, in case no call
// has taken it along by then.
type linger struct {
	fire  func()
	until time.Time
}

func (g *linger) start(wait time.Duration) {
	if now := time.Now(); !now.Before(g.until) {
		g.until = now.Add(wait)
		time.AfterFunc(wait, g.fire)
	}
}
