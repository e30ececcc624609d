//go:build unix

package valkeystore

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

// wantUnavailable checks that a request fails, and says why.
func (g gateway) wantUnavailable(l *budget.Limit, cause string) {
	g.t.Helper()
	if ok, err := g.spend(charge(l, "", one)); ok || !errors.Is(err, budget.ErrUnavailable) || !strings.Contains(err.Error(), cause) {
		g.t.Fatalf("admitted: %v, with the error %v; want it unavailable because of %q", ok, err, cause)
	}
}

func TestALostReplyChargesAndRefundsOnce(t *testing.T) {
	t.Parallel()
	relay, l := newRelay(t, valkeytest.Start(t).Addr), hourly("n", 10*one)
	g := open(t, relay.url, Options{}, l)
	g.mustSpend(charge(l, "", 4*one))
	g.wantUsed(l, "", 4*one)
	lose := func(what string, replies int64, step func()) {
		relay.lose.Store(replies)
		if step(); relay.lose.Load() > 0 {
			t.Fatalf("no reply to the %s was lost", what)
		}
	}

	var reservation budget.Reservation
	var r *budget.Request
	lose("charge", 2, func() { reservation, r = g.admit(charge(l, "", 3*one)) })
	g.wantUsed(l, "", 7*one)
	lose("refund", 2, func() { must(t, settle(t, reservation, r, budget.Refunded)) })
	g.wantUsed(l, "", 4*one)
	lose("grant", 1, func() {
		lane, _ := g.lane("api")
		must(t, lane.do(func(m *message) {
			m.step(stepGrant).count(m.counter(lane.tableOf(l), "", ""))
			m.steps.amount(one)
		}, nil))
	})
	if got := g.standing(charge(l, "", 0)).Allowance; got != 11*one {
		t.Errorf("the allowance is %s, want 11", got)
	}
	g.wantOutcomes("[kept:1 refunded:1]")
}

func TestGrowthThatOutlastsItsCallersPatienceIsGivenBackWithTheRest(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 10*one)
	g := open(t, server.URL(), Options{}, l)
	g.mustSpend(charge(l, "", one))
	reservation, r := g.admit(charge(l, "", 2*one))
	server.Freeze()
	if _, err := reservation.Grow(t.Context(), 0, 3*one); !errors.Is(err, budget.ErrUnavailable) {
		t.Errorf("growing on a frozen server returned %v", err)
	}
	_ = settle(t, reservation, r, budget.Refunded) // it is written when the server is back
	server.Thaw()
	g.wantUsed(l, "", one)
	g.wantOutcomes("[kept:1 refunded:1]")
}

func TestAFrozenServerFailsRequestsAndChargesNoneOfThem(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 10*one)
	g := open(t, server.URL(), Options{}, l)
	reservation, r := g.admit(charge(l, "", 2*one))
	g.mustSpend(charge(l, "", one))

	server.Freeze()
	for range 100 { // only the first waits; at 1.5 s each, these would time the test out
		g.wantUnavailable(l, "no answer")
	}
	if err := settle(t, reservation, r, budget.Refunded); !errors.Is(err, budget.ErrUnavailable) {
		t.Errorf("a refund to a frozen server returned %v", err)
	}
	g.waitLog("error the ledger cannot be used")
	server.Thaw()
	g.wantUsed(l, "", one)
	g.waitLog("the ledger works again")
	g.mustSpend(charge(l, "", 9*one))
}

func TestASlowServerFailsRequestsAndChargesNoneOfThem(t *testing.T) {
	t.Parallel()
	relay, l := newRelay(t, valkeytest.Start(t).Addr), hourly("n", 10*one)
	g := open(t, relay.url, Options{}, l)
	relay.delay.Store(int64(budget.Patience + 200*time.Millisecond))
	g.wantUnavailable(l, "no answer")
	relay.delay.Store(0)
	g.wantUsed(l, "", 0)
}

