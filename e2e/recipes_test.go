package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// recipe returns the config under a heading of docs/recipes.md, with its site
// and upstream moved to loopback. Further pairs are replaced too.
func recipe(t *testing.T, heading, upstream string, pairs ...string) string {
	t.Helper()
	pairs = append(pairs, "api.example.com {", "http://:{$PORT} {\nbind 127.0.0.1")
	return strings.NewReplacer(append(pairs, "127.0.0.1:8000", upstream)...).Replace(harness.BlockUnder(t, "docs/recipes.md", "caddyfile", heading))
}

func TestRecipeForAMonthlyQuota(t *testing.T) {
	t.Parallel()
	const heading, key = "A monthly quota per API key", "Authorization: Bearer plain"
	api := mirrorAPI(t)
	wantWords(t, fmt.Sprint(harness.New(t).Validate(recipe(t, heading, api))), "GOLD_API_KEY")
	c := harness.Start(t, recipe(t, heading, api), "GOLD_API_KEY=gold")
	c.Get("/v1/search", key, "Reply-Status: 401").Want(t, 401)
	repeat(t, 60, 200, func(int) harness.Response { return c.Get("/v1/search", key) })
	c.Get("/v1/search", key).Want(t, 429, "limit", "pace")
	c.Get("/v1/quota", key).Want(t, 200, "limits.0.limit", "monthly", "limits.0.remaining", "940")
	c.Get("/v1/quota", "Authorization: Bearer gold").Want(t, 200, "limits.0.remaining", "50000")

	c.Reload(recipe(t, heading, api, "pace 60", "pace unlimited"))
	repeat(t, 940, 200, func(int) harness.Response { return c.Get("/v1/search", key) })
	wantWords(t, c.Get("/v1/search", key).Want(t, 429).Field("detail"), "This key has used its 1000 calls")
	c.Get("/v1/search", "Authorization: Bearer another").Want(t, 200)
}

func TestRecipeForAKeyInEitherOfTwoHeaders(t *testing.T) {
	t.Parallel()
	p := harness.NewProvider(t, "http1")
	c := harness.Start(t, recipe(t, "A key in either of two headers", p.Addr))
	forms := [][]string{{"Authorization: Bearer ann"}, {"X-Api-Key: ann"}, {"Authorization: Bearer bob", "X-Api-Key: ann"}}
	repeat(t, 100, 200, func(i int) harness.Response { return c.Get(harness.PaidPath, forms[i%len(forms)]...) })
	for _, form := range forms {
		c.Get(harness.PaidPath, form...).Want(t, 429)
	}
	for _, call := range p.Calls() {
		if call.Header.Get("Authorization") != "Bearer ann" || call.Header.Get("X-Api-Key") != "" {
			t.Fatalf("ann was charged for a request with %v", call.Header)
		}
	}
	c.Get(harness.PaidPath, "X-Api-Key: bob").Want(t, 200)
}

func TestRecipeForFailedLogins(t *testing.T) {
	t.Parallel()
	p := harness.NewProvider(t, "http1")
	c := harness.Start(t, "{\nservers {\ntrusted_proxies static 127.0.0.1\n}\n}\n"+recipe(t, "A limit on failed logins", p.Addr))
	login := func(address int, user, reply string) harness.Response {
		return c.Post("/login", "username="+user+"&password=x", "Content-Type: application/x-www-form-urlencoded",
			fmt.Sprint("X-Forwarded-For: 198.51.100.", address), "Reply: "+reply)
	}
	for range 30 {
		login(0, "ann", "303").Want(t, 303)
	}
	if statuses := harness.Parallel(30, func(int) harness.Response { return login(0, "ann", "401") }); statuses[401] != 5 || len(p.Calls()) != 35 {
		t.Errorf("30 guesses at once got %v", statuses)
	}
	login(0, "bob", "303").Want(t, 429, "limit", "address")
	c.Get("/login").Want(t, 200)
	repeat(t, 15, 401, func(i int) harness.Response { return login(i+1, "ann", "401") })
	c.Post("/login/", `{"username":"ann"}`).Want(t, 429, "limit", "account")
	login(99, "bob", "303").Want(t, 303)
}

func TestRecipeForShadow(t *testing.T) {
	t.Parallel()
	const heading = "Try limits in shadow first"
	api := mirrorAPI(t)
	c := harness.Start(t, recipe(t, heading, api))
	repeat(t, 5, 200, func(int) harness.Response { return c.Get("/v1/search") })
	var shown string
	for command := range strings.Lines(harness.BlockUnder(t, "docs/recipes.md", "sh", heading)) {
		shown += c.MustRun(strings.Fields(command)[1:]...)
	}
	wantWords(t, shown, "daily", "refuse")
	c.Reload(recipe(t, heading, api, "shadow", ""))
	c.Get("/v1/search").Want(t, 429, "used", "5")
}

func TestTheConfigsOfTheRoutingPageCountRight(t *testing.T) {
	t.Parallel()
	for heading, path := range map[string]string{
		"Choose requests with the budget's matcher": "/v1/chat/", "Rewrites": "/api/v1/chat", "Authentication": "/v1/chat", "Failover": "/v1/chat",
	} {
		t.Run(heading, func(t *testing.T) {
			p := harness.NewProvider(t, "http1")
			first := p.Addr
			if heading == "Failover" {
				first = harness.Addr(t)
			}
			c := harness.Start(t, strings.NewReplacer(":8080", ":{$PORT}", "127.0.0.1:8000", first, "127.0.0.1:8001", p.Addr, "127.0.0.1:9000", authService(t),
				"1000 per", "3 per", "100 per", "3 per").Replace(harness.BlockUnder(t, "docs/routing.md", "caddyfile", heading)))
			wantRoom(t, 3, func() harness.Response { return c.Post(path, `{"model":"big"}`, "Token: ann") })
			if calls := p.Calls(); p.Bill("") != 3 || calls[0].BodySize != 15 {
				t.Errorf("the provider got %+v", calls)
			}
		})
	}
}
