package e2e

import (
	"context"
	"encoding/base64"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// dashboardLogin lets in "operator" with the password "hunter2".
const dashboardLogin = "basic_auth /ops/* {\noperator $2a$04$nOCYB3/g28cjkhnv8nMIKO0Lo/5huaLReusOeTMnONtvcmm8C0Epq\n}\n"

func dashboardEvaluate[T any](t *testing.T, browser context.Context, script string) T {
	t.Helper()
	value, err := chromedp.Run(browser, chromedp.Evaluate[T](script))
	if err != nil {
		t.Fatalf("%s: %v", script, err)
	}
	return value
}

func dashboardText(t *testing.T, browser context.Context, selector string) string {
	t.Helper()
	return strings.Join(strings.Fields(dashboardEvaluate[string](t, browser, "document.querySelector('"+selector+"').innerText")), " ")
}

func TestTheDashboardNeedsAUserUnlessItIsOpen(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site(dashboardLogin+`
		budget_dashboard /ops/budgets
		budget_dashboard /forgotten
		@asked query view=budgets
		budget_dashboard @asked open
		handle_path /inner/* {
			budget_dashboard open
		}
		budget /api* closed {
			ceiling 0
		}`))
	login := func(password string) string {
		return "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte("operator:"+password))
	}
	c.Get("/ops/budgets").Want(t, 401)
	c.Get("/ops/budgets", login("wrong")).Want(t, 401)
	refusal := c.Get("/forgotten", login("hunter2")).Want(t, 403)
	wantWords(t, refusal.Body, "basic_auth", "budget_dashboard open")
	wantNoWords(t, refusal.Body, "closed")
	// The last is also under the budget, which must not lock the operator out.
	for _, page := range []harness.Response{c.Get("/ops/budgets", login("hunter2")), c.Get("/inner/a/b"), c.Get("/api?view=budgets")} {
		wantWords(t, page.Want(t, 200).Body, `data-budget="closed"`)
	}
	for _, line := range []string{"budget_dashboard opne", "budget_dashboard open /page", "budget_dashboard {\nopen\n}"} {
		if err := c.Validate(harness.Site(line)); err == nil || !strings.Contains(err.Error(), "[<matcher>] [open]") || !strings.Contains(err.Error(), "Caddyfile:") {
			t.Errorf("%s: %v", line, err)
		}
	}
}

func TestTheDashboardShowsLiveDataInABrowser(t *testing.T) {
	t.Parallel()
	const markup = `<img src=x onerror="window.broken=1"></td><script>window.broken=1</script>{env.HOME}`
	browser, pool := harness.Browser(t), harness.NewPool(t)
	c := harness.Start(t, harness.Site(dashboardLogin+`
		budget_dashboard /ops/budgets
		budget pool {
			api swarm_pool
			allowance `+appOrigin+` 20
			allowance unlisted 0
			ceiling 4
		}
		budget /search api {
			limit caller 1000 per month {
				by {http.request.header.X-Key}
				reveal
			}
		}
		respond /search ok
		reverse_proxy `+pool.Addr))
	repeat(t, 3, 200, func(int) harness.Response { return c.Acquire(appOrigin, "small") })
	repeat(t, 7, 429, func(int) harness.Response { return c.Acquire("https://partner.example", "small") })
	c.Get("/search", "X-Key: "+markup).Want(t, 200)

	do := func(steps ...chromedp.Action[chromedp.Void]) {
		t.Helper()
		if err := chromedp.Do(browser, steps...); err != nil {
			t.Fatal(err)
		}
	}
	await := func(selector, text string) {
		t.Helper()
		harness.Eventually(t, selector+" has "+text, func() bool { return strings.Contains(dashboardText(t, browser, selector), text) })
	}
	do(chromedp.Navigate("http://operator:hunter2@" + c.Addr + "/ops/budgets?plot=api"))
	wantWords(t, dashboardText(t, browser, `[data-budget="pool"]`), "https://app.example · small 3 of 20", "3 of 4", "resets in")
	wantWords(t, dashboardText(t, browser, "#callers"), "https://partner.example unlisted pool 0 7", "https://app.example pool 3", markup)
	wantWords(t, dashboardText(t, browser, "#journal"), "pool https://app.example small 1 kept 200", markup)
	wantWords(t, dashboardText(t, browser, `[data-budget="api"]`), markup+" 1 of 1,000")

	// By keyboard alone: past the checkbox and "api" to "pool", and on to the figures.
	do(chromedp.KeyEvent(kb.Tab + kb.Tab + kb.Tab + kb.Enter))
	await("#day", "3 requests spent 7 refused")
	do(chromedp.KeyEvent(kb.Tab + kb.Enter))
	wantRoom(t, 1, acquiring(c, appOrigin, "small"))
	await(".summary", "pool / ceiling is refusing")
	for _, claim := range []string{
		`document.activeElement.id == "day-summary" && document.getElementById("day-figures").open`,
		`document.title.startsWith("Refusing")`,
		`document.querySelector("#day g:last-of-type .spent").getBBox().height + document.querySelector("#day g:nth-last-of-type(2) .spent").getBBox().height > 50`,
		`!window.broken && document.images.length == 0 && document.scripts.length == 1`,
		`performance.getEntriesByType("resource").every((r) => r.name.includes(location.host + location.pathname))`,
	} {
		if !dashboardEvaluate[bool](t, browser, claim) {
			t.Errorf("after a refresh, this is false: %s", claim)
		}
	}
	c.Kill()
	await("#stale", "out of date")
}
