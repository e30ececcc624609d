package delivery

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/caddyauth"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// paths holds the patterns of path matchers, of which a path fits at least one.
// Nil stands for any path.
type paths []string

func pathsOf(sets caddyhttp.MatcherSets) (patterns paths) {
	for _, set := range sets {
		i := slices.IndexFunc(set, is[*caddyhttp.MatchPath])
		if i < 0 {
			return nil
		}
		patterns = append(patterns, *set[i].(*caddyhttp.MatchPath)...)
	}
	return patterns
}

func is[T any](v any) bool {
	_, ok := v.(T)
	return ok
}

// stem returns the fixed text that a pattern or a rewrite's target starts with.
func stem(pattern string) string {
	if i := strings.IndexAny(pattern, "*?[{%$"); i >= 0 {
		pattern = pattern[:i]
	}
	return strings.ToLower(pattern)
}

// misses reports whether no path can fit both p and other.
func (p paths) misses(other paths) bool {
	for _, a := range p {
		for _, b := range other {
			if a, b := stem(a), stem(b); strings.HasPrefix(a, b) || strings.HasPrefix(b, a) {
				return false
			}
		}
	}
	return p != nil && other != nil
}

// within reports whether every path that fits p also fits other.
func (p paths) within(other paths) bool {
	for _, a := range p {
		if !slices.ContainsFunc(other, func(b string) bool {
			return strings.EqualFold(a, b) || strings.EqualFold(b, stem(b)+"*") && strings.HasPrefix(stem(a), stem(b))
		}) {
			return false
		}
	}
	return p != nil
}

// satisfies reports whether every request whose path fits p passes the matchers.
func (p paths) satisfies(sets caddyhttp.MatcherSets) bool {
	return len(sets) == 0 || slices.ContainsFunc(sets, func(set caddyhttp.MatcherSet) bool {
		return len(set) == 0 || len(set) == 1 && p.within(pathsOf(caddyhttp.MatcherSets{set}))
	})
}

func changesPath(r *rewrite.Rewrite) bool {
	return r.URI != "" && r.URI[0] != '?' || r.StripPathPrefix != "" || r.StripPathSuffix != "" || len(r.URISubstring)+len(r.PathRegexp) > 0
}

// reachedBy reports whether a rewrite is sure to turn some other path into one that fits p.
func (p paths) reachedBy(r *rewrite.Rewrite) bool {
	target, _, _ := strings.Cut(r.URI, "?")
	targets := []string{target}
	for _, replacement := range r.URISubstring {
		targets = append(targets, replacement.Replace+"{http.request.uri.path}")
	}
	for _, replacement := range r.PathRegexp {
		targets = append(targets, replacement.Replace)
	}
	return r.StripPathPrefix != "" && p.misses(paths{"/" + strings.TrimPrefix(r.StripPathPrefix, "/")}) ||
		r.StripPathSuffix != "" && slices.ContainsFunc(p, func(pattern string) bool { return !strings.HasSuffix(pattern, "*") }) ||
		slices.ContainsFunc(targets, func(target string) bool {
			rest := target[min(len(stem(target)), len(target)):]
			if callerAdds := strings.HasPrefix(rest, "{http.request.uri") || strings.HasPrefix(rest, "$"); callerAdds {
				return len(stem(target)) > 1 && !p.misses(paths{target})
			}
			return target != "" && paths{target}.within(p)
		})
}

// checkReached fails if a proxy answers every request before it comes to the budget.
func (p *placement) checkReached() error {
	for at := range p.enclosing {
		before, _ := at.neighbours()
		w := walk{avoid: func(s *step) bool { return s.route != nil && s.route.Terminal && len(s.route.MatcherSets) > 0 }}
		if w.through(before) && len(w.passed) > 0 && w.passed[len(w.passed)-1].upstream() != nil &&
			!slices.ContainsFunc(w.passed, func(s *step) bool { return is[Budget](s.handler) || s.upstream() != nil && len(s.fallbacks) > 0 }) {
			return errors.New("a reverse_proxy before it answers every request, so nothing would be charged; move the budget before that proxy")
		}
	}
	return nil
}

