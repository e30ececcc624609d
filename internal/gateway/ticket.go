package gateway

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// ticket is a request's charge, from its quote until it is settled.
type ticket struct {
	gateway *Gateway
	reading *policy.Reading
	accept  []string     // the caller's header
	store   budget.Store // nil once released
	hasher  *budget.Hasher

	request budget.Request
	charges [4]budget.Charge // room for most requests
	// waived holds the charges that the request skips on the strength of its claim.
	waived []budget.Charge
	claim  api.Claim
	// stillReferred says that the store may go on using the request.
	stillReferred bool

	// mu guards what follows, and the request once it is reserved: a timer and the
	// upstream's transport use them too.
	mu sync.Mutex
	// reservation is nil unless the request is charged and not yet settled.
	reservation budget.Reservation
	reservedAt  time.Duration // by uptime
	// delivered says that the upstream has, or is about to have, the whole request.
	delivered bool
	bytes     int64
}

// errNoRoom says that a limit refuses the ticket's request, whose charges say why.
var errNoRoom = errors.New("a limit has no room")

// admit reads, quotes and reserves a request, unless it has failed already. It
// returns nil if the request may go on, which in shadow it may also uncharged.
func (v *Visit) admit(effect api.Effect, err error) *refused {
	v.judged = true
	t, order := &v.open.ticket, &v.open.reading.Order
	if err == nil && effect == api.Closed {
		err = t.reading.Finish()
	} else if err == nil {
		err = t.reserve(&v.open.body)
	}
	if err != nil {
		r := t.refuse(err)
		if t.releaseStore(); *order != nil {
			(*order).Refused(r.why)
		}
		if t.gateway.policy.Shadow && r.why.Code != refusal.Paused {
			return nil
		}
		return r
	}
	if *order == nil {
		return nil
	}
	if err := (*order).Admitted(t.reading.Request.Context(), t.request.ID); err != nil && !t.gateway.policy.Shadow {
		t.settle(&policy.Ending{Result: t.conclude(api.Response{})})
		return t.render(refusal.Invalid(http.StatusBadRequest, err))
	}
	return nil
}

// reserve charges the request. An error is errNoRoom, a refusal, or a clause that
// tells the caller why the request cannot be read.
func (t *ticket) reserve(b *requestBody) (err error) {
	g, p, r := t.gateway, t.gateway.policy, t.reading
	ctx := r.Request.Context()
	if err := t.acquireStore(ctx); err != nil {
		return err
	}
	t.request = budget.Request{Budget: p.Name, Origin: r.Origin.String()}
	if !p.Shadow && b.pending() && b.mayBeLarge() {
		t.request.Charges = r.QuoteHead(t.hasher, t.charges[:0])
		if err := t.checkRoom(ctx, budget.Recent); err != nil {
			return err
		}
	}
	// An API's price must be looked up after the wait for the body, or it may be old.
	if p.Upstream != nil && !p.Shadow {
		if err := r.Finish(); err != nil {
			return err
		}
		if err := b.await(false); err != nil {
			return err
		}
	}
	if t.request.Charges, err = r.Quote(ctx, t.store, t.hasher, t.charges[:0]); err != nil {
		return err
	}
	t.request.Size = r.Size
	if !p.Shadow && b.pending() && (b.mayBeLarge() || !g.roomy.Load()) {
		if err := t.checkRoom(ctx, budget.Recent); err != nil {
			return err
		}
	}
	if !p.Shadow && slices.ContainsFunc(t.request.Charges, func(c budget.Charge) bool { return !p.Rule(c.Limit).Metered }) {
		if err := b.await(true); err != nil {
			return err
		}
	}
	if err := t.review(ctx, b); err != nil {
		return err
	}
	if !r.KeepsBody() {
		b.unpin()
	}
	if t.request.ID == "" {
		t.request.ID = g.requestID(r.Request)
	}
	return t.charge(ctx)
}

func (t *ticket) acquireStore(ctx context.Context) (err error) {
	if t.store, err = t.gateway.Ledger.Acquire(); err == nil {
		t.hasher, err = t.store.Hasher(ctx)
	}
	if err != nil {
		t.gateway.failed(err)
		return refusal.ErrUnavailable
	}
	return nil
}

func (t *ticket) releaseStore() {
	if t.store != nil {
		t.store = nil
		t.gateway.Ledger.Release()
	}
}

