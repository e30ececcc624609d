//go:build unix

package valkeystore

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/storetest"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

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

func TestTheJournalDropsRefundsFirstAtItsCapThenTheOldestChargesAndNoAction(t *testing.T) {
	t.Parallel()
	l := hourly("n", budget.Unlimited)
	g := open(t, valkeytest.Start(t).URL(), Options{journalCap: 10}, l)
	write := func(n int, outcome budget.Outcome) {
		for range n {
			reservation, r := g.admit(charge(l, "", one))
			must(t, settle(t, reservation, r, outcome))
		}
	}
	must(t, g.Reset(t.Context(), new(charge(l, "", 0))))
	write(3, budget.Uncertain)
	write(20, budget.Refunded)
	write(5, budget.Kept)
	if got := g.outcomes(); got != "[kept:5 refunded:1 reset:1 uncertain:3]" && got != "[kept:5 refunded:2 reset:1 uncertain:3]" {
		t.Fatalf("the journal has %s", got)
	}
	write(20, budget.Kept)
	if got := g.outcomes(); got != "[kept:9 reset:1]" && got != "[kept:10 reset:1]" {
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
	_, err := g.SwapMemo(t.Context(), "api", "name", "", "text", time.Hour)
	must(t, err)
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
	clock.Advance(48 * time.Hour)
	must(t, u.tidy(t.Context()))
	for _, key := range server.Keys() {
		if strings.Contains(key, ":day") || strings.Contains(key, ":memo") {
			t.Errorf("%s is still there", key)
		}
	}
}

func TestDayTotalsOutlastARetentionThatIsRaised(t *testing.T) {
	t.Parallel()
	const years = 5 * 365 * 24 * time.Hour
	server, l := valkeytest.Start(t), hourly("n", 9*one)
	g := open(t, server.URL(), Options{}, l)
	reservation, r := g.admit(charge(l, "", one))
	must(t, settle(t, reservation, r, budget.Kept))
	g.wantOutcomes("[kept:1]")
	g.Configure([]*budget.Limit{l}, years)
	lane, _ := g.lane("api")
	must(t, (&upkeep{lane: lane}).tidy(t.Context()))
	if ttl := server.Do("TTL", lane.keys.day(dayID{"n", budget.DateOf(r.At, time.UTC)})).(int64); ttl < int64(years.Seconds()) {
		t.Errorf("the day's totals expire in %d seconds", ttl)
	}
}

func TestWhatCountsForEverIsNeitherExpiredNorSwept(t *testing.T) {
	t.Parallel()
	server, clock := valkeytest.Start(t), storetest.NewClock(time.Now())
	g := open(t, server.URL(), Options{Clock: clock.Now, lendClock: true}, hourly("balance", 9*one, budget.ByOrigin))
	g.mustSpend(charge(hourly("balance", 9*one, budget.ByOrigin), "carried", one))
	l := windowed(hourly("balance", 0, budget.ByOrigin), budget.EverWindow())
	g.Configure([]*budget.Limit{l}, budget.DefaultRetain)
	_, err := g.Grant(t.Context(), new(charge(l, "k", 5*one)), "payment")
	must(t, err)
	must(t, g.SetAmount(t.Context(), new(charge(l, "k", 0)), new(one)))
	g.mustSpend(charge(l, "k", 2*one))

	lane, _ := g.lane("api")
	clock.Advance(20 * 365 * 24 * time.Hour)
	must(t, (&upkeep{lane: lane}).tidy(t.Context()))
	table := lane.tableOf(l)
	for _, key := range []string{table.counters, table.live, table.fading, table.order, table.amounts, lane.keys.memos} {
		if ttl := server.Do("TTL", key); ttl != int64(-1) {
			t.Errorf("%s has the TTL %d", key, ttl)
		}
	}
	g.wantUsed(l, "carried", one)
	if s := g.standing(charge(l, "k", 0)); s.Used != 2*one || s.Allowance != 6*one {
		t.Errorf("the balance stands at %+v", s)
	}
}

func TestALaneStopsWhenItsBudgetHasLeftTheConfigAndStartsAgainOnDemand(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 9*one)
	g := open(t, server.URL(), Options{}, l)
	reservation, r := g.admit(charge(l, "", one))
	g.Configure(nil, budget.DefaultRetain)
	lane, _ := g.lane("api")
	stopped := func() bool {
		lane.mu.Lock()
		defer lane.mu.Unlock()
		return lane.wake == nil
	}
	if time.Sleep(2500 * time.Millisecond); stopped() {
		t.Fatal("it stopped with a request in flight")
	}
	must(t, settle(t, reservation, r, budget.Kept))
	harness.Eventually(t, "the lane to stop", stopped)
	polls := server.Calls("zrange")
	if time.Sleep(2500 * time.Millisecond); server.Calls("zrange") != polls {
		t.Error("the lane still polls")
	}
	g.wantOutcomes("[kept:1]")
	harness.Eventually(t, "the lane to stop again", stopped)
}

// flood settles requests with a long origin until the server has been out of memory for a while.
func flood(g gateway, l *budget.Limit, outcome budget.Outcome) {
	must(g.t, concurrently(make([]int, 50), func(int, int) error {
		for range 100 {
			r := request(charge(l, "", one))
			r.Origin = strings.Repeat("x", 2000)
			reservation, err := g.Reserve(g.t.Context(), r)
			if err == nil {
				err = settle(g.t, reservation, r, outcome)
			}
			if err != nil && !errors.Is(err, errNoMemory) {
				return err
			}
		}
		return nil
	}))
}

func TestAFloodThatFillsTheServerCostsOnlyItsOwnJournal(t *testing.T) {
	t.Parallel()
	for _, outcome := range []budget.Outcome{budget.Refunded, budget.Kept} {
		t.Run(string(outcome), func(t *testing.T) {
			server, quiet, flooded := valkeytest.Start(t, noSync, "maxmemory 6mb"), hourly("n", 9*one), hourly("n", budget.Unlimited)
			flooded.Budget = "flooded"
			g := open(t, server.URL(), Options{}, quiet, flooded)
			g.mustSpend(charge(quiet, "", one))
			flood(g, flooded, outcome)
			g.waitLog("old journal entries are being dropped")

			server.Do("CONFIG", "SET", "maxmemory", "4mb") // so that the quiet budget has to make room
			g.mustSpend(charge(quiet, "", one))
			entries, _, err := g.Journal(t.Context(), budget.JournalQuery{Budget: "api", Count: 9})
			if must(t, err); len(entries) != 2 {
				t.Errorf("the quiet budget's journal has %d entries, want 2", len(entries))
			}
		})
	}
}

func TestAServerThatStaysFullAdmitsNothingAndCanStillBeSteered(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 10*one)
	g := open(t, server.URL(), Options{}, l)
	g.mustSpend(charge(l, "", one))
	reservation, r := g.admit(charge(l, "", one))
	server.Do("CONFIG", "SET", "maxmemory", "1")
	g.wantUnavailable(l, "raise its maxmemory")
	g.waitLog("raise its maxmemory")
	must(t, settle(t, reservation, r, budget.Refunded))

	started := open(t, server.URL(), Options{}, l)
	must(t, started.SetPaused(t.Context(), "api", true))
	must(t, started.SetPaused(t.Context(), "api", false))
	_, err := started.Summary(t.Context(), []*budget.Limit{l})
	must(t, err)
	started.wantUsed(l, "", one)
	started.wantOutcomes("[kept:1 pause:1 refunded:1 resume:1]")
	server.Do("CONFIG", "SET", "maxmemory", "0")
	g.mustSpend(charge(l, "", one))
}
