package caddymodule

import (
	"context"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// gauges reads the running app, because after a failed reload the admin
// endpoint scrapes the registry of the config that failed.
var gauges = operator.Collector(func() (*operator.Gauges, error) {
	app, err := activeApp()
	if err != nil {
		return nil, err
	}
	return consult(app, func(console *operator.Console, store budget.Store) (*operator.Gauges, error) {
		return console.Gauges(context.Background(), store)
	})
})
