package e2e

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestAPrepaidBalanceNeverResets(t *testing.T) {
	t.Parallel()
	c, p := serveProvider(t, multiline("limit balance 0 credits per ever { by {header.Key} }"))
	call := getting(c, harness.PaidPath, "Key: ann")
	wantRoom(t, 0, call)
	for _, id := range []string{"first", "first", "second"} {
		c.Admin("POST", "/budget/grant", fmt.Sprintf(`{"budget":"b","limit":"balance","key":"ann","amount":2,"id":%q}`, id)).Want(t, 200)
	}
	call().Want(t, 200)
	c.Crash()
	refusal := wantRoom(t, 3, call).Want(t, 429, "resets_at", "null")
	wantHeaderValue(t, refusal, "Retry-After")
	wantRoom(t, 0, getting(c, harness.PaidPath, "Key: bob"))
	wantBill(t, c, p, "balance", 4)
}

func TestAMonthMayRenewOnAnyDay(t *testing.T) {
	t.Parallel()
	days := []int{1, 15, 31, time.Now().UTC().Day()}
	var lines string
	for i, day := range days {
		lines += fmt.Sprintf("limit from%d 2 per month from %d\n", i, day)
	}
	c, p := serveProvider(t, lines)
	wantRoom(t, 2, getting(c, harness.PaidPath))
	for i, day := range days {
		renewal := nextMidnight()
		for renewal.Day() != day && (renewal.Day() > day || renewal.AddDate(0, 0, 1).Day() != 1) {
			renewal = renewal.AddDate(0, 0, 1)
		}
		if got := leftOf(t, c, fmt.Sprint("from", i)).ResetsAt; got != renewal.Format(time.RFC3339) {
			t.Errorf("a month from day %d renews at %s, want %v", day, got, renewal)
		}
		wantBill(t, c, p, fmt.Sprint("from", i), 2)
	}
}

func TestAConcurrentLimitHoldsUntilEachResponseHasEnded(t *testing.T) {
	t.Parallel()
	var open, most atomic.Int64
	c := harness.Start(t, guardedSite("b", "limit streams 2 concurrent", harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/drop" {
			panic(http.ErrAbortHandler)
		}
		if n := open.Add(1); n > 2 {
			most.Store(n)
		}
		defer open.Add(-1)
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprintln(w, "data: first")
		if r.URL.Path == "/stream" {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
	})))
	stream := func() io.Closer {
		response := openStream(t, "GET", c.URL+"/stream", nil)
		if line, _ := bufio.NewReader(response.Body).ReadString('\n'); line != "data: first\n" {
			t.Fatalf("got %d %q", response.StatusCode, line)
		}
		return response.Body
	}
	first := stream()
	for range 10 { // each needs the place that the one before has left
		c.Get("/short").Want(t, 200)
		c.Post("/drop", "").Want(t, 502)
	}
	stream()
	wantShortWait(t, c.Get("/short").Want(t, 429))
	first.Close()
	harness.Eventually(t, "the place is free", func() bool { return open.Load() == 1 && c.Get("/short").Status == 200 })
	stream()
	c.Reload(string(mustRead(t, c.ConfigPath)))
	c.Get("/short").Want(t, 429)
	c.Crash()
	harness.Eventually(t, "the streams have ended", func() bool { return open.Load() == 0 })
	stream()
	stream()
	c.Get("/short").Want(t, 429)
	if most.Load() != 0 {
		t.Errorf("the upstream had %d requests at once", most.Load())
	}
}

func wantShortWait(t *testing.T, refusal harness.Response) {
	t.Helper()
	for _, text := range []string{refusal.Header.Get("Retry-After"), refusal.Field("retry_after")} {
		if seconds, err := strconv.Atoi(text); err != nil || seconds > 2 {
			t.Errorf("the wait is %q, in %v", text, refusal)
		}
	}
}

func TestRoomThatIsOnlyHeldMeansAShortWait(t *testing.T) {
	t.Parallel()
	c, p := serveProvider(t, multiline("limit failures 3 per 15m { refund { status 2xx }; refund never }"))
	held := inBackground(func() harness.Response {
		harness.Parallel(3, func(int) harness.Response { return c.Get("/login", "Reply: hold") })
		return harness.Response{}
	})
	p.WaitCalls(t, 3)
	wantShortWait(t, c.Get("/login").Want(t, 429))
	p.Release()
	held()
	repeat(t, 3, 401, func(int) harness.Response { return c.Get("/login", "Reply: 401") })
	if wait := secondsIn(t, c.Get("/login").Want(t, 429).Header.Get("Retry-After")); wait < 10*time.Minute {
		t.Errorf("after three failures the wait is %v", wait)
	}
}

