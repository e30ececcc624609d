//go:build unix

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

func fleetStore(url string) string { return "budget {\nstore valkey " + url + "\n}" }

// fleetStart runs gateways on one config, and returns once each has reached the store.
func fleetStart(t *testing.T, n int, config string, env ...string) (fleet []*harness.Caddy) {
	t.Helper()
	for range n {
		c := harness.Start(t, config, env...)
		fleetAwait(t, c)
		fleet = append(fleet, c)
	}
	return fleet
}

func fleetAwait(t *testing.T, c *harness.Caddy) {
	t.Helper()
	harness.Eventually(t, "the store to be up", func() bool { return c.Admin(http.MethodGet, "/budget/usage", "").Status == http.StatusOK })
}

const fleetLimits = "allowance " + appOrigin + " 1000\nallowance unlisted 0\nceiling 50"

// fleetAcquire asks until it gets an answer other than 503, as a patient client does.
func fleetAcquire(c *harness.Caddy) (r harness.Response) {
	for deadline := time.Now().Add(harness.Patience); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if r = c.Acquire(appOrigin, "small"); r.Status != http.StatusServiceUnavailable {
			break
		}
	}
	return r
}

// fleetUseUp sends 300 requests at once, and then waits for any room that a
// request which timed out has yet to give back.
func fleetUseUp(t *testing.T, pool *harness.Pool, fleet []*harness.Caddy) {
	t.Helper()
	answers := harness.Parallel(300, func(i int) harness.Response { return fleetAcquire(fleet[i%len(fleet)]) })
	if answers[200]+answers[429] != 300 {
		t.Errorf("the answers were %v", answers)
	}
	harness.Eventually(t, "50 deliveries", func() bool { return fleetAcquire(fleet[0]).Status == 429 && pool.Deliveries() >= 50 })
	for _, c := range fleet {
		fleetAcquire(c).Want(t, 429, "detail.limit", "ceiling", "detail.used", "50")
	}
	wantDelivered(t, pool, 50)
	wantUse(t, fleet[0], "allowance/small", 50, fromApp)
}

func TestThreeGatewaysDeliverExactlyTheLimit(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) string{
		"one server": func(t *testing.T) string { return valkeytest.Start(t).URL() },
		"a cluster":  func(t *testing.T) string { return valkeytest.Cluster(t)[0].URL() },
	} {
		t.Run(name, func(t *testing.T) {
			pool := harness.NewPool(t)
			pool.Behave(harness.Behaviour{Delay: 200 * time.Millisecond})
			fleetUseUp(t, pool, fleetStart(t, 3, guardedPool(pool, fleetLimits, fleetStore(start(t)))))
		})
	}
}

func TestAFleetDeliversExactlyTheLimitWhileAGatewayIsKilledAndTheStoreRestarts(t *testing.T) {
	t.Parallel()
	server, pool := valkeytest.Start(t), harness.NewPool(t)
	fleet := fleetStart(t, 3, guardedPool(pool, fleetLimits, fleetStore(server.URL())))
	release := pool.Hold()
	defer release()
	for range 7 {
		inBackground(func() harness.Response { return fleetAcquire(fleet[2]) })
	}
	for range 5 {
		inBackground(func() harness.Response { return fleetAcquire(fleet[0]) })
	}
	pool.WaitDeliveries(12)
	fleet[2].Kill()

	var once atomic.Bool
	restarted := make(chan struct{})
	pool.Script(func(*http.Request) harness.Behaviour {
		if once.CompareAndSwap(false, true) {
			go func() {
				defer close(restarted)
				server.Kill()
				release()
				server.Start()
			}()
		}
		return harness.Behaviour{Hold: restarted}
	})
	fleetUseUp(t, pool, fleet[:2])

	fleet[2].Start()
	fleetAcquire(fleet[2]).Want(t, 429)
	harness.Eventually(t, "the killed gateway's requests to be settled", func() bool { return operatorRead(t, fleet[2]).outcomes["pending"] == 0 })
	story := operatorRead(t, fleet[2])
	harness.Eventually(t, "a gateway to count them, for the alert", func() bool {
		var counted float64
		for _, c := range fleet {
			counted += c.Metrics().Sum("caddy_budget_settlements_total", "outcome=uncertain")
		}
		return counted >= 7
	})
	if story.want(t, 50); story.outcomes["uncertain"] < 7 || story.outcomes["kept"] == 0 {
		t.Errorf("the journal has %v", story.outcomes)
	}
}

func TestAFleetSharesAConcurrentLimitAndAKilledGatewayFreesItsPlaces(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	fleet := fleetStart(t, 2, guardedPool(pool, "limit parallel 2 concurrent", fleetStore(valkeytest.Start(t).URL())))
	release := pool.Hold()
	defer release()
	for range 2 {
		inBackground(func() harness.Response { return fleetAcquire(fleet[0]) })
	}
	pool.WaitDeliveries(2)
	fleetAcquire(fleet[1]).Want(t, 429)
	fleet[0].Kill()
	release()
	harness.Eventually(t, "the places to be freed", func() bool { return fleetAcquire(fleet[1]).Status == 200 })
	wantDelivered(t, pool, 3)
}

func TestAFleetStaysExactThroughASentinelFailover(t *testing.T) {
	t.Parallel()
	servers, pool := valkeytest.Replicate(t), harness.NewPool(t)
	fleet := fleetStart(t, 2, guardedPool(pool, fleetLimits, fleetStore(servers.URL())))
	for i := range 20 {
		fleetAcquire(fleet[i%2]).Want(t, 200)
	}
	servers.CatchUp()
	servers.Primary.Kill()
	fleet[0].Acquire(appOrigin, "small").Want(t, 503, "code", "BUDGET_UNAVAILABLE")
	fleetUseUp(t, pool, fleet)
}

