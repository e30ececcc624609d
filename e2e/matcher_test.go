package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestAPathIsChargedInEveryReadingThatUpstreamsUse(t *testing.T) {
	t.Parallel()
	for matcher, paths := range map[string][]string{
		"path /v1/chat": {
			"/v1/chat", "/v1/chat/", "/v1/chat//", "/v1/chat;x", "/v1/chat;x=1/", "/v1;x/chat", "/v1/chat%0A", "/v1/chat%0D%0A", "/v1/chat/%0A", "/V1/Chat",
			"//v1//chat", "/v1/./chat", "/v1/chat/.", "/x/../v1/chat", "/x/%2e%2e/v1/chat", "/x/..;/v1/chat", "/v1/%63hat", "/v1%2Fchat", "/v1/chat?x",
		},
		"path /v1/chat/":         {"/v1/chat/", "/v1/chat/;x"},
		"path /v1/*":             {"/v1/search/..%2F..%2Fcats", "/v1/search/../../cats", "/v1/search/%2e%2e/%2e%2e/cats", "/v1/..", "/v1;x/search"},
		"path_regexp ^/v1/chat$": {"/v1/chat/", "/v1/chat;x", "/v1/chat%0A"},
		"not path /free/*":       {"/free/../v1/chat", "/v1/chat/../../free/x", "/v1/chat/..%2F..%2Ffree%2Fx", "/free/..;/v1/chat"},
		"`{path} == '/v1/chat'`": {"/v1/chat/", "/v1/chat;x"},
		"`path('/v1/chat')`":     {"/v1/chat/", "/v1/chat;x"},
		"vars {path} /v1/chat":   {"/v1/chat/"},
		"path /v1/*/completions": {"/v1/chat/completions/", "/v1/a%2Fb/completions"},
	} {
		t.Run(matcher, func(t *testing.T) {
			t.Parallel()
			p := harness.NewProvider(t, "http1")
			c := harness.Start(t, harness.Site(fmt.Sprintf("@paid %s\nbudget @paid b {\nceiling 0\n}\n%s", matcher, p.Proxy())))
			for _, path := range paths {
				if r := c.Get(path); r.Status != 429 && r.Status != 400 {
					t.Errorf("%s passed uncharged: %v", path, r)
				}
			}
			c.Get("/free/v1/chatter").Want(t, 200)
		})
	}
}

func TestTheBudgetsOwnMatcherReadsTheBody(t *testing.T) {
	t.Parallel()
	for _, matcher := range []string{
		"vars {budget.body.model} big", "vars_regexp {budget.body.model} ^big", "`{budget.body.model} == 'big'`", "vars {tier} dear",
	} {
		t.Run(matcher, func(t *testing.T) {
			t.Parallel()
			p := harness.NewProvider(t, "http1")
			c := harness.Start(t, harness.Site(multiline("map {budget.body.model} {tier} { big dear }; @big "+matcher+"; budget @big b { ceiling 2 }; ")+p.Proxy()))
			wantRoom(t, 2, func() harness.Response { return c.Post(harness.PaidPath, `{"model":"big"}`) })
			wantBill(t, c, p, "ceiling", 2)
			c.Post(harness.PaidPath, `{"model":"small"}`).Want(t, 200, "size", "17")
			c.Get(harness.PaidPath).Want(t, 200)
			for body, status := range map[string]int{
				`[{"model":"big"}]`: 400, `{"model":"small","model":"big"}`: 400, `{"Model":"big"}`: 400, `{"model":"big"`: 400,
				`{"model":"big","text":"` + strings.Repeat("x", 1<<20) + `"}`: 413,
			} {
				c.Post(harness.PaidPath, body).Want(t, status, "code", "REQUEST_UNREADABLE")
			}
			if calls := len(p.Calls()); calls != 4 {
				t.Errorf("the provider got %d requests, want 4", calls)
			}
		})
	}
}

func TestAPlaceholderThatCannotBeReadRefusesAlsoThroughMap(t *testing.T) {
	t.Parallel()
	p := harness.NewProvider(t, "http1")
	c := harness.Start(t, harness.Site(multiline(`map {budget.body.model} {price} { big 10; default 1 }; map {query.tier} {factor} { gold 2; default 1 }; `+
		`map {header.X-Tier} {extra} { gold 2; default 1 }; budget b { limit money 100 per day { cost {price} {factor} {extra} } }; `)+p.Proxy()))
	c.Post(harness.PaidPath, `{"model":"big"}`).Want(t, 200)
	c.Post(harness.PaidPath, `{"text":"`+strings.Repeat("x", 3<<19)+`","model":"big"}`).Want(t, 413)
	c.Post(harness.PaidPath, `{"model":"small","model":"big"}`).Want(t, 400)
	c.Post(harness.PaidPath, gzipped(`{"model":"big"}`), "Content-Encoding: gzip").Want(t, 400)
	c.Post(harness.PaidPath+"?tier=gold&tier=gold", `{"model":"big"}`).Want(t, 400)
	c.Post(harness.PaidPath, `{"model":"big"}`, "X-Tier: gold", "X-Tier: gold").Want(t, 400)
	if bill, used := p.Bill(""), ledgerUse(t, c, "b", "money"); bill != 1 || used != 10 {
		t.Errorf("%d calls were billed, and %v charged", bill, used)
	}
}

func TestABatchCannotSlipPastALimitsMatcher(t *testing.T) {
	t.Parallel()
	c, p := serveProvider(t, multiline("limit sends 1 per day { match { vars {budget.body.method} send } }"))
	c.Post(harness.PaidPath, `[{"method":"send"},{"method":"send"}]`).Want(t, 400, "code", "REQUEST_UNREADABLE")
	c.Post(harness.PaidPath, `method=send&method=send`, "Content-Type: application/x-www-form-urlencoded").Want(t, 400)
	wantRoom(t, 1, func() harness.Response { return c.Post(harness.PaidPath, `{"method":"send"}`) })
	c.Post(harness.PaidPath, `{"method":"send"}`, "Content-Type: application/x-www-form-urlencoded").Want(t, 429) // as curl -d sends it
	wantBill(t, c, p, "sends", 1)
	c.Get("/health").Want(t, 200)
	c.Post("/health", `{"method":"ping"}`).Want(t, 200)
}

func TestARepeatedValueCannotSlipPastAMatcher(t *testing.T) {
	t.Parallel()
	p := harness.NewProvider(t, "http1")
	c := harness.Start(t, harness.Site(multiline("@big `{query.model} == 'big' || {header.Model} == 'big'`; budget @big b { ceiling 9 }; "+
		"budget other { limit l 9 per day { match { vars {query.tier} gold } } }; ")+p.Proxy()))
	c.Get(harness.PaidPath+"?model=big&model=big").Want(t, 400)
	c.Get(harness.PaidPath, "Model: small", "Model: big").Want(t, 400)
	c.Get(harness.PaidPath+"?tier=gold&tier=gold").Want(t, 400)
	c.Get("/v1/models?model=a&model=b").Want(t, 200)
	wantBill(t, c, p, "ceiling", 0)
}
