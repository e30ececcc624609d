package gateway

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

func limit(settings string) string {
	return `{"max_body": 64, "limits": [{"name": "l", "per": "day", ` + settings + `}]}`
}

func text(body string) io.Reader { return strings.NewReader(body) }

var ok, dropped, unreachable = reply{status: 200}, reply{}, reply{unreachable: true}

func TestAChargeStaysIfAnyAttemptMayHaveSpent(t *testing.T) {
	const keep404, giveBack500 = `, "refund": [{"never": true, "match": {"status_code": [404]}}]`, `, "refund": [{"match": {"status_code": [500]}}]`
	for name, c := range map[string]struct {
		settings     string
		replies      []reply
		status, sent int
		used         string
	}{
		"success":                {"", []reply{ok}, 200, 1, "1"},
		"redirect":               {"", []reply{{status: 307}}, 307, 1, "0"},
		"turned down":            {"", []reply{{status: 429}}, 429, 1, "0"},
		"failed":                 {"", []reply{{status: 500}}, 500, 1, "1"},
		"dropped":                {"", []reply{dropped}, 502, 1, "1"},
		"unreachable":            {"", []reply{unreachable, unreachable}, 502, 0, "0"},
		"unreachable at first":   {"", []reply{unreachable, ok}, 200, 1, "1"},
		"turned down at first":   {"", []reply{{status: 429}, ok}, 200, 2, "1"},
		"no retry after a drop":  {"", []reply{dropped, ok}, 502, 1, "1"},
		"never":                  {`, "refund": [{"never": true}]`, []reply{{status: 400}}, 400, 1, "1"},
		"never on 404":           {keep404, []reply{{status: 404}}, 404, 1, "1"},
		"never on 404, but 400":  {keep404, []reply{{status: 400}}, 400, 1, "0"},
		"given back on 500, too": {giveBack500, []reply{{status: 500}}, 500, 1, "0"},
	} {
		t.Run(name, func(t *testing.T) {
			r, u := newRig(t, limit(`"amount": 5`+c.settings)), new(upstream)
			r.want(r.post(text("order"), u.proxy(c.replies...)), c.status, "l", c.used)
			if want := slices.Repeat([]string{"order"}, c.sent); !slices.Equal(u.got, want) {
				t.Errorf("the upstream got %q, want %q", u.got, want)
			}
		})
	}
}

func TestAShadowLetsRetriesPassAndCountsEach(t *testing.T) {
	r, u := newRig(t, `{"shadow": true, "limits": [{"name": "l", "amount": 1, "per": "day"}]}`), new(upstream)
	r.want(r.post(nil, u.proxy(dropped, unreachable, dropped, ok)), 200, "l", "3")
}

func TestABodyThatBreaksOffCostsNothingWithinMaxBody(t *testing.T) {
	r, u := newRig(t, limit(`"amount": 5`)), new(upstream)
	broken := func(after int) io.Reader {
		return io.MultiReader(text(strings.Repeat("x", after)), iotest.ErrReader(io.ErrUnexpectedEOF))
	}
	r.want(r.post(broken(63), u.proxy(ok)), 400, "l", "0")
	r.want(r.post(broken(65), u.proxy(ok)), 502, "l", "1")
}

func TestAUsedUpLimitReadsNoBody(t *testing.T) {
	r := newRig(t, `{"ceiling": {"amount": 0}, "limits": [{"name": "l", "amount": 5, "per": "day", "cost": ["{budget.body.n}"]}]}`)
	body := &io.LimitedReader{R: text(`{"n": 1}`), N: 8}
	if r.want(r.post(body, nil), 429, "l", "0"); body.N != 8 {
		t.Error("the body was read")
	}
}

func TestACostIsASumOverMembersAndFields(t *testing.T) {
	const form = "Content-Type: application/x-www-form-urlencoded"
	for _, c := range []struct {
		body, header string
		status       int
		used         string
	}{
		{`{"a": 2, "b": 3}`, "A: b", 200, "35"},
		{`a=2&b=%33`, form, 200, "35"},
		{`{"a": 2, "b": 3}`, form, 200, "35"},
		{`a=2&b=3&a=1`, form, 400, "0"},
		{`{"a": 2, "b": 3, "c": "&a=9&"}`, form, 400, "0"},
		{`[{"a": 2, "b": 3}]`, "A: b", 400, "0"},
	} {
		r := newRig(t, limit(`"amount": 99, "cost": ["{budget.body.a}", "2.5", "+", "{budget.body.b}", "10"]`))
		r.want(r.post(text(c.body), new(upstream).proxy(ok), c.header), c.status, "l", c.used)
	}
}

