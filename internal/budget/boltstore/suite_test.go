package boltstore_test

import (
	"path/filepath"
	"testing"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
	"github.com/caddy-budget/caddy-budget/internal/budget/storetest"
)

func TestStoreSuite(t *testing.T) {
	storetest.Run(t, func(t *testing.T) storetest.Open {
		path := filepath.Join(t.TempDir(), "ledger.db")
		return func(clock budget.Clock, log func() *zap.Logger) (budget.Store, error) {
			return boltstore.Open(path, boltstore.Options{Clock: clock, Log: log})
		}
	})
}
