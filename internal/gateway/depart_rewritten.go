package gateway

import (
	"io"
	"maps"
	"net/http"
	"net/url"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// departDuring charges a request that was free when the budget saw it, if it has
// become one that spends.
func (v *Visit) departDuring(p *Proxy, out *http.Request) {
	space := v.open
	x := &space.exchange
	if v.judged {
		// A later handler may have needed a placeholder that cannot be read.
		if err := space.reading.Unreadable(); err != nil && x.trip.attempts == 0 && !v.gateway.policy.Shadow {
			x.trip.refuse(space.ticket.render(refusal.Invalid(http.StatusBadRequest, err)))
		}
		return
	}
	failsOver := v.failsOver(out)
	consider := func(to *url.URL) {
		changed := out.Method != v.asked.method || to.Path != v.asked.path || to.RawQuery != v.asked.query
		if (changed || failsOver) && !v.judged && x.status == 0 {
			v.chargeLate(out, *to, failsOver)
		}
	}
	if consider(out.URL); p.SendsOriginal {
		_, original := p.Original(out)
		consider(original)
	}
}

// failsOver reports whether out repeats a request that the same budget has dealt
// with before this visit, and that failed. It then spends under any path.
func (v *Visit) failsOver(out *http.Request) bool {
	for at := range v.earlier.back {
		if at.gateway.Account == v.gateway.Account && at.judged && !at.kept && at.repeats(out, false) {
			return true
		}
	}
	return false
}

// chargeLate judges out as a request for the URL, from the caller that the budget saw.
func (v *Visit) chargeLate(out *http.Request, to url.URL, spends bool) {
	space, p := v.open, v.gateway.policy
	x, earlier, earlierReading := &space.exchange, space.body, space.reading
	to.RawQuery = p.QueryToCharge(v.asked.query, to.RawQuery)
	defer lend(earlier.r, &to, v.header)()
	r := earlier.r.WithContext(out.Context())
	r.Method, r.URL, r.Header, r.Body, r.ContentLength = out.Method, &to, v.header, out.Body, out.ContentLength
	v.begin(earlier.w, r)

	effect, err := p.Route(r.Method, r.URL.Path), error(nil)
	matches := effect >= api.Closed
	if matches && !spends && p.Match != nil {
		matches, err = space.reading.Matches(p.Match.MatchesRewritten)
	}
	if matches || err != nil {
		why := v.admit(effect, err)
		if held := space.body.held; why == nil && !p.Shadow && held != nil && held.Whole() && held.Len() < r.ContentLength {
			why = space.ticket.render(brokenBody(io.ErrUnexpectedEOF)) // an earlier proxy has used the body up
		}
		if why != nil {
			x.trip.refuse(why)
		}
		space.ticket.prepare(out.Header)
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

// lend gives a request another URL and header until restore is called. They are
// changed in place, because the server's placeholders read them there.
func lend(r *http.Request, to *url.URL, header http.Header) (restore func()) {
	ownURL, ownHeader := *r.URL, maps.Clone(r.Header)
	set := func(u url.URL, h http.Header) {
		*r.URL = u
		clear(r.Header)
		maps.Copy(r.Header, h)
	}
	set(*to, maps.Clone(header))
	return func() { set(ownURL, ownHeader) }
}
