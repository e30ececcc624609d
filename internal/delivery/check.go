package delivery

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// Budget is a handler that charges requests.
type Budget interface{ Describe() Description }

// Description is what Check needs to know of a budget.
type Description struct {
	Name string
	// Source is where the budget is defined, as "file:line", or empty.
	Source string
	// Match is the budget's own matcher, if it has one, and LimitMatches holds those of its limits.
	Match        caddyhttp.MatcherSets
	LimitMatches []caddyhttp.MatcherSets
	// Reads holds the full names, without braces, of the other placeholders that the
	// budget reads before it forwards a request; so not those of settle.
	Reads []string
	// Costs holds those of Reads that decide a cost or a size. It has WholeBody
	// if an API prices the request by its body.
	Costs []string
}

// WholeBody stands for all of a request's body in Description.Costs.
const WholeBody = "budget.body"

// Proxies returns every reverse_proxy of a provisioned server, once each.
func Proxies(server *caddyhttp.Server) (proxies []*reverseproxy.Handler) {
	seen := map[*reverseproxy.Handler]bool{}
	for s := range serverSteps(server).all {
		if proxy, ok := s.handler.(*reverseproxy.Handler); ok && !seen[proxy] {
			seen[proxy], proxies = true, append(proxies, proxy)
		}
	}
	return proxies
}

// guards returns, for each proxy in a server's handle_errors routes, the budgets
// at the top level of the same site. An error that comes before such a budget, as
// a failed login does, brings a request to the proxy that the budget has not seen.
func guards(server *caddyhttp.Server) map[*reverseproxy.Handler][]Budget {
	root, guarding := serverSteps(server), map[*reverseproxy.Handler][]Budget{}
	if len(root.fallbacks) == 0 {
		return nil
	}
	budgets := map[string][]Budget{}
	for _, site := range root.inner {
		all := walk{avoid: func(s *step) bool { return s.route != nil && (len(s.route.MatcherSets) > 0 || s.route.Group != "") }}
		all.through(site.inner)
		for _, s := range all.passed {
			if b, ok := s.handler.(Budget); ok {
				budgets[siteAddress(site)] = append(budgets[siteAddress(site)], b)
			}
		}
	}
	for _, site := range root.fallbacks[0].inner {
		for s := range site.all {
			if proxy := s.upstream(); proxy != nil {
				guarding[proxy] = append(guarding[proxy], budgets[siteAddress(site)]...)
			}
		}
	}
	return guarding
}

// siteAddress returns the hosts and paths of a top-level route, which its error route has too.
func siteAddress(site *step) string {
	var hosts []string
	for _, matcher := range slices.Concat(site.route.MatcherSets...) {
		if m, ok := matcher.(*caddyhttp.MatchHost); ok {
			hosts = append(hosts, *m...)
		}
	}
	return strings.Join(hosts, " ") + fmt.Sprint(pathsOf(site.route.MatcherSets))
}

// Surroundings is what the routes around a budget mean for it.
type Surroundings struct {
	// Direct says that nothing after the budget can change a request's method or URL,
	// or send it on a second time. A free request then stays free, and need not be followed.
	Direct bool
	// Sources holds the placeholders from which map and vars make those that the budget reads.
	Sources []string
}

// Check fails if the routes of a provisioned server make a budget miscount in a
// way that cannot be followed at run time. The error names the fix.
func Check(server *caddyhttp.Server) (map[Budget]Surroundings, error) {
	root := serverSteps(server)
	found, failsOver := map[Budget]Surroundings{}, root.resends()
	for s := range root.all {
		b, ok := s.handler.(Budget)
		if !ok {
			continue
		}
		p := place(s, b.Describe())
		for _, check := range []func() error{p.checkReached, p.checkEarlyUse, p.checkLateValues, p.checkCosts, p.checkBypass, p.checkLimitPaths} {
			if err := check(); err != nil {
				return nil, fmt.Errorf("%sbudget %s: %w", strings.TrimPrefix(p.Source+": ", ": "), p.Name, err)
			}
		}
		soFar, seen := found[b] // a named route may be invoked in several places
		found[b] = Surroundings{Direct: (soFar.Direct || !seen) && !failsOver && p.direct(), Sources: append(soFar.Sources, p.sources()...)}
	}
	return found, nil
}

// placement is a budget at one place in the routes.
type placement struct {
	Description
	*step
	// earlier holds the handlers that may have run before the budget, and later
	// those that a request it charges may pass until it is answered.
	earlier, later []*step
}

func place(s *step, d Description) *placement {
	d.Reads = slices.Concat(readBy(d.Match), readBy(slices.Concat(d.LimitMatches...)), d.Reads)
	return &placement{Description: d, step: s, earlier: s.before(), later: s.after(pathsOf(d.Match))}
}

func (p *placement) direct() bool {
	for outer := range p.enclosing {
		if outer.resends() {
			return false
		}
	}
	rewritten := slices.ContainsFunc(p.earlier, func(s *step) bool { return s.rewrite() != nil })
	return !slices.ContainsFunc(p.earlier, (*step).resends) && !slices.ContainsFunc(p.after(nil), func(s *step) bool {
		proxy := s.upstream()
		return s.rewrite() != nil || s.unknown() || s.resends() ||
			proxy != nil && (len(s.fallbacks) > 0 || rewritten && isFastCGI(proxy)) // handle_response may go on to a later proxy
	})
}

// isAuthCheck reports whether a proxy only asks if a request may go on: it is
// forward_auth, or the same written out by hand.
func isAuthCheck(proxy *reverseproxy.Handler) bool { return approvalRoutes(proxy) >= 0 }

// approvalRoutes returns the index in HandleResponse of the routes that run when
// an auth check approves, or -1 if the proxy is no auth check.
func approvalRoutes(proxy *reverseproxy.Handler) int {
	if proxy.Rewrite == nil {
		return -1
	}
	namesRequest := proxy.Headers != nil && proxy.Headers.Request != nil && proxy.Headers.Request.Set.Get("X-Forwarded-Uri") != ""
	if !namesRequest && proxy.Rewrite.Method != http.MethodGet && proxy.Rewrite.Method != http.MethodHead {
		return -1
	}
	return slices.IndexFunc(proxy.HandleResponse, func(h caddyhttp.ResponseHandler) bool {
		if h.StatusCode != "" || h.Match != nil && !slices.ContainsFunc(h.Match.StatusCode, func(code int) bool { return code == 2 || code/100 == 2 }) {
			return false
		}
		// An approval is not passed on. The request goes to the next handler, or to a proxy in these routes.
		routes, proxies := new(step), false
		routes.inner = routes.routeSteps(h.Routes, nil)
		for s := range routes.all {
			if _, ok := s.handler.(*reverseproxy.CopyResponseHandler); ok {
				return false
			}
			proxies = proxies || s.upstream() != nil
		}
		if proxies {
			return proxy.Rewrite.URI != ""
		}
		return !new(walk).through(routes.inner)
	})
}
