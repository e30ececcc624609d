package boltstore

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// busyLimits returns a keyed limit, a shared one, a prepaid balance, and one more keyed limit.
func busyLimits() []*budget.Limit {
	other := daily(10)
	other.Name = "other"
	return []*budget.Limit{
		daily(99),
		{Budget: "api", Name: "ceiling", Amount: 2000 * budget.One, Window: budget.RollingWindow(time.Hour)},
		{Budget: "shop", Name: "balance", Window: budget.EverWindow(), By: []budget.Dimension{budget.ByIP}},
		other,
	}
}

// busyLedger is a file as a crash left it, and what was really spent.
type busyLedger struct {
	image  []byte
	limits []*budget.Limit
	truth  map[busyCounter]int64
}

type busyCounter struct {
	limit int
	key   string
}

// newBusyLedger makes one. If repaired is set, a repair has left its last limit used up.
func newBusyLedger(t *testing.T, repaired bool) *busyLedger {
	b := &busyLedger{limits: busyLimits(), truth: map[busyCounter]int64{}}
	r := openRig(t, newPath(t), b.limits[0], b.limits[1:]...)
	spend := func(limit int, key string, times int) {
		r.in(b.limits[limit]).spend(key, times)
		b.truth[busyCounter{limit, key}] += int64(times)
	}
	r.time.Step(-72 * time.Hour)
	r.spend("closed", 2)
	r.time.Advance(72 * time.Hour)
	r.tidyOnce()
	if repaired {
		spend(3, "x", 1)
		must(t, r.Close())
		r, _ = repair(t, writeFile(t, withoutRowsOf(t, readFile(t, r.file.path), "other")), b.limits[0], b.limits[1:]...)
		must(t, r.Reset(ctx, r.in(b.limits[3]).charge("freed", 0)))
	}
	r.in(b.limits[2]).grant("ann", 10, "payment")
	spend(2, "ann", 7)
	must(t, errors.Join(r.SetAmount(ctx, r.charge("blocked", 0), new(budget.Amount(0))), r.SetPaused(ctx, "paused", true)))
	_, err := r.SwapMemo(ctx, "api", "note", "", "kept", 0)
	must(t, err)
	for i := range 100 {
		if spend(0, numbered(i%20), 1); i%5 == 0 {
			must(t, r.try(numbered(i), budget.Refunded))
		}
	}
	spend(1, "", 1000)
	_, err = r.Reserve(ctx, r.request("in flight"))
	must(t, errors.Join(err, r.flush()))
	b.truth[busyCounter{0, "in flight"}] = 1
	b.image = r.image()
	return b
}

func surveyOf(t *testing.T, data []byte) *survey {
	file, err := os.Open(writeFile(t, data))
	must(t, err)
	t.Cleanup(func() { must(t, file.Close()) })
	sv, err := surveyFile(file)
	must(t, err)
	return sv
}

// withoutRowsOf damages every copy of the first counters record that names a limit.
func withoutRowsOf(t *testing.T, data []byte, limit string) []byte {
	sv := surveyOf(t, data)
	for number := sv.first; number <= sv.last; number++ {
		if value := sv.value(countersKey(number)); bytes.Contains(value, []byte(limit)) {
			return bytes.ReplaceAll(data, value, make([]byte, len(value)))
		}
	}
	t.Fatalf("no segment names %s", limit)
	return nil
}

// counts returns all that decides what may be spent.
func (b *busyLedger) counts(r *rig) (map[string]string, error) {
	counts := map[string]string{}
	for _, l := range b.limits {
		counters, err := r.Counters(ctx, budget.CounterQuery{Limit: l, Count: 100})
		if err != nil {
			return nil, err
		}
		counts[l.Name] = fmt.Sprint(counters)
	}
	counts["settings"] = b.settings(r)
	return counts, nil
}

func (b *busyLedger) settings(r *rig) string {
	amounts, _ := r.SetAmounts(ctx, b.limits)
	state, _ := r.State(ctx, "paused")
	id, _ := r.Memo(ctx, "shop", budget.GrantMemo("payment"))
	hasher, _ := r.Hasher(ctx)
	return fmt.Sprint(amounts, state.Paused, id, hasher.Hash("a"))
}

