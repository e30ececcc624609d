package delivery

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/caddyauth"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	maphandler "github.com/caddyserver/caddy/v2/modules/caddyhttp/map"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/requestbody"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// How the names of placeholders begin.
const (
	headerValue     = "http.request.header."
	queryValue      = "http.request.uri.query."
	variableValue   = "http.vars."
	userValue       = "http.auth."
	authAnswerValue = "http.reverse_proxy.header."
	budgetValue     = "budget."
)

var placeholderInText = regexp.MustCompile(`\{[^{}\s"]+\}`)

// namedIn returns the names of the placeholders in any part of a config.
func namedIn(config ...any) (names []string) {
	text, _ := json.Marshal(config) // it was read from JSON
	for _, found := range placeholderInText.FindAllString(string(text), -1) {
		names = append(names, canonicalName(found[1:len(found)-1]))
	}
	return names
}

func canonicalName(name string) string {
	if field, ok := strings.CutPrefix(name, headerValue); ok {
		return headerValue + http.CanonicalHeaderKey(field)
	}
	return name
}

// readBy returns the names of the placeholders that provisioned matchers read. A
// header or a variable that a matcher names counts as its placeholder.
func readBy(sets caddyhttp.MatcherSets) (names []string) {
	for _, matcher := range slices.Concat(sets...) {
		var prefix string
		var fields []string
		switch m := matcher.(type) {
		case *caddyhttp.MatchNot:
			names = append(names, readBy(m.MatcherSets)...)
		case *caddyhttp.MatchHeader:
			prefix, fields = headerValue, slices.Sorted(maps.Keys(*m))
		case *caddyhttp.MatchHeaderRE:
			prefix, fields = headerValue, slices.Sorted(maps.Keys(*m))
		case *caddyhttp.VarsMatcher:
			prefix, fields = variableValue, slices.Sorted(maps.Keys(*m))
		case *caddyhttp.MatchVarsRE:
			prefix, fields = variableValue, slices.Sorted(maps.Keys(*m))
		}
		for _, field := range fields {
			if !strings.HasPrefix(field, "{") {
				names = append(names, canonicalName(prefix+field))
			}
		}
		names = append(names, namedIn(matcher)...)
	}
	return names
}

// assignment is a handler's giving a value to a placeholder.
type assignment struct {
	// name is the placeholder's, or the beginning of many if it ends with a dot.
	name string
	// from holds the placeholders that the value is made of.
	from      []string
	directive string
}

func (a assignment) sets(name string) bool {
	return a.name == name || strings.HasSuffix(a.name, ".") && strings.HasPrefix(name, a.name)
}

// namesCaller reports whether the value is what authentication found out.
func (a assignment) namesCaller() bool {
	return slices.ContainsFunc(a.from, func(name string) bool {
		return strings.HasPrefix(name, userValue) || strings.HasPrefix(name, authAnswerValue)
	})
}

func (s *step) assignments() (all []assignment) {
	switch h := s.handler.(type) {
	case *caddyhttp.VarsMiddleware:
		for name, value := range *h {
			if all = append(all, assignment{variableValue + name, namedIn(value), "vars"}); strings.HasPrefix(name, userValue) {
				all = append(all, assignment{name, namedIn(value), "vars"})
			}
		}
	case *maphandler.Handler:
		for _, name := range h.Destinations {
			all = append(all, assignment{name, namedIn(h.Source, h.Mappings, h.Defaults), "map"})
		}
	case *caddyauth.Authentication:
		return []assignment{{name: userValue, directive: "authentication"}}
	case *headers.Handler:
		for outer := range s.enclosing {
			if outer.authCheck {
				return headerAssignments(h, "forward_auth")
			}
		}
		return headerAssignments(h, "request_header")
	}
	if s.authCheck {
		return []assignment{{name: authAnswerValue, directive: "forward_auth"}}
	}
	if proxy := s.upstream(); proxy != nil {
		return headerAssignments(proxy.Headers, "header_up")
	}
	return all
}

func headerAssignments(h *headers.Handler, directive string) (all []assignment) {
	if h == nil || h.Request == nil {
		return nil
	}
	for _, fields := range []http.Header{h.Request.Set, h.Request.Add} {
		for field, values := range fields {
			all = append(all, assignment{canonicalName(headerValue + field), namedIn(values), directive})
		}
	}
	for field, replacements := range h.Request.Replace {
		all = append(all, assignment{canonicalName(headerValue + field), namedIn(replacements), directive})
	}
	return all
}

func assignmentsTo(name string, steps ...*step) (found []assignment) {
	for _, s := range steps {
		for _, a := range s.assignments() {
			if a.sets(name) {
				found = append(found, a)
			}
		}
	}
	return found
}

// withSources adds to names the placeholders that earlier directives of the given kinds make them from.
func withSources(names []string, earlier []*step, directives ...string) (all []string) {
	for pending := slices.Clone(names); len(pending) > 0; pending = pending[1:] {
		name := canonicalName(pending[0])
		if slices.Contains(all, name) {
			continue
		}
		all = append(all, name)
		for _, a := range assignmentsTo(name, earlier...) {
			if slices.Contains(directives, a.directive) {
				pending = append(pending, a.from...)
			}
		}
	}
	return all
}

// sources returns the placeholders that those which the budget reads are made from.
func (p *placement) sources() []string {
	return slices.DeleteFunc(withSources(p.Reads, p.earlier, "map", "vars"), func(name string) bool { return slices.Contains(p.Reads, name) })
}

