// Package policy is a budget's config in the form that requests use. It reads a
// request as the upstream will, works out its charge to each limit, and says
// what each charge comes to once the response is known.
package policy

import (
	"net/http"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/pick"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Policy is a Config that has been checked. It does not change once compiled.
type Policy struct {
	*budget.Budget
	// Upstream is nil for a budget without an api, and Profile then has the defaults.
	Upstream api.API
	Profile  *api.Profile
	// Match is nil unless the budget has a matcher of its own.
	Match *Matcher

	Zone          *time.Location
	Alternative   *refusal.Alternative
	MaxRetryAfter time.Duration // negative for any
	MaxBody       int64
	Timeout       time.Duration
	StatusPath    string
	// Reads holds the names of the placeholders that are read before a request
	// leaves, other than by matchers. Costs holds those that decide a cost or a size.
	Reads, Costs []string
	// inputs holds the headers, query parameters and cookies that the server reads for the policy.
	inputs []placeholder

	rules   []*Rule // one for each limit
	server  Server
	senders map[string]sender
	size    *placeholder // nil unless a size line reads it
	// needs is what must be looked up before it is known which limits apply, and their amounts.
	needs api.Need
	// picks holds the paths that settle lines read in a response's body.
	picks     []string
	pickPaths pick.Paths
}

// Server is what a policy needs of the server that it runs in.
type Server interface {
	// Address returns the caller's network address.
	Address(*http.Request) string
	// Placeholder returns the value of one of the server's placeholders, and whether it is set.
	Placeholder(r *http.Request, name string) (string, bool)
	// HasPlaceholder reports whether a name that starts with "http.request." can be set.
	HasPlaceholder(name string) bool
	MatchResponse(m *ResponseMatcher, status int, header http.Header) bool
}

// Rule is a limit, and how a request is read and answered for it.
type Rule struct {
	*budget.Limit
	// Status is that of a refusal for lack of room, and Message the operator's sentence for it.
	Status  int
	Message string
	// Metered says that the limit is charged the bytes of both bodies.
	Metered bool

	by           []placeholder // one for each dimension; the zero value unless it is a placeholder
	cost, settle sum
	// fromOrder says that the API knows the cost, in the limit's unit.
	fromOrder bool
	freeOnly  bool
	match     *Matcher
	refunds   []Refund
}

// Rule returns the rule of one of the budget's limits.
func (p *Policy) Rule(l *budget.Limit) *Rule { return p.rules[slices.Index(p.Limits, l)] }

// Route says what a request does, before the budget's matcher is asked.
func (p *Policy) Route(method, path string) api.Effect {
	switch {
	case method == http.MethodOptions:
		return api.Free
	case p.Upstream == nil:
		return api.Spends
	}
	return p.Upstream.Route(method, path)
}
