package gateway

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// exchange is a request on its way to the upstream, and the writer of its
// response. Whatever happens, it settles the request's charge.
type exchange struct {
	http.ResponseWriter
	visit  *Visit
	ticket *ticket
	// trip is nil until the request is passed on. It is ownTrip, unless a budget
	// further out has begun one.
	trip    *Trip
	ownTrip Trip
	caller  context.Context
	// status is the final one that later handlers have written, or 0.
	status int
	response

	timer *time.Timer
	// afterCaller is the timer that ends a response whose caller has left.
	afterCaller atomic.Pointer[time.Timer]
	stage       atomic.Int32
	// stillReferred says that something may use the exchange after its handler has returned.
	stillReferred atomic.Bool
}

// The stages of an exchange, as far as its timer cares.
const (
	// awaiting is the time until the caller can be given the response's head.
	awaiting int32 = iota
	// readingOn is the time in which the response's body is still needed for its charge.
	readingOn
	// passing is the rest.
	passing
	over
)

// streamAfter is how long a response may run before the caller's hanging up is
// watched for again. Most are over by then, and are spared the watch.
const streamAfter = 100 * time.Millisecond

// forward passes a request on.
func (v *Visit) forward(w http.ResponseWriter, r *http.Request, next Next) (err error) {
	x, t := &v.open.exchange, &v.open.ticket
	if t.reservation == nil && (v.judged || v.gateway.Direct) {
		return next.ServeHTTP(w, r)
	}
	x.ResponseWriter, x.visit, x.ticket, x.caller = w, v, t, r.Context()
	if x.trip = v.earlier.trip(); x.trip == nil || x.trip.failed() {
		x.trip, x.ownTrip.visit = &x.ownTrip, v
	}
	x.follow(r)
	defer x.close() // also if a handler panics, as a proxy does when a body is cut short
	if v.forwarded && x.caller.Err() != nil {
		x.trip.turnedBack = true
		x.WriteHeader(statusCancelled)
	} else {
		err = next.ServeHTTP(x, r)
	}
	return x.finish(err)
}

// follow starts to follow a request, if it has been charged.
func (x *exchange) follow(r *http.Request) {
	t, v := x.ticket, x.visit
	if t.reservation == nil {
		return
	}
	v.forwarded, x.trip.charged = true, true
	x.trip.enforced = x.trip.enforced || !v.gateway.policy.Shadow
	p := v.gateway.policy
	for i := range t.request.Charges {
		l := t.request.Charges[i].Limit
		x.metered, x.concurrent = x.metered || p.Rule(l).Metered, x.concurrent || l.Window.Concurrent()
	}
	if x.picks = p.SettlesOnBody(t.request.Charges); r.Body != nil && r.ContentLength != 0 && (x.metered || !v.open.body.whole()) {
		x.stillReferred.Store(true)
		r.Body = &upload{ReadCloser: r.Body, ticket: t, trip: x.trip, left: r.ContentLength, metered: x.metered}
	}
	if x.timer == nil {
		x.timer = time.AfterFunc(time.Hour, x.wake)
	}
	x.timer.Reset(x.nextWake())
}

// nextWake returns the time until the timeout, or until the charge must be renewed.
func (x *exchange) nextWake() time.Duration {
	t := x.ticket
	t.mu.Lock()
	defer t.mu.Unlock()
	wait := t.gateway.policy.Timeout - (uptime() - t.reservedAt)
	if window := t.shortestRolling(); window != nil && !t.delivered {
		wait = min(wait, max(time.Duration(window.Length(0))*time.Microsecond/2, promptDelivery))
	}
	return wait
}

// enter moves on to a stage after the head.
func (x *exchange) enter(stage int32) {
	if x.stage.Swap(stage) == awaiting && !x.timer.Reset(streamAfter) {
		x.stillReferred.Store(true)
	}
}

func (x *exchange) wake() {
	x.stillReferred.Store(true)
	p := x.ticket.gateway.policy
	switch x.stage.Load() {
	case awaiting:
		if why := x.ticket.renew(false); why != nil {
			x.trip.refuse(why)
		} else if wait := x.nextWake(); wait > 0 {
			if x.timer.Reset(wait); x.stage.Load() != awaiting {
				x.timer.Reset(0) // the head came meanwhile
			}
		} else if !p.Shadow {
			x.trip.end(errTimedOut, nil)
		}
	case readingOn, passing:
		context.AfterFunc(x.caller, x.callerLeft)
	}
}

// callerLeft ends the upstream's response: at once, or after a timeout if a budget
// still has to read what it cost.
func (x *exchange) callerLeft() {
	if x.trip.readers.Load() == 0 {
		x.trip.end(context.Canceled, nil)
	} else if x.stage.Load() == readingOn {
		timeout := time.AfterFunc(x.ticket.gateway.policy.Timeout, func() { x.trip.end(errTimedOut, nil) })
		if x.afterCaller.Store(timeout); x.stage.Load() == over {
			timeout.Stop()
		}
	}
}

// finish ends an exchange whose later handlers have returned.
func (x *exchange) finish(err error) error {
	if x.status != 0 {
		x.endBody(err == nil)
		return err
	}
	why, ended := x.trip.endedBy()
	written := http.StatusOK
	if ended != nil {
		written = 0
	}
	if x.ticket.reservation != nil {
		x.end.Response = x.trip.response(written, err)
		x.end.Unanswered = x.end.Response.Status == 0 && why == nil && !x.trip.turnedBack && !x.trip.unsendable && x.visit.open.body.whole()
		x.conclude()
		x.settle()
		if instead := x.end.Result.Instead; instead != nil {
			why = x.ticket.render(instead)
		}
		x.addQuota()
	}
	host := x.visit.gateway.Host
	switch status := x.trip.last.Status; {
	case why != nil:
		x.trip.turnedBack = true
		x.visit.open.body.answer(x.ResponseWriter, &why.answer, x.visit.reader())
		return nil
	case errors.Is(ended, errTimedOut):
		return host.Error(http.StatusGatewayTimeout, ended)
	case errors.Is(ended, errNoRetry) && status >= http.StatusBadRequest:
		return host.Error(status, ended)
	case errors.Is(ended, errNoRetry):
		return host.Error(http.StatusBadGateway, ended)
	}
	return err
}

// close settles what a panic has left open, and stops the timers.
func (x *exchange) close() {
	if x.ticket.reservation != nil && x.status != 0 {
		x.endBody(false)
		_ = x.FlushError() // the caller still gets the start of a body that was cut short
	} else if x.ticket.reservation != nil {
		x.end.Response = x.trip.response(0, nil)
		x.conclude()
		x.settle()
	}
	if x.stage.Store(over); x.visit.forwarded && !x.timer.Stop() {
		x.stillReferred.Store(true)
	}
	if timeout := x.afterCaller.Load(); timeout != nil {
		timeout.Stop()
	}
	if x.stillReferred.Load() && x.trip != &x.ownTrip {
		x.trip.visit.open.exchange.stillReferred.Store(true)
	}
}

// conclude asks the API how the order ended, unless it has been asked.
func (x *exchange) conclude() {
	if !x.concluded {
		x.concluded, x.end.Response.Header = true, x.Header()
		x.end.Result = x.ticket.conclude(x.end.Response)
	}
}

func (x *exchange) settle() {
	x.end.Repeats = x.trip.repeats
	x.visit.kept = x.ticket.settle(&x.end) != budget.Refunded && x.end.Result.Outcome == budget.Kept
}
