package valkeystore

import (
	"context"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// settlementDelay is the longest that a settlement which changes no counter waits to be sent.
const settlementDelay = 20 * time.Millisecond

// reservation is one request of a flight. Its verdicts start at offset.
type reservation struct {
	request *budget.Request
	flight  *flight
	offset  int
}

// settlements is what a lane knows of its requests in flight.
type settlements struct {
	inFlight int
	// settled holds the flights that have something unwritten.
	settled []*flight
	// spare holds a few that have been written, so that their buffers are used again.
	spare []*unwritten
}

// unwritten is the settlements of a flight that the server has not been sent.
type unwritten struct {
	chunks  [budget.Shelves]chunk
	changes []change
	// split holds the charges that have parts. The last of those may not be known
	// until the message that is under way has been answered.
	split []splitCharge
}

type chunk struct {
	count   int
	entries budget.Encoder
}

// change is what some settlements do to one slot of a counter, and to its key's totals.
type change struct {
	limit         *flightLimit
	dates         slotDates
	key, revealed string
	inherits      bool
	// back and unheld are taken from the slot's Used and Held, and excess is added to its Used.
	back, unheld, excess, spent budget.Amount
}

type splitCharge struct {
	id     chargeID
	charge budget.Charge
}

func (l *lane) opened(f *flight) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inFlight += f.open
}

// Settle implements budget.Reservation. While the server is down it fails, but
// the settlement is written when the server is back.
func (res *reservation) Settle(_ context.Context, s budget.Settlement) error {
	charges, l := res.request.Charges, res.flight.lane
	if l.store.closed.Load() {
		return errClosed
	}
	var moved []*budget.Charge
	if slices.ContainsFunc(charges, movable) {
		moved = res.move()
	}
	l.mu.Lock()
	if changed := res.settleLocked(s, moved); !changed {
		l.mu.Unlock()
		return nil
	}
	return l.awaitUnlock(&job{
		write: func(m *message) {
			for i := range charges {
				if c := &charges[i]; counted(c.Limit) {
					m.counter(m.tableOf(c.Limit), c.Key, "")
				}
			}
		},
		read: func(r *reply) {
			for i := range charges {
				if c := &charges[i]; counted(c.Limit) {
					r.restate(c)
				}
			}
		},
	})
}

func movable(c budget.Charge) bool {
	return c.Move != nil && c.Member == 0 && c.Limit.Window.Accumulates()
}

// move books each Move that has room, and returns the charges whose Move it has
// booked. Their own counters stay charged until they are settled.
func (res *reservation) move() (moved []*budget.Charge) {
	f, tried := res.flight, map[int]*budget.Charge{} // by result
	// If this fails, Final applies, and Settle reports the outage if that changes anything.
	_ = f.lane.do(func(m *message) {
		for i := range res.request.Charges {
			if c := &res.request.Charges[i]; movable(*c) {
				l := f.limitOf(c.Limit)
				l.writeDates(m.step(stepMove), m.counter(l.table, c.Key, ""))
				m.charge(c.Move, c.Move.Cost)
				tried[m.result()] = c
			}
		}
	}, func(r *reply) {
		for result, c := range tried {
			if outcome := r.results[result]; outcome[0] == verdictAdmitted {
				applyFlags(c.Move, outcome[1])
				moved = append(moved, c)
			}
		}
	})
	return moved
}

// writeDates says in which window of a counter a step books.
func (d *slotDates) writeDates(p *packer, counter int) {
	p.count(counter)
	p.times(d.expires, d.madeAt, d.fades)
	p.count(d.window)
}

// toWrite has the flight written with the next message, and returns what will be.
func (f *flight) toWrite() *unwritten {
	if l := f.lane; f.unwritten == nil {
		if n := len(l.spare); n > 0 {
			f.unwritten, l.spare = l.spare[n-1], l.spare[:n-1]
		} else {
			f.unwritten = new(unwritten)
		}
		if l.settled = append(l.settled, f); len(l.settled) == 1 {
			l.flushWithinLocked(settlementDelay)
		}
	}
	return f.unwritten
}

// settleLocked queues the settlement, and reports whether it changes a counter's use.
func (res *reservation) settleLocked(s budget.Settlement, moved []*budget.Charge) (changed bool) {
	r, f, l := res.request, res.flight, res.flight.lane
	u := f.toWrite()
	r.Settle(s, func(i int, c *budget.Charge) {
		limit, id, moves := f.limitOf(c.Limit), chargeID{res.offset, i}, slices.Contains(moved, c)
		if moves {
			c.Final = 0
		}
		if f.parts[id] != nil {
			u.split = append(u.split, splitCharge{id, *c})
		} else {
			u.book(limit, limit.slotDates, c, c.Cost, c.Final)
		}
		changed = changed || moves || counted(c.Limit) && c.Final != c.Cost
		if moves {
			c.MoveTo(c.Move)
		}
		to := u.changeOf(limit, limit.slotDates, c)
		to.spent = to.spent.Plus(c.Final)
	})
	var lines [8]budget.Line
	entry := r.Entry(s, lines[:0])
	u.chunks[entry.Shelf()].add(l, &entry)

	f.verdicts()[res.offset] = 0
	if f.open--; !f.restored {
		l.inFlight--
	}
	return changed
}

