package e2e

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// wantExactly10Of200 holds every answer of the pool back until all 200 calls are decided.
func wantExactly10Of200(t *testing.T, pool *harness.Pool, call func(i int) harness.Response) {
	t.Helper()
	release := pool.Hold()
	var answered atomic.Int64
	done := make(chan map[int]int, 1)
	go func() {
		done <- harness.Parallel(200, func(i int) harness.Response {
			defer answered.Add(1)
			return call(i)
		})
	}()
	harness.Eventually(t, "every call is refused or at the pool", func() bool { return int(answered.Load())+pool.Deliveries() >= 200 })
	release()
	if statuses := <-done; statuses[200] != 10 || statuses[429] != 190 {
		t.Errorf("the answers by status are %v, want 10 admitted and 190 refused", statuses)
	}
	wantDelivered(t, pool, 10)
}

func TestParallelRequestsNeverPassTheAllowance(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance https://app.example 10\nallowance unlisted 0")
	wantExactly10Of200(t, pool, func(int) harness.Response { return c.Acquire(appOrigin, "small") })
}

func TestParallelRequestsNeverPassTheCeiling(t *testing.T) {
	t.Parallel()
	lines := "ceiling 10\nallowance unlisted 100\n"
	for i := range 20 {
		lines += fmt.Sprintf("allowance https://site%d.example 100\n", i)
	}
	c, pool := servePool(t, lines)
	wantExactly10Of200(t, pool, func(i int) harness.Response {
		return c.Acquire(fmt.Sprintf("https://site%d.example", i%25), []string{"small", "medium", "large"}[i%3])
	})
}

func TestARefusalByOneLimitChargesNoOther(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance https://app.example 2\nallowance unlisted 5\nceiling 3")
	wantRoom(t, 2, acquiring(c, appOrigin, "small")).Want(t, 429, "code", "DAILY_STAMP_ALLOWANCE_EXHAUSTED")
	wantUse(t, c, "ceiling", 2)
	wantRoom(t, 1, acquiring(c, "", "small")).Want(t, 429, "code", "HOURLY_PURCHASE_CEILING_REACHED")
	wantUse(t, c, "allowance/small", 1)
	wantDelivered(t, pool, 3)
}

func TestEachOriginAndSizeHasItsOwnAllowance(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, `
		allowance https://app.example 1 large
		allowance https://app.example 3
		allowance https://other.example 2 small medium
		allowance unlisted 1 small`)
	for origin, rooms := range map[string][3]int{appOrigin: {3, 3, 1}, otherOrigin: {2, 2, 0}, "": {1, 0, 0}} {
		for i, size := range []string{"small", "medium", "large"} {
			wantRoom(t, rooms[i], acquiring(c, origin, size)).
				Want(t, 429, "detail.size", size, "detail.allowance", fmt.Sprint(rooms[i]))
		}
	}
	c.Post(harness.AcquirePath, `{"depth":23}`, fromApp).Want(t, 429, "detail.size", "oversize", "detail.allowance", "0")
}

func TestEverySpellingOfAnOriginFindsItsBucket(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, `
		allowance HTTPS://App.Example:443/ 0
		allowance https://app.example:8443 0
		allowance https://bücher.example. 0
		allowance https://*.preview.example 0
		allowance https://*.eu.preview.example 0
		allowance https://main.preview.example 0
		allowance http://localhost:* 0
		allowance http://localhost:3000 0
		allowance http://[::1]:3000 0
		allowance capacitor://localhost 0
		allowance chrome-extension://abcdefgh 0
		allowance unlisted 0`)
	for bucket, origins := range map[string][]string{
		"https://app.example":           {"https://app.example", "HTTPS://APP.EXAMPLE", "https://app.example:443", "https://app.example.", "https://app.example/", "  https://app.example  "},
		"https://app.example:8443":      {"https://app.example:8443"},
		"https://xn--bcher-kva.example": {"https://xn--bcher-kva.example", "https://BÜCHER.example"},
		"https://*.preview.example":     {"https://a.preview.example", "https://a.b.preview.example", "https://eu.preview.example"},
		"https://*.eu.preview.example":  {"https://a.eu.preview.example"},
		"https://main.preview.example":  {"https://main.preview.example"},
		"http://localhost:*":            {"http://localhost", "http://localhost:5173"},
		"http://localhost:3000":         {"http://localhost:3000"},
		"http://[::1]:3000":             {"http://[0:0:0:0:0:0:0:1]:3000"},
		"capacitor://localhost":         {"capacitor://localhost"},
		"chrome-extension://abcdefgh":   {"chrome-extension://abcdefgh"},
		"(unlisted)": {
			"", "null", "app.example", "http://app.example", "https://app.example:444", "https://app.example/path",
			"https://app.example.evil.example", "https://evil.example@app.example", "https://preview.example",
			"https://notpreview.example", "https://*.preview.example", "https://a.preview.example:8443",
			"https://localhost:3000", "https://app.example, https://app.example", "(unlisted)",
		},
	} {
		for _, origin := range origins {
			if got := c.Acquire(origin, "small").Want(t, 429).Field("detail.bucket"); got != bucket {
				t.Errorf("origin %q is counted under %q, want %q", origin, got, bucket)
			}
		}
	}
	c.Acquire(appOrigin, "small", fromApp).Want(t, 429, "detail.bucket", "(unlisted)")
}

