package valkeystore

import (
	"context"
	"crypto/rand"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// maxGroup bounds the time for which one message keeps the server to itself.
	maxGroup = 256
	// retryEvery is the pause between attempts to reach a server that is down.
	retryEvery = 100 * time.Millisecond
	// grace is how long keys outlive their use before the server expires them. It
	// is long because the server's clock may be wrong. Gateways delete them sooner.
	grace = 400 * 24 * time.Hour
)

// lane sends this gateway's messages about one budget. It has one under way at a
// time, and sends it again until it is answered. The messages are numbered, so
// the script applies each once however many replies are lost.
type lane struct {
	store *Store
	name  string
	keys  keys
	// entries numbers journal entries, to order those that one message writes.
	entries atomic.Int64

	sending sync.Mutex // guards the next four
	owner   string     // the key of the hash that lists our flights
	last    string     // the key that holds the outcome of our last message
	seq     int64
	message message

	mu sync.Mutex
	// wake tells the sender that there is work. It is nil while the lane is stopped.
	wake chan struct{}
	// configured holds the budget's limits in the current config.
	configured []*budget.Limit
	tables     map[tableID]*table
	claimed    map[*budget.Limit]*table // a cache of tables
	queue      []*group
	// due asks for a message even if nobody waits for one.
	due bool
	// cause is why the last attempt failed. Once a group has timed out it is copied
	// to down, which makes later jobs fail at once.
	down, cause error
	contact     contact
	paused      bool
	// flushAt is when the timer of flushWithinLocked next fires.
	flushAt time.Time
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
		store: s, name: name, keys: keysOf(s.config.prefix, name),
		tables: map[tableID]*table{}, claimed: map[*budget.Limit]*table{},
	}
	l.message = message{lane: l, numbers: map[counterID]int{}}
	l.refusals = newRefusals()
	l.startAfresh()
	return l
}

// startAfresh takes a new name. What the old one leaves open on the server is
// then settled like the requests of any gateway that has gone.
func (l *lane) startAfresh() {
	l.owner = l.keys.base + "flights:" + rand.Text()
	l.last, l.seq = l.owner+":last", 0
}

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
		t = l.tableLocked(idOf(limit))
		if counted(limit) {
			t.window.CompareAndSwap(nil, windowOf(limit.Window))
		}
		l.claimed[limit] = t
	}
	return t
}

func (l *lane) table(id tableID) *table {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tableLocked(id)
}

func (l *lane) tableLocked(id tableID) *table {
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

// wakeLocked has the lane look for work, and starts it if it is stopped.
func (l *lane) wakeLocked() {
	if l.wake == nil {
		l.wake = make(chan struct{}, 1)
		go l.send(l.wake)
		go l.keepUp(l.store.ctx)
	}
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// stopLocked ends the sender once it has sent what is queued.
func (l *lane) stopLocked() {
	close(l.wake)
	l.wake = nil
}

func (l *lane) send(wake <-chan struct{}) {
	for range wake {
		l.sending.Lock() // the sender from before a stop may still be at work
		for l.exchange(l.store.ctx) {
		}
		l.sending.Unlock()
	}
}

// flushWithinLocked makes sure that what nobody waits for is sent within a time,
// in case no other message has taken it along by then.
func (l *lane) flushWithinLocked(wait time.Duration) {
	now := time.Now()
	if at := now.Add(wait); !now.Before(l.flushAt) || at.Before(l.flushAt) {
		l.flushAt = at
		time.AfterFunc(wait, l.flush)
	}
}

func (l *lane) flush() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.settled) > 0 || len(l.hours) > 0 {
		l.due = true
		l.wakeLocked()
	}
}

// exchange sends one message and hands out its reply. It reports false if there was nothing to send.
func (l *lane) exchange(ctx context.Context) bool {
	// A message costs the server much the same for one request as for many, so
	// let those that are ready to run join it.
	runtime.Gosched()
	l.mu.Lock()
	var g *group
	if len(l.queue) > 0 {
		g = l.queue[0]
		l.queue = slices.Delete(l.queue, 0, 1)
	} else if !l.due || ctx.Err() != nil {
		l.mu.Unlock()
		return false
	}
	m := &l.message
	m.reset()
	l.due = false
	l.writeSettlementsLocked(m)
	l.writeRefusalsLocked(m)
	l.mu.Unlock()
	if g != nil {
		g.unlessOver(func() { g.write(m) })
	}

	r, err := l.deliver(ctx, m)
	var f *flight
	if err == nil {
		f, err = l.newFlight(r)
	}
	if err == nil && len(m.amended) > 0 {
		l.noteAmendments(r)
	}
	if err != nil || r.previous < l.seq-1 {
		l.startAfresh() // the server's list of our requests is not what we think it is
	}
	answered := g != nil && g.unlessOver(func() {
		g.timer.Stop()
		if g.err = err; err == nil {
			g.read(r, f)
		}
		g.end()
	})
	if err == nil && !answered {
		// Its callers got an error, so nothing that it admitted was forwarded.
		f.giveBack(m.flightBody())
	}
	return true
}

var errInterrupted = errors.New("the server failed in the middle of a script")

// deliver sends a message until it is answered, or the store closes.
func (l *lane) deliver(ctx context.Context, m *message) (*reply, error) {
	s := l.store
	l.seq++
	var skew budget.Micros
	var mayCreate, full bool
	for ctx.Err() == nil {
		sent := s.clock()
		wall := l.header(m, sent, mayCreate, full)
		r, err := m.send(ctx, wall+skew, full)
		switch {
		case err != nil:
			if !full && isOutOfMemory(err) {
				full = true
				continue
			}
		case r.status == statusStale:
			skew = r.clock.Wall - wall
			continue
		case r.status == statusEmpty:
			// This may be another server than the one that was checked.
			if err = s.check(); err == nil {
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
		mayCreate, full = false, false
		l.failed(err)
		select {
		case <-time.After(retryEvery):
		case <-ctx.Done():
		}
	}
	return nil, errClosed
}

// header writes the header of a message, and returns the server's likely time.
func (l *lane) header(m *message, local budget.Instant, mayCreate, full bool) budget.Micros {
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
	m.header = m.header[:0]
	p := &m.header
	p.number(l.seq)
	p.flag(mayCreate)
	p.flag(full)
	p.times(given, c.clock.Wall, c.clock.Running, least, most)
	p.number(l.store.retain().Seconds()*1000 + grace.Milliseconds())
	return now.Wall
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
		l.store.outages.begin(l, err)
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
	known, wasDown := c.clock.serial != 0, l.cause != nil
	c.clock, c.sent, c.received = r.clock, sent.Running, received
	l.down, l.cause, l.paused = nil, nil, r.paused
	l.refreshLocked(r, sent.Running)
	l.mu.Unlock()

	if wasDown {
		s.outages.end(l)
	}
	if r.status == statusCreated {
		s.budgetCreated(l.name, known, r.clock.Wall)
	} else if r.previous < l.seq-1 {
		s.writesLost(l.name)
	}
}
