package operator

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Limits is what is in force in the running process.
type Limits struct {
	Budgets []Budget `json:"budgets"`
	Limits  []Limit  `json:"limits"`
	// StoreError is set while the store is down. Pauses, refusals, set amounts
	// and hashed keys are then missing, and the rest is still true.
	StoreError string `json:"store_error,omitempty"`
}

// Budget is a budget in force.
type Budget struct {
	Budget string   `json:"budget"`
	API    string   `json:"api,omitempty"`
	Source string   `json:"source,omitempty"`
	Sizes  []string `json:"sizes,omitempty"`
	Watch  []string `json:"watch,omitempty"`
	Shadow bool     `json:"shadow"`
	Paused bool     `json:"paused"`
}

// Limit is a limit in force.
type Limit struct {
	Budget string `json:"budget"`
	Limit  string `json:"limit"`
	// Amount is for each key that For does not name.
	Amount   budget.Amount      `json:"amount"`
	Unit     string             `json:"unit,omitempty"`
	Window   string             `json:"window"`
	Timezone string             `json:"timezone,omitempty"`
	By       []budget.Dimension `json:"by"`
	For      []KeyAmount        `json:"for,omitempty"`
	// Set holds the amounts that the operator has set, which win over Amount and For.
	Set      []KeyAmount  `json:"set,omitempty"`
	MaxKeys  int          `json:"max_keys,omitempty"`
	Reveal   bool         `json:"reveal,omitempty"`
	Shadow   bool         `json:"shadow"`
	Refusing bool         `json:"refusing"`
	Terms    budget.Terms `json:"terms,omitzero"`
}

// KeyAmount is the amount that a limit has for one key.
type KeyAmount struct {
	CallerKey
	Amount budget.Amount `json:"amount"`
}

// Limits returns the limits of one budget, or of all for an empty name. It
// answers while the store is down, when it is most needed.
func (c *Console) Limits(ctx context.Context, store budget.Store, name string) (*Limits, error) {
	budgets, err := c.budgetOrAll(name)
	if err != nil {
		return nil, err
	}
	limits := &Limits{Budgets: []Budget{}, Limits: []Limit{}}
	var standings standings
	hasher, down := store.Hasher(ctx)
	if down == nil {
		standings, down = readStandings(ctx, store, budgets)
	}
	if down != nil {
		limits.StoreError = down.Error()
	}
	for _, b := range budgets {
		limits.Budgets = append(limits.Budgets, budgetOf(b, standings.states[b.Name]))
		for _, l := range b.Limits {
			limits.Limits = append(limits.Limits, standings.limitOf(l, hasher))
		}
	}
	return limits, nil
}

func budgetOf(b *budget.Budget, state budgetState) Budget {
	return Budget{Budget: b.Name, API: b.API, Source: b.Source, Sizes: b.Sizes, Watch: b.Watch, Shadow: b.Shadow, Paused: state.paused}
}

// limitOf leaves out hashed keys if there is no hasher.
func (s standings) limitOf(l *budget.Limit, hasher *budget.Hasher) Limit {
	limit := Limit{
		Budget: l.Budget, Limit: l.Name, Amount: l.Amount, Unit: l.Unit, Window: l.Window.String(),
		By: append([]budget.Dimension{}, l.By...), Reveal: l.Reveal, Shadow: l.Shadow, Refusing: s.states[l.Budget].refusing(l), Terms: l.Terms,
	}
	if l.Window.Calendar() {
		limit.Timezone = l.Window.Zone().String()
	}
	if !l.Shared() {
		limit.MaxKeys = l.MaxKeys
	}
	if hasher != nil || !l.Hashed() {
		patterns := l.PatternNames(hasher)
		for _, charge := range l.ForLines(hasher) {
			key := callerKeyOf(l, charge.Key, charge.Revealed)
			key.Name = cmp.Or(patterns[charge.Key], key.Name)
			limit.For = append(limit.For, KeyAmount{key, charge.Amount})
		}
	}
	for _, key := range slices.Sorted(maps.Keys(s.set[l])) {
		limit.Set = append(limit.Set, KeyAmount{callerKeyOf(l, key, ""), s.set[l][key]})
	}
	return limit
}
