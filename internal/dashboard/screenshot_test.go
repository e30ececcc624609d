package dashboard_test

import (
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

var screenshots = flag.String("screenshots", "", "a directory for pictures of the page; docs/dashboard.png is desktop.png in fewer colours")

// busyMonth plays invented traffic that ends with a pool buying in a loop.
func busyMonth(t *testing.T, days int) *operatortest.Gateway {
	g := operatortest.New(t)
	g.Allow("https://app.example", "small", 80)
	g.Allow("https://*.preview.example", "", 25)
	g.API.Limits[0].Reveal = true
	g.Set(operatortest.Noon.AddDate(0, 0, -days))
	g.Start()
	random := rand.New(rand.NewPCG(1, 2))
	for ; g.Now().Before(operatortest.Noon.Add(3 * time.Hour)); g.Set(g.Now().Add(time.Hour)) {
		busy := 2 + (12-max(g.Now().Hour()-14, 14-g.Now().Hour()))/3 + g.Now().Day()%4
		g.Spend(g.Pool, random.IntN(busy+2), call{Origin: "https://app.example", Size: "small"})
		g.Spend(g.Pool, random.IntN(2), call{Origin: "https://pr-42.preview.example", Size: "small"})
		g.Spend(g.Pool, random.IntN(9)/8*random.IntN(6), call{Origin: "https://partner.example", Size: "small"})
		g.Spend(g.Wallet, random.IntN(3), call{Price: 0.045})
		g.Spend(g.API, 1, call{Key: []string{"team-search", "team-docs", "team-docs", "Bearer gold"}[random.IntN(4)], Price: float64(random.IntN(900))})
	}
	g.Set(g.Now().Add(2 * time.Minute))
	g.Spend(g.Wallet, 24, call{Price: 0.27})
	for _, c := range []call{{Size: "small", Outcome: budget.Refunded}, {Size: "large"}, {Size: "small", Outcome: budget.Uncertain}, {Size: "small"}} {
		g.Set(g.Now().Add(197 * time.Second))
		c.Origin = "https://app.example"
		g.Spend(g.Pool, 1, c)
	}
	if _, err := g.Grant(t.Context(), g.Store, operator.Target{Budget: "pool", Limit: "allowance", Key: "unlisted|small"}, 2*budget.One); err != nil {
		t.Fatal(err)
	}
	g.Spend(g.Pool, 1, call{Origin: "https://partner.example", Size: "small"})
	return g
}

func TestPageFitsDesktopAndPhoneInLightAndDark(t *testing.T) {
	days := 1
	if *screenshots != "" {
		days = operator.Days
	}
	address := harness.Serve(t, dashboardOf(busyMonth(t, days)).ServeHTTP)
	browser := harness.Browser(t)
	for _, screen := range []struct {
		name, scheme, background string
		width                    int64
	}{
		{"desktop", "light", "rgb(244, 245, 247)", 1280},
		{"desktop-dark", "dark", "rgb(15, 19, 25)", 1280},
		{"phone", "light", "rgb(244, 245, 247)", 320},
		{"phone-dark", "dark", "rgb(15, 19, 25)", 390},
	} {
		must(chromedp.Call(browser, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: screen.scheme}},
		}))
		must(chromedp.RunResponse(browser, chromedp.EmulateViewport(screen.width, 800), chromedp.Navigate("http://"+address+"/?plot=pool")))
		width := must(chromedp.Run(browser, chromedp.Evaluate[int64]("document.documentElement.scrollWidth")))
		background := must(chromedp.Run(browser, chromedp.Evaluate[string]("getComputedStyle(document.body).backgroundColor")))
		if width > screen.width || background != screen.background {
			t.Errorf("%s: the page is %d wide on %s, want %d on %s", screen.name, width, background, screen.width, screen.background)
		}
		if *screenshots != "" {
			picture := must(chromedp.Run(browser, chromedp.FullScreenshot(100)))
			if err := os.WriteFile(filepath.Join(*screenshots, screen.name+".png"), picture, 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
