package llm

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/examples/chat/standin"
)

const guide = "docs/language-models.md"

// startRecipe runs a config of the guide against a provider. Pairs replace more of its text.
func startRecipe(t *testing.T, config string, p *provider, pairs ...string) *harness.Caddy {
	t.Helper()
	pairs = append(pairs, "llm.example.com {", "http://:{$PORT} {\nbind 127.0.0.1", "/etc/caddy/prices.json", fmt.Sprintf("%q", pricesPath(t)),
		"https://api.openai.com", p.url, "https://api.anthropic.com", p.url)
	return harness.Start(t, strings.NewReplacer(pairs...).Replace(config),
		"OPENAI_API_KEY="+standin.Key, "ANTHROPIC_API_KEY="+standin.Key, "ACME_KEY=a-secret", "GLOBEX_KEY=g-secret")
}

func TestThePublicSiteRecipe(t *testing.T) {
	t.Parallel()
	p := newProvider(t, standin.Script{Output: 1e6})
	c := startRecipe(t, harness.BlockUnder(t, guide, "caddyfile", "A public site"), p)
	body := chatBody("Hi.", nil)
	c.Post(chatPath, body).Want(t, 429, "error.limit", "site")
	c.Post(chatPath, body, "Origin: https://other.example").Want(t, 429, "error.limit", "site")
	var last harness.Response
	for range 30 {
		last = c.Post(chatPath, body, "Origin: https://app.example")
	}
	last.Want(t, 429, "error.limit", "visitor")
	wantLedgerEqualsBill(t, c, p, "chat", "site", "")
	if bill, _ := p.Total(""); bill.Price > dollars(0.25) || bill.Price < dollars(0.23) {
		t.Errorf("one visitor ran up %s", bill.Price)
	}
}

// evaluate opens a page, and returns what runs the body of an async function in it.
func evaluate(t *testing.T, url string) func(script string) string {
	t.Helper()
	browser := harness.Browser(t)
	if err := chromedp.Do(browser, chromedp.Navigate(url)); err != nil {
		t.Fatal(err)
	}
	return func(script string) (result string) {
		t.Helper()
		step := "window.result = ''; (async () => {" + script + "})().then(String, String).then(text => window.result = text); ''"
		harness.Eventually(t, "the script to end", func() bool {
			var err error
			if result, err = chromedp.Run(browser, chromedp.Evaluate[string](step)); err != nil {
				t.Fatal(err)
			}
			step = "window.result"
			return result != ""
		})
		return result
	}
}

func TestAStaticSiteInABrowserStaysWithinItsTwoDollars(t *testing.T) {
	t.Parallel()
	page := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!doctype html>") }))
	defer page.Close()
	p := newProvider(t, standin.Script{Dense: true, Output: 1e6})
	c := startRecipe(t, harness.BlockUnder(t, guide, "caddyfile", "A public site"), p,
		"https://app.example", page.URL, "visitor 0.25", "visitor 100") // one browser plays all visitors
	ask := strings.NewReplacer("https://llm.example.com", c.URL, "gpt-4.1", "demo-gpt").Replace(harness.BlockUnder(t, guide, "js", "A public site"))
	run := evaluate(t, page.URL)
	if got := run(ask + `return ask("Hi.")`); got != standin.Answer {
		t.Fatalf("the page got %q", got)
	}
	run(fmt.Sprintf(`for (let round = 0; round < 10; round++) await Promise.all(Array.from({length: 6}, async () =>
		(await fetch(%q, {method: "POST", headers: {"Content-Type": "application/json"}, body: %q})).text()))`,
		c.URL+chatPath, chatBody(text(20_000), object{"stream": true})))
	wantLedgerEqualsBill(t, c, p, "chat", "site", "")
	if bill, _ := p.Total(""); bill.Price > dollars(2) || bill.Price < dollars(1) {
		t.Errorf("the site ran up %s", bill.Price)
	}
	got := run(ask + `for (;;) { const text = await ask("a".repeat(20000)); if (!text.includes("stand-in")) return text }`)
	if bill, _ := p.Total(""); !strings.HasPrefix(got, "This site has") || bill.Price > dollars(2) {
		t.Errorf("with a bill of %s, the page got %q", bill.Price, got)
	}
}

