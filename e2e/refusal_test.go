package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func nextMidnight() time.Time { return time.Now().UTC().Truncate(24 * time.Hour).Add(24 * time.Hour) }

func secondsIn(t *testing.T, text string) time.Duration {
	t.Helper()
	seconds, err := strconv.Atoi(text)
	if err != nil {
		t.Fatalf("%q is not a whole number of seconds", text)
	}
	return time.Duration(seconds) * time.Second
}

func TestARefusalSaysWhatRanOutWhenItReturnsAndWhatToDo(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, "allowance https://app.example 3\nallowance https://app.example 0 large\nallowance unlisted 0\nalternative {\npayment x402\n}")
	longest := time.Until(nextMidnight())
	r := wantRoom(t, 3, acquiring(c, appOrigin, "small"))
	r.Want(t, 429,
		"code", "DAILY_STAMP_ALLOWANCE_EXHAUSTED", "detail.code", "DAILY_STAMP_ALLOWANCE_EXHAUSTED", "detail.message", r.Field("message"),
		"detail.limit", "allowance", "detail.origin", appOrigin, "detail.bucket", appOrigin, "detail.size", "small",
		"detail.allowance", "3", "detail.used", "3", "detail.remaining", "0", "detail.resets_at", nextMidnight().Format(time.RFC3339),
		"detail.alternative.endpoint", "POST /api/v1/stamps/", "detail.alternative.payment", "x402")
	wantWords(t, r.Field("detail.alternative.note"), "minute")
	wantWords(t, r.Field("message"), " 3 ", "small", "00:00 UTC", "x402", "POST /api/v1/stamps/", "medium")
	wantNoWords(t, r.Field("message"), "large", "share", "oversize")
	if wait := secondsIn(t, r.Field("detail.retry_after")); wait < time.Until(nextMidnight()) || wait > longest+time.Second {
		t.Errorf("retry_after is %v, but midnight is in %v", wait, longest)
	}
	wantWords(t, r.Header.Get("Content-Type"), "application/json")
	wantHeaderValue(t, r, "Cache-Control", "no-store")

	denied := c.Acquire(appOrigin, "large").Want(t, 429, "detail.allowance", "0", "detail.resets_at", "null")
	wantNoWords(t, denied.Field("message"), "00:00", "has used")
	wantHeaderValue(t, denied, "Retry-After")
}

func TestTheAlternativeIsOfferedOnlyWhereItHelps(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 0")
	plain := c.Acquire("", "small").Want(t, 429, "detail.alternative.endpoint", "POST /api/v1/stamps/", "detail.alternative.payment", "")
	wantNoWords(t, plain.Body, "x402")

	c.Reload(guardedPool(pool, "allowance unlisted 0\nalternative {\nendpoint https://shop.example/buy\nnote \"Ask for Tier 2.\"\n}"))
	own := c.Acquire("", "small").Want(t, 429, "detail.alternative.endpoint", "https://shop.example/buy", "detail.alternative.note", "Ask for Tier 2.")
	wantWords(t, own.Field("message"), "https://shop.example/buy")

	for _, lines := range []string{"allowance unlisted 0\nalternative off", "ceiling 0", "limit other 0 per day"} {
		c.Reload(guardedPool(pool, lines))
		wantNoWords(t, c.Acquire("", "small").Want(t, 429).Body, "alternative", "/api/v1/stamps/")
	}
	stamps, _ := serveStamps(t, "allowance unlisted 0")
	wantNoWords(t, stamps.Post(harness.BuyPath, "{}").Want(t, 429).Body, "alternative", "/api/v1/stamps/")
}

func TestARefusalNamesNoSizeThatAnotherLimitWouldRefuse(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, "allowance unlisted 1\nceiling 1 per 1m")
	wantNoWords(t, wantRoom(t, 1, acquiring(c, "", "small")).Want(t, 429, "detail.limit", "allowance").Field("message"), "medium", "large")

	c, _ = servePool(t, "allowance unlisted 9 small medium\nlimit share 1 per day {\nby size ip\n}")
	message := wantRoom(t, 1, acquiring(c, "", "small")).Want(t, 429, "detail.limit", "share").Field("message")
	wantWords(t, message, "medium")
	wantNoWords(t, message, "large")
}

