package gateway

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/body"
)

// Proxy is one of the server's proxies to an upstream.
type Proxy struct {
	// Guards holds the budgets that a request would have passed on its way to the
	// proxy, if no error had come first.
	Guards []*Gateway
	// Original returns the method and URL with which a request came to the server.
	Original func(*http.Request) (string, *url.URL)
	// SendsOriginal says that the upstream is told that URL too, as by FastCGI.
	SendsOriginal bool
}

// Depart is asked about each request that is about to leave, after the visit v, if
// any, and those before it. It may change out. It returns the trip that the attempt
// is to be reported to, or nil if it is no budget's concern.
//
// An error is an *Uncharged, or else context.Canceled, which makes a proxy give up
// without blaming the upstream. The budget then answers.
func (p *Proxy) Depart(v *Visit, out *http.Request) (*Trip, error) {
	for at := range v.back {
		var err error
		switch {
		case at.superseded():
		case at.open == nil:
			err = at.departAfter(out)
		case at.open.exchange.trip != nil:
			at.departDuring(p, out)
		}
		if err != nil {
			return nil, err
		}
	}
	if err := p.guard(v, out); err != nil {
		return nil, err
	}
	t := v.trip()
	if t == nil {
		return nil, nil
	}
	if goesOn, err := v.continues(t, p, out); !goesOn {
		return nil, err
	}
	t.proxy = p
	if t.enforced {
		v.resendable(t, out)
	}
	if _, ended := t.endedBy(); ended != nil || t.charged && out.Context().Err() != nil {
		t.turnedBack = true
		return nil, context.Canceled
	}
	if !t.charged {
		return nil, nil
	}
	for at := range v.back {
		if at.open != nil && at.open.exchange.trip == t && at.forwarded && t.attempts == 0 {
			at.sent = targetOf(out)
		}
	}
	return t, nil
}

// Checked is told the status of a server that was only asked whether the request
// may go on, or 0 if it gave none.
func (v *Visit) Checked(status int) {
	if t := v.trip(); t != nil && status/100 != 2 {
		t.turnedBack = true
	}
}

// continues reports whether out is an attempt of the trip, and stops one that could
// spend twice. Otherwise out fetches something else, such as an error page, and
// says nothing about the charge.
func (v *Visit) continues(t *Trip, p *Proxy, out *http.Request) (bool, error) {
	first, repeats := !t.charged || t.attempts == 0 && !t.turnedBack, false
	for at := range v.back {
		if at.open == nil || !at.forwarded {
			continue
		}
		own := at.open.exchange.trip // not t, if another budget has charged a failover since
		if own.attempts == 0 && !own.turnedBack || at.superseded() || !at.repeats(out, own.last.Status/100 == 2) {
			continue
		}
		switch repeats = true; {
		case !own.enforced || !own.mayHaveSpent():
		case own.proxy == p:
			own.end(errNoRetry, nil)
		default:
			return false, at.stop()
		}
	}
	if !first && !repeats && t.enforced && t.last.Status/100 != 2 {
		fetchOnly(out, t.visit.asked)
	}
	return first || repeats, nil
}

// repeats reports whether out asks again for what the visit's request did.
func (v *Visit) repeats(out *http.Request, succeeded bool) bool {
	to := targetOf(out)
	if succeeded { // nothing fails over from a success, so only the same server could spend again
		return to.host == v.sent.host && (to.method == v.sent.method && to.path == v.sent.path || v.knownToSpend(out))
	}
	for _, earlier := range [...]target{v.asked, v.sent} {
		// Rewrites add, strip and replace what comes before the last segment.
		if last := path.Base(earlier.path); earlier.path != "" &&
			(strings.HasPrefix(path.Base(to.path), last) || last == "/" && strings.HasSuffix(to.path, "/")) {
			return true
		}
	}
	return v.knownToSpend(out)
}

// knownToSpend reports whether the budget's API or matcher names out as spending.
func (v *Visit) knownToSpend(out *http.Request) bool {
	p := v.gateway.policy
	if p.Route(out.Method, out.URL.Path) < api.Closed {
		return false
	}
	if p.Match == nil {
		return p.Upstream != nil
	}
	matches, err := p.Match.MatchesRewritten(out)
	return matches || err != nil
}

// fetchOnly takes out of a request for an error page all with which it could
// spend, in case it is a failover after all.
func fetchOnly(out *http.Request, asked target) {
	if out.Method != http.MethodHead {
		out.Method = http.MethodGet
	}
	if out.Body, out.ContentLength, out.TransferEncoding = nil, 0, nil; out.URL.RawQuery == asked.query {
		out.URL.RawQuery = ""
	}
}

// resendable lets a held body be sent again where that is safe: by a transport that
// the upstream has turned away, and by the attempt after one that spent nothing.
func (v *Visit) resendable(t *Trip, out *http.Request) {
	var held *body.Body
	var current io.Reader
	for at := range v.back {
		if at.open != nil && held == nil {
			held, current = at.open.body.held, at.open.body.r.Body
		}
	}
	if held == nil || !held.Whole() || out.Body == nil || out.ContentLength >= 0 && out.ContentLength != held.Len() {
		return
	}
	switch current.(type) {
	case *body.Reader:
	case *upload:
		if t.attempts == 0 { // it counts what is read
			out.GetBody = held.Send
			return
		}
	default:
		if t.attempts == 0 && !t.takeWrapped(out.Body, held) {
			return
		}
	}
	if fresh, err := held.Send(); err == nil {
		out.Body, out.GetBody = fresh, held.Send
	}
}

// takeWrapped reads a held body through what a later handler has put in its place,
// and reports whether that worked. A size limit is better found out now than with
// half of the request sent.
func (t *Trip) takeWrapped(wrapped io.Reader, held *body.Body) bool {
	data, err := io.ReadAll(wrapped)
	if err != nil || len(data) == 0 && held.Len() > 0 {
		t.refuse(t.visit.open.ticket.render(brokenBody(err)))
		return false
	}
	original, _ := held.Pin()
	defer held.Unpin()
	if !bytes.Equal(data, original) {
		held.Replace([][]byte{data})
	}
	return true
}
