package operator_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

type call = operatortest.Call

var app = call{Origin: "https://app.example", Size: "small"}

// try carries out a request such as "usage?budget=pool" or `pause {"budget": "pool"}`.
func try(g *operatortest.Gateway, request string) ([]operator.Answer, error) {
	target, body, _ := strings.Cut(request, " ")
	name, _, _ := strings.Cut(target, "?")
	verb := operator.Verbs[slices.IndexFunc(operator.Verbs, func(v operator.Verb) bool { return v.Name == name })]
	pages, err := verb.Answer(g.Console, g.Store, httptest.NewRequest(verb.Method, "/"+target, strings.NewReader(body)))
	if err != nil {
		return nil, err
	}
	return slices.Collect(pages), nil
}

// ask returns a request's answer as a command gets it, through JSON.
func ask(t testing.TB, g *operatortest.Gateway, request string) (operator.Answer, string) {
	t.Helper()
	pages, err := try(g, request)
	if err != nil || len(pages) != 1 {
		t.Fatalf("%s: %d pages, %v", request, len(pages), err)
	}
	answer := pages[0]
	data, err := json.Marshal(answer)
	if err != nil {
		t.Fatal(err)
	}
	answer = reflect.New(reflect.TypeOf(answer).Elem()).Interface().(operator.Answer)
	if err := operator.Decode(data, answer); err != nil {
		t.Fatalf("%s: %v", data, err)
	}
	return answer, string(data)
}

func printed(t testing.TB, g *operatortest.Gateway, request string) string {
	t.Helper()
	answer, _ := ask(t, g, request)
	var text strings.Builder
	if err := answer.Print(&text); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

// wantPrinted checks that a request prints each phrase, whatever the width of the columns.
func wantPrinted(t *testing.T, g *operatortest.Gateway, request string, phrases ...string) {
	t.Helper()
	text := printed(t, g, request)
	for _, phrase := range phrases {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), phrase) {
			t.Errorf("%s does not print %q:\n%s", request, phrase, text)
		}
	}
}

func TestUsageShowsLiveCountersAndUnusedSharedLimits(t *testing.T) {
	g := operatortest.New(t)
	g.Wallet.Limits[0].Amount = budget.Unlimited
	g.Start().Spend(g.Pool, 3, app)
	want := `
BUDGET  LIMIT      KEY                        USED  ALLOWANCE  REMAINING  PER   RESETS
pool    allowance  https://app.example|small  3     20         17         day   2026-06-11T00:00:00Z
pool    ceiling    -                          3     30         27         hour  2026-06-10T13:00:36Z
wallet  ceiling    -                          0     unlimited  unlimited  hour  -
wallet  daily      -                          0     5 BZZ      5          day   2026-06-11T00:00:00Z
`[1:]
	if diff := cmp.Diff(want, printed(t, g, "usage")); diff != "" {
		t.Error(diff)
	}
	want = `{"counters":[{"budget":"wallet","limit":"ceiling","key":"","allowance":-1,"used":0,"remaining":-1,"resets_at":null,"window":"hour"}]}`
	if _, got := ask(t, g, "usage?budget=wallet&limit=ceiling"); got != want {
		t.Errorf("got %s", got)
	}
}

// countingStore counts the passes over a limit's counters.
type countingStore struct {
	budget.Store
	scans atomic.Int64
}

func (s *countingStore) Counters(ctx context.Context, q budget.CounterQuery) ([]budget.Counter, error) {
	s.scans.Add(1)
	return s.Store.Counters(ctx, q)
}

func TestPagesOfAnySizeHoldEachCounterOnce(t *testing.T) {
	g := operatortest.New(t).Start()
	for i := range 7 {
		g.Spend(g.API, 1, call{Key: fmt.Sprint(i), Price: float64(i + 1)})
	}
	g.Spend(g.Pool, 1, app)
	for _, key := range []string{"3", "unused", "blocked"} {
		ask(t, g, `set {"budget": "api", "limit": "tokens", "amount": 50, "key": "`+key+`"}`)
	}
	whole, _ := ask(t, g, "usage")
	want := whole.(*operator.Usage).Counters
	if len(want) != 13 {
		t.Fatalf("%d counters, want 13", len(want))
	}
	for count := 1; count <= 14; count++ {
		var got []operator.Counter
		for page := (&operator.Usage{}); got == nil || page.Next != ""; got = append(got, page.Counters...) {
			answer, _ := ask(t, g, fmt.Sprintf("usage?count=%d&after=%s", count, page.Next))
			if page = answer.(*operator.Usage); len(page.Counters) == 0 || len(page.Counters) > count {
				t.Fatalf("a page of %d has %d counters", count, len(page.Counters))
			}
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("pages of %d: %s", count, diff)
		}
		counting := &countingStore{Store: g.Store}
		g.Store, got = counting, nil
		pages, _ := try(g, fmt.Sprintf("usage?count=%d&all=true", count))
		for _, page := range pages {
			got = append(got, page.(*operator.Usage).Counters...)
		}
		if diff := cmp.Diff(want, got); diff != "" || len(pages) != (len(want)+count-1)/count || counting.scans.Load() != 2 {
			t.Errorf("all %d pages of %d, from %d scans of two limits: %s", len(pages), count, counting.scans.Load(), diff)
		}
	}
	wantPrinted(t, g, "usage?budget=api&top=2", " 7 100000 tokens", " 6 100000 tokens", "5 less used counters are not shown")
}

