package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// recipe returns the config under a heading of docs/recipes.md, with its site
// and upstream moved to loopback. Further pairs are replaced too.
func recipe(t *testing.T, heading, upstream string, pairs ...string) string {
	t.Helper()
	for _, domain := range []string{"gateway", "api", "llm"} {
		pairs = append(pairs, domain+".example.com {", "http://:{$PORT} {\nbind 127.0.0.1")
	}
	return strings.NewReplacer(append(pairs, "127.0.0.1:8000", upstream)...).Replace(harness.BlockUnder(t, "docs/recipes.md", "caddyfile", heading))
}

func TestRecipeForSwarmConnectsSettings(t *testing.T) {
	t.Parallel()
	pool, door := harness.NewPool(t), harness.Addr(t)
	config := recipe(t, "Move over from swarm_connect's settings", pool.Addr, "http://:1634", "http://"+door)
	buy := func() harness.Response { return harness.Send(t.Context(), "POST", "http://"+door+smallBuy, "") }
	beeURL := "SWARM_BEE_API_URL=http://" + pool.Bee.Addr

	c := harness.Start(t, config, beeURL, "POOL_DAILY_ALLOWANCES=https://app.example=2,https://other.example=50", "POOL_DEFAULT_DAILY_ALLOWANCE=1",
		"POOL_ALLOWANCE_PER_IP=3", "STAMP_POOL_MAX_PURCHASES_PER_HOUR=4", "STAMP_DAILY_BZZ_PER_CALLER=0.012", "X402_MAX_STAMP_BZZ=0.01")
	wantRoom(t, 2, acquiring(c, appOrigin, "small"))
	wantRoom(t, 3, acquiring(c, otherOrigin, "small")).Want(t, 429, "detail.limit", "share")
	wantRoom(t, 1, acquiring(c, "", "small"))
	c.Post(harness.BuyPath, `{"duration_hours":48}`).Want(t, 400, "detail.limit", "single")
	wantRoom(t, 2, func() harness.Response { return c.Post(harness.BuyPath, "{}") }).Want(t, 429, "detail.limit", "caller")
	wantRoom(t, 4, buy)
	c.Get("/api/v1/pool/available").Want(t, 403)
	c.Get(harness.BuyPath).Want(t, 403)
	c.Kill()

	defaults := harness.Start(t, config, beeURL)
	defaults.Acquire("", "large").Want(t, 200)
	wantRoom(t, 10, buy)
}

func TestRecipeForShadow(t *testing.T) {
	t.Parallel()
	const heading = "Try limits in shadow first"
	pool := harness.NewPool(t)
	c := harness.Start(t, recipe(t, heading, pool.Addr))
	for range 5 {
		c.Acquire("", "small").Want(t, 200)
	}
	var shown string
	for command := range strings.Lines(harness.BlockUnder(t, "docs/recipes.md", "sh", heading)) {
		shown += c.MustRun(strings.Fields(command)[1:]...)
	}
	wantWords(t, shown, "(unlisted)|small", "refuse")
	c.Reload(recipe(t, heading, pool.Addr, "shadow", ""))
	c.Acquire("", "small").Want(t, 429, "detail.used", "5")
}

func TestRecipeForAShareForEachAddress(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, recipe(t, "Give each address a share", harness.NewPool(t).Addr, "10.0.0.5", "127.0.0.1"))
	from := func(i int, size string) func() harness.Response {
		return acquiring(c, appOrigin, size, fmt.Sprint("X-Forwarded-For: 198.51.100.", i))
	}
	for i := range 4 {
		wantRoom(t, 4, from(i, "small")).Want(t, 429, "detail.limit", "share")
	}
	wantRoom(t, 4, from(4, "small"))
	wantRoom(t, 0, from(5, "small")).Want(t, 429, "detail.limit", "allowance")
	wantRoom(t, 4, from(0, "large"))
}

func TestRecipeForX402(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	pool.Script(func(r *http.Request) harness.Behaviour {
		receipts := http.Header{}
		for claim, receipt := range map[string]string{"X-Payment": "X-Payment-Response", "Payment-Signature": "Payment-Response"} {
			if r.Header.Get(claim) == "genuine" {
				receipts.Set(receipt, "settled")
			}
		}
		return harness.Behaviour{Header: receipts}
	})
	c := harness.Start(t, recipe(t, "Let callers pay with x402", pool.Addr))
	for range 12 {
		c.Acquire("", "large", "X-Payment: genuine").Want(t, 200)
		c.Acquire("", "small", "Payment-Signature: genuine").Want(t, 200)
	}
	wantRoom(t, 3, acquiring(c, "", "small")).Want(t, 429, "detail.alternative.payment", "x402")
	wantRoom(t, 2, acquiring(c, "", "small", "X-Payment: junk", "X-Payment-Response: forged")).Want(t, 429, "detail.limit", "caller")
	wantNoWords(t, c.Get(harness.StatusPath, "X-Payment: junk").Want(t, 200).Body, harness.BatchID)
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

func TestRecipeForTokens(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, recipe(t, "A token budget for a language model", mirrorAPI(t)))
	// The upstream mirrors the request, so each one carries the usage to report.
	chat := func(key string, most, total int) harness.Response {
		return c.Post("/v1/chat/completions", fmt.Sprintf(`{"model":"m","max_tokens":%d,"usage":{"total_tokens":%d}}`, most, total), "Authorization: Bearer "+key)
	}
	for range 30 {
		chat("a", 4000, 100).Want(t, 200)
	}
	chat("a", 4000, 96_000).Want(t, 200)
	chat("a", 1001, 1).Want(t, 429, "limit", "caller", "used", "99000")
	chat("a", 1000, 1).Want(t, 200)
	chat("b", 4097, 1).Want(t, 400, "code", "COST_EXCEEDS_LIMIT")
	c.Post("/v1/chat/completions", `{"model":"m"}`).Want(t, 400, "code", "REQUEST_UNREADABLE")
	c.Post("/v1/completions", "{}").Want(t, 404)
	chat("b", 1, 5_000_000).Want(t, 200)
	chat("c", 1, 1).Want(t, 429, "limit", "everyone")
}
