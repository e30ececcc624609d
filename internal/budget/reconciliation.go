package budget

// Reconciliation is the result of comparing the journal with the upstream's own record.
type Reconciliation struct {
	At Micros
	// Balance is the money that is left, in Unit, and Gas what is left for fees.
	Balance, Gas Amount
	Unit         string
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
