package caddymodule

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/issuer"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// keysCall is one request to a KeysHandler.
type keysCall struct {
	call
	keys *KeysHandler
}

// meteredStore counts and times each decision.
type meteredStore struct {
	budget.Store
	meter *meter
}

func (s meteredStore) Reserve(ctx context.Context, r *budget.Request) (budget.Reservation, error) {
	return s.meter.decide(ctx, s.Store, r)
}

// issue takes a request for a key from reading to signing.
func (c *keysCall) issue(w http.ResponseWriter) error {
	body, err := c.holdBody()
	if err != nil {
		return c.invalid(w, err)
	}
	request, err := issuer.ParseRequest(body)
	if err != nil {
		return c.invalid(w, unreadable(http.StatusBadRequest, err))
	}
	if extra, ok := c.r.Context().Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields); ok && c.accessLogged() {
		extra.Set(zap.String("client_version", request.Version))
	}

	now := time.Now()
	order, problem := c.keys.issuer.Review(&request, now)
	defer c.releaseStore()
	down := c.acquireStore()
	switch {
	case down != nil:
		c.meter.unavailable.Inc()
		return c.unavailable(w, order)
	case order == nil:
		c.meter.refuse(c.store, &budget.Request{Budget: c.Name, At: budget.MicrosOf(now)})
		return c.decline(w, problem, nil)
	}

	address, _ := caddyhttp.GetVar(c.r.Context(), caddyhttp.ClientIPVarKey).(string)
	order.Request.ID = c.requestID()
	reservation, err := order.Reserve(c.r.Context(), meteredStore{c.store, c.meter}, address)
	c.request = order.Request
	switch {
	case errors.Is(err, budget.ErrPaused):
		c.logAccess("refused", nil)
		c.keys.metrics.refused(budgetkey.Code(refusal.Paused), false)
		return c.answer(w, errPaused)
	case err != nil:
		return c.unavailable(w, order)
	case reservation == nil:
		c.meter.refuse(c.store, &order.Request)
		refused := order.Request.Refusal()
		return c.decline(w, order.Refusal(refused), refused)
	}

	outcome, spared := "admitted", order.Request.ShadowRefusal()
	if problem == nil && spared != nil {
		problem = order.Refusal(spared)
	}
	if problem != nil {
		outcome = "shadow_refused"
		c.keys.metrics.refused(problem.Code, true)
	}
	c.logAccess(outcome, spared)
	c.keys.metrics.issued(order)
	// Nobody can tell whether a key was received or used, so its charge always stays.
	c.meter.settle(context.WithoutCancel(c.r.Context()), reservation, order.Keep())
	return c.sign(w, order)
}

func (c *keysCall) sign(w http.ResponseWriter, order *issuer.Order) error {
	key, err := order.Sign(time.Now())
	if err != nil {
		return err
	}
	return c.write(w, http.StatusOK, "application/json", key)
}

func (c *keysCall) invalid(w http.ResponseWriter, err error) error {
	c.meter.invalid.Inc()
	c.logAccess("invalid", nil)
	c.keys.metrics.refused(budgetkey.Code(refusal.Unreadable), false)
	return c.answer(w, refusalFor(err))
}

// unavailable answers when the ledger is down. A shadow issues the key uncharged.
func (c *keysCall) unavailable(w http.ResponseWriter, order *issuer.Order) error {
	spared := c.keys.Shadow && order != nil
	c.logAccess("unavailable", nil)
	c.keys.metrics.refused(budgetkey.Code(refusal.Unavailable), spared)
	if spared {
		return c.sign(w, order)
	}
	return c.answer(w, errUnavailable)
}

// decline answers with a problem, which is about the charge refused unless that is nil.
func (c *keysCall) decline(w http.ResponseWriter, problem *budgetkey.Problem, refused *budget.Charge) error {
	c.logAccess("refused", refused)
	c.keys.metrics.refused(problem.Code, false)
	if problem.RetryAfter > 0 {
		w.Header()["Retry-After"] = []string{strconv.FormatInt(problem.RetryAfter, 10)}
	}
	return c.write(w, problem.Status, "application/problem+json", refusal.JSON(problem))
}