func TestPlainKeysAreShownOnlyUnderReveal(t *testing.T) {
	for _, reveal := range []bool{false, true} {
		g := operatortest.New(t)
		g.API.Limits[0].Reveal = reveal
		g.Start().Spend(g.API, 1, call{Key: "Bearer gold", Price: 5})
		hasher, _ := g.Store.Hasher(t.Context())
		const target = `"budget": "api", "limit": "tokens", "key": "BEARER  gold"`
		for _, request := range []string{
			"usage", "limits", `explain {"budget": "api", "key": "Bearer gold"}`,
			"grant {" + target + `, "amount": 1}`, "reset {" + target + "}", "journal", "report",
		} {
			_, data := ask(t, g, request)
			for _, text := range []string{data, printed(t, g, request)} {
				if strings.Contains(text, "gold") != reveal || !strings.Contains(text, hasher.Hash("bearer gold")) {
					t.Errorf("with reveal %v, %s shows:\n%s", reveal, request, text)
				}
			}
		}
	}
}

func TestLimitsAnswerWhileTheStoreIsDown(t *testing.T) {
	g := operatortest.New(t).Start()
	g.Spend(g.Wallet, 11, call{Price: 0.1})
	ask(t, g, `pause {"budget": "pool"}`)
	rows := []string{"pool allowance origin size https://app.example|large 2 day UTC", "wallet single - - 2 BZZ request"}
	wantPrinted(t, g, "limits", append(rows, "pool swarm_pool - - paused", "wallet ceiling - - 10 hour refusing", "2000000 tokens")...)
	g.Store.Close()
	wantPrinted(t, g, "limits", append(rows, "are not shown: the ledger is unavailable")...)
	if _, err := try(g, "usage"); operator.StatusOf(err) != http.StatusServiceUnavailable {
		t.Errorf("usage: %v", err)
	}
}

func TestExplainJudgesWithoutCharging(t *testing.T) {
	g := operatortest.New(t).Start()
	g.Spend(g.Pool, 2, call{Origin: app.Origin, Size: "large"})
	g.Spend(g.API, 1, call{Key: "k|1", Price: 99_990})
	_, before := ask(t, g, "usage")
	wantPrinted(t, g, `explain {"budget": "pool", "origin": "HTTPS://App.Example:443/"}`, "Admitted.", "https://app.example|small 0 20 20")
	wantPrinted(t, g, `explain {"budget": "pool", "origin": "https://app.example", "size": "Large"}`, "Refused by limit allowance.", "1 exhausted")
	wantPrinted(t, g, `explain {"budget": "pool", "origin": "app.example"}`, "(unlisted)|small 0 3", "has no scheme")
	wantPrinted(t, g, `explain {"budget": "wallet", "cost": 2.5}`, "Refused by limit single.", "2.5 too_costly")
	wantPrinted(t, g, `explain {"budget": "api", "key": "k|1"}`, "Admitted.", "99990", "No cost was given")
	wantPrinted(t, g, `explain {"budget": "api", "key": "k|1", "cost": 11}`, "Refused by limit tokens.")
	wantPrinted(t, g, `explain {"budget": "api"}`, "(none) 0", "No value was given")
	if _, after := ask(t, g, "usage"); after != before {
		t.Errorf("usage went from %s to %s", before, after)
	}
	wantPrinted(t, g, `pause {"all": true}`, "api is paused", "pool is paused", "wallet is paused")
	wantPrinted(t, g, `explain {"budget": "wallet"}`, "Refused: budget wallet is paused.")
}