func TestTheCustomersRecipe(t *testing.T) {
	eachSDK(t, func(t *testing.T, endpoint string) {
		config, path, model := harness.BlockUnder(t, guide, "caddyfile", "Customers with monthly budgets"), chatPath, "demo-gpt"
		if endpoint == "messages" {
			proxy := harness.BlockUnder(t, guide, "caddyfile", "Anthropic")
			config = regexp.MustCompile(`(?s)reverse_proxy.*\t}`).ReplaceAllLiteralString(strings.Replace(config, "api openai", "api anthropic", 1), proxy)
			path, model = "/v1/messages", "demo-claude"
		}
		p := newProvider(t, standin.Script{})
		c := startRecipe(t, config, p)
		body := chatBody(text(400), object{"model": model, "max_tokens": 1000})
		for _, stranger := range []string{"Authorization: Bearer guess", "Authorization: acme", "X-None: 1"} {
			c.Post(path, body, stranger).Want(t, 429, "error.limit", "monthly")
		}
		for customer, calls := range map[string]int{"acme": 2, "globex": 3} {
			for range calls {
				c.Post(path, body, "Authorization: Bearer "+customer[:1]+"-secret", p.header(standin.Script{Label: customer, Dense: true, Output: 999, Cached: 100})).Want(t, 200)
			}
		}
		wantLedgerEqualsBill(t, c, p, "customers", "monthly", "")
		c.Get("/v1/budget", "Authorization: Bearer g-secret").Want(t, 200, "limits.0.allowance", "200")

		command := strings.Replace(harness.BlockUnder(t, guide, "sh", "Customers with monthly budgets"), "2027-01", time.Now().UTC().Format("2006-01"), 1)
		report := c.MustRun(strings.Fields(command)[1:]...)
		for _, customer := range []string{"acme", "globex"} {
			var spent standin.Picodollars
			for _, item := range p.Items() {
				if item.Label == customer {
					spent += (item.Price + millionth - 1) / millionth * millionth
				}
			}
			if want := strings.TrimRight(spent.String()[1:], "0"); !regexp.MustCompile(`(?m)^.*(` + customer + `.*` + want + `|` + want + `.*` + customer + `)`).MatchString(report) {
				t.Errorf("%s was billed %s, and the report is:\n%s", customer, spent, report)
			}
		}
	})
}

func TestTheChatExample(t *testing.T) {
	t.Parallel()
	harness.Program(t, "chromium", "chromium-browser", "google-chrome")
	binary, port := filepath.Join(t.TempDir(), "chat"), fmt.Sprint(harness.Port(t))
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", binary, "./examples/chat")
	example := exec.CommandContext(t.Context(), binary, "-port", port)
	build.Dir, example.Dir = harness.Root(t), harness.Root(t)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	home := t.TempDir()
	example.Env, example.Stderr = []string{"HOME=" + home, "TMPDIR=" + home}, os.Stderr
	if err := example.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = example.Wait() })
	url := "http://127.0.0.1:" + port
	harness.Eventually(t, "the page", func() bool { return harness.Send(t.Context(), http.MethodGet, url+"/v1/budget", "").Status == 200 })

	shown := evaluate(t, url)(`
		const $ = selector => document.querySelector(selector);
		await $("form").onsubmit({preventDefault() {}, submitter: $("button[value='20']")});
		return [$("#bill"), $("#answers p:not(.refused)"), $(".refused")].map(element => element.textContent).join("\n")`)
	var bill float64
	if _, err := fmt.Sscanf(shown, "$%f", &bill); err != nil || bill <= 0 || bill > 0.05 || !strings.Contains(shown, standin.Answer) || !strings.Contains(shown, `limit "daily"`) {
		t.Errorf("the page shows:\n%s", shown)
	}
}
