//go:build unix

package e2e

import (
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

func TestAFloodIsFoundAndBlockedByItsHash(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit caller 5 per day {\nby ip\n}", trustLoopback)
	flood := getting(c, "/", "X-Forwarded-For: 203.0.113.7")
	wantRoom(t, 5, flood)
	repeat(t, 40, 429, func(int) harness.Response { return flood() })
	wantRoom(t, 5, getting(c, "/", "X-Forwarded-For: 203.0.113.8"))
	top := strings.Fields(strings.Split(c.MustRun("budget", "refusals"), "\n")[1])
	if top[0] != "41" {
		t.Fatalf("the most refused caller is %v", top)
	}
	counter := top[len(top)-3:]
	c.MustRun(append(append([]string{"budget", "set"}, counter...), "0")...)
	c.MustRun(append([]string{"budget", "reset"}, counter...)...)
	c.Crash()
	flood().Want(t, 429, "allowance", "0")
	wantWords(t, operatorTable(c, "limits"), counter[2]+" 0 day UTC set")
	c.Admin("POST", "/budget/set", `{"budget": "api", "limit": "caller", "key": "203.0.113.7", "amount": null}`).Want(t, 200, "allowance", "5")
	wantRoom(t, 5, flood)
}

func TestReconcileShowsWhatWentAroundAndOnlyTheCommandsShowItsBatch(t *testing.T) {
	t.Parallel()
	bee := harness.NewBee(t)
	c := harness.Start(t, harness.Site("budget_dashboard /page open\nbudget wallet {\napi bee "+bee.Addr+"\nlimit daily 5 BZZ per day\n}\nreverse_proxy "+bee.Addr))
	wantWords(t, operatorTable(c, "reconcile"), "The wallet holds", "nothing new")
	through := c.Post(smallBuy, "").Want(t, 201).Field("batchID")
	around := harness.Send(t.Context(), "POST", "http://"+bee.Addr+smallBuy, "").Want(t, 201).Field("batchID")
	harness.Eventually(t, "the purchase is found", func() bool {
		return c.Admin("POST", "/budget/reconcile", `{"budget": "wallet"}`).Want(t, 200).Field("outside_24h") != "0"
	})
	wantWords(t, operatorTable(c, "journal"), "batch_id="+through, "batch_id="+around)
	operatorJSON(c, "journal", "--action", "outside").Want(t, 200, "entries.0.details.batch_id", around, "entries.0.unit", "BZZ", "entries.1", "")

	var status struct {
		Spent   []struct{ Today float64 }
		Wallets []struct {
			Balance  float64
			DaysLeft float64 `json:"days_left"`
		}
	}
	operatorJSON(c, "status").Want(t, 200, "level", "trouble", "findings.0.kind", "outside").Decode(t, &status)
	metrics, page := c.Metrics(), c.Get("/page").Want(t, 200).Body
	paid, _ := bee.Paid().Float64()
	balance, _ := bee.Balance().Float64()
	for what, pair := range map[string][2]float64{
		"spent today": {status.Spent[0].Today, paid / 1e16}, "spent outside": {metrics.Sum("caddy_budget_outside"), paid / 2e16},
		"the balance": {status.Wallets[0].Balance, balance / 1e16}, "its metric": {metrics.Sum("caddy_budget_wallet_balance"), balance / 1e16},
		"the days left": {metrics.Sum("caddy_budget_wallet_days_left"), status.Wallets[0].DaysLeft},
	} {
		if off := pair[0] - pair[1]; pair[0] == 0 || max(off, -off) > 2e-6 {
			t.Errorf("%s is %v, want %v", what, pair[0], pair[1])
		}
	}
	wantWords(t, page, "went around the gateway", "The wallet lasts", around[:8]+"…")
	wantNoWords(t, page+fmt.Sprint(metrics)+c.Output(), through, around)
}

func TestNotifyFailsUnlessEveryWebhookTakesTheTrial(t *testing.T) {
	t.Parallel()
	var trials, status atomic.Int64
	status.Store(http.StatusNoContent)
	webhook := harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "trial") {
			trials.Add(1)
		}
		if r.URL.Path == "/hunter2" {
			w.WriteHeader(int(status.Load()))
		}
	})
	c := serveGeneral(t, "ceiling 1", "budget {\nnotify http://"+webhook+"/first\nnotify http://"+webhook+"/hunter2\n}")
	if out := operatorTable(c, "notify"); out != "Delivered a trial to 2 webhooks." || trials.Load() != 2 {
		t.Errorf("%d trials arrived, and the command says: %s", trials.Load(), out)
	}
	status.Store(http.StatusGone)
	_, err := c.Run("budget", "notify")
	wantWords(t, fmt.Sprint(err), "1 of 2 webhooks", "webhook 2", "410")
	wantNoWords(t, fmt.Sprint(err)+c.Output(), "hunter2")
}

