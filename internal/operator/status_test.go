package operator_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

func status(t *testing.T, g *operatortest.Gateway) *operator.Status {
	t.Helper()
	answer, _ := ask(t, g, "status")
	return answer.(*operator.Status)
}

// scrape returns each gauge and counter by its name and the values of its labels.
func scrape(t *testing.T, g *operatortest.Gateway) map[string]float64 {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(operator.Collector(func() (*operator.Gauges, error) { return g.Gauges(t.Context(), g.Store) }))
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	values := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			name := strings.TrimPrefix(family.GetName(), "caddy_budget_")
			for _, label := range metric.GetLabel() {
				name += " " + label.GetValue()
			}
			values[name] = metric.GetGauge().GetValue() + metric.GetCounter().GetValue()
		}
	}
	return values
}

func TestFindingsAndMetricsSayWhatIsWrong(t *testing.T) {
	type gateway = *operatortest.Gateway
	answers := func(statuses ...int) func(gateway) {
		return func(g gateway) {
			for _, status := range statuses {
				g.Activity["pool"].NoteAnswer(status, func() budget.Micros { return budget.MicrosOf(g.Now()) })
			}
		}
	}
	fillCeiling := func(g gateway) { g.Spend(g.Wallet, 11, call{Price: 0.01}) }
	distrust := func(g gateway) { _, _ = g.Store.SwapMemo(t.Context(), "pool", budget.DistrustMemo, "", "yes", 0) }
	asking := func(request string) func(gateway) { return func(g gateway) { ask(t, g, request) } }
	waiting := func(d time.Duration) func(gateway) { return func(g gateway) { g.Set(g.Now().Add(d)) } }
	type steps = []func(gateway)
	for name, c := range map[string]struct {
		steps steps
		// want is the start of the worst finding, and raised the one metric of trouble that is not 0.
		want, raised string
	}{
		"nothing has happened": {},
		"a ceiling refuses": {steps{fillCeiling},
			`trouble: Limit "ceiling" of wallet is refusing. It has used 10 of 10 requests per hour. Room returns at 13:01 UTC, in 1 hour.`, "refusing wallet ceiling"},
		"and gets a grant": {steps: steps{fillCeiling, asking(`grant {"budget": "wallet", "limit": "ceiling", "amount": 100}`)}},
		"a daily limit refuses with some left": {steps{waiting(11*time.Hour + 50*time.Minute), func(g gateway) { g.Spend(g.Wallet, 3, call{Price: 2}) }},
			`trouble: Limit "daily" of wallet is refusing. It has used 4 of 5 BZZ per day. Room returns at 00:00 UTC, in 10 minutes.`, "refusing wallet daily"},
		"and midnight passes":         {steps: steps{waiting(11*time.Hour + 50*time.Minute), func(g gateway) { g.Spend(g.Wallet, 3, call{Price: 2}) }, waiting(11 * time.Minute)}},
		"a request can never fit":     {steps: steps{func(g gateway) { g.Spend(g.Wallet, 1, call{Price: 6}) }}},
		"a caller has used its share": {steps: steps{func(g gateway) { g.Spend(g.Pool, 9, call{Origin: app.Origin, Size: "large"}) }}},
		"a ceiling is 0":              {steps{asking(`set {"budget": "pool", "limit": "ceiling", "amount": 0}`)}, `trouble: Limit "ceiling" of pool admits nothing.`, ""},
		"a shadow is full":            {steps{func(g gateway) { g.Wallet.Limits[0].Shadow = true }, fillCeiling}, `warning: Limit "ceiling" of wallet is used up.`, ""},
		"money goes fast":             {steps{func(g gateway) { g.Spend(g.Wallet, 5, call{Price: 0.2}) }}, `warning: Limit "daily" of wallet runs out in 4 hours at this pace.`, ""},
		"one purchase is not a pace":  {steps: steps{func(g gateway) { g.Spend(g.Wallet, 1, call{Price: 2}) }}},
		"4 of 5 are gone by noon":     {steps{func(g gateway) { g.Spend(g.Wallet, 2, call{Price: 2}) }}, `warning: Limit "daily" of wallet runs out in 3 hours`, ""},
		"a budget is paused":          {steps{asking(`pause {"budget": "api"}`)}, "trouble: Budget api is paused.", "paused api"},
		"one request fails":           {steps{answers(200, 502)}, "warning: The upstream of pool is failing. The last request failed, with status 502.", ""},
		"three fail":                  {steps{answers(503, 500, 0)}, "trouble: The upstream of pool is failing. The last 3 requests failed, most recently with no answer.", "failing pool upstream"},
		"and one is answered":         {steps: steps{answers(0, 0, 0, 404)}},
		"no price is known": {steps{func(g gateway) {
			for range 3 {
				g.Activity["wallet"].NoteNoPrice(budget.MicrosOf(g.Now()))
			}
		}}, "trouble: Budget wallet cannot find out prices.", "failing wallet price"},
		"a false payment was served": {steps{distrust}, "trouble: The upstream of pool served a false payment.", "distrusting pool"},
		"and the budget is resumed":  {steps: steps{distrust, asking(`resume {"budget": "pool"}`)}},
		"money went around":          {steps{func(g gateway) { g.GoAround(4.9, "ab") }, waiting(23 * time.Hour)}, "trouble: 4.9 BZZ went around the gateway.", "outside wallet"},
		"two days ago":               {steps: steps{func(g gateway) { g.GoAround(4.9, "ab") }, waiting(48 * time.Hour)}},
		"the wallet is low":          {steps{func(g gateway) { g.Fund(4, 2) }}, "warning: The wallet lasts about 2 days.", ""},
		"the wallet is empty":        {steps{func(g gateway) { g.Fund(0, 0) }}, "trouble: The wallet is empty.", ""},
		"Bee cannot be read": {steps{func(g gateway) {
			g.Wallet.Reconciled = func() (*budget.Reconciliation, error) { return nil, errors.New("no answer") }
		}}, "warning: The wallet cannot be read.", ""},
	} {
		t.Run(name, func(t *testing.T) {
			g := operatortest.New(t)
			g.Fund(100, 1)
			g.Start()
			for _, step := range c.steps {
				step(g)
				status(t, g) // nothing that it remembers may hide a later change
			}
			var got, raised string
			if s := status(t, g); s.Level != operator.OK {
				got = fmt.Sprintf("%s: %s. %s", s.Level, s.Headline, s.Findings[0].Text)
			}
			for name, value := range scrape(t, g) {
				if metric, _, _ := strings.Cut(name, " "); value > 0 && slices.Contains(strings.Fields("refusing paused failing distrusting outside"), metric) {
					raised += name
				}
			}
			if !strings.HasPrefix(got, c.want) || (got == "") != (c.want == "") || raised != c.raised {
				t.Errorf("got %q and the metric %q, want %q and %q", got, raised, c.want, c.raised)
			}
		})
	}
}

