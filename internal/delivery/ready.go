package delivery

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Caddy does not tell a handler when the routes around it have been provisioned,
// and an app's Start is too late: validate never gets there, and requests may. But
// a server's named routes are provisioned after all its others. So one is added
// whose only handler is there to be provisioned.

func init() { caddy.RegisterModule(lastHandler{}) }

const lastRoute = "(budget)"

// Waiter is an app that waits for the routes of servers.
type Waiter interface {
	// RoutesProvisioned is called once for each server.
	RoutesProvisioned(*caddyhttp.Server) error
}

// AwaitRoutes is called by a handler that is being provisioned. It sees to it that
// the app of that name, a Waiter, is told of each server from this one on, as soon
// as all that server's routes are provisioned.
func AwaitRoutes(ctx caddy.Context, app string) error {
	httpApp, err := ctx.App("http")
	if err != nil {
		return err
	}
	current, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	last := lastHandler{App: app}
	for _, server := range httpApp.(*caddyhttp.App).Servers {
		if server.NamedRoutes[lastRoute] != nil {
			continue
		}
		if server.NamedRoutes == nil {
			server.NamedRoutes = map[string]*caddyhttp.Route{}
		}
		if !unnamedProvisioned(server) || server != current && !Provisioned(server) {
			raw, _ := json.Marshal(map[string]string{"handler": "budget_last", "app": app}) // text always encodes
			server.NamedRoutes[lastRoute] = &caddyhttp.Route{HandlersRaw: []json.RawMessage{raw}}
			continue
		}
		// It is too late for that: a route that is added now may not get its turn.
		server.NamedRoutes[lastRoute] = new(caddyhttp.Route)
		if server == current {
			err = last.Provision(ctx)
		}
	}
	return err
}

func unprovisioned(route caddyhttp.Route) bool { return len(route.HandlersRaw) > 0 }

func unnamedProvisioned(server *caddyhttp.Server) bool {
	return !slices.ContainsFunc(server.Routes, unprovisioned) &&
		(server.Errors == nil || !slices.ContainsFunc(server.Errors.Routes, unprovisioned))
}

// Provisioned reports whether all of a server's routes are.
func Provisioned(server *caddyhttp.Server) bool {
	for name, route := range server.NamedRoutes {
		if name != lastRoute && unprovisioned(*route) {
			return false
		}
	}
	return unnamedProvisioned(server)
}

// lastHandler is not for configs.
type lastHandler struct {
	App string `json:"app"`
}

func (lastHandler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.budget_last", New: func() caddy.Module { return new(lastHandler) }}
}

func (h lastHandler) Provision(ctx caddy.Context) error {
	server := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	// The other named routes come in any order, and one may be half done. Each that
	// is not ready is replaced by a copy that is.
	for _, name := range slices.Sorted(maps.Keys(server.NamedRoutes)) {
		if route := *server.NamedRoutes[name]; name != lastRoute && unprovisioned(route) {
			server.NamedRoutes[name] = &route
			if err := route.Provision(ctx, nil); err != nil {
				return err
			}
		}
	}
	app, err := ctx.App(h.App)
	if err != nil {
		return err
	}
	return app.(Waiter).RoutesProvisioned(server)
}

func (lastHandler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return next.ServeHTTP(w, r)
}
