package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestARefusingSharedLimitLogsAtOnceButDoesNotFlood(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, "allowance unlisted 0 large\nallowance unlisted 9 small\nceiling 1")
	c.Acquire("", "large").Want(t, 429, "detail.limit", "allowance")
	wantRoom(t, 1, acquiring(c, "", "small"))
	c.WaitLog(`"level":"error"`, `"pool"`, `"ceiling"`)
	for range 50 {
		c.Acquire("", "small").Want(t, 429)
	}
	c.Kill()
	if logs := c.Logs(`"level":"error"`); len(logs) != 1 {
		t.Errorf("want one error for the ceiling and none for the allowance, got %v", logs)
	}
}

func TestEveryLoadLogsTheLimitsInForce(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance https://app.example 4321\nallowance unlisted 0\nceiling 8765")
	c.WaitLog(`"info"`, "pool", "allowance", appOrigin, "4321")
	c.WaitLog(`"info"`, "pool", "ceiling", "8765")
	c.Reload(guardedPool(pool, "ceiling 5678"))
	c.WaitLog(`"info"`, "pool", "ceiling", "5678")
}

func TestAccessLogsGainBudgetKeyCostAndOutcome(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.Start(t, harness.Site(`log
		budget pool {
			api swarm_pool
			allowance https://app.example 1
			allowance unlisted 0
		}
		budget /search search {
			limit each 9 per day {
				by ip
				cost 2.5
			}
		}
		respond /search found
		reverse_proxy `+pool.Addr))
	want := func(mark, pattern string) {
		t.Helper()
		f := c.WaitLog("http.log.access", mark).Fields
		if got := fmt.Sprintln(f["budget"], f["budget_key"], f["budget_cost"], f["budget_outcome"]); !regexp.MustCompile("^" + pattern + "\n$").MatchString(got) {
			t.Errorf("the access log of %s has %q, want %q", mark, got, pattern)
		}
	}
	pool.Behave(harness.Behaviour{Status: 409})
	c.Acquire(appOrigin, "small", "Mark: first")
	want("first", `pool https://app.example\|small \d refunded`)
	pool.Behave(harness.Behaviour{})
	c.Acquire(appOrigin, "small", "Mark: second")
	want("second", `pool https://app.example\|small 1 kept`)
	c.Acquire(appOrigin, "small", "Mark: third")
	want("third", `pool https://app.example\|small \d refused`)
	c.Get("/search")
	want("/search", `search h:\w{14} 2.5 kept`)
	c.Get("/health")
	want("/health", "<nil> <nil> <nil> <nil>")
}

func TestMetricsKeepRisingAcrossReloads(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	config := harness.Site(`
		metrics /metrics
		budget pool {
			api swarm_pool
			ceiling 2
		}
		budget /health other {
			limit calls 100 per day
		}
		reverse_proxy ` + pool.Addr)
	c := harness.Start(t, config)
	for round := 1.0; round <= 4; round++ {
		c.Acquire("", "small")
		c.Post(harness.AcquirePath, "{").Want(t, 400)
		c.Get("/health").Want(t, 200)
		m := harness.Scrape(t, c.URL+"/metrics")
		for series, want := range map[string]float64{
			"requests_total budget=pool outcome=admitted":  min(round, 2),
			"requests_total budget=pool outcome=refused":   max(round-2, 0),
			"requests_total budget=pool outcome=invalid":   round,
			"requests_total budget=other outcome=admitted": round,
			"refusals_total budget=pool limit=ceiling":     max(round-2, 0),
			"settlements_total budget=other outcome=kept":  round,
		} {
			words := strings.Fields(series)
			if got := m.Sum("caddy_budget_"+words[0], words[1:]...); got != want {
				t.Errorf("in round %v, %s is %v, want %v", round, series, got, want)
			}
		}
		if round != 2 {
			c.Reload(config)
		} else if c.TryReload(config+"https://localhost:{$PORT} {\n}") == nil {
			t.Fatal("a broken config loaded")
		}
	}
}

// repeat makes n calls, sixteen at a time, and checks their status.
func repeat(t *testing.T, n, status int, call func(i int) harness.Response) {
	t.Helper()
	var next atomic.Int64
	harness.Parallel(16, func(int) (r harness.Response) {
		for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
			if r = call(i); r.Status != status {
				t.Errorf("call %d got %v, want %d", i, r, status)
				break
			}
		}
		return r
	})
}

func TestInventedOriginsAddNoSeriesAndNoCounter(t *testing.T) {
	t.Parallel()
	origins := 100_000
	if harness.Race() || testing.Short() {
		origins = 5_000
	}
	c := harness.Start(t, harness.Site("metrics /metrics\nbudget /api api {\nallowance https://app.example 1\nallowance unlisted unlimited\n}\nrespond /api ok"))
	call := func(i int) harness.Response { return c.Get("/api", fmt.Sprintf("Origin: https://site%d.example", i)) }
	series := func() (n int) {
		for name := range harness.Scrape(t, c.URL+"/metrics") {
			if strings.HasPrefix(name, "caddy_budget_") {
				n++
			}
		}
		return n
	}
	call(0).Want(t, 200)
	before := series()
	repeat(t, origins, 200, call)
	if after := series(); after != before {
		t.Errorf("%d series became %d", before, after)
	}
	if keys := c.Metrics().Sum("caddy_budget_keys"); keys != 1 {
		t.Errorf("there are %v counters, want one", keys)
	}
}

func TestMemoryFollowsUseAndNotTheAmount(t *testing.T) {
	t.Parallel()
	const keys = 10_000
	c := harness.Start(t, harness.Site("budget api {\nlimit huge 1000000 per hour {\nby {header.Key}\n}\n}\nrespond ok"))
	heap := func() float64 {
		c.Admin("GET", "/debug/pprof/heap?gc=1", "").Want(t, 200)
		return c.Metrics().Sum("go_memstats_heap_alloc_bytes")
	}
	before := heap()
	repeat(t, keys, 200, func(i int) harness.Response { return c.Get("/", fmt.Sprint("Key: ", i)) })
	// A slot for each unit of the amount would take megabytes for each key.
	if each := (heap() - before) / keys; before == 0 || each > 2000 {
		t.Errorf("each key takes %.0f bytes of heap", each)
	}
	wantNoWords(t, fmt.Sprint(c.Metrics()), `key="h:`)
}
