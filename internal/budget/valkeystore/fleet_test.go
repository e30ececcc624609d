//go:build unix

package valkeystore

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/storetest"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

// A refusal that a gateway makes by itself may be half a second out of date, so
// these gateways ask the server each time.
func TestChargesAndRefundsOfSeveralGatewaysAreLinearizable(t *testing.T) {
	t.Parallel()
	const callerAmount, ceilingAmount = 25, 40
	caller, ceiling := hourly("caller", callerAmount*one, budget.ByOrigin), hourly("ceiling", ceilingAmount*one)
	type input struct {
		key  int
		cost int64 // negative for a refund
	}
	type output struct {
		admitted        bool
		caller, ceiling int64 // the use that a charge was told of
	}
	model := porcupine.Model{
		Init: func() any { return [2]int64{} },
		Step: func(state, in, out any) (bool, any) {
			used, i, o := state.([2]int64), in.(input), out.(output)
			fits := used[i.key]+i.cost <= callerAmount && used[0]+used[1]+i.cost <= ceilingAmount
			if fits {
				used[i.key] += i.cost
			}
			return i.cost < 0 || o == output{fits, used[i.key], used[0] + used[1]}, used
		},
	}

	server := valkeytest.Start(t)
	var history []porcupine.Operation
	var mu sync.Mutex
	var ticks, refusals atomic.Int64
	record := func(client int, in input, call int64, out output) {
		op := porcupine.Operation{ClientId: client, Input: in, Call: call, Output: out, Return: ticks.Add(1)}
		mu.Lock()
		defer mu.Unlock()
		history = append(history, op)
	}
	var group sync.WaitGroup
	for n := range 3 {
		g := open(t, server.URL(), Options{forgetful: true}, caller, ceiling)
		for client := 3 * n; client < 3*n+3; client++ {
			group.Go(func() {
				random := rand.New(rand.NewPCG(1, uint64(client)))
				for range 100 {
					in := input{key: random.IntN(2), cost: 1 + random.Int64N(12)}
					cost := budget.Amount(in.cost) * one
					r := request(charge(caller, fmt.Sprint(in.key), cost), charge(ceiling, "", cost))
					call := ticks.Add(1)
					reservation, err := g.Reserve(t.Context(), r)
					record(client, in, call, output{reservation != nil, r.Charges[0].Standing.Used.Whole(), r.Charges[1].Standing.Used.Whole()})
					if reservation == nil {
						refusals.Add(1)
					} else {
						call, in.cost = ticks.Add(1), -in.cost
						err = settle(t, reservation, r, budget.Refunded)
						record(client, in, call, output{})
					}
					if err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
	}
	group.Wait()
	if n := refusals.Load(); n < 10 || n > 890 {
		t.Errorf("%d of 900 requests were refused, which shows too little", n)
	}
	if result := porcupine.CheckOperationsTimeout(model, history, harness.Patience); result != porcupine.Ok {
		t.Errorf("a history of %d operations is %s", len(history), result)
	}
}

func TestGatewaysWhoseClocksDifferAgreeOnTheWindow(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t)
	// In this zone the day has just begun, so a clock that is a minute behind shows yesterday.
	now := time.Now().UTC()
	midnight := now.Truncate(time.Second).Add(-5 * time.Second)
	zone := time.FixedZone("", -int(midnight.Sub(midnight.Truncate(24*time.Hour)).Seconds()))
	daily, minute := hourly("daily", 4*one), hourly("minute", 4*one)
	daily.Window, minute.Window = budget.CalendarWindow(budget.Day, zone), budget.RollingWindow(time.Minute)

	for n, skew := range []time.Duration{-time.Minute, 0, time.Minute, -400 * 24 * time.Hour} {
		system := budget.SystemClock()
		g := open(t, server.URL(), Options{Clock: func() budget.Instant {
			now := system()
			now.Wall += budget.Micros(skew.Microseconds())
			return now
		}})
		before := time.Now().Truncate(time.Microsecond)
		_, r := g.admit(charge(daily, "", one), charge(minute, "", one))
		if at := r.At.Time(); at.Before(before) || at.After(time.Now()) {
			t.Errorf("off by %s: charged at %s, but it is %s", skew, at, before)
		}
		for _, c := range r.Charges {
			if want := budget.Amount(n+1) * one; c.Standing.Used != want {
				t.Errorf("off by %s: %s has used %s, want %s", skew, c.Limit.Name, c.Standing.Used, want)
			}
		}
		if got := r.Charges[0].Standing.ResetsAt.Time(); !got.Equal(midnight.Add(24 * time.Hour)) {
			t.Errorf("off by %s: the day that began at %s ends at %s", skew, midnight, got)
		}
	}
}

// callsOf returns how many calls the gateway has made for the budget.
func callsOf(g gateway) (calls int64) {
	l, _ := g.lane("api")
	must(g.t, l.do(func(*message) { calls = l.seq }, nil))
	return calls
}

func TestAnAdmittedRequestTakesOneRoundTripWhichOthersShare(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t)
	relay, caller, ceiling := newRelay(t, server.Addr), hourly("caller", 100*one, budget.ByIP), hourly("ceiling", 1000*one)
	g := open(t, relay.url, Options{}, caller, ceiling)
	g.mustSpend(charge(caller, "warm", one), charge(ceiling, "", one))

	// Upkeep and settlements that found no ride add a few calls each second.
	background := func(since time.Time) int { return 6 + int(8*time.Since(since).Seconds()) }
	start, before := time.Now(), server.ScriptCalls()
	for i := range 100 {
		g.admit(charge(caller, fmt.Sprint(i), one), charge(ceiling, "", one))
	}
	if calls := server.ScriptCalls() - before; calls < 100 || calls > 100+background(start) {
		t.Errorf("100 requests in a row took %d calls", calls)
	}

	relay.delay.Store(int64(100 * time.Millisecond))
	before = server.ScriptCalls()
	var group sync.WaitGroup
	for i := range 200 {
		group.Go(func() { g.admit(charge(caller, fmt.Sprint(i), one), charge(ceiling, "", one)) })
	}
	group.Wait()
	if calls := server.ScriptCalls() - before; calls > 30 {
		t.Errorf("200 requests at once took %d calls", calls)
	}
}

func TestAFloodIsRefusedLocallyAndRoomFromElsewhereIsNoticedWithinASecond(t *testing.T) {
	t.Parallel()
	server, caller, ceiling := valkeytest.Start(t), hourly("caller", 5*one, budget.ByIP), hourly("ceiling", 2*one)
	clock := storetest.NewClock(time.Now())
	flooded, other := open(t, server.URL(), Options{Clock: clock.Now}, caller, ceiling), open(t, server.URL(), Options{}, caller, ceiling)
	refusals := 0
	flood := func(what string, key func(int) string, mostCalls int64) {
		t.Helper()
		start, before := time.Now(), callsOf(flooded)
		for i := range 5000 {
			r := request(charge(caller, key(i), one), charge(ceiling, "", one))
			if reservation, _ := flooded.Reserve(t.Context(), r); reservation != nil {
				t.Fatalf("%s: admitted", what)
			}
			flooded.NoteRefusal(r)
			refusals++
		}
		if calls := callsOf(flooded) - before; calls > mostCalls+int64(8*time.Since(start).Seconds()) {
			t.Errorf("%s: 5000 refusals took %d calls", what, calls)
		}
	}
	oneKey := func(int) string { return "k" }
	noticed := func(what string) {
		t.Helper()
		clock.Advance(time.Second - time.Millisecond)
		if ok, err := flooded.spend(charge(caller, "k", one), charge(ceiling, "", one)); !ok {
			t.Fatalf("%s at another gateway has not been noticed (%v)", what, err)
		}
	}

	other.mustSpend(charge(ceiling, "", one))
	reservation, r := other.admit(charge(ceiling, "", one))
	flood("room held in flight", oneKey, 4+rechecksPerSecond)
	must(t, settle(t, reservation, r, budget.Refunded))
	noticed("a refund")

	flood("one key", oneKey, 4)
	flood("a new key each time", func(i int) string { return fmt.Sprint(i) }, 4+rechecksPerSecond)
	if _, err := other.Grant(t.Context(), new(charge(ceiling, "", 2*one)), ""); err != nil {
		t.Fatal(err)
	}
	noticed("a grant")

	must(t, other.SetPaused(t.Context(), "api", true))
	flood("a pause", oneKey, 4)
	must(t, other.SetPaused(t.Context(), "api", false))
	noticed("a resume")

	hours, err := other.History(t.Context(), "api", 0)
	must(t, err)
	for _, h := range hours {
		if h.Limit == "" {
			refusals -= int(h.Refused)
		}
	}
	if refusals != 0 {
		t.Errorf("%d refusals are missing from the history", refusals)
	}
}

func TestTheRequestsOfAKilledGatewayAreJournalledAsUncertainOnce(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 4*one, budget.ByOrigin)
	var recovered atomic.Int64
	options := Options{Recovered: func(string) { recovered.Add(1) }}
	killed, slow, survivor := open(t, server.URL(), options, l), open(t, server.URL(), options, l), open(t, server.URL(), options, l)
	killed.admit(charge(l, "k", one))
	killed.admit(charge(l, "k", 2*one))
	reservation, r := slow.admit(charge(l, "k", one))
	killed.kill()
	survivor.wantOutcomes("[pending:3]")

	harness.Eventually(t, "the lease to end", func() bool { return recovered.Load() > 0 })
	must(t, settle(t, reservation, r, budget.Refunded)) // a gateway that lives keeps its requests
	survivor.wantOutcomes("[refunded:1 uncertain:2]")
	if s := survivor.standing(charge(l, "k", 2*one)); s.Used != 3*one || s.InFlight {
		t.Errorf("the counter stands at %+v", s)
	}
	summary, err := survivor.Summary(t.Context(), []*budget.Limit{l})
	if must(t, err); summary.Limits[0].Spent != 3*one || recovered.Load() != 2 {
		t.Errorf("spent %s and recovered %d requests, want 3 and 2", summary.Limits[0].Spent, recovered.Load())
	}
}

func TestAnOutageLongerThanTheLeaseVoidsNoRefund(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 4*one)
	relay := newRelay(t, server.Addr)
	busy, idle := open(t, relay.url, Options{}, l), open(t, server.URL(), Options{}, l)
	reservation, r := busy.admit(charge(l, "", one))
	time.Sleep(2 * time.Second) // for the idle one to see that request
	server.Kill()
	relay.cut.Store(true)
	time.Sleep((silentBeats + 1) * time.Second)
	server.Start()
	time.Sleep(2 * time.Second) // the idle one is back first
	relay.cut.Store(false)

	busy.wantUsed(l, "", one)
	must(t, settle(t, reservation, r, budget.Refunded))
	idle.wantUsed(l, "", 0)
}

