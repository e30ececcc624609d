package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// mistakeMark is a comment on the line that an error has to name.
const mistakeMark = " # here"

func TestEachMistakeStopsTheLoadWithFileLineAndCause(t *testing.T) {
	t.Parallel()
	const here = mistakeMark + "\n"
	budget := func(lines string) string { return harness.Site("budget b {\n" + lines + "\n}") }
	pool := func(lines string) string { return budget("api swarm_pool\n" + lines) }
	limit := func(lines string) string { return budget("limit a 5 per day {\n" + lines + "\n}") }
	global := func(lines string) string { return harness.Site("budget b {\nceiling 1\n}", "budget {\n"+lines+"\n}") }
	c := harness.New(t, "EMPTY=")
	for _, test := range []struct{ config, cause string }{
		{pool("ceiling {$UNSET}" + here), "amount"},
		{pool("ceiling {$EMPTY:10}" + here), "amount"},
		{pool(`ceiling ""` + here), "amount"},
		{pool("ceiling {$UNSET} per hour" + here), "amount"},
		{pool("allowance unlisted {$UNSET}" + here), "amount"},
		{pool("allowance unlisted {$UNSET} small" + here), "amount"},
		{budget("limit a {$UNSET} per day" + here), "amount"},
		{budget("limit a {$UNSET} tokens per day" + here), "amount"},
		{pool("ceiling -2" + here), "-2"},
		{pool("ceiling ten" + here), "ten"},
		{pool("ceiling 1,000" + here), "1,000"},
		{pool("ceiling 1000000000001" + here), "1000000000001"},
		{pool("ceiling 0.0000001" + here), "0.0000001"},
		{pool("ceiling 5 6" + here), "ceiling"},
		{pool("ceiling 5\nceiling 6" + here), "ceiling"},
		{pool("ceiling 5\nlimit ceiling 6 per hour" + here), "ceiling"},
		{pool("celing 5" + here), "celing"},

		{pool("allowance unlisted 1\nallowance app.example 5" + here), "scheme"},
		{pool("allowance unlisted 1\nallowance https://app.example/path 5" + here), "path"},
		{pool("allowance unlisted 1\nallowance https://a*.example 5" + here), "wildcard"},
		{pool("allowance unlisted 1\nallowance https://app.example 5\nallowance HTTPS://app.example:443/ 6" + here), appOrigin},
		{pool("allowance unlisted 1 small large\nallowance unlisted 2 large" + here), "large"},
		{pool("allowance unlisted 1 tiny" + here), "tiny"},
		{pool("allowance https://app.example 5" + here), "unlisted"},
		{pool("allowances https://app.example=5" + here), "unlisted"},
		{pool("allowance unlisted 1\nallowances https://app.example=5,https://b.example" + here), "b.example"},
		{pool("allowance unlisted 1\nallowances https://app.example=" + here), "amount"},
		{pool("allowance unlisted 1\nallowances app.example=5" + here), "scheme"},
		{pool("allowance unlisted 1\nallowances https://app.example=5,https://APP.example=6" + here), appOrigin},

		{budget("api swarm" + here), "swarm_pool"},
		{budget("api bee {$UNSET}" + here), "address"},
		{budget("api swarm_stamps" + here), "address"},
		{budget("api bee ftp://127.0.0.1" + here), "http"},
		{budget("api swarm_pool 127.0.0.1:1633" + here), "address"},
		{pool("api swarm_pool" + here), "api"},
		{pool("size {query.size} a b" + here), "size"},
		{pool("limit money 1 BZZ per day" + here), "BZZ"},
		{budget("limit money 1 BZZ per day" + here), "BZZ"},
		{pool("timezone Mars/Olympus" + here), "Mars/Olympus"},
		{pool("timezone {$UNSET}" + here), "timezone"},
		{pool("status 200" + here), "200"},
		{pool("status teapot" + here), "teapot"},
		{pool("max_retry_after soon" + here), "soon"},
		{pool("max_body lots" + here), "lots"},
		{pool("max_body 0" + here), "above 0"},
		{pool("timeout -1s" + here), "above 0"},
		{pool("timeout 0s" + here), "above 0"},
		{pool("status_path left" + here), "left"},
		{pool("watch nobody" + here), "nobody"},
		{pool("shadow off" + here), "shadow"},
		{pool("alternative maybe" + here), "off"},
		{pool("alternative {\nprice 5" + here + "}"), "price"},

		{budget("limit a 5" + here), "per"},
		{budget("limit a 5 per fortnight" + here), "fortnight"},
		{budget("limit a 5 per 0s" + here), "0s"},
		{budget("limit a 5 per day\nlimit a 6 per hour" + here), "a"},
		{limit("by colour" + here), "colour"},
		{limit("by {$UNSET}" + here), "by"},
		{limit("by size" + here), "size"},
		{limit("by {budget.sise}" + here), "budget.sise"},
		{limit("for somebody 3" + here), "without by"},
		{limit("by ip\nfor 10.0.0.1 {$UNSET}" + here), "amount"},
		{limit("by ip\nfor 10.0.0.0/33 3" + here), "address"},
		{budget("limit a 5 concurrent {\nby ip\nmax_keys 9" + here + "\n}"), "no effect on a concurrent limit"},
		{limit("by origin\nfor app.example 3" + here), "scheme"},
		{limit("by origin\nfor https://app.example 3\nfor https://APP.example 4" + here), "for"},
		{limit("cost {$UNSET}" + here), "cost"},
		{limit("cost -1" + here), "-1"},
		{limit("cost much" + here), "much"},
		{limit("cost {budget.response.body.total}" + here), "response"},
		{limit("settle" + here), "settle"},
		{limit("match {" + here + "nonsense x\n}"), "nonsense"},
		{limit("refund {\nnonsense x" + here + "}"), "nonsense"},
		{limit("refund sometimes" + here), "sometimes"},
		{limit("by ip\nmax_keys 0" + here), "above 0"},
		{limit("message" + here), "message"},
		{limit("burst 3" + here), "burst"},

		{harness.Site("budget {" + here + "ceiling 1\n}"), "name"},
		{harness.Site("budget b {" + here + "}"), "limit"},
		{harness.Site("budget /a b {\nceiling 1\n}\nbudget /b b {" + here + "ceiling 2\n}"), "differ"},
		{global("store bolt {$UNSET}" + here), "path"},
		{global(`store bolt ""` + here), "path"},
		{global("store sqlite x.db" + here), "sqlite"},
		{global("retain never" + here), "never"},
		{global("stor bolt x.db" + here), "stor"},
	} {
		before, _, _ := strings.Cut(test.config, mistakeMark)
		line := strings.Count(before, "\n") + 1
		err := c.Validate(test.config)
		if err == nil {
			t.Errorf("line %d was accepted:\n%s", line, test.config)
			continue
		}
		lines := strings.Split(strings.TrimSpace(err.Error()), "\n")
		message := lines[len(lines)-1]
		if !strings.Contains(message, fmt.Sprint("Caddyfile:", line)) || !strings.Contains(message, test.cause) {
			t.Errorf("for %q, want Caddyfile:%d and %q in: %s", before[strings.LastIndexByte(before, '\n')+1:], line, test.cause, message)
		}
	}
}