func TestInventedOriginsShareOneAllowance(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, "allowance https://*.preview.example 4\nallowance http://localhost:* 2\nallowance unlisted 3")
	for pattern, room := range map[string]int{"https://pr%d.preview.example": 4, "http://localhost:300%d": 2, "https://new%d.example": 3} {
		n := 0
		refusal := wantRoom(t, room, func() harness.Response {
			n++
			return c.Acquire(fmt.Sprintf(pattern, n), "small")
		})
		refusal.Want(t, 429, "detail.origin", fmt.Sprintf(pattern, n))
		wantWords(t, refusal.Field("message"), "share")
	}
}

func TestAllowancesTakesThePoolsOwnSetting(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	config := guardedPool(pool, "allowances {$POOL_DAILY_ALLOWANCES}\nallowance unlisted 1")
	c := harness.Start(t, config, "POOL_DAILY_ALLOWANCES=https://app.example/my/page=2, http://localhost:5173=9,http://localhost:3000=2 ,https://other.example=-1,")
	c.Acquire("https://app.example:8443", "small").Want(t, 200)
	wantRoom(t, 1, acquiring(c, appOrigin, "small")).Want(t, 429, "detail.bucket", appOrigin)
	c.Acquire("http://localhost:3000", "small").Want(t, 200)
	wantRoom(t, 1, acquiring(c, "http://localhost:3001", "small")).Want(t, 429, "detail.bucket", "http://localhost")
	if got := leftOf(t, c, "allowance/small", "Origin: "+otherOrigin).Allowance; got != "-1" {
		t.Errorf("an allowance of -1 is shown as %s", got)
	}

	unset := harness.Start(t, config)
	wantRoom(t, 1, acquiring(unset, appOrigin, "small")).Want(t, 429, "detail.bucket", "(unlisted)")
}

func TestWithoutLinesThePoolIsUnlimitedButCounted(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "")
	for range 40 {
		wantHeaderValue(t, c.Acquire(appOrigin, "large").Want(t, 200), "RateLimit")
	}
	wantUse(t, c, "allowance/large", 40, fromApp)
	wantUse(t, c, "ceiling", 40)
	c.Reload(guardedPool(pool, "ceiling 41"))
	wantRoom(t, 1, acquiring(c, appOrigin, "small"))
}

func TestTheShorthandsAreLimits(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance https://app.example 3\nallowance unlisted 0\nceiling 5")
	c.Acquire(appOrigin, "small").Want(t, 200)
	c.Reload(guardedPool(pool, `
		limit allowance 0 per day {
			by origin size
			for https://app.example 3
		}
		limit ceiling 5 per hour`))
	wantRoom(t, 2, acquiring(c, appOrigin, "small")).Want(t, 429, "code", "DAILY_STAMP_ALLOWANCE_EXHAUSTED")
	wantRoom(t, 2, acquiring(c, appOrigin, "large")).Want(t, 429, "code", "HOURLY_PURCHASE_CEILING_REACHED")
}

func TestALargerBatchMovesTheCharge(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, `
		allowance unlisted 100 small
		allowance unlisted 1 medium large
		limit weekly 1000 per week {
			by size
		}`)
	want := func(small, medium, large int) {
		t.Helper()
		wantUse(t, c, "allowance/small", small)
		wantUse(t, c, "allowance/medium", medium)
		wantUse(t, c, "allowance/large", large)
	}
	pool.Stock(20, 22)
	c.Acquire("", "small").Want(t, 200, "depth", "20")
	want(0, 1, 0)
	c.Acquire("", "small").Want(t, 200) // no medium is left, so small pays what one is worth
	want(8, 1, 0)
	pool.Stock(22)
	c.Acquire("", "small").Want(t, 200)
	want(8, 1, 1)
	c.Acquire("", "small").Want(t, 200)
	want(40, 1, 1)
	wantUse(t, c, "weekly/small", 0)
	wantUse(t, c, "weekly/medium", 2)
	wantUse(t, c, "weekly/large", 2)
	wantUse(t, c, "ceiling", 4)
	c.Restart()
	want(40, 1, 1)
}

func TestALargerBatchIsSeenThroughCompression(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	pool.Stock(22)
	const gzip = "encode {\ngzip\nminimum_length 1\n}\n"
	compressing := harness.Start(t, harness.Site(gzip+"reverse_proxy "+pool.Addr))
	c := harness.Start(t, guardedSite("pool", "api swarm_pool\nallowance unlisted 5 medium", compressing.Addr))
	c.Acquire("", "medium", "Accept-Encoding: gzip, br, zstd").Want(t, 200)
	wantUse(t, c, "allowance/medium", 4)
}

func TestPreflightsAreNeverChargedOrRefused(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit calls 10 per day")
	preflight := func() {
		t.Helper()
		c.Send("OPTIONS", "/", "", fromApp, "Access-Control-Request-Method: POST", "Reply-Status: 204").Want(t, 204)
	}
	wantRoom(t, 10, func() harness.Response {
		preflight()
		return c.Post("/", "{}", fromApp)
	})
	preflight()
}

func TestRoomHeldInFlightIsAShortWait(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 1")
	hold := make(chan struct{})
	pool.Behave(harness.Behaviour{Hold: hold, Status: 409})
	first := inBackground(acquiring(c, "", "small"))
	pool.WaitDeliveries(1)
	wantWords(t, c.Acquire("", "small").Want(t, 429).Field("message"), "shortly")
	close(hold)
	first().Want(t, 409)
	pool.Behave(harness.Behaviour{Delay: time.Millisecond})
	wantNoWords(t, wantRoom(t, 1, acquiring(c, "", "small")).Field("message"), "shortly")
}
