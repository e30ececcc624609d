// Command torture drives random load through the real binary while it kills,
// stops and reloads it, callers hang up or break their uploads, upstreams fail,
// and an operator grants and sets amounts. After every restart it compares each
// counter with the upstream's own record. Nothing that was spent may be missing or
// past the limit. After a clean stop the two must be equal; a kill may forfeit
// only the whole requests in flight and the room that was written ahead of use.
//
//	go run ./e2e/torture -kills 1000
package main

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func main() {
	kills := flag.Int("kills", 100, "how often to kill -9 the gateway")
	seed := flag.Uint64("seed", rand.Uint64(), "decides limits, requests and faults, but not their timing")
	flag.Parse()
	harness.Main(func(t harness.T) { fmt.Print(torture(t, *kills, *seed)) })
}

// killsPerLedger is about how long the limits last before they are all spent.
const killsPerLedger = 25

func torture(t harness.T, kills int, seed uint64) *report {
	t.Logf("seed %d", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	r, start := new(report), time.Now()
	for r.kills < kills && !t.Failed() {
		g := newGateway(t, random, r)
		for last := min(kills, r.kills+killsPerLedger); r.kills < last && !t.Failed(); {
			g.round()
		}
		g.finish()
	}
	r.took = time.Since(start)
	return r
}

// report holds the figures of a run.
type report struct {
	took                          time.Duration
	kills, stops, reloads         int
	requests, refused, unanswered int
	broken, spends                int
	grants, repeats, sets         int
	counters, exhausted           int
	// checks counts comparisons of a counter with the record; ahead, those that
	// found more forfeited than was in flight.
	checks, ahead int
	violations    int
	// worstAhead is the most that one crash forfeited beyond the requests in
	// flight, as a share of the limit.
	worstAhead float64
}

func (r *report) String() string {
	return fmt.Sprintf(`%d kills, %d clean stops and %d reloads in %v
%d requests: %d refused, %d without an answer, %d broken or stalled uploads; the upstreams recorded %d spends
%d grants, %d repeats of a grant's id and %d amounts set
%d counters, of which %d ran out; %d comparisons with the upstreams' records
%d found room forfeited beyond the requests in flight, at most %.2f%% of a limit
%d violations
`, r.kills, r.stops, r.reloads, r.took.Round(time.Second), r.requests, r.refused, r.unanswered, r.broken, r.spends,
		r.grants, r.repeats, r.sets,
		r.counters, r.exhausted, r.checks, r.ahead, 100*r.worstAhead, r.violations)
}