func TestEachKindOfClientGetsItsEnvelope(t *testing.T) {
	t.Parallel()
	wallet, _ := serveWallet(t, "ceiling 1")
	r := wantRoom(t, 1, func() harness.Response { return wallet.Post(smallBuy, "") })
	r.Want(t, 429, "code", "429", "detail.code", "HOURLY_PURCHASE_CEILING_REACHED", "detail.message", r.Field("message"))
	wantWords(t, r.Body, `"code":429`)

	c := serveGeneral(t, "limit calls 1 search per day\nallowance unlisted 5\nceiling 5")
	problem := wantRoom(t, 1, getting(c, "/")).Want(t, 429,
		"status", "429", "code", "BUDGET_EXHAUSTED", "violated-policies", `["calls"]`, "limit", "calls", "allowance", "1", "used", "1", "remaining", "0")
	wantWords(t, problem.Field("detail"), "search", "00:00 UTC")
	wantNoWords(t, problem.Body, "stamp")
	wantWords(t, joinedHeader(problem, "Vary"), "Accept", "Origin")
	if problem.Field("title") == "" {
		t.Errorf("the problem has no title: %v", problem)
	}
	for accept, kind := range map[string]string{
		"*/*":                               "application/problem+json",
		"application/json, text/plain, */*": "application/problem+json",
		"text/html;q=0.5, application/json": "application/problem+json",
		"text/html;q=0":                     "application/problem+json",
		"text/plain":                        "text/plain",
		"text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8": "text/html",
	} {
		r := c.Get("/", "Accept: "+accept).Want(t, 429)
		wantWords(t, r.Header.Get("Content-Type"), kind)
		wantWords(t, r.Body, "00:00 UTC")
	}

	shorthand := serveGeneral(t, "allowance unlisted 1")
	wantNoWords(t, wantRoom(t, 1, getting(shorthand, "/")).Want(t, 429, "code", "BUDGET_EXHAUSTED").Body, "stamp")
}

func TestTheLongestWaitIsReported(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit short 1 per 10m\nlimit long 1 per 3h\nlimit middle 1 per hour\nlimit roomy 5 per 9h")
	r := wantRoom(t, 1, getting(c, "/")).Want(t, 429, "limit", "long")
	wantWords(t, r.Field("violated-policies"), "long")
	wantNoWords(t, r.Field("violated-policies"), "roomy")
	wantHeaderValue(t, r, "Retry-After", r.Field("retry_after"))
}

func TestRetryAfterIsSentOnlyWithinItsBound(t *testing.T) {
	t.Parallel()
	for lines, sent := range map[string]bool{
		"ceiling 1":                             false,
		"ceiling 1 per 55s":                     true,
		"ceiling 1\nmax_retry_after 2h":         true,
		"ceiling 1\nmax_retry_after unlimited":  true,
		"ceiling 1 per 55s\nmax_retry_after 0s": false,
	} {
		c, _ := servePool(t, lines)
		r := wantRoom(t, 1, acquiring(c, "", "small"))
		if got := r.Header.Get("Retry-After"); (got == r.Field("detail.retry_after")) != sent || (got != "") != sent {
			t.Errorf("with %q, Retry-After is %q in %v", lines, got, r)
		}
	}
}

func TestACeilingWithAnotherWindowIsNotCalledHourly(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, "ceiling 1 per 10m")
	wantNoWords(t, wantRoom(t, 1, acquiring(c, "", "small")).Field("message"), "hour")
}

func TestTheStatusOfARefusalCanBeChosen(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, "status 403\nallowance unlisted 0 large\nallowance unlisted 5 small\nlimit paid 1 per day {\nstatus 402\n}")
	c.Acquire("", "large").Want(t, 403, "code", "DAILY_STAMP_ALLOWANCE_EXHAUSTED")
	c.Acquire("", "small").Want(t, 200)
	c.Acquire("", "small").Want(t, 402, "code", "BUDGET_EXHAUSTED")
	c.Post(harness.AcquirePath, "{").Want(t, 400)
}

func TestRateLimitHeadersListTheFiniteLimitsThatCountRequests(t *testing.T) {
	t.Parallel()
	c, pool := serveStamps(t, "allowance unlisted 2\nceiling 30\nlimit open unlimited per day\nlimit money 5 BZZ per day\nlimit trial 1 per day {\nshadow\n}")
	check := func(status, allowance, ceiling int) {
		t.Helper()
		r := c.Post(harness.BuyPath, "{}").Want(t, status)
		policy, limit := joinedHeader(r, "RateLimit-Policy"), joinedHeader(r, "RateLimit")
		wantWords(t, policy, `"allowance";q=2;w=86400`, `"ceiling";q=30;w=3600`)
		wantNoWords(t, policy+limit, "open", "money", "trial")
		for name, left := range map[string]int{"allowance": allowance, "ceiling": ceiling} {
			if !regexp.MustCompile(fmt.Sprintf(`(^|, )"%s";r=%d;t=\d+(,|$)`, name, left)).MatchString(limit) {
				t.Errorf("RateLimit is %s, want %d left of %s", limit, left, name)
			}
		}
	}
	check(201, 1, 29)
	pool.Behave(harness.Behaviour{Status: 400})
	check(400, 1, 29)
	pool.Behave(harness.Behaviour{})
	check(201, 0, 28)
	check(429, 0, 28)
	wantHeaderValue(t, c.Get("/health"), "RateLimit")
}

