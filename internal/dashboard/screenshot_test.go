package dashboard_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

var screenshots = flag.String("screenshots", "", "a directory for pictures of the page; docs/dashboard.png is the top of desktop.png in fewer colours")

// busyMonth plays invented traffic that ends with a pool buying in a loop.
func busyMonth(t *testing.T, days int) *operatortest.Gateway {
	g := operatortest.New(t)
	stamps := g.AddStamps()
	g.Fund(41.7, 2.31)
	g.Allow("https://app.example", "small", 80)
	g.Allow("https://*.preview.example", "", 25)
	chat := g.API
	chat.Name, chat.API = "chat", "openai"
	chat.Limits = []*budget.Limit{
		{Name: "team", Amount: 100 * budget.One, Unit: "USD", Priced: true, Window: chat.Limits[0].Window, By: []budget.Dimension{"{http.request.header.X-Team}"}, Reveal: true},
		{Name: "everyone", Amount: 500 * budget.One, Unit: "USD", Priced: true, Window: chat.Limits[0].Window},
	}
	g.Set(operatortest.Noon.AddDate(0, 0, -days))
	g.Start()
	random := rand.New(rand.NewPCG(1, 2))
	batch := func() string { return fmt.Sprintf("%016x%048x", random.Uint64(), 0) }
	buy := func(n int, price float64) {
		for range n {
			g.Spend(g.Wallet, 1, call{Price: price, Details: budget.Details{{Name: "operation", Value: "buy"}, {Name: "batch_id", Value: batch()}}})
		}
	}
	for ; g.Now().Before(operatortest.Noon.Add(3 * time.Hour)); g.Set(g.Now().Add(time.Hour)) {
		busy := 2 + (12-max(g.Now().Hour()-14, 14-g.Now().Hour()))/3 + g.Now().Day()%4
		g.Spend(g.Pool, random.IntN(busy+2), call{Origin: "https://app.example", Size: "small"})
		g.Spend(g.Pool, random.IntN(2), call{Origin: "https://pr-42.preview.example", Size: "small"})
		g.Spend(g.Pool, random.IntN(9)/8*random.IntN(6), call{Origin: "https://partner.example", Size: "small"})
		buy(random.IntN(3), 0.045)
		buy(g.Spend(stamps, random.IntN(5)/4, call{Origin: "https://studio.example", Key: "203.0.113.7", Size: "medium", Price: 0.18}), 0.18)
		g.Spend(chat, 1, call{Key: []string{"search", "docs", "docs", "support"}[random.IntN(4)], Price: float64(random.IntN(90)) / 100})
	}
	g.Set(g.Now().Add(2 * time.Minute))
	buy(24, 0.27)
	for _, c := range []call{{Size: "small", Outcome: budget.Refunded}, {Size: "large"}, {Size: "small", Outcome: budget.Uncertain}, {Size: "small"}} {
		g.Set(g.Now().Add(197 * time.Second))
		c.Origin = "https://app.example"
		g.Spend(g.Pool, 1, c)
	}
	g.Spend(g.Pool, 41, call{Origin: "https://partner.example", Size: "small"})
	g.Spend(g.Pool, 4, call{Origin: "https://app.example", Size: "large"})
	must(g.Grant(t.Context(), g.Store, operator.Target{Budget: "pool", Limit: "allowance", Key: "unlisted|small"}, "2", ""))
	g.GoAround(0.36, batch())
	return g
}

func TestEveryPageFitsDesktopAndPhoneInLightAndDark(t *testing.T) {
	days := 1
	if *screenshots != "" {
		days = operator.Days
	}
	g := busyMonth(t, days)
	address := harness.Serve(t, dashboardOf(g).ServeHTTP)
	browser := harness.Browser(t)
	const light, dark = "rgb(244, 245, 247)", "rgb(15, 19, 25)"
	const key = "show_budget=pool&show_limit=allowance&show_key=https://app.example|small"
	for _, screen := range []struct {
		name, query, background string
		width                   int64
	}{
		{"desktop", "", light, 1280}, {"desktop-dark", "show_budget=pool", dark, 1280}, {"desktop-keys", "find=", light, 1280}, {"desktop-key", key, light, 1280},
		{"phone", "", light, 320}, {"phone-dark", "", dark, 390}, {"phone-keys", "find=", light, 320}, {"phone-key", key, light, 320},
	} {
		if screen.name == "phone" {
			long := strings.Repeat("w", 60)
			g.Spend(g.Pool, 9, call{Origin: "https://" + long + "." + long + ".example", Size: "medium"})
			g.Spend(g.API, 1, call{Key: long + long, Price: 12.345678})
		}
		must(chromedp.Call(browser, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: map[string]string{light: "light", dark: "dark"}[screen.background]}},
		}))
		must(chromedp.RunResponse(browser, chromedp.EmulateViewport(screen.width, 800), chromedp.Navigate("http://"+address+"/?"+screen.query)))
		width := must(chromedp.Run(browser, chromedp.Evaluate[int64]("document.documentElement.scrollWidth")))
		background := must(chromedp.Run(browser, chromedp.Evaluate[string]("getComputedStyle(document.body).backgroundColor")))
		if width > screen.width || background != screen.background {
			t.Errorf("%s: the page is %d wide on %s, want %d on %s", screen.name, width, background, screen.width, screen.background)
		}
		if must(chromedp.Run(browser, chromedp.Evaluate[bool](labelsCollide))) {
			t.Errorf("%s: the labels of an axis collide", screen.name)
		}
		if *screenshots != "" {
			picture := must(chromedp.Run(browser, chromedp.FullScreenshot(100)))
			if err := os.WriteFile(filepath.Join(*screenshots, screen.name+".png"), picture, 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
}

const labelsCollide = `[...document.querySelectorAll(".ticks")].some((axis) => [...axis.children]
	.map((label) => label.getBoundingClientRect()).filter((box) => box.width).some((box, i, all) => i && box.left < all[i - 1].right + 4))`

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
