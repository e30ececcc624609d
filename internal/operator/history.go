package operator

import (
	"context"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Hour is what happened to one limit in one hour. With an empty Limit it is
// about the whole budget, and Spent counts requests.
type Hour struct {
	Hour          time.Time     `json:"hour"`
	Budget        string        `json:"budget"`
	Limit         string        `json:"limit"`
	Spent         budget.Amount `json:"spent"`
	Unit          string        `json:"unit,omitempty"`
	Refused       int64         `json:"refused"`
	ShadowRefused int64         `json:"shadow_refused"`
}

// History is the hours in which something happened, the earliest first.
type History struct {
	Hours []Hour `json:"hours"`
}

// History returns the hours of one budget, which may have left the config, or
// of all for an empty name.
func (c *Console) History(ctx context.Context, store budget.Store, name string, since budget.Micros) (*History, error) {
	hours, err := store.History(ctx, name, since)
	if err != nil {
		return nil, err
	}
	if _, err := c.budgetOrAll(name); err != nil && len(hours) == 0 {
		return nil, err
	}
	history := &History{Hours: make([]Hour, len(hours))}
	for i, h := range hours {
		history.Hours[i] = Hour{
			Hour: h.Start.Time(), Budget: h.Budget, Limit: h.Limit, Spent: h.Spent, Refused: h.Refused, ShadowRefused: h.ShadowRefused,
		}
		if l := c.limit(h.Budget, h.Limit); l != nil {
			history.Hours[i].Unit = l.Unit
		}
	}
	return history, nil
}
