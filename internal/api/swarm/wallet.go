package swarm

import (
	"context"
	"net/http"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/api/swarm/reconcile"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// The values of budget.ByBuyer: a caller ordered the purchase at a linked front
// door, or the pool makes it for itself.
const (
	buyerCaller = "caller"
	buyerPool   = "pool"
)

// walletAPI is a Bee node's API.
type walletAPI struct {
	base
	pricer
	shadow bool
	// budgets holds the config's bee budgets that name the same node.
	budgets []*budget.Budget
}

func newWallet(setup api.Setup) (_ api.API, err error) {
	w := &walletAPI{base: base{beeRoutes, buyingProfile()}}
	w.profile.Envelope, w.profile.ReadsResponses, w.profile.Dimensions = beeEnvelope, true, []budget.Dimension{budget.ByBuyer}
	w.profile.DropHeaders = []string{"Gas-Price", "Gas-Limit"} // Bee would pay any fee that they name
	w.pricer, err = newPricer(setup)
	return w, err
}

// Reconciler returns what compares the budget's journal with Bee's own record.
func (w *walletAPI) Reconciler(b *budget.Budget, report func(budget.Event)) budget.Reconciler {
	return reconcile.ForNode(func() []*budget.Budget { return append(slices.Clone(w.budgets), b) }, w.link.node.get, report)
}

var errMovesFunds = forbidden(
	"This route moves the node's funds in a way that no budget covers, so it is closed here. The operator can call it on the node itself.")

// Read implements api.API.
func (w *walletAPI) Read(r api.Request) (api.Order, error) {
	route := w.find(r.Method, r.Path)
	if route.op == opMoveFunds {
		return nil, errMovesFunds
	}
	o, err := route.read(r)
	if err != nil {
		return nil, err
	}
	return &transaction{quote: quote{order: o, pricer: w.pricer}, shadow: w.shadow}, nil
}

// transaction is an order to Bee to buy, top up or dilute a batch.
type transaction struct {
	quote
	shadow bool
	// attempt is nil until the link has been told of the order.
	attempt *attempt
}

func (t *transaction) announce(ctx context.Context) *attempt {
	if t.attempt == nil {
		t.attempt = t.link.announce(ctx, t.order)
	}
	return t.attempt
}

// Learn implements api.Order.
func (t *transaction) Learn(ctx context.Context, needs api.Need) error {
	t.announce(ctx)
	return t.quote.Learn(ctx, needs)
}

// Value implements api.Order.
func (t *transaction) Value(d budget.Dimension) string {
	switch {
	case d != budget.ByBuyer:
		return t.quote.Value(d)
	case t.announce(context.Background()).orderedBy != nil:
		return buyerCaller
	}
	return buyerPool
}

// Review implements api.Order.
func (t *transaction) Review(ctx context.Context, terms api.Terms) (api.Plan, error) {
	plan, err := t.quote.Review(ctx, terms)
	if e := t.announce(ctx).orderedBy; e != nil {
		plan.ID = e.id
	}
	return plan, err
}

// Admitted implements api.Order.
func (t *transaction) Admitted(ctx context.Context, _ string) error {
	t.link.record(t.announce(ctx), fate{outcome: budget.Pending, depth: t.depth, batch: t.batch})
	return nil
}

// Refused implements api.Order.
func (t *transaction) Refused(why *refusal.Refusal) {
	f := fate{outcome: budget.Refunded, why: why}
	if t.shadow && (why == nil || why.Code != refusal.Paused) { // it is sent all the same
		f = fate{outcome: budget.Uncertain}
	}
	t.link.record(t.announce(context.Background()), f)
}

// Follow implements api.Order.
func (*transaction) Follow(api.Response) api.Follow { return api.Follow{Hold: true} }

// Conclude implements api.Order.
func (t *transaction) Conclude(r api.Response, result api.Result) api.Result {
	a, _ := readAnswer(r.Body)
	if r.Status == http.StatusNotImplemented || r.Status == http.StatusServiceUnavailable {
		result.Outcome = budget.Refunded // Bee gives these before it spends
	}
	f := fate{outcome: result.Outcome, depth: t.depth, batch: t.batch}
	switch result.Outcome {
	case budget.Kept:
		result.Details = a.details()
		if f.tx = hexText(a.tx); f.batch == "" {
			f.batch = hexText(a.batch)
		}
	case budget.Refunded:
		f.why = beeRefusal(r.Status, a)
	}
	t.link.record(t.announce(context.Background()), f)
	return result
}

// busyRetry is about how many seconds one of Bee's transactions takes.
const busyRetry = 15

// beeRefusal tells a caller at the front door why Bee did not act.
func beeRefusal(status int, a answer) *refusal.Refusal {
	why := &refusal.Refusal{Status: http.StatusServiceUnavailable, Code: codeBeeRefused}
	says := refusal.Phrase(": ", budget.Clip(string(withoutIDs([]byte(a.message.Text()))), 200))
	switch status {
	case 0:
		why.Message = "This gateway cannot reach its Bee node. Nothing was charged; try again in a minute."
	case http.StatusTooManyRequests:
		why.Status, why.RetryAfter = status, busyRetry
		why.Message = "The Bee node is busy with another purchase" + says + ". Nothing was charged; try again shortly."
	case http.StatusBadRequest, http.StatusNotFound:
		why.Status = status
		fallthrough
	default:
		why.Message = "The Bee node turned this purchase down" + says + ". Nothing was charged."
	}
	return why
}
