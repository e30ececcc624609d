//go:build unix

package valkeystore

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/storetest"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

var newGolden = flag.Bool("new-golden", false, "write testdata/format2.txt anew; never do that for a format that has been released")

var goldenStart = time.Date(2030, time.January, 9, 10, 20, 0, 0, time.UTC)

// goldenLimits are those under which the golden ledgers were written.
type goldenLimits struct{ caller, money, devices, each, other, balance, slots *budget.Limit }

func newGoldenLimits() goldenLimits {
	l := goldenLimits{
		caller: hourly("caller", 5*one, budget.ByIP), money: hourly("money", 10*one), devices: hourly("devices", 2*one, budget.ByOrigin),
		each: hourly("each", 9*one), other: hourly("n", 9*one),
		balance: windowed(hourly("balance", 0, budget.ByOrigin), budget.EverWindow()), slots: windowed(hourly("slots", one), budget.ConcurrentWindow()),
	}
	l.caller.Window, l.caller.Reveal, l.caller.MaxKeys = budget.CalendarWindow(budget.Day, time.UTC), true, 2
	l.money.Priced, l.each.Window, l.other.Budget = true, budget.RequestWindow(), "other"
	return l
}

func (l goldenLimits) all() []*budget.Limit {
	return []*budget.Limit{l.caller, l.money, l.devices, l.each, l.other, l.balance, l.slots}
}

// writeGolden does some of everything that a ledger of format 1 can hold, a minute apart.
func writeGolden(g gateway, clock *storetest.Clock, l goldenLimits) {
	t := g.t
	hasher, err := g.Hasher(t.Context())
	must(t, err)
	step := func() {
		g.outcomes()
		clock.Advance(time.Minute)
	}
	reserve := func(id, ip string, cost budget.Amount) (budget.Reservation, *budget.Request) {
		r := request(l.caller.Charge(hasher, []string{ip}, one), charge(l.money, "", cost), charge(l.each, "", cost))
		r.ID, r.Origin, r.Size = id, "https://app.example", "small"
		reservation, err := g.Reserve(t.Context(), r)
		must(t, err)
		return reservation, r
	}
	for _, spend := range []struct {
		id, ip  string
		outcome budget.Outcome
	}{{"kept", "192.0.2.1", budget.Kept}, {"refunded", "192.0.2.1", budget.Refunded}, {"uncertain", "192.0.2.2", budget.Uncertain}, {"overflow", "192.0.2.3", budget.Kept}} {
		reservation, r := reserve(spend.id, spend.ip, 5*one/2)
		must(t, settle(t, reservation, r, spend.outcome))
		step()
	}
	_, refused := reserve("refused", "192.0.2.1", 4*one)
	g.NoteRefusal(refused)
	device := charge(l.devices, "account", one)
	device.Member = 7
	g.mustSpend(device)
	step()
	_, err = g.Grant(t.Context(), new(l.caller.Charge(hasher, []string{"192.0.2.2"}, 3*one)), "")
	must(t, err)
	step()
	g.mustSpend(charge(l.other, "", 4*one))
	step()
	must(t, g.Reset(t.Context(), new(charge(l.other, "", 0))))
	step()
	must(t, g.SetPaused(t.Context(), "other", true))
	step()
	reserve("in flight", "192.0.2.1", one)
	step()
}

// writeGolden2 adds what is new in format 2.
func writeGolden2(g gateway, l goldenLimits) {
	t, ctx := g.t, g.t.Context()
	_, err := g.Grant(ctx, new(charge(l.balance, "k", 20*one)), "payment")
	must(t, err)
	must(t, g.SetAmount(ctx, new(charge(l.balance, "k", 0)), new(5*one)))
	_, err = g.SwapMemo(ctx, "api", "name", "", "text", time.Hour)
	must(t, err)
	must(t, g.Record(ctx, &budget.Entry{Budget: "api", Action: budget.ActionOutside, Cost: 6 * one}))
	entries, _, err := g.Journal(ctx, budget.JournalQuery{Count: 99})
	must(t, err)
	for _, e := range entries {
		must(t, g.Confirm(ctx, &e, budget.Details{{Name: "batch_id", Value: "b"}}))
	}
	r := request(charge(l.balance, "k", one), charge(l.slots, "", one))
	r.ID, r.Details = "grown", budget.Details{{Name: "model", Value: "m"}}
	reservation, err := g.Reserve(ctx, r)
	must(t, err)
	_, err = reservation.Grow(ctx, 0, 2*one)
	must(t, err)
}

// openGolden opens a ledger a minute after its last entry.
func openGolden(t *testing.T, url string) gateway {
	clock := storetest.NewClock(goldenStart.Add(11 * time.Minute))
	return open(t, url, Options{Clock: clock.Now, lendClock: true}, newGoldenLimits().all()...)
}

func readGolden(t *testing.T, name string) string {
	text, err := os.ReadFile("testdata/" + name)
	must(t, err)
	return string(text)
}

