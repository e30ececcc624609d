// Package caddymodule plugs budgets into Caddy: the app that owns the ledger,
// the HTTP handlers, their Caddyfile syntax, admin routes, commands and metrics.
//
// A spending request goes through handler.go, read.go, charge.go, forward.go
// and settle.go, or ends in refuse.go.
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
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

func init() { caddy.RegisterModule(new(App)) }

// App owns the ledger that all budgets share. It needs no config.
type App struct {
	// Where the ledger is: {"bolt": "<path>"} or {"valkey": "<URL>"}.
	// Default: the file budget/ledger.db in Caddy's data directory.
	Store map[string]string `json:"store,omitempty"`
	// How long the journal and the hourly history are kept. Default: 90d.
	Retain caddy.Duration `json:"retain,omitempty"`
	// Where the store is configured, as "file:line", for error messages.
	Source string `json:"source,omitempty"`

	ctx     caddy.Context
	log     *zap.Logger
	ledger  *ledger
	budgets map[string]*registration
	console func() *operator.Console
	// configured holds the names of the budgets that the HTTP app has yet to provision.
	configured []string

	activating sync.Once
	active     atomic.Bool
}

type registration struct {
	meter      *meter
	definition []byte
}

// CaddyModule implements caddy.Module.
func (*App) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "budget", New: func() caddy.Module { return new(App) }}
}

// Provision implements caddy.Provisioner. It opens nothing, because `caddy
// validate` provisions too, perhaps beside a running server.
func (a *App) Provision(ctx caddy.Context) error {
	a.ctx, a.log, a.budgets = ctx, ctx.Logger(), map[string]*registration{}
	if a.Retain < 0 {
		return errorAt(a.Source, errors.New("retain must be above 0"))
	}
	opener, err := storeFor(a.Store)
	if err != nil {
		return errorAt(a.Source, err)
	}
	a.ledger = holdLedger(opener)
	a.console = sync.OnceValue(func() *operator.Console { return operator.NewConsole(a.Budgets()) })
	return errors.Join(registerMeters(ctx.GetMetricsRegistry()), ctx.GetMetricsRegistry().Register(gauges))
}

// Start implements caddy.App.
func (a *App) Start() error {
	currentLog.CompareAndSwap(nil, a.log)
	if err := a.ledger.open(); err != nil {
		return errorAt(a.Source, err)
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
		currentLog.Store(a.log)
		var limits []*budget.Limit
		for _, b := range a.Budgets() {
			limits = append(limits, b.Limits...)
		}
		a.ledger.store.Configure(limits, cmp.Or(time.Duration(a.Retain), budget.DefaultRetain))
		a.active.Store(true)
		a.logLimits()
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

// register makes a budget known, and returns its meter. Several sites may have
// one budget if they define it alike; all then use the first one's meter.budget.
func (a *App) register(b *budget.Budget, definition any) (*meter, error) {
	encoded, err := json.Marshal(definition)
	if err != nil {
		return nil, err
	}
	first := a.budgets[b.Name]
	if first == nil {
		first = &registration{meter: newMeter(b), definition: encoded}
		a.budgets[b.Name] = first
	} else if !bytes.Equal(first.definition, encoded) {
		return nil, errorAt(b.Source, fmt.Errorf("budget %q has a different definition at %s; make them the same, or give each its own name",
			b.Name, cmp.Or(first.meter.budget.Source, "another place")))
	}
	return first.meter, nil
}

// Budgets returns the config's budgets, sorted by name.
func (a *App) Budgets() []*budget.Budget {
	var budgets []*budget.Budget
	for _, name := range slices.Sorted(maps.Keys(a.budgets)) {
		budgets = append(budgets, a.budgets[name].meter.budget)
	}
	return budgets
}

// names returns the name of every budget in the config, while that is still being
// provisioned, by looking through the handlers that have not had their turn.
func (a *App) names(ctx caddy.Context) ([]string, error) {
	if a.configured == nil {
		httpApp, err := ctx.App("http")
		if err != nil {
			return nil, err
		}
		var tree any
		encoded, err := json.Marshal(httpApp)
		if err == nil {
			err = json.Unmarshal(encoded, &tree)
		}
		if err != nil {
			return nil, err
		}
		a.configured = budgetNames(tree, []string{})
	}
	return slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Clone(a.configured), maps.Keys(a.budgets))))), nil
}

func budgetNames(node any, names []string) []string {
	switch node := node.(type) {
	case []any:
		for _, child := range node {
			names = budgetNames(child, names)
		}
	case map[string]any:
		if name, ok := node["name"].(string); ok && (node["handler"] == "budget" || node["handler"] == "budget_keys") {
			return append(names, name)
		}
		for _, child := range node {
			names = budgetNames(child, names)
		}
	}
	return names
}

var (
	_ caddy.App          = (*App)(nil)
	_ caddy.Provisioner  = (*App)(nil)
	_ caddy.CleanerUpper = (*App)(nil)
)
