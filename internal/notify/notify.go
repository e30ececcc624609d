// Package notify tells the operator what needs attention.
//
// Requests leave what they saw in an inbox, which never blocks them. One
// goroutine takes it from there to the record, a memo in the ledger that says
// what has been told and what each webhook has yet to get. Gateways change the
// record by compare-and-swap, so each event is told once across restarts and a fleet.
package notify

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	tick = 250 * time.Millisecond
	// pollEvery is how often the record is read for other gateways' work, and
	// recheckEvery how often while a limit is refusing.
	pollEvery    = 5 * time.Second
	recheckEvery = 2 * time.Second
	// closeTimeout bounds how long an exit waits for the ledger and the webhooks.
	closeTimeout = 2 * time.Second
)

// Config is what a notifier takes from the running config.
type Config struct {
	Store    budget.Store
	Budgets  []*budget.Budget
	Webhooks []*Webhook
	// Emit is given each event that this gateway tells, on the notifier's goroutine.
	Emit func(budget.Event)
	Log  *zap.Logger

	// forLines keeps Limit.Amounts, which hashes every line, for as long as the hasher lasts.
	forLines map[*budget.Limit]map[string]budget.Amount
	hasher   *budget.Hasher
}

func (c *Config) amounts(l *budget.Limit, h *budget.Hasher) map[string]budget.Amount {
	if c.hasher != h {
		c.hasher, c.forLines = h, map[*budget.Limit]map[string]budget.Amount{}
	}
	if c.forLines[l] == nil {
		c.forLines[l] = l.Amounts(h)
	}
	return c.forLines[l]
}

func (c *Config) limit(budgetName, name string) *budget.Limit {
	for _, b := range c.Budgets {
		if b.Name == budgetName {
			return b.Limit(name)
		}
	}
	return nil
}

// Notifier outlives configs, so that a reload loses no event and repeats none.
// The zero value collects events, and tells them once it has a Config.
type Notifier struct {
	inbox

	config  atomic.Pointer[Config]
	start   sync.Once
	waiting atomic.Int64
	// answered wakes the notifier, so that a crash has little time to repeat a message that has arrived.
	answered chan struct{}

	mu       sync.Mutex // held during a step, and guards the rest
	closed   bool
	gathered gathered // taken from the inbox, and not yet in the record
	due      time.Time
	senders  map[string]*sender // by webhook id
	outage   outage
}

// Configure puts a config in force.
func (n *Notifier) Configure(c *Config) {
	n.config.Store(c)
	n.start.Do(func() {
		n.answered = make(chan struct{}, 1)
		go n.run()
	})
}

// Withdraw ends the use of c and its store, unless another config has replaced it.
func (n *Notifier) Withdraw(c *Config) { n.config.CompareAndSwap(c, nil) }

// Waiting returns how many messages have yet to reach a webhook, as last seen.
func (n *Notifier) Waiting() int { return int(n.waiting.Load()) }

func (n *Notifier) run() {
	var last *Config
	for ticks := time.Tick(tick); ; {
		select {
		case <-ticks:
		case <-n.answered:
		}
		n.mu.Lock()
		closed, c := n.closed, n.config.Load()
		if c != last {
			last, n.due = c, time.Time{}
		}
		if !closed && c != nil {
			n.step(context.Background(), c, time.Now())
		}
		n.mu.Unlock()
		if closed {
			return
		}
	}
}

// Close puts what is left in the record, where the next start finds it, and waits
// a moment for messages that are on their way.
func (n *Notifier) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closed = true
	c := n.config.Load()
	if c == nil {
		return
	}
	for _, s := range n.senders {
		s.wait(ctx)
	}
	ctx, cancel = context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	n.step(ctx, c, time.Now())
}

// step does all that is due at now.
func (n *Notifier) step(ctx context.Context, c *Config, now time.Time) {
	news := n.take(now, n.closed)
	n.gathered.add(news)
	if err := n.takeFailure(); err != nil {
		n.outage.failed(now, err)
	}
	if event, tell := n.outage.news(now); tell {
		n.tellDirectly(c, event, now)
	}
	answered := n.collectAnswers(c, now)
	if answered || !now.Before(n.due) || (len(news) > 0 || n.outage.needsProof(now)) && n.outage.failingSince.IsZero() || n.closed {
		err := n.sync(ctx, c, now)
		if n.outage.reached(now, err); err != nil {
			n.due = now.Add(time.Second)
		}
	}
	n.sendDirect(c, now)
}

var errOvertaken = errors.New("other gateways keep changing the record of notifications")

// sync brings the record up to date, and then acts on what it has changed.
func (n *Notifier) sync(ctx context.Context, c *Config, now time.Time) error {
	for range 10 {
		old, err := c.Store.Memo(ctx, memoBudget, memoName)
		if err != nil {
			return err
		}
		u := &update{record: parseRecord(old), config: c, now: now}
		if old == "" {
			err = u.tellIfLedgerNew(ctx)
		}
		if err != nil {
			return err
		}
		undecided, err := u.apply(ctx, n.gathered)
		if err != nil {
			return err
		}
		starts := n.schedule(u)
		// Only a write shows that an outage is over: a full disk can still be read.
		if text := u.String(); text != old || n.outage.needsProof(now) {
			if swapped, err := c.Store.SwapMemo(ctx, memoBudget, memoName, old, text, 0); err != nil {
				return err
			} else if !swapped {
				continue
			}
			n.outage.written(now)
		}
		n.gathered, n.due = undecided, u.nextDue(len(undecided) > 0)
		for _, alarm := range u.falseAlarms {
			n.forget(alarm)
		}
		for _, event := range u.events {
			announce(c, event)
		}
		n.scheduled(u, starts)
		return nil
	}
	return errOvertaken
}

// announce leaves the text out of the log, because it may hold a revealed key.
func announce(c *Config, e budget.Event) {
	c.Log.Info("notifying", zap.String("event", string(e.Name)), zap.String("budget", e.Budget), zap.String("limit", e.Limit), zap.String("key", e.Key))
	c.Emit(e)
}