func TestARepairedLedgerStaysUsedUpUntilItIsReset(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit caller 3 per day {\nby {header.Key}\nreveal\n}")
	wantRoom(t, 3, getting(c, "/", "Key: the-lost-counter"))
	c.Stop()
	replaceFile(t, c.LedgerPath(), []byte(strings.ReplaceAll(string(mustRead(t, c.LedgerPath())), "the-lost-counter", "the-l0st-counter")))
	wantWords(t, docsRun(t, c, harness.BlockUnder(t, "docs/operations.md", "sh", "Repair"), "LEDGER="+c.LedgerPath()), "used up", "caddy budget reset")
	c.Start()
	c.Get("/", "Key: the-lost-counter").Want(t, 429)
	c.Get("/", "Key: another").Want(t, 429)
	command := operatorJSON(c, "status").Want(t, 200, "level", "trouble", "findings.0.kind", "repaired").Field("findings.0.command")
	wantWords(t, docsRun(t, c, command), "admits requests again")
	wantRoom(t, 3, getting(c, "/", "Key: another"))
	operatorJSON(c, "status").Want(t, 200, "level", "ok")
}

// Run these with: go test ./e2e -run '^$' -bench Operator -benchtime 5x

func BenchmarkOperatorWithValkey20msAwayAnd100Budgets(b *testing.B) {
	var site strings.Builder
	for i := range 100 {
		fmt.Fprintf(&site, "budget /%d b%d {\nallowance %s 20\nallowance unlisted 3\nceiling 50\nlimit caller 5 USD per day {\nby ip\ncost 0.1\n}\n}\n", i, i, appOrigin)
	}
	store := fleetStore("redis://" + distant(b, valkeytest.Start(b).Addr, 20*time.Millisecond))
	c := harness.Start(b, harness.Site("budget_dashboard /page open\nmetrics /metrics\nrespond ok\n"+site.String(), store))
	harness.Eventually(b, "every budget admits", func() bool {
		return harness.Parallel(100, func(i int) harness.Response { return c.Get(fmt.Sprint("/", i), fromApp) })[200] == 100
	})
	views := 0 // a query of its own keeps each from getting the page before
	for name, view := range map[string]func() (string, string){
		"scrape":    func() (string, string) { return c.Admin("GET", "/metrics", "").Body, "caddy_budget_store_up 1" },
		"dashboard": func() (string, string) { views++; return c.Get(fmt.Sprint("/page?view=", views)).Body, "budget-b99" },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if body, want := view(); !strings.Contains(body, want) {
					b.Fatalf("%q is missing", want)
				}
			}
		})
	}
}

// distant returns an address that leads to target, and holds each reply back for delay.
func distant(b *testing.B, target string, delay time.Duration) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { listener.Close() })
	relay := func(client net.Conn) {
		defer client.Close()
		server, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		go func() { _, _ = io.Copy(server, client); server.Close() }()
		replies := make(chan func(), 4096)
		defer close(replies)
		go func() {
			for deliver := range replies {
				deliver()
			}
		}()
		for buffer := make([]byte, 1<<16); ; {
			n, err := server.Read(buffer)
			if err != nil {
				return
			}
			reply, due := string(buffer[:n]), time.Now().Add(delay)
			replies <- func() { time.Sleep(time.Until(due)); _, _ = io.WriteString(client, reply) }
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(client)
		}
	}()
	return listener.Addr().String()
}

var usageKeys = flag.Int("usage.keys", 100_000, "the smaller of the two numbers of keys that usage --all is timed on")

func BenchmarkOperatorUsageAll(b *testing.B) {
	c := harness.Start(b, harness.Site("budget api {\nlimit caller 5 per month {\nby {header.Key}\n}\n}\nrespond ok"))
	var made atomic.Int64
	for _, keys := range []int{*usageKeys, 10 * *usageKeys} {
		harness.Parallel(64, func(int) (r harness.Response) {
			for key := made.Add(1); key <= int64(keys); key = made.Add(1) {
				r = c.Get("/", fmt.Sprint("Key: ", key))
			}
			return r
		})
		made.Store(int64(keys))
		b.Run(fmt.Sprint(keys), func(b *testing.B) {
			for b.Loop() {
				if listed := strings.Count(c.MustRun("budget", "usage", "--all"), " h:"); listed != keys {
					b.Fatalf("%d keys are listed", listed)
				}
			}
		})
	}
}
