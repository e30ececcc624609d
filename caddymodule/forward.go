package caddymodule

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// exchange is a charged request on its way to the upstream and back. It settles
// the charge before the caller sees the response.
type exchange struct {
	holder
	call        *call
	caller      context.Context
	reservation budget.Reservation
	outcome     budget.Outcome // by the usual rules, once settled

	// delivery is own, or that of a budget further out.
	delivery *delivery
	own      delivery
	timer    *time.Timer
	// settled tells the timer that the outcome is known.
	settled atomic.Bool

	readsBody bool
	answer    []byte // the response's body, decoded, or nil with answerErr
	answerErr error
	parsed    *strictjson.Document
}

// forward passes a charged request on, and settles it whatever happens.
func (c *call) forward(w http.ResponseWriter, reservation budget.Reservation, next caddyhttp.Handler) (err error) {
	x := &exchange{call: c, caller: c.r.Context(), reservation: reservation}
	x.ResponseWriter, x.inspector, x.limit = w, x, c.gate.maxBody
	c.exchange = x
	if x.caller.Err() != nil { // the caller left while the charge was being written
		x.settle(result{})
		w.WriteHeader(statusCancelled)
		return nil
	}
	if x.readsBody = c.settlesOnBody(); x.readsBody {
		askPlain(c.r)
	}
	r := c.r
	for outer := range c.earlier.openCalls() {
		if outer.exchange != nil {
			x.delivery = outer.exchange.delivery
		}
	}
	if x.delivery == nil {
		x.delivery, r = &x.own, x.own.start(r, c.repl)
		defer x.own.cancel()
	}
	x.timer = time.AfterFunc(c.gate.timeout, x.wake)

	returned := false
	defer func() {
		x.timer.Stop()
		switch {
		case x.settled.Load():
		case returned:
			x.settle(x.delivery.result(http.StatusOK, err))
		default: // a handler panicked
			x.settle(x.delivery.result(0, nil))
		}
		if x.outcome != budget.Kept && x.delivery == &x.own && !c.gate.Shadow {
			x.barFailover()
		}
	}()
	err = x.serve(x, r, next)
	returned = true
	if !x.released {
		if cutOff := x.delivery.cutOff(); cutOff != nil {
			return cutOff
		}
	}
	return err
}

// WriteHeader drops the status that reverse_proxy writes when the gateway cuts it off.
func (x *exchange) WriteHeader(status int) {
	if status != statusCancelled || x.delivery.cutOff() == nil {
		x.holder.WriteHeader(status)
	}
}

func (x *exchange) wantsBody(status int) bool {
	return x.readsBody && outcomeOf(x.call.gate.api, x.delivery.result(status, nil)) != budget.Refunded
}

func (x *exchange) inspect(status int, body []byte) []byte {
	if x.readsBody {
		x.answer, x.answerErr = x.decode(body)
	}
	x.settle(x.delivery.result(status, nil))
	if body == nil {
		x.timer.Reset(streamAfter)
	}
	return body
}

// streamAfter is how long a response may run before the caller's hanging up is
// watched for again. Most are over by then, and are spared the watch.
const streamAfter = 100 * time.Millisecond

// wake ends a call that has no outcome in time, or ties one that has to its caller.
func (x *exchange) wake() {
	if !x.settled.Load() {
		x.delivery.timeOut()
	} else if x.delivery == &x.own {
		context.AfterFunc(x.caller, x.own.cancel)
	}
}
