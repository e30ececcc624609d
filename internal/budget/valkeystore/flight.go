package valkeystore

import (
	"strconv"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// flight is the requests that one message admitted. The server keeps it until they
// are settled: a body that describes them, and a head that says when they were
// charged and which are open. Whoever changes the head settles them, so each is
// settled once: by its gateway, or by another if that has gone.
type flight struct {
	lane      *lane
	owner, id string
	serial    budget.Micros
	at        budget.Instant
	limits    []flightLimit
	// head is the head that the server should have, but for the parts at its end.
	head       []byte
	verdictsAt int

	// The rest is guarded by lane.mu.
	stored string // the head that the server has
	parts  map[chargeID][]part
	open   int
	// restored says that the flight was read from its head and body, and has no callers.
	restored  bool
	unwritten *unwritten
}

// flightLimit is a limit that a flight charged, and how it dated those charges.
type flightLimit struct {
	limit *budget.Limit
	table *table
	slotDates
}

// slotDates finds the slot of a charge, or makes it again.
type slotDates struct {
	madeAt, expires, fades budget.Micros
	window                 int
}

func (f *flight) verdicts() []byte { return f.head[f.verdictsAt:] }

func (f *flight) limitOf(l *budget.Limit) *flightLimit {
	for i := range f.limits {
		if f.limits[i].limit == l {
			return &f.limits[i]
		}
	}
	panic("valkeystore: a request's limits changed after it was reserved")
}

// name starts a step whose first operand is the flight.
func (f *flight) name(m *message, step byte) *packer {
	p := m.step(step)
	p.count(numberIn(&m.owners, f.owner))
	p.text(f.id)
	return p
}

const (
	headTimesSize = 3 * 8
	headTableSize = 2*8 + 4
)

// readHead fills in the flight from a head with so many tables and bytes of verdicts.
func (f *flight) readHead(head string, tables, verdicts int, limits []messageLimit) error {
	f.stored, f.verdictsAt = head, headTimesSize+tables*headTableSize
	end := f.verdictsAt + verdicts
	if tables < 0 || verdicts < 0 || end > len(head) {
		return budget.ErrMalformed
	}
	u := unpacker{data: head}
	f.head, f.serial, f.at = []byte(head[:end]), u.time(), budget.Instant{Wall: u.time(), Running: u.time()}
	f.limits = make([]flightLimit, len(limits))
	for i, l := range limits {
		if l.table < 1 || l.table > tables {
			return budget.ErrMalformed
		}
		u = unpacker{data: head[headTimesSize+(l.table-1)*headTableSize:]}
		f.limits[i] = flightLimit{limit: l.limit, slotDates: slotDates{madeAt: f.serial, expires: u.time(), fades: u.time(), window: u.count()}}
	}
	return f.addParts(head[end:])
}

func (l *lane) newFlight(r *reply) (*flight, error) {
	m := r.message
	f := &flight{lane: l, owner: m.owners[0], id: strconv.FormatInt(l.seq, 10)}
	if f.readHead(r.head, len(m.tables), m.verdicts, m.limits) != nil || len(r.results) != m.results {
		return nil, l.store.unavailable(budget.ErrMalformed)
	}
	for i, limit := range m.limits {
		f.limits[i].table = m.tables[limit.table-1]
	}
	return f, nil
}

// describe adds a request to the body of the message's flight.
func (m *message) describe(r *budget.Request) {
	e := &m.requests
	e.Text(r.Origin)
	e.Text(r.Size)
	e.Text(r.ID)
	e.Int(int64(len(r.Charges)))
	for i := range r.Charges {
		c := &r.Charges[i]
		e.Int(int64(m.limit(c.Limit)))
		e.Text(c.Key)
		e.Text(c.Revealed)
		e.Int(int64(c.Cost))
		e.Int(int64(c.Member))
	}
	writeDetails(e, r.Details)
}

func writeDetails(e *budget.Encoder, details budget.Details) {
	e.Int(int64(len(details)))
	for _, detail := range details {
		e.Text(detail.Name)
		e.Text(detail.Value)
	}
}

func readDetails(d *budget.Decoder) (details budget.Details) {
	for range d.Count() {
		details = append(details, budget.Detail{Name: d.Text(), Value: d.Text()})
	}
	return details
}

// flightBody returns the body of the message's flight: its limits, then its
// requests. It starts with a negative number, which no body of format 1 does.
func (m *message) flightBody() []byte {
	e := &m.body
	if len(*e) > 0 || len(m.requests) == 0 {
		return *e
	}
	e.Int(-int64(m.verdicts))
	e.Int(int64(len(m.tables)))
	e.Int(int64(len(m.limits)))
	for _, l := range m.limits {
		e.Int(int64(l.table))
		e.Text(l.limit.Name)
		e.Text(m.tables[l.table-1].id.By)
		e.Text(strconv.FormatBool(l.limit.Priced))
		e.Text(string(l.limit.Window.Period()))
	}
	*e = append(*e, m.requests...)
	return *e
}

// restoreLimit reads a limit with just enough to settle and journal its charges.
func (l *lane) restoreLimit(d *budget.Decoder) *budget.Limit {
	limit := &budget.Limit{Budget: l.name, Name: d.Text()}
	if by := d.Text(); by != "" {
		limit.By = []budget.Dimension{budget.Dimension(by)}
	}
	limit.Priced = d.Text() == "true"
	period := budget.Period(d.Text())
	if period == "false" { // format 1 said only whether the limit has counters
		period = budget.PerRequest
	} else if period != budget.PerRequest && period != budget.Concurrent {
		period = budget.Ever // the head has the true dates
	}
	limit.Window, _ = budget.ParseWindow(string(period), l.zoneOf(limit.Name)) // it knows these three
	return limit
}

// zoneOf returns the time zone of a limit's days, which is UTC if the config lacks the limit.
func (l *lane) zoneOf(name string) *time.Location {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, limit := range l.configured {
		if limit.Name == name {
			return limit.Window.Zone()
		}
	}
	return time.UTC
}

// restore returns the open requests of a flight that the server holds.
func (l *lane) restore(owner, id, head string, body []byte) ([]reservation, error) {
	d := budget.Decoder{Data: body}
	tables := int(d.Int())
	format1, verdicts := tables >= 0, len(head)-headTimesSize-tables*headTableSize
	if !format1 {
		verdicts, tables = -tables, int(d.Int())
	}
	limits := make([]messageLimit, d.Count())
	for i := range limits {
		limits[i] = messageLimit{table: int(d.Int()), limit: l.restoreLimit(&d)}
	}
	f := &flight{lane: l, owner: owner, id: id, restored: true}
	if err := f.readHead(head, tables, verdicts, limits); err != nil {
		return nil, err
	}
	for i := range f.limits {
		f.limits[i].table = l.table(idOf(f.limits[i].limit))
	}
	var open []reservation
	for offset := 0; len(d.Data) > 0; {
		r := &budget.Request{Budget: l.name, At: f.at.Wall, Origin: d.Text(), Size: d.Text(), ID: d.Text()}
		r.Charges = make([]budget.Charge, d.Count())
		for i := range r.Charges {
			limit := int(d.Int())
			if limit < 0 || limit >= len(limits) || offset+1+i >= verdicts {
				return nil, budget.ErrMalformed
			}
			c := &r.Charges[i]
			*c = budget.Charge{Limit: limits[limit].limit, Key: d.Text(), Revealed: d.Text(), Cost: budget.Amount(d.Int()), Member: uint64(d.Int())}
			applyFlags(c, f.verdicts()[offset+1+i])
			if parts := f.parts[chargeID{offset, i}]; parts != nil {
				c.Cost = sum(parts)
			}
		}
		if !format1 {
			r.Details = readDetails(&d)
		}
		if offset < verdicts && f.verdicts()[offset] == verdictAdmitted {
			open = append(open, reservation{request: r, flight: f, offset: offset})
		}
		offset += 1 + len(r.Charges)
	}
	f.open = len(open)
	return open, d.Err
}

// restoreAll returns the open requests in an owner's hash.
func (l *lane) restoreAll(owner string, fields map[string]string) (open []reservation, _ error) {
	for field, head := range fields {
		if id, ok := strings.CutPrefix(field, "head:"); ok {
			some, err := l.restore(owner, id, head, []byte(fields["body:"+id]))
			if err != nil {
				return nil, l.store.unavailable(err)
			}
			open = append(open, some...)
		}
	}
	return open, nil
}

// giveBack refunds a flight that nobody is waiting for any more.
func (f *flight) giveBack(body []byte) {
	if len(body) > 0 {
		open, _ := f.lane.restore(f.owner, f.id, f.stored, body) // newFlight has checked the head
		f.lane.settleAll(open, budget.Refunded)
	}
}

// settleAll ends requests in place of their callers.
func (l *lane) settleAll(open []reservation, outcome budget.Outcome) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, res := range open {
		for i := range res.request.Charges {
			if c := &res.request.Charges[i]; outcome != budget.Refunded {
				c.Final = c.Cost
			}
		}
		res.settleLocked(budget.Settlement{Outcome: outcome}, nil)
	}
}
