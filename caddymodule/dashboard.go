package caddymodule

import (
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/dashboard"
)

func init() {
	caddy.RegisterModule(new(Dashboard))
	httpcaddyfile.RegisterHandlerDirective("budget_dashboard", func(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
		handler := new(Dashboard)
		return handler, handler.UnmarshalCaddyfile(h.Dispenser)
	})
	// After auth, and before any budget: one that is used up must not lock the operator out.
	httpcaddyfile.RegisterDirectiveOrder("budget_dashboard", httpcaddyfile.After, "templates")
}

// Dashboard serves a read-only page about all budgets. It answers 403 unless an
// auth handler before it has set {http.auth.user.id}.
type Dashboard struct {
	// Serves the page without a user, for a site that something else guards.
	Open bool `json:"open,omitempty"`

	page *dashboard.Dashboard
}

// CaddyModule implements caddy.Module.
func (*Dashboard) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.budget_dashboard", New: func() caddy.Module { return new(Dashboard) }}
}

// UnmarshalCaddyfile implements caddyfile.Unmarshaler.
func (h *Dashboard) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	args := d.RemainingArgs()
	h.Open = len(args) == 1 && args[0] == "open"
	if len(args) > 0 && !h.Open || d.NextBlock(d.Nesting()) {
		return d.Err("write: budget_dashboard [<matcher>] [open]")
	}
	return nil
}

// Provision implements caddy.Provisioner.
func (h *Dashboard) Provision(ctx caddy.Context) error {
	app, err := appOf(ctx)
	h.page = &dashboard.Dashboard{Consult: app.consult}
	return err
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (h *Dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	user, _ := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).GetString("http.auth.user.id")
	if user == "" && !h.Open {
		dashboard.Forbid(w)
		return nil
	}
	h.page.ServeHTTP(w, r)
	return nil
}

var (
	_ caddy.Provisioner           = (*Dashboard)(nil)
	_ caddyfile.Unmarshaler       = (*Dashboard)(nil)
	_ caddyhttp.MiddlewareHandler = (*Dashboard)(nil)
)
