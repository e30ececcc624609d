package e2e

import (
	"fmt"
	"math/big"
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// twoDoors is a gateway whose pool buys through its wallet door.
type twoDoors struct {
	*harness.Caddy
	t    *testing.T
	pool *harness.Pool
	// wallet is the URL of the wallet door.
	config, wallet string
}

// serveTwoDoors starts the budgets "stamps" and "wallet", each with a limit "daily" in BZZ and more lines.
func serveTwoDoors(t *testing.T, setup harness.PoolSetup, front, wallet string) twoDoors {
	t.Helper()
	pool := harness.NewPool(t)
	setup.WalletDoor = harness.Addr(t)
	pool.Set(setup)
	const daily = "limit daily 99 BZZ per day\n" // under 100, so a kill forfeits only what is in flight
	config := guardedSite("stamps", "api swarm_stamps http://"+pool.Bee.Addr+"/\n"+daily+front, pool.Addr) +
		fmt.Sprintf("http://%s {\nbudget wallet {\napi bee %s\n%s\n}\nreverse_proxy %[2]s\n}", setup.WalletDoor, pool.Bee.Addr, daily+wallet)
	return twoDoors{harness.Start(t, config), t, pool, config, "http://" + setup.WalletDoor}
}

func (d twoDoors) buy(headers ...string) harness.Response {
	return d.Post(harness.BuyPath, "{}", headers...)
}

func (d twoDoors) steerWallet(verb string) {
	d.t.Helper()
	d.Admin("POST", "/budget/"+verb, `{"budget":"wallet"}`).Want(d.t, 200)
}

// dailyUse returns the use of a budget's limit "daily".
func dailyUse(t *testing.T, c *harness.Caddy, name string) (used budget.Amount) {
	t.Helper()
	var usage struct {
		Counters []struct{ Used budget.Amount }
	}
	c.Admin("GET", "/budget/usage?limit=daily&budget="+name, "").Want(t, 200).Decode(t, &usage)
	for _, counter := range usage.Counters {
		used += counter.Used
	}
	return used
}

// bzzOf adds up an upstream's own record, with each spend rounded up as the ledger has it.
func bzzOf(spends []harness.Spend) (sum budget.Amount) {
	for _, spend := range spends {
		steps := new(big.Int).Add(spend.PLUR, big.NewInt(1e10-1))
		sum += budget.Amount(steps.Div(steps, big.NewInt(1e10)).Int64())
	}
	return sum
}

func (d twoDoors) wantSpent(name string, spends []harness.Spend) {
	d.t.Helper()
	if got, want := dailyUse(d.t, d.Caddy, name), bzzOf(spends); got != want {
		d.t.Errorf("%s has spent %s BZZ, and the upstream %s", name, got, want)
	}
}

type purchaseEntry struct {
	RequestID string `json:"request_id"`
	Outcome   string
	Cost      budget.Amount
	Details   map[string]string
}

// keptPurchases waits for so many kept entries in a budget's journal, and returns them by transaction.
func (d twoDoors) keptPurchases(name string, n int) map[string]purchaseEntry {
	d.t.Helper()
	kept := map[string]purchaseEntry{}
	harness.Eventually(d.t, "the journal has the purchases", func() bool {
		var page struct{ Entries []purchaseEntry }
		d.Admin("GET", "/budget/journal?budget="+name, "").Want(d.t, 200).Decode(d.t, &page)
		for _, entry := range page.Entries {
			if entry.Outcome == "kept" && entry.Details["operation"] != "" {
				kept[entry.Details["tx_hash"]] = entry
			}
		}
		return len(kept) >= n
	})
	return kept
}

func TestBothDoorsRecordAPurchaseAsBeeDoes(t *testing.T) {
	t.Parallel()
	for _, later := range []bool{false, true} {
		d := serveTwoDoors(t, harness.PoolSetup{Later: later}, "", "")
		d.buy().Want(t, 201)
		d.Post(harness.BuyPath, `{"amount":900000001,"depth":19}`).Want(t, 201)
		d.Send("PATCH", harness.ExtendPath(harness.BatchID), `{"duration_hours":48}`).Want(t, 200)
		d.pool.Bee.SetPrice(3 * harness.BeePrice) // the gateway still has the old price
		d.buy().Want(t, 201)
		d.wantSpent("stamps", d.pool.Bee.Spends())
		d.wantSpent("wallet", d.pool.Bee.Spends())
		front, wallet := d.keptPurchases("stamps", 4), d.keptPurchases("wallet", 4)
		for _, spend := range d.pool.Bee.Spends() {
			for _, e := range []purchaseEntry{front[spend.TxHash], wallet[spend.TxHash]} {
				if e.RequestID != wallet[spend.TxHash].RequestID || e.Cost != bzzOf([]harness.Spend{spend}) ||
					e.Details["batch_id"] != spend.Batch || e.Details["depth"] != fmt.Sprint(spend.Depth) || e.Details["plur"] != spend.PLUR.String() {
					t.Errorf("Bee has %+v, and the journal %+v", spend, e)
				}
			}
			if got := wallet[spend.TxHash].Details["operation"]; got != spend.Kind {
				t.Errorf("a %s is recorded as %q", spend.Kind, got)
			}
		}
		wantNoWords(t, d.Output(), "SWARM_BEE_API_URL")
	}
}

func TestWhatBeeTurnsDownCostsTheCallerNothing(t *testing.T) {
	t.Parallel()
	for _, later := range []bool{false, true} {
		d := serveTwoDoors(t, harness.PoolSetup{Later: later}, "ceiling 5", "")
		d.pool.Bee.OneAtATime()
		release := d.pool.Bee.Hold()
		refill := inBackground(func() harness.Response { return d.pool.Refill(17) })
		d.pool.Bee.WaitDeliveries(1)
		harness.Parallel(5, func(int) harness.Response {
			r := d.buy()
			wantWords(t, r.String(), "429", "BEE_REFUSED", "simultaneous")
			return r
		})
		release()
		refill().Want(t, 201)
		d.pool.Bee.Behave(harness.Behaviour{Status: 503})
		d.Send("PATCH", harness.ExtendPath(harness.BatchID), "{}").Want(t, 503, "code", "BEE_REFUSED")
		wantUse(t, d.Caddy, "ceiling", 0)
		d.wantSpent("stamps", nil)

		d.pool.Bee.Behave(harness.Behaviour{Status: 500}) // after it has spent
		d.buy().Want(t, 502)
		d.wantSpent("stamps", d.pool.Bee.Spends()[1:])
	}
}

func TestOfLikePurchasesOnlyTheOneThatBeeMadeIsCharged(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{}, "", "")
	d.pool.Bee.OneAtATime()
	release, answers := d.pool.Bee.Hold(), make(chan harness.Response)
	for range 5 {
		go func() { answers <- d.buy() }()
	}
	for range 4 {
		(<-answers).Want(t, 429, "code", "BEE_REFUSED")
	}
	release()
	(<-answers).Want(t, 201)
	wantUse(t, d.Caddy, "ceiling", 1)
	d.wantSpent("stamps", d.pool.Bee.Spends())
}