func TestAServerThatIsDownOrFrozenAtTheStartIsUsedOnceItIsUp(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.New(t, valkeytest.Redis), hourly("n", 10*one)
	down := open(t, server.URL(), Options{}, l)
	down.wantUnavailable(l, "connection refused")
	if _, err := down.Hasher(t.Context()); !errors.Is(err, budget.ErrUnavailable) {
		t.Errorf("a hasher without a secret: %v", err)
	}
	server.Start()
	down.mustSpend(charge(l, "", one))

	server.Freeze()
	frozen := open(t, server.URL(), Options{}, l)
	frozen.wantUnavailable(l, "")
	server.Thaw()
	frozen.mustSpend(charge(l, "", one))
	frozen.wantUsed(l, "", 2*one)
}

func TestAWindowThatChangesDuringAnOutageIsCarriedOverAfterIt(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 10*one)
	g := open(t, server.URL(), Options{}, l)
	g.mustSpend(charge(l, "", one))
	server.Kill()
	longer := hourly("n", 10*one)
	longer.Window = budget.RollingWindow(1000 * time.Hour)
	g.Configure([]*budget.Limit{longer}, budget.DefaultRetain)
	server.Start()
	harness.Eventually(t, "the use to be carried over", func() bool {
		return time.Until(g.standing(charge(longer, "", 0)).ResetsAt.Time()) > 999*time.Hour
	})
}

func TestTheCountIsExactThroughARestartAndLostScripts(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*valkeytest.Server){
		"kill -9":      func(s *valkeytest.Server) { s.Kill(); s.Start() },
		"SCRIPT FLUSH": func(s *valkeytest.Server) { s.Do("SCRIPT", "FLUSH") },
	} {
		t.Run(name, func(t *testing.T) {
			server, l := valkeytest.Start(t), hourly("n", 400*one)
			gateways := []gateway{open(t, server.URL(), Options{}, l), open(t, server.URL(), Options{}, l)}
			admitted := spendAll(gateways, 400, func() { fault(server) }, charge(l, "", one))
			// What a request that timed out had taken comes back a moment later.
			harness.Eventually(t, "all of the limit to be admitted", func() bool {
				if ok, _ := gateways[0].spend(charge(l, "", one)); ok {
					admitted++
				}
				return admitted >= 400
			})
			if gateways[1].wantUsed(l, "", 400*one); admitted != 400 {
				t.Errorf("admitted %d of 400", admitted)
			}
			if log := gateways[0].logText() + gateways[1].logText(); strings.Contains(log, "lost") || strings.Contains(log, "come back empty") {
				t.Errorf("a false alarm:\n%s", log)
			}
		})
	}
}

func TestAScriptThatFailsHalfWayIsNotRunAgain(t *testing.T) {
	t.Parallel()
	server, l, slots := valkeytest.Start(t), hourly("n", 10*one), windowed(hourly("slots", one), budget.ConcurrentWindow())
	g := open(t, server.URL(), Options{}, l, slots)
	g.mustSpend(charge(l, "", one))
	g.wantUsed(l, "", one)
	server.Do("ACL", "SETUSER", "default", "-persist")
	if _, err := g.spend(charge(l, "", one), charge(slots, "", one)); !errors.Is(err, budget.ErrUnavailable) {
		t.Fatalf("got %v, want ErrUnavailable", err)
	}
	server.Do("ACL", "SETUSER", "default", "+persist")
	g.wantUsed(l, "", 2*one) // it had been charged, and must err on that side
	g.takeOverAll()
	g.mustSpend(charge(slots, "", one), charge(l, "", one))
}

func TestAServerThatComesBackEmptyIsReported(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 10*one)
	g := open(t, server.URL(), Options{}, l)
	g.mustSpend(charge(l, "", one))
	g.waitLog("warn created a new, empty ledger")
	identity := func() (string, budget.Micros) {
		hasher, err := g.Hasher(t.Context())
		must(t, err)
		summary, err := g.Summary(t.Context(), nil)
		must(t, err)
		return hasher.Hash("caller"), summary.Created
	}
	hash, created := identity()

	server.Kill()
	server.Wipe()
	server.Start()
	g.mustSpend(charge(l, "", one))
	g.waitLog("error the server has come back empty")
	g.waitLog("error the server has lost the counters of a budget")
	if newHash, newCreated := identity(); newHash != hash || newCreated <= created {
		t.Errorf("the hash went from %s to %s, and the time of creation from %d to %d", hash, newHash, created, newCreated)
	}
}

