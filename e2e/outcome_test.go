package e2e

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// smallBuy is a purchase at Bee that costs 0.013108 BZZ, rounded up.
const smallBuy = "/stamps/1000000000/17"

func proxiedPool(lines, proxy string) string {
	return harness.Site(fmt.Sprintf("budget pool {\napi swarm_pool\nstatus_path %s\nallowance unlisted 5\nceiling 9\n%s\n}\n%s", leftPath, lines, proxy))
}

func awaitSettlements(t *testing.T, c *harness.Caddy, want int, labels ...string) {
	t.Helper()
	harness.Eventually(t, fmt.Sprint(want, " requests are settled ", labels), func() bool {
		return c.Metrics().Sum("caddy_budget_settlements_total", labels...) == float64(want)
	})
}

func TestEachOutcomeAtThePoolKeepsOrGivesBack(t *testing.T) {
	t.Parallel()
	type behaviour = harness.Behaviour
	never := make(chan struct{})
	for _, test := range []struct {
		name               string
		behaviour          behaviour
		lines, proxy       string
		status             int // 0 for a broken answer
		allowance, ceiling int
		outcome            string
	}{
		{"200", behaviour{}, "", "", 200, 1, 1, "kept"},
		{"202", behaviour{Status: 202}, "", "", 202, 1, 1, "kept"},
		{"307", behaviour{Status: 307}, "", "", 307, 0, 0, "refunded"},
		{"409", behaviour{Status: 409}, "", "", 409, 0, 0, "refunded"},
		{"429", behaviour{Status: 429}, "", "", 429, 0, 0, "refunded"},
		{"499 from the upstream", behaviour{Status: 499}, "", "", 499, 0, 0, "refunded"},
		{"500", behaviour{Status: 500}, "", "", 500, 0, 1, "uncertain"},
		{"503", behaviour{Status: 503}, "", "", 503, 0, 1, "uncertain"},
		{"dropped after sending", behaviour{Drop: true}, "", "", 502, 1, 1, "uncertain"},
		{"the proxy's header timeout", behaviour{Hold: never}, "", "transport http {\nresponse_header_timeout 1s\n}", 504, 1, 1, "uncertain"},
		{"the budget's timeout", behaviour{Hold: never}, "timeout 1s", "", 504, 1, 1, "uncertain"},
		{"body cut short", behaviour{Cut: true}, "", "", 0, 1, 1, "kept"},
		{"200 replaced by 400", behaviour{}, "", "replace_status 400", 400, 1, 1, "kept"},
		{"409 replaced by 200", behaviour{Status: 409}, "", "replace_status 200", 200, 0, 0, "refunded"},
		{"200 handled as 404", behaviour{}, "", "handle_response {\nrespond 404\n}", 404, 1, 1, "kept"},
		{"200 handled as an error", behaviour{}, "", "handle_response {\nerror 403\n}", 403, 1, 1, "kept"},
		{"retries after a drop", behaviour{Drop: true}, "", "lb_retries 3\nlb_retry_match method POST", 502, 1, 1, "uncertain"},
		{"buffered retries after a drop", behaviour{Drop: true}, "", "request_buffers 1MB\nlb_retries 3\nlb_retry_match method POST", 502, 1, 1, "uncertain"},
	} {
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			pool := harness.NewPool(t)
			pool.Behave(test.behaviour)
			c := harness.Start(t, proxiedPool(test.lines, fmt.Sprintf("reverse_proxy %s {\n%s\n}", pool.Addr, test.proxy)))
			if r := c.Acquire("", "small"); test.status != 0 {
				r.Want(t, test.status)
			} else if r.Err == nil && r.Status == 200 {
				t.Errorf("an answer that was cut short looks whole: %v", r)
			}
			wantUse(t, c, "allowance/small", test.allowance)
			wantUse(t, c, "ceiling", test.ceiling)
			awaitSettlements(t, c, 1, "outcome="+test.outcome)
			wantDelivered(t, pool, 1)
		})
	}
}