// wantLedger settles what is in flight, and compares all that can be read with a file.
func wantLedger(g gateway, name string) {
	t, ctx, limits := g.t, g.t.Context(), newGoldenLimits().all()
	t.Helper()
	g.takeOverAll()
	hasher, err := g.Hasher(ctx)
	must(t, err)
	var text strings.Builder
	line := func(values ...any) { fmt.Fprintln(&text, values...) }
	minute := func(at budget.Micros) string { return at.Time().Format("Jan 2 15:04") }
	summary, err := g.Summary(ctx, limits)
	must(t, err)
	line("created", minute(summary.Created))
	for i, l := range limits {
		line("limit", l.Budget, l.Name, summary.Limits[i])
		counters, err := g.Counters(ctx, budget.CounterQuery{Limit: l, Count: 9})
		must(t, err)
		for _, c := range counters {
			line("  counter", c.Key, c.Revealed, c.Standing.Used, "of", c.Standing.Allowance, minute(c.Standing.ResetsAt))
		}
		rows, err := g.Report(ctx, budget.ReportQuery{Limit: l, To: 99999, ByDay: true})
		must(t, err)
		for _, row := range rows {
			line("  total", row)
		}
	}
	entries, _, err := g.Journal(ctx, budget.JournalQuery{Count: 99})
	must(t, err)
	for _, e := range entries {
		line("entry", minute(e.At), e.Budget, e.Action, e.Outcome, e.RequestID, e.Origin, e.Size, e.Cost, e.Lines, e.Details)
	}
	hours, err := g.History(ctx, "", 0)
	must(t, err)
	for _, h := range hours {
		line("hour", minute(h.Start), h.Budget, h.Limit, h.Spent, h.Refused)
	}
	state, err := g.State(ctx, "other")
	must(t, err)
	line("paused", state.Paused)
	for _, name := range []string{"name", budget.GrantMemo("payment")} {
		memo, err := g.Memo(ctx, "api", name)
		must(t, err)
		line("memo", name, memo != "")
	}
	// Hashes are shown by what the ledger's secret makes them from.
	got := text.String()
	for _, ip := range []string{"192.0.2.1", "192.0.2.2"} {
		got = strings.ReplaceAll(got, hasher.Hash(ip), "hash("+ip+")")
	}
	if diff := cmp.Diff(readGolden(t, name), got); diff != "" {
		t.Fatalf("the ledger differs from %s (-want +got):\n%s", name, diff)
	}
}

func TestGoldenLedgersOpenWhole(t *testing.T) {
	t.Parallel()
	if *newGolden {
		server, clock, l := valkeytest.Start(t), storetest.NewClock(goldenStart), newGoldenLimits()
		g := open(t, server.URL(), Options{Clock: clock.Now, lendClock: true}, l.all()...)
		writeGolden(g, clock, l)
		writeGolden2(g, l)
		must(t, os.WriteFile("testdata/format2.txt", []byte(server.Dump()), 0o644))
	}
	for _, format := range []string{"format1", "format2"} {
		for _, program := range []string{valkeytest.Redis, valkeytest.Valkey} {
			t.Run(format+" on "+program, func(t *testing.T) {
				server := valkeytest.New(t, program, noSync)
				server.Start()
				server.Load(readGolden(t, format+".txt"))
				wantLedger(openGolden(t, server.URL()), format+"-contents.txt")
			})
		}
	}
}

func TestAnUpgradeThatIsCutOffAtAnyPointIsCompletedByTheNextGateway(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t, noSync)
	for sends, finished := int64(1), false; !finished; sends++ {
		server.Do("FLUSHALL")
		server.Load(readGolden(t, "format1.txt"))
		relay := newRelay(t, server.Addr)
		relay.sendsLeft.Store(sends)
		clock := storetest.NewClock(goldenStart.Add(11 * time.Minute))
		killed := gateway{Store: Open(parse(t, relay.url), Options{Clock: clock.Now, lendClock: true, configureWait: 1})}
		killed.Configure(newGoldenLimits().all(), budget.DefaultRetain)
		harness.Eventually(t, "the cut, or the end of the upgrade", func() bool {
			select {
			case <-killed.settings.Load().tried:
				finished = !relay.cut.Load()
			default:
			}
			return finished || relay.cut.Load()
		})
		killed.kill()

		next := openGolden(t, server.URL())
		wantLedger(next, "format1-contents.txt")
		must(t, next.Close())
		if finished && sends < 10 {
			t.Errorf("an upgrade of only %d sends shows too little", sends)
		}
	}
}

func TestAReportDuringAnUpgradeIncludesTheOldJournal(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t, noSync)
	server.Load(readGolden(t, "format1.txt"))
	clock := storetest.NewClock(goldenStart.Add(11 * time.Minute))
	unconfigured := gateway{Store: Open(parse(t, server.URL()), Options{Clock: clock.Now, lendClock: true})}
	t.Cleanup(unconfigured.kill)
	q := budget.ReportQuery{Limit: newGoldenLimits().money, To: 99999}
	early, err := unconfigured.Report(t.Context(), q)
	must(t, err)
	late, err := openGolden(t, server.URL()).Report(t.Context(), q)
	must(t, err)
	if diff := cmp.Diff(late, early); diff != "" || len(late) == 0 {
		t.Fatalf("the report before the upgrade differs from %v (-after +before):\n%s", late, diff)
	}
}

// format1Opening is how the script of format 1 reads a budget's clock, which it does before any write.
const format1Opening = `
local state, fields = {}, redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do state[fields[i]] = fields[i + 1] end
if not state.clock then return 'would create the budget' end
return pcall(struct.unpack, '<ddddddddd', state.clock) and 'goes on' or 'fails'`

func TestAGatewayOfFormat1IsShutOutOfEveryBudgetThatFormat2HasTouched(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t)
	server.Load(readGolden(t, "format1.txt"))
	want := func(name, result string) {
		t.Helper()
		if got := server.Do("EVAL", format1Opening, "1", keysOf(DefaultPrefix, name).state); got != result {
			t.Errorf("in budget %s the old script %s, want that it %s", name, got, result)
		}
	}
	want("api", "goes on")
	added := hourly("n", one)
	added.Budget = "added"
	openGolden(t, server.URL()).mustSpend(charge(added, "", one))
	want("api", "fails")
	want("added", "fails")
	// It asks for this before it creates a budget, and every second.
	if format := server.Do("HGET", DefaultPrefix+":ledger", fieldFormat); format != "2" {
		t.Errorf("the ledger has format %s", format)
	}
}
