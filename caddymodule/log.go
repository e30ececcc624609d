package caddymodule

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// currentLog is the running config's logger, for what outlives a config.
var currentLog atomic.Pointer[zap.Logger]

func log() *zap.Logger {
	if logger := currentLog.Load(); logger != nil {
		return logger
	}
	return caddy.Log().Named("budget")
}

// maxLoggedAmounts bounds the For lines that one log line shows.
const maxLoggedAmounts = 100

// logLimits shows what is in force, since a deployment can succeed without ever
// delivering a setting.
func (a *App) logLimits() {
	hasher, _ := a.ledger.store.Hasher(context.Background()) // a store that is down says so itself
	for _, b := range a.Budgets() {
		for _, l := range b.Limits {
			fields := append(describe(l), zap.String("by", l.Table().By), zap.Bool("shadow", l.Shadow))
			if terms := l.Terms.String(); terms != "" {
				fields = append(fields, zap.String("terms", terms))
			}
			if len(l.For) > 0 {
				fields = append(fields, zap.Int("for_count", len(l.For)))
			}
			if len(l.For) > 0 && (hasher != nil || !l.Hashed()) {
				lines, amounts := l.ForLines(hasher), map[string]string{}
				for _, line := range lines[:min(len(lines), maxLoggedAmounts)] {
					amounts[line.Key] = line.Amount.String()
				}
				fields = append(fields, zap.Any("for", amounts))
			}
			a.log.Info("limit in force", fields...)
		}
	}
}

func describe(l *budget.Limit) []zap.Field {
	fields := []zap.Field{
		zap.String("budget", l.Budget), zap.String("limit", l.Name), zap.Stringer("amount", l.Amount), zap.Stringer("per", l.Window),
	}
	if l.Unit != "" {
		fields = append(fields, zap.String("unit", l.Unit))
	}
	if l.Window.Calendar() {
		fields = append(fields, zap.Stringer("timezone", l.Window.Zone()))
	}
	return fields
}

// throttle logs something at once, and then at most once a minute with a count.
type throttle struct {
	count atomic.Int64 // since the last line

	mu      sync.Mutex
	waiting atomic.Bool
}

// throttles holds each *throttle by what it is about, so that a reload does not reset it.
var throttles sync.Map

func throttleFor(about ...string) *throttle {
	t, _ := throttles.LoadOrStore([3]string(append(about, "", "")), new(throttle))
	return t.(*throttle)
}

// log counts one event. It calls fields only when it starts a run of lines.
func (t *throttle) log(level zapcore.Level, message string, fields func() []zap.Field) {
	if t.count.Add(1); t.waiting.Load() {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.waiting.Load() {
		t.flushLocked(level, message, fields())
	}
}

func (t *throttle) flushLocked(level zapcore.Level, message string, fields []zap.Field) {
	t.waiting.Store(false)
	count := t.count.Swap(0)
	if count == 0 {
		return
	}
	t.waiting.Store(true)
	log().Log(level, message, append(fields, zap.Int64("count", count))...)
	time.AfterFunc(time.Minute, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.flushLocked(level, message, fields)
	})
}