func TestTheFrontDoorRefusesWhatTheWalletDoorWould(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{}, "", "ceiling 1\nlimit single 0.0057 BZZ per request")
	d.steerWallet("pause")
	for _, path := range []string{harness.BuyPath, harness.ForOwnerPath} {
		d.Post(path, "{}").Want(t, 503, "code", "BUDGET_PAUSED")
	}
	d.steerWallet("resume")
	d.Post(harness.BuyPath, `{"size":"large"}`).Want(t, 400, "code", "COST_EXCEEDS_LIMIT", "detail.limit", "single")
	d.buy().Want(t, 201) // it fits, as this pool adds no margin
	r := d.buy().Want(t, 429, "code", "HOURLY_PURCHASE_CEILING_REACHED", "detail.allowance", "1")
	wantWords(t, r.Field("detail.resets_at"), "Z")
	wantHeaderValue(t, r, "Retry-After") // the pool's client would sleep for the hour
	wantDelivered(t, d.pool, 1)
	wantUse(t, d.Caddy, "ceiling", 1)
}

func TestARefusalThatOnlyTheWalletDoorCanGiveReachesTheCaller(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{}, "", "limit split 0 per day {\nby buyer\nfor pool 1\n}")
	d.buy().Want(t, 429, "code", "BUDGET_EXHAUSTED", "detail.limit", "split")
	wantDelivered(t, d.pool, 1)
	wantUse(t, d.Caddy, "ceiling", 0)
	wantRoom(t, 1, func() harness.Response { return d.pool.Refill(17) })
}

