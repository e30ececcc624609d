package swarm

import (
	"context"
	"fmt"
	"math/big"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var someBatch = strings.Repeat("ab", 32)

func order(api API, request, body string) (Order, error) {
	method, path, _ := strings.Cut(request, " ")
	return api.Router().Route(method, path).Read([]byte(body))
}

func TestRoutesAreKnownByTheirEnding(t *testing.T) {
	for api, requests := range map[API]map[string]Op{
		Pool: {
			"POST /pool/acquire": Acquire, "POST /x/y/pool/acquire\n": Acquire, "POST /pool//acquire/": Acquire, "POST /pool/acquire#x": Acquire,
			"GET /v2/pool/status": PoolStatus, "GET /pool/acquire": Free, "POST /carpool/acquire": Free, "POST /acquire": Free, "POST ": Free,
		},
		Stamps: {"POST /stamps/\n": Buy, "POST /stamps/for-owner": Buy, "PATCH /stamps/x/extend": Extend, "GET /stamps/": Free, "POST /data/": Free},
		Bee: {
			"POST /v1/stamps/1/17": BeeBuy, "PATCH /stamps/topup/a/1": BeeTopUp, "PATCH /stamps/dilute/a/1": BeeDilute,
			"DELETE /v1/stake": Forbidden, "POST /wallet/withdraw/BZZ": Forbidden, "GET /stake": Free, "POST /bzz": Free, "GET /stamps/a/buckets": Free,
		},
	} {
		for request, want := range requests {
			if method, path, _ := strings.Cut(request, " "); api.Router().Route(method, path).Op != want {
				t.Errorf("%s does not take %q for operation %d", api, request, want)
			}
		}
	}
}

func TestOrdersArePricedExactlyAndRoundedUp(t *testing.T) {
	for _, c := range []struct {
		api                 API
		request, body, want string // size, BZZ, units
	}{
		{Stamps, "POST /stamps/", `{}`, "small 0.005663 1"},
		{Stamps, "POST /stamps/", `{"size":"small","depth":22,"duration_hours":168}`, "small 0.038051 1"},
		{Stamps, "POST /stamps/", `{"depth":"2_3","duration_hours":1.69e2}`, "oversize 2.449742 2"},
		{Stamps, "POST /stamps/", `{"amount":2903040001}`, "small 0.038051 2"},
		{Stamps, "POST /stamps/", `{"amount":9007199254740993}`, "small 118059.162072 3102679"},
		{Stamps, "PATCH /stamps/" + someBatch + "/extend", `{"depth":32,"amount":1}`, "medium 0.000001 1"},
		{Bee, "POST /stamps/+0010000000000/020", "", "medium 1.048576 4"},
		{Bee, "POST /stamps/1/255", "", "oversize 1000000000000.000001 1"},
		{Bee, "PATCH /stamps/dilute/" + someBatch + "/22", "", "large 0 1"},
	} {
		o, err := order(c.api, c.request, c.body)
		if o.price = big.NewInt(24000); o.depth == 0 {
			o.depth = 20
		}
		if got := fmt.Sprint(o.Size(), " ", o.Cost(), " ", o.Units()); err != nil || got != c.want {
			t.Errorf("%s %s is %q, %v; want %q", c.request, c.body, got, err, c.want)
		}
	}
}

func TestALargerBatchIsValuedByTheDepthsOfTheSizes(t *testing.T) {
	for _, c := range []struct{ asked, served, want string }{
		{`{}`, "17", " 0"}, {`{}`, "18", "medium 8"}, {`{}`, "22", "large 32"}, {`{"depth":18}`, "20", " 0"},
		{`{"depth":18}`, `"22"`, "large 4"}, {`{"size":"large"}`, "24", "oversize 4"}, {`{"size":"large"}`, "17", " 0"},
	} {
		o, _ := order(Pool, "POST /pool/acquire", c.asked)
		size, worth, err := o.Upgrade([]byte(`{"depth":` + c.served + `}`))
		if got := fmt.Sprint(size, " ", worth); err != nil || got != c.want {
			t.Errorf("%s served at %s is %q, %v; want %q", c.asked, c.served, got, err, c.want)
		}
	}
}

func TestADepthNeverComesFromALookUpThatBeganBeforeTheCall(t *testing.T) {
	var depth atomic.Int64
	depth.Store(20)
	asked, proceed := make(chan struct{}, 2), make(chan struct{})
	bee := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		seen := depth.Load()
		asked <- struct{}{}
		<-proceed
		fmt.Fprintf(w, `{"depth":%d}`, seen)
	}))
	defer bee.Close()
	node, _ := NewNode(bee.URL)
	go func() { _, _ = node.Depth(context.Background(), someBatch) }()
	<-asked
	depth.Store(24) // a dilution
	time.AfterFunc(20*time.Millisecond, func() { close(proceed) })
	if got, err := node.Depth(context.Background(), someBatch); got != 24 {
		t.Fatalf("got depth %d, %v", got, err)
	}
}

func TestMergingKeepsTheRestOfTheStatusAsItWas(t *testing.T) {
	add := StatusAdditions{Budget: []byte(`{"b":1}`), Errors: []string{`a "b"`}, BlankIDs: true}
	got, err := add.Merge([]byte(`{"z":1.50,"errors":["x"],"available_stamps":{"17":["ab","cd"],"20":[]},"a":12345678901234567890}`))
	const want = `{"z":1.50,"available_stamps":{"17":["",""],"20":[]},"a":12345678901234567890,"errors":["x","a \"b\""],"budget":{"b":1}}` + "\n"
	if err != nil || string(got) != want {
		t.Fatalf("got %s, %v", got, err)
	}
}

func FuzzNoRequestIsFreeOrACredit(f *testing.F) {
	f.Add("/stamps/", `{"depth":"2_0","amount":1e9}`)
	f.Add("/stamps/-1/255", "")
	f.Add("/stamps/topup/"+someBatch+"/9", "")
	f.Add("/pool/acquire\n", `{"depth":-1e300}`)
	f.Fuzz(func(t *testing.T, path, body string) {
		for api := range patterns {
			for _, method := range []string{http.MethodPost, http.MethodPatch} {
				route := api.Router().Route(method, path)
				if !route.Op.Spends() {
					continue
				}
				o, err := route.Read([]byte(body))
				if err != nil {
					continue
				}
				if o.price = big.NewInt(1); o.batch != "" {
					o.depth = minDepth
				}
				free := o.op == Acquire || o.op == BeeDilute
				if cost := o.Cost(); o.Size() == "" || (cost == 0) != free || cost < 0 || cost > budget.TooMuch || o.Units() < budget.One {
					t.Fatalf("%s %q %q is size %q for %d and %d units", method, path, body, o.Size(), cost, o.Units())
				}
			}
		}
	})
}
