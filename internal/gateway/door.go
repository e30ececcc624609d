package gateway

import (
	"context"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Door returns the budget as an API sees it, given the addresses of its servers.
func (g *Gateway) Door(listens []string) api.Door { return &door{gateway: g, listens: listens} }

type door struct {
	gateway *Gateway
	listens []string
}

func (d *door) Budget() *budget.Budget    { return d.gateway.Budget }
func (d *door) API() api.API              { return d.gateway.policy.Upstream }
func (d *door) Fleet() bool               { return d.gateway.Fleet }
func (d *door) Listens() []string         { return d.listens }
func (d *door) Report(event budget.Event) { d.gateway.Observer.Report(event) }

// quote returns a ticket for an order that comes with no request. Its store is
// to be released.
func (d *door) quote(ctx context.Context, order api.Order) (*ticket, error) {
	t := &ticket{gateway: d.gateway, reading: new(d.gateway.policy.ReadOrder(order))}
	err := t.acquireStore(ctx)
	if t.request.Budget = d.gateway.policy.Name; err == nil {
		t.request.Charges, err = t.reading.Quote(ctx, t.hasher, t.charges[:0])
		t.request.Size = t.reading.Size
	}
	return t, err
}

// refuse returns the refusal that an error stands for, which in shadow is only a pause.
func (d *door) refuse(t *ticket, err error) *refusal.Refusal {
	if why := t.refuse(err).why; !d.gateway.policy.Shadow || why.Code == refusal.Paused {
		return why
	}
	return nil
}

func (d *door) Check(ctx context.Context, order api.Order) *refusal.Refusal {
	t, err := d.quote(ctx, order)
	defer t.releaseStore()
	if err == nil {
		err = t.checkRoom(ctx, budget.Current)
	}
	if err != nil {
		return d.refuse(t, err)
	}
	return nil
}

func (d *door) Charge(ctx context.Context, order api.Order, id string) (func(api.Response), *refusal.Refusal) {
	t, err := d.quote(ctx, order)
	if err == nil {
		var plan api.Plan
		plan, err = order.Review(ctx, api.Terms{Shadow: d.gateway.policy.Shadow})
		t.request.ID, t.request.Details = id, plan.Details
	}
	if err == nil {
		err = t.charge(ctx)
	}
	if err != nil {
		defer t.releaseStore()
		return func(api.Response) {}, d.refuse(t, err)
	}
	return func(response api.Response) {
		t.settle(&policy.Ending{Response: response, Result: t.conclude(response)})
	}, nil
}
