package valkeystore

import (
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// flight is the requests that one call admitted. The server keeps it until they
// are settled: a body that describes them, and a head that says when they were
// charged and which are open. Whoever changes the head settles them, so each is
// settled once: by its gateway, or by another if that has gone.
type flight struct {
	lane      *lane
	owner, id string
	serial    budget.Micros
	at        budget.Instant
	datings   []dating
	// stored is the head that the server has, and head the one that it should have.
	stored     string
	head       []byte
	verdictsAt int

	// The rest is guarded by lane.mu.
	open int
	// foreign says that the flight was read from the server.
	foreign bool
	unwritten
}

// dating is how a flight's charges to one limit were dated.
type dating struct {
	limit          *budget.Limit
	table          *table
	expires, fades budget.Micros
	window         int
}

func (f *flight) verdicts() []byte { return f.head[f.verdictsAt:] }

func (f *flight) datingOf(l *budget.Limit) *dating {
	for i := range f.datings {
		if f.datings[i].limit == l {
			return &f.datings[i]
		}
	}
	panic("valkeystore: a request's limits changed after it was reserved")
}

const (
	headTimesSize  = 3 * 8
	headDatingSize = 2*8 + 4
)

// readHead fills in the flight from a head that dates so many tables.
func (f *flight) readHead(head string, tables int, limits []callLimit) error {
	f.stored, f.head, f.verdictsAt = head, []byte(head), headTimesSize+tables*headDatingSize
	if tables < 0 || f.verdictsAt > len(head) {
		return budget.ErrMalformed
	}
	u := unpacker{data: head}
	f.serial, f.at = u.time(), budget.Instant{Wall: u.time(), Running: u.time()}
	f.datings = make([]dating, len(limits))
	for i, l := range limits {
		if l.table < 1 || l.table > tables {
			return budget.ErrMalformed
		}
		u = unpacker{data: head[headTimesSize+(l.table-1)*headDatingSize:]}
		f.datings[i] = dating{limit: l.limit, expires: u.time(), fades: u.time(), window: u.count()}
	}
	return nil
}

func (l *lane) newFlight(r *reply) (*flight, error) {
	c := r.call
	f := &flight{lane: l, owner: c.owners[0], id: strconv.FormatInt(l.seq, 10)}
	if f.readHead(r.head, len(c.tables), c.limits) != nil || len(f.verdicts()) != c.verdicts || len(r.moves) != 2*c.moves {
		return nil, l.store.unavailable(budget.ErrMalformed)
	}
	for i, limit := range c.limits {
		f.datings[i].table = c.tables[limit.table-1]
	}
	return f, nil
}

// describe adds a request to the body of the call's flight.
func (c *call) describe(r *budget.Request) {
	e := &c.body
	e.Text(r.Origin)
	e.Text(r.Size)
	e.Text(r.ID)
	e.Int(int64(len(r.Charges)))
	for i := range r.Charges {
		charge := &r.Charges[i]
		e.Int(int64(c.limit(charge.Limit)))
		e.Text(charge.Key)
		e.Text(charge.Revealed)
		e.Int(int64(charge.Cost))
		e.Int(int64(charge.Member))
	}
}

// describedBody returns the body of the call's flight: its limits, then its requests.
func (c *call) describedBody() string {
	if len(c.body) == 0 {
		return ""
	}
	e := make(budget.Encoder, 0, 128)
	e.Int(int64(len(c.tables)))
	e.Int(int64(len(c.limits)))
	for _, l := range c.limits {
		e.Int(int64(l.table))
		e.Text(l.limit.Name)
		e.Text(c.tables[l.table-1].id.By)
		e.Text(strconv.FormatBool(l.limit.Priced))
		e.Text(strconv.FormatBool(counted(l.limit)))
	}
	return string(e) + string(c.body)
}

// restore returns the open requests of a flight that the server holds. Their
// limits have just enough to be settled and journalled.
func (l *lane) restore(owner, id, head, body string) ([]reservation, error) {
	d := budget.Decoder{Data: []byte(body)}
	tables := int(d.Int())
	limits := make([]callLimit, d.Count())
	for i := range limits {
		limit := &budget.Limit{Budget: l.name, Window: budget.RequestWindow()}
		limits[i] = callLimit{limit: limit, table: int(d.Int())}
		limit.Name = d.Text()
		if by := d.Text(); by != "" {
			limit.By = []budget.Dimension{budget.Dimension(by)}
		}
		if limit.Priced = d.Text() == "true"; d.Text() == "true" {
			limit.Window = anyWindow
		}
	}
	f := &flight{lane: l, owner: owner, id: id, foreign: true}
	if err := f.readHead(head, tables, limits); err != nil {
		return nil, err
	}
	for i := range f.datings {
		f.datings[i].table = l.table(f.datings[i].limit.Table())
	}
	var open []reservation
	for offset, verdicts := 0, f.verdicts(); len(d.Data) > 0; {
		r := &budget.Request{Budget: l.name, At: f.at.Wall, Origin: d.Text(), Size: d.Text(), ID: d.Text()}
		r.Charges = make([]budget.Charge, d.Count())
		for i := range r.Charges {
			limit := int(d.Int())
			if limit < 0 || limit >= len(limits) || offset+1+i >= len(verdicts) {
				return nil, budget.ErrMalformed
			}
			c := &r.Charges[i]
			*c = budget.Charge{Limit: limits[limit].limit, Key: d.Text(), Revealed: d.Text(), Cost: budget.Amount(d.Int()), Member: uint64(d.Int())}
			heed(c, verdicts[offset+1+i])
		}
		if offset < len(verdicts) && verdicts[offset] == verdictAdmitted {
			open = append(open, reservation{request: r, flight: f, offset: offset})
		}
		offset += 1 + len(r.Charges)
	}
	f.open = len(open)
	return open, d.Err
}

// anyWindow marks a restored limit as one that has counters.
var anyWindow = budget.RollingWindow(grace)

// restoreAll returns the open requests in an owner's hash.
func (l *lane) restoreAll(owner string, fields map[string]string) (open []reservation, _ error) {
	for field, head := range fields {
		if id, ok := strings.CutPrefix(field, "head:"); ok {
			some, err := l.restore(owner, id, head, fields["body:"+id])
			if err != nil {
				return nil, l.store.unavailable(err)
			}
			open = append(open, some...)
		}
	}
	return open, nil
}

// giveBack refunds a flight that nobody is waiting for any more.
func (f *flight) giveBack(body string) {
	if body != "" {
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