// checkLateValues fails if the budget reads a value that is only set after it.
func (p *placement) checkLateValues() error {
	// A map is looked up when it is read, so the budget reads its source too.
	for _, name := range withSources(p.Reads, p.earlier, "map") {
		late, early := assignmentsTo(name, p.later...), assignmentsTo(name, p.earlier...)
		hint := ""
		if strings.HasPrefix(name, headerValue) {
			// Callers send headers themselves, and it is usual to replace their key with the provider's.
			late = slices.DeleteFunc(late, func(a assignment) bool {
				return !a.namesCaller() || a.directive != "forward_auth" && name == headerValue+"Authorization"
			})
			early = slices.DeleteFunc(early, func(a assignment) bool { return a.from == nil })
			hint = fmt.Sprintf(`; if the caller's own header is meant, save it with "vars key {%s}" and read {vars.key}`, name)
		} else if slices.ContainsFunc(p.earlier, (*step).unknown) {
			continue
		}
		if len(late) == 0 || len(early) > 0 {
			continue
		}
		fix := "move the budget into the same block, where it runs after " + late[0].directive
		if late[0].directive == "header_up" {
			fix = fmt.Sprintf("read {%s} instead, in the block that authenticates", late[0].from[0])
		}
		return fmt.Errorf("it reads {%s}, which %s sets only after the budget has run; %s%s", name, late[0].directive, fix, hint)
	}
	return nil
}

// checkEarlyUse fails if what the budget does depends on a {budget.*} placeholder
// that is read before any budget has given it a value.
func (p *placement) checkEarlyUse() error {
	deciding := []*step{p.step}
	for _, name := range withSources(p.Reads, p.earlier, "map", "vars", "request_header") {
		for _, s := range p.earlier {
			for _, a := range assignmentsTo(name, s) {
				deciding = append(deciding, s)
				if a.directive == "map" {
					continue
				}
				if unset := s.unsetAmong(a.from); unset != "" {
					return fmt.Errorf("it reads {%s}, which %s makes from {%s} before that has a value; read {%[3]s} in the budget itself, or through map", name, a.directive, unset)
				}
			}
		}
	}
	for _, s := range deciding {
		for route := range s.enclosing {
			if route.route == nil {
				continue
			}
			if unset := route.unsetAmong(readBy(route.route.MatcherSets)); unset != "" {
				return fmt.Errorf("a matcher before it reads {%s}, which has no value until a budget runs; "+
					`give the matcher to the budget itself (in a Caddyfile, "budget <matcher> <name>"; in JSON, "match" in the handler) or to a limit's match`, unset)
			}
		}
	}
	return nil
}

// unsetAmong returns a {budget.*} placeholder that names lead to and that has no value at s, or "".
func (s *step) unsetAmong(names []string) string {
	if len(names) == 0 {
		return ""
	}
	earlier := s.before()
	if slices.ContainsFunc(earlier, func(s *step) bool { return is[Budget](s.handler) }) {
		return ""
	}
	for _, name := range withSources(names, earlier, "map") {
		if strings.HasPrefix(name, budgetValue) {
			return name
		}
	}
	return ""
}

// checkCosts fails if the upstream gets another value than a cost or size was read from.
func (p *placement) checkCosts() error {
	for _, name := range withSources(p.Costs, p.earlier, "map", "vars") {
		for _, s := range p.later {
			directive := s.changes(name)
			if directive == "" || s.upstream() == nil && !slices.ContainsFunc(s.after(nil), func(s *step) bool { return s.upstream() != nil }) {
				continue
			}
			what := "{" + name + "}"
			if name == WholeBody {
				what = "the request's body"
			}
			return fmt.Errorf("a cost or size comes from %s, which %s changes after the budget has run; "+
				"make that change before the budget, with both in one handle or route block", what, directive)
		}
	}
	return nil
}

// changes returns the directive by which the step keeps the value of a placeholder
// from the upstream, or "". To pass it on under another name is no change.
func (s *step) changes(name string) (directive string) {
	if body, ok := s.handler.(*requestbody.RequestBody); ok && body.Set != "" && strings.HasPrefix(name, WholeBody) {
		if from := namedIn(body.Set); !slices.Contains(from, name) && !slices.Contains(from, "http.request.body") {
			return "request_body"
		}
	}
	if parameter, ok := strings.CutPrefix(name, queryValue); ok && s.rewrite() != nil && changesParameter(s.rewrite(), parameter) {
		return "a rewrite"
	}
	for _, a := range assignmentsTo(name, s) {
		if strings.HasPrefix(name, headerValue) && !slices.Contains(a.from, name) {
			return a.directive
		}
	}
	return ""
}

func changesParameter(r *rewrite.Rewrite, parameter string) bool {
	itself := "{" + queryValue + parameter + "}"
	passedOn := slices.Contains(namedIn(r), queryValue+parameter)
	if _, query, ok := strings.Cut(r.URI, "?"); ok {
		pairs := strings.Split(query, "&")
		if slices.ContainsFunc(pairs, func(pair string) bool { return strings.HasPrefix(pair, parameter+"=") && pair != parameter+"="+itself }) ||
			!passedOn && !slices.Contains(pairs, "{http.request.uri.query}") && !strings.Contains(r.URI, "{http.request.uri}?") {
			return true
		}
	}
	for _, replacement := range r.URISubstring {
		if strings.Contains(replacement.Find+" "+replacement.Replace, parameter+"=") {
			return true
		}
	}
	if r.Query == nil {
		return false
	}
	changed := !passedOn && slices.Contains(r.Query.Delete, parameter)
	for _, op := range slices.Concat(r.Query.Set, r.Query.Add) {
		changed = changed || op.Key == parameter && op.Val != itself
	}
	for _, op := range r.Query.Rename {
		changed = changed || op.Val == parameter && op.Key != parameter
	}
	for _, op := range r.Query.Replace {
		changed = changed || op.Key == parameter || op.Key == "*"
	}
	return changed
}