func TestAfterAFlippedBitTheCountsAreRightOrARepairLosesNoUse(t *testing.T) {
	b := newBusyLedger(t, false)
	dir := t.TempDir()
	path, fresh := filepath.Join(dir, "ledger.db"), filepath.Join(dir, "repaired.db")
	open := func(path string) *rig { return openRig(t, path, b.limits[0], b.limits[1:]...) }
	whole := open(writeFile(t, b.image))
	want, err := b.counts(whole)
	must(t, err)

	// Flips go into records, and into the heads of the pages in use. Those in the
	// journal, the report and the history must not stop spending.
	type place struct {
		from, size uint64
		harmless   bool
	}
	sv := surveyOf(t, b.image)
	page := sv.pages.pageSize
	harmlessPages := map[uint64]bool{}
	var records, heads []place
	for _, r := range sv.records {
		bucket := string(bucketOf([]byte(r.key)))
		records = append(records, place{r.offset - uint64(len(r.key)), r.size + uint64(len(r.key)), len(r.key) != numberSize})
		harmlessPages[r.offset/page] = bucket == string(bucketJournal)
	}
	for id, seen := range sv.pages.seen {
		if id < 2 || seen {
			heads = append(heads, place{uint64(id) * page, 160, harmlessPages[uint64(id)]})
		}
	}
	random := rand.New(rand.NewPCG(1, 2))
	outcomes := map[string]int{}
	for i := range size(200, 4000) {
		places := [][]place{records, heads}[i%2]
		p := places[random.IntN(len(places))]
		at, flipped := p.from+random.Uint64N(p.size), bytes.Clone(b.image)
		flipped[at] ^= 1 << random.IntN(8)
		must(t, os.WriteFile(path, flipped, 0o600))
		r := open(path)
		got, err := b.counts(r)
		if err == nil {
			equal(t, fmt.Sprint("counts after a flip at ", at), got, want)
			must(t, errors.Join(r.try("one more", budget.Kept), r.Close()))
			outcomes["spending went on"]++
			continue
		}
		if must(t, r.Close()); p.harmless || !bytes.Equal(readFile(t, path), flipped) {
			t.Fatalf("a flip at %d gave %v, or the file was changed", at, err)
		}
		result, err := Repair(path, fresh)
		must(t, err)
		r = open(fresh)
		for c, truth := range b.truth {
			request := r.in(b.limits[c.limit]).request(c.key)
			must(t, r.Peek(ctx, request, budget.Current))
			// A balance whose grant was lost has no room, whatever its use.
			if s := request.Charges[0].Standing; s.Used.Whole() < truth && s.Allowance > 0 {
				t.Fatalf("after a flip at %d and %+v, %v stands at %+v but has spent %d", at, result, c, s, truth)
			}
		}
		if outcomes[fmt.Sprintf("repaired with %d limits used up", len(result.UsedUp))]++; !result.AllUsedUp {
			equal(t, fmt.Sprint("settings after a flip at ", at), b.settings(r), want["settings"])
		}
		must(t, errors.Join(r.Close(), os.Remove(fresh)))
	}
	t.Log(outcomes)
	if len(outcomes) < 2 {
		t.Fatal("the flips missed the counters")
	}
}

func TestDamageToTheJournalCostsOnlyThatPartAndKeepsTheOldFile(t *testing.T) {
	path := newPath(t)
	r := openRig(t, path, daily(99))
	for _, id := range []string{"first", "damaged", "last"} {
		must(t, r.Record(ctx, &budget.Entry{Budget: "api", Action: budget.ActionOutside, RequestID: id}))
		r.spend("a", 1)
	}
	damage := func() []byte {
		data := bytes.ReplaceAll(r.image(), []byte("damaged"), []byte("damagee"))
		file, err := os.OpenFile(path, os.O_WRONLY, 0)
		must(t, err)
		_, err = file.Write(data)
		must(t, errors.Join(err, file.Close()))
		return data
	}
	must(t, r.flush())
	damage()
	r.spend("a", 1)
	equal(t, "entries, while it runs", len(r.entries()), 6)
	must(t, r.Close())

	damaged := readFile(t, path)
	r = openRig(t, path, r.limit)
	r.spend("a", 1)
	r.wantUsed("a", 5)
	equal(t, "entries", len(r.entries()), 7)
	equal(t, "report", r.report(), map[string]int64{"a": 5})
	equal(t, "the old file is kept", bytes.Equal(readFile(t, path+damagedSuffix), damaged), true)
	equal(t, "warnings", r.logs.FilterMessageSnippet("was rebuilt").Len(), 1)
}

