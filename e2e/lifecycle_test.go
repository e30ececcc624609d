package e2e

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// underLoad repeats call from several goroutines until during returns.
func underLoad(workers int, call, during func()) {
	var (
		stop  atomic.Bool
		group sync.WaitGroup
	)
	defer group.Wait()
	defer stop.Store(true)
	for range workers {
		group.Go(func() {
			for !stop.Load() {
				call()
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	during()
}

func TestARestartNeverRefillsTheBudget(t *testing.T) {
	t.Parallel()
	for name, restart := range map[string]func(*harness.Caddy){"kill -9": (*harness.Caddy).Crash, "clean stop": (*harness.Caddy).Restart} {
		t.Run(name, func(t *testing.T) {
			c, pool := servePool(t, "allowance unlisted 10\nceiling 12")
			for range 4 {
				c.Acquire("", "small").Want(t, 200)
			}
			restart(c)
			wantRoom(t, 6, acquiring(c, "", "small")).Want(t, 429, "detail.limit", "allowance")
			restart(c)
			wantRoom(t, 0, acquiring(c, "", "small"))
			wantRoom(t, 2, acquiring(c, "", "large")).Want(t, 429, "detail.limit", "ceiling")
			wantDelivered(t, pool, 12)
		})
	}
}

func TestACrashKeepsTheChargesInFlight(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 5")
	release := pool.Hold()
	for range 3 {
		defer inBackground(acquiring(c, "", "small"))()
	}
	pool.WaitDeliveries(3)
	c.Crash()
	release()
	wantRoom(t, 2, acquiring(c, "", "small"))
}

func TestACrashForfeitsNoChargeThatWasGivenBack(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 5")
	pool.Behave(harness.Behaviour{Status: 409})
	for range 20 {
		c.Acquire("", "small").Want(t, 409)
	}
	c.Crash()
	pool.Behave(harness.Behaviour{})
	wantRoom(t, 5, acquiring(c, "", "small"))
}

func TestABusyCounterLosesNothingToAStopAndLittleToACrash(t *testing.T) {
	t.Parallel()
	const limit = 5000
	c, pool := servePool(t, fmt.Sprint("allowance unlisted ", limit))
	spend := func() {
		harness.Parallel(8, func(int) (last harness.Response) {
			for range 60 {
				last = c.Acquire("", "small")
			}
			return last
		})
	}
	spend()
	c.Reload(guardedPool(pool, fmt.Sprint("allowance unlisted ", limit)))
	spend()
	c.Restart()
	wantUse(t, c, "allowance/small", pool.Deliveries())
	spend()
	c.Crash()
	used, _ := leftOf(t, c, "allowance/small").Used.Float64()
	if lost := used - float64(pool.Deliveries()); lost < 0 || lost > limit/100 {
		t.Errorf("the crash forfeited %v, want 0 to 1%% of the limit", lost)
	}
}

func TestReloadsUnderLoadAdmitExactlyTheLimit(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	pool.Behave(harness.Behaviour{Delay: 20 * time.Millisecond})
	// The amount rises with each reload, so that every one meets admitted requests.
	config := func(reloads int) string { return guardedPool(pool, fmt.Sprint("allowance unlisted ", 10+reloads*10)) }
	c := harness.Start(t, config(0))
	underLoad(4, func() {
		if r := c.Acquire("", "small"); r.Err == nil && r.Status != 200 && r.Status != 429 {
			t.Errorf("during a reload: %v", r)
		}
	}, func() {
		for i := 1; i <= 20; i++ {
			c.Reload(config(i))
		}
		pool.WaitDeliveries(210)
	})
	wantRoom(t, 0, acquiring(c, "", "small"))
	wantDelivered(t, pool, 210)
}

func TestARequestSettlesAfterItsConfigIsGone(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 1")
	hold := make(chan struct{})
	pool.Behave(harness.Behaviour{Hold: hold, Status: 409})
	answer := inBackground(acquiring(c, "", "small"))
	pool.WaitDeliveries(1)
	c.Reload(harness.Site("respond nothing"))
	close(hold)
	answer().Want(t, 409)
	pool.Behave(harness.Behaviour{})
	c.Reload(guardedPool(pool, "allowance unlisted 1"))
	wantRoom(t, 1, acquiring(c, "", "small"))
}

func TestACleanStopSettlesTheRequestsThatItDrains(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 1")
	pool.Behave(harness.Behaviour{Delay: time.Second, Status: 409})
	answer := inBackground(acquiring(c, "", "small"))
	pool.WaitDeliveries(1)
	c.Restart()
	answer().Want(t, 409)
	pool.Behave(harness.Behaviour{})
	wantRoom(t, 1, acquiring(c, "", "small"))
}

func TestAFailedReloadChangesNothing(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 3\nceiling 50")
	c.Acquire("", "small").Want(t, 200)
	generous := guardedPool(pool, "allowance unlisted 1000\nceiling 1000 per 1ms")
	for _, broken := range []string{
		generous + "}",
		generous + "http://:{$PORT}/x {\nbudget pool {\nceiling 1\n}\n}",
		generous + "https://localhost:{$PORT} {\ntls missing.pem missing.key\n}",
		generous + "http://other:1 {\nbind unix/" + c.Dir + "/missing/socket\n}", // fails only once apps start
	} {
		for range 3 { // apps start in random order
			if c.TryReload(broken) == nil {
				t.Fatalf("this loaded:\n%s", broken)
			}
		}
	}
	wantUse(t, c, "ceiling", 1)
	wantRoom(t, 2, acquiring(c, "", "small"))
	c.Crash()
	wantRoom(t, 0, acquiring(c, "", "small"))
	wantUse(t, c, "ceiling", 3)
}

func TestValidateWorksBesideALiveServer(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 3")
	c.Acquire("", "small").Want(t, 200)
	if err := c.Validate(guardedPool(pool, "allowance unlisted 1000")); err != nil {
		t.Fatal(err)
	}
	wantRoom(t, 2, acquiring(c, "", "small"))
}

func TestCountersSurviveChangesOfTheConfig(t *testing.T) {
	t.Parallel()
	api := mirrorAPI(t)
	c := harness.Start(t, guardedSite("api", "limit a 10 per day\nlimit b 100 per hour", api))
	for range 4 {
		c.Get("/").Want(t, 200)
	}
	for _, lines := range []string{
		"limit b 100 per hour\nlimit new 100 per day\nlimit a 4 per day",
		"limit a 3 per day",
		"limit a 4 per month",
		"limit a 4 per 2h",
		"limit a 4 per day\ntimezone Pacific/Kiritimati",
		"limit a 4 per week\ntimezone America/Adak",
	} {
		c.Reload(guardedSite("api", lines, api))
		c.Get("/").Want(t, 429, "limit", "a", "used", "4", "remaining", "0")
		c.Crash()
		c.Get("/").Want(t, 429, "limit", "a", "used", "4")
	}
	c.Reload(guardedSite("api", "limit a 6 per day\nlimit b 100 per hour", api))
	wantRoom(t, 2, getting(c, "/"))
	wantUse(t, c, "b", 6)
}

func TestCountersWithoutALimitAreReportedAndKept(t *testing.T) {
	t.Parallel()
	for name, changed := range map[string]string{"renamed": "limit fresh 2 per day", "another by": "limit quota 2 per day {\nby ip\n}"} {
		t.Run(name, func(t *testing.T) {
			api := mirrorAPI(t)
			original := guardedSite("api", "limit quota 2 per day", api)
			c := harness.Start(t, original)
			wantRoom(t, 2, getting(c, "/"))
			c.Reload(guardedSite("api", changed, api))
			c.WaitLog(`"warn"`, "quota")
			c.Get("/").Want(t, 200)
			c.Restart()
			c.Reload(original)
			wantRoom(t, 0, getting(c, "/"))
		})
	}
}