func TestABudgetRunsAfterAuthAndGuardsHandleBlocks(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.Start(t, harness.Site(fmt.Sprintf(`
		handle /api/* {
			reverse_proxy %[1]s
		}
		handle_path /prefix/* {
			reverse_proxy %[1]s
		}
		budget pool {
			api swarm_pool
			ceiling 3
		}
		rewrite /short /api/v1/pool/acquire
		forward_auth %[2]s {
			uri /
		}`, pool.Addr, mirrorAPI(t))))
	for _, status := range []int{200, 429} {
		for _, path := range []string{harness.AcquirePath, "/prefix" + harness.AcquirePath, "/short"} {
			c.Post(path, "{}", "Reply-Status: 401").Want(t, 401)
			c.Post(path, "{}").Want(t, status)
		}
	}
	wantDelivered(t, pool, 3)
}

func TestARewriteAfterTheBudgetIsCharged(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.Start(t, proxiedPool("", fmt.Sprintf(`
		handle /hidden {
			rewrite * /api/v1/pool/acquire
			reverse_proxy %[1]s
		}`, pool.Addr)))
	wantRoom(t, 5, func() harness.Response { return c.Post("/hidden", "{}") })
	wantDelivered(t, pool, 5)
}

func TestOneNameIsOneBudgetEverywhere(t *testing.T) {
	t.Parallel()
	pool, second := harness.NewPool(t), harness.Addr(t)
	c := harness.Start(t, fmt.Sprintf(`
		{
			default_bind 127.0.0.1
		}
		(guard) {
			budget pool {
				api swarm_pool
				ceiling 4
			}
		}
		http://:{$PORT} {
			import guard
			handle {
				import guard
				reverse_proxy %[1]s
			}
		}
		http://%[2]s {
			import guard
			reverse_proxy %[1]s
		}`, pool.Addr, second))
	for range 2 {
		c.Acquire("", "small").Want(t, 200)
	}
	wantRoom(t, 2, func() harness.Response {
		return harness.Send(t.Context(), "POST", "http://"+second+harness.AcquirePath, "{}")
	})
}

