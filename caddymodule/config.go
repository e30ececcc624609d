package caddymodule

import (
	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Config defines a budget. An amount in it is a number or a string: a decimal
// from 0 to 10^12 with up to six places, or "unlimited" (also -1).
type Config struct {
	// The name that the budget's counters are kept under. Required.
	Name string `json:"name"`
	// The kind of upstream: swarm_pool, swarm_stamps or bee. It says which
	// requests spend, and how much. Without it, every request spends.
	API string `json:"api,omitempty"`
	// The address of the Bee node that knows prices, for swarm_stamps and bee.
	Bee string `json:"bee,omitempty"`
	// So many per calendar day, for each origin and each size separately.
	Allowances []Allowance `json:"allowances,omitempty"`
	// So many spending requests over all callers and sizes.
	Ceiling *Ceiling `json:"ceiling,omitempty"`
	// Any other limits.
	Limits []*Limit `json:"limits,omitempty"`
	// Where a budget without an API finds the size of a request.
	Size *Size `json:"size,omitempty"`
	// The IANA name of the zone in which days, weeks and months begin. Default: UTC.
	Timezone string `json:"timezone,omitempty"`
	// What a caller whose allowance has run out can do instead.
	Alternative *Alternative `json:"alternative,omitempty"`
	// The HTTP status of a refusal for lack of room. Default: 429.
	Status int `json:"status,omitempty"`
	// The longest wait that is sent as Retry-After, or -1 for any. Default: 60s
	// with swarm_pool and swarm_stamps, whose SDK sleeps for all of it; otherwise any.
	MaxRetryAfter *caddy.Duration `json:"max_retry_after,omitempty"`
	// The most bytes of a body, in either direction, that are read. Default: 1 MiB.
	MaxBody int64 `json:"max_body,omitempty"`
	// How long to wait for the upstream's answer. Default: 15m.
	Timeout caddy.Duration `json:"timeout,omitempty"`
	// A path at which GET tells callers what they have left.
	StatusPath string `json:"status_path,omitempty"`
	// Budgets whose refusals show in the pool's status, and withdraw the alternative.
	Watch []string `json:"watch,omitempty"`
	// Count and report, but refuse nothing.
	Shadow bool `json:"shadow,omitempty"`

	lines lines
}

// lines holds the place in a Caddyfile of each setting, by its keyword.
type lines map[string]string

// Allowance is the daily amount of one origin.
type Allowance struct {
	// An origin, which may have "*." before its host or "*" for its port; or
	// "unlisted", for the one allowance that all other callers share.
	Origin string         `json:"origin"`
	Amount *budget.Amount `json:"amount"`
	// The sizes that the amount is for. Default: all but oversize.
	Sizes []string `json:"sizes,omitempty"`
	// Let the other ports of the origin's host share the allowance.
	AllPorts bool `json:"all_ports,omitempty"`

	at string
}

// Ceiling is a limit on requests that all callers share.
type Ceiling struct {
	Amount *budget.Amount `json:"amount"`
	// The window, as in Limit. Default: hour.
	Per string `json:"per,omitempty"`
}

// Limit is so much per window.
type Limit struct {
	Name   string         `json:"name"`
	Amount *budget.Amount `json:"amount"`
	// BZZ charges the request's price. Any other unit is a word for messages.
	Unit string `json:"unit,omitempty"`
	// day, week or month, by the calendar; second, minute, hour or a duration,
	// rolling; or request, to cap each request by itself.
	Per string `json:"per"`
	// What to keep separate counters by: origin, size, ip or placeholders.
	By []string `json:"by,omitempty"`
	// Other amounts for some keys.
	For []KeyAmount `json:"for,omitempty"`
	// Numbers and placeholders whose product is the cost. Default: 1.
	Cost []string `json:"cost,omitempty"`
	// Numbers and placeholders whose product, once the response is there, replaces the cost.
	Settle []string `json:"settle,omitempty"`
	// The limit applies only to requests that one of these matcher sets passes.
	MatchRaw caddyhttp.RawMatcherSets `json:"match,omitempty" caddy:"namespace=http.matchers"`
	// Exceptions to when a charge is given back.
	Refund []Refund `json:"refund,omitempty"`
	// The sentence of a refusal, with placeholders.
	Message string `json:"message,omitempty"`
	// The HTTP status of a refusal for lack of room. Default: the budget's.
	Status int `json:"status,omitempty"`
	// How many live counters there may be before new keys share one. Default: 1000000.
	MaxKeys int `json:"max_keys,omitempty"`
	// Keep the plain value beside each hashed key.
	Reveal bool `json:"reveal,omitempty"`
	// Count and report, but refuse nothing.
	Shadow bool `json:"shadow,omitempty"`

	lines lines
}

// KeyAmount is the amount of a limit for one key.
type KeyAmount struct {
	// The key's plain values, joined by "|". It may use {env.*} and {file.*}.
	Key    string         `json:"key"`
	Amount *budget.Amount `json:"amount"`

	at string
}

// Refund gives a charge back on responses that match, whatever their status.
type Refund struct {
	// Keep the charge instead: on responses that match or, without a matcher,
	// unless another rule gives it back.
	Never bool                       `json:"never,omitempty"`
	Match *caddyhttp.ResponseMatcher `json:"match,omitempty"`
}

// Size says how to read the size of a request.
type Size struct {
	// A placeholder.
	From string `json:"from"`
	// The values that it may have. The first is the default.
	Names []string `json:"names"`
}

// Alternative is what a refusal offers instead. With swarm_pool, it defaults to
// buying a stamp at POST /api/v1/stamps/.
type Alternative struct {
	// Offer nothing.
	Off      bool   `json:"off,omitempty"`
	Endpoint string `json:"endpoint,omitempty"`
	Payment  string `json:"payment,omitempty"`
	Note     string `json:"note,omitempty"`
}
