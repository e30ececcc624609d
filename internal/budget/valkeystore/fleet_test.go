//go:build unix

package valkeystore

import (
	"fmt"
	"math/rand/v2"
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

// messagesOf returns how many messages the gateway has sent for the budget.
func messagesOf(g gateway) (calls int64) {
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
	start, before := time.Now(), server.Calls("eval")
	for i := range 100 {
		g.admit(charge(caller, fmt.Sprint(i), one), charge(ceiling, "", one))
	}
	if calls := server.Calls("eval") - before; calls < 100 || calls > 100+background(start) {
		t.Errorf("100 requests in a row took %d calls", calls)
	}

	relay.delay.Store(int64(100 * time.Millisecond))
	before = server.Calls("eval")
	var group sync.WaitGroup
	for i := range 200 {
		group.Go(func() { g.admit(charge(caller, fmt.Sprint(i), one), charge(ceiling, "", one)) })
	}
	group.Wait()
	if calls := server.Calls("eval") - before; calls > 30 {
		t.Errorf("200 requests at once took %d calls", calls)
	}
}

func TestLikeRequestsInOneMessageAreChargedExactlyWhetherOrNotAllFit(t *testing.T) {
	t.Parallel()
	const cost = 4000*one + 1 // just under 2^32, so that every sum carries
	server := valkeytest.Start(t)
	for _, room := range []int64{100, 40} {
		l := hourly(fmt.Sprint(room), budget.Amount(room)*cost)
		g := open(t, server.URL(), Options{}, l)
		lane, _ := g.lane("api")
		lane.sending.Lock() // until all are waiting
		var admitted atomic.Int64
		var group sync.WaitGroup
		for range 60 {
			group.Go(func() {
				if ok, _ := g.spend(charge(l, "", cost)); ok {
					admitted.Add(1)
				}
			})
		}
		harness.Eventually(t, "the requests to wait", func() bool {
			lane.mu.Lock()
			defer lane.mu.Unlock()
			return len(lane.queue) > 0 && len(lane.queue[0].jobs) >= 60
		})
		lane.sending.Unlock()
		group.Wait()
		if g.wantUsed(l, "", budget.Amount(min(room, 60))*cost); admitted.Load() != min(room, 60) {
			t.Errorf("admitted %d of 60 with room for %d", admitted.Load(), room)
		}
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
		start, before := time.Now(), messagesOf(flooded)
		for i := range 5000 {
			r := request(charge(caller, key(i), one), charge(ceiling, "", one))
			if reservation, _ := flooded.Reserve(t.Context(), r); reservation != nil {
				t.Fatalf("%s: admitted", what)
			}
			flooded.NoteRefusal(r)
			refusals++
		}
		if calls := messagesOf(flooded) - before; calls > mostCalls+int64(8*time.Since(start).Seconds()) {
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

	harness.Eventually(t, "its silence to be noticed", func() bool { return recovered.Load() > 0 })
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

func TestAnOutageLongerThanAGatewayMayBeSilentVoidsNoRefund(t *testing.T) {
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
	other.takeOverAll()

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

func TestAKilledGatewayLeavesItsDetailsAndWhatGrewOrWasRenewedAndFreesItsPlaces(t *testing.T) {
	t.Parallel()
	server, clock := valkeytest.Start(t), storetest.NewClock(time.Now())
	bytes, slots := hourly("bytes", 100*one), windowed(hourly("slots", one), budget.ConcurrentWindow())
	options := Options{Clock: clock.Now, lendClock: true}
	killed, survivor := open(t, server.URL(), options, bytes, slots), open(t, server.URL(), options, bytes, slots)
	r := request(charge(bytes, "", 10*one), charge(slots, "", one))
	r.Details = budget.Details{{Name: "model", Value: "m"}}
	reservation, err := killed.Reserve(t.Context(), r)
	must(t, err)
	clock.Advance(30 * time.Minute)
	_, err = reservation.Renew(t.Context())
	must(t, err)
	for range 3 {
		_, err = reservation.Grow(t.Context(), 0, 5*one)
		must(t, err)
		clock.Advance(time.Minute)
	}
	killed.kill()
	survivor.wantUsed(slots, "", one)

	harness.Eventually(t, "the place to be freed", func() bool { return survivor.standing(charge(slots, "", one)).Verdict == budget.Fits })
	clock.Advance(45 * time.Minute)
	if s := survivor.standing(charge(bytes, "", 76*one)); s.Used != 25*one || s.InFlight {
		t.Errorf("the counter stands at %+v", s)
	}
	entries, _, err := survivor.Journal(t.Context(), budget.JournalQuery{Count: 5})
	if must(t, err); len(entries) != 1 || entries[0].Cost != 25*one || entries[0].Outcome != budget.Uncertain || entries[0].Details.Get("model") != "m" {
		t.Errorf("the journal has %+v", entries)
	}
}

func TestALimitIsRefusingAtEveryGatewayUntilAnyMakesRoom(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 5*one)
	first, second := open(t, server.URL(), Options{}, l), open(t, server.URL(), Options{}, l)
	becomes := func(g gateway, limits int) {
		t.Helper()
		harness.Eventually(t, fmt.Sprint(limits, " limits to be refusing"), func() bool {
			state, err := g.State(t.Context(), "api")
			return err == nil && len(state.Refusing) == limits
		})
	}
	first.mustSpend(charge(l, "", 3*one))
	refused := request(charge(l, "", 3*one))
	if reservation, err := first.Reserve(t.Context(), refused); reservation != nil || err != nil {
		t.Fatalf("got %v and %v, want a refusal", reservation, err)
	}
	first.NoteRefusal(refused)
	second.mustSpend(charge(l, "", one)) // a smaller request does not end it
	becomes(second, 1)
	becomes(first, 1)
	must(t, second.SetAmount(t.Context(), new(charge(l, "", 0)), new(7*one)))
	becomes(first, 0)
	first.mustSpend(charge(l, "", 3*one))
}

func TestAnIdGrantsOnceAtAllGateways(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), windowed(hourly("balance", 0, budget.ByOrigin), budget.EverWindow())
	gateways := []gateway{open(t, server.URL(), Options{}, l), open(t, server.URL(), Options{}, l)}
	var granted atomic.Int64
	must(t, concurrently(make([]int, 60), func(i, _ int) error {
		ok, err := gateways[i%2].Grant(t.Context(), new(charge(l, "k", 5000*one)), fmt.Sprint("payment ", i/6))
		if ok {
			granted.Add(1)
		}
		return err
	}))
	if s := gateways[0].standing(charge(l, "k", 0)); granted.Load() != 10 || s.Allowance != 50_000*one {
		t.Errorf("%d grants gave %s", granted.Load(), s.Allowance)
	}
	gateways[1].wantOutcomes("[grant:10]")
}