func TestASettlementThatComesAfterAnotherGatewaysOnlyAddsCost(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 100*one)
	late, other := open(t, server.URL(), Options{}, l), open(t, server.URL(), Options{}, l)
	refund, refunded := late.admit(charge(l, "", 2*one))
	costly, cost := late.admit(charge(l, "", one))
	lane, _ := other.lane("api")
	owners, err := lane.owners(t.Context())
	must(t, err)
	must(t, lane.takeOver(t.Context(), owners[0].Member))

	must(t, settle(t, refund, refunded, budget.Refunded))
	cost.Charges[0].Final = 10 * one
	must(t, costly.Settle(t.Context(), budget.Settlement{Outcome: budget.Kept}))
	other.wantUsed(l, "", 12*one)
	other.wantOutcomes("[uncertain:2]")
}

func TestUseIsCarriedOverWhenGatewaysChangeAWindowOneByOne(t *testing.T) {
	t.Parallel()
	server, short, long := valkeytest.Start(t), hourly("n", 100*one), hourly("n", 100*one)
	long.Window = budget.RollingWindow(1000 * time.Hour)
	first, second := open(t, server.URL(), Options{}, short), open(t, server.URL(), Options{}, short)
	first.mustSpend(charge(short, "", one))
	first.Configure([]*budget.Limit{long}, budget.DefaultRetain)
	second.mustSpend(charge(short, "", one))
	second.Configure([]*budget.Limit{long}, budget.DefaultRetain)
	if s := first.standing(charge(long, "", 0)); s.Used != 2*one || time.Until(s.ResetsAt.Time()) < 999*time.Hour {
		t.Errorf("%s is used, of which some returns at %s", s.Used, s.ResetsAt.Time())
	}
}

