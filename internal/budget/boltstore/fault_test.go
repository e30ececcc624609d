package boltstore

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// fault is the failpoint of the running test, if it has one.
var fault atomic.Pointer[func(committed bool) error]

func init() {
	Failpoint = func(committed bool) error {
		if f := fault.Load(); f != nil {
			return (*f)(committed)
		}
		return nil
	}
}

func inject(t *testing.T, f func(committed bool) error) {
	fault.Store(&f)
	t.Cleanup(func() { fault.Store(nil) })
}

// Each commit of a short history fails in turn: before it is written, as a full
// disk does, and after, as a sync that reports failure can.
func TestAFailureAtAnyCommitLosesAndInventsNothing(t *testing.T) {
	for failing, reached := int64(1), true; reached; failing++ {
		path := newPath(t)
		r := openRig(t, path, daily(10))
		var passed atomic.Int64
		inject(t, func(bool) error {
			if passed.Add(1) == failing {
				return syscall.ENOSPC
			}
			return nil
		})
		var kept int64
		for _, outcome := range []budget.Outcome{budget.Kept, budget.Refunded, budget.Uncertain} {
			err := r.try("a", outcome)
			if !errors.Is(err, errRefused) && outcome != budget.Refunded {
				kept++
			}
			if err != nil && !errors.Is(err, budget.ErrUnavailable) {
				t.Fatalf("failure %d gave %v", failing, err)
			}
			r.waitUntilUp()
			r.wantUsed("a", kept)
		}
		fault.Store(nil)
		reached = passed.Load() >= failing
		r.waitUntilUp()
		must(t, r.Close())
		again := openRig(t, path, r.limit)
		again.wantUsed("a", kept)
		if entries := again.entries(); len(entries) != 3 {
			t.Fatalf("after failure %d the journal is %+v, want three entries", failing, entries)
		}
		must(t, again.Close())
	}
}

func TestAFrozenDiskRefusesAndThenRecovers(t *testing.T) {
	r := openRig(t, newPath(t), daily(10))
	r.spend("a", 2)
	thaw := make(chan struct{})
	inject(t, func(bool) error { <-thaw; return nil })
	err := r.try("a", budget.Kept)
	close(thaw)
	if !errors.Is(err, budget.ErrUnavailable) {
		t.Fatalf("a frozen disk gave %v", err)
	}
	r.waitUntilUp()
	r.crash().wantUsed("a", 2)
}

// sample returns a ledger with trees of several levels, and what it holds.
func sample(t *testing.T) (data []byte, story func(*rig) (string, error)) {
	path := newPath(t)
	r := openRig(t, path, daily(99))
	for i := range 300 {
		must(t, r.try(numbered(i%20), []budget.Outcome{budget.Kept, budget.Kept, budget.Refunded}[i%3]))
	}
	must(t, r.Close())
	return readFile(t, path), func(r *rig) (string, error) {
		counters, err := r.Counters(ctx, budget.CounterQuery{Limit: r.limit, Count: 100})
		if err != nil {
			return "", err
		}
		return fmt.Sprint(counters), r.try("one more", budget.Kept)
	}
}

func TestACutOrZeroedFileGivesTheRightCountsOrNone(t *testing.T) {
	whole, story := sample(t)
	path := newPath(t)
	open := func(data []byte) (string, error) {
		must(t, os.WriteFile(path, data, 0o600))
		r := openRig(t, path, daily(99))
		defer r.Close()
		return story(r)
	}
	want, err := open(whole)
	must(t, err)
	tried, refused := 0, 0
	try := func(what string, data []byte) {
		got, err := open(data)
		switch tried++; {
		case err == nil && got != want:
			t.Fatalf("%s opened with other contents", what)
		case err != nil && (!errors.Is(err, budget.ErrUnavailable) || !bytes.Equal(readFile(t, path), data)):
			t.Fatalf("%s gave %v, or the file was changed", what, err)
		case err != nil:
			refused++
			repaired, _ := repair(t, path, daily(99))
			for key := range 20 {
				if used := repaired.used(numbered(key)); used < 10 {
					t.Fatalf("after %s and a repair, key %d has used %d of its 10", what, key, used)
				}
			}
			must(t, repaired.Close())
		}
	}
	used, page := len(bytes.TrimRight(whole, "\x00")), os.Getpagesize()
	for length := 0; length < used+page; length += 3001 {
		try(fmt.Sprint("a cut at ", length), whole[:min(length, len(whole))])
	}
	for start := 0; start < used; start += page {
		zeroed := bytes.Clone(whole)
		clear(zeroed[start : start+page])
		try(fmt.Sprint("zeroes at ", start), zeroed)
	}
	t.Logf("%d damaged files: %d were refused, and the rest opened with the right contents", tried, refused)
	if refused < tried/4 {
		t.Fatalf("only %d of %d were refused, so the damage missed the data", refused, tried)
	}
}

