package gateway

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"strconv"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// response is how far an exchange has got with the upstream's response. Most are
// settled at their head. Otherwise the body passes through these, in turn:
//
//	the count of bytes -> the decoder -> the picker and the tap -> held -> the caller
type response struct {
	end       policy.Ending
	concluded bool
	// metered, concurrent and picks say which kinds of limit wait for the body.
	metered, concurrent, picks bool
	// left is how much of the announced length is still to come, or negative.
	left int64

	// reader takes the body for the picker and the tap. It is nil if there is neither.
	reader  io.Writer
	decoder *decoder
	tap     io.WriteCloser
	// tapped says that the caller gets what the tap passes on, and not what came.
	tapped bool

	// holding says that the head has not left yet, and last that the end of the body
	// waits until the charge is settled. Held has the bytes for both.
	holding, last bool
	held          boundedBuffer
	// replaced says that the gateway has answered instead, and callerGone that writes have failed.
	replaced, callerGone bool
}

// Unwrap lets http.ResponseController reach the server's writer.
func (x *exchange) Unwrap() http.ResponseWriter { return x.ResponseWriter }

func (x *exchange) WriteHeader(status int) {
	switch {
	case x.status != 0:
	case status < http.StatusOK && status != http.StatusSwitchingProtocols:
		x.ResponseWriter.WriteHeader(status)
	case status == statusCancelled && x.endedByGateway(): // finish gives the true answer
	case x.ticket.reservation == nil:
		x.status = status
		x.ResponseWriter.WriteHeader(status)
	default:
		x.status = status
		x.beginBody()
	}
}

func (x *exchange) endedByGateway() bool {
	_, ended := x.trip.endedBy()
	return ended != nil
}

// beginBody decides, at the response's head, what the charge needs of its body.
func (x *exchange) beginBody() {
	t, p, header := x.ticket, x.ticket.gateway.policy, x.Header()
	x.end.Response = x.trip.response(x.status, nil)
	x.end.Response.Header = header
	t.mu.Lock()
	t.delivered = true
	t.mu.Unlock()

	var follow api.Follow
	if x.status != http.StatusSwitchingProtocols && x.end.Response.Sent {
		if order := t.reading.Order; order != nil {
			follow = order.Follow(x.end.Response)
		}
		if x.picks && policy.UsualOutcome(x.end.Response) != budget.Refunded {
			x.end.Picked = p.NewPicker()
		}
	}
	if x.left = -1; header["Content-Length"] != nil {
		x.left, _ = strconv.ParseInt(header.Get("Content-Length"), 10, 64)
	}
	if follow.Tap != nil || x.end.Picked != nil {
		x.startReading(follow)
	}
	if x.holding, x.held.limit = follow.Hold, max(p.MaxBody, policy.DefaultMaxBody); !x.holding {
		x.sendHead()
	}
}

func (x *exchange) startReading(follow api.Follow) {
	header := x.Header()
	encoded := isEncoded(header)
	if x.end.Picked != nil {
		x.reader = x.end.Picked.For(header.Get("Content-Type"))
	}
	if follow.Tap != nil {
		x.tapped = !x.ticket.gateway.policy.Shadow && (!encoded || header.Get("Content-Encoding") == "gzip")
		caller := io.Discard
		if x.tapped {
			caller = (*toCaller)(x)
		}
		if x.tap = follow.Tap(caller); x.reader == nil {
			x.reader = x.tap
		} else {
			x.reader = io.MultiWriter(x.reader, x.tap)
		}
	}
	if encoded {
		x.decoder = newDecoder(header, x.reader)
		x.reader = x.decoder
	}
	if x.tapped && (encoded || follow.Alters) {
		delete(header, "Content-Length")
		delete(header, "Content-Encoding")
	}
	x.trip.readers.Add(1)
}

// sendHead lets the response go, once all that can be settled before it is.
func (x *exchange) sendHead() {
	if x.holding = false; x.tap == nil {
		x.conclude()
	}
	t := x.ticket
	waits := x.reader != nil || x.end.Result.Outcome != budget.Refunded && x.metered || x.concurrent
	if t.reservation != nil && (!waits || x.end.Result.Instead != nil && x.reader == nil) {
		x.settle()
	}
	if x.reader != nil {
		x.enter(readingOn)
	} else {
		x.enter(passing)
	}
	if instead := x.end.Result.Instead; instead != nil {
		x.replace(instead)
		return
	}
	x.addQuota()
	x.ResponseWriter.WriteHeader(x.status)
	if !x.last {
		x.sendHeld()
	}
}