func TestARepairedLimitIsUsedUpUntilItsWindowEndsOrItIsReset(t *testing.T) {
	b := newBusyLedger(t, false)
	damaged := writeFile(t, withoutRowsOf(t, b.image, "calls"))
	r, result := repair(t, damaged, b.limits[0], b.limits[1:]...)
	equal(t, "used up", result.UsedUp, []budget.TableID{b.limits[0].Table()})
	equal(t, "warnings", r.logs.FilterMessageSnippet("used up").Len(), 1)
	r.in(b.limits[2]).wantUsed("ann", 7)
	must(t, r.Reset(ctx, r.charge("1", 0)))
	r.compact()
	r = r.crash()
	equal(t, "use", []int64{r.used("1"), r.used("2"), r.used("never seen")}, []int64{0, 99, 99})
	equal(t, "refused", errors.Is(r.try("2", budget.Kept), errRefused), true)
	if _, err := r.snapshot(); !errors.Is(err, errLossOpen) {
		t.Fatalf("a snapshot gave %v", err)
	}

	tomorrow := r.crash()
	tomorrow.time.Advance(12 * time.Hour)
	tomorrow.spend("2", 1)
	must(t, r.Reset(ctx, r.charge("", 0)))
	r.crash().wantUsed("2", 5)
}

func TestLosingRowsThatWereWrittenAgainStopsNothing(t *testing.T) {
	b := newBusyLedger(t, false)
	r := openRig(t, writeFile(t, withoutRowsOf(t, b.image, "ceiling")), b.limits[1])
	if used := r.used(""); used < 1000 || used > 1020 {
		t.Fatalf("%d are used, want 1000 and a lead", used)
	}
	r.spend("", 1)
}

func TestARepairThatCanReadNothingUsesUpEveryLimitOfTheNextConfig(t *testing.T) {
	r, result := repair(t, writeFile(t, bytes.Repeat([]byte("not a ledger\n"), 2000)), daily(10))
	equal(t, "result", result, RepairResult{AllUsedUp: true, RecordLost: true, NewSecret: true})
	must(t, r.flush())
	r = r.crash()
	r.wantUsed("a", 10)
	r.in(busyLimits()[1]).spend("", 1)
}

func TestRepairTakesNoLedgerInUseAndOverwritesNothing(t *testing.T) {
	r := openRig(t, newPath(t), daily(10))
	r.spend("a", 4)
	if _, err := Repair(r.file.path, newPath(t)); !errors.Is(err, errLocked) {
		t.Fatalf("a ledger in use gave %v", err)
	}
	must(t, r.Close())
	if _, err := Repair(r.file.path, r.file.path); err == nil {
		t.Fatal("it wrote over the ledger")
	}
	repaired, result := repair(t, r.file.path, r.limit)
	equal(t, "result for a sound ledger", result, RepairResult{Counters: 1, Entries: 4})
	repaired.wantUsed("a", 4)
}

func TestAJournalPageThatGoesBadInUseIsRebuiltAndSpendingGoesOn(t *testing.T) {
	r := openRig(t, newPath(t), daily(99))
	r.spend("a", 60)
	must(t, r.flush())
	sv := surveyOf(t, r.image())
	end, _ := sv.find(string(keyStartChunk + 1))
	page := sv.records[end-1].offset / sv.pages.pageSize * sv.pages.pageSize
	file, err := os.OpenFile(r.file.path, os.O_WRONLY, 0)
	must(t, err)
	_, err = file.WriteAt([]byte{0xff, 0xff}, int64(page)+8) // the kind of page
	must(t, errors.Join(err, file.Close()))

	if err := r.try("a", budget.Kept); err != nil && !errors.Is(err, budget.ErrUnavailable) {
		t.Fatal(err)
	}
	eventually(t, "the file is rebuilt", func() bool { return r.logs.FilterMessageSnippet("was rebuilt").Len() > 0 })
	r.waitUntilUp()
	r.spend("a", 1)
	after := r.crash()
	after.wantUsed("a", 62)
	equal(t, "entries", len(after.entries()), 62)
}

// The copy ends with a segment of the number that the store is about to write.
func TestARepairedCopyDoesNotPassForTheFileInUse(t *testing.T) {
	r := openRig(t, newPath(t), daily(10))
	r.spend("a", 4)
	must(t, r.flush())
	fresh := newPath(t)
	_, err := Repair(writeFile(t, r.image()), fresh)
	must(t, errors.Join(err, os.Rename(fresh, r.file.path)))
	if err := r.try("a", budget.Kept); !errors.Is(err, errReplaced) {
		t.Fatalf("got %v", err)
	}
	_ = r.Close() // it cannot write the refund
	f := file{path: r.file.path, identity: r.file.identity}
	defer f.close()
	if err := f.rewrite(&segment{number: r.nextSegment - 1, counters: []byte("other rows")}); !errors.Is(err, errReplaced) {
		t.Fatalf("trying the commit again gave %v", err)
	}
}
