package delivery

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi"

	"github.com/caddy-budget/caddy-budget/internal/gateway"
)

// Follow makes each reverse_proxy of a provisioned server ask a request's budgets
// before each attempt, and tell them what came of it.
func Follow(server *caddyhttp.Server, gatewayOf func(Budget) *gateway.Gateway) {
	guarding := guards(server)
	for _, proxy := range Proxies(server) {
		if _, followed := proxy.Transport.(*transport); followed {
			continue
		}
		t := &transport{RoundTripper: proxy.Transport, authCheck: isAuthCheck(proxy)}
		t.proxy = gateway.Proxy{Original: original, SendsOriginal: isFastCGI(proxy)}
		for _, b := range guarding[proxy] {
			t.proxy.Guards = append(t.proxy.Guards, gatewayOf(b))
		}
		if ofGo, ok := proxy.Transport.(*reverseproxy.HTTPTransport); ok && !slices.Contains(ofGo.Versions, "3") {
			t.traced, t.h2c = true, slices.Contains(ofGo.Versions, "h2c")
		}
		proxy.Transport = t
	}
}

func original(r *http.Request) (string, *url.URL) {
	first := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	return first.Method, first.URL
}

// isFastCGI reports whether a proxy tells the upstream a request's original URL, as REQUEST_URI.
func isFastCGI(proxy *reverseproxy.Handler) bool { return is[*fastcgi.Transport](proxy.Transport) }

// transport stands between a reverse_proxy and its own transport.
type transport struct {
	http.RoundTripper
	proxy gateway.Proxy
	// authCheck says that the proxy only asks whether the request may go on.
	authCheck bool
	// traced says that the transport is Go's, which tells when it has a connection.
	traced, h2c bool
}

func (t *transport) RoundTrip(out *http.Request) (*http.Response, error) {
	visit := Host{}.LastVisit(out)
	if t.authCheck {
		response, err := t.RoundTripper.RoundTrip(withOwnVars(out))
		visit.Checked(statusOf(response))
		return response, err
	}
	if visit == nil && t.proxy.Guards == nil {
		return t.RoundTripper.RoundTrip(out)
	}
	trip, err := t.proxy.Depart(visit, out)
	switch uncharged, isUncharged := errors.AsType[*gateway.Uncharged](err); {
	case isUncharged:
		return t.failOver(uncharged, out)
	case err != nil:
		return nil, err
	case trip == nil:
		return t.RoundTripper.RoundTrip(out)
	}

	// The proxy has made this request and its trace for the one attempt, so both are changed in place.
	ctx := trip.Begin(out.Context())
	a := &attempt{trip: trip, h2c: t.h2c, replayable: replayable(out)}
	if trace := httptrace.ContextClientTrace(ctx); t.traced && trace != nil {
		a.outerGetConn, a.outerGotConn = trace.GetConn, trace.GotConn
		trace.GetConn, trace.GotConn = a.getConn, a.gotConn
	} else if a.connected = trip.Sending(); !a.connected {
		return nil, ctx.Err()
	}
	*out = *out.WithContext(ctx)
	response, err := t.RoundTripper.RoundTrip(out)
	_, notDialled := errors.AsType[reverseproxy.DialError](err)
	trip.Finish(a.tried || a.connected, err == nil || a.connected && (t.traced || !notDialled), statusOf(response))
	if err != nil && ctx.Err() != nil {
		err = ctx.Err() // the gateway has ended it, and the upstream is not to blame
	}
	return response, err
}

func (t *transport) failOver(uncharged *gateway.Uncharged, out *http.Request) (response *http.Response, err error) {
	err = context.Canceled // if the caller has left, nothing is sent
	if !uncharged.Count(out, func() { response, err = t.RoundTrip(out) }) {
		return stopped(out), nil // an error would count against the upstream's health
	}
	return response, err
}

// withOwnVars gives a request a copy of Caddy's variables. A dial reads them, and
// can outlast its request, while the handlers after an auth check write them.
func withOwnVars(r *http.Request) *http.Request {
	vars, _ := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	return r.WithContext(context.WithValue(r.Context(), caddyhttp.VarsCtxKey, maps.Clone(vars)))
}

func statusOf(response *http.Response) int {
	if response == nil {
		return 0
	}
	return response.StatusCode
}

func stopped(out *http.Request) *http.Response {
	const text = "The upstream failed, and this gateway does not send a request again without charging it.\n"
	return &http.Response{
		StatusCode: http.StatusBadGateway, Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Request: out,
		Header: http.Header{"Content-Type": {"text/plain; charset=utf-8"}},
		Body:   io.NopCloser(strings.NewReader(text)), ContentLength: int64(len(text)),
	}
}

// attempt follows one call of Go's transport, which may take several connections.
// On HTTP/2 it takes another only if the upstream has said that it did not act.
// On HTTP/1 it does so if nothing was written, but also, for a request that it
// thinks replayable, if a connection that was used before breaks.
type attempt struct {
	trip            *gateway.Trip
	h2c, replayable bool
	// connected says that the request may have been sent, on HTTP/2 if multiplexed.
	connected, multiplexed bool
	// tried says that the transport has looked for a connection.
	tried bool

	// Those of another handler, such as tracing.
	outerGetConn func(string)
	outerGotConn func(httptrace.GotConnInfo)
}

// replayable is the rule in the documentation of http.Transport.
func replayable(r *http.Request) bool {
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return r.Header["Idempotency-Key"] != nil || r.Header["X-Idempotency-Key"] != nil
}

func (a *attempt) getConn(address string) {
	if a.outerGetConn != nil {
		a.outerGetConn(address)
	}
	if a.tried = true; a.connected && a.replayable && !a.multiplexed {
		a.connected = a.trip.Replaying()
	} else {
		a.connected = false
	}
}

func (a *attempt) gotConn(info httptrace.GotConnInfo) {
	if a.outerGotConn != nil {
		a.outerGotConn(info)
	}
	conn, secure := info.Conn.(*tls.Conn)
	a.multiplexed = a.h2c && !secure || secure && conn.ConnectionState().NegotiatedProtocol == "h2"
	if a.trip.Sending() {
		a.connected = true
	} else if !a.multiplexed {
		// HTTP/1 would write before it looks at the context again. The connection is this request's alone.
		_ = info.Conn.Close()
	}
}

// The rest is what a reverse_proxy asks of its transport while it runs.

func (t *transport) ProxyProtocolEnabled() bool {
	own, ok := t.RoundTripper.(reverseproxy.ProxyProtocolTransport)
	return ok && own.ProxyProtocolEnabled()
}

func (t *transport) RequiresContentLength() bool {
	own, ok := t.RoundTripper.(reverseproxy.ContentLengthRequiredTransport)
	return ok && own.RequiresContentLength()
}

func (t *transport) OverrideHealthCheckScheme(base *url.URL, port string) {
	if own, ok := t.RoundTripper.(reverseproxy.HealthCheckSchemeOverriderTransport); ok {
		own.OverrideHealthCheckScheme(base, port)
	}
}
