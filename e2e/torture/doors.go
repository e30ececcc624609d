package main

import (
	"fmt"
	"math/big"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// unit is one request or one BZZ; the gateway counts in millionths.
const unit = 1_000_000

// A door is one budget, with an upstream of its own under the path /name.
type door struct {
	name, lines string
	// share is the percentage of all requests that come here.
	share    int
	upstream *harness.Upstream
	counters []*counter
	// order returns a random request, and what the upstream will record if it serves it.
	order func(*rand.Rand) (path, body string, spend harness.Spend)
}

// A counter is the torture's own account of one of the gateway's counters.
type counter struct {
	limit, size, origin string
	// amount is the most that the limit has allowed at any time.
	amount int64
	cost   func(harness.Spend) int64
	// excess is how far the gateway's count was above the upstream's at the last check.
	excess int64
}

func (c *counter) sum(spends []harness.Spend) (sum int64) {
	for _, spend := range spends {
		sum += c.cost(spend)
	}
	return sum
}

func perRequest(harness.Spend) int64 { return unit }

func inBZZ(spend harness.Spend) int64 {
	const plurPerMillionth = 1e10
	roundedUp := new(big.Int).Add(spend.PLUR, big.NewInt(plurPerMillionth-1))
	return roundedUp.Div(roundedUp, big.NewInt(plurPerMillionth)).Int64()
}

func between(random *rand.Rand, low, high int64) int64 { return low + random.Int64N(high-low+1) }

const (
	// The paced door's window is so short that room returns during a run.
	pacedAmount = 5
	pacedWindow = 500 * time.Millisecond
	// The narrow door has few places, and its upstream is mostly slow.
	narrowPlaces = 2
)

// newDoors returns budgets with random amounts, which the load of one ledger
// exhausts more often than not.
func newDoors(t harness.T, random *rand.Rand) []*door {
	paced := generalDoor(t, "paced", 6)
	paced.lines = fmt.Sprintf("limit pace %d per %v", pacedAmount, pacedWindow)
	narrow := generalDoor(t, "narrow", 10, faultHeader, "slow")
	narrow.lines = fmt.Sprintf("limit places %d concurrent", narrowPlaces)
	busy, huge := generalDoor(t, "busy", 30), generalDoor(t, "huge", 13)
	busy.limit("daily", between(random, 300, 1000), "per day", perRequest)
	busy.limit("hourly", between(random, 300, 1000), "per hour", perRequest)
	huge.limit("monthly", 1_000_000_000, "per month", perRequest)
	huge.limit("lifetime", 1_000_000_000, "per ever", perRequest)
	prepaid, plans := generalDoor(t, "prepaid", 10, "Origin", customer), generalDoor(t, "plans", 10, "Origin", customer)
	prepaid.limit("balance", 0, "per ever { by {header.Origin} }", perRequest)
	plans.limit("plan", configuredPlan, fmt.Sprintf("per month from %d { by {header.Origin} }", between(random, 1, 31)), perRequest)
	prepaid.counters[0].origin, plans.counters[0].origin = customer, customer
	wallet, treasury := beeDoor(t, "wallet", 2), beeDoor(t, "treasury", 15)
	wallet.limit("ceiling", between(random, 10, 50), "per hour", perRequest)
	wallet.limit("daily", between(random, 3, 15), "BZZ per day", inBZZ) // above the dearest purchase
	treasury.lines += "ceiling unlimited\n"
	treasury.limit("daily", between(random, 100, 250), "BZZ per day", inBZZ)
	return []*door{paced, narrow, busy, huge, prepaid, plans, wallet, treasury, poolDoor(t, random, 4)}
}

// limit adds a limit with one counter.
func (d *door) limit(name string, amount int64, rest string, cost func(harness.Spend) int64) {
	d.lines += fmt.Sprintf("limit %s %d %s\n", name, amount, rest)
	d.counters = append(d.counters, &counter{limit: name, amount: amount * unit, cost: cost})
}

// generalDoor returns a door without an API. Its requests carry the header, if a name and a value are given.
func generalDoor(t harness.T, name string, share int, header ...string) *door {
	return &door{name: name, share: share, upstream: &harness.NewPool(t).Upstream, order: func(*rand.Rand) (string, string, harness.Spend) {
		spend := harness.Spend{Header: http.Header{}}
		if header != nil {
			spend.Header.Set(header[0], header[1])
		}
		return harness.AcquirePath, "{}", spend
	}}
}

func beeDoor(t harness.T, name string, share int) *door {
	bee := harness.NewBee(t)
	return &door{name: name, share: share, upstream: &bee.Upstream, lines: "api bee " + bee.Addr + "\n", order: func(random *rand.Rand) (string, string, harness.Spend) {
		amount, depth := between(random, 5e8, 5e9), between(random, 17, 22)
		return fmt.Sprintf("/stamps/%d/%d", amount, depth), "", harness.Spend{PLUR: big.NewInt(amount << depth), Header: http.Header{}}
	}}
}

func poolDoor(t harness.T, random *rand.Rand, share int) *door {
	origins, depths := []string{"https://a.example", "https://b.example"}, []int{17, 20}
	d := &door{name: "pool", share: share, upstream: &harness.NewPool(t).Upstream, lines: "api swarm_pool\nallowance unlisted 0\n"}
	d.order = func(random *rand.Rand) (string, string, harness.Spend) {
		depth := depths[random.IntN(len(depths))]
		return harness.AcquirePath, fmt.Sprintf(`{"depth":%d}`, depth),
			harness.Spend{Depth: depth, Header: http.Header{"Origin": {origins[random.IntN(len(origins))]}}}
	}
	d.limit("ceiling", between(random, 30, 80), "per hour", perRequest)
	for _, origin := range origins {
		for _, depth := range depths {
			amount, size := between(random, 3, 20), harness.SizeOf(depth)
			d.lines += fmt.Sprintf("allowance %s %d %s\n", origin, amount, size)
			d.counters = append(d.counters, &counter{limit: "allowance", size: size, origin: origin, amount: amount * unit, cost: func(spend harness.Spend) int64 {
				// After a 500 the caller has no stamp, so its allowance is not charged.
				if spend.Depth != depth || spend.Header.Get("Origin") != origin || spend.Header.Get(faultHeader) == "500" {
					return 0
				}
				return unit
			}})
		}
	}
	return d
}
