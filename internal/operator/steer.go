package operator

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Target names one counter. Key is plain values, or a key as it is shown.
type Target struct {
	Budget, Limit, Key string
}

// Change is a counter after a grant or a reset.
type Change struct {
	Counter
	Granted *budget.Amount `json:"granted,omitempty"`
	Cleared *budget.Amount `json:"cleared,omitempty"`
}

// Grant gives a counter more room, until its calendar window resets or for one
// length of a rolling one.
func (c *Console) Grant(ctx context.Context, store budget.Store, t Target, amount budget.Amount) (*Change, error) {
	charge, err := c.find(ctx, store, t)
	switch {
	case err != nil:
		return nil, err
	case amount == 0 || amount == budget.Unlimited:
		return nil, invalid("a grant needs an amount above 0 that is not unlimited, like 5 or 0.5")
	case charge.Amount == budget.Unlimited:
		return nil, invalid("limit %s is unlimited for this key, so there is nothing to grant", t.Limit)
	}
	charge.Cost = amount
	if _, err := store.Grant(ctx, &charge, ""); err != nil {
		return nil, err
	}
	return &Change{Counter: counterOfCharge(&charge), Granted: &amount}, nil
}

// Reset clears a counter's use, and keeps its grants.
func (c *Console) Reset(ctx context.Context, store budget.Store, t Target) (*Change, error) {
	charge, err := c.find(ctx, store, t)
	if err != nil {
		return nil, err
	}
	// A mistyped secret is a valid key too. Only "cleared 0" gives it away.
	before, err := peek(ctx, store, charge)
	if err != nil {
		return nil, err
	}
	if before.Key != charge.Key {
		return nil, invalid("limit %s is at max_keys, so this key shares the counter %s; name that one to reset it", t.Limit, before.Key)
	}
	if err := store.Reset(ctx, &charge); err != nil {
		return nil, err
	}
	return &Change{Counter: counterOfCharge(&charge), Cleared: &before.Used}, nil
}

func (c *Console) find(ctx context.Context, store budget.Store, t Target) (budget.Charge, error) {
	b, err := c.budget(t.Budget)
	if err != nil {
		return budget.Charge{}, err
	}
	l := b.Limit(t.Limit)
	if l == nil {
		return budget.Charge{}, unknownLimit([]*budget.Budget{b}, t.Limit)
	}
	if !counts(l) {
		return budget.Charge{}, invalid("limit %s caps each request and has no counter; change its amount in the config", l.Name)
	}
	hasher, err := store.Hasher(ctx)
	if err != nil {
		return budget.Charge{}, err
	}
	charge, err := b.ParseKey(hasher, l, t.Key)
	if err != nil {
		return budget.Charge{}, invalid("%v", err)
	}
	return charge, nil
}

// Pause says which budgets were paused or resumed.
type Pause struct {
	Budgets []string `json:"budgets"`
	Paused  bool     `json:"paused"`
}

// SetPaused stops or resumes the spending of the named budget, or of all. An
// empty name never means all, because an unset variable leaves one.
func (c *Console) SetPaused(ctx context.Context, store budget.Store, name string, all, paused bool) (*Pause, error) {
	budgets := c.budgets
	if all && name != "" {
		return nil, invalid("give either a budget or all, not both")
	}
	if !all || len(budgets) == 0 {
		b, err := c.budget(name)
		if err != nil {
			return nil, err
		}
		budgets = []*budget.Budget{b}
	}
	pause := &Pause{Budgets: []string{}, Paused: paused}
	for _, b := range budgets {
		if err := store.SetPaused(ctx, b.Name, paused); err != nil {
			return nil, err
		}
		pause.Budgets = append(pause.Budgets, b.Name)
	}
	return pause, nil
}

// Backup writes a consistent copy of the ledger.
func Backup(ctx context.Context, store budget.Store, w io.Writer) error {
	err := store.Backup(ctx, w)
	if errors.Is(err, errors.ErrUnsupported) {
		return &Error{http.StatusNotImplemented, "this store has no ledger file; back up its server with the server's own tools"}
	}
	return err
}
