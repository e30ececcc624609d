package caddymodule

import (
	"context"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// gauges reads the running app, because after a failed reload the admin
// endpoint scrapes the registry of the config that failed.
var gauges = operator.Collector(func() (read *operator.Gauges, _ error) {
	app, err := activeApp()
	if err != nil {
		return nil, err
	}
	err = app.consult(func(console *operator.Console, store budget.Store) (err error) {
		read, err = console.Gauges(context.Background(), store)
		return err
	})
	return read, err
})
