// Package logs writes to the running config's log, also from what outlives a config.
package logs

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var current atomic.Pointer[zap.Logger]

// Use makes logger the one that is written to.
func Use(logger *zap.Logger) { current.Store(logger) }

// UseIfFirst is Use, unless there is a logger already.
func UseIfFirst(logger *zap.Logger) { current.CompareAndSwap(nil, logger) }

// Logger returns the running config's logger.
func Logger() *zap.Logger {
	if logger := current.Load(); logger != nil {
		return logger
	}
	return zap.NewNop()
}

// Throttle logs a thing at once, and from then on at most once a minute, with a
// count. Each different error has its own line and count.
type Throttle struct {
	level   zapcore.Level
	message string
	fields  []zap.Field

	mu sync.Mutex
	// waiting holds how often each error has happened since its last line.
	waiting map[string]int64
}

const (
	// maxCauses bounds the errors that one throttle tells apart within a minute.
	maxCauses   = 20
	otherCauses = "(other causes)"
)

// throttles holds each *Throttle by what it is about, so that a reload does not reset it.
var throttles sync.Map

// Throttled returns the throttle for a message with these fields. They must come
// from the config and not from callers, because each throttle is kept for good.
func Throttled(level zapcore.Level, message string, fields ...zap.Field) *Throttle {
	about := message
	for _, field := range fields {
		about += "\x00" + field.String
	}
	t, known := throttles.Load(about)
	if !known {
		t, _ = throttles.LoadOrStore(about, &Throttle{level: level, message: message, fields: fields, waiting: map[string]int64{}})
	}
	return t.(*Throttle)
}

// Log counts one occurrence. Its cause may be nil.
func (t *Throttle) Log(cause error) {
	text := ""
	if cause != nil {
		text = cause.Error()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, known := t.waiting[text]; !known && len(t.waiting) >= maxCauses {
		text = otherCauses
	}
	_, logged := t.waiting[text]
	if t.waiting[text]++; !logged {
		t.flushLocked(text)
	}
}

func (t *Throttle) flushLocked(cause string) {
	count := t.waiting[cause]
	if count == 0 {
		delete(t.waiting, cause)
		return
	}
	t.waiting[cause] = 0
	fields := append(slices.Clip(t.fields), zap.Int64("count", count))
	if cause != "" {
		fields = append(fields, zap.String("error", cause))
	}
	Logger().Log(t.level, t.message, fields...)
	time.AfterFunc(time.Minute, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.flushLocked(cause)
	})
}

// Limit returns the fields that describe a limit.
func Limit(l *budget.Limit) []zap.Field {
	fields := []zap.Field{
		zap.String("budget", l.Budget), zap.String("limit", l.Name), zap.String("amount", l.Amount.String()), zap.String("per", l.Window.String()),
	}
	if l.Unit != "" {
		fields = append(fields, zap.String("unit", l.Unit))
	}
	if l.Window.Calendar() {
		fields = append(fields, zap.String("timezone", l.Window.Zone().String()))
	}
	return fields
}
