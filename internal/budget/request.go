package budget

// Charge is what one request asks of one limit.
type Charge struct {
	Limit *Limit
	// Key names the counter. A store changes it to OverflowKey, and clears
	// Revealed, when the key is new, is not Listed, and the limit has MaxKeys.
	Key string
	// Revealed is the key in plain text, for a limit that reveals it.
	Revealed string
	// Amount is the limit's amount for this key, and Listed says that a For line set it.
	Amount Amount
	Listed bool
	// Set is filled in by the store, if Amount is the one from Store.SetAmount.
	Set  bool
	Cost Amount
	// Member, if not 0, makes the counter count distinct members. One that it
	// holds already always fits, costs nothing more (the store sets Cost to 0),
	// and counts for a whole window from now. Such a charge is never given back.
	Member uint64

	// Standing is filled in by the store. It includes the cost once that is charged.
	Standing Standing

	// Final is set before settling, to what the charge comes to: 0 gives it
	// back, and more than Cost is booked in full, even past the limit.
	Final Amount
	// Move, if set before settling, is a counter of the same limit that takes
	// the charge instead if it has room for Move.Cost. Otherwise Final applies.
	Move *Charge
}

// Refuses reports whether the charge stops its request.
func (c *Charge) Refuses() bool { return c.Standing.Verdict != Fits && !c.Limit.Shadow }

// Request is one spending request, as a store sees it. It has at most one
// charge for each limit.
type Request struct {
	Budget  string
	Charges []Charge
	// Origin, Size and ID are for the journal. Origin may be an unlisted one.
	Origin, Size, ID string
	// Details are for the journal too. The entry that a crash leaves Uncertain has them.
	Details Details
	// At is filled in by the store, with the wall time of its decision.
	At Micros
}

// Refusal returns the charge to report, or nil if the request is admitted. Of
// several, it is the one with the longest wait.
func (r *Request) Refusal() *Charge { return r.worst(false) }

// ShadowRefusal is like Refusal, for the limits that only report.
func (r *Request) ShadowRefusal() *Charge { return r.worst(true) }

func (r *Request) worst(shadow bool) (worst *Charge) {
	for i := range r.Charges {
		c := &r.Charges[i]
		if c.Standing.Verdict == Fits || c.Limit.Shadow != shadow {
			continue
		}
		if worst == nil || c.Standing.longerThan(worst.Standing) {
			worst = c
		}
	}
	return worst
}

// Cost returns the one figure that says most about the request: its cost in the
// first priced limit, or else in the first limit. A limit that adds up use comes
// before one that caps each request, whose cost is often only an estimate.
func (r *Request) Cost() (cost Amount) {
	best := 0
	for i := range r.Charges {
		c, rank := &r.Charges[i], 1
		if c.Limit.Priced {
			rank += 2
		}
		if c.Limit.Window.Accumulates() {
			rank++
		}
		if rank > best && !c.Limit.Window.Concurrent() {
			best, cost = rank, c.Cost
		}
	}
	return cost
}

// Settle is the part of Reservation.Settle that all stores share. It passes each
// charge to book, with the Final that the counter must come to. book may move the
// charge. Afterwards Final is what the charge adds to the totals, and Entry is final.
func (r *Request) Settle(s Settlement, book func(i int, c *Charge)) {
	for i := range r.Charges {
		c := &r.Charges[i]
		switch {
		case c.Limit.Window.Concurrent():
			c.Final, c.Move = 0, nil
		case c.Member != 0:
			c.Final, c.Move = c.Cost, nil
		}
		if book(i, c); s.Outcome != Refunded {
			c.Cost = c.Final
		}
	}
}

// Outcome is how a charge ended.
type Outcome string

// The outcomes. An Uncertain charge is kept, because money may have moved.
const (
	Pending   Outcome = "pending"
	Kept      Outcome = "kept"
	Refunded  Outcome = "refunded"
	Uncertain Outcome = "uncertain"
)

// Settlement is what became of a request, beside each Charge.Final.
type Settlement struct {
	Outcome Outcome
	// Status is the upstream's, or 0 if it gave none.
	Status int
	// Size is the size that was served, if that is not the one asked for.
	Size string
	// Details are added to the request's, and replace those of the same name.
	Details Details
}

// SetAmount puts the amount from Store.SetAmount in place of the config's.
func (c *Charge) SetAmount(amount Amount) { c.Amount, c.Listed, c.Set = amount, true, true }

// standing judges a cost. An amount that is set to 0 blocks the key, whatever it was granted.
func (c *Charge) standing(slots []Slot, window *Window, cost Amount, now Instant) Standing {
	s := Judge(slots, window, c.Amount, cost, now)
	if c.Set && c.Amount == 0 {
		return Standing{Used: s.Used, Verdict: Denied}
	}
	return s
}

// UseUp changes a charge's standing to used up until a wall time, as a repair
// demands. It does nothing if that time is 0 or the amount is unlimited.
func (c *Charge) UseUp(until Micros) {
	s := &c.Standing
	if until == 0 || s.Allowance == Unlimited {
		return
	}
	s.Used, s.InFlight, s.Lost = max(s.Used, s.Allowance), false, true
	if s.Verdict <= Exhausted {
		if s.Verdict, s.ResetsAt = Exhausted, max(s.ResetsAt, until); until == Never {
			s.ResetsAt = 0
		}
	}
}

// Room returns how much of more Reservation.Grow may add to a charge whose
// standing is up to date.
func (c *Charge) Room(more Amount) Amount {
	switch {
	case c.Limit.Shadow:
		return more
	case !c.Limit.Window.HasCounters():
		return min(more, c.Amount.Minus(c.Cost))
	}
	return min(more, c.Standing.Remaining())
}

// Judge fills in the charge's standing from the slots of its counter.
func (c *Charge) Judge(slots []Slot, window *Window, now Instant) {
	c.Standing = c.standing(slots, window, c.Cost, now)
	if c.Member == 0 || c.Standing.Verdict == Denied {
		return
	}
	for i := range slots {
		if slots[i].Member == c.Member && slots[i].Counts(now) {
			c.Cost, c.Standing.Verdict, c.Standing.InFlight = 0, Fits, false
		}
	}
}

// Charged brings the standing up to date once the cost is added, to expire at
// the given time.
func (c *Charge) Charged(expires Micros) {
	c.Standing.Used = c.Standing.Used.Plus(c.Cost)
	if c.Standing.ResetsAt == 0 && c.Amount > 0 && c.Standing.Verdict == Fits && expires != Never {
		c.Standing.ResetsAt = expires
	}
}

// Restate brings the standing up to date once the counter has changed in some
// other way. The verdict stands.
func (c *Charge) Restate(slots []Slot, window *Window, now Instant) {
	verdict := c.Standing.Verdict
	c.Standing = c.standing(slots, window, 0, now)
	c.Standing.Verdict = verdict
}

// MoveTo makes the charge one to the counter of move, at its cost.
func (c *Charge) MoveTo(move *Charge) {
	c.Key, c.Revealed, c.Final = move.Key, move.Revealed, move.Cost
	c.Amount, c.Listed, c.Set = move.Amount, move.Listed, move.Set
}
