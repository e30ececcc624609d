package operator

import (
	"cmp"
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

// Change is a counter after an operator has changed it.
type Change struct {
	Action budget.Action `json:"action"`
	Counter
	// Granted is 0 if the grant was Repeated: one with the same id came before.
	Granted  *budget.Amount `json:"granted,omitempty"`
	Repeated bool           `json:"repeated,omitempty"`
	Cleared  *budget.Amount `json:"cleared,omitempty"`
	// Freed says that a reset freed every key of a limit that a repair had left used up.
	Freed bool `json:"freed,omitempty"`
}

// maxGrantID bounds the text that the ledger keeps for each grant.
const maxGrantID = 255

// Grant gives a counter more room, for as long as a charge made now would count.
// It does so once for each id that is not empty.
func (c *Console) Grant(ctx context.Context, store budget.Store, t Target, amountText, id string) (*Change, error) {
	charge, err := c.find(ctx, store, t, (*budget.Limit).NeedUse)
	if err != nil {
		return nil, err
	}
	amount, err := parseAmount(cmp.Or(amountText, "0"), charge.Limit.Unit)
	switch {
	case err != nil:
		return nil, err
	case amount == 0 || amount == budget.Unlimited:
		return nil, invalid("a grant needs an amount above 0, like 5 or 0.5, and not negative or unlimited")
	case len(id) > maxGrantID:
		return nil, invalid("the id is longer than %d bytes", maxGrantID)
	}
	before, err := peek(ctx, store, charge)
	if err != nil {
		return nil, err
	}
	if before.Key == charge.Key && before.Amount == budget.Unlimited {
		return nil, invalid("limit %s is unlimited for this key, so there is nothing to grant", t.Limit)
	}
	charge.Cost = amount
	granted, err := store.Grant(ctx, &charge, id)
	if err != nil {
		return nil, err
	}
	if !granted {
		amount = 0
	}
	change := changeOf(budget.ActionGrant, &charge)
	change.Granted, change.Repeated, change.Set = &amount, !granted, counterOfCharge(&before).Set
	return change, nil
}

// Reset clears a counter's use, and keeps its grants. Without a key, it frees
// all keys of a limit that a repair has left used up, and clears no use.
func (c *Console) Reset(ctx context.Context, store budget.Store, t Target) (*Change, error) {
	if l := c.limit(t.Budget, t.Limit); l != nil && t.Key == "" && hasKeys(l) {
		state, err := readState(ctx, store, c.byName[t.Budget])
		if err != nil {
			return nil, err
		}
		if state.lost[l] {
			charge := budget.Charge{Limit: l, Amount: l.Amount}
			err := store.Reset(ctx, &charge)
			return &Change{Action: budget.ActionReset, Counter: counterOfCharge(&charge), Freed: true}, err
		}
	}
	charge, err := c.find(ctx, store, t, (*budget.Limit).NeedUse)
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
	change := changeOf(budget.ActionReset, &charge)
	change.Cleared, change.Set = &before.Standing.Used, counterOfCharge(&before).Set
	return change, nil
}

// Set gives a counter an amount that wins over the config's.
func (c *Console) Set(ctx context.Context, store budget.Store, t Target, amountText string) (*Change, error) {
	charge, err := c.find(ctx, store, t, (*budget.Limit).NeedCounters)
	if err != nil {
		return nil, err
	}
	if amountText == "" {
		return nil, invalid("set needs an amount, like 5, 0 or unlimited; to return to the config's, use unset or the amount null")
	}
	amount, err := parseAmount(amountText, charge.Limit.Unit)
	if err == nil {
		err = store.SetAmount(ctx, &charge, &amount)
	}
	if err != nil {
		return nil, err
	}
	charge.SetAmount(amount)
	return changeOf(budget.ActionSet, &charge), nil
}

// Unset returns a counter to the config's amount.
func (c *Console) Unset(ctx context.Context, store budget.Store, t Target) (*Change, error) {
	charge, err := c.find(ctx, store, t, (*budget.Limit).NeedCounters)
	if err == nil {
		err = store.SetAmount(ctx, &charge, nil)
	}
	if err != nil {
		return nil, err
	}
	return changeOf(budget.ActionUnset, &charge), nil
}

func changeOf(action budget.Action, charge *budget.Charge) *Change {
	return &Change{Action: action, Counter: counterOfCharge(charge)}
}

// peek returns the charge as the store judges it now.
func peek(ctx context.Context, store budget.Store, charge budget.Charge) (budget.Charge, error) {
	r := budget.Request{Budget: charge.Limit.Budget, Charges: []budget.Charge{charge}}
	err := store.Peek(ctx, &r, budget.Current)
	return r.Charges[0], err
}

// find returns a charge of nothing to a counter, if its limit has what a change needs.
func (c *Console) find(ctx context.Context, store budget.Store, t Target, need func(*budget.Limit) error) (budget.Charge, error) {
	b, err := c.budget(t.Budget)
	if err != nil {
		return budget.Charge{}, err
	}
	l := b.Limit(t.Limit)
	if l == nil {
		return budget.Charge{}, unknownLimit([]*budget.Budget{b}, t.Limit)
	}
	if err := need(l); err != nil {
		return budget.Charge{}, invalid("%v", err)
	}
	return parseKey(ctx, store, b, l, t.Key)
}

// parseKey returns a charge of nothing to the counter that an operator means by text.
func parseKey(ctx context.Context, store budget.Store, b *budget.Budget, l *budget.Limit, text string) (budget.Charge, error) {
	hasher, err := store.Hasher(ctx)
	if err != nil {
		return budget.Charge{}, err
	}
	charge, err := b.ParseKey(hasher, l, text)
	if err != nil {
		return budget.Charge{}, invalid("%v", err)
	}
	err = charge.RecallAmount(ctx, store, hasher)
	return charge, err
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
	names, err := each(budgets, func(b *budget.Budget) (string, error) {
		err := store.SetPaused(ctx, b.Name, paused)
		if err == nil && !paused {
			err = errors.Join(clearMemo(ctx, store, b.Name, budget.DistrustMemo), clearMemo(ctx, store, b.Name, budget.FlagsMemo))
		}
		return b.Name, err
	})
	return &Pause{Budgets: names, Paused: paused}, err
}

// clearMemo lets a budget forget something that it holds against its upstream.
func clearMemo(ctx context.Context, store budget.Store, name, memoName string) error {
	memo, err := store.Memo(ctx, name, memoName)
	if err == nil && memo != "" {
		// If the memo has just changed, the upstream has done it again, and that stands.
		_, err = store.SwapMemo(ctx, name, memoName, memo, "", 0)
	}
	return err
}

// Backup writes a consistent copy of the ledger.
func Backup(ctx context.Context, store budget.Store, w io.Writer) error {
	err := store.Backup(ctx, w)
	if errors.Is(err, errors.ErrUnsupported) {
		return &Error{http.StatusNotImplemented, "this store has no ledger file; back up its server with the server's own tools"}
	}
	return err
}
