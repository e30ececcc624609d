package caddymodule

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/meter"
)

// storeOpener is a store that has been configured but not opened.
type storeOpener struct {
	// key is equal for two configs exactly when they mean the same store. It is never shown.
	key string
	// open fails only for what must stop the load. A store that is down opens as such.
	open func() (budget.Store, error)
}

// storeKinds replaces the placeholders in the location of each kind of store,
// and checks it without touching the store.
var storeKinds = map[string]func(location string) (storeOpener, error){
	"bolt": func(location string) (storeOpener, error) {
		path, err := caddy.NewReplacer().ReplaceOrErr(location, true, true)
		if err != nil {
			return storeOpener{}, fmt.Errorf("store bolt: %w", err)
		}
		return boltOpener(path)
	},
	"valkey": valkeyOpener,
}

func checkStoreKind(kind string) error {
	if storeKinds[kind] == nil {
		return fmt.Errorf("store %q is unknown; the stores are %s", kind, strings.Join(slices.Sorted(maps.Keys(storeKinds)), ", "))
	}
	return nil
}

func storeFor(config map[string]string) (storeOpener, error) {
	if len(config) > 1 {
		return storeOpener{}, errors.New("there can be only one store")
	}
	for kind, location := range config {
		if err := checkStoreKind(kind); err != nil {
			return storeOpener{}, err
		}
		return storeKinds[kind](location)
	}
	return boltOpener(defaultLedgerPath())
}

func defaultLedgerPath() string { return filepath.Join(caddy.AppDataDir(), "budget", "ledger.db") }

func boltOpener(path string) (storeOpener, error) {
	if strings.TrimSpace(path) == "" {
		return storeOpener{}, errors.New("the path of the ledger is empty (is an environment variable unset?)")
	}
	if os.IsPathSeparator(path[len(path)-1]) {
		return storeOpener{}, fmt.Errorf("the ledger %s is a folder; name a file in it", path)
	}
	absolute, err := filepath.Abs(path)
	if err != nil {
		return storeOpener{}, err
	}
	canonical, err := resolve(absolute)
	if err != nil {
		return storeOpener{}, fmt.Errorf("cannot create the ledger %s: %w", path, err)
	}
	if info, err := os.Stat(canonical); err == nil && info.IsDir() {
		return storeOpener{}, fmt.Errorf("the ledger %s is a folder; name a file in it", path)
	}
	return storeOpener{key: canonical, open: func() (budget.Store, error) {
		return boltstore.Open(canonical, boltstore.Options{Log: logs.Logger, Recovered: countRecovered})
	}}, nil
}

// countRecovered tells of a charge that a crash has left uncertain.
func countRecovered(name string) {
	meter.Recovered(name)
	notifier.Crashed(name)
}

// resolve follows the links in as much of a path as exists.
func resolve(path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if parent := filepath.Dir(path); errors.Is(err, fs.ErrNotExist) && parent != path {
		resolved, err = resolve(parent)
		return filepath.Join(resolved, filepath.Base(path)), err
	}
	return resolved, err
}
