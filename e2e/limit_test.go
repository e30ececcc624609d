package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

const trustLoopback = "servers {\ntrusted_proxies static 127.0.0.1/32\ntrusted_proxies_strict\n}"

func TestAGeneralBudgetChargesWhatItsMatcherPasses(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site(`
		budget /paid* api {
			limit calls 3 per day
			limit writes 1 per day {
				match {
					method POST
					not header Dry-Run *
				}
			}
		}
		respond ok`))
	wantRoom(t, 1, func() harness.Response { return c.Post("/paid", "{}") }).Want(t, 429, "limit", "writes")
	c.Post("/paid", "{}", "Dry-Run: 1").Want(t, 200)
	wantRoom(t, 1, getting(c, "/paid/more")).Want(t, 429, "limit", "calls")
	c.Get("/free").Want(t, 200)
}

func TestARequestThatNoLimitMatchesPasses(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit writes 0 per day {\ncost {budget.body.n}\nmatch {\nmethod POST\n}\n}")
	c.Send("PUT", "/", "not JSON").Want(t, 200)
	c.Send("PUT", "/", strings.Repeat("x", 2<<20)).Want(t, 200)
	c.Post("/", strings.Repeat(" ", 2<<20)).Want(t, 413)
}

func TestAMatcherAndASettlementCanReadTheRequestsBody(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, `
		limit dear 1 per day {
			match {
				vars {budget.body.model} dear
			}
		}`)
	wantRoom(t, 1, func() harness.Response { return c.Post("/", `{"model":"dear"}`) })
	c.Post("/", `{"model":"cheap"}`).Want(t, 200, "model", "cheap")
	c.Post("/", `{"model":"cheap","Model":"dear"}`).Want(t, 400)
	c.Post("/", `{"model":"dear"}`+strings.Repeat(" ", 2<<20)).Want(t, 413)

	c = serveGeneral(t, "limit pages 100 per day {\nsettle {budget.body.copies} {budget.response.header.Pages}\n}")
	c.Post("/", `{"copies":3}`, "Reply-Pages: 4").Want(t, 200, "copies", "3")
	wantUse(t, c, "pages", 12)
}

func TestOnlyARealPreflightIsFree(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit calls 2 per day")
	wantRoom(t, 2, func() harness.Response { return c.Post("/", "{}", fromApp, "Access-Control-Request-Method: POST") })
}

func TestAddressesAreCountedAsCaddyKnowsThem(t *testing.T) {
	t.Parallel()
	const lines = "limit each 1 per day {\nby ip\nfor 198.51.100.9 3\nfor 2001:db8:9::/64 2\n}"
	c := serveGeneral(t, lines, trustLoopback)
	from := func(address string) func() harness.Response { return getting(c, "/", "X-Forwarded-For: "+address) }
	wantRoom(t, 1, from("198.51.100.1"))
	wantRoom(t, 0, from("::ffff:198.51.100.1"))
	wantRoom(t, 0, from("203.0.113.77, 198.51.100.1"))
	wantRoom(t, 1, from("198.51.100.2"))
	wantRoom(t, 3, from("198.51.100.9"))
	wantRoom(t, 1, from("2001:db8:1:1::1"))
	wantRoom(t, 0, from("2001:DB8:1:1:ffff::2"))
	wantRoom(t, 1, from("2001:db8:1:2::1"))
	wantRoom(t, 2, from("2001:db8:9::42"))

	c = serveGeneral(t, lines)
	wantRoom(t, 1, from("198.51.100.1"))
	wantRoom(t, 0, from("198.51.100.9"))
}

func TestEverySpellingOfACredentialIsOneKey(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit each 1 per day {\nby {header.authorization}\nfor \"Bearer gold\" 3\n}")
	wantRoom(t, 1, getting(c, "/", "Authorization: Bearer abc"))
	for _, spelling := range []string{"bearer abc", "BEARER   abc", "Bearer\tabc "} {
		wantRoom(t, 0, getting(c, "/", "Authorization: "+spelling))
	}
	if r := c.Get("/", "Authorization: Bearer abc", "Authorization: Bearer fresh"); r.Status/100 != 4 {
		t.Errorf("a second header bought a fresh counter: %v", r)
	}
	wantRoom(t, 1, getting(c, "/", "Authorization: Bearer ABC"))
	wantRoom(t, 3, getting(c, "/", "Authorization: bearer gold"))
	wantRoom(t, 1, getting(c, "/"))
	wantRoom(t, 0, getting(c, "/", "Authorization: "))
	c.Crash()
	wantRoom(t, 0, getting(c, "/", "Authorization: Bearer abc"))
}