func TestExplainJudgesOnlyTheLimitsThatAKeyDrawsOn(t *testing.T) {
	g := operatortest.New(t)
	g.Wallet.Draws = func(key string) ([]*budget.Limit, string) {
		return map[string][]*budget.Limit{"known": g.Wallet.Limits[2:]}[key], "A note on " + key + "."
	}
	g.Start().Spend(g.Wallet, 10, call{Price: 0.1})
	wantPrinted(t, g, `explain {"budget": "wallet", "key": "known"}`, "Admitted.", "wallet daily - 1", "A note on known.")
	wantPrinted(t, g, `explain {"budget": "wallet", "key": "other"}`, "Refused. A note on other.")
}

func TestGrantAndResetChangeOneCounterAndAreJournalled(t *testing.T) {
	g := operatortest.New(t).Start()
	stranger := call{Origin: "https://stranger.example", Size: "small"}
	g.Spend(g.Pool, 4, stranger)
	const target = `"budget": "pool", "limit": "allowance", "key": " Unlisted | Small "`
	wantPrinted(t, g, "grant \uFEFF{"+target+`, "amount": "2"}`, "Granted 2.", "(unlisted)|small 3 5 2")
	if n := g.Spend(g.Pool, 4, stranger); n != 2 {
		t.Errorf("%d passed after a grant of 2", n)
	}
	wantPrinted(t, g, "reset {"+target+"}", "Cleared 5.", "(unlisted)|small 0 5 5")
	wantPrinted(t, g, `reset {"budget": "api", "limit": "tokens", "key": "mistyped"}`, "no use to clear")
	wantPrinted(t, g, `grant {"budget": "wallet", "limit": "daily", "key": null, "amount": 1e12}`, "1000000000005 BZZ")
	wantPrinted(t, g, "journal?budget=pool",
		"pool reset - - 5 - - - allowance=(unlisted)|small", "pool grant - - 2", "pool charge https://stranger.example small 1 kept 200")
	wantPrinted(t, g, "history?budget=pool", "2026-06-10T12:00:00Z pool (requests) 5 3 0", "pool allowance 5 3 0", "pool ceiling 5 0 0")
}

func TestRecordOfARemovedBudgetIsStillShown(t *testing.T) {
	g := operatortest.New(t).Start()
	g.Spend(g.Wallet, 1, call{Price: 0.25})
	wantPrinted(t, g, "journal?budget=wallet", "0.25 BZZ kept")
	g.Console = g.ConsoleOf(g.Pool)
	wantPrinted(t, g, "journal?budget=wallet", "0.25 kept")
	wantPrinted(t, g, "history?budget=wallet", "wallet daily 0.25")
}

func TestSinceIsReadAsPeopleWriteIt(t *testing.T) {
	g := operatortest.New(t)
	now := time.Now().UTC().Truncate(time.Minute)
	g.Set(now.Add(-100 * time.Hour))
	g.Start()
	for _, ago := range []time.Duration{100, 30, 1} {
		g.Set(now.Add(-ago * time.Hour))
		g.Spend(g.Pool, 1, app)
	}
	second := now.Add(-30 * time.Hour)
	east := second.In(time.FixedZone("", 2*3600))
	for since, want := range map[string]int{
		"": 3, "1w": 3, "2d": 2, "1d12h": 2, "1.5h": 1, "-90m": 1, "2%20D": 2, "30m": 0, "1900-01-01": 3,
		second.Format(time.RFC3339):                  2,
		second.Add(time.Second).Format(time.RFC3339): 1,
		east.Format(time.RFC3339):                    2, // its "+" arrives as a space
		east.Format("2006-01-02T15:04:05-0700"):      2,
		second.Format("2006-01-02+15:04+UTC"):        2,
		second.Format(time.DateOnly):                 2,
	} {
		if answer, data := ask(t, g, "journal?since="+since); len(answer.(*operator.Journal).Entries) != want {
			t.Errorf("since %s: want %d entries, got %s", since, want, data)
		}
	}
}

