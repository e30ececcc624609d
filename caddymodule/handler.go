package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func init() { caddy.RegisterModule(new(Handler)) }

// Handler charges each spending request to the limits of a budget before it
// passes the request on, and refuses it if one of them has no room. What the
// upstream turns down, or never gets, is given back.
type Handler struct {
	Config
	// Where the budget and its watch line are, as "file:line", for error messages.
	Source      string `json:"source,omitempty"`
	WatchSource string `json:"watch_source,omitempty"`

	gate  *gate
	app   *App
	meter *meter
}

// CaddyModule implements caddy.Module.
func (*Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.budget", New: func() caddy.Module { return new(Handler) }}
}

// Provision implements caddy.Provisioner.
func (h *Handler) Provision(ctx caddy.Context) (err error) {
	if h.gate, err = compile(&h.Config, h.Source, true); err != nil {
		return err
	}
	if h.app, err = appOf(ctx); err != nil {
		return err
	}
	if h.meter, err = h.app.register(h.gate.Budget, h.Config); err != nil {
		return err
	}
	for _, r := range h.gate.rules {
		if len(r.config.MatchRaw) == 0 {
			continue
		}
		matchers, err := ctx.LoadModule(r.config, "MatchRaw")
		if err == nil {
			err = r.match.FromInterface(matchers)
		}
		if err != nil {
			return errorAt(h.Source, fmt.Errorf("budget %s: limit %s: %w", h.Name, r.Name, err))
		}
	}
	return h.checkWatched(ctx)
}

func (h *Handler) checkWatched(ctx caddy.Context) error {
	for _, name := range h.Watch {
		names, err := h.app.names(ctx)
		if err != nil {
			return err
		}
		if !slices.Contains(names, name) {
			return errorAt(cmp.Or(h.WatchSource, h.Source),
				fmt.Errorf("budget %s: watch: there is no budget %q; the budgets are %s", h.Name, name, strings.Join(names, ", ")))
		}
	}
	return nil
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	g := h.gate
	if g.statusPath != "" && strings.EqualFold(path.Clean(r.URL.Path), g.statusPath) {
		c := h.begin(r, lastVisit(r))
		defer c.end()
		return c.serveStatus(w)
	}
	var route swarm.Route
	switch {
	case r.Method == http.MethodOptions:
		return next.ServeHTTP(w, r)
	case g.api != "":
		if route = g.router.Route(r.Method, r.URL.Path); route.Op == swarm.Free {
			return h.passFree(w, r, next)
		}
	}
	earlier := lastVisit(r)
	if earlier.inside(h.Name) {
		return next.ServeHTTP(w, r)
	}
	c := h.begin(r, earlier)
	defer c.end()
	if route.Op == swarm.PoolStatus {
		return c.servePoolStatus(w, next)
	}
	return c.spend(w, route, next)
}

// passFree passes on a request that spends nothing, and reports it if a later
// handler makes one that does out of it.
func (h *Handler) passFree(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	method, asked := r.Method, r.URL.Path
	err := next.ServeHTTP(w, r)
	if r.Method == method && r.URL.Path == asked || h.gate.router.Route(r.Method, r.URL.Path).Op < swarm.Forbidden {
		return err
	}
	for v := lastVisit(r); v != nil; v = v.earlier {
		if v.budget == h.Name {
			return err
		}
	}
	throttleFor("uncharged", h.Name).log(zap.ErrorLevel,
		"a request passed the budget uncharged, and was then rewritten to a spending path; put the budget after the rewrite",
		func() []zap.Field {
			return []zap.Field{
				zap.String("budget", h.Name), zap.String("method", r.Method),
				zap.String("path", budget.Clip(asked, 256)), zap.String("rewritten_to", budget.Clip(r.URL.Path, 256)),
			}
		})
	return err
}

// spend takes a spending request from reading to settling.
func (c *call) spend(w http.ResponseWriter, route swarm.Route, next caddyhttp.Handler) error {
	err := c.read(route)
	if err == nil {
		err = c.acquireStore()
	}
	if err == nil {
		err = c.price()
	}
	if err != nil {
		return c.fail(w, err, next)
	}
	reservation, err := c.meter.decide(c.r.Context(), c.store, &c.request)
	switch {
	case errors.Is(err, budget.ErrPaused):
		c.logAccess("refused", nil)
		return c.answer(w, errPaused)
	case err != nil:
		return c.turnDown(w, "unavailable", errUnavailable, next)
	case reservation == nil:
		c.refused = true
		return c.refuse(w)
	}
	return c.forward(w, reservation, next)
}

var (
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
)
