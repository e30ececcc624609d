package budget

import "context"

// Reconciler compares one budget's journal with its upstream's own record. It is
// safe for concurrent use, also by several gateways that share a store.
type Reconciler interface {
	// Reconcile compares now, and journals all that it cannot explain.
	Reconcile(context.Context, Store) (*Reconciliation, error)
	// Latest returns the latest result, if there is one, and the error of the latest try.
	Latest() (*Reconciliation, error)
	// Run compares at once and then regularly, until ctx ends. It tells failed of each try that fails.
	Run(ctx context.Context, store Store, failed func(error))
}

// Reconciliation is the result of comparing the journal with the upstream's own record.
type Reconciliation struct {
	At Micros
	// Balance is the money that is left, in Unit, and Gas what is left for fees, in GasUnit.
	Balance, Gas  Amount
	Unit, GasUnit string
	// Pace is what was spent a day over the last week, around the gateway too.
	Pace Amount
	// Outside holds the entries that this comparison added, and Confirmed those
	// that it changed from Uncertain to Kept.
	Outside, Confirmed []Entry
}

// DaysLeft returns how long the balance lasts at the pace, and false if nothing is being spent.
func (r *Reconciliation) DaysLeft() (float64, bool) {
	if r.Pace == 0 {
		return 0, false
	}
	return float64(r.Balance) / float64(r.Pace), true
}
