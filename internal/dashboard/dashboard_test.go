package dashboard_test

import (
	"context"
	"html"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/dashboard"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

type call = operatortest.Call

func dashboardOf(g *operatortest.Gateway) *dashboard.Dashboard {
	return &dashboard.Dashboard{Load: func(ctx context.Context) (*operator.Overview, error) {
		return g.Overview(ctx, g.Store, g.Now(), map[string]map[string]int64{"pool": {"https://partner.example": 41}})
	}}
}

func get(d *dashboard.Dashboard, method, target string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	d.ServeHTTP(w, httptest.NewRequest(method, target, nil))
	return w
}

var markup = regexp.MustCompile(`(?s)<style>.*?</style>|<script>.*?</script>|<[^>]*>`)

func wantText(t *testing.T, w *httptest.ResponseRecorder, phrases ...string) {
	t.Helper()
	text := strings.Join(strings.Fields(html.UnescapeString(markup.ReplaceAllString(w.Body.String(), " "))), " ")
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("the page lacks %q:\n%s", phrase, text)
		}
	}
}

func TestSummarySaysWhatIsWrong(t *testing.T) {
	app := call{Origin: "https://app.example", Size: "large"}
	for name, c := range map[string]struct {
		play func(g *operatortest.Gateway)
		want []string
	}{
		"a new ledger": {func(*operatortest.Gateway) {}, []string{"Nothing is refusing", "The journal is empty", "At most 2 BZZ for one request"}},
		"a shared limit refuses": {
			func(g *operatortest.Gateway) { g.Spend(g.Wallet, 11, call{Price: 0.01}) },
			[]string{"Refusing requests in wallet", "wallet / ceiling is refusing; room returns in 61 min.", "10 of 10", "0.1 of 5 BZZ"},
		},
		"a purchase is too large": {
			func(g *operatortest.Gateway) { g.Spend(g.Wallet, 1, call{Price: 3}) },
			[]string{"Refusing requests in wallet", "wallet / single is refusing: it has admitted nothing since"},
		},
		"an allowance is used up": {
			func(g *operatortest.Gateway) { g.Spend(g.Pool, 2, app) },
			[]string{"Nothing is refusing", "pool / allowance is used up for 1 key.", "used up resets in 12 h"},
		},
		"an allowance refuses": {
			func(g *operatortest.Gateway) { g.Spend(g.Pool, 5, app) },
			[]string{"Refusing requests in pool", "used up for 1 key, with 3 refusals since 11:00 UTC"},
		},
		"a key has no room for a cost": {
			func(g *operatortest.Gateway) { g.Spend(g.API, 2, call{Key: "k", Price: 200_000}) },
			[]string{"Some requests were refused since 11:00 UTC", "api / tokens has had 2 refusals"},
		},
		"a shadow limit would refuse": {
			func(g *operatortest.Gateway) {
				g.Wallet.Limits[0].Shadow = true
				g.Spend(g.Wallet, 12, call{Price: 0.01})
			},
			[]string{"Nothing is refusing", "wallet / ceiling is in shadow, and would be refusing"},
		},
		"money goes fast": {
			func(g *operatortest.Gateway) { g.Spend(g.Wallet, 5, call{Price: 0.2}) },
			[]string{"Nothing is refusing", "wallet / daily runs out in 4 h at this pace."},
		},
		"a budget is paused": {
			func(g *operatortest.Gateway) { must(g.SetPaused(t.Context(), g.Store, "api", false, true)) },
			[]string{"Refusing requests in api", "api is paused"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			g := operatortest.New(t).Start()
			c.play(g)
			wantText(t, get(dashboardOf(g), http.MethodGet, "/"), c.want...)
		})
	}
}

func TestPlotsPutEachHourInItsBar(t *testing.T) {
	g := operatortest.New(t)
	g.Set(operatortest.Noon.AddDate(0, 0, -31))
	g.Start()
	for _, ago := range []time.Duration{30 * 24, 29 * 24, 24, 23, 0} {
		g.Set(operatortest.Noon.Add(-ago * time.Hour))
		g.Spend(g.Wallet, 1, call{Price: 1.25})
		g.Spend(g.Wallet, 2, call{Price: 6})
	}
	page := get(dashboardOf(g), http.MethodGet, "/any/path?view=budgets&plot=wallet+/+daily")
	wantText(t, page, "Last 24 hours 2.5 BZZ spent 4 refused", "Last 30 days 5 BZZ spent 8 refused",
		"13:00: 1.25 BZZ spent, 2 refused", "12 May: 1.25 BZZ spent", "9 Jun: 2.5 BZZ spent, 4 refused")
	if link := `href="?plot=pool&amp;view=budgets"`; !strings.Contains(page.Body.String(), link) {
		t.Errorf("no link keeps the rest of the query: want %s", link)
	}
	wantText(t, get(dashboardOf(g), http.MethodGet, "/?plot=wallet"), "Last 24 hours 2 requests spent 4 refused")
}

func TestPageSaysThatTheLedgerIsDown(t *testing.T) {
	g := operatortest.New(t).Start()
	g.Store.Close()
	page := get(dashboardOf(g), http.MethodGet, "/")
	wantText(t, page, "The ledger is unavailable")
	if page.Code != http.StatusServiceUnavailable {
		t.Errorf("status %d", page.Code)
	}
}

func TestPageIsReadOnly(t *testing.T) {
	if page := get(new(dashboard.Dashboard), http.MethodPost, "/"); page.Code != http.StatusMethodNotAllowed {
		t.Errorf("status %d", page.Code)
	}
}

func TestViewersShareAnOverviewOnlyIfItIsCostly(t *testing.T) {
	for cost, want := range map[time.Duration]int{time.Millisecond: 20, time.Second: 3} {
		synctest.Test(t, func(t *testing.T) {
			loads := 0
			d := &dashboard.Dashboard{Load: func(context.Context) (*operator.Overview, error) {
				loads++
				time.Sleep(cost)
				return &operator.Overview{}, nil
			}}
			for range 20 {
				get(d, http.MethodGet, "/")
				time.Sleep(time.Second)
			}
			if loads != want {
				t.Errorf("20 views at %v each loaded %d times, want %d", cost, loads, want)
			}
		})
	}
}