func TestAChargeIsSettledOnWhatPassesInTheResponse(t *testing.T) {
	long := `{"text": "` + strings.Repeat("x", 1000) + `", "usage": 600}`
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	fmt.Fprint(w, long)
	w.Close()
	for name, c := range map[string]struct {
		header     http.Header
		body, used string
	}{
		"past max_body":  {nil, long, "600"},
		"of some length": {http.Header{"Content-Length": {strconv.Itoa(len(long))}}, long, "600"},
		"compressed":     {http.Header{"Content-Encoding": {"gzip"}}, zipped.String(), "600"},
		"events":         {http.Header{"Content-Type": {"text/event-stream"}}, "data: {\"usage\":1}\n\ndata: {\"usage\":7}\n\ndata: [DONE]\n\n", "7"},
		"cut short":      {http.Header{"Content-Length": {"99"}}, `{"usage": 2, `, "10"},
		"silent":         {nil, `{}`, "10"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, limit(`"amount": 99, "cost": ["10"], "settle": ["{budget.response.body.usage}"]`))
			w := r.post(nil, new(upstream).proxy(reply{status: 200, header: c.header, body: c.body}))
			if r.want(w, 200, "l", c.used); w.Body.String() != c.body {
				t.Errorf("the caller got %q", w.Body)
			}
		})
	}
}

func TestBytesAreChargedBothWaysAndCutAtTheLimit(t *testing.T) {
	r, u := newRig(t, limit(`"amount": 100, "unit": "bytes"`)), new(upstream)
	download := u.proxy(reply{status: 200, body: strings.Repeat("x", 40)})
	r.want(r.post(text("0123456789"), download), 200, "l", "50")
	r.want(r.post(text(strings.Repeat("x", 51)), download), 429, "l", "50")
	w := r.post(text(strings.Repeat("x", 20)), download)
	if r.want(w, 200, "l", "100"); w.Body.Len() != 30 {
		t.Errorf("the caller got %d bytes, and there was room for 30", w.Body.Len())
	}
}

func TestAConcurrentLimitIsHeldUntilTheResponseEnds(t *testing.T) {
	r := newRig(t, `{"limits": [{"name": "l", "amount": 1, "per": "concurrent"}]}`)
	r.want(r.post(nil, nextFunc(func(w http.ResponseWriter, _ *http.Request) error {
		fmt.Fprint(w, "start")
		second := r.post(nil, nil)
		if r.want(second, 429, "l", "1"); second.Header().Get("Retry-After") != "1" {
			t.Errorf("Retry-After is %q", second.Header().Get("Retry-After"))
		}
		return nil
	})), 200, "l", "0")
}

func TestARollingChargeCountsFromWhenTheUpstreamHadItAll(t *testing.T) {
	const window = 300 * time.Millisecond
	r, u := newRig(t, `{"max_body": 1, "ceiling": {"amount": 1, "per": "300ms"}}`), new(upstream)
	body, caller := io.Pipe()
	go func() {
		fmt.Fprint(caller, "a")
		fmt.Fprint(caller, "b")
		time.Sleep(3 * window)
		caller.Close()
	}()
	var whole time.Time
	r.post(body, nextFunc(func(w http.ResponseWriter, request *http.Request) error {
		defer func() { whole = time.Now() }()
		return u.proxy(ok)(w, request)
	}))
	if w := r.post(nil, u.proxy(ok)); w.Code != 429 && time.Since(whole) < window/2 {
		t.Errorf("a second request within the window got %d", w.Code)
	}
}

// payingAPI takes a header for a payment, and another for its receipt.
type payingAPI struct{}

type payingOrder struct {
	api.Defaults
	pays bool
}

func (payingAPI) Profile() *api.Profile {
	return &api.Profile{Envelope: refusal.Problem, TakesPayments: true}
}
func (payingAPI) Route(string, string) api.Effect { return api.Spends }
func (payingAPI) Read(r api.Request) (api.Order, error) {
	return payingOrder{pays: r.Header["Payment"] != nil}, nil
}
func (payingOrder) Cost(string) budget.Amount     { return budget.One }
func (payingOrder) Value(budget.Dimension) string { return "" }
func (o payingOrder) Review(context.Context, api.Terms) (plan api.Plan, _ error) {
	if o.pays {
		plan.Claim = api.Pays
	}
	return plan, nil
}
func (payingOrder) Conclude(r api.Response, usual api.Result) api.Result {
	usual.Unpaid = usual.Outcome == budget.Kept && r.Header["Receipt"] == nil
	return usual
}

func TestAFalseClaimOfPaymentIsWithheldAndEndsTheTrust(t *testing.T) {
	kind := api.Kind{Name: "paying", New: func(api.Setup) (api.API, error) { return payingAPI{}, nil }}
	r, u := newRig(t, `{"api": "paying", "limits": [{"name": "free", "amount": 1, "per": "day", "free_only": true}]}`, kind), new(upstream)
	paid := u.proxy(reply{status: 200, header: http.Header{"Receipt": {"yes"}}})
	r.want(r.post(nil, u.proxy(ok)), 200, "free", "1")
	r.want(r.post(nil, paid, "Payment: true"), 200, "free", "1")

	w := r.post(nil, u.proxy(reply{status: 200, header: http.Header{"Location": {"secret"}}, body: "secret"}), "Payment: false")
	if r.want(w, 429, "free", "1"); strings.Contains(fmt.Sprint(w.Header(), w.Body), "secret") {
		t.Errorf("the caller got %v %s", w.Header(), w.Body)
	}
	if r.want(r.post(nil, paid, "Payment: true"), 429, "free", "1"); len(u.got) != 3 || len(r.events) != 1 {
		t.Errorf("the upstream got %d requests, and the operator %d events", len(u.got), len(r.events))
	}
}
