package caddymodule

import (
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// reconciling is an API whose upstream keeps a record that the journal can be compared with.
type reconciling interface {
	Reconciler(b *budget.Budget, report func(budget.Event)) budget.Reconciler
}

// add notes what a budget's API does in the background. It is called once for each budget.
func (w *watchers) add(b *budget.Budget, upstream api.API) {
	if starter, ok := upstream.(api.Starter); ok {
		w.starters = append(w.starters, starter)
	}
	if source, ok := upstream.(reconciling); ok {
		r := source.Reconciler(b, notifier.Report)
		w.reconcilers[b.Name], b.Reconcile, b.Reconciled = r, r.Reconcile, r.Latest
	}
}

// reconcile runs until the config ends.
func (w *watchers) reconcile(name string, r budget.Reconciler, store budget.Store) {
	const logEvery = 10 * time.Minute
	var logged time.Time
	r.Run(w.ctx, store, func(err error) {
		if time.Since(logged) >= logEvery {
			logged = time.Now()
			w.log.Warn("the journal cannot be compared with the upstream's record now; this is tried again", zap.String("budget", name), zap.Error(err))
		}
	})
}
