package refusal

import (
	"cmp"
	"maps"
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
type Quota struct{ Budget, Policy, State string }

// QuotaOf describes the finite limits of a judged request that count requests.
func QuotaOf(r *budget.Request) Quota {
	var policyRoom, stateRoom [128]byte
	policy, state := policyRoom[:0], stateRoom[:0]
	for i := range r.Charges {
		c := &r.Charges[i]
		l := c.Limit
		if l.Priced || l.Shadow || c.Amount == budget.Unlimited || !l.Window.Resets() {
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
	return Quota{Budget: r.Budget, Policy: both[:len(policy)], State: both[len(policy):]}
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

// The names that the gateway adds to list headers.
const (
	exposedHeaders = "RateLimit, RateLimit-Policy, Retry-After"
	varyingHeaders = "Origin, Accept"
)

// headerWriter adds headers, with one allocation for all their values.
type headerWriter struct {
	http.Header
	values []string
}

func (h *headerWriter) set(name, value string) {
	h.values = append(h.values, value)
	h.Header[name] = slices.Clip(h.values[len(h.values)-1:])
}

func (h *headerWriter) add(name, value string) {
	if have := h.Header[name]; have != nil {
		h.Header[name] = append(slices.Clip(have), value)
		return
	}
	h.set(name, value)
}

// quota adds the headers, beside any that the upstream or another budget has set.
// If those use one of its names, its own get the budget's name before them.
func (h *headerWriter) quota(q Quota) {
	if q.Policy == "" {
		return
	}
	if have := h.Header[rateLimitPolicy]; have != nil && sharesName(strings.Join(have, ","), q.Policy) {
		qualify := strings.NewReplacer(`, "`, `, "`+q.Budget+"/").Replace
		q.Policy, q.State = qualify(", " + q.Policy)[2:], qualify(", " + q.State)[2:]
	}
	h.add(rateLimitPolicy, q.Policy)
	h.add(rateLimit, q.State)
}

func sharesName(theirs, ours string) bool {
	for policy := range strings.SplitSeq(ours, ", ") {
		if name, _, _ := strings.Cut(policy, ";"); strings.Contains(theirs, name) {
			return true
		}
	}
	return false
}

// AddTo adds the headers to the upstream's response, and exposes them if the
// request is from another origin.
func (q Quota) AddTo(header http.Header, crossOrigin bool) {
	if q.Policy == "" {
		return
	}
	h := headerWriter{header, make([]string, 0, 3)}
	if h.quota(q); crossOrigin {
		h.mergeList(exposeHeaders, exposedHeaders)
	}
}

// mergeList adds to a list header the names of ours that it lacks. A "*" does
// not stand for them, because a request with credentials takes it literally.
func (h *headerWriter) mergeList(name, ours string) {
	have := slices.Clone(h.Header[name])
	if len(have) == 0 {
		h.set(name, ours)
		return
	}
	listed := strings.Split(strings.ToLower(strings.ReplaceAll(strings.Join(have, ","), " ", "")), ",")
	for want := range strings.SplitSeq(ours, ", ") {
		if !slices.Contains(listed, strings.ToLower(want)) {
			have[len(have)-1] += ", " + want
		}
	}
	h.Header[name] = have
}

// Personal keeps caches from giving an answer to anyone else, or later.
func Personal(header http.Header) { (&headerWriter{Header: header}).personal() }

func (h *headerWriter) personal() {
	h.mergeList("Vary", varyingHeaders)
	h.set("Cache-Control", "no-store")
}

// Clear removes an upstream's headers from a response that is being replaced, since
// they may describe what is withheld. What lets a browser read the answer stays.
func Clear(header http.Header) {
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return !strings.HasPrefix(name, "Access-Control-") && !slices.Contains([]string{"Server", "Via", "Vary", "Alt-Svc", "Strict-Transport-Security"}, name)
	})
}

// Reader is who an answer is for.
type Reader struct {
	// CrossOrigin says that the request has an Origin header, as every one from a
	// script on another site does. Others are spared the list of exposed headers.
	CrossOrigin bool
	// Origin is the request's Origin header, if it is a well-formed origin.
	Origin string
	// Listed says that the operator lists the origin, so it may send credentials.
	Listed bool
}

// Answer is a response that the gateway gives itself. Writing does not change it.
type Answer struct {
	Status      int
	ContentType string
	Body        []byte
	RetryAfter  string
	Quota       Quota
	// Header holds more headers, by their canonical names. Scripts may read them too.
	Header map[string]string
}

// Write sends the answer so that a script can read it, unless the operator has
// set a CORS policy: that is left alone.
func (a *Answer) Write(w http.ResponseWriter, reader Reader) {
	h := headerWriter{w.Header(), make([]string, 0, 8)}
	// A ninth header makes Go rebuild the map. A proxy leaves this one out too.
	if server := h.Header["Server"]; len(server) == 1 && server[0] == "Caddy" {
		delete(h.Header, "Server")
	}
	if _, set := h.Header[allowOrigin]; !set {
		h.set(allowOrigin, cmp.Or(reader.Origin, "*"))
		if _, set := h.Header[allowCredential]; reader.Listed && !set {
			h.set(allowCredential, "true")
		}
	}
	if reader.CrossOrigin {
		h.mergeList(exposeHeaders, exposedHeaders)
	}
	for name, value := range a.Header {
		if h.set(name, value); reader.CrossOrigin {
			h.mergeList(exposeHeaders, name)
		}
	}
	h.personal()
	h.quota(a.Quota)
	if a.RetryAfter != "" {
		h.set("Retry-After", a.RetryAfter)
	}
	if a.ContentType != "" {
		h.set("Content-Type", a.ContentType)
	}
	if strings.HasPrefix(a.ContentType, "text/") {
		h.set("X-Content-Type-Options", "nosniff")
	}
	w.WriteHeader(a.Status)
	_, _ = w.Write(a.Body) // a caller who has gone needs no answer
}
