package gateway

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/policy"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// distrusts reports whether the upstream is known to serve false claims of payment.
func (t *ticket) distrusts(ctx context.Context) bool {
	since, err := t.store.Memo(ctx, t.request.Budget, budget.DistrustMemo)
	return since != "" || err != nil
}

// chargeAsFree makes the charges that were waived, for a request that was served
// unpaid. It returns why the response must be withheld, or nil.
func (t *ticket) chargeAsFree(end *policy.Ending) *refusal.Refusal {
	ctx := context.Background()
	if t.claim == api.Pays {
		t.distrust(ctx)
	}
	if len(t.waived) == 0 {
		return nil
	}
	free := &ticket{gateway: t.gateway, reading: t.reading, request: t.request}
	free.request.Charges, free.request.Details = t.waived, nil
	defer free.releaseStore()
	err := free.acquireStore(ctx)
	if err == nil {
		err = free.charge(ctx)
	}
	if err != nil {
		return free.refuse(err).why
	}
	end.Result.Details = nil // the first entry has them, and one purchase must not look like two
	free.settle(end)
	return nil
}

func (t *ticket) distrust(ctx context.Context) {
	name, since := t.request.Budget, time.Now().UTC().Format(time.RFC3339Nano)
	first, err := t.store.SwapMemo(ctx, name, budget.DistrustMemo, "", since, 0)
	if !first && err == nil {
		return
	}
	const message = "the upstream served a request that claimed to pay, without a receipt on a listed network"
	logs.Throttled(zap.ErrorLevel, message+", so such claims count as free requests until resume", zap.String("budget", name)).Log(err)
	t.gateway.Observer.Report(budget.Event{
		Name: budget.EventOutside, Budget: name, Cause: since,
		Text: fmt.Sprintf("In budget %s, %s. Payers now count as free callers. Check the upstream's payment settings, then run: caddy budget resume %[1]s", name, message),
	})
}
