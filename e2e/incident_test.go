package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/big"
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

const incidentConfig = `{
	default_bind 127.0.0.1
	budget {
		notify {env.WEBHOOK_URL}
	}
}
http://:{$PORT} {
	budget pool {
		api swarm_pool
		allowance https://app.example 20
		allowance unlisted 30 small
		limit address unlimited per day {
			by ip
			reveal
		}
	}
	reverse_proxy {$POOL}
}
http://{$WALLET} {
	budget wallet {
		api bee {$BEE}
		ceiling 10
		limit daily 5 BZZ per day
	}
	reverse_proxy {$BEE}
}`

// commandJSON runs a caddy budget command with --json, and decodes its answer.
func commandJSON(t *testing.T, c *harness.Caddy, into any, args ...string) {
	t.Helper()
	output := c.MustRun(append(append([]string{"budget"}, args...), "--json")...)
	if err := json.Unmarshal([]byte(output), into); err != nil {
		t.Fatalf("%v in %s", err, output)
	}
}

func inBZZ(plur *big.Int) float64 {
	bzz, _ := new(big.Rat).SetFrac(plur, big.NewInt(1e16)).Float64()
	return bzz
}

// A script drains the pool all night, the pool keeps buying, the gateway is
// restarted in every way, and someone buys at Bee itself.
func TestTheIncidentIsToldAtNightAndProvedInTheMorning(t *testing.T) {
	t.Parallel()
	const acquires, intruder = 3866, "https://farm.example"
	pool, hook, wallet := harness.NewPool(t), harness.NewWebhook(t), harness.Addr(t)
	bee := pool.Bee
	bee.Deposit(new(big.Int).Mul(big.NewInt(10-harness.BeeFunds), big.NewInt(1e16)))
	pool.Set(harness.PoolSetup{WalletDoor: wallet})
	c := harness.Start(t, incidentConfig, "POOL="+pool.Addr, "BEE="+bee.Addr, "WALLET="+wallet, "WEBHOOK_URL="+hook.URL)
	c.MustRun("budget", "reconcile")

	night := []string{
		"ledger_new", "nearly_spent pool allowance", "refusing pool allowance", "nearly_spent wallet ceiling", "refusing wallet ceiling",
	}
	served := 0
	for i := range acquires {
		if c.Acquire(intruder, "small").Status == http.StatusOK {
			served++
		}
		if i%10 == 0 {
			pool.Refill(17)
		}
		switch i {
		case 1000:
			c.Restart()
		case 2000:
			hook.Want(night...)
			waitUntilDelivered(t, c)
			c.Crash()
		case 2500:
			harness.Send(t.Context(), "POST", fmt.Sprintf("http://%s/stamps/%d/22", bee.Addr, 11_682_510_376), "").Want(t, 201)
		case 3000:
			c.Reload(incidentConfig + "\n:" + strings.TrimPrefix(harness.Addr(t), "127.0.0.1:"))
		}
	}
	spends := bee.Spends()
	around := spends[len(spends)-1]
	if served != 30 || len(spends) != 11 {
		t.Fatalf("the pool served %d stamps, and Bee bought %d batches", served, len(spends))
	}
	// Nobody has asked for a comparison since the purchase.
	wantWords(t, hook.Wait("outside wallet").Text, "4.9", around.Batch[:8])
	wantWords(t, hook.Wait("refusing pool allowance").Text, "caddy budget grant pool allowance '(unlisted)|small'")
	hook.Wait("wallet_low wallet")
	waitUntilDelivered(t, c)
	c.Restart()

	var reconciled struct {
		Balance  float64
		DaysLeft float64 `json:"days_left"`
	}
	commandJSON(t, c, &reconciled, "reconcile")
	if left := inBZZ(bee.Balance()); math.Abs(reconciled.Balance-left) > 1e-6 || math.Abs(reconciled.DaysLeft-left/inBZZ(bee.Paid())) > 0.1 {
		t.Errorf("reconcile says %+v; Bee has %v BZZ and has paid %v", reconciled, left, inBZZ(bee.Paid()))
	}

	var journal struct {
		Entries []struct {
			Budget, Action, Origin string
			Cost                   float64
			Details                map[string]string
		}
	}
	commandJSON(t, c, &journal, "journal")
	callers, batches, atBee := map[string]int{}, map[string]string{}, map[string]string{}
	for _, e := range journal.Entries {
		if e.Budget == "pool" {
			callers[e.Origin]++
		} else {
			batches[e.Details["batch_id"]] += fmt.Sprintf("%s %.6f", e.Action, e.Cost)
		}
	}
	for _, spend := range spends {
		atBee[spend.Batch] = fmt.Sprintf("charge %.6f", math.Ceil(inBZZ(spend.PLUR)*1e6)/1e6)
	}
	atBee[around.Batch] = strings.Replace(atBee[around.Batch], "charge", "outside", 1)
	if !maps.Equal(callers, map[string]int{intruder: served}) || !maps.Equal(batches, atBee) {
		t.Errorf("the journal has the callers %v and the batches\n%v\nwhere Bee has\n%v", callers, batches, atBee)
	}
	wantWords(t, c.MustRun("budget", "report", "pool", "address"), "127.0.0.1", "30")

	c.MustRun("budget", "grant", "wallet", "ceiling", "5")
	hook.Want(append(night, "outside wallet", "wallet_low wallet", "recovered wallet ceiling")...)
	for _, n := range hook.Received() {
		t.Log(n.Text)
		wantNoWords(t, n.Text, around.Batch, spends[0].Batch)
	}
	wantNoWords(t, c.Output(), harness.WebhookSecret)
}

// waitUntilDelivered waits until the gateway knows that its messages have
// arrived. A crash before that would repeat one.
func waitUntilDelivered(t *testing.T, c *harness.Caddy) {
	t.Helper()
	harness.Eventually(t, "no notification to be waiting", func() bool { return c.Metrics().Sum("caddy_budget_notifications_waiting") == 0 })
}
