// Command bench measures the gateway against its baselines, side by side in one
// run, on loopback. It prints the tables of docs/performance.md.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddy-budget/caddy-budget/caddymodule"
	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
)

// The command is also the Caddy that it measures, which lets it slow the disk
// down. These variables tell it so.
const (
	asCaddy   = "BENCH_AS_CADDY"
	syncDelay = "BENCH_SYNC_DELAY"
)

// bench is one run.
type bench struct {
	harness.T
	only   *regexp.Regexp
	rounds int
	round  time.Duration
	keys   int
	// profiles is a folder for a CPU profile of each contender, or empty.
	profiles string
}

func main() {
	if os.Getenv(asCaddy) != "" {
		runCaddy()
		return
	}
	b := new(bench)
	only := flag.String("only", "", "run only the rows whose name matches this `regexp`")
	flag.IntVar(&b.rounds, "rounds", 5, "rounds to take the median of")
	flag.DurationVar(&b.round, "round", time.Second, "time under load for each contender in a round")
	flag.IntVar(&b.keys, "keys", 1_000_000, "live keys in the large ledger")
	flag.StringVar(&b.profiles, "profiles", "", "save profiles of CPU and allocations of each Caddy contender in this `folder`")
	flag.Parse()
	harness.Main(func(t harness.T) {
		var err error
		if b.only, err = regexp.Compile(*only); err != nil || b.rounds < 1 || b.round <= 0 || b.keys < 1000 {
			t.Fatalf("-only must be a regular expression, -rounds and -round above 0, and -keys at least 1000")
		}
		b.T = t
		b.gateway()
		b.engine()
		b.scale()
	})
}

func runCaddy() {
	if delay, err := time.ParseDuration(os.Getenv(syncDelay)); err == nil {
		// A commit syncs twice, and the failpoint is passed twice.
		boltstore.Failpoint = func(bool) error {
			time.Sleep(delay)
			return nil
		}
	}
	caddycmd.Main()
}

// row runs one row of a table, if it is wanted, and then stops what it started.
func (b *bench) row(name string, run func(t harness.T)) {
	if !b.only.MatchString(name) {
		return
	}
	s := &scope{T: b.T}
	defer func() {
		for _, cleanup := range slices.Backward(s.cleanups) {
			cleanup()
		}
	}()
	run(s)
}

type scope struct {
	harness.T
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

// contender does as much as it can for a while, and returns how much that was.
type contender func(time.Duration) (done int, took time.Duration)

// slice is how long one contender runs before the other has its turn, so that
// whatever else the machine does falls on both alike.
const slice = 200 * time.Millisecond

// compare prints the start of a row: the median rates of two contenders, and of their ratio.
func (b *bench) compare(name, against string, ours, theirs contender) {
	var rates [2][]float64
	var ratios []float64
	for round := -1; round < b.rounds; round++ { // the first only warms up
		var done, took [2]float64
		for left := b.round; left > 0; left -= slice {
			for i, run := range [...]contender{theirs, ours} {
				n, d := run(min(left, slice))
				done[i], took[i] = done[i]+float64(n), took[i]+d.Seconds()
			}
		}
		if round >= 0 {
			rates[0], rates[1] = append(rates[0], done[0]/took[0]), append(rates[1], done[1]/took[1])
			ratios = append(ratios, rates[1][round]/rates[0][round])
		}
	}
	fmt.Printf("| %s | %.0f | %s | %.0f | **%.2f** | %.2f–%.2f |",
		name, median(rates[1]), against, median(rates[0]), median(ratios), slices.Min(ratios), slices.Max(ratios))
}

const (
	comparisonHead = "| case | per second | against | per second | ratio | range |"
	comparisonRule = "|---|--:|---|--:|--:|--:|"
)

func median[T float64 | time.Duration](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// check ends the run on an error.
func check(t harness.T, err error) {
	if err != nil {
		t.Fatalf("%v", err)
	}
}
