package policy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// compileLimits turns the shorthands into limits, and compiles all alike.
func (c *compiler) compileLimits() error {
	limits, err := c.shorthands()
	if err != nil {
		return err
	}
	if limits = append(limits, c.config.Limits...); len(limits) == 0 {
		return errors.New("it limits nothing; give it an allowance, a ceiling or a limit")
	}
	for _, l := range limits {
		if l == nil {
			return errors.New("a limit is null")
		}
		if err := c.compileLimit(l); err != nil {
			return fmt.Errorf("limit %s: %w", l.Name, err)
		}
	}
	if err := c.listAllowances(); err != nil {
		return err
	}
	for _, r := range c.rules {
		c.Origins.Merge(r.Origins)
		if r.Keeps(budget.BySize) && r.EverFinite() {
			c.needs |= api.NeedSize
		}
	}
	return nil
}

// shorthands returns the limits allowance and ceiling, unless they are written out or not wanted.
func (c *compiler) shorthands() (limits []*Limit, err error) {
	config := c.config
	implied := func(name string) bool {
		return c.Profile.Ceiling != nil && !slices.ContainsFunc(config.Limits, func(l *Limit) bool { return l != nil && l.Name == name })
	}
	if c.ListsAllowances = len(config.Allowances) > 0; c.ListsAllowances || implied(budget.Allowance) {
		l := &Limit{Name: budget.Allowance, Amount: new(budget.Unlimited), Per: "day", By: []string{"origin"}}
		if c.ListsAllowances {
			*l.Amount = 0
		}
		if len(c.Sizes) > 0 {
			l.By = append(l.By, "size")
		}
		limits = append(limits, l)
	}
	if config.Ceiling != nil || implied(budget.Ceiling) {
		ceiling, at := cmp.Or(config.Ceiling, &Ceiling{Amount: c.Profile.Ceiling}), config.Lines["ceiling"]
		if strings.EqualFold(ceiling.Per, string(budget.PerRequest)) {
			return nil, ErrorAt(at, errors.New("a ceiling counts requests, so it cannot be per request"))
		}
		limits = append(limits, &Limit{Name: budget.Ceiling, Amount: ceiling.Amount, Per: cmp.Or(ceiling.Per, "hour"), Lines: Lines{"limit": at}})
	}
	return limits, nil
}

// listAllowances makes each allowance a for line of the allowance limit.
func (c *compiler) listAllowances() error {
	allowances := c.config.Allowances
	if len(allowances) == 0 {
		return nil
	}
	l := c.Limit(budget.Allowance)
	sizes := slices.DeleteFunc(slices.Clone(c.Sizes), func(size string) bool { return size == c.Profile.Oversize })
	for _, a := range allowances {
		if a.Amount == nil {
			return fmt.Errorf("the allowance of %s has no amount", a.Origin)
		}
		line := budget.AllowanceLine{Origin: a.Origin, Sizes: a.Sizes, Amount: *a.Amount, AllPorts: a.AllPorts}
		if err := c.AddAllowance(l, line, sizes); err != nil {
			return ErrorAt(a.At, err)
		}
	}
	if !l.NamesUnlisted() {
		return ErrorAt(allowances[0].At, errors.New(
			"origins are listed, but not what all other callers share; add a line such as: allowance unlisted 0"))
	}
	return nil
}
