package gateway

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// Trip is the record of each attempt to get a request to the upstream. Budgets
// that run inside one another share it. Whoever sends the attempts reports to it.
type Trip struct {
	// visit is the one that began the trip.
	visit *Visit
	// charged says that a budget has charged the request, and enforced that one of
	// those is not in shadow.
	charged, enforced bool

	// proxy makes the latest attempt.
	proxy    *Proxy
	attempts int
	// last is what came of the latest attempt, and repeats counts earlier ones that may have spent.
	last    api.Response
	repeats int64
	// unsendable says that the latest attempt failed for what the request was like.
	unsendable bool
	// turnedBack says that something before the upstream has answered the request.
	turnedBack bool
	// readers counts the budgets that still need the response's body for their charge.
	readers atomic.Int32

	// mu guards what follows, which timers and the transport's goroutines set.
	mu     sync.Mutex
	cancel context.CancelFunc
	// ended is why the gateway has ended the trip, if it has. With errRefused, refusal says more.
	ended   error
	refusal *refused
}

var (
	errTimedOut = errors.New("the upstream did not answer within the budget's timeout")
	errNoRetry  = errors.New("the upstream failed, and a charged request is sent only once")
	errRefused  = errors.New("the budget has refused the request")
)

// end stops the attempt that is under way, and all later ones.
func (t *Trip) end(why error, refusal *refused) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended == nil {
		t.ended, t.refusal = why, refusal
	}
	if t.cancel != nil {
		t.cancel()
	}
}

func (t *Trip) refuse(why *refused) { t.end(errRefused, why) }

func (t *Trip) endedBy() (*refused, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.refusal, t.ended
}

// mayHaveSpent reports whether sending the request again could spend twice.
func (t *Trip) mayHaveSpent() bool { return policy.UsualOutcome(t.last) != budget.Refunded }

// failed reports whether the trip, which may be nil, has failed after it may have
// spent. A budget that the request comes to then begins another, with a new charge.
func (t *Trip) failed() bool { return t != nil && t.mayHaveSpent() && t.last.Status/100 != 2 }

// Begin starts an attempt, and returns the context to make it in. The caller's
// hanging up does not end that, because the outcome must become known.
func (t *Trip) Begin(ctx context.Context) context.Context {
	if t.mayHaveSpent() {
		t.repeats++
	}
	if t.attempts, t.last = t.attempts+1, (api.Response{}); !t.enforced {
		return ctx
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if ctx, t.cancel = context.WithCancel(context.WithoutCancel(ctx)); t.ended != nil {
		t.cancel()
	}
	return ctx
}

// Sending is called when the attempt is about to reach the upstream. If it reports
// false, the attempt's context has ended, and nothing may be sent.
func (t *Trip) Sending() bool {
	for v := t.visit; v != nil; v = v.later {
		if v.open != nil && v.open.exchange.trip == t && v.forwarded && v.open.body.whole() {
			if why := v.open.ticket.renew(true); why != nil {
				t.refuse(why)
			}
		}
	}
	_, ended := t.endedBy()
	return ended == nil
}

// Replaying is called when a transport is about to send again what the upstream
// may have acted on. Unless the budget is in shadow, that ends the attempt's
// context, which it reports.
func (t *Trip) Replaying() (ended bool) {
	if t.enforced {
		t.end(errNoRetry, nil)
	} else {
		t.repeats++
	}
	return t.enforced
}

// Finish ends an attempt. Sent is false only if the upstream certainly did not get
// it, and status is 0 if it gave none.
// Tried is false if the transport rejected the request without turning to the upstream.
func (t *Trip) Finish(tried, sent bool, status int) {
	t.last, t.unsendable = api.Response{Sent: sent, Status: status}, !tried
}

// response returns what is known of the upstream's answer, given the status that
// was written, or 0, and the error of the later handlers.
func (t *Trip) response(written int, err error) api.Response {
	switch {
	case t.attempts > 0:
		return t.last
	case t.turnedBack:
		return api.Response{}
	case err == nil:
		return api.Response{Sent: true, Status: written} // by a handler that is no proxy
	}
	status, ofProxy := t.visit.gateway.Host.Failure(t.visit.open.body.r, err)
	switch {
	case ofProxy: // it found no upstream to try
		return api.Response{}
	case status < http.StatusInternalServerError && status != statusCancelled:
		return api.Response{Sent: true, Status: status}
	}
	return api.Response{Sent: true}
}

// statusCancelled is what a proxy writes when its attempt's context has ended.
const statusCancelled = 499