func TestCostsAndSettlementsAreSumsOfProducts(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, multiline("limit money 100 per day { cost {budget.body.in} 2.5 + {budget.body.max} 10 + 1; "+
		"settle {budget.response.body.in} 2.5 + {budget.response.body.out} 10 }"))
	c.Post("/", `{"in":2,"max":9,"out":3}`).Want(t, 200)
	wantUse(t, c, "money", 35)
	c.Post("/", `{"in":2,"max":6,"out":3}`).Want(t, 429)
	c.Post("/", `{"in":2,"out":3}`).Want(t, 400)
	c.Post("/", `{"in":2,"max":1}`).Want(t, 200) // with a term missing from the answer, the cost stands
	wantUse(t, c, "money", 51)
}

func TestAnArraysLengthOrAFormsFieldCanBeTheCost(t *testing.T) {
	t.Parallel()
	const form = "Content-Type: application/x-www-form-urlencoded"
	type request struct {
		body, header string
		cost         float64 // 0 for 400
	}
	for placeholder, requests := range map[string][]request{
		"#":    {{`[{},[1,2],3]`, "", 3}, {`{"#":1,"a":2}`, "", 0}, {`7`, "", 0}},
		"to.#": {{`{"to":["a","b"]}`, "", 2}, {`[{"to":["a"]}]`, "", 0}, {`{"to":"a,b"}`, "", 0}, {`{}`, "", 0}},
		"n": {
			{"a=1&n=4", form, 4}, {"%6E=%35", form + "; charset=UTF-8", 5}, {`{"n":6}`, form, 6}, {`[{"n":1}]`, "", 0},
			{"n=1&n=9", form, 0}, {"n=1&%6E=9", form, 0}, {"n=1&a=1;n=9", form, 0}, {"n=%zz", form, 0}, {"n=1", "", 0},
			{`{"n":1,"a":"&n=9&"}`, form, 0}, // one upstream reads 1 here, and another 9
		},
	} {
		c, p := serveProvider(t, multiline("limit l 100 per day { cost {budget.body."+placeholder+"} }"))
		for _, r := range requests {
			before, billed := ledgerUse(t, c, "b", "l"), p.Bill("")
			got := c.Post(harness.PaidPath, r.body, cmp.Or(r.header, "Content-Type: application/json"))
			cost, billed := ledgerUse(t, c, "b", "l")-before, p.Bill("")-billed
			if cost != r.cost || (r.cost == 0) != (got.Status == 400) || (r.cost == 0) != (billed == 0) || billed > 0 && got.Field("size") != fmt.Sprint(len(r.body)) {
				t.Errorf("%s of %s cost %v, want %v; the answer is %v", placeholder, r.body, cost, r.cost, got)
			}
		}
	}
}

func TestTheMostSpecificForLineGivesEachKeyItsAmount(t *testing.T) {
	t.Parallel()
	c, p := serveProvider(t, multiline("limit key 1 per day { by {header.Account}; for big-* 2; for big-eu-* 3; for big-eu-7 4 }"))
	for key, amount := range map[string]int{"small": 1, "big-1": 2, "big-2": 2, "big-eu-1": 3, "big-eu-7": 4, "not-big-1": 1} {
		if wantRoom(t, amount, getting(c, harness.PaidPath, "Account: "+key)); p.Bill(key) != amount {
			t.Errorf("%s was billed %d times", key, p.Bill(key))
		}
	}
	c, _ = serveProvider(t, multiline("limit address 1 per day { by ip; for 10.1.0.0/16 3; for 10.1.2.0/24 2; for 2001:db8::/32 4 }"),
		"servers {\ntrusted_proxies static 127.0.0.1\n}")
	for address, amount := range map[string]int{"10.2.0.1": 1, "10.1.0.1": 3, "10.1.0.2": 3, "10.1.2.3": 2, "2001:db8:1::1": 4} {
		wantRoom(t, amount, getting(c, harness.PaidPath, "X-Forwarded-For: "+address))
	}
	wantWords(t, fmt.Sprint(c.Validate(guardedSite("b", multiline("limit l 1 per day { by ip; for big-* 2 }"), p.Addr))), "Caddyfile:", "not an IP address")
}

