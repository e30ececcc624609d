package valkeystore

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/valkey-io/valkey-go"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var errNoMemory = errors.New("the server is out of memory (OOM), and holds nothing that may be dropped; raise its maxmemory")

func isOutOfMemory(err error) bool {
	answer, ok := valkey.IsValkeyErr(err)
	return ok && strings.HasPrefix(answer.Error(), "OOM ")
}

// memoryFreer is the part of a Store that makes room on a server that is full.
type memoryFreer struct {
	freeing sharedRun // guards the rest
	// failedAt is when there was last nothing to drop.
	failedAt                time.Time
	logDropping, logFailure rate.Sometimes
}

// freeMemory drops journal entries: the refunds of all budgets, and if there are
// none, old charges from each journal that fills the server. It returns errNoMemory if
// it found nothing to drop.
func (s *Store) freeMemory() error {
	return s.freeing.do(func() error {
		if time.Since(s.failedAt) < time.Second {
			return errNoMemory
		}
		lanes, err := s.lanesOf(s.ctx, "")
		if err != nil {
			return err
		}
		for _, shelf := range [...]budget.Shelf{budget.ShelfRefunds, budget.ShelfCharges} {
			var dropped atomic.Bool
			err := concurrently(lanes, func(_ int, l *lane) error {
				some, err := l.shrink(s.ctx, shelf)
				if some {
					dropped.Store(true)
				}
				return err
			})
			if err != nil {
				return err
			} else if dropped.Load() {
				s.logDropping.Do(func() {
					s.log().Warn("the server is out of memory, so old journal entries are being dropped; raise its maxmemory to keep them",
						zap.Bool("only_refunds", shelf == budget.ShelfRefunds))
				})
				return nil
			}
		}
		s.failedAt = time.Now()
		s.logFailure.Do(func() { s.log().Error("spending requests get 503", zap.Error(errNoMemory)) })
		return errNoMemory
	})
}

// shrink drops the oldest entries of a shelf, and reports whether it has.
func (l *lane) shrink(ctx context.Context, shelf budget.Shelf) (bool, error) {
	_, state, err := l.readState()
	counts := unpacker{data: state[fieldEntries]}
	counts.take(8 * int(shelf))
	count := counts.time()
	if err != nil || count == 0 || shelf == budget.ShelfCharges && !l.store.fillsServer(ctx, l.keys.shelves[shelf]) {
		return false, err
	}
	keep := count * 9 / 10
	if shelf == budget.ShelfRefunds {
		keep = 0
	}
	// Requests are waiting for this, so it goes on only while that is needed, and not for long.
	for more, deadline := true, time.Now().Add(budget.Patience/4); more && err == nil && time.Now().Before(deadline); {
		err = l.do(func(m *message) {
			m.step(stepShrink).byte(byte(shelf + 1))
			m.steps.times(keep)
		}, func(r *reply) { more = r.full && r.status == statusMore })
	}
	return err == nil, err
}

// fillsServer reports whether a key is known to take over a quarter of the server's memory.
func (s *Store) fillsServer(ctx context.Context, key string) bool {
	fills, _ := ask(ctx, s, func(ctx context.Context, c valkey.Client) (bool, error) {
		size, err := c.Do(ctx, c.B().MemoryUsage().Key(key).Samples(0).Build()).AsInt64()
		if err != nil {
			return false, err
		}
		info, err := memoryScript.Exec(ctx, c, []string{key}, nil).ToString()
		used, _ := strconv.ParseInt(info, 10, 64) // the script returns only digits
		return used > 0 && size > used/4, err
	})
	return fills
}

// memoryScript returns the memory in use on the node that holds its key.
var memoryScript = valkey.NewLuaScript(`#!lua flags=no-writes
return redis.call('INFO', 'memory'):match('used_memory:(%d+)')`)
