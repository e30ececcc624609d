package dashboard_test

import (
	"context"
	"fmt"
	"html"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/dashboard"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

type call = operatortest.Call

func dashboardOf(g *operatortest.Gateway) *dashboard.Dashboard {
	return &dashboard.Dashboard{Consult: g.Consult}
}

func get(d *dashboard.Dashboard, method, target string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	d.ServeHTTP(w, httptest.NewRequest(method, target, nil))
	return w
}

var markup = regexp.MustCompile(`(?s)<style>.*?</style>|<script>.*?</script>|<[^>]*>`)

func textOf(w *httptest.ResponseRecorder) string {
	return strings.Join(strings.Fields(html.UnescapeString(markup.ReplaceAllString(w.Body.String(), " "))), " ")
}

// wantText checks that a page has each phrase, or lacks it if it starts with "!".
func wantText(t *testing.T, w *httptest.ResponseRecorder, phrases ...string) {
	t.Helper()
	text := textOf(w)
	for _, phrase := range phrases {
		if phrase, unwanted := strings.CutPrefix(phrase, "!"); strings.Contains(text, phrase) == unwanted {
			t.Errorf("that the page has %q is %v:\n%s", phrase, unwanted, text)
		}
	}
}

func front(g *operatortest.Gateway) *httptest.ResponseRecorder {
	return get(dashboardOf(g), http.MethodGet, "/")
}

// follow opens the first link of a page whose text starts with label.
func follow(t *testing.T, g *operatortest.Gateway, page *httptest.ResponseRecorder, label string) *httptest.ResponseRecorder {
	t.Helper()
	link := regexp.MustCompile(`href="([^"]*)"[^>]*>` + regexp.QuoteMeta(label)).FindStringSubmatch(page.Body.String())
	if link == nil {
		t.Fatalf("there is no link %q in:\n%s", label, textOf(page))
	}
	return get(dashboardOf(g), http.MethodGet, "/"+html.UnescapeString(link[1]))
}

func TestANewLedgerShowsEachLimitInForce(t *testing.T) {
	g := operatortest.New(t)
	stamps := g.AddStamps()
	if err := stamps.AddFor(stamps.Limit("caller"), "10.1.0.0/16", 2*budget.One); err != nil {
		t.Fatal(err)
	}
	wantText(t, get(dashboardOf(g.Start()), http.MethodGet, "/?show_budget=stamps&show_limit=caller"), "No key was found")
	wantText(t, front(g), "Every budget is admitting requests", "The ledger is new",
		"allowance per day for each origin and size (unlisted) 3 small, 3 medium, 3 large https://app.example 20 small, 20 medium, 2 large No key in use",
		"ceiling 30 requests per hour 0 of 30 requests", "single 2 BZZ per request", "caller per day for each IP address 10.1.0.0/16 2 BZZ any other 0.5 BZZ",
		"2,000,000 tokens any other 100,000 tokens", "!unlimited")
}

func TestAFrontDoorDoesNotLookOpenWhileItsWalletDoorRefuses(t *testing.T) {
	g := operatortest.New(t)
	g.AddStamps()
	g.Start().Spend(g.Wallet, 11, call{Price: 0.01})
	wantText(t, front(g), "wallet bee refusing", "stamps swarm_stamps wallet is refusing", "pool swarm_pool admitting")
}

func TestCallersAreRankedByWhatTheySpentToday(t *testing.T) {
	g := operatortest.New(t)
	stamps := g.AddStamps()
	g.Set(operatortest.Noon.AddDate(0, 0, -1))
	g.Start().Spend(stamps, 1, call{Origin: "https://old.example", Key: "10.0.0.1", Size: "large", Price: 0.5})
	g.Set(operatortest.Noon)
	g.Spend(stamps, 3, call{Origin: "https://many.example", Key: "10.0.0.1", Size: "small", Price: 0.02})
	g.Spend(stamps, 1, call{Origin: "https://big.example", Key: "10.0.0.1", Size: "medium", Price: 0.16})
	g.Spend(stamps, 1, call{Origin: "https://many.example", Key: "10.0.0.1", Size: "medium", Price: 0.16, Outcome: budget.Refunded})
	g.Spend(g.Wallet, 1, call{Price: 0.22})
	wantText(t, front(g), "Spent today 0.22 BZZ", "Last 24 hours 0.22 BZZ", "9 Jun: 0.5 BZZ",
		"Who spent it today stamps 0.22 BZZ https://big.example 1 medium 0.16 BZZ https://many.example 3 small 0.06 BZZ wallet 0.22 BZZ Its requests have no origin or key.")
}

func TestABusyDayIsRankedFromItsTotals(t *testing.T) {
	g := operatortest.New(t)
	g.API.Limits[0].Reveal = true
	g.Start().Spend(g.API, 1, call{Key: "early", Price: 5000})
	g.Spend(g.API, 2500, call{Key: "busy", Price: 1})
	wantText(t, front(g), "api 7,500 tokens early 5,000 tokens busy 2,500 tokens")
}

func TestRefusedCallersAreShownAndAreNoTrouble(t *testing.T) {
	g := operatortest.New(t)
	stamps := g.AddStamps()
	g.Allow("https://xn--bcher-kva.example", "", 0)
	g.Allow("(unlisted)", "large", 0)
	g.Start().Spend(g.Pool, 2, call{Origin: "https://xn--bcher-kva.example", Size: "medium"})
	g.Spend(g.Pool, 3, call{Size: "large"})
	g.Spend(g.Pool, 1, call{Size: "small"})
	g.Spend(stamps, 2, call{Key: "10.0.0.1", Size: "small", Price: 0.3})
	page := front(g)
	wantText(t, page, "Every budget is admitting requests",
		"(no origin) 3 large, by pool / allowance", "https://bücher.example (xn--bcher-kva.example) 2 medium, by pool / allowance",
		"0.3 of 0.5 BZZ refusing until 00:00 UTC, in 12 hours", "!runs out", "pool 1 request (no origin) 1 small 1 request", "pool (no origin) small 1 kept", "!1 requests")
	if regexp.MustCompile(`class="[^"]*(trouble|warning)`).MatchString(page.Body.String()) {
		t.Error("the page is coloured, though only single callers were refused")
	}
	wantText(t, get(dashboardOf(g), http.MethodGet, "/?find=bücher"), "(xn--bcher-kva.example)|small 0 of 0 requests")
}

func TestEveryKeyCanBePagedToAndFoundAndOpened(t *testing.T) {
	g := operatortest.New(t)
	g.Pool.Limits[1].Amount = budget.Unlimited
	for i := range 40 {
		g.Allow(fmt.Sprintf("https://site%d.example", i), "", 1)
	}
	g.Start()
	for i := range 15 {
		g.Spend(g.Pool, 1, call{Origin: fmt.Sprintf("https://site%d.example", i), Size: "small"})
	}
	seen := map[string]int{}
	for page := follow(t, g, front(g), "15 keys in use, 15 out of room"); ; page = follow(t, g, page, "More keys") {
		for _, key := range regexp.MustCompile(`https://site\S+`).FindAllString(textOf(page), -1) {
			seen[key]++
		}
		if !strings.Contains(textOf(page), "More keys") {
			break
		}
	}
	if len(seen) != 120 || slices.Max(slices.Collect(maps.Values(seen))) != 1 {
		t.Errorf("the pages have %d of 120 keys: %v", len(seen), seen)
	}

	g.Spend(g.API, 30, call{Key: "Bearer it's secret", Price: 2})
	g.Spend(g.API, 1, call{Key: "another", Price: 777})
	hash := must(g.Store.Hasher(t.Context())).Hash("bearer it's secret")
	found := get(dashboardOf(g), http.MethodGet, "/?view=budgets&find="+url.QueryEscape("BEARER it's secret"))
	wantText(t, found, hash+" 60 of 100,000 tokens", "!777")
	key := follow(t, g, found, hash)
	wantText(t, key, "caddy budget set api tokens "+hash+" 0", "caddy budget grant api tokens "+hash+" 100000", "10 Jun: 60 tokens", "!777", "!secret")
	if older := follow(t, g, key, "Older entries"); strings.Count(textOf(older), "2 tokens kept") != 5 || !strings.Contains(older.Body.String(), "view=budgets") {
		t.Errorf("the second page of 30 entries is:\n%s", textOf(older))
	}
	wantText(t, follow(t, g, get(dashboardOf(g), http.MethodGet, "/?find=site7."), "https://site7.example|small"),
		"1 of 1 request used up", "caddy budget grant pool allowance 'https://site7.example|small' 1")
	wantText(t, get(dashboardOf(g), http.MethodGet, "/?find=nobody"), "No key was found")
	wantText(t, get(dashboardOf(g), http.MethodGet, "/?show_budget=gone"), "there is no budget")
}

func TestABatchIDIsNeverShownWhole(t *testing.T) {
	id := strings.Repeat("5e", 32)
	g := operatortest.New(t)
	stamps := g.AddStamps()
	g.Fund(10, 1)
	g.Start().GoAround(1, id)
	g.Spend(stamps, 1, call{Key: "10.0.0.1", Size: "small", Price: 0.1, Details: budget.Details{{Name: "batch_id", Value: id}, {Name: "tx_hash", Value: "0x" + id}}})
	for _, page := range []*httptest.ResponseRecorder{front(g), follow(t, g, front(g), "h:")} {
		if wantText(t, page, "batch id 5e5e5e5e… · tx hash 0x5e5e5e5e…"); strings.Contains(page.Body.String(), id[:10]) {
			t.Error("the page has more of the id than its start")
		}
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
	page := get(dashboardOf(g), http.MethodGet, "/any/path?view=budgets")
	wantText(t, page, "Last 24 hours 2.5 BZZ 4 refused", "Last 30 days 5 BZZ 8 refused",
		"13:00: 1.25 BZZ, 2 refused", "12 May: 1.25 BZZ", "9 Jun: 2.5 BZZ, 4 refused")
	if link := `href="?plot=requests&amp;view=budgets"`; !strings.Contains(page.Body.String(), link) {
		t.Errorf("no link keeps the rest of the query: want %s", link)
	}
	wantText(t, follow(t, g, page, "requests"), "Last 24 hours 2 requests 4 refused")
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

// emptyStore answers what a config without budgets asks.
type emptyStore struct{ budget.Store }

func (emptyStore) Hasher(context.Context) (*budget.Hasher, error) { return nil, nil }
func (emptyStore) Summary(context.Context, []*budget.Limit) (budget.Summary, error) {
	return budget.Summary{}, nil
}
func (emptyStore) SetAmounts(context.Context, []*budget.Limit) ([]map[string]budget.Amount, error) {
	return nil, nil
}
func (emptyStore) Journal(context.Context, budget.JournalQuery) ([]budget.Entry, string, error) {
	return nil, "", nil
}

func TestViewersShareAPageOnlyIfItIsCostly(t *testing.T) {
	for cost, want := range map[time.Duration]int{time.Millisecond: 20, time.Second: 3} {
		synctest.Test(t, func(t *testing.T) {
			loads := 0
			d := &dashboard.Dashboard{Consult: func(ask func(*operator.Console, budget.Store) error) error {
				loads++
				time.Sleep(cost)
				return ask(operator.NewConsole(nil, operator.Options{Now: time.Now}), emptyStore{})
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