func TestAFileThatCannotBeUsedIsLeftAloneUntilItIsMended(t *testing.T) {
	good := newPath(t)
	r := openRig(t, good, daily(10))
	r.spend("a", 4)
	must(t, r.Close())
	edited := func(edit func(*bbolt.Tx) error) []byte {
		path := newPath(t)
		must(t, os.WriteFile(path, readFile(t, good), 0o600))
		db, err := bbolt.Open(path, 0o600, nil)
		must(t, err)
		must(t, errors.Join(db.Update(edit), db.Close()))
		return readFile(t, path)
	}
	for name, c := range map[string]struct {
		data          []byte
		cause, remedy string
	}{
		"empty": {[]byte{}, "it is empty", "caddy budget repair"},
		"text":  {bytes.Repeat([]byte("not a ledger\n"), 2000), "caddy budget repair", "backup"},
		"other": {edited(func(tx *bbolt.Tx) error { return tx.DeleteBucket(bucketLog) }), "its log", "backup"},
		"newer": {edited(func(tx *bbolt.Tx) error { return tx.Bucket(bucketMeta).Put(keyFormat, []byte("3")) }), "format 3", "newer version"},
	} {
		t.Run(name, func(t *testing.T) {
			path := newPath(t)
			must(t, os.WriteFile(path, c.data, 0o600))
			r := openRig(t, path, daily(10))
			if err := r.try("a", budget.Kept); !errors.Is(err, budget.ErrUnavailable) || !strings.Contains(err.Error(), c.cause) {
				t.Fatalf("got %v, want the cause %q", err, c.cause)
			}
			r.wantRemedy(c.remedy)
			if !bytes.Equal(readFile(t, path), c.data) {
				t.Fatal("the file was changed")
			}
			must(t, os.WriteFile(path, readFile(t, good), 0o600))
			r.waitUntilUp()
			r.wantUsed("a", 4)
		})
	}
}

func TestALockedFileOpensOnceItIsFree(t *testing.T) {
	path := newPath(t)
	first := openRig(t, path, daily(10))
	second := openRig(t, path, daily(10))
	first.spend("a", 4)
	if _, err := second.peek("a"); !errors.Is(err, errLocked) {
		t.Fatalf("got %v, want the lock to be named", err)
	}
	second.wantRemedy("other process")
	must(t, first.Close())
	second.waitUntilUp()
	second.wantUsed("a", 4)
}

func TestAFileThatGoesWhileInUseStopsSpendingUntilItIsBack(t *testing.T) {
	path := newPath(t)
	r := openRig(t, path, daily(10))
	r.spend("a", 4)
	must(t, os.Rename(path, path+".away"))
	if err := r.try("a", budget.Kept); !errors.Is(err, budget.ErrUnavailable) {
		t.Fatalf("a charge that no restart would find gave %v", err)
	}
	r.wantRemedy("put the file back")
	must(t, os.Rename(path+".away", path))
	r.waitUntilUp()
	r.crash().wantUsed("a", 4)
}

func TestAFileThatIsDamagedWhileInUseStopsSpending(t *testing.T) {
	whole, _ := sample(t)
	for name, damage := range map[string][]byte{
		"emptied": {}, "cut": whole[:9000], "zeroed": make([]byte, len(whole)), "scrambled": bytes.Repeat([]byte{0xa7}, len(whole)),
		"zeroed after its meta pages": append(bytes.Clone(whole[:8192]), make([]byte, len(whole))...),
	} {
		t.Run(name, func(t *testing.T) {
			path := newPath(t)
			must(t, os.WriteFile(path, whole, 0o600))
			r := openRig(t, path, daily(99))
			must(t, r.flush())
			must(t, os.WriteFile(path, damage, 0o600))
			if err := r.try("a", budget.Kept); !errors.Is(err, budget.ErrUnavailable) {
				t.Fatalf("got %v", err)
			}
			if !bytes.Equal(readFile(t, path), damage) {
				t.Fatal("the file was changed")
			}
		})
	}
}

func FuzzSegment(f *testing.F) {
	r := openRig(f, newPath(f), daily(1000))
	r.spend("a", 20)
	_, err := r.Reserve(ctx, r.request("b"))
	must(f, errors.Join(err, r.flush()))
	must(f, r.file.view(func(tx *bbolt.Tx) error {
		return tx.Bucket(bucketLog).ForEach(func(_, value []byte) error { f.Add(bytes.Clone(unsealed(value))); return nil })
	}))
	f.Fuzz(func(t *testing.T, record []byte) {
		_, _, _ = newReplay().history(record) // it may refuse the record, but must not panic
		replayed := newReplay()
		if replayed.counters(record) != nil {
			return
		}
		for _, table := range replayed.tables {
			for key, c := range table.counters {
				if len(c.slots) == 0 || c.key != key {
					t.Fatalf("counter %q was loaded as %+v", key, c)
				}
			}
		}
	})
}
