package valkeystore

import (
	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// The statuses of a reply that Go acts on. After the first two, nothing has been done.
const (
	statusEmpty   = "empty"   // the server has no state for the budget
	statusStale   = "stale"   // the message was dated for another day
	statusCreated = "created" // the message has made the budget's state
	statusMore    = "more"    // there is more to delete
)

// What the script says of a request, and of each of its charges.
const (
	verdictAdmitted = 1
	verdictPaused   = 2
	verdictNoMemory = 3

	flagOverflowed = 1
	flagKnown      = 2
)

// reply is the script's answer to a message. Its slices last only until the next message.
type reply struct {
	message *message
	status  string
	clock   serverClock
	// full says that the server was out of memory.
	paused, full bool
	// previous is the number of the last message that the server remembers from this gateway.
	previous int64
	// head is the head of the message's flight. It is empty if the script failed half-way.
	head    string
	results []string
	// counters holds each counter as the message left it, and slots backs them all.
	counters []counterState
	slots    []budget.Slot
}

// counterState is what it takes to judge a charge to a counter.
type counterState struct {
	slots []budget.Slot
	// amount is the one from SetAmount, if set says so.
	amount budget.Amount
	set    bool
}

// judge fills in the standing of a charge to this counter, which is in t.
func (s counterState) judge(c *budget.Charge, t *table, now budget.Instant) {
	s.applyAmount(c)
	c.Judge(s.slots, t.windowFor(c.Limit), now)
}

func (s counterState) applyAmount(c *budget.Charge) {
	if s.set {
		c.SetAmount(s.amount)
	}
}

func (r *reply) decode(m *message, values []valkey.ValkeyMessage, full bool) (err error) {
	text := func(i int) string {
		if i >= len(values) {
			return ""
		}
		s, _ := values[i].ToString() // the script returns nothing else there
		return s
	}
	*r = reply{
		message: m, status: text(0), clock: decodeClock(text(1)), paused: text(3) != "", full: full,
		results: r.results[:0], counters: r.counters[:0], slots: r.slots[:0],
	}
	const fixed = 6
	if r.status == statusEmpty || r.status == statusStale {
		return nil
	} else if len(values) != fixed+len(m.counters) {
		return budget.ErrMalformed
	}
	if outcome := (unpacker{data: text(2)}); outcome.data != "" {
		for r.head = outcome.text(); outcome.data != ""; {
			r.results = append(r.results, outcome.text())
		}
	}
	if r.previous, err = values[4].AsInt64(); err != nil {
		return err
	}
	for i := range m.counters {
		start := len(r.slots)
		if _, r.slots, err = decodeCounter(r.slots, text(fixed+i), &r.clock); err != nil {
			return err
		}
		r.counters = append(r.counters, counterState{slots: r.slots[start:]})
	}
	for amounts := (unpacker{data: text(5)}); amounts.data != ""; {
		number, amount := amounts.count(), amounts.amount()
		if number < 1 || number > len(r.counters) {
			return budget.ErrMalformed
		}
		r.counters[number-1].amount, r.counters[number-1].set = amount, true
	}
	return nil
}

// counter returns the counter of a charge. It is empty unless the message named it.
func (r *reply) counter(t *table, c *budget.Charge) counterState {
	if number, ok := r.message.numbers[counterID{t, c.Key}]; ok && counted(c.Limit) {
		return r.counters[number-1]
	}
	return counterState{}
}

// judge fills in the standing of a charge whose counter the message named.
func (r *reply) judge(c *budget.Charge) {
	t := r.message.tableOf(c.Limit)
	r.counter(t, c).judge(c, t, r.clock.Instant)
}

// restate brings the standing of such a charge up to date, and keeps its verdict.
func (r *reply) restate(c *budget.Charge) {
	t := r.message.tableOf(c.Limit)
	counter := r.counter(t, c)
	counter.applyAmount(c)
	c.Restate(counter.slots, t.windowFor(c.Limit), r.clock.Instant)
}

// applyFlags changes a charge as the script did.
func applyFlags(c *budget.Charge, flags byte) {
	if flags&flagOverflowed != 0 {
		c.Key, c.Revealed = budget.OverflowKey, ""
	}
	if flags&flagKnown != 0 {
		c.Cost = 0
	}
}
