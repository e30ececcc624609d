//go:build unix

package valkeystore

import (
	"path/filepath"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

// boltLedger spends 3 of each limit for one caller in a new file, which it leaves open.
func boltLedger(t *testing.T, limits ...*budget.Limit) (*boltstore.Store, Options) {
	path := filepath.Join(t.TempDir(), "ledger.db")
	store, err := boltstore.Open(path, boltstore.Options{})
	must(t, err)
	t.Cleanup(func() { store.Close() })
	for _, l := range limits {
		r := request(callerCharge(t, store, l, 3*one))
		reservation, err := store.Reserve(t.Context(), r)
		must(t, err)
		must(t, settle(t, reservation, r, budget.Kept))
	}
	return store, Options{Import: func() (*budget.Snapshot, error) { return boltstore.ReadSnapshot(path) }}
}

func callerCharge(t *testing.T, store budget.Store, l *budget.Limit, cost budget.Amount) budget.Charge {
	hasher, err := store.Hasher(t.Context())
	must(t, err)
	return l.Charge(hasher, []string{"192.0.2.1"}[:len(l.By)], cost)
}

func TestImportTakesOverUseGrantsAmountsPausesAndHashedKeysOnce(t *testing.T) {
	t.Parallel()
	server, caller, ceiling := valkeytest.Start(t), hourly("caller", 5*one, budget.ByIP), hourly("ceiling", 50*one)
	old, importing := boltLedger(t, caller, ceiling)
	if _, err := old.Grant(t.Context(), new(charge(ceiling, "", 7*one)), "payment"); err != nil {
		t.Fatal(err)
	}
	must(t, old.SetPaused(t.Context(), "other", true))
	must(t, old.SetAmount(t.Context(), new(charge(ceiling, "", 0)), new(60*one)))

	g := open(t, server.URL(), importing, caller, ceiling)
	g.wantUnavailable(ceiling, "earlier ledger")
	g.waitLog("the ledger to import cannot be read yet")
	must(t, old.Close())
	g.mustSpend(charge(ceiling, "", one))
	if granted, err := g.Grant(t.Context(), new(charge(ceiling, "", 7*one)), "payment"); granted || err != nil {
		t.Errorf("a grant's id is forgotten: %v, %v", granted, err)
	}
	key := callerCharge(t, g, caller, 0).Key
	g.wantUsed(caller, key, 3*one)
	if s := g.standing(charge(ceiling, "", 0)); s.Used != 4*one || s.Allowance != 67*one {
		t.Errorf("the ceiling stands at %+v", s)
	}
	if state, err := g.State(t.Context(), "other"); err != nil || !state.Paused {
		t.Errorf("the pause is lost: %+v, %v", state, err)
	}

	must(t, g.Reset(t.Context(), new(charge(caller, key, 0))))
	must(t, g.Close())
	again := open(t, server.URL(), importing, caller, ceiling)
	again.wantUsed(ceiling, "", 4*one)
	again.wantUsed(caller, key, 0)
}

func TestImportAddsUpTheLedgersOfSeveralGatewaysAndNamesWhatItCannot(t *testing.T) {
	t.Parallel()
	server, caller, ceiling := valkeytest.Start(t), hourly("caller", 5*one, budget.ByIP), hourly("ceiling", 50*one)
	var g gateway
	for range 2 {
		old, importing := boltLedger(t, caller, ceiling)
		must(t, old.Close())
		g = open(t, server.URL(), importing, caller, ceiling)
	}
	g.wantUsed(ceiling, "", 6*one)
	g.waitLog("the use of one limit is left behind map[budget:api keys:1 limit:caller")
}
