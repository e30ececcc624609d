//go:build unix

package e2e

import (
	"fmt"
	"math/big"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

const notifying = "budget {\nnotify {env.WEBHOOK_URL}\n}"

func walletDoor(bee *harness.Bee, ceiling int) string {
	return fmt.Sprintf("budget wallet {\napi bee %[1]s\nceiling %[2]d\n}\nreverse_proxy %[1]s", bee.Addr, ceiling)
}

func TestAWebhookThatHangsOrRefusesDelaysNoRequestAndLosesNoEvent(t *testing.T) {
	t.Parallel()
	bee, stuck, working := harness.NewBee(t), harness.NewWebhook(t), harness.NewWebhook(t)
	release := make(chan struct{})
	stuck.Fail(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-release:
		case <-r.Context().Done():
		}
		w.Header().Set("Retry-After", "1")
		http.Error(w, r.URL.Path, http.StatusTooManyRequests)
	})
	c := harness.Start(t, harness.Site(walletDoor(bee, 5), "budget {\nnotify "+stuck.URL+"\nnotify {env.WEBHOOK_URL}\n}"), "WEBHOOK_URL="+working.URL)
	harness.Eventually(t, "a post to hang", func() bool { return stuck.Tries() > 0 })
	wantRoom(t, 5, func() harness.Response { return c.Post(smallBuy, "") })
	events := []string{"ledger_new", "nearly_spent wallet ceiling", "refusing wallet ceiling"}
	working.Want(events...)

	close(release)
	c.WaitLog("not delivered", "429")
	if output, err := c.Run("budget", "notify"); err == nil || !strings.Contains(output+err.Error(), "webhook 1") {
		t.Errorf("the trial gave %q, %v", output, err)
	}
	c.Stop()
	stuck.Fail(nil)
	c.Start()
	stuck.Want(events...)
	working.Want(append(events, "trial")...)
	ledger, err := os.ReadFile(c.LedgerPath())
	if err != nil || strings.Contains(c.Output()+string(ledger), harness.WebhookSecret) {
		t.Errorf("the URL is in the log or the ledger, or that cannot be read: %v", err)
	}
}

func TestAPurchaseThatACrashLeftUncertainIsToldAndConfirmed(t *testing.T) {
	t.Parallel()
	bee, hook := harness.NewBee(t), harness.NewWebhook(t)
	c := harness.Start(t, harness.Site(walletDoor(bee, 10), notifying), "WEBHOOK_URL="+hook.URL)
	hook.Wait("ledger_new")
	waitUntilDelivered(t, c)
	c.MustRun("budget", "reconcile")
	defer bee.Hold()()
	go c.Post(smallBuy, "")
	bee.WaitDeliveries(1)
	c.Admin("POST", "/budget/reconcile", `{"budget":"wallet"}`).Want(t, 200, "outside", "[]", "confirmed", "[]")

	bee.SetSyncing(true)
	c.Crash()
	hook.Wait("uncertain wallet")
	if output, err := c.Run("budget", "reconcile"); err == nil {
		t.Errorf("a Bee that is syncing was reconciled: %s", output)
	}
	bee.SetSyncing(false)
	bee.Expire(harness.BatchID)
	bee.Deposit(big.NewInt(1e18))
	c.MustRun("budget", "reconcile")
	c.Admin("GET", "/budget/journal", "").Want(t, 200, "entries.0.outcome", "kept", "entries.0.details.batch_id", bee.Spends()[0].Batch, "entries.1", "")
	hook.Want("ledger_new", "uncertain wallet")
}

func TestAFleetTellsAndJournalsOnce(t *testing.T) {
	t.Parallel()
	server, bee, hook := valkeytest.Start(t), harness.NewBee(t), harness.NewWebhook(t)
	config := harness.Site(walletDoor(bee, 5), "budget {\nstore valkey "+server.URL()+"\nnotify "+hook.URL+"\n}")
	fleet := fleetStart(t, 2, config)
	fleet[0].MustRun("budget", "reconcile")
	for i := range 20 {
		fleet[i%2].Post(smallBuy, "")
	}
	harness.Send(t.Context(), "POST", "http://"+bee.Addr+smallBuy, "").Want(t, 201)
	statuses := harness.Parallel(6, func(i int) harness.Response {
		return fleet[i%2].Admin("POST", "/budget/reconcile", `{"budget":"wallet"}`)
	})
	if journal := fleet[1].Admin("GET", "/budget/journal", "").Body; statuses[200] != 6 || strings.Count(journal, `"outside"`) != 1 {
		t.Errorf("reconciling answered %v, and the journal is %s", statuses, journal)
	}
	hook.Wait("refusing wallet ceiling")
	fleet[1].MustRun("budget", "reset", "wallet", "ceiling")
	events := []string{"ledger_new", "nearly_spent wallet ceiling", "refusing wallet ceiling", "outside wallet", "recovered wallet ceiling"}
	hook.Want(events...)
	for _, c := range fleet {
		waitUntilDelivered(t, c)
	}

	fleet[1].Stop()
	server.Kill()
	fleet[0].Post(smallBuy, "").Want(t, 503)
	hook.Wait("store_down")
	server.Start()
	hook.Want(append(events, "store_down", "recovered")...)
}

func TestEachEventIsAlsoACaddyEvent(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site(walletDoor(harness.NewBee(t), 0), "debug"))
	c.Post(smallBuy, "").Want(t, 429)
	c.WaitLog(`"logger":"events"`, `"name":"refusing"`, `"origin":"budget"`, `"limit":"ceiling"`)
}

func TestABadWebhookStopsTheLoadWithoutShowingItsURL(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	for url, cause := range map[string]string{
		"{env.UNSET}": "environment variable", "https://{env.UNSET}/" + harness.WebhookSecret: "environment variable",
		"hooks.example/" + harness.WebhookSecret: "not an http or https URL", "http://127.0.0.1/a " + harness.WebhookSecret: "notify",
	} {
		err := c.Validate(harness.Site("respond ok", "budget {\nnotify "+url+"\n}"))
		wantWords(t, fmt.Sprint(err), cause)
		wantNoWords(t, fmt.Sprint(err), harness.WebhookSecret)
	}
}
