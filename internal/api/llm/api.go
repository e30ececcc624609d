// Package llm is what the language-model APIs share: prices, the upper bound on
// a call's cost, and reading the usage out of a response as it passes. A Provider
// adds one wire format.
package llm

import (
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/pick"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// The units that these APIs add.
const (
	USD    = "USD"
	Tokens = "tokens"
)

// Provider is one provider's wire format.
type Provider struct {
	// Name is the api setting, and the provider's name in a price file.
	Name      string
	Endpoints []*Endpoint
	// CountTokens is the path of the free route that counts a prompt's tokens.
	CountTokens string
	// AccountHeaders choose which of the operator's accounts pays, so callers may not set them.
	AccountHeaders []string
	// WriteFactor and LongWriteFactor times the input price are the prices of
	// writing to the cache, where none is given. A factor of 0 leaves it unknown.
	WriteFactor, LongWriteFactor float64
	// Envelope returns the JSON in which the provider sends an error.
	Envelope func(*refusal.Refusal) any
}

// Endpoint is a route that spends.
type Endpoint struct {
	// Path is what follows /v1/.
	Path string
	// Members holds the members that a request may have.
	Members Set
	Request *Shape
	// Paths is what Observe needs of a response's body, or of each event of a stream.
	Paths pick.Paths
	// Observe adds what was picked to the report. It returns true for an event
	// that holds nothing but the usage.
	Observe func(*Report, *pick.Picker) (onlyUsage bool)

	pickers sync.Pool
}

// Set is a set of names.
type Set map[string]bool

// SetOf returns the set of the words in text.
func SetOf(text string) Set {
	set := Set{}
	for word := range strings.FieldsSeq(text) {
		set[word] = true
	}
	return set
}

// Kind returns the provider as a value of the api setting.
func (p *Provider) Kind() api.Kind {
	return api.Kind{Name: p.Name, Options: func() api.Options { return new(Options) }, New: p.newAPI}
}

// modelAPI is one budget's API.
type modelAPI struct {
	provider *Provider
	options  *Options
	profile  api.Profile
	prices   *priceList
}

func (p *Provider) newAPI(setup api.Setup) (api.API, error) {
	options, _ := setup.Options.(*Options)
	if options == nil {
		options = new(Options)
	}
	if err := options.check(); err != nil {
		return nil, err
	}
	prices, err := newPriceList(p, options, setup.Adapting)
	if err != nil {
		return nil, err
	}
	return &modelAPI{provider: p, options: options, prices: prices, profile: api.Profile{
		Units:          map[string][]string{USD: {"$", "dollar", "dollars"}, Tokens: {"token"}},
		Dimensions:     []budget.Dimension{budget.ByModel},
		MaxBody:        32 << 20,
		Wording:        refusal.Wording{Request: "call"},
		Envelope:       p.answer,
		DropHeaders:    p.AccountHeaders,
		ReadsResponses: true,
	}}, nil
}

func (a *modelAPI) Profile() *api.Profile { return &a.profile }

// Link stops the load of a budget that counts money and has no prices.
func (a *modelAPI) Link(own api.Door, _ []api.Door) error {
	for _, l := range own.Budget().Limits {
		spelled := func(unit string) bool { return strings.EqualFold(l.Unit, unit) }
		if a.prices.empty() && len(l.Terms.Cost) == 0 && (spelled(USD) || slices.ContainsFunc(a.profile.Units[USD], spelled)) {
			return fmt.Errorf("limit %q counts USD, but the budget has no prices; add a prices file or a price line", l.Name)
		}
	}
	return nil
}

// route returns what follows the first /v1/ of a path, or else the whole path. A
// path that a server could read as another one has no route.
func route(p string) (rest string, versioned bool) {
	p = strings.TrimSuffix(p, "/")
	if path.Clean(p) != p || strings.ContainsFunc(p, func(c rune) bool { return c <= ' ' || strings.ContainsRune(`%;?#\`, c) }) {
		return "", false
	}
	if _, rest, versioned = strings.Cut(p, "/v1/"); versioned {
		return rest, true
	}
	return strings.TrimPrefix(p, "/"), false
}

func (p *Provider) endpoint(method, path string) *Endpoint {
	if method != http.MethodPost {
		return nil
	}
	rest, versioned := route(path)
	for _, e := range p.Endpoints {
		if prefix, ends := strings.CutSuffix(rest, e.Path); ends && (prefix == "" || !versioned && strings.HasSuffix(prefix, "/")) {
			return e
		}
	}
	return nil
}

func (a *modelAPI) Route(method, path string) api.Effect {
	if a.provider.endpoint(method, path) != nil {
		return api.Spends
	}
	rest, _ := route(path)
	reads := method == http.MethodGet || method == http.MethodHead
	if reads && (rest == "models" || strings.HasPrefix(rest, "models/")) || method == http.MethodPost && rest == a.provider.CountTokens {
		return api.Free
	}
	return api.Closed
}

func (a *modelAPI) Read(r api.Request) (api.Order, error) {
	endpoint := a.provider.endpoint(r.Method, r.Path)
	if endpoint == nil {
		return nil, a.provider.closed()
	}
	if encoding := strings.Join(r.Header["Content-Encoding"], ","); encoding != "" && !strings.EqualFold(encoding, "identity") {
		return nil, errors.New("the body has a Content-Encoding; send plain, uncompressed JSON")
	}
	body, err := r.Body.Bytes()
	if err != nil {
		return nil, err
	}
	return a.readOrder(endpoint, r, body)
}

func (p *Provider) closed() *refusal.Refusal {
	var served strings.Builder
	for _, e := range p.Endpoints {
		served.WriteString("POST /v1/" + e.Path + ", ")
	}
	return &refusal.Refusal{
		Status: http.StatusForbidden, Code: refusal.RouteForbidden,
		Message: "This route is closed, because it may cost money or show the account's data. This gateway serves " +
			served.String() + "POST /v1/" + p.CountTokens + " and GET /v1/models.",
	}
}

// The waits, in seconds, that decide whether a client should retry by itself.
const (
	heldWait    = 2 // the most that the gateway asks for when room is only held
	longestWait = 60
)

// answer puts a refusal in the provider's envelope. The official SDKs retry every
// 429 and 503 after its whole Retry-After, unless X-Should-Retry forbids it.
func (p *Provider) answer(r *refusal.Refusal) refusal.Answer {
	wait := r.RetryAfter
	if wait > heldWait && r.Counter != nil && r.Counter.RetryAfter != nil {
		wait = *r.Counter.RetryAfter // max_retry_after may have shortened the header
	}
	retry := "false"
	if 0 < wait && wait <= longestWait || wait == 0 && r.Code == refusal.Unavailable {
		retry = "true"
	}
	return refusal.Answer{
		ContentType: "application/json", Body: refusal.JSON(p.Envelope(r)),
		Header: map[string]string{"X-Should-Retry": retry},
	}
}
