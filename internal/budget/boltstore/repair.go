package boltstore

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// RepairResult says what Repair saved, and what it could not.
type RepairResult struct {
	// Counters and Entries are how many counters and journal entries the new ledger has.
	Counters, Entries int
	// UsedUp holds the limits whose counters may be lost, sorted. Each starts used
	// up, until its window ends or it is reset.
	UsedUp []budget.TableID
	// AllUsedUp says that this goes for every limit, because it is not known what
	// was lost. Pauses, set amounts and the ids of grants may then be lost too.
	AllUsedUp bool
	// RecordLost says that some of the journal, history or report may be lost.
	RecordLost bool
	// NewSecret says that the secret for hashed keys was lost, so every hashed key is new.
	NewSecret bool
}

// Repair writes all that can be read of the ledger at damaged to a new ledger at
// fresh, which must not exist. It never changes the damaged file.
func Repair(damaged, fresh string) (result RepairResult, _ error) {
	if _, err := os.Lstat(fresh); err == nil {
		return result, fmt.Errorf("%s exists already; name a new file", fresh)
	}
	raw, err := os.Open(damaged)
	if err != nil {
		return result, err
	}
	defer raw.Close()
	if info, err := raw.Stat(); err != nil || !info.Mode().IsRegular() {
		return result, cmp.Or(err, fmt.Errorf("%s is not a file", damaged))
	}
	// This only takes the lock. A file that bbolt cannot open is one that no gateway is using.
	if db, err := openBolt(damaged, true); err == nil {
		defer db.Close()
	} else if errors.Is(err, errLocked) {
		return result, fmt.Errorf("%s: %w; stop it first", damaged, err)
	}
	sv, err := surveyFile(raw)
	if err != nil {
		return result, err
	}
	if sv.format > Format {
		return result, fmt.Errorf("%s: %w", damaged, newerFormat(sv.format))
	}
	r, lost, err := sv.replay()
	if err != nil {
		return result, err
	}
	result = RepairResult{AllUsedUp: lost.all, UsedUp: r.markLost(lost), RecordLost: sv.recordDamaged || lost.all, NewSecret: !sv.hasIdentity}
	for _, t := range r.tables {
		result.Counters += len(t.counters)
	}
	if result.NewSecret {
		sv.identity = newIdentity(budget.MicrosOf(time.Now()))
	}
	temp, err := build(fresh, sv.identity, func(b *builder) error {
		result.Entries = sv.copyTo(b, r)
		b.putLast(r)
		return sv.readError
	})
	if err != nil {
		return result, err
	}
	return result, install(temp, fresh)
}

// markLost makes the tables that may lack some use start used up, and returns them.
func (r *replay) markLost(lost losses) (marked []budget.TableID) {
	for id := range lost.tables {
		r.table(id)
	}
	for id, t := range r.tables {
		// A shared limit has one counter, so a later row of it is all there is to know.
		number, suspect := lost.tables[id]
		if lost.all || suspect && (id.By != "" || r.writtenIn[t] < number) {
			t.loss, marked = newLoss(), append(marked, id)
		}
	}
	r.allLost = r.allLost || lost.all
	slices.SortFunc(marked, func(a, b budget.TableID) int {
		return cmp.Or(cmp.Compare(a.Budget, b.Budget), cmp.Compare(a.Limit, b.Limit), cmp.Compare(a.By, b.By))
	})
	return marked
}
