package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/delivery"
	"github.com/caddy-budget/caddy-budget/internal/gateway"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// firstHandler returns the first place that has the named budget, or nil.
func (a *App) firstHandler(name string) *Handler {
	if i := slices.IndexFunc(a.handlers, func(h *Handler) bool { return h.Name == name }); i >= 0 {
		return a.handlers[i]
	}
	return nil
}

// RoutesProvisioned implements delivery.Waiter. It checks and follows the routes of
// a server that has budgets and, after the last server, brings the budgets together.
func (a *App) RoutesProvisioned(server *caddyhttp.Server) error {
	if slices.ContainsFunc(a.handlers, func(h *Handler) bool { return h.server == server }) {
		found, err := delivery.Check(server)
		if err != nil {
			return err
		}
		for b, around := range found {
			h := b.(*Handler)
			h.gateway.Direct = around.Direct
			h.policy.ReadsThrough(around.Sources)
		}
		delivery.Follow(server, func(b delivery.Budget) *gateway.Gateway { return b.(*Handler).gateway })
	}
	httpApp, err := a.ctx.App("http")
	if err != nil {
		return err
	}
	for _, other := range httpApp.(*caddyhttp.App).Servers {
		if !delivery.Provisioned(other) {
			return nil
		}
	}
	if a.linked {
		return nil
	}
	a.linked = true
	return errors.Join(a.checkWatched(), a.link())
}

func (a *App) checkWatched() error {
	names := slices.Sorted(maps.Keys(a.shared.Accounts))
	for _, h := range a.handlers {
		for _, name := range h.Watch {
			if !slices.Contains(names, name) {
				return policy.ErrorAt(cmp.Or(h.WatchSource, h.Source),
					fmt.Errorf("budget %s: watch: there is no budget %q; the budgets are %s", h.Name, name, strings.Join(names, ", ")))
			}
		}
	}
	return nil
}

// link shows each API that works with other budgets all of them.
func (a *App) link() error {
	var doors []api.Door
	for _, b := range a.Budgets() {
		if first := a.firstHandler(b.Name); first != nil {
			doors = append(doors, first.gateway.Door(a.listens(b.Name)))
		}
	}
	for _, door := range doors {
		if linker, ok := door.API().(api.Linker); ok {
			if err := linker.Link(door, doors); err != nil {
				return fmt.Errorf("budget %s: %w", door.Budget().Name, policy.ErrorAt(door.Budget().Source, err))
			}
		}
	}
	return nil
}

// listens returns the TCP addresses of the servers that have the named budget.
func (a *App) listens(name string) (addresses []string) {
	for _, h := range a.handlers {
		if h.Name != name || h.server == nil {
			continue
		}
		for _, listen := range h.server.Listen {
			address, err := caddy.ParseNetworkAddress(listen)
			for port := uint(0); err == nil && !address.IsUnixNetwork() && !address.IsFdNetwork() && port < address.PortRangeSize(); port++ {
				addresses = append(addresses, address.JoinHostPort(port))
			}
		}
	}
	return addresses
}
