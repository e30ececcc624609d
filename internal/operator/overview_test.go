package operator_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
	"github.com/caddy-budget/caddy-budget/internal/operator/operatortest"
)

func overview(t testing.TB, g *operatortest.Gateway, turnedAway map[string]map[string]int64) *operator.Overview {
	t.Helper()
	o, err := g.Overview(t.Context(), g.Store, g.Now(), turnedAway)
	if err != nil {
		t.Fatal(err)
	}
	return o
}

func TestForecastExtendsTheFasterPace(t *testing.T) {
	const ceiling, daily = 0, 2
	for name, c := range map[string]struct {
		limit, purchases int
		price            float64
		ago, want        time.Duration
	}{
		"2 of 5 by noon last the day":            {daily, 2, 1, 6 * time.Hour, 0},
		"4 of 5 by noon leave three hours":       {daily, 4, 1, 6 * time.Hour, 3 * time.Hour},
		"2 of 5 in the last hour are a runaway":  {daily, 8, 0.25, time.Minute, 90 * time.Minute},
		"one recent purchase is not a pace":      {daily, 1, 2, time.Minute, 0},
		"2 of 10 in half an hour come back":      {ceiling, 2, 0.1, 30 * time.Minute, 0},
		"8 of 10 in 20 minutes leave about five": {ceiling, 8, 0.1, 20 * time.Minute, 5 * time.Minute},
	} {
		g := operatortest.New(t)
		g.Set(operatortest.Noon.Add(-c.ago))
		g.Start().Spend(g.Wallet, c.purchases, call{Price: c.price})
		g.Set(operatortest.Noon)
		var got time.Duration
		if at := overview(t, g, nil).Budgets[2].Limits[c.limit].Fullest[0].RunsOut; !at.IsZero() {
			got = at.Sub(g.Now()).Round(time.Minute)
		}
		if got != c.want {
			t.Errorf("%s: runs out in %v, want %v", name, got, c.want)
		}
	}
}

func TestFullestCounterComesBeforeTheMostUsed(t *testing.T) {
	g := operatortest.New(t).Start()
	g.Spend(g.Pool, 15, app)
	g.Spend(g.Pool, 2, call{Origin: app.Origin, Size: "large"})
	if l := overview(t, g, nil).Budgets[1].Limits[0]; l.Fullest[0].Key != "https://app.example|large" || l.UsedUp != 1 || l.Keys != 2 {
		t.Errorf("%+v", l)
	}
}

func TestBusyCallersDoNotHideUnlistedOrigins(t *testing.T) {
	g := operatortest.New(t).Start()
	for i := range 20 {
		g.Spend(g.API, 10, call{Key: fmt.Sprint(i), Origin: app.Origin, Price: 1})
	}
	g.Spend(g.Pool, 1, call{Origin: "https://new.example", Size: "small"})
	g.Spend(g.Pool, 5, call{Origin: "https://new.example", Size: "small", Outcome: budget.Refunded})
	callers := overview(t, g, map[string]map[string]int64{"pool": {"https://new.example": 2, "https://late.example": 4}}).Callers
	if !strings.HasPrefix(callers[0].Name, "h:") || callers[0].Charged != 10 {
		t.Errorf("a budget that counts by key has the top caller %+v", callers[0])
	}
	want := []operator.Caller{
		{Budget: "pool", Name: "https://late.example", Unlisted: true, TurnedAway: 4},
		{Budget: "pool", Name: "https://new.example", Unlisted: true, Charged: 1, TurnedAway: 2},
	}
	if diff := cmp.Diff(want, slices.DeleteFunc(callers, func(c operator.Caller) bool { return c.Budget == "api" })); diff != "" {
		t.Error(diff)
	}
}

func TestGaugesFollowTheConfigAndNotTheTraffic(t *testing.T) {
	g := operatortest.New(t).Start()
	g.Spend(g.Pool, 2, app)
	for i := range 50 {
		g.Spend(g.Pool, 1, call{Origin: fmt.Sprintf("https://%d.example", i), Size: "medium"})
		g.Spend(g.API, 1, call{Key: fmt.Sprint(i), Price: 1})
	}
	ask(t, g, `grant {"budget": "wallet", "limit": "daily", "amount": 0.5}`)
	gauges, err := g.Gauges(t.Context(), g.Store)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, l := range gauges.Limits {
		got = append(got, fmt.Sprint(l.Budget, " ", l.Limit.Limit, " spent ", l.Spent, l.Levels))
	}
	if diff := cmp.Diff([]string{
		"api tokens spent 50 []",
		"pool allowance spent 5 [{(unlisted)|small 0 3} {(unlisted)|medium 3 3} {(unlisted)|large 0 3} " +
			"{https://app.example|small 2 20} {https://app.example|medium 0 20} {https://app.example|large 0 2}]",
		"pool ceiling spent 5 [{ 5 30}]",
		"wallet ceiling spent 0 [{ 0 10}]",
		"wallet single spent 0 [{ 0 2}]",
		"wallet daily spent 0 [{ 0 5.5}]",
	}, got); diff != "" {
		t.Error(diff)
	}
}
