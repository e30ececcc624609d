package reconcile

import (
	"context"
	"errors"
	"flag"
	"maps"
	"math/big"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func TestSpendingAroundTheGatewayIsJournalledOnce(t *testing.T) {
	g, old := newRig(t)
	id := g.buy(17)
	g.withdraw(bzz(-50)) // a deposit does not hide it
	if e := g.want("buy 1.31072").Outside[0]; e.Details.Get(DetailBatch) != id || len(e.Lines) > 0 {
		t.Errorf("the entry is %+v", e)
	}
	if text := g.events[0].Text; !strings.Contains(text, "1.31072 BZZ") || strings.Contains(text, id) {
		t.Errorf("the event says %q", text)
	}
	g.topUp(old)
	g.want("topup 10.48576")
	g.dilute(g.buy(17), 20)
	g.want("buy 1.31072")
	g.withdraw(bzz(7))
	g.want("transfer 7")
	g.reconciler = g.gateway()
	if g.want(); len(g.journal(budget.ActionOutside)) != 4 {
		t.Errorf("the journal has %+v", g.journal(budget.ActionOutside))
	}
}

func TestNoFalseAlarm(t *testing.T) {
	for name, steps := range map[string]func(g *rig, old string){
		"a deposit": func(g *rig, _ string) { g.withdraw(bzz(-5)) },
		"a purchase in flight for a long time": func(g *rig, _ string) {
			end, id := g.request(OpBuy, "", someAmount, 17), g.buy(17)
			g.want()
			g.pass(2 * flightTime)
			g.want()
			end(budget.Kept, id)
		},
		"a top-up and a dilution": func(g *rig, old string) {
			end := g.request(OpTopUp, old, someAmount, 20)
			g.topUp(old)
			g.pass(minute)
			g.want()
			end(budget.Kept, "")
			g.request(OpDilute, old, 0, 22)(budget.Kept, "")
			g.dilute(old, 22)
		},
		"a batch that expires unseen": func(g *rig, _ string) {
			g.request(OpBuy, "", someAmount, 17)(budget.Kept, "gone")
			g.withdraw(price(big.NewInt(someAmount), 17))
			g.pass(2 * day)
		},
		"a purchase for an owner": func(g *rig, _ string) {
			g.request(OpForOwner, "", someAmount, 17)(budget.Kept, "elsewhere")
			g.request(OpForOwner, "", someAmount, 17)(budget.Kept, "here")
			g.batches["here"] = &batch{depth: 17, amount: big.NewInt(someAmount)}
		},
		"a Bee that is down, and then syncs anew": func(g *rig, old string) {
			g.down = errors.New("status 503")
			if _, err := g.Reconcile(g.t.Context(), g.store); err == nil {
				g.t.Error("a Bee that is down was reconciled")
			}
			if result, err := g.Latest(); result == nil || err == nil {
				g.t.Errorf("the latest is %v, %v; want the last result and the error", result, err)
			}
			b := g.batches[old]
			g.down, g.batches = nil, map[string]*batch{}
			g.want()
			g.batches[old], b.amount = b, sum(b.amount, b.amount)
		},
		"a purchase through a second budget": func(g *rig, _ string) {
			limit := *g.budget.Limits[0]
			limit.Budget = "with-another-name"
			g.others, g.budget = []*budget.Budget{g.budget}, &budget.Budget{Name: limit.Budget, Limits: []*budget.Limit{&limit}}
			g.request(OpBuy, "", someAmount, 17)(budget.Kept, g.buy(17))
		},
		"another node": func(g *rig, _ string) {
			g.wallet, g.balance = "0x2", bzz(1)
			g.batches["its own"] = &batch{depth: 17, amount: big.NewInt(someAmount)}
		},
	} {
		t.Run(name, func(t *testing.T) {
			g, old := newRig(t)
			g.lag = 45 * budget.Second
			steps(g, old)
			for _, wait := range []budget.Micros{0, minute, flightTime, chargeLife, minute} {
				g.pass(wait)
				g.want()
			}
			// Nor does it hide what comes later.
			g.withdraw(bzz(1))
			g.want("transfer 1")
		})
	}
}

func TestAnUncertainRequestIsConfirmedByItsOwnBatchOnly(t *testing.T) {
	g, old := newRig(t)
	g.request(OpBuy, "", someAmount, 17)(budget.Uncertain, "")
	g.request(OpTopUp, old, someAmount, 20)(budget.Uncertain, "")
	g.buy(18)
	g.want("buy 2.62144")

	// The same purchase is in flight, so a new batch may be either one's.
	end := g.request(OpBuy, "", someAmount, 17)
	late, answered := g.buy(17), g.buy(17)
	g.want()
	end(budget.Kept, answered)
	g.request(OpBuy, "", someAmount, 17) // one that began later has no part in it
	g.topUp(old)
	g.want("confirmed", "confirmed")
	var kept []string
	for _, e := range g.journal(budget.ActionCharge) {
		if e.Outcome == budget.Kept {
			kept = append(kept, e.Details.Get(DetailBatch))
		}
	}
	if slices.Sort(kept); !slices.Equal(kept, []string{old, late, answered}) {
		t.Errorf("the kept entries have the batches %q", kept)
	}
	g.want()
}

func TestARequestThatIsGivenBackExplainsNothing(t *testing.T) {
	g, _ := newRig(t)
	end := g.request(OpBuy, "", someAmount, 17)
	g.buy(17)
	g.want()
	end(budget.Refunded, "")
	g.want("buy 1.31072")
}

func TestAPaymentIsNotCountedAgainWhenItsBatchAppears(t *testing.T) {
	g, _ := newRig(t)
	g.lag = 45 * budget.Second
	g.buy(17)
	if found := g.compareNow(true).Outside; len(found) > 0 {
		t.Errorf("the regular comparison did not wait for the batch: %+v", found)
	}
	g.pass(minute)
	g.want("buy 1.31072")

	g.buy(17)
	g.want("transfer 1.31072")
	g.pass(minute)
	g.want()
}

func TestTheWalletIsLowUnderThreeDaysAtTheWeeksPace(t *testing.T) {
	g, _ := newRig(t)
	for range 14 {
		g.pass(day)
		g.request(OpBuy, "", someAmount, 17)(budget.Kept, g.buy(17))
		g.pass(120 * minute)
		g.want()
		g.pass(-120 * minute)
	}
	g.pass(120 * minute)
	result := g.want()
	if result.Pace != someCost || result.Balance != inSteps(g.balance, plurPerStep) || result.Gas.String() != "2.5" || len(g.events) > 0 {
		t.Fatalf("the result is %+v, with the events %v", result, g.events)
	}
	g.wallet, g.balance = "0x2", bzz(12)
	g.want()
	g.request(OpBuy, "", someAmount, 19)(budget.Kept, g.buy(19))
	g.want()
	g.pass(minute)
	g.want()
	if len(g.events) != 2 || g.events[0].Name != budget.EventWalletLow || g.events[0].Cause != g.events[1].Cause {
		t.Errorf("want one cause, told twice; got %+v", g.events)
	}
}

func TestAFleetJournalsOnce(t *testing.T) {
	g, _ := newRig(t)
	for range 20 {
		g.buy(17)
	}
	var fleet sync.WaitGroup
	for range 4 {
		fleet.Go(func() {
			if _, err := g.gateway().Reconcile(t.Context(), g.store); err != nil {
				t.Error(err)
			}
		})
	}
	if fleet.Wait(); len(g.journal(budget.ActionOutside)) != 20 {
		t.Errorf("20 purchases made %d entries", len(g.journal(budget.ActionOutside)))
	}
}

// dying is a store that fails just after it has recorded one entry.
type dying struct{ budget.Store }

func (d dying) Record(ctx context.Context, e *budget.Entry) error {
	return errors.Join(d.Store.Record(ctx, e), budget.ErrUnavailable)
}

func TestEntriesThatAGatewayLeftHalfWrittenAreFinished(t *testing.T) {
	t.Parallel()
	g, _ := newRig(t)
	g.buy(17)
	g.buy(17)
	if _, err := g.Reconcile(t.Context(), dying{g.store}); err == nil {
		t.Fatal("the store did not fail")
	}
	g.reconciler = g.gateway()
	if g.want("buy 1.31072"); len(g.journal(budget.ActionOutside)) != 2 || !strings.Contains(g.events[0].Text, "2.62144 BZZ") {
		t.Errorf("the journal has %+v, and the events are %+v", g.journal(budget.ActionOutside), g.events)
	}
}

var seeds = flag.Uint64("seeds", 16, "how many random histories to reconcile")

// The purchases look alike, overlap, fail in every way and are listed late.
func TestWhatIsJournalledAsOutsideIsWhatWentAround(t *testing.T) {
	for seed := range *seeds {
		g, old := newRig(t)
		g.lag, g.balance = 45*budget.Second, bzz(1e6)
		g.want()
		random := rand.New(rand.NewPCG(seed, 0))
		var around budget.Amount
		var unanswered int
		ending := map[int]func(){}
		for step := range 150 {
			switch outcome := []budget.Outcome{budget.Kept, budget.Uncertain, budget.Refunded}[random.IntN(3)]; random.IntN(8) {
			case 0:
				g.buy(17)
				around += someCost
			case 1:
				g.topUp(old)
				around += 8 * someCost
			case 2:
				g.withdraw(bzz(-3))
			case 3, 4:
				end, id := g.request(OpBuy, "", someAmount, 17), ""
				if outcome != budget.Refunded {
					id = g.buy(17)
				}
				if outcome == budget.Uncertain {
					id = ""
				}
				ending[step] = func() { end(outcome, id) }
			case 5:
				end := g.request(OpTopUp, old, someAmount, 20)
				if outcome != budget.Refunded {
					g.topUp(old)
				}
				ending[step] = func() { end(outcome, "") }
			default:
				g.compareNow(true)
			}
			for _, began := range slices.Sorted(maps.Keys(ending)) {
				if random.IntN(4) == 0 || step == 149 {
					ending[began]()
					delete(ending, began)
				}
			}
			g.pass(budget.Micros(random.IntN(30)) * budget.Second)
		}
		for range 30 {
			g.pass(minute)
			g.compareNow(true)
		}
		var found budget.Amount
		for _, e := range g.journal(budget.ActionOutside) {
			found += e.Cost
		}
		for _, e := range g.journal(budget.ActionCharge) {
			if e.Outcome == budget.Uncertain {
				unanswered++
			}
		}
		if found != around || unanswered > 0 {
			t.Errorf("seed %d: %s BZZ went around, %s are journalled, and %d requests stay uncertain", seed, around, found, unanswered)
		}
	}
}
