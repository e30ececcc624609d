package valkeystore

import (
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// settlementsLinger is how long a settlement that changes no counter waits for a
// call to ride on.
const settlementsLinger = 20 * time.Millisecond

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
	linger  linger
}

// unwritten is the settlements of a flight that the server has not been sent.
type unwritten struct {
	chunks  [2]chunk // by shelf
	changes []change
	// spent has an amount for each dating, and then one for the whole budget.
	spent []budget.Amount
}

type chunk struct {
	count   int
	entries budget.Encoder
}

// change is what some settlements do to the slot that they were charged in.
type change struct {
	dating               *dating
	key, revealed        string
	back, unheld, excess budget.Amount
}

func (l *lane) opened(f *flight) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inFlight += f.open
}

// Settle implements budget.Reservation. While the server is down it fails, but
// the settlement is written when the server is back.
func (res *reservation) Settle(_ context.Context, s budget.Settlement) error {
	r, f, l := res.request, res.flight, res.flight.lane
	if l.store.closed.Load() {
		return errClosed
	}
	var moved []*budget.Charge
	if slices.ContainsFunc(r.Charges, movable) {
		moved = res.move()
	}
	l.mu.Lock()
	if changed := res.settleLocked(s, moved); !changed {
		l.mu.Unlock()
		return nil
	}
	return l.awaitUnlock(&job{
		write: func(c *call) {
			for i := range r.Charges {
				if charge := &r.Charges[i]; counted(charge.Limit) {
					c.counter(f.datingOf(charge.Limit).table, charge.Key, "")
				}
			}
		},
		read: func(reply *reply) {
			for i := range r.Charges {
				if c := &r.Charges[i]; counted(c.Limit) {
					t := f.datingOf(c.Limit).table
					c.Restate(reply.slotsOf(t, c.Key), t.windowFor(c.Limit), reply.clock.Instant)
				}
			}
		},
	})
}

func movable(c budget.Charge) bool { return c.Move != nil && c.Member == 0 && counted(c.Limit) }

// move charges each Move that has room, and returns the charges whose Move that
// was. They stay charged too until they are settled.
func (res *reservation) move() (moved []*budget.Charge) {
	f, first := res.flight, 0
	var tried []*budget.Charge
	// If this fails, Final applies, and Settle reports the outage if that changes anything.
	_ = f.lane.do(func(c *call) {
		first = c.moves
		for i := range res.request.Charges {
			if charge := &res.request.Charges[i]; movable(*charge) {
				f.dateLike(c, stepMove, f.datingOf(charge.Limit), charge.Key, "")
				c.charge(charge.Move)
				c.moves, tried = c.moves+1, append(tried, charge)
			}
		}
	}, func(r *reply) {
		for i, charge := range tried {
			if outcome := r.moves[2*(first+i):]; outcome[0] == verdictAdmitted {
				heed(charge.Move, outcome[1])
				moved = append(moved, charge)
			}
		}
	})
	return moved
}

// dateLike starts a step that books use in the window of one of the flight's charges.
func (f *flight) dateLike(c *call, step byte, d *dating, key, revealed string) *packer {
	p := c.step(step)
	p.count(c.counter(d.table, key, revealed))
	p.times(d.expires, f.serial, d.fades)
	p.count(d.window)
	return p
}

// settleLocked queues the settlement, and reports whether it changes a counter's use.
func (res *reservation) settleLocked(s budget.Settlement, moved []*budget.Charge) (changed bool) {
	r, f, l := res.request, res.flight, res.flight.lane
	if f.spent == nil {
		f.spent = make([]budget.Amount, len(f.datings)+1)
		if l.settled = append(l.settled, f); len(l.settled) == 1 {
			l.settlements.linger.start(settlementsLinger)
		}
	}
	for i := range r.Charges {
		c := &r.Charges[i]
		n := slices.IndexFunc(f.datings, func(d dating) bool { return d.limit == c.Limit })
		switch {
		case c.Member != 0:
			c.Final = c.Cost
		case slices.Contains(moved, c):
			f.change(&f.datings[n], c, 0)
			c.MoveTo(c.Move)
			changed = true
		case counted(c.Limit):
			f.change(&f.datings[n], c, c.Final)
			changed = changed || c.Final != c.Cost
		}
		f.spent[n] = f.spent[n].Plus(c.Final)
		if s.Outcome != budget.Refunded {
			c.Cost = c.Final
		}
	}
	shelf := &f.chunks[shelfRefunds]
	if s.Outcome != budget.Refunded {
		shelf = &f.chunks[shelfMain]
		f.spent[len(f.datings)] += budget.One
	}
	var lines [8]budget.Line
	entry := r.Entry(s, lines[:0])
	shelf.count++
	shelf.entries.Int(l.entries.Add(1))
	shelf.entries.Entry(&entry)

	f.verdicts()[res.offset] = 0
	if f.open--; !f.foreign {
		l.inFlight--
	}
	return changed
}

// change notes that a charge comes to final.
func (f *flight) change(d *dating, c *budget.Charge, final budget.Amount) {
	// A busy counter is among the last few, and a repeat does no harm.
	recent := f.changes[max(0, len(f.changes)-8):]
	i := slices.IndexFunc(recent, func(other change) bool { return other.dating == d && other.key == c.Key })
	if i < 0 {
		f.changes = append(f.changes, change{dating: d, key: c.Key, revealed: c.Revealed})
		recent, i = f.changes, len(f.changes)-1
	}
	to := &recent[i]
	to.back, to.excess, to.unheld = to.back.Plus(c.Cost.Minus(final)), to.excess.Plus(final.Minus(c.Cost)), to.unheld.Plus(c.Cost)
}

func (l *lane) writeSettlementsLocked(c *call) {
	for _, f := range l.settled {
		f.write(c)
	}
	clear(l.settled)
	l.settled = l.settled[:0]
}

func (f *flight) write(c *call) {
	// Money that has moved is booked even if another gateway has closed the flight.
	for _, change := range f.changes {
		if change.excess > 0 {
			f.dateLike(c, stepExcess, change.dating, change.key, change.revealed).amount(change.excess)
		}
	}
	head := ""
	if f.open > 0 {
		head = string(f.head)
	}
	p := c.step(stepClose)
	p.count(numberIn(&c.owners, f.owner))
	p.text(f.id)
	p.text(f.stored)
	p.text(head)
	p.count(0)
	guarded := len(*p)

	for _, change := range f.changes {
		if change.unheld > 0 {
			c.step(stepRelease).count(c.counter(change.dating.table, change.key, change.revealed))
			p.times(change.dating.expires, f.serial)
			p.amount(change.back)
			p.amount(change.unheld)
		}
	}
	for shelf, chunk := range f.chunks {
		if chunk.count > 0 {
			c.journal(shelf, chunk.count, chunk.entries)
		}
	}
	for i, d := range f.datings {
		c.tally(f.at.Wall, figureSpent, d.limit.Name, f.spent[i])
	}
	c.tally(f.at.Wall, figureSpent, "", f.spent[len(f.datings)])
	binary.LittleEndian.PutUint32((*p)[guarded-4:], uint32(len(*p)-guarded))
	f.stored, f.unwritten = head, unwritten{}
}