func TestMoneyIsCountedOnceHoweverManyLimitsAndDoorsChargeIt(t *testing.T) {
	g := operatortest.New(t)
	stamps := g.AddStamps()
	g.Fund(10, 1)
	g.Set(operatortest.Noon.AddDate(0, 0, -10))
	g.Start()
	for _, daysAgo := range []int{10, 9, 0} {
		g.Set(operatortest.Noon.AddDate(0, 0, -daysAgo))
		g.Spend(stamps, 1, call{Key: "203.0.113.7", Size: "small", Price: 0.25})
		g.Spend(g.Wallet, 1, call{Price: 0.25})
		g.Spend(g.Wallet, 1, call{Price: 1}) // the pool refills itself
		g.Spend(g.Wallet, 1, call{Price: 2, Outcome: budget.Refunded})
		g.Spend(g.API, 1, call{Key: "k", Price: 7})
		g.GoAround(0.1, "ab")
		status(t, g)
	}
	wantPrinted(t, g, "status", "SPENT IN TODAY THIS MONTH all budgets 1.35 BZZ 2.7 BZZ wallet 1.25 BZZ 2.5 BZZ around the gateway 0.1 BZZ 0.2 BZZ "+
		"stamps (within wallet) 0.25 BZZ 0.5 BZZ all budgets 7 tokens 14 tokens", "holds 10 BZZ, and 0.48 xDAI for gas. That lasts about 10 days")
}

