package swarm

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"sync/atomic"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/api/swarm/reconcile"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// poolAPI is swarm_connect's pool, which hands out batches that it has bought before.
type poolAPI struct {
	base
	networks networks
	// free holds the order for each depth that claims no payment. Requests share them.
	free [maxDepth + 1]acquire
	// hidesIDs says that callers get only a share of the stock, so they must not see its ids.
	hidesIDs bool
	// checking lets one check of the pool run at a time. Older pools ignore the
	// signature, and checks that overlap would each buy all that the pool is short of.
	checking atomic.Bool
}

func newPool(setup api.Setup) (_ api.API, err error) {
	p := &poolAPI{base: base{poolRoutes, api.Profile{
		Sizes: sizes, Oversize: oversize, Ceiling: new(budget.Unlimited), MaxRetryAfter: sdkPatience,
		Alternative: new(stampPurchase), Wording: poolWording, Envelope: poolEnvelope, ReadsResponses: true,
	}}}
	for depth := range p.free {
		p.free[depth] = acquire{pool: p, depth: depth}
	}
	p.networks, err = networksOf(setup.Options)
	p.profile.TakesPayments = p.networks != nil
	return p, err
}

// Read implements api.API.
func (p *poolAPI) Read(r api.Request) (api.Order, error) {
	o, err := route{op: opAcquire}.read(r)
	if err != nil {
		return nil, err
	}
	// Without a payment the pool serves a stamp, and does not ask for its price.
	if p.networks.claim(r.Header) == api.Pays {
		return &acquire{pool: p, depth: o.depth, claim: api.Pays}, nil
	}
	return &p.free[o.depth], nil
}

// acquire is an order for a stamp from the pool. It does not change.
type acquire struct {
	api.Defaults
	pool  *poolAPI
	depth int
	claim api.Claim
}

// Cost implements api.Order.
func (*acquire) Cost(string) budget.Amount { return budget.One }

// Value implements api.Order.
func (o *acquire) Value(budget.Dimension) string { return sizeOf(o.depth) }

// Review implements api.Order.
func (o *acquire) Review(context.Context, api.Terms) (api.Plan, error) {
	return api.Plan{Claim: o.claim}, nil
}

// Follow implements api.Order.
func (*acquire) Follow(head api.Response) api.Follow {
	return api.Follow{Hold: succeeded(head.Status) || head.Status == http.StatusServiceUnavailable}
}

var errNoDepth = errors.New(`the body has no whole number in "depth"`)

// Conclude implements api.Order.
func (o *acquire) Conclude(r api.Response, result api.Result) api.Result {
	a, err := readAnswer(r.Body)
	if spentNothing(r, a) {
		result.Outcome = budget.Refunded
	}
	result.Empty = r.Status >= http.StatusInternalServerError
	if result.Outcome != budget.Kept {
		return result
	}
	result.Unpaid = o.claim != api.NoClaim && !o.pool.networks.proves(r.Header)
	result.Details = withDetail(make(budget.Details, 0, 3), reconcile.DetailOperation, operationNames[opAcquire])
	result.Details = withDetail(result.Details, reconcile.DetailBatch, hexText(a.batch))
	depth, known := a.servedDepth()
	if !known {
		if result.Unread = err; err == nil {
			result.Unread = errNoDepth
		}
		return result
	}
	result.Details = withDetail(result.Details, reconcile.DetailDepth, strconv.Itoa(depth))
	if depth > o.depth && sizeOf(depth) != sizeOf(o.depth) {
		result.Size, result.Worth = sizeOf(depth), 1<<min(nominal(depth)-nominal(o.depth), 62)
	}
	return result
}

// servedDepth returns the depth of the batch that the pool handed over.
func (a *answer) servedDepth() (depth int, known bool) {
	if depth, err := strconv.Atoi(string(a.depth)); err == nil {
		return depth, true
	}
	served := order{op: opAcquire}
	known = !a.depth.Null() && served.readDepth(nil, a.depth) == nil
	return served.depth, known
}