func TestCORSHeadersAreAddedButNeverDoubledOrOverridden(t *testing.T) {
	t.Parallel()
	const lines = "allowance https://app.example 1\nallowance unlisted 0"
	c, pool := servePool(t, lines)
	pool.Behave(harness.Behaviour{Header: http.Header{"Access-Control-Allow-Origin": {"*"}, "Access-Control-Expose-Headers": {"X-Own"}}})
	admitted := c.Acquire(appOrigin, "small").Want(t, 200)
	wantHeaderValue(t, admitted, "Access-Control-Allow-Origin", "*")
	wantHeaderValue(t, admitted, "Access-Control-Allow-Credentials")
	wantWords(t, joinedHeader(admitted, "Access-Control-Expose-Headers"), "X-Own", "RateLimit-Policy")

	for _, r := range []harness.Response{c.Acquire(appOrigin, "small"), c.Post(harness.AcquirePath, "{", fromApp), c.Get(leftPath, fromApp)} {
		wantHeaderValue(t, r, "Access-Control-Allow-Origin", appOrigin)
		wantHeaderValue(t, r, "Access-Control-Allow-Credentials", "true")
		wantHeaderValue(t, r, "Cache-Control", "no-store")
		wantWords(t, joinedHeader(r, "Vary"), "Origin")
	}
	unlisted := c.Acquire(otherOrigin, "small").Want(t, 429)
	wantHeaderValue(t, unlisted, "Access-Control-Allow-Origin", otherOrigin)
	wantHeaderValue(t, unlisted, "Access-Control-Allow-Credentials")

	for _, operator := range []string{"header Access-Control-Allow-Origin", "header >Access-Control-Allow-Origin", "header +Access-Control-Allow-Origin"} {
		c.Reload(harness.Site(fmt.Sprintf("%s https://only.example\nbudget pool {\napi swarm_pool\n%s\n}\nreverse_proxy %s", operator, lines, pool.Addr)))
		wantHeaderValue(t, c.Acquire(appOrigin, "small").Want(t, 429), "Access-Control-Allow-Origin", "https://only.example")
	}
}

func TestAPageOnAnotherOriginReadsTheRefusal(t *testing.T) {
	t.Parallel()
	browser := harness.Browser(t)
	page := "http://" + harness.Serve(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!doctype html><title>app</title>") })
	// Like the real pool, this one does its own CORS.
	upstream := harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", r.Header.Get("Origin"))
		w.Header().Set("Access-Control-Allow-Credentials", "true")
		w.Header().Set("Access-Control-Allow-Headers", "content-type")
		w.Header().Set("Access-Control-Max-Age", "0")
		fmt.Fprint(w, `{"message":"served"}`)
	})
	c := harness.Start(t, guardedSite("pool", "api swarm_pool\nallowance unlisted 0\nmax_retry_after unlimited\nallowance "+page+" 2", upstream))
	if err := chromedp.Do(browser, chromedp.Navigate(page)); err != nil {
		t.Fatal(err)
	}
	acquire := func(status string, words ...string) {
		t.Helper()
		seen, err := chromedp.Run(browser, chromedp.Evaluate[string](fmt.Sprintf(`
			fetch(%q, {method: "POST", credentials: "include", headers: {"Content-Type": "application/json"}, body: "{}"})
				.then(async r => ["status " + r.status, (await r.json()).message, ...[...r.headers].map(h => h.join(": "))].join("\n"))`,
			c.URL+harness.AcquirePath), chromedp.EvalAwaitPromise))
		if err != nil {
			t.Fatal(err)
		}
		wantWords(t, seen, append(words, "status "+status)...)
	}
	acquire("200", `ratelimit: "allowance";r=1`)
	acquire("200", `ratelimit: "allowance";r=0`)
	acquire("429", "2 free small stamps", "00:00 UTC", `ratelimit: "allowance";r=0`, `ratelimit-policy: "allowance";q=2`, "retry-after: ")
}
