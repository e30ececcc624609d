package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// ruleCompiler fills in a Rule.
type ruleCompiler struct {
	*Rule
	in     *compiler
	config *Limit
}

func (c *compiler) compileLimit(l *Limit) error {
	rule := &Rule{
		Limit: &budget.Limit{
			Budget: c.Name, Name: l.Name, Unit: l.Unit,
			Reveal: l.Reveal, Shadow: l.Shadow || c.Shadow,
			Terms: budget.Terms{Cost: l.Cost, Settle: l.Settle, Match: len(l.Match) > 0, Refund: len(l.Refund) > 0},
		},
		Status: cmp.Or(l.Status, c.config.Status, http.StatusTooManyRequests), Message: l.Message,
		freeOnly: l.FreeOnly || l.Name == budget.Allowance, refunds: l.Refund,
	}
	r := ruleCompiler{Rule: rule, in: c, config: l}
	err := runSteps(l.Lines, l.Lines["limit"],
		step{"limit", r.compileHead},
		step{"by", r.compileBy},
		step{"cost", r.compileCost},
		step{"settle", r.compileSettle},
		step{"limit", r.compileUnit},
		step{"for", r.compileFor},
		step{"match", func() (err error) { r.match, err = c.matcher(l.Match); return err }},
		step{"refund", r.checkRefunds},
		step{"message", func() error { return c.checkText(l.Message, inMessage) }},
		step{"status", func() error { return checkStatus(l.Status) }},
		step{"max_keys", r.compileMaxKeys},
		step{"reveal", r.checkReveal},
		step{"free_only", r.checkFreeOnly},
	)
	c.rules, c.Limits = append(c.rules, rule), append(c.Limits, rule.Limit)
	return err
}

func (r ruleCompiler) compileHead() (err error) {
	if err := CheckName("limit", r.Name); err != nil {
		return err
	}
	if r.in.Limit(r.Name) != nil {
		return errors.New("the budget has two limits of this name")
	}
	if r.config.Amount == nil {
		return errors.New("the amount is missing")
	}
	r.Amount = *r.config.Amount
	if r.Unit != "" && strings.ContainsAny(r.Unit[:1], "0123456789.,") {
		return fmt.Errorf("%q is not a unit; write the amount without spaces", r.Unit)
	}
	r.Window, err = budget.ParseWindow(r.config.Per, r.in.Zone)
	return err
}

// compileUnit finds out where the limit's cost comes from.
func (r ruleCompiler) compileUnit() error {
	isUnit := func(name string) bool { return strings.EqualFold(name, r.Unit) }
	for unit, spellings := range r.in.Profile.Units {
		if isUnit(unit) || slices.ContainsFunc(spellings, isUnit) {
			r.Unit, r.fromOrder = unit, true
		}
	}
	switch {
	case r.fromOrder && r.cost != nil:
		return ErrorAt(r.config.Lines["cost"], fmt.Errorf("a limit in %s charges the request's price, so it takes no cost", r.Unit))
	case isUnit(budget.UnitBytes):
		r.Unit, r.Metered = budget.UnitBytes, r.cost == nil && r.settle == nil
	case !r.fromOrder:
		var knowing []string
		for _, kind := range r.in.Kinds {
			if slices.ContainsFunc(kind.OwnUnits, isUnit) {
				knowing = append(knowing, "api "+kind.Name)
			}
		}
		if knowing != nil {
			return fmt.Errorf("only %s know a price in %s", strings.Join(knowing, " and "), r.Unit)
		}
	}
	r.Priced = r.fromOrder || r.Metered || r.cost != nil || r.settle != nil
	// An order can take more than one of the allowance.
	r.fromOrder = r.fromOrder || !r.Priced && r.Name == budget.Allowance && r.in.Upstream != nil
	return nil
}

