package caddymodule

import (
	"context"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/logs"
)

// maxLoggedAmounts bounds the For lines that one log line shows.
const maxLoggedAmounts = 100

// logLimits shows what is in force, since a deployment can succeed without ever
// delivering a setting.
func (a *App) logLimits() {
	hasher, _ := a.ledger.store.Hasher(context.Background()) // a store that is down says so itself
	for _, b := range a.Budgets() {
		for _, l := range b.Limits {
			fields := append(logs.Limit(l), zap.String("by", l.Table().By), zap.Bool("shadow", l.Shadow))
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
