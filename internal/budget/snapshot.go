package budget

// Snapshot is what one ledger hands to another, so that moving refills no budget.
// The journal, the history and the totals stay behind.
type Snapshot struct {
	// Secret is the hasher's, and also tells one ledger from another.
	Secret []byte
	Now    Instant
	Paused []string
	Tables []TableSnapshot
}

// TableSnapshot is the live counters of one limit.
type TableSnapshot struct {
	ID TableID
	// Window is the signature of the window that dated the slots.
	Window   string
	Counters []CounterSnapshot
}

// CounterSnapshot is one counter, with the slots that count.
type CounterSnapshot struct {
	Key, Revealed string
	Slots         []Slot
}