func TestEachStatusOfBeeAndTheStampAPIKeepsOrGivesBack(t *testing.T) {
	t.Parallel()
	check := func(c *harness.Caddy, upstream *harness.Upstream, path, body string, kept map[int]int) {
		t.Helper()
		used := 0
		for status, n := range kept {
			upstream.Behave(harness.Behaviour{Status: status})
			c.Post(path, body).Want(t, status)
			used += n
			wantUse(t, c, "ceiling", used)
			wantUse(t, c, "allowance/small", used)
		}
	}
	wallet, bee := serveWallet(t, "")
	check(wallet, &bee.Upstream, smallBuy, "", map[int]int{201: 1, 400: 0, 402: 0, 429: 0, 500: 1, 501: 0, 502: 1, 503: 0, 504: 1})
	stamps, pool := serveStamps(t, "")
	check(stamps, &pool.Upstream, harness.BuyPath, "{}", map[int]int{201: 1, 202: 1, 307: 0, 402: 0, 500: 1, 501: 1, 502: 1, 503: 1})
}

func TestARequestThatNeverLeftCostsNothing(t *testing.T) {
	t.Parallel()
	nobody := harness.Addr(t)
	for name, proxy := range map[string]string{
		"dial refused":                      "reverse_proxy " + nobody,
		"every retry refused":               "reverse_proxy " + nobody + " {\nlb_retries 2\n}",
		"no upstream available":             "reverse_proxy " + nobody + " {\nfail_duration 1h\n}",
		"an error page says 200":            "reverse_proxy " + nobody + "\nhandle_errors {\nrespond sorry 200\n}",
		"after forward_auth":                "forward_auth " + mirrorAPI(t) + " {\nuri /\n}\nreverse_proxy " + nobody,
		"turned away inside a handle block": "handle {\nbasic_auth {\n}\nreverse_proxy " + nobody + "\n}",
	} {
		t.Run(name, func(t *testing.T) {
			c := harness.Start(t, proxiedPool("", proxy))
			for range 2 {
				c.Acquire("", "small")
			}
			wantUse(t, c, "allowance/small", 0)
			wantUse(t, c, "ceiling", 0)
			awaitSettlements(t, c, 2, "outcome=refunded")
		})
	}
}

func TestForwardAuthBehindTheBudgetIsNotTheUpstream(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.Start(t, proxiedPool("", fmt.Sprintf("handle {\nforward_auth %s {\nuri /\n}\nreverse_proxy %s\n}", mirrorAPI(t), pool.Addr)))
	c.Acquire("", "small", "Reply-Status: 401").Want(t, 401)
	wantUse(t, c, "ceiling", 0)
	c.Acquire("", "small").Want(t, 200, "depth", "17")
	wantUse(t, c, "ceiling", 1)
	pool.Behave(harness.Behaviour{Status: 409})
	c.Acquire("", "small").Want(t, 409)
	wantUse(t, c, "ceiling", 1)
}

func TestAFailedDialMayBeRetriedButADeliveryMayNot(t *testing.T) {
	t.Parallel()
	pool, nobody := harness.NewPool(t), harness.Addr(t)
	c := harness.Start(t, proxiedPool("", fmt.Sprintf(`reverse_proxy %s %s {
		lb_policy round_robin
		lb_retries 3
		lb_retry_match method POST
		request_buffers 1MB
	}`, nobody, pool.Addr)))
	for range 2 {
		c.Acquire("", "small").Want(t, 200)
	}
	pool.Behave(harness.Behaviour{Drop: true})
	for range 2 {
		c.Acquire("", "small").Want(t, 502)
	}
	wantDelivered(t, pool, 4)
	wantUse(t, c, "ceiling", 4)
}

func TestAFallbackWithTheSameBudgetIsCharged(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	const guard = "budget pool {\napi swarm_pool\nceiling 3\n}\nreverse_proxy "
	c := harness.Start(t, harness.Site(guard+harness.Addr(t)+"\nhandle_errors {\n"+guard+pool.Addr+"\n}"))
	wantRoom(t, 3, acquiring(c, "", "small"))
	wantDelivered(t, pool, 3)
}

