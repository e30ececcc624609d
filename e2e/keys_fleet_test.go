//go:build unix

package e2e

import (
	"fmt"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

func TestKeysTwoGatewaysOnOneStoreShareEveryLimitOfATier(t *testing.T) {
	t.Parallel()
	store := fmt.Sprintf("budget {\nstore valkey %s\n}", valkeytest.Start(t).URL())
	var gateways [2]*keysServer
	for i := range gateways {
		gateways[i] = keysInstall(t)
		gateways[i].Configure(harness.Site(keysBlock("daily 5000", "daily 70"), store))
		gateways[i].Start()
		harness.Eventually(t, "the gateway has reached the store", func() bool { return gateways[i].ask("d0", keysPro).Status == 200 })
	}
	if got := harness.Parallel(20, func(i int) harness.Response { return gateways[i%2].ask("d1", "") }); got[200] != 1 || got[402] != 19 {
		t.Errorf("one device got %v", got)
	}
	gateways[0].ask("d2", "").Want(t, 200, "combos", "70")
	if got := harness.Parallel(20, func(i int) harness.Response { return gateways[i%2].ask(fmt.Sprint("e", i), keysPro) }); got[200] != 2 || got[403] != 18 {
		t.Errorf("new devices of one licence got %v", got)
	}
	gateways[1].ask("d0", keysPro).Want(t, 200)
}
