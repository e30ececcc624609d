package caddymodule

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
)

// ledger is an open store. It outlives the configs that name it, and the
// requests that go on after a reload has cleaned their config up.
type ledger struct {
	opener storeOpener
	ready  chan struct{} // closed once store is set
	store  budget.Store
	// users counts all who have acquired the store, and requests those of them that are requests.
	users, requests atomic.Int64
	apps            int // guarded by ledgers.mu
}

var ledgers = struct {
	mu    sync.Mutex
	byKey map[string]*ledger
}{byKey: map[string]*ledger{}}

// gracePeriod is the running config's, and 0 if it has no end.
var gracePeriod atomic.Int64

func init() {
	// By now the HTTP servers have drained, but they do not wait for a request whose
	// caller has left. Closing takes back what was written ahead.
	caddy.OnExit(func(context.Context) {
		notifier.Close()
		ledgers.mu.Lock()
		defer ledgers.mu.Unlock()
		for _, l := range ledgers.byKey {
			awaitNone(&l.requests, time.Duration(gracePeriod.Load()))
			l.closeLocked()
		}
	})
}

// awaitNone returns once a count is 0, or after patience unless that is 0.
func awaitNone(count *atomic.Int64, patience time.Duration) {
	for start := time.Now(); count.Load() > 0 && (patience == 0 || time.Since(start) < patience); {
		time.Sleep(20 * time.Millisecond)
	}
}

func holdLedger(opener storeOpener) *ledger {
	ledgers.mu.Lock()
	defer ledgers.mu.Unlock()
	l := ledgers.byKey[opener.key]
	if l == nil {
		l = &ledger{opener: opener, ready: make(chan struct{})}
		ledgers.byKey[opener.key] = l
	}
	l.apps++
	return l
}

func (l *ledger) open() error {
	ledgers.mu.Lock()
	defer ledgers.mu.Unlock()
	if l.store != nil {
		return nil
	}
	store, err := l.opener.open()
	if err == nil {
		l.store = store
		close(l.ready)
	}
	return err
}

// letGo undoes holdLedger. The store closes once no config and no request uses it.
func (l *ledger) letGo() {
	ledgers.mu.Lock()
	defer ledgers.mu.Unlock()
	if l.apps--; l.apps > 0 {
		return
	}
	go func() {
		time.Sleep(200 * time.Millisecond) // for requests that have yet to reach their budget
		awaitNone(&l.users, 0)
		ledgers.mu.Lock()
		defer ledgers.mu.Unlock()
		if l.apps == 0 && ledgers.byKey[l.opener.key] == l {
			l.closeLocked()
		}
	}()
}

func (l *ledger) closeLocked() {
	delete(ledgers.byKey, l.opener.key)
	if l.store == nil {
		return
	}
	if err := l.store.Close(); err != nil {
		logs.Logger().Error("the ledger did not close cleanly", zap.Error(err))
	}
}

// acquire returns the store, and keeps it open until release. Apps start in any
// order, so a request may have to wait for it.
func (l *ledger) acquire() (budget.Store, error) {
	select {
	case <-l.ready:
	default:
		select {
		case <-l.ready:
		case <-time.After(budget.Patience):
			return nil, fmt.Errorf("%w: it is still being opened", budget.ErrUnavailable)
		}
	}
	l.users.Add(1)
	return l.store, nil
}

func (l *ledger) release() { l.users.Add(-1) }
