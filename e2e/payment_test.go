package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

const (
	paysWell = "X-Payment: " + harness.GoodPayment
	paysJunk = "X-Payment: junk"
	paysNot  = "X-Payment-Mode: free"
)

// servePaidPool runs the guide's config for payers.
func servePaidPool(t *testing.T, setup harness.PoolSetup) (*harness.Caddy, *harness.Pool) {
	t.Helper()
	c, pool := harness.New(t), harness.NewPool(t)
	pool.Set(setup)
	deployStart(c, strings.NewReplacer("gateway.example.com", c.URL, "127.0.0.1:8000", pool.Addr).
		Replace(harness.BlockUnder(t, "docs/swarm.md", "caddyfile", "Let callers pay")))
	return c, pool
}

func TestAPayerSkipsOnlyTheFreeLimits(t *testing.T) {
	t.Parallel()
	c, _ := servePaidPool(t, harness.PoolSetup{Later: true, Network: "base"})
	c.Acquire("", "small").Want(t, 429, "detail.alternative.payment", "x402")
	for range 10 {
		c.Acquire("", "medium", paysJunk).Want(t, 402)
		c.Acquire("", "medium", paysJunk, paysNot).Want(t, 429)
	}
	wantRoom(t, 5, acquiring(c, "", "large", paysWell)).Want(t, 429, "detail.limit", "pace")
}

func TestAClaimWithoutAReceiptIsAFreeRequest(t *testing.T) {
	t.Parallel()
	for claim, setup := range map[string]harness.PoolSetup{
		paysJunk: {}, // this pool ignores payments
		paysWell: {Later: true, Network: "base-sepolia"},
	} {
		c, pool := servePaidPool(t, setup)
		for range 8 {
			wantNoWords(t, c.Acquire("", "medium", claim).Want(t, 429).Body, harness.BatchID)
		}
		wantDelivered(t, pool, 1)
		wantRoom(t, 3, acquiring(c, appOrigin, "small", claim)).Want(t, 429, "detail.limit", "share")

		pool.Set(harness.PoolSetup{Later: true, Network: "base"})
		c.Admin("POST", "/budget/resume", `{"budget":"pool"}`).Want(t, 200)
		harness.Eventually(t, "claims are believed again", func() bool { return c.Acquire("", "large", paysWell).Status == 200 })
	}
}

const noFreeRoom = "paid x402\nlimit caller 0 BZZ per day {\nby ip\nfree_only\n}"

func TestAPayerLearnsThePriceAndIsRefusedBeforePaying(t *testing.T) {
	t.Parallel()
	// The wallet has room for two purchases without the pool's margin, and for one with it.
	d := serveTwoDoors(t, harness.PoolSetup{Later: true, Network: "base"}, noFreeRoom, "limit tight 0.0118 BZZ per day")
	d.buy(paysNot).Want(t, 429, "detail.limit", "caller")
	d.buy().Want(t, 402)
	statuses := harness.Parallel(3, func(int) harness.Response { return d.buy(paysWell) })
	if statuses[201] != 1 || statuses[429] != 2 || d.pool.Payments() != 1 {
		t.Errorf("the answers %v took %d payments", statuses, d.pool.Payments())
	}
	d.wantSpent("stamps", d.pool.Bee.Spends())
}

func TestAPoolThatNeverAsksItsPriceGivesAwayNoMoreThanOnePurchase(t *testing.T) {
	t.Parallel()
	d := serveTwoDoors(t, harness.PoolSetup{}, noFreeRoom, "")
	for range 4 {
		d.buy().Want(t, 429, "detail.limit", "caller")
	}
	d.Reload(d.config)
	d.buy().Want(t, 429, "detail.limit", "caller")
	d.Restart()
	d.buy().Want(t, 429, "detail.limit", "caller")
	wantDelivered(t, d.pool, 1)
	d.wantSpent("stamps", d.pool.Bee.Spends())

	d.pool.Set(harness.PoolSetup{Network: "base"})
	d.Admin("POST", "/budget/resume", `{"budget":"stamps"}`).Want(t, 200)
	d.buy().Want(t, 402)
}

func TestAMistakeInPaidStopsTheLoad(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	for lines, want := range map[string]string{
		"api swarm_pool\npaid base":          "write: paid x402",
		"api swarm_pool\npaid x402 http://x": "not a network",
		"api bee 127.0.0.1:1\npaid x402":     "paid",
	} {
		wantWords(t, fmt.Sprint(c.Validate(guardedSite("pool", lines, "127.0.0.1:1"))), want, "Caddyfile:")
	}
}
