//go:build unix

package e2e

import (
	"fmt"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

func TestWhatPassesAnotherGatewaysWalletDoorStaysCharged(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	config := guardedSite("stamps", "api swarm_stamps "+pool.Bee.Addr, pool.Addr, fleetStore(valkeytest.Start(t).URL())) +
		fmt.Sprintf("http://{$WALLET} {\nbudget wallet {\napi bee %s\nceiling 1\n}\nreverse_proxy %[1]s\n}", pool.Bee.Addr)
	othersDoor := harness.Addr(t)
	c := fleetStart(t, 1, config, "WALLET="+harness.Addr(t))[0]
	fleetStart(t, 1, config, "WALLET="+othersDoor)
	pool.Set(harness.PoolSetup{WalletDoor: othersDoor})

	pool.Bee.Behave(harness.Behaviour{Status: 429})
	c.Post(harness.BuyPath, "{}").Want(t, 502)
	pool.Bee.Behave(harness.Behaviour{})
	c.Post(harness.BuyPath, "{}").Want(t, 201)
	c.Post(harness.BuyPath, "{}").Want(t, 429, "detail.allowance", "1") // the wallet's counters are shared
	wantDelivered(t, pool, 2)
	wantUse(t, c, "ceiling", 2)
	wantNoWords(t, c.Output(), "around the wallet door")
}
