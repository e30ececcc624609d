package gateway

import (
	"context"
	"net/http"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/logs"
)

// Uncharged is the error of Depart for a failover that would spend without a charge.
type Uncharged struct{ visit *Visit }

func (u *Uncharged) Error() string {
	return "budget " + u.visit.gateway.policy.Name + " stopped a request from being sent uncharged"
}

// stop logs and returns the error for a failover that the visit's budget has not charged.
func (v *Visit) stop() error {
	level, did := zap.ErrorLevel, "a budget"
	if v.gateway.policy.Shadow {
		level, did = zap.WarnLevel, "a budget in shadow would have"
	}
	logs.Throttled(level, did+" stopped a request from being sent uncharged; put the same budget in the handle_errors or intercept block that sends it, "+
		"or in handle_response", zap.String("budget", v.gateway.policy.Name)).Log(nil)
	return &Uncharged{v}
}

// Count lets a budget in shadow count the failover while send sends it. It returns
// false if the request must be stopped instead.
func (u *Uncharged) Count(out *http.Request, send func()) bool {
	g := u.visit.gateway
	if !g.policy.Shadow {
		return false
	}
	r := out.WithContext(out.Context())
	r.Header = u.visit.header
	w := unanswered{}
	v := g.enter(w, r)
	defer v.leave()
	if v.admit(api.Spends, nil) != nil {
		return false // it is paused
	}
	if b := &v.open.body; b.held != nil && !b.borrowed {
		b.borrowed = true // the upstream may answer before it has read all of it
		context.AfterFunc(r.Context(), b.held.Release)
	}
	_ = v.forward(w, r, sender(func() { // send has no error to give
		out.Body = r.Body
		send()
	}))
	return true
}

type sender func()

func (f sender) ServeHTTP(http.ResponseWriter, *http.Request) error {
	f()
	return nil
}

// unanswered is the writer of a visit whose response goes to the caller another way.
type unanswered http.Header

func (w unanswered) Header() http.Header       { return http.Header(w) }
func (unanswered) Write(p []byte) (int, error) { return len(p), nil }
func (unanswered) WriteHeader(int)             {}

// departAfter judges a request that an error route or the like sends once the
// budget has run.
func (v *Visit) departAfter(out *http.Request) error {
	switch {
	case v.judged && !v.forwarded && v.handedOver():
		return nil
	case v.judged && !v.repeats(out, v.kept):
		if !v.kept && !v.gateway.policy.Shadow {
			fetchOnly(out, v.asked)
		}
		return nil
	case !v.judged && (out.Method == v.asked.method && out.URL.Path == v.asked.path || !v.knownToSpend(out)):
		return nil
	}
	return v.stop()
}

// guard judges a request for the proxy's guards that it never came to, as if each had refused it.
func (p *Proxy) guard(last *Visit, out *http.Request) error {
guards:
	for _, g := range p.Guards {
		for at := range last.back {
			if at.gateway.Account == g.Account && (at.judged || at.open == nil) {
				continue guards
			}
		}
		asked := out.WithContext(out.Context())
		asked.Method, asked.URL = p.Original(out)
		missed := &Visit{gateway: g, course: &course{asked: targetOf(asked), header: out.Header}, judged: g.policy.Route(asked.Method, asked.URL.Path) >= api.Closed}
		if match := g.policy.Match; missed.judged && match != nil {
			matches, err := match.Matches(asked)
			missed.judged = matches || err != nil
		}
		if err := missed.departAfter(out); err != nil {
			return err
		}
	}
	return nil
}