func TestAKeyJoinsItsValues(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, `
		size {query.quality} draft fine
		limit renders 1 per day {
			by origin size
			for https://*.app.example|fine 2
			for https://other.example 3
		}`)
	wantRoom(t, 2, getting(c, "/?quality=fine", "Origin: https://a.app.example")).Want(t, 429, "bucket", "https://*.app.example", "size", "fine")
	wantRoom(t, 0, getting(c, "/?quality=fine", "Origin: https://b.app.example"))
	wantRoom(t, 1, getting(c, "/", "Origin: https://a.app.example")).Want(t, 429, "size", "draft")
	wantRoom(t, 3, getting(c, "/?quality=draft", "Origin: "+otherOrigin))
	wantRoom(t, 1, getting(c, "/", "Origin: https://new.example"))
	wantRoom(t, 0, getting(c, "/"))
	wantWords(t, c.Get("/?quality=best").Want(t, 400, "code", "REQUEST_UNREADABLE").Field("detail"), "draft", "fine")
	c.Get("/?quality=draft&quality=fine").Want(t, 400)

	c = serveGeneral(t, "limit pair 1 per day {\nby {header.A} {header.B}\n}")
	wantRoom(t, 1, getting(c, "/", "A: x|y", "B: z"))
	wantRoom(t, 1, getting(c, "/", "A: x", "B: y|z"))
}

func TestPastMaxKeysNewCallersShareACounter(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit each 2 per day {\nby {header.Key}\nmax_keys 2\nfor listed 3\n}")
	c.Get("/", "Key: gone", "Reply-Status: 404").Want(t, 404) // back at zero, so it takes no place
	c.Get("/", "Key: a").Want(t, 200)
	c.Get("/", "Key: b").Want(t, 200)
	n := 0
	refusal := wantRoom(t, 2, func() harness.Response {
		n++
		return c.Get("/", fmt.Sprint("Key: new", n))
	})
	wantWords(t, refusal.Field("detail"), "share")
	wantRoom(t, 1, getting(c, "/", "Key: a"))
	wantRoom(t, 1, getting(c, "/", "Key: b"))
	wantRoom(t, 3, getting(c, "/", "Key: listed"))
}

func TestCostsAreExactAndRoundUp(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit spend 1 USD per day {\ncost 0.1 {budget.body.job.count}\n}")
	order := func(count string) harness.Response { return c.Post("/", `{"job":{"count":`+count+`}}`) }
	for _, count := range []string{"1", `"1"`, "1.0"} {
		order(count).Want(t, 200, "job.count", strings.Trim(count, `"`))
	}
	wantUse(t, c, "spend", "0.3")
	order("1e-9").Want(t, 200)
	wantUse(t, c, "spend", "0.300001")
	for _, count := range []string{"-1", `"-0.1"`, `"many"`, `""`, "null", "true", "[1]", "{}", `"NaN"`, `"Infinity"`, `"unlimited"`, `"0x1"`, `1,"count":1`} {
		wantWords(t, order(count).Want(t, 400, "code", "REQUEST_UNREADABLE").Field("detail"), "count")
	}
	for _, body := range []string{"", "{}", `{"Job":{"count":1}}`, "count=1"} {
		c.Post("/", body).Want(t, 400, "code", "REQUEST_UNREADABLE")
	}
	for _, count := range []string{"11", "18446744073709551617", strings.Repeat("9", 40), "1e400"} {
		order(count).Want(t, 400, "code", "COST_EXCEEDS_LIMIT")
	}
	order("1e999999999999").Want(t, 400)
	order("7").Want(t, 429, "remaining", "0.699999")
	order("6.99999").Want(t, 200)
	wantUse(t, c, "spend", 1)
}

func TestTheUpstreamCannotSeeAnotherCostThanTheGateway(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit pages 100 per day {\ncost {header.Pages} {query.copies}\n}")
	c.Get("/?copies=2", "Pages: 3").Want(t, 200)
	c.Get("/?copies=1&copies=50", "Pages: 1").Want(t, 400)
	c.Get("/?copies=1&x;copies=50", "Pages: 1").Want(t, 400)
	c.Get("/?copies=1", "Pages: 1", "Pages: 50").Want(t, 400)
	c.Get("/?copies=1", "Pages: 1", "Connection: pages").Want(t, 400)
	wantUse(t, c, "pages", 6)
}

func TestSettleReplacesTheCostWithTheTrueOne(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, `
		limit tokens 1000 per day {
			cost {budget.body.max}
			settle {budget.response.body.usage.total}
		}
		limit seconds 1000 per day {
			cost 10
			settle 0.001 {budget.response.header.Took-Ms}
		}`)
	for _, step := range []struct {
		body            string
		headers         []string
		tokens, seconds string
	}{
		{`{"max":100,"usage":{"total":30}}`, []string{"Reply-Took-Ms: 1500"}, "30", "1.5"},
		{`{"max":100,"usage":{"total":0}}`, []string{"Reply-Took-Ms: 0"}, "30", "1.5"},
		{`{"max":100}`, nil, "130", "11.5"},
		{`{"max":100,"usage":{"total":-5}}`, []string{"Reply-Took-Ms: soon"}, "230", "21.5"},
		{`{"max":100,"usage":{"total":7}}`, []string{"Reply-Status: 400", "Reply-Took-Ms: 7"}, "230", "21.5"},
		{`{"max":100,"usage":{"total":5000}}`, nil, "5230", "31.5"},
	} {
		if r := c.Post("/", step.body, step.headers...); r.Body != step.body {
			t.Errorf("the answer to %s is %v", step.body, r)
		}
		wantUse(t, c, "tokens", step.tokens)
		wantUse(t, c, "seconds", step.seconds)
	}
	c.Crash()
	c.Post("/", `{"max":1}`).Want(t, 429, "used", "5230", "remaining", "0")
}