func (r ruleCompiler) compileBy() error {
	for _, text := range r.config.By {
		var p placeholder
		d := budget.Dimension(strings.ToLower(text))
		switch {
		case d == budget.ByOrigin || d == "{"+OriginPlaceholder+"}":
			d = budget.ByOrigin
		case d == budget.BySize || d == "{"+SizePlaceholder+"}":
			if d = budget.BySize; len(r.in.Sizes) == 0 {
				return errors.New("the budget has no sizes; give it a size line, or an api that has sizes")
			}
		case d == budget.ByIP || slices.Contains(r.in.Profile.Dimensions, d):
		default:
			var err error
			if p, err = r.in.placeholder(text, onRequest); err != nil {
				known := "origin, size, ip"
				for _, d := range r.in.Profile.Dimensions {
					known += ", " + string(d)
				}
				return fmt.Errorf("%w; by takes %s and placeholders", err, known)
			}
			d = budget.Dimension(p.String())
		}
		if r.Keeps(d) {
			return fmt.Errorf("by has %s twice", text)
		}
		r.By, r.by = append(r.By, d), append(r.by, p)
	}
	return nil
}

func (r ruleCompiler) compileCost() (err error) {
	r.cost, err = r.in.sum(r.config.Cost, onRequest)
	return err
}

// needUse is the error for a setting that changes what a limit has used, if it keeps no use.
func (r ruleCompiler) needUse() error {
	switch {
	case !r.Window.HasCounters():
		return errors.New("a limit per request has no counter, so this has no effect")
	case !r.Window.Accumulates():
		return errors.New("a concurrent limit is freed when each response ends, so this has no effect")
	}
	return nil
}

func (r ruleCompiler) compileSettle() (err error) {
	if r.settle, err = r.in.sum(r.config.Settle, onResponse); err != nil || r.settle == nil {
		return err
	}
	return r.needUse()
}

func (r ruleCompiler) compileFor() error {
	for _, line := range r.config.For {
		if err := r.addFor(line); err != nil {
			return ErrorAt(line.At, err)
		}
	}
	return nil
}

func (r ruleCompiler) addFor(line KeyAmount) (err error) {
	key := line.Key
	if line.Amount == nil {
		return errors.New("a for line has no amount")
	}
	if strings.Contains(key, "{env.") || strings.Contains(key, "{file.") {
		if r.in.Loader == nil {
			return nil
		}
		if key, err = r.in.Loader.Expand(key); err != nil {
			return err
		}
	}
	return r.in.AddFor(r.Limit, key, *line.Amount)
}

func (r ruleCompiler) checkRefunds() error {
	if len(r.refunds) == 0 {
		return nil
	}
	if slices.ContainsFunc(r.refunds, func(refund Refund) bool { return !refund.Never && refund.Match == nil }) {
		return errors.New("refund needs response matchers, such as status or header, or the word never")
	}
	return r.needUse()
}

func (r ruleCompiler) compileMaxKeys() error {
	switch n := r.config.MaxKeys; {
	case n < 0:
		return errors.New("max_keys must be above 0")
	case n > 0 && r.Shared():
		return errors.New("max_keys has no effect without by")
	case n > 0 && r.Window.Concurrent():
		return errors.New("max_keys has no effect on a concurrent limit, whose counters end with their requests")
	case n > 0 && !r.Window.HasCounters():
		return r.needUse()
	case !r.Window.Concurrent():
		r.MaxKeys = cmp.Or(n, budget.DefaultMaxKeys)
	}
	return nil
}

func (r ruleCompiler) checkReveal() error {
	if r.Reveal && !r.Hashed() {
		return errors.New("reveal has no effect, because the limit is not kept by ip or a placeholder")
	}
	return nil
}

func (r ruleCompiler) checkFreeOnly() error {
	if r.config.FreeOnly && !r.in.Profile.TakesPayments {
		return errors.New("free_only has no effect, because no request of this budget can pay; add a paid line")
	}
	return nil
}
