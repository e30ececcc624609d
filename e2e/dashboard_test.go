//go:build unix

package e2e

import (
	"context"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

// dashboardLogin lets in "operator" with the password "hunter2".
const dashboardLogin = "basic_auth /ops/* {\noperator $2a$04$nOCYB3/g28cjkhnv8nMIKO0Lo/5huaLReusOeTMnONtvcmm8C0Epq\n}\n"

// tab is a browser's tab.
type tab struct {
	t       *testing.T
	browser context.Context
}

func openTab(t *testing.T, url string, width int64) tab {
	b := tab{t, harness.Browser(t)}
	b.do(chromedp.EmulateViewport(width, 700), chromedp.Navigate(url))
	return b
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	if err := chromedp.Do(b.browser, steps...); err != nil {
		b.t.Fatal(err)
	}
}

// evaluate returns the value of a script as text.
func (b tab) evaluate(script string) string {
	b.t.Helper()
	value, err := chromedp.Run(b.browser, chromedp.Evaluate[string]("String("+script+")"))
	if err != nil {
		b.t.Fatalf("%s: %v", script, err)
	}
	return value
}

func (b tab) want(claims ...string) {
	b.t.Helper()
	for _, claim := range claims {
		if b.evaluate(claim) != "true" {
			b.t.Errorf("this is false: %s", claim)
		}
	}
}

func (b tab) text(selector string) string {
	b.t.Helper()
	return strings.Join(strings.Fields(b.evaluate("document.querySelector('"+selector+"')?.innerText")), " ")
}

// await waits until a part of the page has text. It has the page refresh as it does when its tab is shown again.
func (b tab) await(selector, text string) {
	b.t.Helper()
	harness.Eventually(b.t, selector+" has "+text, func() bool {
		if strings.Contains(b.text(selector), text) {
			return true
		}
		b.evaluate(`document.dispatchEvent(new Event("visibilitychange"))`)
		time.Sleep(300 * time.Millisecond)
		return false
	})
}

// wantState waits for a headline, and checks that the rest of the page and its tab agree with it.
func (b tab) wantState(level, headline string) {
	b.t.Helper()
	b.await("#headline", headline)
	b.want(`document.getElementById("status").className == "status `+level+`"`, `document.documentElement.scrollWidth <= innerWidth`,
		`document.title.startsWith("Every budget") == `+fmt.Sprint(level == "ok"),
		`document.getElementById("icon").href.includes("c22a30") == `+fmt.Sprint(level == "trouble"))
}

// click returns a click of the mouse in the middle of something.
func (b tab) click(selector string) chromedp.Action[chromedp.Void] {
	b.t.Helper()
	var x, y float64
	middle := b.evaluate(`(box => [box.x + box.width / 2, box.y + box.height / 2].join(" "))(document.querySelector('` + selector + `').getClientRects()[0])`)
	if _, err := fmt.Sscan(middle, &x, &y); err != nil {
		b.t.Fatal(err)
	}
	return chromedp.MouseClickXY(x, y)
}

// follow clicks on something that loads another page.
func (b tab) follow(selector string) {
	b.t.Helper()
	if _, err := chromedp.RunResponse(b.browser, b.click(selector)); err != nil {
		b.t.Fatal(err)
	}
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
	wantWords(t, refusal.Body, "basic_auth", "budget_dashboard open", "width=device-width")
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

const allWell = "Every budget is admitting requests"

func TestTheDashboardNeverLooksHealthyWhenItIsNot(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		width int64
		fleet bool
	}{"desktop": {1280, false}, "phone": {320, false}, "fleet": {1280, true}} {
		t.Run(name, func(t *testing.T) {
			pool, store, gateways := harness.NewPool(t), "", 1
			if c.fleet {
				store, gateways = fleetStore(valkeytest.Start(t).URL()), 2
			}
			fleet := fleetStart(t, gateways, harness.Site(`
				budget_dashboard /page open
				budget pool {
					api swarm_pool
					allowance `+appOrigin+` 20
					allowance unlisted 0
					ceiling 4
				}
				reverse_proxy `+pool.Addr, store))
			watched, other := fleet[0], fleet[gateways-1]
			page := openTab(t, watched.URL+"/page", c.width)
			page.wantState("ok", allWell)
			wantWords(t, page.text("#limits"), "https://app.example 20 small, 20 medium, 20 large", "ceiling 4 requests per hour")

			page.evaluate(`getSelection().selectAllChildren(document.getElementById("limits"))`)
			wantRoom(t, 4, acquiring(other, appOrigin, "small"))
			page.wantState("trouble", `Limit "ceiling" of pool is refusing`)
			page.want(`getSelection().toString().includes("ceiling")`, `document.getElementById("limits").className == "held"`)
			page.evaluate(`getSelection().removeAllRanges()`)
			page.await("#limits", "refusing until")
			wantWords(t, page.text("#spenders"), "https://app.example 4 small 4 requests")

			other.MustRun("budget", "grant", "pool", "ceiling", "100")
			page.wantState("ok", allWell)

			other.MustRun("budget", "pause", "pool")
			page.wantState("trouble", "Budget pool is paused")
			other.MustRun("budget", "resume", "pool")
			page.wantState("ok", allWell)

			pool.Behave(harness.Behaviour{Drop: true})
			repeat(t, 3, 502, func(int) harness.Response { return watched.Acquire(appOrigin, "small") })
			page.wantState("trouble", "The upstream of pool is failing")
			pool.Behave(harness.Behaviour{})
			watched.Acquire(appOrigin, "small").Want(t, 200)
			page.wantState("ok", allWell)

			// This time the page has to notice by itself, while text is selected.
			page.evaluate(`getSelection().selectAllChildren(document.body)`)
			watched.Kill()
			harness.Eventually(t, "the page says that it is out of date", func() bool { return strings.Contains(page.text("#stale"), "out of date") })
			page.wantState("trouble", "The present state is not known")
			wantNoWords(t, page.text("body"), "admitting")
			watched.Start()
			page.wantState("ok", allWell)
			page.want(`document.getElementById("stale").textContent == ""`)
		})
	}
}

func TestTheOperatorSeesThatBeeOrThePoolIsDownOrThatNothingIsAdmitted(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	for headline, c := range map[string]struct {
		config string
		path   string
		status int
		metric string
	}{
		"Budget b cannot find out prices": {"api swarm_stamps " + harness.Addr(t) + "\nlimit daily 2 BZZ per day\n}\nreverse_proxy " + pool.Addr, harness.BuyPath, 503, "failing"},
		"The upstream of b is failing":    {"api swarm_pool\n}\nreverse_proxy " + harness.Addr(t), harness.AcquirePath, 502, "failing"},
		"of b admits nothing":             {"api swarm_pool\nceiling 0\n}\nreverse_proxy " + pool.Addr, harness.AcquirePath, 429, "refusing"},
	} {
		gateway := harness.Start(t, harness.Site("budget_dashboard /page open\nbudget b {\n"+c.config))
		repeat(t, 3, c.status, func(int) harness.Response { return gateway.Post(c.path, "{}") })
		wantWords(t, gateway.Get("/page").Body, headline+" · Budgets</title>", `class="status trouble"`)
		wantWords(t, operatorJSON(gateway, "status").Want(t, 200, "level", "trouble").Field("headline"), headline)
		if got := gateway.Metrics().Sum("caddy_budget_" + c.metric); got != 1 {
			t.Errorf("%s, but caddy_budget_%s is %v", headline, c.metric, got)
		}
	}
}

func TestAKeyIsFoundAndSteeredFromTheDashboard(t *testing.T) {
	t.Parallel()
	const markup = `<img src=x onerror="window.broken=1"></td><script>window.broken=1</script>{env.HOME}`
	const shop = "https://xn--bcher-kva.example"
	pool := harness.NewPool(t)
	c := harness.Start(t, harness.Site(dashboardLogin+`
		@page {
			path /ops/page
			query view=budgets
		}
		budget_dashboard @page
		budget pool {
			api swarm_pool
			allowance https://bücher.example 2
			allowance unlisted 0
		}
		budget /search api {
			limit caller 1000 per month {
				by {http.request.header.X-Key}
				reveal
			}
		}
		respond /search ok
		reverse_proxy `+pool.Addr))
	acquire := acquiring(c, shop, "small")
	wantRoom(t, 2, acquire)
	repeat(t, 7, 429, func(int) harness.Response { return c.Acquire("https://partner.example", "small") })
	c.Get("/search", "X-Key: "+markup).Want(t, 200)

	page := openTab(t, "http://operator:hunter2@"+c.Addr+"/ops/page?view=budgets", 1280)
	page.wantState("ok", allWell)
	wantWords(t, page.text("#refused"), "https://partner.example unlisted 7 small, by pool / allowance")
	for _, part := range []string{"#spenders", "#limits", "#journal"} {
		wantWords(t, page.text(part), markup, "https://bücher.example (xn--bcher-kva.example)")
	}
	page.want(`!window.broken && document.images.length == 0 && document.scripts.length == 1`,
		`performance.getEntriesByType("resource").every((r) => r.name.includes(location.host + location.pathname))`)
	c.MustRun("budget", "grant", "pool", "allowance", page.text(`#budget-pool .meter .key`), "1")
	wantRoom(t, 1, acquire)

	page.do(page.click("input[name=find]"), chromedp.KeyEvent("bücher.example"))
	page.follow("form button")
	page.follow(".meter a")
	wantWords(t, page.text("#standing"), "3 of 3 requests", "refusing until")
	page.do(page.click(".command button"))
	page.want(`document.querySelector(".command button").textContent == "Copied"`)
	docsRun(t, c, page.text(".command code"))
	wantRoom(t, 3, acquire)
	docsRun(t, c, page.text(".command:nth-of-type(2) code"))
	page.await("#standing", "blocked")
	acquire().Want(t, 429, "detail.allowance", "0")
}

func TestARefreshKeepsTheReadersPlace(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site("budget_dashboard /page open\nbudget api {\nlimit each 5 per day {\nby {header.Key}\n}\nceiling 19\n}\nrespond ok"))
	repeat(t, 10, 200, func(i int) harness.Response { return c.Get("/", fmt.Sprint("Key: ", i%2)) })
	page := openTab(t, c.URL+"/page", 320)
	page.evaluate(`document.getElementById("day-summary").focus()`)
	page.do(chromedp.KeyEvent(kb.Enter))
	const place = `Math.round(document.getElementById("limit-api/ceiling").getBoundingClientRect().top / 3)`
	page.evaluate(`scrollBy(0, document.getElementById("limit-api/ceiling").getBoundingClientRect().top - 21)`)
	before, scrolled := page.evaluate(place), page.evaluate("scrollY")
	harness.Parallel(10, func(i int) harness.Response { return c.Get("/", fmt.Sprint("Key: new", i)) })
	page.wantState("trouble", "is refusing")
	page.want(place+" == "+before, "scrollY > 100 + "+scrolled,
		`document.activeElement.id == "day-summary" && document.getElementById("day-figures").open`)
}