// checkBypass fails if a route's path matcher keeps a request from the budget,
// and the request is then rewritten to such a path for the same upstream.
func (p *placement) checkBypass() error {
	for route := range p.enclosing {
		if route.route == nil || !onlyByAddress(route.route.MatcherSets) {
			continue
		}
		guarded := pathsOf(route.route.MatcherSets)
		if guarded != nil && bypassed(route, guarded) {
			return fmt.Errorf("its route takes only %s, but other requests are rewritten to such a path and reach the upstream uncharged; "+
				`give the matcher to the budget itself (in a Caddyfile, "budget <matcher> <name>" outside the block; in JSON, "match" in the handler), `+
				"or put a budget after the rewrite too", strings.Join(guarded, " and "))
		}
	}
	return nil
}

// onlyByAddress reports whether matchers look at nothing but path, method and host.
func onlyByAddress(sets caddyhttp.MatcherSets) bool {
	return !slices.ContainsFunc(slices.Concat(sets...), func(m any) bool {
		return !is[*caddyhttp.MatchPath](m) && !is[*caddyhttp.MatchMethod](m) && !is[*caddyhttp.MatchHost](m)
	})
}

// bypassed reports whether a request can go around a route, and be rewritten to one of its paths.
func bypassed(route *step, guarded paths) bool {
	inside := walk{fits: guarded}
	ownUpstream := inside.through(route.inner)
	if !ownUpstream {
		inside.onFrom(route)
	} else if !slices.ContainsFunc(inside.passed, func(s *step) bool { return s.upstream() != nil }) {
		return false
	}
	outside := walk{avoid: func(s *step) bool {
		if s.route == nil {
			return is[Budget](s.handler) || ownUpstream && (s.authCheck || is[*caddyauth.Authentication](s.handler))
		}
		// Beside a route with an upstream of its own, one for chosen callers or another host is exempt on purpose.
		matchers := s.route.MatcherSets
		return pathsOf(matchers).within(guarded) ||
			ownUpstream && (!onlyByAddress(matchers) || slices.ContainsFunc(slices.Concat(matchers...), is[*caddyhttp.MatchHost]))
	}}
	before, after := route.neighbours()
	alternatives := slices.DeleteFunc(slices.Clone(before), func(s *step) bool { return !s.excludes(route) })
	if !outside.through(append(alternatives, after...)) {
		outside.onFrom(route.parent)
	}
	return guarded.joinedBy(inside.passed, outside)
}

// checkLimitPaths fails if a request that a limit's matcher has let go is rewritten
// to one of that matcher's paths. A budget charges a request only once.
func (p *placement) checkLimitPaths() error {
	for _, match := range p.LimitMatches {
		guarded := pathsOf(match)
		if guarded == nil {
			continue
		}
		others := walk{fits: pathsOf(p.Match), avoid: func(s *step) bool { return s.route != nil && pathsOf(s.route.MatcherSets).within(guarded) }}
		if others.onFrom(p.step); !pathsOf(p.Match).within(guarded) && guarded.joinedBy(p.after(guarded), others) {
			return fmt.Errorf("a limit matches only %s, but other requests are rewritten to such a path after the budget has run; "+
				"move the budget into the block of the rewrite, or give that limit a budget of its own with this matcher", strings.Join(guarded, " and "))
		}
	}
	return nil
}

// joinedBy reports whether a request on the other walk is rewritten to one of the
// paths, for an upstream that requests for them reach through the usual handlers.
func (p paths) joinedBy(usual []*step, other walk) bool {
	var upstreams []string
	for _, s := range usual {
		if r := s.rewrite(); r != nil && changesPath(r) && !p.reachedBy(r) {
			return false // the upstream knows these paths by other names
		}
		upstreams = append(upstreams, addresses(s.upstream())...)
	}
	for _, s := range other.passed {
		if r := s.rewrite(); r == nil || !p.reachedBy(r) {
			continue
		}
		// A route for these very paths was closed to the request before, and is open now.
		rewritten := walk{fits: p, passed: []*step{s}, avoid: func(s *step) bool {
			return other.avoid(s) && (s.route == nil || !pathsOf(s.route.MatcherSets).within(p))
		}}
		if s.upstream() == nil {
			rewritten.onFrom(s)
		}
		for _, s := range rewritten.passed {
			if slices.ContainsFunc(addresses(s.upstream()), func(a string) bool { return upstreams == nil || slices.Contains(upstreams, a) }) {
				return true
			}
		}
	}
	return false
}

func addresses(proxy *reverseproxy.Handler) (dials []string) {
	if proxy != nil {
		for _, upstream := range proxy.Upstreams {
			dials = append(dials, upstream.Dial)
		}
	}
	return dials
}
