package budget

// These go when both stores have moved to their successors.

// CountRefusal is replaced by CountRefusals and Charge.Refused.
func (r *Request) CountRefusal(hour func(limit string) *Hour, refusing func(limit string)) {
	r.CountRefusals(hour)
	for i := range r.Charges {
		if c := &r.Charges[i]; c.Refuses() && c.Limit.Shared() {
			refusing(c.Limit.Name)
		}
	}
}

// AddRefusal is replaced by AddRefusing.
func (s *State) AddRefusal(limit string, at, now Micros) {
	if (Refused{At: at}).Recent(now) {
		s.Refusing = append(s.Refusing, Refusing{Limit: limit, At: at})
	}
}

// Offer is replaced by Add.
func (p *Page) Offer(key, revealed string, slots []Slot, now Instant) {
	p.Add(&StoredCounter{Key: key, Revealed: revealed, Slots: slots}, now)
}