// checkRoom refuses early what the store is sure to refuse. If the store cannot
// say, the request goes on to be judged in the usual way.
func (t *ticket) checkRoom(ctx context.Context, freshness budget.Freshness) error {
	if state, err := t.store.State(ctx, t.request.Budget); err == nil && state.Paused {
		t.gateway.refused(t.store, &budget.Request{Budget: t.request.Budget, Origin: t.request.Origin, At: budget.MicrosOf(time.Now())})
		return refusal.ErrPaused
	}
	if len(t.request.Charges) > 0 && t.store.Peek(ctx, &t.request, freshness) == nil && t.request.Refusal() != nil {
		return errNoRoom
	}
	return nil
}

// review gives the API its last word, and follows its plan.
func (t *ticket) review(ctx context.Context, b *requestBody) error {
	p, order := t.gateway.policy, t.reading.Order
	if order == nil {
		return nil
	}
	tooCostly := slices.ContainsFunc(t.request.Charges, func(c budget.Charge) bool { return c.Cost == budget.TooMuch && !c.Limit.Shadow })
	plan, err := order.Review(ctx, api.Terms{TooCostly: tooCostly, Shadow: p.Shadow})
	if err != nil {
		return err
	}
	if t.request.ID, t.request.Details = plan.ID, plan.Details; plan.Body != nil && !p.Shadow {
		b.replace(plan.Body)
	}
	if t.claim = plan.Claim; t.claim == api.Pays && t.distrusts(ctx) {
		t.claim = api.NoClaim
	}
	if t.claim != api.NoClaim {
		t.request.Charges, t.waived = p.SplitFreeOnly(t.request.Charges)
	}
	return nil
}

// charge puts the ticket's request to the store.
func (t *ticket) charge(ctx context.Context) (err error) {
	g := t.gateway
	t.reservedAt = uptime()
	t.reservation, err = g.reserve(ctx, t.store, &t.request)
	roomy := t.reservation != nil && !slices.ContainsFunc(t.request.Charges, func(c budget.Charge) bool {
		return c.Standing.Remaining() < c.Cost && !c.Limit.Shadow
	})
	if g.roomy.Load() != roomy {
		g.roomy.Store(roomy)
	}
	switch {
	case errors.Is(err, budget.ErrPaused):
		return refusal.ErrPaused
	case err != nil:
		t.stillReferred = true
		return refusal.ErrUnavailable
	case t.reservation == nil:
		return errNoRoom
	}
	return nil
}

// prepare changes the headers of a charged request for the upstream.
func (t *ticket) prepare(header http.Header) {
	p := t.gateway.policy
	if t.reservation == nil || p.Shadow {
		return
	}
	for _, name := range p.Profile.DropHeaders {
		delete(header, name)
	}
	if p.Profile.ReadsResponses || p.SettlesOnBody(t.request.Charges) {
		askPlain(header)
	}
}

// askPlain asks the upstream not to compress a response that must be read.
func askPlain(header http.Header) {
	if header["Accept-Encoding"] != nil {
		header["Accept-Encoding"] = []string{"identity"}
	}
}

// conclude asks the API how the order ended.
func (t *ticket) conclude(response api.Response) api.Result {
	result := api.Result{Outcome: policy.UsualOutcome(response)}
	if order := t.reading.Order; order != nil {
		result = order.Conclude(response, result)
	}
	if result.Unpaid && t.claim != api.NoClaim {
		if why := t.chargeAsFree(&policy.Ending{Response: response, Result: result}); why != nil && !t.gateway.policy.Shadow {
			result.Instead = why
		}
	}
	return result
}

// settle books what each charge comes to in the end.
func (t *ticket) settle(end *policy.Ending) budget.Outcome {
	t.mu.Lock()
	defer t.mu.Unlock()
	end.Bytes = t.bytes
	s := t.reading.Settle(t.request.Charges, t.hasher, end)
	t.stillReferred = !t.gateway.settle(t.reservation, &t.request, s, end.Unanswered)
	t.reservation = nil
	t.releaseStore()
	if r := t.reading.Request; r == nil {
		return s.Outcome
	} else if shadow := t.request.ShadowRefusal(); shadow != nil {
		t.gateway.logAccess(r, "shadow_refused", &t.request, shadow)
	} else {
		t.gateway.logAccess(r, string(s.Outcome), &t.request, nil)
	}
	return s.Outcome
}
