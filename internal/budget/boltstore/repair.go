package boltstore

import (
	"errors"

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
	// RecordLost says that some of the journal, history or report could not be read.
	RecordLost bool
	// NewSecret says that the secret for hashed keys was lost, so every hashed key is new.
	NewSecret bool
}

// Repair writes all that can be read of the ledger at damaged to a new ledger at
// fresh, which must not exist. It never changes the damaged file.
func Repair(damaged, fresh string) (RepairResult, error) {
	return RepairResult{}, errors.ErrUnsupported
}
