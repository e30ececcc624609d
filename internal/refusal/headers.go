package refusal

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Header names, in the form that http.Header keeps them in.
const (
	rateLimit       = "Ratelimit"
	rateLimitPolicy = "Ratelimit-Policy"
	allowOrigin     = "Access-Control-Allow-Origin"
	allowCredential = "Access-Control-Allow-Credentials"
	exposeHeaders   = "Access-Control-Expose-Headers"
)

// Quota is the values of the RateLimit-Policy and RateLimit headers.
type Quota struct{ Policy, State string }

// QuotaOf describes the finite limits of a judged request that count requests.
func QuotaOf(r *budget.Request) Quota {
	var policyRoom, stateRoom [128]byte
	policy, state := policyRoom[:0], stateRoom[:0]
	for i := range r.Charges {
		c := &r.Charges[i]
		l := c.Limit
		if l.Priced || l.Shadow || c.Amount == budget.Unlimited || l.Window.Period() == budget.PerRequest {
			continue
		}
		policy = parameter(item(policy, l.Name), ";q=", c.Standing.Allowance.Whole())
		policy = parameter(policy, ";w=", l.Window.Length(r.At).Seconds())
		state = parameter(item(state, l.Name), ";r=", c.Standing.Remaining().Whole())
		if c.Standing.ResetsAt != 0 {
			state = parameter(state, ";t=", max(c.Standing.ResetsAt-r.At, 0).Seconds())
		}
	}
	both := string(append(policy, state...))
	return Quota{Policy: both[:len(policy)], State: both[len(policy):]}
}

// item starts a list item. Limit names have no character that needs escaping.
func item(list []byte, name string) []byte {
	if len(list) > 0 {
		list = append(list, ", "...)
	}
	return append(append(append(list, '"'), name...), '"')
}

func parameter(list []byte, key string, value int64) []byte {
	return strconv.AppendInt(append(list, key...), value, 10)
}

// AddTo adds the headers, beside any that the upstream sent for its own limits.
func (q Quota) AddTo(h http.Header) {
	if q.Policy != "" {
		values := []string{q.Policy, q.State}
		add(h, rateLimitPolicy, values[0:1:1])
		add(h, rateLimit, values[1:2:2])
	}
}

func add(h http.Header, name string, values []string) {
	if have := h[name]; have != nil {
		values = slices.Concat(have, values)
	}
	h[name] = values
}

// Expose lets a cross-origin script read the gateway's headers.
func Expose(h http.Header) { mergeList(h, exposeHeaders, "RateLimit, RateLimit-Policy, Retry-After") }

// mergeList adds to a list header the names of ours that it lacks.
func mergeList(h http.Header, name, ours string) {
	have := slices.Clone(h[name])
	if len(have) == 0 {
		h[name] = []string{ours}
		return
	}
	listed := strings.Split(strings.ToLower(strings.ReplaceAll(strings.Join(have, ","), " ", "")), ",")
	for want := range strings.SplitSeq(ours, ", ") {
		if !slices.Contains(listed, strings.ToLower(want)) && !slices.Contains(listed, "*") {
			have[len(have)-1] += ", " + want
		}
	}
	h[name] = have
}

// Personal keeps caches from giving an answer to anyone else, or later.
func Personal(h http.Header) {
	mergeList(h, "Vary", "Origin, Accept")
	h["Cache-Control"] = []string{"no-store"}
}

// Reader is who an answer is for.
type Reader struct {
	// Origin is the request's Origin header, if it is a well-formed origin.
	Origin string
	// Listed says that the operator lists the origin, so it may send credentials.
	Listed bool
}

// Own sets the headers of an answer that the gateway gives itself. It leaves
// alone the CORS policy of an operator who has set one.
func Own(h http.Header, reader Reader, contentType string) {
	if _, set := h[allowOrigin]; !set {
		h[allowOrigin] = []string{cmp.Or(reader.Origin, "*")}
		if _, set := h[allowCredential]; reader.Listed && !set {
			h[allowCredential] = []string{"true"}
		}
	}
	Expose(h)
	Personal(h)
	if contentType != "" {
		h["Content-Type"] = []string{contentType}
	}
	if strings.HasPrefix(contentType, "text/") {
		h["X-Content-Type-Options"] = []string{"nosniff"}
	}
}
