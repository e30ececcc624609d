package harness

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// BinaryVariable names the environment variable that may hold the path of a
// ready Caddy binary, which is then tested in place of ./cmd/caddy.
const BinaryVariable = "CADDY_BUDGET_BINARY"

// Race reports whether the tests, and so the binary, run with the race detector.
func Race() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// Root returns the directory that holds go.mod.
func Root(t T) string {
	t.Helper()
	dir, err := findRoot()
	if err != nil {
		t.Fatalf("finding go.mod: %v", err)
	}
	return dir
}

// Binary returns the path of the Caddy under test, which is built once per run.
func Binary(t T) string {
	t.Helper()
	if path := os.Getenv(BinaryVariable); path != "" {
		return path
	}
	path, err := build()
	if err != nil {
		t.Fatalf("building ./cmd/caddy: %v", err)
	}
	return path
}

var findRoot = sync.OnceValues(func() (string, error) {
	out, err := exec.Command("go", "env", "GOMOD").Output()
	return filepath.Dir(strings.TrimSpace(string(out))), err
})

var build = sync.OnceValues(func() (string, error) {
	root, err := findRoot()
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	// go test reuses a result until a file or directory that the test read has
	// changed, and cannot see what a subprocess reads.
	err = filepath.WalkDir(root, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && entry.Name() == ".git" {
			return fs.SkipDir
		}
		return err
	})
	if err != nil {
		return "", err
	}
	// A lasting path spares the link when nothing has changed. Each checkout and
	// test package has its own, as they may build at the same time.
	id := sha256.Sum256(fmt.Append(nil, root, filepath.Base(os.Args[0]), Race()))
	path := filepath.Join(cache, "caddy-budget-e2e", fmt.Sprintf("%x", id[:6]), "caddy")
	cmd := exec.Command("go", "build", fmt.Sprintf("-race=%t", Race()), "-buildvcs=false", "-ldflags=-w", "-o", path, "./cmd/caddy")
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return path, nil
})
