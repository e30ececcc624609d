// Package operator answers what an operator asks of the running budgets: the
// admin routes, the commands, the dashboard and the gauges all get their
// figures here. It knows nothing of Caddy.
package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/meter"
	"github.com/caddy-budget/caddy-budget/internal/notify"
)

// Console shows and steers the budgets of one config. It is safe for concurrent use.
type Console struct {
	options Options
	budgets []*budget.Budget
	byName  map[string]*budget.Budget
	// planned holds the counters of each limit whose keys the config decides.
	planned func() map[*budget.Limit]plan
	outside map[*budget.Budget]*outsideLog
}

// Options is what a console needs beside the budgets and the store.
type Options struct {
	Now func() time.Time
	// Retain is how long the ledger keeps its records.
	Retain time.Duration
	// Activity returns what this process has seen of a budget.
	Activity func(budgetName string) *meter.Activity
	// Notify sends a trial to each webhook. It fails if there is none.
	Notify func(context.Context) ([]notify.Trial, error)
}

// NewConsole returns the console of budgets, which must not change afterwards.
// Its methods take the store, because a caller holds that for one request only.
func NewConsole(budgets []*budget.Budget, options Options) *Console {
	c := &Console{options: options, byName: map[string]*budget.Budget{}, outside: map[*budget.Budget]*outsideLog{}}
	c.budgets = slices.SortedFunc(slices.Values(budgets), func(a, b *budget.Budget) int { return cmp.Compare(a.Name, b.Name) })
	for _, b := range budgets {
		if c.byName[b.Name] = b; b.Reconcile != nil {
			c.outside[b] = new(outsideLog)
		}
	}
	c.planned = sync.OnceValue(c.plan)
	return c
}

// each calls ask for all items at once, and returns the results in order. A store
// may be far away, and then calls in turn would add up their round trips.
func each[T, R any](items []T, ask func(T) (R, error)) ([]R, error) {
	results := make([]R, len(items))
	var group errgroup.Group
	for i, item := range items {
		group.Go(func() (err error) {
			results[i], err = ask(item)
			return err
		})
	}
	return results, group.Wait()
}

// together runs steps at once, and returns the first error.
func together(steps ...func() error) error {
	var group errgroup.Group
	for _, step := range steps {
		group.Go(step)
	}
	return group.Wait()
}

func first[T any](items []T, n int) []T { return items[:min(len(items), n)] }

// where returns the items that pass a test.
func where[T any](items []T, test func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !test(item) })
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
	if b := c.byName[name]; b != nil {
		return b, nil
	}
	return nil, unknown("budget", name, slices.Sorted(maps.Keys(c.byName)))
}

// limit returns the limit in force under these names, or nil.
func (c *Console) limit(budgetName, name string) *budget.Limit {
	if b := c.byName[budgetName]; b != nil {
		return b.Limit(name)
	}
	return nil
}

// limits returns the limits of that name in the budget of that name. An empty name selects all.
func (c *Console) limits(budgetName, name string) ([]*budget.Limit, error) {
	budgets, err := c.budgetOrAll(budgetName)
	if err != nil {
		return nil, err
	}
	limits := where(limitsOf(budgets), func(l *budget.Limit) bool { return name == "" || l.Name == name })
	if len(limits) == 0 && name != "" {
		return nil, unknownLimit(budgets, name)
	}
	return limits, nil
}

// budgetOrAll returns the budget of that name, or all of them for no name.
func (c *Console) budgetOrAll(name string) ([]*budget.Budget, error) {
	if name == "" {
		return c.budgets, nil
	}
	b, err := c.budget(name)
	return []*budget.Budget{b}, err
}

func limitsOf(budgets []*budget.Budget) (limits []*budget.Limit) {
	for _, b := range budgets {
		limits = append(limits, b.Limits...)
	}
	return limits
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

func hasCounters(l *budget.Limit) bool { return l.Window.HasCounters() }

// hasKeys reports whether a limit has a counter for each key.
func hasKeys(l *budget.Limit) bool { return hasCounters(l) && !l.Shared() }

// spends is false for a limit whose charges are all freed again.
func spends(l *budget.Limit) bool { return !l.Window.Concurrent() }

// deadline returns m rounded up to a second, so that waiting until then is enough, and nil for 0.
func deadline(m budget.Micros) *time.Time {
	if m == 0 {
		return nil
	}
	return new(time.Unix(m.Seconds(), 0).UTC())
}