func TestAPurchaseForAnotherOwnerIsChargedToTheWalletToo(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{Later: true}, "", "ceiling 1")
	d.pool.Behave(harness.Behaviour{Status: 503, Code: "SIGNER_BUSY"})
	d.Post(harness.ForOwnerPath, "{}").Want(t, 503)
	d.pool.Behave(harness.Behaviour{})
	wantRoom(t, 1, func() harness.Response { return d.Post(harness.ForOwnerPath, `{"size":"medium"}`) })
	d.wantSpent("stamps", d.pool.Spends())
	d.wantSpent("wallet", d.pool.Spends())
	tx := d.pool.Spends()[0].TxHash
	if front, wallet := d.keptPurchases("stamps", 1)[tx], d.keptPurchases("wallet", 1)[tx]; front.RequestID == "" || front.RequestID != wallet.RequestID {
		t.Errorf("the entries are %+v and %+v", front, wallet)
	}
}

func TestDoorsInShadowChangeNoAnswer(t *testing.T) {
	t.Parallel()
	front := serveTwoDoors(t, harness.PoolSetup{}, "shadow", "ceiling 0")
	front.buy().Want(t, 502)
	front.wantSpent("stamps", nil)
	wallet := serveTwoDoors(t, harness.PoolSetup{}, "", "shadow\nceiling 0")
	wallet.buy().Want(t, 201)
	wallet.wantSpent("stamps", wallet.pool.Bee.Spends())
}

func TestAPoolThatGoesAroundTheWalletDoorIsReported(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{}, "", "")
	d.pool.Set(harness.PoolSetup{Later: true})
	d.buy().Want(t, 201)
	d.wantSpent("stamps", d.pool.Spends())
	d.WaitLog("SWARM_BEE_API_URL", "wallet")
	d.WaitLog(`"event":"outside"`, "wallet")
}

func TestEverySiteOfASharedBudgetIsLinkedAndHidesIDs(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{}, "", "")
	sites, front := []string{"http://" + harness.Addr(t), "http://" + harness.Addr(t)}, "swarm_stamps "+d.pool.Bee.Addr
	for _, site := range sites {
		d.config += fmt.Sprintf("\n%s {\nbudget pool {\napi swarm_pool\nallowance unlisted 1\n}\nbudget shared {\napi %s\n}\nreverse_proxy %s\n}", site, front, d.pool.Addr)
	}
	d.Reload(d.config)
	d.steerWallet("pause")
	for _, site := range sites {
		harness.Send(t.Context(), "POST", site+harness.ForOwnerPath, "{}").Want(t, 503)
		wantNoWords(t, harness.Send(t.Context(), "GET", site+harness.StatusPath, "").Want(t, 200).Body, harness.BatchID)
	}
}

func TestAPurchaseIsFollowedAcrossAReload(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{}, "", "")
	// The pool is held up on its way to the wallet door, so it arrives in the new config.
	held, proceed := make(chan struct{}), make(chan struct{})
	d.pool.Set(harness.PoolSetup{WalletDoor: harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		close(held)
		<-proceed
		w.WriteHeader(harness.Send(t.Context(), r.Method, d.wallet+r.URL.Path, "").Status)
	})})
	d.pool.Bee.Behave(harness.Behaviour{Status: 429})
	answer := inBackground(func() harness.Response { return d.buy() })
	<-held
	d.Reload(d.config)
	close(proceed)
	answer().Want(t, 429, "code", "BEE_REFUSED")
	d.wantSpent("stamps", nil)
}

func TestDoorsThatNameDifferentBeesAreWarnedOf(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{}, "", "")
	const warning = "linked to none"
	wantNoWords(t, d.Output(), warning)
	d.Reload(strings.Replace(d.config, "http://"+d.pool.Bee.Addr+"/", harness.NewBee(t).Addr, 1))
	d.WaitLog(warning, "stamps")
}
