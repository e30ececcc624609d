package swarm

import (
	"fmt"
	"math/big"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Callers' purchases that are all alike, and refills, pass the wallet door in any
// order. The front door ends with what Bee spent, and with more only if that is unknown.
func TestTheLinkChargesAsManyPurchasesAsWereLetThrough(t *testing.T) {
	n := testNode(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"currentPrice":"24000"}`) })
	ordered := order{op: opBuy, depth: 17, hours: big.NewInt(25), rate: someRate}
	rapid.Check(t, func(rt *rapid.T) {
		l, spent, charged, unknown := &link{node: n}, 0, 0, false
		var flows [][]func()
		for i := range rapid.IntRange(1, 6).Draw(rt, "purchases") {
			var e *expected
			var a *attempt
			f := fate{outcome: rapid.SampledFrom([]budget.Outcome{budget.Kept, budget.Refunded, budget.Uncertain}).Draw(rt, "at Bee")}
			status, shown := http.StatusBadGateway, budget.Uncertain
			if f.outcome == budget.Kept {
				status, shown, f.batch = http.StatusCreated, budget.Kept, fmt.Sprint(i)
			}
			arrive := func(hours int64) func() {
				return func() {
					a = l.announce(t.Context(), order{op: opBeeBuy, depth: 17, amount: someRate.worth(big.NewInt(hours))})
				}
			}
			end := func() { l.record(a, f) }
			if rapid.IntRange(0, 3).Draw(rt, "kind") == 0 {
				flows = append(flows, []func(){arrive(169), end})
				continue
			}
			if f.outcome != budget.Refunded {
				spent, unknown = spent+1, unknown || f.outcome == budget.Uncertain
			}
			flows = append(flows, []func(){func() { e = l.expect(t.Context(), ordered, "", atOnce) }, arrive(25), end, func() {
				seen, found := l.resolve(e, status, shown, f.batch)
				if shown == budget.Kept && seen.batch != f.batch {
					rt.Errorf("the purchase of batch %s is explained by %+v", f.batch, seen)
				}
				if !found || seen.outcome != budget.Refunded {
					charged++
				}
			}})
		}
		for len(flows) > 0 {
			i := rapid.IntRange(0, len(flows)-1).Draw(rt, "next")
			if flows[i][0](); len(flows[i]) == 1 {
				flows = append(flows[:i], flows[i+1:]...)
			} else {
				flows[i] = flows[i][1:]
			}
		}
		if charged < spent || charged > spent && !unknown || len(l.open) > 0 {
			rt.Fatalf("%d purchases are charged and %d are open, but %d were let through", charged, len(l.open), spent)
		}
	})
}

func TestAnOrderWaitsOnlyForRecentOnesThatItCouldBeTakenFor(t *testing.T) {
	hours := func(depth int, n int64) order {
		return order{op: opBuy, depth: depth, hours: big.NewInt(n), rate: someRate}
	}
	for _, c := range []struct {
		name      string
		next      order
		turn      turn
		age, want time.Duration
	}{
		{"the same", hours(17, 25), afterLike, 0, budget.Patience},
		{"the same, later", hours(17, 25), afterLike, time.Second, budget.Patience - time.Second},
		{"the same, by amount", order{op: opBuy, depth: 17, amount: someRate.worth(big.NewInt(25))}, afterLike, 0, budget.Patience},
		{"after one that is stuck", hours(17, 25), afterLike, time.Minute, 0},
		{"another depth", hours(20, 25), afterLike, 0, 0},
		{"another life", hours(17, 48), afterLike, 0, 0},
		{"an extension", order{op: opExtend, batch: someBatch, hours: big.NewInt(25), rate: someRate}, afterLike, 0, 0},
		{"a payer", hours(20, 48), afterAll, 0, payerPatience},
	} {
		synctest.Test(t, func(t *testing.T) {
			l := new(link)
			l.expect(t.Context(), hours(17, 25), "", atOnce)
			time.Sleep(c.age)
			began := time.Now()
			time.AfterFunc(time.Millisecond, func() { l.expect(t.Context(), c.next, "", atOnce) }) // this one comes later
			if l.expect(t.Context(), c.next, "", c.turn); time.Since(began) != c.want {
				t.Errorf("%s waits for %s, want %s", c.name, time.Since(began), c.want)
			}
		})
	}
}

func TestThePoolsSecondTryIsStillTheCallersPurchase(t *testing.T) {
	l, amount := new(link), big.NewInt(9e8)
	e := l.expect(t.Context(), order{op: opBuy, depth: 17, amount: amount}, "", atOnce)
	for _, outcome := range []budget.Outcome{budget.Refunded, budget.Kept} {
		a := l.announce(t.Context(), order{op: opBeeBuy, depth: 17, amount: amount})
		if l.record(a, fate{outcome: outcome}); a.orderedBy != e {
			t.Errorf("the attempt that was %s is taken for the pool's own", outcome)
		}
	}
	if a := l.announce(t.Context(), order{op: opBeeBuy, depth: 17, amount: amount}); a.orderedBy != nil {
		t.Error("one order explains two purchases")
	}
}

func TestAnAddressReachesOnlyTheListenersThatItCanConnectTo(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"127.0.0.1", "127.0.0.1"}: true, {"localhost", "127.0.0.1"}: true, {"127.0.0.2", ""}: true, {"::1", "0.0.0.0"}: true, {"0.0.0.0", "127.0.0.1"}: true,
		{"127.0.0.2", "127.0.0.1"}: false, {"198.51.100.7", ""}: false,
	} {
		if reaches(pair[0], pair[1]) != want {
			t.Errorf("%s reaches a listener on %q: %t", pair[0], pair[1], !want)
		}
	}
}