func TestARefusalByASecondBudgetCostsTheFirstNothing(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.Start(t, proxiedPool("", "handle {\nbudget inner {\nlimit calls 1 per day {\nstatus 503\n}\n}\nreverse_proxy "+pool.Addr+"\n}"))
	wantWords(t, joinedHeader(c.Acquire("", "small").Want(t, 200), "RateLimit"), `"allowance"`, `"calls"`)
	c.Acquire("", "small").Want(t, 503, "limit", "calls")
	wantUse(t, c, "ceiling", 1)
}

func TestJSONSaysAllThatACaddyfileCan(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.New(t)
	c.Configure(guardedPool(pool, `
		allowances https://other.example=1
		allowance https://app.example 2 small
		allowance unlisted 0
		ceiling 30 per 2h
		timezone Asia/Tokyo
		status 403
		max_retry_after unlimited
		max_body 100
		alternative {
			payment x402
		}
		limit weight 2.5 kg per week {
			by {header.Team}
			for red 0.75
			cost 0.5 {header.Weight}
			match {
				header Weight *
			}
			refund {
				header Free yes
			}
			message "{budget.remaining} kg left"
			status 402
		}`, "budget {\nstore bolt moved.db\nretain 30d\n}"))
	adapted := c.MustRun("adapt", "--config", c.ConfigPath)
	wantWords(t, adapted, `"handler":"budget"`)
	c.Configure(adapted)
	c.Start()

	wantWords(t, joinedHeader(c.Acquire(appOrigin, "small", "Team: red", "Weight: 1").Want(t, 200), "RateLimit-Policy"), `"ceiling";q=30;w=7200`)
	c.Acquire(appOrigin, "small", "Team: red", "Weight: 1").Want(t, 402, "message", "0.25 kg left")
	pool.Behave(harness.Behaviour{Header: map[string][]string{"Free": {"yes"}}})
	c.Acquire(appOrigin, "small", "Team: blue", "Weight: 1").Want(t, 200)
	wantUse(t, c, "weight", 0, "Team: blue")
	r := c.Acquire(appOrigin, "small").Want(t, 403, "detail.alternative.payment", "x402")
	wantWords(t, r.Field("detail.resets_at"), "T15:00:00Z")
	wantHeaderValue(t, r, "Retry-After", r.Field("detail.retry_after"))
	c.Acquire(otherOrigin+":8443", "large").Want(t, 200)
	c.Post(harness.AcquirePath, strings.Repeat(" ", 101)).Want(t, 413)
	mustRead(t, c.Dir+"/moved.db")

	var config map[string]any
	if err := json.Unmarshal([]byte(adapted), &config); err != nil {
		t.Fatal(err)
	}
	delete(config["apps"].(map[string]any), "budget")
	withoutApp, _ := json.Marshal(config)
	c.Reload(string(withoutApp))
	c.Acquire(appOrigin, "small").Want(t, 200)
	mustRead(t, c.LedgerPath())
	wantWords(t, fmt.Sprint(c.TryReload(strings.Replace(adapted, `"handler":"budget"`, `"handler":"budget","celing":1`, 1))), "celing")
}