func TestASentinelFailoverKeepsWhatWasReplicated(t *testing.T) {
	t.Parallel()
	servers := valkeytest.Replicate(t)
	checkFailover(t, servers.URL(), servers)
}

func TestAClusterFailoverKeepsWhatWasReplicated(t *testing.T) {
	t.Parallel()
	nodes := valkeytest.Cluster(t)
	primary := valkeytest.Holder(nodes, keysOf(DefaultPrefix, "api").state)
	// The gateways are told only of the node that will fail.
	checkFailover(t, primary.URL(), valkeytest.Replicated{Primary: primary, Replica: valkeytest.Follow(nodes, primary)})
}

func checkFailover(t *testing.T, url string, servers valkeytest.Replicated) {
	l := hourly("n", 50*one)
	gateways := []gateway{open(t, url, Options{}, l), open(t, url, Options{}, l)}
	gateways[0].mustSpend(charge(l, "", 20*one))
	reservation, r := gateways[1].admit(charge(l, "", 5*one))
	servers.CatchUp()
	servers.Primary.Kill()
	gateways[0].wantUnavailable(l, "")
	_ = settle(t, reservation, r, budget.Refunded) // it is written to the next primary

	for _, g := range gateways {
		g.standing(charge(l, "", 0)) // until each is back, it may hold what it has yet to give back
	}
	for _, g := range gateways {
		g.wantUsed(l, "", 20*one)
	}
	if admitted := spendAll(gateways, 30, func() {}, charge(l, "", one)); admitted != 30 {
		t.Errorf("admitted %d of the 30 that were left", admitted)
	}
}

func TestAFailoverThatLosesWritesIsReportedAndRefundsNobodyElse(t *testing.T) {
	t.Parallel()
	servers, l := valkeytest.Replicate(t), hourly("n", 50*one)
	g := open(t, servers.URL(), Options{}, l)
	g.mustSpend(charge(l, "", 20*one))
	g.wantUsed(l, "", 20*one)
	servers.CatchUp()
	servers.Replica.Do("CONFIG", "SET", "masterauth", "wrong") // so that it cannot follow
	servers.Replica.Do("CONFIG", "SET", "masteruser", "nobody")
	servers.Primary.Do("CLIENT", "KILL", "TYPE", "replica")
	reservation, r := g.admit(charge(l, "", 5*one))
	servers.Primary.Kill()

	g.waitLog("error the server has lost its last writes")
	g.wantUsed(l, "", 20*one)
	must(t, settle(t, reservation, r, budget.Refunded))
	g.wantUsed(l, "", 20*one)
}

func TestAClusterIsExactWhileASlotMovesAndOutlivesANode(t *testing.T) {
	t.Parallel()
	nodes := valkeytest.Cluster(t)
	caller, ceiling := hourly("caller", 1000*one, budget.ByOrigin), hourly("ceiling", 300*one)
	gateways := []gateway{open(t, nodes[0].URL(), Options{}, caller, ceiling), open(t, nodes[1].URL(), Options{}, caller, ceiling)}
	state := keysOf(DefaultPrefix, "api").state
	from := valkeytest.Holder(nodes, state)
	to := nodes[0]
	if to == from {
		to = nodes[1]
	}
	admitted := spendAll(gateways, 300, func() { valkeytest.MoveSlot(nodes, state, to) }, charge(caller, "k", one), charge(ceiling, "", one))
	gateways[0].standing(charge(ceiling, "", 0))
	gateways[1].standing(charge(ceiling, "", 0))
	harness.Eventually(t, "all of the limit to be admitted", func() bool {
		if ok, _ := gateways[0].spend(charge(caller, "k", one), charge(ceiling, "", one)); ok {
			admitted++
		}
		return admitted >= 300
	})
	if gateways[0].wantUsed(caller, "k", 300*one); admitted != 300 || valkeytest.Holder(nodes, state) != to {
		t.Errorf("admitted %d of 300, or the slot has not moved", admitted)
	}

	for _, node := range nodes {
		if node != to {
			node.Kill()
			break
		}
	}
	gateways[1].mustSpend(charge(caller, "k", one))
}
