package gateway

import (
	"context"
	"slices"
	"strings"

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

func (d *door) Flag(ctx context.Context, name string) bool {
	var memo string
	err := withStore(ctx, d.gateway.Ledger, func(store budget.Store, _ *budget.Hasher) (err error) {
		memo, err = store.Memo(ctx, d.gateway.Budget.Name, budget.FlagsMemo)
		return err
	})
	return err != nil || slices.Contains(strings.Fields(memo), name)
}

func (d *door) SetFlag(ctx context.Context, name string, set bool) error {
	return withStore(ctx, d.gateway.Ledger, func(store budget.Store, _ *budget.Hasher) error {
		for {
			memo, err := store.Memo(ctx, d.gateway.Budget.Name, budget.FlagsMemo)
			if err != nil {
				return err
			}
			flags := slices.DeleteFunc(strings.Fields(memo), func(flag string) bool { return flag == name })
			if set {
				flags = append(flags, name)
			}
			if swapped, err := store.SwapMemo(ctx, d.gateway.Budget.Name, budget.FlagsMemo, memo, strings.Join(flags, " "), 0); swapped || err != nil {
				return err
			}
		}
	})
}

// quote returns a ticket for an order that comes with no request. Its store is
// to be released.
func (d *door) quote(ctx context.Context, order api.Order) (*ticket, error) {
	t := &ticket{gateway: d.gateway, reading: new(d.gateway.policy.ReadOrder(order))}
	err := t.acquireStore(ctx)
	if t.request.Budget = d.gateway.policy.Name; err == nil {
		t.request.Charges, err = t.reading.Quote(ctx, t.store, t.hasher, t.charges[:0])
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
