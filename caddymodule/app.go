// Package caddymodule plugs budgets into Caddy: the app that owns the ledger,
// the HTTP handlers, their Caddyfile syntax, admin routes, commands and metrics.
// What happens to a request is in internal/gateway.
package caddymodule

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	_ "time/tzdata" // so that timezone works in a bare container

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/body"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/delivery"
	"github.com/caddy-budget/caddy-budget/internal/gateway"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/meter"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

func init() { caddy.RegisterModule(new(App)) }

// App owns the ledger that all budgets share. It needs no config.
type App struct {
	// Where the ledger is: {"bolt": "<path>"} or {"valkey": "<URL>"}.
	// Default: the file budget/ledger.db in Caddy's data directory.
	Store map[string]string `json:"store,omitempty"`
	// How long the journal and the hourly history are kept. Default: 90d.
	Retain caddy.Duration `json:"retain,omitempty"`
	// The most bytes of request bodies that are held in memory together. Default: 256 MiB.
	MaxBuffer int64 `json:"max_buffer,omitempty"`
	// Webhooks that are told of events. They may use {env.*} and {file.*}.
	Notify []string `json:"notify,omitempty"`
	// Where the store is configured, as "file:line", for error messages.
	Source string `json:"source,omitempty"`

	ctx      caddy.Context
	log      *zap.Logger
	ledger   *ledger
	shared   *gateway.Shared
	watchers *watchers
	console  func() *operator.Console
	// definitions holds each budget's config as JSON, and handlers every place that has a budget.
	definitions map[string][]byte
	handlers    []*Handler
	linked      bool

	activating sync.Once
	active     atomic.Bool
}

// bodies belongs to the process, because requests outlive their config.
var bodies = body.NewPool()

// CaddyModule implements caddy.Module.
func (*App) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "budget", New: func() caddy.Module { return new(App) }}
}

// Provision implements caddy.Provisioner. It opens nothing, because `caddy
// validate` provisions too, perhaps beside a running server.
func (a *App) Provision(ctx caddy.Context) error {
	a.ctx, a.log, a.definitions = ctx, ctx.Logger(), map[string][]byte{}
	logs.UseIfFirst(a.log)
	if a.Retain < 0 || a.MaxBuffer < 0 {
		return policy.ErrorAt(a.Source, errors.New("retain and max_buffer must be above 0"))
	}
	opener, err := storeFor(a.Store)
	if err != nil {
		return policy.ErrorAt(a.Source, err)
	}
	if a.watchers, err = newWatchers(ctx, a.Notify); err != nil {
		return policy.ErrorAt(a.Source, err)
	}
	a.ledger = holdLedger(opener)
	a.shared = &gateway.Shared{
		Host: delivery.Host{}, Ledger: appLedger{a}, Bodies: bodies, Observer: notifier,
		Fleet: a.Store["valkey"] != "", Accounts: map[string]*gateway.Account{},
	}
	a.console = sync.OnceValue(a.newConsole)
	return errors.Join(meter.Register(ctx.GetMetricsRegistry()), ctx.GetMetricsRegistry().Register(gauges))
}

// Start implements caddy.App.
func (a *App) Start() error {
	if err := a.ledger.open(); err != nil {
		return policy.ErrorAt(a.Source, err)
	}
	// Caddy does not say when a load has succeeded, and another app may yet fail it.
	go func() {
		for !a.activate() && a.ctx.Err() == nil {
			time.Sleep(5 * time.Millisecond)
		}
	}()
	return nil
}

// activate puts the app's limits in force once its config is the running one,
// and reports whether it is. So a config that is rejected changes no counter.
func (a *App) activate() bool {
	if a.active.Load() {
		return true
	}
	if runningApp() != a {
		return false
	}
	a.activating.Do(func() {
		logs.Use(a.log)
		bodies.SetMax(cmp.Or(a.MaxBuffer, body.DefaultMax))
		gracePeriod.Store(int64(a.gracePeriod()))
		var limits []*budget.Limit
		for _, b := range a.Budgets() {
			limits = append(limits, b.Limits...)
		}
		a.ledger.store.Configure(limits, cmp.Or(time.Duration(a.Retain), budget.DefaultRetain))
		a.active.Store(true)
		a.logLimits()
		if store, err := a.ledger.acquire(); err == nil {
			a.watchers.start(a.Budgets(), store, a.ledger.release)
		}
	})
	return true
}

// Stop implements caddy.App. The ledger stays open for requests in flight.
func (a *App) Stop() error {
	if successor := runningApp(); successor != nil {
		successor.activate() // before the reload returns
	}
	return nil
}

// Cleanup implements caddy.CleanerUpper.
func (a *App) Cleanup() error {
	if a.ledger != nil {
		a.ledger.letGo()
	}
	return nil
}

// appOf returns the app of the config that is being provisioned.
func appOf(ctx caddy.Context) (*App, error) {
	app, err := ctx.App("budget")
	if err != nil {
		return nil, err
	}
	return app.(*App), nil
}

func runningApp() *App {
	app, _ := caddy.ActiveContext().AppIfConfigured("budget")
	a, _ := app.(*App)
	return a
}

// activeApp returns the app of the running config. Admin routes must ask for it
// each time: after a failed reload they belong to the config that failed.
func activeApp() (*App, error) {
	a := runningApp()
	if a == nil {
		return nil, errors.New("the running config has no budgets")
	}
	a.activate()
	return a, nil
}

// appLedger lends the ledger to the requests of one config.
type appLedger struct{ *App }

func (a appLedger) Acquire() (budget.Store, error) {
	a.activate()
	store, err := a.ledger.acquire()
	if err == nil {
		a.ledger.requests.Add(1)
	}
	return store, err
}

func (a appLedger) Release() {
	a.ledger.requests.Add(-1)
	a.ledger.release()
}

func (a *App) gracePeriod() time.Duration {
	if app, err := a.ctx.AppIfConfigured("http"); err == nil {
		return time.Duration(app.(*caddyhttp.App).GracePeriod)
	}
	return 0
}

// register makes a budget known, and returns its account. Several sites may have
// one budget if they define it alike; all then use the first one's account.
func (a *App) register(b *budget.Budget, upstream api.API, definition any) (*gateway.Account, error) {
	encoded, err := json.Marshal(definition)
	if err != nil {
		return nil, err
	}
	account := a.shared.Accounts[b.Name]
	if account == nil {
		account, a.definitions[b.Name] = a.shared.NewAccount(b), encoded
		a.watchers.add(b, upstream)
	} else if !bytes.Equal(a.definitions[b.Name], encoded) {
		return nil, policy.ErrorAt(b.Source, fmt.Errorf("budget %q has a different definition at %s; make them the same, or give each its own name",
			b.Name, cmp.Or(account.Budget.Source, "another place")))
	}
	return account, nil
}

// Budgets returns the config's budgets, sorted by name.
func (a *App) Budgets() []*budget.Budget {
	var budgets []*budget.Budget
	for _, name := range slices.Sorted(maps.Keys(a.shared.Accounts)) {
		budgets = append(budgets, a.shared.Accounts[name].Budget)
	}
	return budgets
}

var (
	_ caddy.App          = (*App)(nil)
	_ caddy.Provisioner  = (*App)(nil)
	_ caddy.CleanerUpper = (*App)(nil)
)
