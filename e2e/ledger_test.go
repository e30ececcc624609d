package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func mustRead(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return content
}

// replaceFile swaps a file whole, as a restore should.
func replaceFile(t *testing.T, path string, content []byte) {
	t.Helper()
	if err := os.WriteFile(path+".new", content, 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Rename(path+".new", path); err != nil {
		t.Fatal(err)
	}
}

// wantClosed checks that spending gets 503 and all else works.
func wantClosed(t *testing.T, c *harness.Caddy) {
	t.Helper()
	refusal := c.Acquire(appOrigin, "small").Want(t, 503, "code", "BUDGET_UNAVAILABLE")
	wantHeaderValue(t, refusal, "Access-Control-Allow-Origin", appOrigin)
	wantNoWords(t, refusal.Body, c.Dir)
	c.Get("/health").Want(t, 200)
	c.Get(harness.StatusPath).Want(t, 200, "enabled", "true")
}

func awaitLedger(t *testing.T, c *harness.Caddy) {
	t.Helper()
	harness.Eventually(t, "the ledger is back", func() bool { return c.Get(leftPath).Status == 200 })
}

func TestADamagedLedgerClosesSpendingAndIsLeftAlone(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func([]byte) []byte{
		"empty":        func([]byte) []byte { return nil },
		"not a ledger": func([]byte) []byte { return bytes.Repeat([]byte("not a ledger\n"), 4000) },
		"cut short":    func(good []byte) []byte { return good[:3*os.Getpagesize()] },
		"zeroed pages": func(good []byte) []byte {
			return append(bytes.Clone(good[:2*os.Getpagesize()]), make([]byte, len(good)-2*os.Getpagesize())...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, pool := servePool(t, "allowance unlisted 3")
			c.Acquire("", "small").Want(t, 200)
			c.Stop()
			good := mustRead(t, c.LedgerPath())
			replaceFile(t, c.LedgerPath(), damage(good))

			c.Start()
			wantClosed(t, c)
			wantWords(t, c.WaitLog(`"error"`, c.LedgerPath()).Line, "backup")
			c.Reload(guardedPool(pool, "allowance unlisted 3"))
			wantClosed(t, c)
			c.Restart()
			wantClosed(t, c)
			wantDelivered(t, pool, 1)
			if !bytes.Equal(mustRead(t, c.LedgerPath()), damage(good)) {
				t.Error("the damaged file was changed")
			}

			replaceFile(t, c.LedgerPath(), good)
			awaitLedger(t, c)
			wantRoom(t, 2, acquiring(c, "", "small"))
		})
	}
}

func TestALedgerThatIsSwappedInUseClosesSpending(t *testing.T) {
	t.Parallel()
	for name, swap := range map[string]func(path string, older []byte) error{
		"emptied":     func(path string, _ []byte) error { return os.Truncate(path, 0) },
		"deleted":     func(path string, _ []byte) error { return os.Remove(path) },
		"overwritten": func(path string, older []byte) error { return os.WriteFile(path, older, 0o600) },
	} {
		t.Run(name, func(t *testing.T) {
			c, pool := servePool(t, "allowance unlisted 5")
			older := c.Admin("GET", "/budget/backup", "").Want(t, 200).Body
			for range 2 {
				c.Acquire("", "small").Want(t, 200)
			}
			if err := swap(c.LedgerPath(), []byte(older)); err != nil {
				t.Fatal(err)
			}
			wantClosed(t, c)
			wantDelivered(t, pool, 2)
			c.WaitLog(`"error"`, c.LedgerPath())
		})
	}
}

func TestALockedLedgerClosesSpendingUntilItIsFree(t *testing.T) {
	t.Parallel()
	first, pool := servePool(t, "allowance unlisted 3")
	first.Acquire("", "small").Want(t, 200)
	second := harness.Start(t, guardedPool(pool, "allowance unlisted 3", fmt.Sprintf("budget {\nstore bolt %q\n}", first.LedgerPath())))
	wantClosed(t, second)
	wantWords(t, second.WaitLog(`"error"`, first.LedgerPath()).Line, "process")
	first.Acquire("", "small").Want(t, 200)
	first.Stop()
	awaitLedger(t, second)
	wantRoom(t, 1, acquiring(second, "", "small"))
}

func TestEverySpellingOfTheLedgersPathIsOneLedger(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	config := func(path string) string {
		return guardedPool(pool, "allowance unlisted 4", fmt.Sprintf("budget {\nstore bolt %q\n}", path))
	}
	c := harness.Start(t, config("new dir/spent.db"))
	c.Acquire("", "small").Want(t, 200)
	if err := os.Symlink("new dir", filepath.Join(c.Dir, "link")); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{c.Dir + "/new dir/spent.db", "./new dir/../new dir/spent.db", "link/spent.db"} {
		c.Reload(config(path))
		c.Acquire("", "small").Want(t, 200)
	}
	wantRoom(t, 0, acquiring(c, "", "small"))
	info, err := os.Stat(filepath.Join(c.Dir, "new dir", "spent.db"))
	if err != nil || info.Mode().Perm()&0o077 != 0 {
		t.Errorf("the ledger should be its owner's alone: %v, %v", info.Mode(), err)
	}
}

func TestALedgerThatCannotBeCreatedStopsTheLoad(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	path := c.WriteFile("plain-file", "") + "/ledger.db"
	c.Configure(guardedPool(harness.NewPool(t), "", fmt.Sprintf("budget {\nstore bolt %q\n}", path)))
	wantWords(t, fmt.Sprint(c.TryStart()), "plain-file", "not a directory")
}

// testdata/format1.db was written by the last version of format 1, with this
// config: ann made three calls, and bob made one and was granted two.
func TestALedgerOfFormat1IsMigratedAtStart(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	path := c.WriteFile("old.db", string(mustRead(t, "testdata/format1.db")))
	c.Configure(guardedSite("api", "limit calls 5 per 3660d {\nby {header.X-Key}\n}", mirrorAPI(t), fmt.Sprintf("budget {\nstore bolt %q\nretain 3660d\n}", path)))
	c.Start()
	c.WaitLog("migrated the ledger")
	c.Admin("GET", "/budget/journal", "").Want(t, 200, "entries.0.action", "grant", "entries.4.outcome", "kept")
	c.Admin("GET", "/budget/report?budget=api&from=2027-01-04&to=2027-01-04", "").Want(t, 200, "rows.0.spent", "3", "rows.1.spent", "1")
	wantRoom(t, 2, getting(c, "/", "X-Key: ann"))
	c.Crash()
	wantRoom(t, 0, getting(c, "/", "X-Key: ann"))
	wantRoom(t, 6, getting(c, "/", "X-Key: bob"))
}

func TestSpendingGoesOnAfterABitFlipsInTheJournal(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 3")
	for range 2 {
		c.Acquire("", "small").Want(t, 200)
	}
	id := []byte(c.Admin("GET", "/budget/journal", "").Field("entries.1.request_id"))
	c.Stop()
	flipped := bytes.Clone(id)
	flipped[0] ^= 1
	replaceFile(t, c.LedgerPath(), bytes.ReplaceAll(mustRead(t, c.LedgerPath()), id, flipped))
	c.Start()
	c.WaitLog("was rebuilt", c.LedgerPath())
	wantRoom(t, 1, acquiring(c, "", "small"))
	wantDelivered(t, pool, 3)
}

func TestARepairedLedgerIsUsedUpWhereCountersWereLostUntilItIsReset(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit calls 3 per 30d {\nby {header.X-Key}\n}")
	c.Get("/", "X-Key: ann").Want(t, 200)
	key := []byte(c.Admin("GET", "/budget/journal", "").Field("entries.0.keys.0.key"))
	c.Get("/", "X-Key: bob").Want(t, 200)
	c.Stop()
	damaged := c.WriteFile("damaged.db", string(bytes.ReplaceAll(mustRead(t, c.LedgerPath()), key, bytes.ToUpper(key))))
	replaceFile(t, c.LedgerPath(), mustRead(t, damaged))
	c.Start()
	c.Get("/", "X-Key: ann").Want(t, 503)
	c.WaitLog(`"error"`, "caddy budget repair")

	repaired := filepath.Join(c.Dir, "repaired.db")
	wantWords(t, c.MustRun("budget", "repair", damaged, repaired), "used up")
	replaceFile(t, c.LedgerPath(), mustRead(t, repaired))
	awaitLedger(t, c)
	wantRoom(t, 0, getting(c, "/", "X-Key: ann"))
	c.MustRun("budget", "reset", "api", "calls")
	wantRoom(t, 2, getting(c, "/", "X-Key: bob"))
}
