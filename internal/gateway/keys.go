package gateway

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/issuer"
	"github.com/caddy-budget/caddy-budget/internal/meter"
	"github.com/caddy-budget/caddy-budget/internal/origin"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Keys is a budget that is handed out as signed keys. It is its own upstream.
type Keys struct {
	account    *Account
	issuer     *issuer.Issuer
	meter      *meter.Keys
	publicKeys []byte
}

// NewKeys returns the gateway for an issuer, whose budget the account belongs to.
func NewKeys(i *issuer.Issuer, account *Account, m *meter.Keys) *Keys {
	return &Keys{account: account, issuer: i, meter: m, publicKeys: refusal.JSON(i.PublicKeys())}
}

// Serve answers every request.
func (k *Keys) Serve(w http.ResponseWriter, r *http.Request) (err error) {
	const methods = "GET, HEAD, POST, OPTIONS"
	b := &requestBody{shared: k.account.Shared, w: w, r: r, limit: issuer.MaxRequestSize}
	defer b.release(false)
	var answer *refusal.Answer
	switch r.Method {
	case http.MethodPost:
		answer, err = k.issue(r, b)
	case http.MethodGet, http.MethodHead:
		answer = jsonAnswer(k.publicKeys)
	case http.MethodOptions:
		answer = preflight(w, r, methods)
	default:
		w.Header().Set("Allow", methods)
		answer = k.invalid(r, refusal.Invalid(http.StatusMethodNotAllowed, errors.New("a key is asked for with POST")))
	}
	if err == nil {
		b.answer(w, answer, readerOf(r, origin.Origin{}, false))
	}
	return err
}

// countedStore is a store whose decisions go through an account.
type countedStore struct {
	budget.Store
	account *Account
}

func (s countedStore) Reserve(ctx context.Context, r *budget.Request) (budget.Reservation, error) {
	return s.account.reserve(ctx, s.Store, r)
}

// issue takes a request for a key from reading to signing.
func (k *Keys) issue(r *http.Request, b *requestBody) (*refusal.Answer, error) {
	a, now := k.account, time.Now()
	data, err := b.Bytes()
	var request budgetkey.Request
	if err == nil {
		request, err = issuer.ParseRequest(data)
	}
	if err != nil {
		return k.invalid(r, refusal.Invalid(http.StatusBadRequest, err)), nil
	}
	if log := a.Host.AccessLog(r); log != nil {
		log.Text("client_version", request.Version)
	}

	order, problem := k.issuer.Review(&request, now)
	var answer *refusal.Answer
	down := withStore(r.Context(), a.Ledger, func(store budget.Store, _ *budget.Hasher) error {
		if order == nil {
			unjudged := &budget.Request{Budget: a.Budget.Name, At: budget.MicrosOf(now)}
			a.refused(store, unjudged)
			answer = k.refuse(r, problem, unjudged)
		} else {
			answer, err = k.charge(r, store, order, problem)
		}
		return nil
	})
	if down != nil {
		a.failed(down)
		return k.unavailable(r, order)
	}
	return answer, err
}

// charge reserves an order and signs its key. A problem is one that only shadow has let pass.
func (k *Keys) charge(r *http.Request, store budget.Store, order *issuer.Order, problem *budgetkey.Problem) (*refusal.Answer, error) {
	a, request := k.account, &order.Request
	request.ID = a.requestID(r)
	reservation, err := order.Reserve(r.Context(), countedStore{store, a}, a.Host.Address(r))
	switch {
	case errors.Is(err, budget.ErrPaused):
		a.logAccess(r, "refused", request, nil)
		k.meter.Refused(budgetkey.Code(refusal.Paused), false)
		return render(r, refusal.ErrPaused), nil
	case err != nil:
		return k.unavailable(r, order)
	case reservation == nil:
		a.refused(store, request)
		return k.refuse(r, order.Refusal(request.Refusal()), request), nil
	}

	outcome, spared := "admitted", request.ShadowRefusal()
	if problem == nil && spared != nil {
		problem = order.Refusal(spared)
	}
	if problem != nil {
		outcome = "shadow_refused"
		k.meter.Refused(problem.Code, true)
	}
	a.logAccess(r, outcome, request, spared)
	k.meter.Issued(order)
	// Nobody can tell whether a key was received or used, so its charge always stays.
	a.settle(reservation, request, order.Keep(), false)
	return sign(order)
}

func sign(order *issuer.Order) (*refusal.Answer, error) {
	key, err := order.Sign(time.Now())
	return jsonAnswer(key), err
}

func render(r *http.Request, why *refusal.Refusal) *refusal.Answer {
	return new(why.Render(refusal.Negotiate(r.Header["Accept"]), refusal.Problem))
}

func (k *Keys) invalid(r *http.Request, why *refusal.Refusal) *refusal.Answer {
	k.account.Meter.Invalid()
	k.account.logAccess(r, "invalid", new(budget.Request), nil)
	k.meter.Refused(budgetkey.Code(refusal.Unreadable), false)
	return render(r, why)
}

// unavailable answers when the ledger is down. A budget in shadow issues the key uncharged.
func (k *Keys) unavailable(r *http.Request, order *issuer.Order) (*refusal.Answer, error) {
	spared := k.account.Budget.Shadow && order != nil
	k.account.logAccess(r, "unavailable", new(budget.Request), nil)
	if k.meter.Refused(budgetkey.Code(refusal.Unavailable), spared); spared {
		return sign(order)
	}
	return render(r, refusal.ErrUnavailable), nil
}

func (k *Keys) refuse(r *http.Request, problem *budgetkey.Problem, request *budget.Request) *refusal.Answer {
	k.account.logAccess(r, "refused", request, request.Refusal())
	k.meter.Refused(problem.Code, false)
	answer := &refusal.Answer{Status: problem.Status, ContentType: "application/problem+json", Body: refusal.JSON(problem)}
	if problem.RetryAfter > 0 {
		answer.RetryAfter = strconv.FormatInt(problem.RetryAfter, 10)
	}
	return answer
}
