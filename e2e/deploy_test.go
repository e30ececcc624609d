package e2e

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// docsRun runs a script as a reader of the docs would on c's machine, and returns its output.
func docsRun(t *testing.T, c *harness.Caddy, script string, env ...string) string {
	t.Helper()
	if strings.Contains(script, "curl") {
		harness.Program(t, "curl")
	}
	ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
	defer cancel()
	script = strings.ReplaceAll(script, "localhost:2019", c.AdminAddr)
	cmd := exec.CommandContext(ctx, "sh", "-ec", `caddy() { "$BINARY" "$@"; }`+"\n"+script)
	cmd.Dir, cmd.Env = c.Dir, append(append(env, c.Env...), "BINARY="+harness.Binary(t))
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Errorf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// deployStart runs a Caddyfile that is meant for a public host, on loopback.
func deployStart(c *harness.Caddy, config string, env ...string) {
	if !strings.HasPrefix(config, "{\n") {
		config = "{\n}\n" + config
	}
	c.Env = append(c.Env, env...)
	c.Configure("{\ndefault_bind 127.0.0.1" + config[1:])
	c.Start()
}

func deployPromtool(t *testing.T, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), harness.Program(t, "promtool"), args...)
	cmd.Dir = filepath.Join(harness.Root(t), "deploy")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool %v: %v\n%s", args, err, out)
	}
}

func TestAlertRulesPassTheirOwnTests(t *testing.T) {
	t.Parallel()
	deployPromtool(t, "check", "rules", "alerts.yml")
	deployPromtool(t, "test", "rules", "alerts_test.yml")
	for _, alert := range regexp.MustCompile(`- alert: (\w+)`).FindAllStringSubmatch(harness.ReadFile(t, "deploy/alerts.yml"), -1) {
		wantWords(t, harness.ReadFile(t, "deploy/alerts_test.yml"), alert[1])
		wantWords(t, harness.ReadFile(t, "docs/metrics.md"), alert[1])
	}
}

func TestGrafanaQueriesAreValidPromQL(t *testing.T) {
	t.Parallel()
	var board struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(harness.ReadFile(t, "deploy/grafana.json")), &board); err != nil || len(board.Panels) == 0 {
		t.Fatalf("no panels: %v", err)
	}
	rules := "groups:\n- name: grafana\n  rules:\n"
	for i, panel := range board.Panels {
		rules += fmt.Sprintf("  - {record: panel%d, expr: %q}\n", i, strings.ReplaceAll(panel.Targets[0].Expr, "$__rate_interval", "5m"))
	}
	deployPromtool(t, "check", "rules", harness.New(t).WriteFile("rules.yml", rules))
}

func TestAlertsGrafanaAndDocsNameTheMetricsOfARealScrape(t *testing.T) {
	t.Parallel()
	c, _ := serveWallet(t, "ceiling 5\nlimit trial 1 per day {\nshadow\n}")
	c.MustRun("budget", "reconcile")
	scraped, name := c.Metrics(), regexp.MustCompile(`caddy_budget_\w+`)
	for _, file := range []string{"deploy/alerts.yml", "deploy/grafana.json", "docs/metrics.md"} {
		for _, metric := range name.FindAllString(harness.ReadFile(t, file), -1) {
			if len(scraped.Select(metric))+len(scraped.Select(metric+"_count")) == 0 {
				t.Errorf("%s has %s, and a scrape does not", file, metric)
			}
		}
	}
	// An alert on an increase misses the first event unless the series starts at 0.
	if len(scraped.Select("caddy_budget_settlements_total", "outcome=uncertain")) != 1 || len(scraped.Select("caddy_budget_refusals_total", "limit=ceiling")) != 1 {
		t.Error("a counter that an alert needs is missing until it rises")
	}
	for series := range scraped {
		wantWords(t, harness.ReadFile(t, "docs/metrics.md"), regexp.MustCompile(`_(bucket|sum|count)$`).ReplaceAllString(name.FindString(series), ""))
	}
}