func TestMistakesNameTheCauseAndTheChoices(t *testing.T) {
	g := operatortest.New(t)
	g.Wallet.Limits[0].Amount = budget.Unlimited
	g.Start()
	const allowance = `"budget": "pool", "limit": "allowance"`
	for _, c := range []struct {
		request string
		status  int
		want    string
	}{
		{"usage?budget=Pool", 404, `there is no budget "Pool"; the budgets are api, pool, wallet`},
		{"journal?budget=pol", 404, "the budgets are api, pool, wallet"},
		{"history?budget=pol", 404, "the budgets are api, pool, wallet"},
		{"usage?budget=pool&limit=50", 404, "the limits are allowance, ceiling"},
		{"usage?key=x", 400, "it takes budget, limit, top, count, after"},
		{"usage?budget=pool&budget=api", 400, "more than once"},
		{"usage?count=0", 400, "from 1 to 50000"},
		{"usage?top=1&count=1", 400, "top is not paged"},
		{"usage?after=junk", 400, "cursor"},
		{"journal?after=junk", 400, "cursor"},
		{"journal?since=yesterday", 400, "90m or 7d"},
		{"pause {}", 400, "name a budget; the budgets are"},
		{"pause budget=pool", 400, "not a JSON object"},
		{"pause?budget=pool {}", 400, "no query"},
		{`pause {"budget": "pool", "all": true}`, 400, "not both"},
		{`pause {"budget": "pool", "budget": "api"}`, 400, "more than once"},
		{`pause {"budget": ["pool"]}`, 400, "a string or a number"},
		{"pause " + strings.Repeat(" ", 1<<20) + "{}", 413, "1 MiB"},
		{`explain {"budget": "pool", "size": "huge"}`, 400, "small, medium, large"},
		{`reset {"budget": "pool"}`, 400, "name a limit; the limits are allowance, ceiling"},
		{"reset {" + allowance + "}", 400, "origin|size"},
		{"reset {" + allowance + `, "key": "https://app.example"}`, 400, "small, medium, large"},
		{"reset {" + allowance + `, "key": "https://new.example|small"}`, 400, "not listed"},
		{`reset {"budget": "wallet", "limit": "single"}`, 400, "has no counter"},
		{`reset {"budget": "wallet", "limit": "daily", "key": "SECRET"}`, 400, "takes no key"},
		{`reset {"budget": "api", "limit": "tokens", "key": SECRET}`, 400, "not a JSON object"},
		{`grant {"budget": "api", "limit": "tokens", "key": "5", "amount": "SECRET"}`, 400, "a number like 5"},
		{`set {"budget": "wallet", "limit": "daily"}`, 400, "needs an amount"},
		{`set {"budget": "wallet", "limit": "daily", "amount": ""}`, 400, "needs an amount"},
		{`set {"budget": "wallet", "limit": "daily", "amount": "5MB"}`, 400, "a number like 5"},
		{`set {"budget": "wallet", "limit": "single", "amount": 1}`, 400, "has no counter"},
		{`set {"budget": "api", "limit": "tokens", "key": "5", "amount": "SECRET"}`, 400, "a number like 5"},
		{`grant {"budget": "wallet", "limit": "daily", "amount": 1, "id": " "}`, 400, "the id is empty"},
		{`grant {"budget": "wallet", "limit": "daily", "amount": 1, "id": "` + strings.Repeat("x", 256) + `"}`, 400, "longer than 255"},
		{"report?month=January", 400, "like 2027-01"},
		{"report?month=2026-06&to=2026-06-03", 400, "either month"},
		{"report?from=2026-06-03T10:00:00Z", 400, "whole days"},
		{"report?from=2026-02-30", 400, "not a date"},
		{"report?from=2026-06-03&to=2026-06-02", 400, "from is after to"},
		{"journal?action=refund", 400, "the actions are charge outside"},
		{"status?budget=pool", 400, "it takes nothing"},
		{`reconcile {"budget": "pool"}`, 400, "api bee"},
		{`grant {"budget": "wallet", "limit": "daily"}`, 400, "above 0"},
		{`grant {"budget": "wallet", "limit": "daily", "amount": -1}`, 400, "not negative"},
		{`grant {"budget": "wallet", "limit": "ceiling", "amount": 1}`, 400, "nothing to grant"},
	} {
		_, err := try(g, c.request)
		if err == nil || operator.StatusOf(err) != c.status || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%.80s: got %d %v, want %d with %q", c.request, operator.StatusOf(err), err, c.status, c.want)
		}
	}
	wantPrinted(t, g, "journal", "No entries.")
}

func TestCallersCannotSteerTheTerminal(t *testing.T) {
	g := operatortest.New(t)
	g.API.Limits[0].Reveal = true
	g.Start().Spend(g.API, 1, call{Key: "a\x1b[2J\u009b\u202eb", Origin: "x\ny\tz", Price: 1})
	for _, request := range []string{"usage?budget=api", "journal"} {
		text := printed(t, g, request)
		if strings.ContainsAny(text, "\x1b\u009b\u202e\t") || strings.Count(text, "\n") != 2 || !strings.Contains(text, `a\x1b[2J`) {
			t.Errorf("%s prints %q", request, text)
		}
	}
}