func TestSettleReadsCompressedAnswersAndSparesHugeOnes(t *testing.T) {
	t.Parallel()
	huge := `{"pad":"` + strings.Repeat("x", 20<<20) + `"}`
	c := harness.Start(t, guardedSite("api", "limit tokens 1000 per day {\ncost 100\nsettle {budget.response.body.total}\n}",
		harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			body := `{"total":7}`
			if r.URL.Path == "/huge" {
				body = huge
			} else if strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
				w.Header().Set("Content-Encoding", "gzip")
				body = gzipped(body)
			}
			_, _ = io.WriteString(w, body)
		})))
	c.Get("/", "Accept-Encoding: gzip, br").Want(t, 200)
	wantUse(t, c, "tokens", 7)
	if c.Get("/huge").Want(t, 200).Body != huge {
		t.Error("the huge answer was changed")
	}
	wantUse(t, c, "tokens", 107)
}

func TestRefundLinesChangeWhatIsGivenBack(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, `
		limit plain 100 per day
		limit lenient 100 per day {
			refund {
				header Cache hit
			}
			refund {
				status 5xx
			}
		}
		limit attempts 100 per day {
			refund never
		}
		limit strict 100 per day {
			refund never {
				status 401
			}
		}`)
	used := map[string]int{}
	for reply, charged := range map[string][]string{
		"Reply-Status: 200": {"plain", "lenient", "attempts", "strict"},
		"Reply-Cache: hit":  {"plain", "attempts", "strict"},
		"Reply-Status: 503": {"plain", "attempts", "strict"},
		"Reply-Status: 404": {"attempts"},
		"Reply-Status: 401": {"attempts", "strict"},
	} {
		c.Get("/", reply)
		for _, limit := range charged {
			used[limit]++
		}
		for _, limit := range []string{"plain", "lenient", "attempts", "strict"} {
			wantUse(t, c, limit, used[limit])
		}
	}
}

func TestAnOperatorsMessageTakesPlaceholders(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, `
		size {query.size} thumb
		limit pictures 2 per day {
			by origin size
			for https://app.example 1
			message "{budget.origin} {budget.size}: {budget.used} of {budget.allowance}, {budget.remaining} left until {budget.resets_at}; wait {budget.resets_in}"
		}`)
	message := wantRoom(t, 1, getting(c, "/", fromApp)).Field("detail")
	wantWords(t, message, "https://app.example thumb: 1 of 1, 0 left until ", "00:00")
	if strings.Contains(message, "{") || strings.HasSuffix(message, "wait ") {
		t.Errorf("a placeholder has no value in %q", message)
	}
}

func TestShadowCountsAndReportsButRefusesNothing(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "shadow\nallowance unlisted 1 small\nceiling 2")
	for _, size := range []string{"small", "small", "small", "large"} {
		c.Acquire("", size).Want(t, 200)
	}
	c.Post(harness.AcquirePath, `{"size":"small","size":"large"}`).Want(t, 200, "depth", "22")
	c.Post(harness.AcquirePath, `{"size":"medium"}`+strings.Repeat(" ", 2<<20)).Want(t, 200, "depth", "20")
	if m := c.Metrics(); m.Sum("caddy_budget_requests_total", "outcome=shadow_refused") < 3 || m.Sum("caddy_budget_requests_total", "outcome=refused") != 0 {
		t.Errorf("the requests are counted as %v", m.Select("caddy_budget_requests_total"))
	}
	c.Get(harness.StatusPath).Want(t, 200, "errors", "[]")
	c.Reload(guardedPool(pool, "allowance unlisted 4 small"))
	wantRoom(t, 1, acquiring(c, "", "small"))

	c = serveGeneral(t, "limit real 3 per day\nlimit trial 1 per day {\nshadow\n}\nlimit priced 1 per day {\ncost {budget.body.n}\nshadow\n}")
	for _, body := range []string{"not JSON", strings.Repeat("x", 2<<20)} {
		if c.Post("/", body).Want(t, 200).Body != body {
			t.Errorf("a limit in shadow changed a body of %d bytes", len(body))
		}
	}
	wantRoom(t, 1, getting(c, "/")).Want(t, 429, "limit", "real", "violated-policies", `["real"]`)
}
