package caddymodule

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// barFailover keeps a request that has failed, and whose charge is settled, from
// being sent again by handle_errors or intercept, which run after the budget.
// They may send it if they charge it anew, and may fetch an error page.
func (x *exchange) barFailover() {
	c := x.call
	ctx, cancel := context.WithCancelCause(c.r.Context())
	original, _ := ctx.Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	method, path := c.r.Method, c.r.URL.Path
	spends := func() bool {
		if c.r.Method == method && c.r.URL.Path == path || c.r.Method == original.Method && c.r.URL.Path == original.URL.Path {
			return true
		}
		return c.gate.router.Route(c.r.Method, c.r.URL.Path).Op.Spends()
	}
	barred := fmt.Errorf("budget %s stopped a failed request from being sent again uncharged; "+
		"put the same budget in the handle_errors or intercept block that sends it", c.Name)
	trace := &httptrace.ClientTrace{
		GetConn: func(string) {
			if spends() && !lastVisit(c.r).inside(c.Name) {
				cancel(barred)
				throttleFor("failover", c.Name).log(zap.ErrorLevel, barred.Error(),
					func() []zap.Field {
						return []zap.Field{zap.String("budget", c.Name), zap.String("path", budget.Clip(path, 256))}
					})
			}
		},
		GotConn: func(info httptrace.GotConnInfo) {
			if errors.Is(context.Cause(ctx), barred) {
				spoil(info)
			}
		},
	}
	// Those handlers use the request that this one was given, so it is changed in place.
	body := &x.delivery.body
	body.mu.Lock()
	defer body.mu.Unlock()
	*c.r = *c.r.WithContext(httptrace.WithClientTrace(ctx, trace))
}
