package caddymodule

import (
	"net/http"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// result is what is known of an upstream call.
type result struct {
	// sent is false only if the upstream certainly never got the request.
	sent bool
	// status is 0 if the upstream gave none.
	status int
}

// outcomeOf says what becomes of a charge, unless its limit has a rule of its own.
func outcomeOf(api swarm.API, r result) budget.Outcome {
	switch {
	case !r.sent, r.status >= 300 && r.status < 500:
		return budget.Refunded
	case api == swarm.Bee && (r.status == http.StatusNotImplemented || r.status == http.StatusServiceUnavailable):
		return budget.Refunded // Bee gives these before it spends
	case r.status == 0 || r.status >= 500:
		return budget.Uncertain
	}
	return budget.Kept
}

// givesBack says whether one limit gives its charge back.
func givesBack(api swarm.API, limit string, rules []Refund, r result, header http.Header) bool {
	back := outcomeOf(api, r) == budget.Refunded ||
		api == swarm.Pool && limit == budget.Allowance && r.status >= 500 // the caller got nothing
	matched := false
	for _, rule := range rules {
		switch {
		case rule.Match == nil:
			back = false
		case r.status == 0 || !rule.Match.Match(r.status, header):
		case rule.Never:
			return false
		default:
			matched = true
		}
	}
	return back || matched
}
