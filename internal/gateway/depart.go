package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/body"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// ErrUncharged is wrapped by the error of Depart for a request that would spend
// after its budget has run. The proxy should answer it with 502.
var ErrUncharged = errors.New("stopped a request from being sent uncharged")

// Depart is asked about each request that is about to leave for an upstream,
// after v and the visits before it. It may change out. It returns the trip that
// the attempt is to be reported to, or nil if it is no budget's concern.
//
// Any other error than ErrUncharged is context.Canceled, which makes a proxy give
// up without blaming the upstream. The budget then answers.
func (v *Visit) Depart(out *http.Request) (*Trip, error) {
	for at := range v.back {
		var err error
		switch {
		case at.superseded():
		case at.open == nil:
			err = at.departAfter(out)
		case at.open.exchange.trip != nil:
			at.departDuring(out)
		}
		if err != nil {
			return nil, err
		}
	}
	t := v.trip()
	if t == nil {
		return nil, nil
	}
	if t.charged && (t.attempts > 0 || t.turnedBack) && !v.continues(t, out) {
		return nil, nil
	}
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
		if at.open != nil && at.forwarded && t.attempts == 0 {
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

// departDuring charges a request that was free when the budget saw it, if it has
// been rewritten to one that spends.
func (v *Visit) departDuring(out *http.Request) {
	space := v.open
	x, ticket := &space.exchange, &space.ticket
	if v.judged {
		// A later handler may have needed a placeholder that cannot be read.
		if err := space.reading.Unreadable(); err != nil && x.trip.attempts == 0 && !v.gateway.policy.Shadow {
			x.trip.refuse(ticket.render(refusal.Invalid(http.StatusBadRequest, err)))
		}
		return
	}
	if to := targetOf(out); to.method == v.asked.method && to.path == v.asked.path && to.query == v.asked.query || x.status != 0 {
		return
	}
	// Who asks is the caller's to say, and what is asked is the outgoing request's.
	r := v.open.body.r.WithContext(out.Context())
	r.Method, r.URL, r.Body, r.ContentLength = out.Method, out.URL, out.Body, out.ContentLength
	earlier, earlierReading := space.body, space.reading
	v.begin(earlier.w, r)
	effect, err := v.gateway.policy.Route(r.Method, r.URL.Path), error(nil)
	matches := effect >= api.Closed
	if match := v.gateway.policy.Match; matches && match != nil {
		matches, err = space.reading.Matches(match.MatchesRewritten)
	}
	if matches || err != nil {
		if why := v.admit(effect, err); why != nil {
			x.trip.refuse(why)
		}
		ticket.prepare(out.Header)
		x.follow(r)
	}
	if out.Body = r.Body; r.ContentLength != out.ContentLength {
		out.ContentLength, out.TransferEncoding = r.ContentLength, nil
	}
	if earlier.held != nil {
		earlier.release(true)
	} else if !v.judged && space.body.held == nil {
		space.body, space.reading = earlier, earlierReading
	}
}

// departAfter judges a request that an error route or the like sends once the
// budget has run.
func (v *Visit) departAfter(out *http.Request) error {
	p := v.gateway.policy
	switch {
	case v.judged && !v.forwarded && v.handedOver():
		return nil
	case v.judged && !v.repeats(out, v.kept):
		if !v.kept && !p.Shadow {
			fetchOnly(out, v.asked)
		}
		return nil
	case !v.judged && (out.Method == v.asked.method && out.URL.Path == v.asked.path || !v.knownToSpend(out)):
		return nil
	}
	const fix = "put the same budget in the handle_errors or intercept block that sends it"
	if p.Shadow {
		logs.Throttled(zap.WarnLevel, "a budget in shadow would have "+ErrUncharged.Error()+"; "+fix, zap.String("budget", p.Name)).Log(nil)
		return nil
	}
	logs.Throttled(zap.ErrorLevel, "a budget "+ErrUncharged.Error()+"; "+fix, zap.String("budget", p.Name)).Log(nil)
	return fmt.Errorf("budget %s %w", p.Name, ErrUncharged)
}

// continues reports whether out is a further attempt of the trip, and ends the
// trip if that could spend twice. Otherwise out fetches something else, such as an
// error page, and says nothing about the charge.
func (v *Visit) continues(t *Trip, out *http.Request) bool {
	succeeded := t.last.Status/100 == 2
	for at := range v.back {
		if at.open != nil && at.forwarded && at.repeats(out, succeeded) {
			if t.enforced && t.mayHaveSpent() {
				t.end(errNoRetry, nil)
			}
			return true
		}
	}
	if t.enforced && !succeeded {
		fetchOnly(out, t.visit.asked)
	}
	return false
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
	rewind := t.attempts > 0
	switch current.(type) {
	case *body.Reader, *upload:
	default:
		// A later handler has wrapped the body, perhaps in a size limit. If that fails,
		// it is better found out now than with half of the request sent.
		if n, err := io.Copy(io.Discard, out.Body); t.attempts == 0 && (err != nil || n != held.Len()) {
			t.refuse(t.visit.open.ticket.render(brokenBody(err)))
		}
		rewind = true
	}
	if out.GetBody = held.Again; rewind {
		if again, err := held.Again(); err == nil {
			out.Body = again
		}
	}
}
