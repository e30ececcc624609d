package caddymodule

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/delivery"
	"github.com/caddy-budget/caddy-budget/internal/gateway"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

func init() { caddy.RegisterModule(new(Handler)) }

// Handler charges each spending request to the limits of a budget before it
// passes the request on, and refuses it if one of them has no room. What the
// upstream turns down, or never gets, is given back.
type Handler struct {
	policy.Config
	// The budget applies only to requests that one of these matcher sets passes, in
	// any way that an upstream may read their path, now or after a later rewrite.
	// Prefer this to a matcher on the route.
	Match policy.MatcherSets `json:"match,omitempty"`
	// Where the budget and its watch line are, as "file:line", for error messages.
	Source      string `json:"source,omitempty"`
	WatchSource string `json:"watch_source,omitempty"`

	policy   *policy.Policy
	gateway  *gateway.Gateway
	server   *caddyhttp.Server
	matchers loader
}

// CaddyModule implements caddy.Module.
func (*Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.budget", New: func() caddy.Module { return new(Handler) }}
}

func (h *Handler) compile(with policy.Loader) (*policy.Policy, error) {
	return policy.Compile(&h.Config, policy.Setting{Server: delivery.Host{}, Kinds: kinds, Source: h.Source, Match: h.Match, Loader: with})
}

// Provision implements caddy.Provisioner.
func (h *Handler) Provision(ctx caddy.Context) (err error) {
	app, err := appOf(ctx)
	if err != nil {
		return err
	}
	h.matchers.ctx = ctx
	if h.policy, err = h.compile(&h.matchers); err != nil {
		return err
	}
	account, err := app.register(h.policy.Budget, h.policy.Upstream, h.Config)
	if err != nil {
		return err
	}
	if first := app.firstHandler(h.Name); first != nil {
		h.policy.Upstream = first.policy.Upstream // it may keep state, such as links to other budgets
	}
	h.gateway, app.handlers = gateway.New(h.policy, account), append(app.handlers, h)
	h.server, _ = ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	return delivery.AwaitRoutes(ctx, "budget")
}

// Describe implements delivery.Budget.
func (h *Handler) Describe() delivery.Description {
	d := delivery.Description{Name: h.Name, Source: h.Source, Reads: h.policy.Reads, Costs: h.policy.Costs}
	if d.LimitMatches = h.matchers.loaded; h.Match != nil {
		d.Match, d.LimitMatches = d.LimitMatches[0], d.LimitMatches[1:]
	}
	if h.API != "" {
		d.Costs = append(slices.Clip(d.Costs), delivery.WholeBody)
	}
	return d
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return h.gateway.Serve(w, r, next)
}

// loader implements policy.Loader.
type loader struct {
	ctx caddy.Context
	// loaded holds the budget's own matcher, if it has one, and then those of its limits.
	loaded []caddyhttp.MatcherSets
}

func (*loader) Expand(text string) (string, error) {
	return caddy.NewReplacer().ReplaceOrErr(text, true, true)
}

func (l *loader) LoadMatchers(sets policy.MatcherSets) (tests []policy.MatchFunc, err error) {
	var route caddyhttp.Route
	for _, set := range sets {
		route.MatcherSetsRaw = append(route.MatcherSetsRaw, set)
	}
	if err := route.ProvisionMatchers(l.ctx); err != nil {
		return nil, err
	}
	for _, set := range route.MatcherSets {
		tests = append(tests, set.MatchWithError)
	}
	l.loaded = append(l.loaded, route.MatcherSets)
	return tests, nil
}

var (
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
	_ delivery.Budget             = (*Handler)(nil)
)
