package caddymodule

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/notify"
)

// notifier belongs to the process, because requests outlive their config, and a
// ledger reports what a crash has left before any config runs.
var notifier = new(notify.Notifier)

var waitingGauge = prometheus.NewGaugeFunc(prometheus.GaugeOpts{
	Name: "caddy_budget_notifications_waiting", Help: "Messages that a webhook has yet to take.",
}, func() float64 { return float64(notifier.Waiting()) })

// watchers is what one config does in the background: notifying and reconciling.
type watchers struct {
	ctx         caddy.Context
	log         *zap.Logger
	events      *caddyevents.App
	webhooks    []*notify.Webhook
	reconcilers map[string]budget.Reconciler // by budget
	starters    []api.Starter
}

// newWatchers checks the URLs of the notify lines. It starts nothing.
func newWatchers(ctx caddy.Context, urls []string) (*watchers, error) {
	expanded := make([]string, len(urls))
	for i, url := range urls {
		var err error
		// The error is not passed on, as it may quote a part of the URL.
		if expanded[i], err = caddy.NewReplacer().ReplaceOrErr(url, true, true); err != nil {
			return nil, fmt.Errorf("notify: a placeholder in the URL of webhook %d is unknown or empty (is an environment variable unset?)", i+1)
		}
	}
	webhooks, err := notify.ParseWebhooks(expanded)
	if err != nil {
		return nil, err
	}
	if err := ctx.GetMetricsRegistry().Register(waitingGauge); err != nil {
		return nil, err
	}
	events, err := ctx.App("events")
	if err != nil {
		return nil, err
	}
	return &watchers{
		ctx: ctx, log: ctx.Logger(), events: events.(*caddyevents.App), webhooks: webhooks, reconcilers: map[string]budget.Reconciler{},
	}, nil
}

// start runs the watchers until their config ends, and then calls release to let the store go.
func (w *watchers) start(budgets []*budget.Budget, store budget.Store, release func()) {
	config := &notify.Config{Store: store, Budgets: budgets, Webhooks: w.webhooks, Emit: w.emit, Log: w.log}
	notifier.Configure(config)
	var running sync.WaitGroup
	for name, r := range w.reconcilers {
		running.Go(func() { w.reconcile(name, r, store) })
	}
	for _, s := range w.starters {
		go s.Start(w.ctx)
	}
	context.AfterFunc(w.ctx, func() {
		// At exit, the notifier needs the store until the last request has ended.
		if running.Wait(); !caddy.Exiting() {
			notifier.Withdraw(config)
			release()
		}
	})
}

// emit does not wait for the event's handlers, which may be slow.
func (w *watchers) emit(e budget.Event) {
	go w.events.Emit(w.ctx, string(e.Name), map[string]any{"budget": e.Budget, "limit": e.Limit, "key": e.Key, "text": e.Text})
}

// trial sends a trial message to each webhook.
func (w *watchers) trial(ctx context.Context) ([]notify.Trial, error) {
	if len(w.webhooks) == 0 {
		return nil, errors.New("the config has no webhook; add a line such as `notify {env.WEBHOOK_URL}` to the global budget block")
	}
	return notify.SendTrial(ctx, w.webhooks), nil
}
