package valkeystore

import (
	"context"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// part is some of a charge that has been renewed or has grown, and so may lie in
// several slots. A charge has either no parts, or parts that add up to all of it.
// They are kept at the end of its flight's head.
type part struct {
	chargeID
	slotDates
	amount budget.Amount
}

// chargeID names a charge within its flight: its request's offset, and its index there.
type chargeID struct{ offset, index int }

// amendment names the result in which the script returns new parts of a flight.
type amendment struct {
	flight *flight
	result int
}

// label is how a part starts. One that replaces takes the place of the charge's earlier parts.
func (id chargeID) label(replaces bool) string {
	var p packer
	p.count(id.offset)
	p.count(id.index)
	p.flag(replaces)
	return string(p)
}

func (p *part) write(to *packer) {
	*to = append(*to, p.label(false)...)
	to.times(p.madeAt, p.expires, p.fades)
	to.count(p.window)
	to.amount(p.amount)
}

func readPart(u *unpacker) (p part, replaces bool) {
	p.offset, p.index, replaces = u.count(), u.count(), u.take(1)[0] == 1
	p.madeAt, p.expires, p.fades, p.window, p.amount = u.time(), u.time(), u.time(), u.count(), u.amount()
	return p, replaces
}

// addParts reads parts as a head has them. It merges those that lie in one slot.
func (f *flight) addParts(data string) error {
	u := unpacker{data: data}
	for u.data != "" {
		p, replaces := readPart(&u)
		if f.parts == nil {
			f.parts = map[chargeID][]part{}
		}
		switch parts := f.parts[p.chargeID]; {
		case replaces || len(parts) == 0:
			f.parts[p.chargeID] = []part{p}
		case p.amount == 0:
		case parts[len(parts)-1].madeAt == p.madeAt && parts[len(parts)-1].expires == p.expires:
			parts[len(parts)-1].amount += p.amount
		default:
			f.parts[p.chargeID] = append(parts, p)
		}
	}
	return u.err()
}

// noteAmendments keeps flights in step with the server, also where the caller that
// asked for a change has stopped waiting for it.
func (l *lane) noteAmendments(r *reply) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, a := range r.message.amended {
		a.flight.stored += r.results[a.result]
		_ = a.flight.addParts(r.results[a.result]) // the script has just packed them
	}
}

// splitLocked gives a charge its first part, unless it has one. The next message
// writes that, and with it the parts that have been merged.
func (res *reservation) splitLocked(index int) {
	f, c, id := res.flight, &res.request.Charges[index], chargeID{res.offset, index}
	if f.parts == nil {
		f.parts = map[chargeID][]part{}
	}
	if len(f.parts[id]) == 0 {
		f.parts[id] = []part{{id, f.limitOf(c.Limit).slotDates, c.Cost}}
	}
	f.toWrite()
}

// amend starts a step that adds parts to the flight, and returns the index of its result.
func (f *flight) amend(m *message, step byte) int {
	f.name(m, step)
	result := m.result()
	m.amended = append(m.amended, amendment{f, result})
	return result
}

// Grow implements budget.Reservation.
func (res *reservation) Grow(_ context.Context, index int, more budget.Amount) (grown budget.Amount, _ error) {
	f, c, l := res.flight, &res.request.Charges[index], res.flight.lane
	if l.store.closed.Load() {
		return 0, errClosed
	}
	if more = min(more, budget.MaxAmount); !counted(c.Limit) {
		more = c.Room(more)
	}
	if more <= 0 {
		return 0, nil
	}
	var result int
	l.mu.Lock()
	res.splitLocked(index)
	err := l.awaitUnlock(&job{
		write: func(m *message) {
			if mayShare(c) {
				m.inherit(m.tableOf(c.Limit), c.Key, c.Revealed)
			}
			result = f.amend(m, stepGrow)
			m.steps.text(chargeID{res.offset, index}.label(false))
			m.charge(c, more)
		},
		read: func(r *reply) {
			p, _ := readPart(&unpacker{data: r.results[result]})
			grown, c.Cost = p.amount, c.Cost.Plus(p.amount)
			r.restate(c)
		},
	})
	return grown, err
}

// Renew implements budget.Reservation.
func (res *reservation) Renew(context.Context) (fits bool, _ error) {
	f, charges, l := res.flight, res.request.Charges, res.flight.lane
	if l.store.closed.Load() {
		return false, errClosed
	}
	var rolling []int
	for i := range charges {
		if c := &charges[i]; c.Member == 0 && f.limitOf(c.Limit).table.windowFor(c.Limit).Rolling() {
			rolling = append(rolling, i)
		}
	}
	if len(rolling) == 0 {
		return true, nil
	}
	var result int
	parts := make([][]part, len(charges))
	l.mu.Lock()
	for _, i := range rolling {
		res.splitLocked(i)
	}
	err := l.awaitUnlock(&job{
		write: func(m *message) {
			result = f.amend(m, stepRenew)
			m.steps.count(len(rolling))
			for _, i := range rolling {
				id := chargeID{res.offset, i}
				l.mu.Lock()
				parts[i] = slices.Clone(f.parts[id])
				l.mu.Unlock()
				m.steps.text(id.label(true))
				m.charge(&charges[i], sum(parts[i]))
				m.steps.count(len(parts[i]))
				for _, p := range parts[i] {
					m.steps.times(p.expires, p.madeAt)
					m.steps.amount(p.amount)
				}
			}
		},
		read: func(r *reply) {
			fits = r.results[result] != ""
			for _, i := range rolling {
				expired := slices.DeleteFunc(parts[i], func(p part) bool { return r.clock.Wall < p.expires })
				if c := &charges[i]; fits || len(expired) == 0 {
					r.restate(c)
				} else {
					cost := c.Cost
					c.Cost = sum(expired)
					r.judge(c)
					c.Cost = cost
				}
			}
		},
	})
	return fits, err
}

func sum(parts []part) (total budget.Amount) {
	for _, p := range parts {
		total = total.Plus(p.amount)
	}
	return total
}