func TestAFrozenStoreRefusesOnlySpendingAndAlsoAtTheStart(t *testing.T) {
	t.Parallel()
	server, pool := valkeytest.Start(t), harness.NewPool(t)
	config := guardedPool(pool, "ceiling 2", fleetStore(server.URL()))
	running := fleetStart(t, 1, config)[0]
	fleetAcquire(running).Want(t, 200)

	server.Freeze()
	fleet := []*harness.Caddy{running, harness.Start(t, config)}
	for _, c := range fleet {
		for range 3 {
			c.Acquire(appOrigin, "small").Want(t, 503, "code", "BUDGET_UNAVAILABLE")
		}
		c.Get(harness.StatusPath).Want(t, 200)
		c.WaitLog("spending requests get 503", server.Addr)
		if up := c.Metrics().Select("caddy_budget_store_up"); len(up) != 1 || up.Sum("caddy_budget_store_up") != 0 {
			t.Errorf("the metric is %v", up)
		}
		c.Reload(config)
	}
	server.Thaw()
	fleetAwait(t, running)
	fleetAcquire(fleet[1]).Want(t, 200)
	fleetAcquire(running).Want(t, 429)
	wantDelivered(t, pool, 2)
}

func TestAnOperatorSeesAndSteersTheFleetFromAnyGateway(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t)
	fleet := fleetStart(t, 2, harness.Site(fmt.Sprintf(`budget_dashboard /dashboard open
		budget /call api {
			limit tokens 100 tokens per month {
				by {header.X-Api-Key}
				cost {budget.body.most}
				settle {budget.response.body.used}
			}
		}
		reverse_proxy %s`, mirrorAPI(t)), fleetStore(server.URL())))
	a, b := fleet[0], fleet[1]
	const key = "sk-very-secret"
	call := func(c *harness.Caddy, headers ...string) harness.Response {
		return c.Post("/call", `{"most":50,"used":30}`, append(headers, "X-Api-Key: "+key)...)
	}
	becomes := func(c *harness.Caddy, status int) {
		t.Helper()
		harness.Eventually(t, fmt.Sprint("a ", status), func() bool { return call(c).Status == status })
	}
	call(a).Want(t, 200)
	call(b, "Reply-Status: 422").Want(t, 422)
	call(b).Want(t, 200)
	call(a).Want(t, 429, "used", "60")

	b.MustRun("budget", "grant", "api", "tokens", key, "10")
	becomes(a, 200)
	b.MustRun("budget", "pause", "api")
	becomes(a, 503)
	a.MustRun("budget", "resume", "api")
	a.Restart()
	fleetAwait(t, a)
	operatorJSON(a, "usage").Want(t, 200, "counters.0.used", "90", "counters.0.allowance", "110")
	operatorJSON(b, "journal").Want(t, 200, "entries.0.action", "resume", "entries.2.cost", "30", "entries.3.action", "grant", "entries.5.outcome", "refunded")
	wantWords(t, operatorTable(b, "history"), "tokens 90")
	wantWords(t, b.Get("/dashboard").Want(t, 200).Body, `data-budget="api"`, "tokens", "h:")
	a.MustRun("budget", "reset", "api", "tokens", key)
	becomes(b, 200)

	if _, err := a.Run("budget", "backup", "copy.db"); err == nil || !strings.Contains(err.Error(), "back up its server") {
		t.Errorf("backup: %v", err)
	}
	wantNoWords(t, server.Written(), key)
}

func TestSignedKeysComeNoFasterFromAFleet(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t)
	fleet := []*keysServer{keysInstall(t), keysInstall(t)}
	for _, s := range fleet {
		s.Configure(harness.Site(keysBlock(), fleetStore(server.URL())))
		s.Start()
		fleetAwait(t, s.Caddy)
	}
	if answers := harness.Parallel(50, func(i int) harness.Response { return fleet[i%2].ask("device", "") }); answers[200] != 1 || answers[429] != 49 {
		t.Errorf("the answers were %v", answers)
	}
	for i, device := range []string{"d1", "d2", "d3", "d1"} {
		fleet[i%2].ask(device, keysPro).Want(t, 200)
	}
	fleet[0].ask("d4", keysPro).Want(t, 403, "code", "DEVICE_LIMIT_REACHED")
	fleet[0].ask("d2", keysPro).Want(t, 200)
}

func TestAStoreThatWouldForgetIsRefusedAndOneThatHasIsReported(t *testing.T) {
	t.Parallel()
	server, pool := valkeytest.Start(t, "maxmemory-policy volatile-lru"), harness.NewPool(t)
	c := harness.Start(t, guardedPool(pool, "ceiling 5", fleetStore(server.URL())))
	c.Acquire(appOrigin, "small").Want(t, 503)
	c.WaitLog(`"level":"error"`, "set maxmemory-policy noeviction")
	server.Do("CONFIG", "SET", "maxmemory-policy", "noeviction")
	fleetAcquire(c).Want(t, 200)

	const created = "caddy_budget_ledger_created_timestamp_seconds"
	before := c.Metrics().Sum(created)
	time.Sleep(time.Until(time.Unix(int64(before)+1, 0))) // the metric may count whole seconds
	server.Do("FLUSHALL")
	c.WaitLog(`"level":"error"`, "has come back empty")
	harness.Eventually(t, "the time of creation to change", func() bool { return c.Metrics().Sum(created) > before })
}
