package budget

// Snapshot is what one ledger hands to another, so that moving refills no budget.
// The journal, the history and the totals stay behind.
type Snapshot struct {
	// Secret is the hasher's, and also tells one ledger from another.
	Secret []byte
	Now    Instant
	Paused []string
	Tables []TableSnapshot
	// Memos include the ids of grants. See GrantMemo.
	Memos []MemoSnapshot
	// Changed is the wall time of the last charge or operator's action. It grows
	// with each, and stays as it is when the ledger is only opened.
	Changed Micros
}

// MemoSnapshot is one memo.
type MemoSnapshot struct {
	Budget, Name, Text string
	// Expires is a wall time, or Never.
	Expires Micros
}

// TableSnapshot is the live counters of one limit. A concurrent limit has only Set.
type TableSnapshot struct {
	ID TableID
	// Window is the signature of the window that dated the slots.
	Window   string
	Counters []CounterSnapshot
	// Set holds the amounts from Store.SetAmount, by key.
	Set map[string]Amount
}

// CounterSnapshot is one counter, with the slots that count.
type CounterSnapshot struct {
	Key, Revealed string
	Slots         []Slot
}
