//go:build unix

package valkeystore

import (
	"crypto/rand"
	"testing"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/storetest"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

func runSuite(t *testing.T, url string) {
	storetest.Run(t, func(t *testing.T) storetest.Open {
		config := parse(t, url+"?prefix="+rand.Text())
		return func(clock budget.Clock, log func() *zap.Logger) (budget.Store, error) {
			return Open(config, Options{Clock: clock, Log: log, lendClock: true, configureWait: harness.Patience}), nil
		}
	})
}

// The suite's thousands of syncs would test only the disk.
const noSync = "appendfsync no"

func TestStoreSuiteOnRedis(t *testing.T) {
	runSuite(t, valkeytest.Start(t, noSync).URL())
}

func TestStoreSuiteOnValkey(t *testing.T) {
	server := valkeytest.New(t, valkeytest.Valkey, noSync)
	server.Start()
	runSuite(t, server.URL())
}

func TestStoreSuiteOnACluster(t *testing.T) {
	nodes := valkeytest.Cluster(t)
	for _, node := range nodes {
		node.Do("CONFIG", "SET", "appendfsync", "no")
	}
	runSuite(t, nodes[0].URL())
}

func parse(t testing.TB, url string) Config {
	t.Helper()
	config, err := ParseURL(url)
	if err != nil {
		t.Fatal(err)
	}
	return config
}
