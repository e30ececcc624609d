// Package operator answers what an operator asks of the running budgets: the
// admin routes, the commands, the dashboard and the gauges all get their
// figures here. It knows nothing of Caddy.
package operator

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Console shows and steers the budgets of one config. It is safe for concurrent use.
type Console struct {
	budgets []*budget.Budget
	// planned holds the counters of each limit whose keys the config decides.
	planned func() map[*budget.Limit]plan
}

// NewConsole returns the console of budgets, which must not change afterwards.
// Its methods take the store, because a caller holds that for one request only.
func NewConsole(budgets []*budget.Budget) *Console {
	c := &Console{budgets: slices.SortedFunc(slices.Values(budgets), func(a, b *budget.Budget) int {
		return cmp.Compare(a.Name, b.Name)
	})}
	c.planned = sync.OnceValue(c.plan)
	return c
}

// Error is a mistake in what was asked. Its text never repeats a value that may be secret.
type Error struct {
	Status  int
	Message string
}

func (e *Error) Error() string { return e.Message }

func invalid(format string, args ...any) error {
	return &Error{http.StatusBadRequest, fmt.Sprintf(format, args...)}
}

// StatusOf returns the HTTP status that goes with an error of this package.
func StatusOf(err error) int {
	if mistake, ok := errors.AsType[*Error](err); ok {
		return mistake.Status
	}
	switch {
	case errors.Is(err, budget.ErrBadCursor):
		return http.StatusBadRequest
	case errors.Is(err, budget.ErrUnavailable):
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

// unknown explains that name, which may be empty, is none of choices.
func unknown(kind, name string, choices []string) error {
	valid := "the " + kind + "s are " + strings.Join(choices, ", ")
	if len(choices) == 0 {
		valid = "the running config has no " + kind + "s"
	}
	if name == "" {
		return invalid("name a %s; %s", kind, valid)
	}
	return &Error{http.StatusNotFound, fmt.Sprintf("there is no %s %q; %s", kind, budget.Clip(name, 100), valid)}
}

func (c *Console) budget(name string) (*budget.Budget, error) {
	var names []string
	for _, b := range c.budgets {
		if b.Name == name {
			return b, nil
		}
		names = append(names, b.Name)
	}
	return nil, unknown("budget", name, names)
}

// budgetOrAll returns the budget of that name, or all of them for no name.
func (c *Console) budgetOrAll(name string) ([]*budget.Budget, error) {
	if name == "" {
		return c.budgets, nil
	}
	b, err := c.budget(name)
	return []*budget.Budget{b}, err
}

// limitsNamed returns the limits of that name in budgets, or all of them for no name.
func limitsNamed(budgets []*budget.Budget, name string) ([]*budget.Limit, error) {
	var limits []*budget.Limit
	for _, b := range budgets {
		for _, l := range b.Limits {
			if name == "" || l.Name == name {
				limits = append(limits, l)
			}
		}
	}
	if len(limits) == 0 && name != "" {
		return nil, unknownLimit(budgets, name)
	}
	return limits, nil
}

func unknownLimit(budgets []*budget.Budget, name string) error {
	var names []string
	for _, b := range budgets {
		for _, l := range b.Limits {
			if !slices.Contains(names, l.Name) {
				names = append(names, l.Name)
			}
		}
	}
	return unknown("limit", name, names)
}

// counts reports whether a limit has counters: one that caps single requests has none.
func counts(l *budget.Limit) bool { return l.Window.Period() != budget.PerRequest }

// refusing reports whether state has l among the shared limits that are refusing.
func refusing(state budget.State, l *budget.Limit) bool {
	return slices.ContainsFunc(state.Refusing, func(r budget.Refusing) bool { return r.Limit == l.Name })
}

// deadline returns m rounded up to a second, so that waiting until then is enough, and nil for 0.
func deadline(m budget.Micros) *time.Time {
	if m == 0 {
		return nil
	}
	return new(time.Unix(m.Seconds(), 0).UTC())
}
