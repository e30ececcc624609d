package e2e

import (
	"flag"
	"fmt"
	"math/big"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

var (
	linkRounds = flag.Int("link.rounds", 25, "rounds of each random run through both Swarm doors")
	linkSeed   = flag.Uint64("link.seed", 0, "their seed; 0 picks one")
)

func TestARandomRunLeavesBothDoorsAtBeesOwnRecord(t *testing.T) {
	t.Parallel()
	seed := *linkSeed
	if seed == 0 {
		seed = rand.Uint64()
	}
	for _, run := range []struct{ later, unknown bool }{{false, false}, {true, false}, {false, true}, {true, true}} {
		t.Run(fmt.Sprintf("%+v", run), func(t *testing.T) {
			t.Parallel()
			t.Logf("-link.seed %d", seed)
			d := serveTwoDoors(t, harness.PoolSetup{Later: run.later}, "ceiling unlimited", fmt.Sprint("ceiling ", *linkRounds*5/2))
			random, faults := rand.New(rand.NewPCG(seed, 1)), rand.New(rand.NewPCG(seed, 2))
			behaviours := []harness.Behaviour{{}, {}, {}, {Delay: 5 * time.Millisecond}, {Status: 400}, {Status: 429}, {Status: 503}}
			if run.unknown {
				behaviours = append(behaviours, harness.Behaviour{Status: 500}, harness.Behaviour{Drop: true})
			}
			d.pool.Bee.Script(func(*http.Request) harness.Behaviour { return behaviours[faults.IntN(len(behaviours))] })
			for round := range *linkRounds {
				if round == *linkRounds/2 {
					d.pool.Bee.OneAtATime()
				}
				d.randomRound(random, run.unknown)
				all := d.pool.Bee.Spends()
				for name, spends := range map[string][]harness.Spend{"wallet": all, "stamps": slices.DeleteFunc(slices.Clone(all), isPoolsOwn)} {
					if got, want := dailyUse(t, d.Caddy, name), bzzOf(spends); got < want || got > want && !run.unknown {
						t.Fatalf("after round %d, %s has spent %s BZZ, and Bee %s", round, name, got, want)
					}
				}
			}
			spends := d.pool.Bee.Spends()
			t.Logf("Bee made %d of %d transactions, for %s BZZ; the wallet door has %s", len(spends), d.pool.Bee.Deliveries(), bzzOf(spends), dailyUse(t, d.Caddy, "wallet"))
			if !slices.ContainsFunc(spends, isPoolsOwn) || dailyUse(t, d.Caddy, "stamps") == 0 {
				t.Error("the run had no refill, or no purchase")
			}
		})
	}
}

// isPoolsOwn tells refills from the purchases of randomRound, which are for less than a week.
func isPoolsOwn(s harness.Spend) bool {
	return s.PLUR.Cmp(new(big.Int).Lsh(big.NewInt(168*harness.BlocksPerHour*harness.BeePrice), uint(s.Depth))) >= 0
}

// randomRound makes some purchases, extensions and refills at once, and may pause or kill the gateway meanwhile.
func (d twoDoors) randomRound(random *rand.Rand, kills bool) {
	var calls sync.WaitGroup
	defer calls.Wait()
	for range 2 + random.IntN(6) {
		life := []string{`"duration_hours":24`, `"duration_hours":25`, `"duration_hours":25`, `"duration_hours":100`, `"amount":500000007`}[random.IntN(5)]
		depth := 17 + random.IntN(2)
		buy := func() { d.Post(harness.BuyPath, fmt.Sprintf(`{"depth":%d,%s}`, depth, life)) }
		extend := func() { d.Send("PATCH", harness.ExtendPath(harness.BatchID), "{"+life+"}") }
		calls.Go([]func(){buy, buy, buy, extend, extend, func() { d.pool.Refill(depth) }, func() { d.pool.TopUp() }}[random.IntN(7)])
	}
	time.Sleep(time.Duration(random.IntN(5000)) * time.Microsecond)
	switch event := random.IntN(10); {
	case event < 2:
		d.steerWallet("pause")
		calls.Wait()
		d.steerWallet("resume")
	case event == 2 && kills:
		d.Crash()
	}
}
