package policy

import (
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Config defines a budget. An amount in it is a number or a string: a decimal
// from 0 to 10^12 with up to six places, or "unlimited" (also -1).
type Config struct {
	// The name that the budget's counters are kept under. Required.
	Name string `json:"name"`
	// The kind of upstream, such as swarm_pool or openai. It says which requests
	// spend, and how much. Without it, every request spends.
	API string `json:"api,omitempty"`
	// The address that follows the API's name: that of the Bee node, for swarm_stamps and bee.
	Address string `json:"bee,omitempty"`
	// The settings that only this API has, such as prices.
	Options json.RawMessage `json:"options,omitempty"`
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
	MaxRetryAfter *Duration `json:"max_retry_after,omitempty"`
	// The most bytes of a body that are held in memory. Default: 1 MiB, or the API's own.
	MaxBody int64 `json:"max_body,omitempty"`
	// How long to wait for the upstream's answer. Default: 15m.
	Timeout Duration `json:"timeout,omitempty"`
	// A path at which GET tells callers what they have left.
	StatusPath string `json:"status_path,omitempty"`
	// Budgets whose refusals show in the pool's status, and withdraw the alternative.
	Watch []string `json:"watch,omitempty"`
	// Count and report, but refuse nothing.
	Shadow bool `json:"shadow,omitempty"`

	Lines Lines `json:"-"`
}

// Lines holds the place in a Caddyfile of each setting, by its keyword.
type Lines map[string]string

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

	At string `json:"-"`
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
	// A unit of the API's, such as BZZ or USD, charges the request's price, and
	// bytes charges its bodies. Any other unit is a word for messages.
	Unit string `json:"unit,omitempty"`
	// day, week, month or "month from 15", by the calendar; second, minute, hour or
	// a duration, rolling; ever; concurrent; or request, to cap each request by itself.
	Per string `json:"per"`
	// What to keep separate counters by: origin, size, ip or placeholders.
	By []string `json:"by,omitempty"`
	// Other amounts for some keys.
	For []KeyAmount `json:"for,omitempty"`
	// Numbers and placeholders whose product is the cost. "+" adds another product. Default: 1.
	Cost []string `json:"cost,omitempty"`
	// Like cost, for the true cost, which replaces it once the response is there.
	Settle []string `json:"settle,omitempty"`
	// The limit applies only to requests that one of these matcher sets passes.
	Match MatcherSets `json:"match,omitempty"`
	// Exceptions to when a charge is given back.
	Refund []Refund `json:"refund,omitempty"`
	// The sentence of a refusal, with placeholders.
	Message string `json:"message,omitempty"`
	// The HTTP status of a refusal for lack of room. Default: the budget's.
	Status int `json:"status,omitempty"`
	// How many live counters there may be before new keys share one. Default: 1000000.
	MaxKeys int `json:"max_keys,omitempty"`
	// Requests that pay skip the limit.
	FreeOnly bool `json:"free_only,omitempty"`
	// Keep the plain value beside each hashed key.
	Reveal bool `json:"reveal,omitempty"`
	// Count and report, but refuse nothing.
	Shadow bool `json:"shadow,omitempty"`

	Lines Lines `json:"-"`
}

// KeyAmount is the amount of a limit for one key.
type KeyAmount struct {
	// The key's plain values, joined by "|". It may use {env.*} and {file.*}.
	Key    string         `json:"key"`
	Amount *budget.Amount `json:"amount"`

	At string `json:"-"`
}

// Refund gives a charge back on responses that match, whatever their status.
type Refund struct {
	// Keep the charge instead: on responses that match or, without a matcher,
	// unless another rule gives it back.
	Never bool             `json:"never,omitempty"`
	Match *ResponseMatcher `json:"match,omitempty"`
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

// MatcherSets is the server's request matchers, by name, as alternatives.
type MatcherSets []map[string]json.RawMessage

// ResponseMatcher is the server's matcher of a status and headers.
type ResponseMatcher struct {
	StatusCode []int       `json:"status_code,omitempty"`
	Headers    http.Header `json:"headers,omitempty"`
}

// Duration is nanoseconds in JSON, or text such as "15m".
type Duration time.Duration

// UnmarshalJSON implements json.Unmarshaler.
func (d *Duration) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) != nil {
		return json.Unmarshal(data, (*int64)(d))
	}
	length, err := budget.ParseDuration(text)
	*d = Duration(length)
	return err
}

// placedError is an error that names its place in the config.
type placedError struct {
	error
	at string
}

func (e placedError) Error() string { return e.error.Error() + ", at " + e.at }

// ErrorAt adds a place to an error, if one is known and it has none yet.
func ErrorAt(at string, err error) error {
	if _, placed := errors.AsType[placedError](err); placed || at == "" || err == nil {
		return err
	}
	return placedError{err, at}
}
