package boltstore

import (
	"context"
	"errors"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// The parts of the contract that this store does not have yet.

func (*Store) SetAmount(context.Context, *budget.Charge, *budget.Amount) error {
	return errors.ErrUnsupported
}
func (*Store) SetAmounts(_ context.Context, limits []*budget.Limit) ([]map[string]budget.Amount, error) {
	return make([]map[string]budget.Amount, len(limits)), nil
}
func (*Store) Report(context.Context, budget.ReportQuery) ([]budget.ReportRow, error) {
	return nil, errors.ErrUnsupported
}
func (*Store) Record(context.Context, *budget.Entry) error { return errors.ErrUnsupported }
func (*Store) Confirm(context.Context, *budget.Entry, budget.Details) error {
	return errors.ErrUnsupported
}
func (*Store) Memo(context.Context, string, string) (string, error) { return "", errors.ErrUnsupported }
func (*Store) SwapMemo(context.Context, string, string, string, string, time.Duration) (bool, error) {
	return false, errors.ErrUnsupported
}
func (*reservation) Renew(context.Context) (bool, error) { return false, errors.ErrUnsupported }
func (*reservation) Grow(context.Context, int, budget.Amount) (budget.Amount, error) {
	return 0, errors.ErrUnsupported
}