func (x *exchange) sendHeld() {
	held := x.held.data
	if x.held.data, x.last = nil, false; len(held) > 0 {
		_, _ = x.send(held) // a caller who has gone needs no answer
	}
}

func (x *exchange) addQuota() {
	x.ticket.mu.Lock()
	defer x.ticket.mu.Unlock()
	refusal.QuotaOf(&x.ticket.request).AddTo(x.Header(), x.visit.open.body.r.Header["Origin"] != nil)
}

// replace answers with a refusal, and drops all that the upstream has said.
func (x *exchange) replace(why *refusal.Refusal) {
	x.replaced = true
	refusal.Clear(x.Header())
	x.ticket.render(why).answer.Write(x.ResponseWriter, x.visit.reader())
}

func (x *exchange) Write(p []byte) (int, error) {
	if x.status == 0 && x.endedByGateway() {
		return len(p), nil // intercept sends the body that it had kept back
	}
	if x.WriteHeader(http.StatusOK); x.ticket.reservation == nil {
		return x.send(p)
	}
	var cut error
	if x.metered {
		if n, why := x.ticket.pass(len(p)); why != nil {
			p, cut = p[:n], why.why
		}
	}
	// A caller who has the whole body may ask again at once, so the charge is settled first.
	if x.left -= int64(len(p)); x.left == 0 && len(p) > 0 {
		x.last = true
	}
	if x.reader != nil {
		_, _ = x.reader.Write(p) // what a tap cannot read, it tells by Conclude
	}
	if x.last && !x.tapped && !x.holding {
		x.endBody(true)
		return x.send(p)
	}
	var err error
	if !x.tapped {
		_, err = (*toCaller)(x).Write(p)
	}
	if x.last {
		x.endBody(true)
	}
	return len(p), cmp.Or(cut, err)
}

// toCaller takes what the caller is to get.
type toCaller exchange

func (to *toCaller) Write(p []byte) (int, error) {
	x := (*exchange)(to)
	if x.holding || x.last {
		if _, err := x.held.Write(p); err == nil {
			return len(p), nil
		}
		if x.last = false; x.holding { // too long to hold
			x.sendHead()
		}
		x.sendHeld()
	}
	return x.send(p)
}

// send writes to the caller. While the body is still needed, a caller who has
// left does not end it.
func (x *exchange) send(p []byte) (int, error) {
	if x.replaced || x.callerGone && x.reader != nil {
		return len(p), nil
	}
	n, err := x.ResponseWriter.Write(p)
	if x.callerGone = err != nil; x.callerGone && x.reader != nil {
		return len(p), nil
	}
	return n, err
}

// ReadFrom lets a body that needs nothing more go by the server's fastest way.
func (x *exchange) ReadFrom(r io.Reader) (int64, error) {
	if x.WriteHeader(http.StatusOK); x.ticket.reservation == nil && !x.replaced {
		return io.Copy(x.ResponseWriter, r)
	}
	return io.Copy(struct{ io.Writer }{x}, r)
}

// FlushError is what http.ResponseController calls to flush.
func (x *exchange) FlushError() error {
	if x.WriteHeader(http.StatusOK); x.holding || x.replaced {
		return nil
	}
	if err := http.NewResponseController(x.ResponseWriter).Flush(); x.reader == nil {
		return err
	}
	return nil
}

// endBody settles a charge that has waited for the body, and sends what has waited for that.
func (x *exchange) endBody(whole bool) {
	if x.ticket.reservation == nil {
		return
	}
	x.last = true
	var unread error
	if x.decoder != nil {
		unread = x.decoder.Close()
	}
	if x.tap != nil {
		unread = errors.Join(unread, x.tap.Close())
	}
	if x.reader != nil {
		x.trip.readers.Add(-1)
	}
	x.reader, x.decoder, x.tap = nil, nil, nil
	if x.end.Response.Whole = whole && unread == nil && x.left <= 0; x.holding && x.end.Response.Whole {
		x.end.Response.Body, _ = x.held.plain(x.Header()) // without it, the API says what it lacks
	}
	x.conclude()
	x.settle()
	if x.stage.CompareAndSwap(readingOn, passing); x.holding {
		x.sendHead()
	}
	x.sendHeld()
}
