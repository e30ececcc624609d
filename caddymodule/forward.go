package caddymodule

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// exchange is a charged request on its way to the upstream and back. It settles
// the charge before the caller sees the response.
type exchange struct {
	holder
	call        *call
	reservation budget.Reservation // nil once settled

	// delivery is own, or that of a budget further out.
	delivery *delivery
	own      delivery
	timer    *time.Timer
	// unlink undoes the link that lets the caller's hanging up end a response.
	unlink func() bool

	readsBody bool
	answer    []byte // the response's body, decoded, or nil with answerErr
	answerErr error
	parsed    strictjson.Value
}

// forward passes a charged request on, and settles it whatever happens.
func (c *call) forward(w http.ResponseWriter, reservation budget.Reservation, next caddyhttp.Handler) (err error) {
	x := &exchange{call: c, reservation: reservation}
	x.ResponseWriter, x.inspector, x.limit = w, x, c.gate.maxBody
	c.exchange = x
	if c.r.Context().Err() != nil { // the caller left while the charge was being written
		x.settle(result{})
		w.WriteHeader(statusCancelled)
		return nil
	}
	if x.readsBody = c.settlesOnBody(); x.readsBody {
		askPlain(c.r)
	}
	r := c.r
	for outer := c.earlier; outer != nil && x.delivery == nil; outer = outer.earlier {
		if !outer.ended && outer.exchange != nil {
			x.delivery = outer.exchange.delivery
		}
	}
	if x.delivery == nil {
		x.delivery, r = &x.own, x.own.start(r, c.repl)
		defer x.own.cancel()
	}
	x.timer = time.AfterFunc(c.gate.timeout, x.delivery.timeOut)

	returned := false
	defer func() {
		switch {
		case x.unlink != nil:
			x.unlink()
		case x.reservation == nil:
		case returned:
			x.settle(x.delivery.result(http.StatusOK, err))
		default: // a handler panicked
			x.settle(x.delivery.result(0, nil))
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
	if body == nil && x.delivery == &x.own {
		// The outcome is known, so from here on a caller who hangs up ends the response.
		x.unlink = context.AfterFunc(x.call.r.Context(), x.own.cancel)
	}
	return body
}

// announce tells the caller where it stands.
func (x *exchange) announce() {
	if quota := refusal.QuotaOf(&x.call.request); quota.Policy != "" {
		quota.AddTo(x.Header())
		if x.call.r.Header["Origin"] != nil {
			refusal.Expose(x.Header())
		}
	}
}