func TestEveryKeyHasThePrefixAndAllButTheLastingOnesExpire(t *testing.T) {
	t.Parallel()
	server, l, brief := valkeytest.Start(t), hourly("n", 9*one, budget.ByIP), hourly("brief", 9*one, budget.ByIP)
	brief.Window = budget.RollingWindow(time.Second)
	g := open(t, server.URL()+"?prefix=staging", Options{}, l, brief)
	reservation, r := g.admit(charge(l, "a", one))
	must(t, settle(t, reservation, r, budget.Refunded))
	g.mustSpend(charge(l, "a", one))
	g.admit(charge(l, "b", one))

	var lasting []string
	for _, key := range server.Keys() {
		if !strings.HasPrefix(key, "staging:") {
			t.Errorf("%s lacks the prefix", key)
		}
		if server.Do("TTL", key).(int64) < 0 {
			lasting = append(lasting, key)
		}
	}
	if slices.Sort(lasting); !slices.Equal(lasting, []string{"staging:ledger", "staging:{api.}:state"}) {
		t.Errorf("these never expire: %q", lasting)
	}
	open(t, server.URL(), Options{}, l).wantUsed(l, "a", 0)

	var group sync.WaitGroup
	for i := range 2500 {
		group.Go(func() { g.admit(charge(brief, fmt.Sprint(i), one)) })
	}
	group.Wait()
	harness.Eventually(t, "faded counters to be deleted", func() bool {
		return !slices.ContainsFunc(server.Keys(), func(key string) bool { return strings.Contains(key, ":brief:") })
	})
}