func (c *chunk) add(l *lane, entry *budget.Entry) {
	c.count++
	c.entries.Int(l.entries.Add(1))
	c.entries.Entry(entry)
}

func (u *unwritten) changeOf(limit *flightLimit, dates slotDates, c *budget.Charge) *change {
	// A busy counter is among the last few, and a repeat does no harm.
	for i := len(u.changes) - 1; i >= max(0, len(u.changes)-8); i-- {
		if other := &u.changes[i]; other.limit == limit && other.key == c.Key && other.dates == dates {
			return other
		}
	}
	u.changes = append(u.changes, change{limit: limit, dates: dates, key: c.Key, revealed: c.Revealed, inherits: mayShare(c)})
	return &u.changes[len(u.changes)-1]
}

// book notes that what a charge holds in one slot comes to final.
func (u *unwritten) book(limit *flightLimit, dates slotDates, c *budget.Charge, held, final budget.Amount) {
	if counted(c.Limit) && c.Member == 0 {
		to := u.changeOf(limit, dates, c)
		to.back, to.excess, to.unheld = to.back.Plus(held.Minus(final)), to.excess.Plus(final.Minus(held)), to.unheld.Plus(held)
	}
}

func (l *lane) writeSettlementsLocked(m *message) {
	for _, f := range l.settled {
		u := f.unwritten
		f.bookParts()
		f.write(m)
		if f.unwritten = nil; len(l.spare) < 8 {
			for i := range u.chunks {
				u.chunks[i] = chunk{entries: u.chunks[i].entries[:0]}
			}
			u.changes, u.split, l.spare = u.changes[:0], nil, append(l.spare, u)
		}
	}
	clear(l.settled)
	l.settled = l.settled[:0]
}

// bookParts fills the parts of each settled charge with its Final, from the first.
func (f *flight) bookParts() {
	for _, split := range f.unwritten.split {
		c, parts := &split.charge, f.parts[split.id]
		for i, p := range parts {
			final := c.Final
			if i < len(parts)-1 {
				final = min(final, p.amount)
			}
			f.unwritten.book(f.limitOf(c.Limit), p.slotDates, c, p.amount, final)
			c.Final -= final
		}
		delete(f.parts, split.id)
	}
}

func (f *flight) write(m *message) {
	u := f.unwritten
	// Money that has moved is booked even if another gateway has closed the flight.
	for i := range u.changes {
		if c := &u.changes[i]; c.excess > 0 {
			if c.inherits {
				m.inherit(c.limit.table, c.key, c.revealed)
			}
			c.dates.writeDates(m.step(stepExcess), m.counter(c.limit.table, c.key, c.revealed))
			m.steps.amount(c.excess)
		}
	}
	var head packer
	if f.open > 0 {
		head = slices.Clip(f.head)
		for _, parts := range f.parts {
			for _, p := range parts {
				p.write(&head)
			}
		}
	}
	p := f.name(m, stepClose)
	p.text(f.stored)
	f.stored = string(head)
	p.text(f.stored)
	m.guard(func() {
		for i := range f.limits {
			f.writeChanges(m, &f.limits[i])
		}
		for shelf := range u.chunks {
			m.journal(budget.Shelf(shelf), &u.chunks[shelf])
		}
		m.history(f.at.Wall, figureSpent, "", budget.Amount(u.chunks[budget.ShelfCharges].count)*budget.One)
	})
}

func (f *flight) writeChanges(m *message, limit *flightLimit) {
	var spent budget.Amount
	var day dayID
	for i := range f.unwritten.changes {
		c := &f.unwritten.changes[i]
		if c.limit != limit {
			continue
		}
		if c.unheld > 0 {
			p := m.step(stepRelease)
			p.count(m.counter(limit.table, c.key, c.revealed))
			p.times(c.dates.expires, c.dates.madeAt)
			p.amount(c.back)
			p.amount(c.unheld)
		}
		if c.spent > 0 {
			if spent == 0 {
				day = dayID{limit.limit.Name, budget.DateOf(f.at.Wall, limit.limit.Window.Zone())}
			}
			m.total(day, c.key, c.revealed, c.spent)
			spent = spent.Plus(c.spent)
		}
	}
	m.history(f.at.Wall, figureSpent, limit.limit.Name, spent)
}