func TestTheSystemdUnitVerifies(t *testing.T) {
	t.Parallel()
	unit := strings.ReplaceAll(harness.ReadFile(t, "deploy/caddy-budget.service"), "/usr/local/bin/caddy", harness.Binary(t))
	wantWords(t, unit, "\nConflicts=caddy.service\n") // both would listen on one port
	path := harness.New(t).WriteFile("caddy-budget.service", unit)
	if err := os.Chmod(path, 0o644); err != nil {
		t.Fatal(err)
	}
	// An unknown setting is only a warning, so nothing may be said about the unit.
	out, err := exec.CommandContext(t.Context(), harness.Program(t, "systemd-analyze"), "verify", path).CombinedOutput()
	if err != nil || strings.Contains(string(out), "caddy-budget") {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestTheComposeConfigGuardsBothDoors(t *testing.T) {
	t.Parallel()
	c, pool, wallet := harness.New(t), harness.NewPool(t), harness.Addr(t)
	config := harness.ReadFile(t, "deploy/config/Caddyfile")
	for _, variable := range regexp.MustCompile(`\{\$(\w+)`).FindAllStringSubmatch(config, -1) {
		wantWords(t, harness.ReadFile(t, "deploy/compose.yaml"), " "+variable[1]+": ")
	}
	deployStart(c, config, "GATEWAY_SITE="+c.URL, "WALLET_SITE=http://"+wallet, "POOL_ADDRESS="+pool.Addr, "BEE_ADDRESS="+pool.Bee.Addr)
	wantRoom(t, 3, acquiring(c, appOrigin, "small"))
	wantRoom(t, 10, func() harness.Response { return harness.Send(t.Context(), "POST", "http://"+wallet+smallBuy, "") })
	c.Post("/api/v1/pool/check", "").Want(t, 403)
	harness.Eventually(t, "the wallet's ceiling shows in the pool's status", func() bool {
		return strings.Contains(c.Get(harness.StatusPath).Field("errors"), "wallet")
	})
	if _, err := os.Stat(filepath.Join(c.Dir, "data", "caddy/budget/ledger.db")); err != nil {
		t.Errorf("the ledger is not where XDG_DATA_HOME should put it: %v", err)
	}
}

func TestEveryCommandInTheOperatorsDocsRuns(t *testing.T) {
	t.Parallel()
	g := startExample(t, exampleFile(t))
	g.Acquire(appOrigin, "small").Want(t, 200)
	wants := map[string]string{
		"Stop the spending":                          "pool is spending again",
		"See whether anything is wrong":              "Every budget is admitting requests.",
		"Find a flood and block it":                  "Blocked",
		"Report":                                     "budget,limit,key,spent",
		"Limits, usage and explain":                  "Admitted.",
		"Find out who spent what":                    appOrigin,
		"Give a caller more room":                    "Granted 0.5 BZZ.",
		"Admin routes":                               `"allowance":12`,
		"Backup and restore":                         "Saved the ledger",
		"Check the ledger's age":                     "caddy_budget_ledger_created_timestamp_seconds 1",
		"Changes that report success and do nothing": "Caddyfile:",
	}
	for _, page := range []string{"docs/operations.md", "docs/commands.md", "docs/deployment.md"} {
		for _, block := range harness.Blocks(t, page, "sh") {
			if want, ok := wants[block.Heading]; ok {
				wantWords(t, docsRun(t, g.Caddy, block.Text), want)
			} else if block.Heading != "Restore" && block.Heading != "Repair" && block.Heading != "Check from outside" { // these have tests of their own
				t.Errorf("%s:%d is not run", page, block.Line)
			}
		}
	}
	for _, command := range regexp.MustCompile("\\| `(caddy [^`]+)`").FindAllStringSubmatch(harness.ReadFile(t, "docs/deployment.md"), -1) {
		docsRun(t, g.Caddy, command[1])
	}
}

func TestTheDocsPortCheckFindsAnOpenPort(t *testing.T) {
	t.Parallel()
	_, open, _ := net.SplitHostPort(harness.Serve(t, http.NotFound))
	head, script, found := strings.Cut(harness.BlockUnder(t, "docs/deployment.md", "sh", "Check from outside"), "; do\n")
	if !found || !strings.HasPrefix(head, "for port in ") {
		t.Fatal("the check does not start with its list of ports")
	}
	script = fmt.Sprintf("for port in %d %s; do\n%s", harness.Port(t), open, script)
	if out := docsRun(t, harness.New(t), script, "HOST=127.0.0.1"); out != open+" is OPEN\n" {
		t.Errorf("got %q", out)
	}
}

func TestTheDocsProxyConfigCountsTheAddressThatTheProxySaw(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	deployStart(c, harness.BlockUnder(t, "docs/deployment.md", "caddyfile", "Trusted proxies"),
		"PROXY_RANGE=127.0.0.1/32", "GATEWAY_SITE="+c.URL, "UPSTREAM_ADDRESS="+mirrorAPI(t))
	repeat(t, 100, 200, func(i int) harness.Response {
		return c.Get("/", fmt.Sprintf("X-Forwarded-For: 198.51.100.%d, 203.0.113.7", i))
	})
	c.Get("/", "X-Forwarded-For: 203.0.113.7").Want(t, 429)
	c.Get("/", "X-Forwarded-For: 203.0.113.8").Want(t, 200)
}

func TestTheDocsOperatorSiteAsksForALogin(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	hash := strings.TrimSpace(c.MustRun("hash-password", "--plaintext", "hunter2", "--bcrypt-cost", "4"))
	deployStart(c, harness.BlockUnder(t, "docs/dashboard.md", "caddyfile", "Dashboard"), "OPERATOR_SITE="+c.URL, "OPERATOR_PASSWORD_HASH="+hash)
	for path, want := range map[string]string{"/budgets": "No budget is configured", "/metrics": "caddy_budget_store_up 1"} {
		c.Get(path).Want(t, 401)
		wantWords(t, c.Get(path, "Authorization: Basic "+base64.StdEncoding.EncodeToString([]byte("operator:hunter2"))).Want(t, 200).Body, want)
	}
}
