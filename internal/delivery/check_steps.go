package delivery

import (
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/intercept"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// step is a route or a handler in the tree of a server's routes. A step that is
// neither only holds a list of routes.
type step struct {
	route   *caddyhttp.Route
	handler caddyhttp.MiddlewareHandler
	// authCheck says that handler is a proxy for which isAuthCheck holds.
	authCheck bool

	parent *step
	// inner is what a request passes on its way through this step.
	inner []*step
	// fallbacks are the lists of routes that may run after an answer or an error:
	// those of handle_response, intercept and handle_errors.
	fallbacks []*step
}

func serverSteps(server *caddyhttp.Server) *step {
	root := new(step)
	root.inner = root.routeSteps(server.Routes, server.NamedRoutes)
	if server.Errors != nil {
		root.addFallback(server.Errors.Routes, server.NamedRoutes)
	}
	return root
}

func (s *step) routeSteps(routes caddyhttp.RouteList, named map[string]*caddyhttp.Route) (steps []*step) {
	for i := range routes {
		route := &step{route: &routes[i], parent: s}
		for _, handler := range routes[i].Handlers {
			route.inner = append(route.inner, route.handlerStep(handler, named))
		}
		steps = append(steps, route)
	}
	return steps
}

func (s *step) handlerStep(handler caddyhttp.MiddlewareHandler, named map[string]*caddyhttp.Route) *step {
	h := &step{handler: handler, parent: s}
	switch handler := handler.(type) {
	case *caddyhttp.Subroute:
		if h.inner = h.routeSteps(handler.Routes, named); handler.Errors != nil {
			h.addFallback(handler.Errors.Routes, named)
		}
	case *caddyhttp.Invoke:
		if route := named[handler.Name]; route != nil {
			others := maps.Clone(named) // a route may invoke itself
			delete(others, handler.Name)
			h.inner = h.routeSteps(caddyhttp.RouteList{*route}, others)
		}
	case *intercept.Intercept:
		for _, response := range handler.HandleResponse {
			h.addFallback(response.Routes, named)
		}
	case *reverseproxy.Handler:
		approval := approvalRoutes(handler)
		for i, response := range handler.HandleResponse {
			if i == approval {
				h.authCheck, h.inner = true, h.routeSteps(response.Routes, named)
			} else {
				h.addFallback(response.Routes, named)
			}
		}
	}
	return h
}

func (s *step) addFallback(routes caddyhttp.RouteList, named map[string]*caddyhttp.Route) {
	if len(routes) > 0 {
		list := &step{parent: s}
		list.inner = list.routeSteps(routes, named)
		s.fallbacks = append(s.fallbacks, list)
	}
}

// all yields s and every step below it.
func (s *step) all(yield func(*step) bool) {
	var visit func(*step) bool
	stops := func(s *step) bool { return !visit(s) }
	visit = func(s *step) bool {
		return yield(s) && !slices.ContainsFunc(s.inner, stops) && !slices.ContainsFunc(s.fallbacks, stops)
	}
	visit(s)
}

// enclosing yields s and the steps above it, but for the root.
func (s *step) enclosing(yield func(*step) bool) {
	for at := s; at.parent != nil && yield(at); at = at.parent {
	}
}

// neighbours returns the steps before and after s in its list. A list of
// fallback routes has none.
func (s *step) neighbours() (before, after []*step) {
	if i := slices.Index(s.parent.inner, s); i >= 0 {
		return s.parent.inner[:i], s.parent.inner[i+1:]
	}
	return nil, nil
}

func (s *step) group() string {
	if s.route == nil {
		return ""
	}
	return s.route.Group
}

// excludes reports whether a request can take only one of two routes.
func (s *step) excludes(other *step) bool { return s.group() != "" && s.group() == other.group() }

// upstream returns the handler if it is a proxy that can spend.
func (s *step) upstream() *reverseproxy.Handler {
	if proxy, ok := s.handler.(*reverseproxy.Handler); ok && !s.authCheck {
		return proxy
	}
	return nil
}

// rewrite returns what the step does to the method and URL that an upstream gets.
func (s *step) rewrite() *rewrite.Rewrite {
	if proxy := s.upstream(); proxy != nil {
		return proxy.Rewrite
	}
	r, _ := s.handler.(*rewrite.Rewrite)
	return r
}

// resends reports whether a fallback of the step has an upstream.
func (s *step) resends() bool {
	for _, list := range s.fallbacks {
		for below := range list.all {
			if below.upstream() != nil || below.unknown() {
				return true
			}
		}
	}
	return false
}

// module returns the name of the step's handler, as JSON configs spell it.
func (s *step) module() string { return caddy.GetModuleName(s.handler) }

var (
	answeringModules = []string{"static_response", "error", "copy_response", "metrics"}
	passingModules   = []string{
		"subroute", "invoke", "intercept", "reverse_proxy", "rewrite", "headers", "copy_response_headers", "request_body",
		"vars", "map", "authentication", "encode", "templates", "push", "tracing", "log_append", "timeouts", "file_server", "acme_server",
	}
)

// answers reports whether no request goes on past the handler.
func (s *step) answers() bool {
	return s.upstream() != nil || slices.Contains(answeringModules, s.module())
}

// unknown reports whether the handler is from another plugin, and so may do anything.
func (s *step) unknown() bool {
	name := s.module()
	return s.handler != nil && !strings.HasPrefix(name, "budget") && !slices.Contains(answeringModules, name) && !slices.Contains(passingModules, name)
}

// before returns the handlers that may have run when a request comes to s.
func (s *step) before() (handlers []*step) {
	var add func(*step)
	add = func(s *step) {
		if s.route != nil && (s.route.Terminal || new(walk).through(s.inner)) {
			return // no request comes out of it
		}
		if s.handler != nil {
			handlers = append(handlers, s)
		}
		for _, inner := range s.inner {
			add(inner)
		}
	}
	for at := range s.enclosing {
		if at != s && at.handler != nil {
			handlers = append(handlers, at)
		}
		before, _ := at.neighbours()
		for _, earlier := range before {
			if !earlier.excludes(at) {
				add(earlier)
			}
		}
		if slices.Contains(at.parent.fallbacks, at) { // all that it stands in for has run
			w := new(walk)
			if w.through(at.parent.inner); at.parent.parent != nil {
				w.onFrom(at.parent)
			}
			handlers = append(handlers, w.passed...)
		}
	}
	return handlers
}

// after returns the handlers that a request may pass from s until it is answered.
// Its path fits one of the given patterns; with none, it is any path.
func (s *step) after(fits paths) []*step {
	w := walk{fits: fits}
	w.onFrom(s)
	return w.passed
}

// walk follows all the ways that a request can take through the routes.
type walk struct {
	// fits is what is known of the request's path.
	fits paths
	// avoid, if set, names routes that the request does not enter, and handlers
	// at which it is no longer followed.
	avoid  func(*step) bool
	passed []*step
}

// onFrom follows a request that has passed s to its answer.
func (w *walk) onFrom(s *step) {
	for at := range s.enclosing {
		_, after := at.neighbours()
		if at.route != nil && at.route.Terminal || slices.Contains(at.parent.fallbacks, at) ||
			w.through(slices.DeleteFunc(slices.Clone(after), at.excludes)) {
			return
		}
	}
}

// through follows a request through a list, and reports whether it is sure to be answered there.
func (w *walk) through(steps []*step) (answered bool) {
	// By group: whether one of its routes is surely taken, and whether a request may come out of one.
	taken, left := map[string]bool{}, map[string]bool{}
	for _, s := range steps {
		avoided := w.avoid != nil && w.avoid(s)
		if s.route == nil {
			if avoided || w.pass(s) {
				return true
			}
			continue
		}
		group, fits := s.route.Group, w.fits
		if avoided || taken[group] || fits.misses(pathsOf(s.route.MatcherSets)) {
			continue
		}
		sure := fits.satisfies(s.route.MatcherSets)
		ends := w.through(s.inner) || s.route.Terminal
		if ends && sure && !left[group] {
			return true
		}
		if ends {
			w.fits = fits // its rewrites do not touch the requests that go on
		}
		if group != "" {
			taken[group], left[group] = sure, left[group] || !ends
		}
	}
	return false
}

func (w *walk) pass(handler *step) (answered bool) {
	w.passed = append(w.passed, handler)
	if r := handler.rewrite(); r != nil && changesPath(r) {
		w.fits = nil
	}
	return handler.answers() || w.through(handler.inner)
}
