package swarm

import (
	"fmt"
	"math/big"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var (
	someBatch = strings.Repeat("ab", 32)
	someRate  = &rate{price: big.NewInt(24000), minBlocks: 17280}
)

type text []byte

func (t text) Bytes() ([]byte, error) { return t, nil }

// request returns a request from "METHOD /path?query", a body, and "Name: value" headers.
func request(line, body string, headers ...string) api.Request {
	r := api.Request{Header: http.Header{}, Body: text(body)}
	r.Method, r.Path, _ = strings.Cut(line, " ")
	r.Path, r.Query, _ = strings.Cut(r.Path, "?")
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		r.Header.Add(name, value)
	}
	return r
}

var allRoutes = slices.Concat(poolRoutes, stampRoutes, beeRoutes)

func readOrder(line, body string) (order, error) {
	r := request(line, body)
	return allRoutes.find(r.Method, r.Path).read(r)
}

func TestRoutesAreKnownByTheirEnding(t *testing.T) {
	for routes, requests := range map[*router]map[string]operation{
		&poolRoutes: {
			"POST /pool/acquire": opAcquire, "POST /x/y/pool/acquire\n": opAcquire, "POST /pool//acquire/": opAcquire, "POST /pool/acquire#x": opAcquire,
			"GET /v2/pool/status": opPoolStatus, "GET /stamps/\n": opListStamps, "GET /stamps/ab": opFree,
			"GET /pool/acquire": opFree, "POST /carpool/acquire": opFree, "POST /acquire": opFree, "POST ": opFree,
		},
		&stampRoutes: {
			"POST /stamps/\n": opBuy, "POST /stamps/for-owner": opForOwner, "PATCH /stamps/x/extend": opExtend, "GET /stamps/": opFree, "POST /data/": opFree,
		},
		&beeRoutes: {
			"POST /v1/stamps/1/17": opBeeBuy, "PATCH /stamps/topup/a/1": opBeeTopUp, "PATCH /stamps/dilute/a/1": opBeeDilute,
			"DELETE /v1/stake": opMoveFunds, "POST /wallet/withdraw/BZZ": opMoveFunds, "POST /pss/send/../../transactions/x": opMoveFunds,
			"GET /stake": opFree, "POST /bzz": opFree, "GET /stamps/a/buckets": opFree, "POST /pss/send/transactions/x": opFree, "POST /v1/pss/send/stake/ab": opFree,
		},
	} {
		for line, want := range requests {
			if method, path, _ := strings.Cut(line, " "); routes.find(method, path).op != want {
				t.Errorf("%q is not taken for operation %d", line, want)
			}
		}
	}
}

func TestOrdersArePricedAtTheMostThatThePoolPays(t *testing.T) {
	for _, c := range []struct{ request, body, want string }{ // size, BZZ, units
		{"POST /stamps/", `{}`, "small 0.005946 1"},
		{"POST /stamps/", `{"size":"large","duration_hours":26}`, "large 0.197864 1"},
		{"POST /stamps/", `{"size":"small","depth":22,"duration_hours":168}`, "small 0.039954 1"},
		{"POST /stamps/", `{"depth":"2_3","duration_hours":1.69e2}`, "oversize 2.57223 2"},
		{"POST /stamps/", `{"duration_hours":1}`, "small 0.005708 1"}, // Bee's minimum
		{"POST /stamps/", `{"amount":2903040001}`, "small 0.038051 2"},
		{"POST /stamps/", `{"amount":9007199254740993}`, "small 118059.162072 3102679"},
		{"POST /stamps/for-owner", `{"size":"small","depth":22}`, "small 0.005708 1"},
		{"PATCH /stamps/" + someBatch + "/extend", `{"depth":32,"amount":1}`, "medium 0.000001 1"},
		{"POST /stamps/+0010000000000/020", "", "medium 1.048576 4"},
		{"POST /stamps/1/255", "", "oversize 1000000000000.000001 1"},
		{"PATCH /stamps/dilute/" + someBatch + "/22", "", "large 0 1"},
	} {
		o, err := readOrder(c.request, c.body)
		if o.rate = someRate; o.depth == 0 {
			o.depth = 20
		}
		if got := fmt.Sprint(sizeOf(o.depth), " ", o.cost(), " ", o.units()); err != nil || got != c.want {
			t.Errorf("%s %s is %q, %v; want %q", c.request, c.body, got, err, c.want)
		}
	}
}

func TestALifeThatIsTooShortIsRejected(t *testing.T) {
	const day = 24000 * 17280
	extend, twoDays := "PATCH /stamps/"+someBatch+"/extend", &rate{price: someRate.price, minBlocks: 2 * 17280}
	for _, c := range []struct {
		request, body string
		rate          *rate
		rejected      bool
	}{
		{extend, `{"amount":1}`, someRate, true},
		{extend, fmt.Sprintf(`{"amount":%d}`, day-1), someRate, true},
		{extend, fmt.Sprintf(`{"amount":%d}`, day), twoDays, false},
		{extend, `{"duration_hours":23}`, nil, true},
		{extend, `{"duration_hours":24}`, nil, false},
		{"POST /stamps/", fmt.Sprintf(`{"amount":%d}`, day), someRate, true},
		{"POST /stamps/", fmt.Sprintf(`{"amount":%d}`, day+1), someRate, false},
		{"POST /stamps/", fmt.Sprintf(`{"amount":%d}`, day+1), twoDays, true},
		{"POST /stamps/for-owner", `{"amount":1,"depth":22}`, nil, true}, // the pool would buy a day
	} {
		o, err := readOrder(c.request, c.body)
		if o.rate = c.rate; err == nil {
			err = o.checkLife()
		}
		if (err != nil) != c.rejected {
			t.Errorf("%s %s: %v", c.request, c.body, err)
		}
	}
}

func FuzzNoRequestIsFreeOrACredit(f *testing.F) {
	f.Add("/stamps/", `{"depth":"2_0","amount":1e9}`)
	f.Add("/stamps/-1/255", "")
	f.Add("/stamps/topup/"+someBatch+"/9", "")
	f.Add("/pool/acquire\n", `{"depth":-1e300}`)
	f.Fuzz(func(t *testing.T, path, body string) {
		for _, method := range []string{http.MethodPost, http.MethodPatch} {
			if allRoutes.Route(method, path) != api.Spends {
				continue
			}
			o, err := allRoutes.find(method, path).read(api.Request{Body: text(body)})
			if err != nil {
				continue
			}
			if o.rate = someRate; o.op == opExtend || o.op == opBeeTopUp {
				o.depth = minDepth
			}
			free := o.op == opAcquire || o.op == opBeeDilute
			if cost := o.cost(); o.depth < 1 || o.depth > maxDepth || (cost == 0) != free || cost < 0 || cost > budget.TooMuch || o.units() < budget.One {
				t.Fatalf("%s %q %q has depth %d, for %d and %d units", method, path, body, o.depth, cost, o.units())
			}
		}
	})
}
