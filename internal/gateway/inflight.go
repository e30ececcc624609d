package gateway

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// What happens to a charge between its reservation and its settlement.

// promptDelivery is how long a request may take to reach the upstream before its
// charge is dated anew. Doing that for every request would double the writes.
const promptDelivery = 20 * time.Millisecond

// shortestRolling returns the shortest rolling window that limits the request, or nil.
func (t *ticket) shortestRolling() (shortest *budget.Window) {
	for i := range t.request.Charges {
		c := &t.request.Charges[i]
		if w := c.Limit.Window; w.Rolling() && c.Amount != budget.Unlimited && (shortest == nil || w.Length(0) < shortest.Length(0)) {
			shortest = w
		}
	}
	return shortest
}

// renew keeps a charge to a rolling window from ageing while the upstream does not
// have the whole request. Otherwise a caller could collect requests that each lack
// a byte, and finish them all at once. It returns why the request must stop, or nil.
func (t *ticket) renew(delivered bool) *refused {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.reservation == nil || t.delivered {
		return nil
	}
	t.delivered = delivered
	waited := uptime() - t.reservedAt
	if waited < promptDelivery {
		return nil
	}
	window, now := t.shortestRolling(), t.request.At+budget.Micros(waited.Microseconds())
	if window == nil || now < window.Span(t.request.At).To {
		return nil
	}
	fits, err := t.reservation.Renew(context.Background())
	switch {
	case fits || t.gateway.policy.Shadow:
		return nil
	case err != nil:
		return t.render(refusal.ErrUnavailable)
	}
	return t.refuseLate(t.request)
}

// Room for bytes is taken in steps, since each is a write to the ledger.
const (
	smallestStep = 64 << 10 * budget.One
	largestStep  = 8 << 20 * budget.One
)

// pass charges n more bytes. It returns how many there is room for, and if that is
// fewer, why.
func (t *ticket) pass(n int) (int, *refused) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.reservation == nil {
		return n, nil
	}
	total := budget.Amount(min(t.bytes+int64(n), budget.MaxAmount.Whole())) * budget.One
	var why *refused
	for i := range t.request.Charges {
		c := &t.request.Charges[i]
		if !t.gateway.policy.Rule(c.Limit).Metered || c.Amount == budget.Unlimited || total <= c.Cost {
			continue
		}
		var err error
		room := c.Amount
		if c.Limit.Window.HasCounters() {
			step := min(max(total, smallestStep), largestStep, c.Amount/100)
			_, err = t.reservation.Grow(context.Background(), i, max(total-c.Cost, step))
			room = c.Cost
		}
		if total > room && !c.Limit.Shadow {
			n, why = min(n, int(max(room.Whole()-t.bytes, 0))), t.outOfBytes(i, total, err)
		}
	}
	t.bytes += int64(n)
	return n, why
}

// outOfBytes words the refusal of a request whose charge cannot grow to total.
func (t *ticket) outOfBytes(charge int, total budget.Amount, err error) *refused {
	request := t.request
	request.Charges = []budget.Charge{t.request.Charges[charge]}
	c := &request.Charges[0]
	if c.Cost = total; err != nil || t.store.Peek(context.Background(), &request, budget.Current) != nil || request.Refusal() == nil {
		return t.render(refusal.ErrUnavailable)
	}
	c.Standing.InFlight = false // what is in flight is this request
	return t.refuseLate(request)
}

// upload is a request's body while the caller is still sending it.
type upload struct {
	io.ReadCloser
	ticket *ticket
	trip   *Trip
	// left is how much of the announced length is still to come, or negative.
	left    int64
	metered bool
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.ReadCloser.Read(p)
	var why *refused
	if u.metered {
		n, why = u.ticket.pass(n)
	}
	if u.left -= int64(n); why == nil && (u.left == 0 || err == io.EOF) {
		why = u.ticket.renew(true)
	}
	if why != nil {
		u.trip.refuse(why)
		return 0, why.why
	}
	return n, err
}

// Hijack hands over the connection for another protocol, such as WebSocket. What
// passes on it is charged like a body.
func (x *exchange) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(x.ResponseWriter).Hijack()
	if err == nil && x.metered {
		x.stillReferred.Store(true)
		x.ticket.pass(buffered.Reader.Buffered()) // past the room, the next read or write fails
		conn = &meteredConn{conn, x.ticket}
	}
	return conn, buffered, err
}

type meteredConn struct {
	net.Conn
	ticket *ticket
}

func (c *meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	n, why := c.ticket.pass(n)
	if why != nil {
		return n, why.why
	}
	return n, err
}

func (c *meteredConn) Write(p []byte) (int, error) {
	n, why := c.ticket.pass(len(p))
	n, err := c.Conn.Write(p[:n])
	if why != nil {
		return n, why.why
	}
	return n, err
}