func TestTheJournalDropsRefundsFirstAtItsCapAndThenTheOldest(t *testing.T) {
	t.Parallel()
	l := hourly("n", budget.Unlimited)
	g := open(t, valkeytest.Start(t).URL(), Options{journalCap: 10}, l)
	write := func(n int, outcome budget.Outcome) {
		for range n {
			reservation, r := g.admit(charge(l, "", one))
			must(t, settle(t, reservation, r, outcome))
		}
	}
	write(3, budget.Uncertain)
	write(20, budget.Refunded)
	write(5, budget.Kept)
	if got := g.outcomes(); got != "[kept:5 refunded:1 uncertain:3]" && got != "[kept:5 refunded:2 uncertain:3]" {
		t.Fatalf("the journal has %s", got)
	}
	write(20, budget.Kept)
	if got := g.outcomes(); got != "[kept:9]" && got != "[kept:10]" {
		t.Fatalf("the journal has %s", got)
	}
}

func TestWhatIsPastTheRetentionIsDeletedFromTheServer(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", budget.Unlimited)
	clock := storetest.NewClock(time.Now())
	g := open(t, server.URL(), Options{Clock: clock.Now, lendClock: true}, l)
	g.mustSpend(charge(l, "", one))
	g.wantOutcomes("[kept:1]")
	lane, _ := g.lane("api")
	u := upkeep{lane: lane}
	wantKept := func(when string, want int64) {
		must(t, u.tidy(t.Context()))
		if chunks, history := server.Do("XLEN", lane.keys.shelves[budget.ShelfCharges]), server.Do("EXISTS", lane.keys.history); chunks != want || history != want {
			t.Errorf("%s: %d chunks of journal and %d histories, want %d of each", when, chunks, history, want)
		}
	}
	wantKept("at first", 1)
	clock.Advance(budget.DefaultRetain - time.Hour)
	wantKept("within the retention", 1)
	clock.Advance(3 * time.Hour)
	wantKept("past it", 0)
}