func TestABodylessRequestIsNeverReplayed(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ name, method, lines, proxy string }{
		{"a purchase", "POST", "api bee %s", ""},
		{"a purchase with retries", "POST", "api bee %s", "lb_retries 3\nlb_retry_match method POST"},
		{"a buffered purchase", "POST", "api bee %s", "request_buffers 1MB"},
		{"a GET", "GET", "ceiling 10 # %s", ""},
		{"a GET with retries", "GET", "ceiling 10 # %s", "lb_retries 3"},
	} {
		t.Run(test.name, func(t *testing.T) {
			var drops atomic.Int64
			upstream := harness.Serve(t, func(_ http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Drop") != "" {
					drops.Add(1)
					panic(http.ErrAbortHandler)
				}
				time.Sleep(20 * time.Millisecond)
			})
			c := harness.Start(t, harness.Site(fmt.Sprintf("budget b {\n"+test.lines+"\n}\nreverse_proxy %[1]s {\n%s\n}", upstream, test.proxy)))
			// Go's transport replays only on a connection that it has used before.
			harness.Parallel(4, func(int) harness.Response { return c.Send(test.method, smallBuy, "") })
			c.Send(test.method, smallBuy, "", "Idempotency-Key: once", "Drop: yes").Want(t, 502)
			if drops.Load() != 1 {
				t.Errorf("one charge was delivered %d times", drops.Load())
			}
		})
	}
}

func TestEarlyHintsAreNotTheAnswer(t *testing.T) {
	t.Parallel()
	var status atomic.Int64
	c := harness.Start(t, proxiedPool("", "reverse_proxy "+harness.Serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		w.WriteHeader(int(status.Load()))
	})))
	status.Store(201)
	wantWords(t, joinedHeader(c.Acquire("", "small").Want(t, 201), "RateLimit"), `"allowance";r=4`)
	status.Store(409)
	c.Acquire("", "small").Want(t, 409)
	wantUse(t, c, "allowance/small", 1)
}

// hangUp sends a spending request, and hangs up once the upstream has it.
func hangUp(c *harness.Caddy, upstream *harness.Upstream, path, body string) {
	ctx, cancel := context.WithCancel(context.Background())
	want := upstream.Deliveries() + 1
	answer := inBackground(func() harness.Response { return harness.Send(ctx, "POST", c.URL+path, body) })
	defer answer()
	defer cancel()
	upstream.WaitDeliveries(want)
}

func TestTheOutcomeCountsAfterTheCallerHangsUp(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 5")
	pool.Stock(20)
	for i, status := range []int{409, 0} {
		pool.Behave(harness.Behaviour{Delay: 500 * time.Millisecond, Status: status})
		hangUp(c, &pool.Upstream, harness.AcquirePath, "{}")
		awaitSettlements(t, c, i+1)
		wantUse(t, c, "allowance/small", 0)
		wantUse(t, c, "allowance/medium", i)
	}
}

func TestFailuresAreNotCharged(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 1")
	for range 50 { // each needs the room that the one before gave back
		for _, status := range []int{409, 422} {
			pool.Behave(harness.Behaviour{Status: status})
			c.Acquire("", "small").Want(t, status)
		}
	}
	pool.Behave(harness.Behaviour{})
	wantRoom(t, 1, acquiring(c, "", "small"))
}

func TestNothingStaysInFlightAfterAMixOfFaults(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "ceiling 13\ntimeout 1s")
	never := make(chan struct{})
	for _, b := range []harness.Behaviour{{Status: 409}, {Status: 500}, {Drop: true}, {Cut: true}, {Hold: never}} {
		pool.Behave(b)
		harness.Parallel(2, func(int) harness.Response { return c.Acquire("", "small") })
		b.Delay = 100 * time.Millisecond
		pool.Behave(b)
		hangUp(c, &pool.Upstream, harness.AcquirePath, "{}")
	}
	awaitSettlements(t, c, 15)
	pool.Behave(harness.Behaviour{})
	wantNoWords(t, wantRoom(t, 1, acquiring(c, "", "small")).Field("message"), "shortly")
}
