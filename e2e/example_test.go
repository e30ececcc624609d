package e2e

import (
	"fmt"
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// exampleGateway is Caddyfile.example with every site on a free port. The front door is at URL.
type exampleGateway struct {
	*harness.Caddy
	wallet, operator string
}

func startExample(t *testing.T, config string, env ...string) exampleGateway {
	t.Helper()
	wallet, operator, pool, bee := harness.Addr(t), harness.Addr(t), harness.Addr(t), harness.Addr(t)
	port := func(addr string) string { return strings.TrimPrefix(addr, "127.0.0.1") }
	c := harness.New(t)
	c.Env = append(c.Env, "GATEWAY_SITE="+port(c.Addr), "WALLET_SITE="+port(wallet), "OPERATOR_SITE=http://"+operator,
		"STAND_IN_POOL_SITE="+port(pool), "STAND_IN_BEE_SITE="+port(bee), "POOL_ADDRESS="+pool, "BEE_ADDRESS="+bee)
	c.Env = append(c.Env, env...)
	c.Configure(config)
	c.Start()
	return exampleGateway{c, "http://" + wallet, "http://" + operator}
}

func exampleFile(t *testing.T) string { return harness.ReadFile(t, "Caddyfile.example") }

func TestTheExampleRunsOnItsStandIns(t *testing.T) {
	t.Parallel()
	g := startExample(t, exampleFile(t))
	wantWords(t, g.Acquire("", "small").Want(t, 200, "depth", "17").Field("message"), "stand-in")
	wantRoom(t, 2, acquiring(g.Caddy, "", "small")).Want(t, 429, "code", "DAILY_STAMP_ALLOWANCE_EXHAUSTED")
	g.Acquire(appOrigin, "large").Want(t, 200, "depth", "22")
	wantRoom(t, 1, acquiring(g.Caddy, appOrigin, "medium")).Want(t, 429, "detail.limit", "share")
	g.Get("/budget", fromApp).Want(t, 200, "bucket", appOrigin)

	g.Post(harness.BuyPath, `{"duration_hours":87600}`).Want(t, 400, "code", "COST_EXCEEDS_LIMIT")
	g.Send("PATCH", harness.ExtendPath(harness.BatchID), "{}").Want(t, 200)
	wantRoom(t, 1, func() harness.Response { return g.Post(harness.BuyPath, "{}") }).Want(t, 429, "detail.limit", "pace")
	g.Get(harness.BuyPath+"?wallet=0xab").Want(t, 200, "stamps", "[]")
	harness.Send(t.Context(), "PATCH", g.wallet+"/stamps/topup/"+harness.BatchID+"/1000", "").Want(t, 202)
	wantRoom(t, 9, func() harness.Response { return harness.Send(t.Context(), "POST", g.wallet+smallBuy, "") })
	harness.Eventually(t, "the pool's status names the refusing budget", func() bool {
		errors := g.Get(harness.StatusPath).Want(t, 200, "available_stamps.17.0", "").Field("errors")
		return strings.Contains(errors, "wallet")
	})

	if got := harness.Scrape(t, g.operator+"/metrics").Sum("caddy_budget_requests_total", "budget=wallet", "outcome=admitted"); got != 10 {
		t.Errorf("the metrics count %v purchases at the wallet door", got)
	}
	wantWords(t, harness.Send(t.Context(), "GET", g.operator, "").Want(t, 200).Body, "<html")
	g.Get("/metrics").Want(t, 404)
	wantNoWords(t, g.Output(), "not formatted")
}

func TestAPageOnAnotherOriginCanCallTheExample(t *testing.T) {
	t.Parallel()
	g := startExample(t, exampleFile(t))
	page := harness.Serve(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<html>") })
	browser := harness.Browser(t)
	if err := chromedp.Do(browser, chromedp.Navigate("http://"+page)); err != nil {
		t.Fatal(err)
	}
	answers, err := chromedp.Run(browser, chromedp.Evaluate[[]string](fmt.Sprintf(`(async () => {
		const answers = [];
		for (const path of [%[2]q, %[2]q, %[2]q, %[2]q, %[3]q, %[4]q]) {
			const r = await fetch(%[1]q + path, {method: "POST", headers: {"Content-Type": "application/json"}, body: "{}"});
			answers.push(r.status + " " + (await r.json()).message);
		}
		return answers;
	})()`, g.URL, harness.AcquirePath, harness.BuyPath, harness.CheckPath), chromedp.EvalAwaitPromise))
	if err != nil {
		t.Fatal(err)
	}
	wantWords(t, strings.Join(answers, "\n"), "200 A made-up stamp", "429 Sites that are not listed", "201 A made-up purchase", "403 This route")
}

func TestTheExampleGuardsARealPoolAndBee(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	g := startExample(t, exampleFile(t), "POOL_ADDRESS="+pool.Addr, "BEE_ADDRESS="+pool.Bee.Addr)
	g.Acquire("", "small").Want(t, 200, "batch_id", harness.BatchID)
	g.Post(harness.BuyPath, "{}").Want(t, 201)
	harness.Send(t.Context(), "POST", g.wallet+smallBuy, "").Want(t, 201)
	wantDelivered(t, pool, 2)
	wantDelivered(t, pool.Bee, 1)
	for _, spelling := range []string{"/api/v1/pool/%s", "/api/v1/pool/%s%%0A", "/api/v1/pool%%2F%s", "/other/p%%6fol/%s/?x"} {
		g.Get(fmt.Sprintf(spelling, "available")).Want(t, 403)
		g.Post(fmt.Sprintf(spelling, "check"), "").Want(t, 403)
	}
	for _, listing := range []string{harness.BuyPath, harness.BuyPath + "%0A", "/api/v1/stamps%2F?global=true"} {
		g.Get(listing).Want(t, 403)
	}
	g.Get(harness.BuyPath+harness.BatchID).Want(t, 404, "message", "Not Found") // from the pool
}

func TestTheExampleNeverPricesARealPoolByTheStandInBee(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	g := startExample(t, exampleFile(t), "POOL_ADDRESS="+pool.Addr)
	g.Acquire("", "small").Want(t, 200)
	g.Post(harness.BuyPath, "{}").Want(t, 503)
	wantWords(t, harness.Send(t.Context(), "POST", g.wallet+smallBuy, "").Want(t, 503).Body, "BEE_ADDRESS")
}

func TestTheExampleListensOnUnprivilegedLoopbackPorts(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	c.Configure(exampleFile(t))
	listeners := regexp.MustCompile(`"listen":\[[^]]*]`).FindAllString(c.MustRun("adapt", "--config", c.ConfigPath), -1)
	if got := strings.Join(listeners, ""); !regexp.MustCompile(`^("listen":\["127\.0\.0\.1:80\d\d"]){5}$`).MatchString(got) {
		t.Errorf("with no variable set, the example has %s", got)
	}
}

func TestAnEmptyVariableStopsTheExample(t *testing.T) {
	t.Parallel()
	variables := map[string]bool{}
	for _, match := range regexp.MustCompile(`\{\$(\w+)`).FindAllStringSubmatch(exampleFile(t), -1) {
		variables[match[1]] = true
	}
	for name := range variables {
		if harness.New(t, name+"=").Validate(exampleFile(t)) == nil {
			t.Errorf("the example loads with an empty %s", name)
		}
	}
}

func TestTheExampleReadsTheSameAsEditorsSaveIt(t *testing.T) {
	t.Parallel()
	g := startExample(t, "\uFEFF"+strings.NewReplacer("\n", " \r\n", "\t", "    ").Replace(exampleFile(t)))
	wantRoom(t, 3, acquiring(g.Caddy, "", "small"))
	wantRoom(t, 1, acquiring(g.Caddy, appOrigin, "large"))
}

func TestEveryCaddyfileInTheDocsLoads(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "SWARM_BEE_API_URL=http://127.0.0.1:1633", "GOLD_API_KEY=gold")
	for _, page := range []string{"README.md", "docs/configuration.md", "docs/limits.md", "docs/recipes.md", "docs/swarm.md", "docs/swarm-moving.md"} {
		for _, block := range harness.Blocks(t, page, "caddyfile") {
			if err := c.Validate(strings.ReplaceAll(block.Text, "/var/lib/caddy", c.Dir)); err != nil {
				t.Errorf("%s:%d: %v", page, block.Line, err)
			}
		}
	}
}

func TestTheJSONConfigInTheDocsRuns(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	c.Configure(strings.NewReplacer("127.0.0.1:8080", c.Addr, "127.0.0.1:8000", harness.NewPool(t).Addr).
		Replace(harness.BlockUnder(t, "docs/configuration.md", "json", "JSON")))
	c.Start()
	wantRoom(t, 3, acquiring(c, "", "small")).Want(t, 429, "detail.limit", "allowance")
	wantRoom(t, 2, acquiring(c, appOrigin, "large")).Want(t, 429, "detail.limit", "address")
}

func TestTheREADMEsCurlEndsInTheReadableRefusal(t *testing.T) {
	t.Parallel()
	harness.Program(t, "curl")
	g := startExample(t, exampleFile(t))
	for _, block := range harness.Blocks(t, "README.md", "sh") {
		if !strings.Contains(block.Text, "curl") || !strings.Contains(block.Text, harness.AcquirePath) {
			continue
		}
		script := regexp.MustCompile(`(localhost|127\.0\.0\.1):8080`).ReplaceAllString(block.Text, g.Addr)
		cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
		cmd.Env = g.Env
		out, err := cmd.Output()
		if err != nil {
			t.Fatal(err)
		}
		shown := harness.Blocks(t, "README.md", "text")[0].Text
		wait := regexp.MustCompile(`UTC, in [^.]+`)
		wantWords(t, wait.ReplaceAllString(string(out), ""), "made-up stamp", wait.ReplaceAllString(shown, ""))
		return
	}
	t.Error("the README has no curl that acquires a stamp")
}