func TestAFrontDoorsMoneyCountsIfItsWalletDoorSawNone(t *testing.T) {
	g := operatortest.New(t)
	stamps := g.AddStamps()
	g.Start().Spend(stamps, 1, call{Key: "203.0.113.7", Size: "small", Price: 0.25})
	wantPrinted(t, g, "status", "all budgets 0.25 BZZ 0.25 BZZ")
}

func TestTodayIsTheDayOfTheBudgetsZone(t *testing.T) {
	g := operatortest.New(t)
	g.Wallet.Limits = g.Wallet.Limits[2:]
	g.Wallet.Limits[0].Window = budget.CalendarWindow(budget.Day, time.FixedZone("west", -7*3600))
	g.Set(operatortest.Noon.Add(-6 * time.Hour))
	g.Start().Spend(g.Wallet, 1, call{Price: 1})
	g.Set(operatortest.Noon)
	g.Spend(g.Wallet, 1, call{Price: 2})
	g.Console = g.ConsoleOf(g.Wallet)
	wantPrinted(t, g, "status", "all budgets 2 BZZ 3 BZZ")
}

func TestAFloodsSourceIsFoundWhetherItVariesItsOriginOrItsAddress(t *testing.T) {
	g := operatortest.New(t)
	stamps := g.AddStamps()
	stamps.Limits[2].Amount = 0
	g.Start()
	for i := range 5000 {
		g.Spend(stamps, 1, call{Origin: fmt.Sprintf("https://%d.example", i), Key: "203.0.113.7", Size: "small", Price: 0.1})
		g.Spend(stamps, 1, call{Origin: "https://flood.example", Key: fmt.Sprintf("10.0.%d.%d", i/256, i%256), Size: "small", Price: 0.1})
	}
	answer, _ := ask(t, g, "refusals?top=2")
	refusals := answer.(*operator.Refusals)
	hasher, _ := g.Store.Hasher(t.Context())
	found := map[string]bool{}
	for _, r := range refusals.Callers {
		found[r.Title()] = r.Refused <= 5000 && r.Refused+refusals.Margin >= 5000 && r.By == "daily"
	}
	if diff := cmp.Diff(map[string]bool{"https://flood.example": true, hasher.Hash("203.0.113.7"): true}, found); diff != "" || refusals.Margin > 10 {
		t.Errorf("with a margin of %d: %s", refusals.Margin, diff)
	}
	g.Set(operatortest.Noon.AddDate(0, 0, 1))
	wantPrinted(t, g, "refusals", "https://flood.example")
	g.Set(operatortest.Noon.AddDate(0, 0, 2))
	wantPrinted(t, g, "refusals", "has refused nobody")
}

func TestGaugesFollowTheConfigAndNotTheTraffic(t *testing.T) {
	g := operatortest.New(t)
	g.Fund(10, 4)
	before := scrape(t, g.Start())
	g.Spend(g.Pool, 2, app)
	for i := range 50 {
		g.Spend(g.Pool, 1, call{Origin: fmt.Sprintf("https://%d.example", i), Size: "medium"})
		g.Spend(g.API, 1, call{Key: fmt.Sprint(i), Price: 1})
	}
	ask(t, g, `grant {"budget": "wallet", "limit": "daily", "amount": 0.5}`)
	ask(t, g, `set {"budget": "pool", "limit": "allowance", "key": "unlisted|large", "amount": 9}`)
	after := scrape(t, g)
	if len(after) != len(before) {
		t.Errorf("%d series became %d", len(before), len(after))
	}
	for series, want := range map[string]float64{
		"spent_total api tokens": 50, "keys api tokens": 50, "spent_total pool allowance": 5, "used pool  ceiling": 5,
		"used pool (unlisted)|medium allowance": 3, "used pool https://app.example|small allowance": 2,
		"max pool https://app.example|large allowance": 2, "max pool (unlisted)|large allowance": 9, "max wallet  daily": 5.5, "max wallet  single": 2,
		"wallet_balance wallet": 10, "wallet_gas wallet": 0.48, "wallet_days_left wallet": 2.5,
	} {
		if after[series] != want {
			t.Errorf("%s is %v, want %v", series, after[series], want)
		}
	}
}