func TestALimitInBytesChargesBothBodiesAndCutsWhatIsPastIt(t *testing.T) {
	t.Parallel()
	var uploaded atomic.Int64
	c := harness.Start(t, guardedSite("b", multiline("limit traffic 5MB bytes per day { by {header.Key} }"), harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		uploaded.Add(n)
		size, _ := strconv.ParseInt(r.URL.Path[1:], 10, 64)
		_, _ = io.CopyN(w, endless('x'), size)
	})))
	used := func(key string) int {
		harness.Eventually(t, "nothing is in flight", func() bool {
			m := c.Metrics()
			return m.Sum("caddy_budget_settlements_total") >= m.Sum("caddy_budget_requests_total", "outcome=admitted")
		})
		n, _ := leftOf(t, c, "traffic", key).Used.Float64()
		return int(n)
	}
	unannounced := func(path string, size int64, key string) harness.Response {
		request, _ := http.NewRequest(http.MethodPost, c.URL+path, io.LimitReader(endless('x'), size))
		request.Header.Set("Key", key)
		return harness.Do(request)
	}

	c.Post("/1000", strings.Repeat("x", 500), "Key: exact").Want(t, 200)
	unannounced("/1500000", 2_000_000, "exact").Want(t, 200)
	if got := used("Key: exact"); got != 3_501_500 || uploaded.Swap(0) != 2_000_500 {
		t.Errorf("3,501,500 bytes passed, and %d were charged", got)
	}
	if r := c.Post("/0", strings.Repeat("x", 2_000_000), "Key: exact"); r.Status != 429 || uploaded.Load() != 0 {
		t.Errorf("an upload past the room got %v, and %d bytes of it arrived", r, uploaded.Load())
	}
	if r := unannounced("/0", 20_000_000, "upload"); r.Status == 200 || uploaded.Load() > int64(min(used("Key: upload"), 5_000_000)) {
		t.Errorf("an upload of no length got %v; %d bytes arrived and %d were charged", r, uploaded.Load(), used("Key: upload"))
	}

	var downloaded atomic.Int64
	harness.Parallel(4, func(int) harness.Response {
		r := c.Get("/20000000", "Key: download")
		if r.Status == 200 {
			if downloaded.Add(int64(len(r.Body))); r.Err == nil {
				t.Error("a download that was cut looks whole")
			}
		}
		return r
	})
	if got, charged := int(downloaded.Load()), used("Key: download"); got > charged || charged > 5_000_000 || got < 2_500_000 {
		t.Errorf("%d bytes were downloaded, and %d charged", got, charged)
	}
}

func TestAResetFarOffNamesItsYear(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit rare 1 per 800d")
	refusal := wantRoom(t, 1, getting(c, "/"))
	wantWords(t, refusal.Field("detail"), refusal.Field("resets_at")[:4])
}

func TestStackedBudgetsGiveHeadersThatAPageCanTellApartAndRead(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site(multiline("budget outer { ceiling 5 }; budget inner { ceiling 3; limit l 9 per day { cost {query.n} } }; reverse_proxy "+mirrorAPI(t))))
	r := c.Get("/?n=1", fromApp, "Reply-Access-Control-Allow-Origin: "+appOrigin, "Reply-Access-Control-Allow-Credentials: true",
		"Reply-Access-Control-Expose-Headers: *").Want(t, 200)
	for _, header := range []string{"RateLimit-Policy", "RateLimit"} {
		names := map[string]bool{}
		for item := range strings.SplitSeq(joinedHeader(r, header), ", ") {
			name, _, _ := strings.Cut(item, ";")
			names[name] = true
		}
		if len(names) != 2 {
			t.Errorf("%s is %s, want two names", header, joinedHeader(r, header))
		}
	}
	wantWords(t, joinedHeader(r, "Access-Control-Expose-Headers"), "RateLimit-Policy") // with credentials, * is no wildcard
	wantNoWords(t, c.Get("/?n=x").Want(t, 400).Field("type"), "quota-exceeded")
	wantWords(t, wantRoom(t, 2, getting(c, "/?n=1")).Field("type"), "quota-exceeded")
}

func TestEachCauseOfAFailedSettlementIsLogged(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, multiline("limit l 99 per day { settle {budget.response.body.total} }"))
	for _, answer := range []string{`{"total":-1}`, `{"total":"many"}`, `{}`} {
		c.Post("/", answer).Want(t, 200)
	}
	harness.Eventually(t, "three causes are logged", func() bool {
		causes := map[any]bool{}
		for _, line := range c.Logs(`"budget":"api"`, `"error":`) {
			causes[line.Fields["error"]] = true
		}
		return len(causes) == 3
	})
}
