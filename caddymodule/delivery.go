package caddymodule

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// upstreamStatus is set by reverse_proxy, before anything can replace the status.
const upstreamStatus = "http.reverse_proxy.status_code"

// delivery follows a charged request to the upstream. It knows whether the
// request can have arrived, and sees to it that it arrives at most once.
type delivery struct {
	repl *caddy.Replacer
	// cancel ends the upstream call, which the caller's hanging up does not.
	cancel context.CancelFunc
	trace  httptrace.ClientTrace
	body   sentBody

	dialled, connected atomic.Bool
	timedOut, repeated atomic.Bool
	// answered is the status of an upstream that took the request, if a later
	// handler has gone on to another.
	answered int
}

// sentBody notices that the request's body is being sent. It looks the body up
// each time, because Caddy's placeholders replace it on the original request.
type sentBody struct {
	// mu guards original, which the transport may read after the handler has returned.
	mu       sync.Mutex
	original *http.Request
	read     atomic.Bool
}

func (b *sentBody) current() io.ReadCloser {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.original.Body
}

func (b *sentBody) Read(p []byte) (int, error) {
	b.read.Store(true)
	return b.current().Read(p)
}

func (b *sentBody) Close() error { return b.current().Close() }

// start returns the request to pass on in place of r.
func (d *delivery) start(r *http.Request, repl *caddy.Replacer) *http.Request {
	d.repl, d.trace.GetConn, d.trace.GotConn = repl, d.getConn, d.gotConn
	repl.Delete(upstreamStatus) // forward_auth sets it too
	var ctx context.Context
	ctx, d.cancel = context.WithCancel(context.WithoutCancel(r.Context()))
	detached := r.WithContext(httptrace.WithClientTrace(ctx, &d.trace))
	if r.Body != nil && r.ContentLength != 0 {
		d.body.original, detached.Body = r, &d.body
	}
	return detached
}

// status returns what the upstream itself answered, or 0.
func (d *delivery) status() int {
	value, _ := d.repl.Get(upstreamStatus)
	status, _ := value.(int)
	return cmp.Or(d.answered, status)
}

// getConn runs before each attempt, whether Caddy or Go's transport makes it.
func (d *delivery) getConn(string) {
	d.dialled.Store(true)
	if !d.connected.Load() {
		return
	}
	value, _ := d.repl.Get(upstreamStatus)
	status, _ := value.(int)
	if status/100 != 2 {
		d.repeated.Store(true)
		d.cancel()
		return
	}
	// Nothing retries a success, so this is another request: the real one after
	// forward_auth, which sends no body, or one that follows the real one.
	if d.body.read.Load() && d.answered == 0 {
		d.answered = status
	}
	d.repl.Delete(upstreamStatus)
	d.connected.Store(false)
}

func (d *delivery) gotConn(info httptrace.GotConnInfo) {
	d.connected.Store(true)
	if d.repeated.Load() {
		spoil(info)
	}
}

// spoil keeps a request whose context was just cancelled off a connection.
// HTTP/1 writes before it looks at the context again; HTTP/2 looks first.
func spoil(info httptrace.GotConnInfo) {
	if conn, ok := info.Conn.(*tls.Conn); !ok || conn.ConnectionState().NegotiatedProtocol != "h2" {
		_ = info.Conn.Close()
	}
}

func (d *delivery) timeOut() {
	d.timedOut.Store(true)
	d.cancel()
}

// cutOff returns the error to report if the gateway itself ended the call.
func (d *delivery) cutOff() error {
	switch status := d.status(); {
	case d.timedOut.Load():
		return caddyhttp.Error(http.StatusGatewayTimeout, errors.New("the upstream did not answer within the budget's timeout"))
	case !d.repeated.Load():
		return nil
	case status >= http.StatusBadRequest:
		return caddyhttp.Error(status, errNoRetry)
	}
	return caddyhttp.Error(http.StatusBadGateway, errNoRetry)
}

var errNoRetry = errors.New("the upstream failed, and a charged request is sent only once")

// result returns what is known of the call, given the status that was written,
// or 0, and the error that the later handlers returned.
func (d *delivery) result(written int, err error) result {
	status := d.status()
	switch {
	case status != 0:
		return result{sent: true, status: status}
	case d.connected.Load():
		return result{sent: true}
	case d.dialled.Load():
		return result{}
	case err == nil:
		return result{sent: true, status: written} // by a handler that is no proxy
	}
	if handlerErr, ok := errors.AsType[caddyhttp.HandlerError](err); ok {
		// Caddy does not export the error for having no upstream to try.
		if handlerErr.Err != nil && strings.HasSuffix(handlerErr.Err.Error(), "no upstreams available") {
			return result{}
		}
		if handlerErr.StatusCode < http.StatusInternalServerError && handlerErr.StatusCode != statusCancelled {
			return result{sent: true, status: handlerErr.StatusCode}
		}
	}
	if _, ok := errors.AsType[reverseproxy.DialError](err); ok {
		return result{}
	}
	return result{sent: true}
}

// statusCancelled is what reverse_proxy writes when its context ends.
const statusCancelled = 499
