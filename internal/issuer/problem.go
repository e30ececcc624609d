package issuer

import (
	"fmt"
	"net/http"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

func newProblem(status int, code budgetkey.Code, sentence string) *budgetkey.Problem {
	return &budgetkey.Problem{Title: http.StatusText(status), Status: status, Code: code, Detail: sentence}
}

// upgradable points to the upgrade URL, if there is one.
func (is *Issuer) upgradable(p *budgetkey.Problem, lead string) *budgetkey.Problem {
	if p.UpgradeURL = is.config.UpgradeURL; p.UpgradeURL != "" {
		p.Detail += " " + lead + " " + p.UpgradeURL
	}
	return p
}

func (o *Order) problem(status int, code budgetkey.Code, format string, args ...any) *budgetkey.Problem {
	return o.issuer.upgradable(newProblem(status, code, fmt.Sprintf(format, args...)), "Other tiers are at")
}

func (o *Order) exceeds() *budgetkey.Problem {
	most := min(o.tier.Combos, o.tier.Daily)
	advice := " Waiting will not help; split the work into smaller parts."
	if most == 0 {
		advice = ""
	}
	p := o.problem(http.StatusBadRequest, budgetkey.CodeCombosExceedKey,
		"This is more combos at once than the %s that a key of the %s tier can cover.%s", most, o.tier.Name, advice)
	p.MaxCombos = new(most.Whole())
	return p
}

// Refusal words the refusal of c, which is one of the order's charges.
func (o *Order) Refusal(c *budget.Charge) *budgetkey.Problem {
	s, tier := c.Standing, o.tier.Name
	wait := max(s.ResetsAt-o.Request.At, 1)
	var p *budgetkey.Problem
	switch {
	case s.Verdict == budget.TooCostly:
		p = o.exceeds()
	case c.Limit == o.tier.devices && s.Verdict == budget.Denied:
		p = o.problem(http.StatusForbidden, budgetkey.CodeDeviceLimit, "The %s tier allows no more devices. Ask the seller of the licence.", tier)
	case c.Limit == o.tier.devices:
		p = o.problem(http.StatusForbidden, budgetkey.CodeDeviceLimit,
			"This licence's account has reached its limit of devices, %s within %d days. Use one of those, or ask the seller to reset them. A place comes free in %s, if its device is not used until then.",
			s.Allowance, deviceDays, refusal.Roughly(wait))
	case s.Verdict == budget.Denied:
		p = o.problem(http.StatusPaymentRequired, budgetkey.CodeQuotaExhausted,
			"The %s tier is issued no combos by the day. Ask the operator if you need some.", tier)
	case c.Limit.Priced:
		p = o.problem(http.StatusPaymentRequired, budgetkey.CodeQuotaExhausted,
			"%s %d left of today's %s combos on the %s tier, and this work needs %d. The quota counts the combos in the keys issued, whether or not they were spent. It resets at 00:00 UTC, in %s; try again then.",
			o.holder(c), s.Remaining().Whole(), s.Allowance, tier, o.request.RequestedCombos, refusal.Roughly(wait))
	default:
		p = o.problem(http.StatusTooManyRequests, budgetkey.CodeRateLimited,
			"%s had the %s %s that the %s tier gives per %s. Try again in %s.",
			o.holder(c), s.Allowance, keys(s.Allowance), tier, c.Limit.Window, refusal.Roughly(wait))
	}
	p.Limit = c.Limit.Name
	if s.ResetsAt != 0 {
		p.RetryAfter, p.ResetsAt = wait.Seconds(), string(refusal.Timestamp(s.ResetsAt))
	}
	return p
}

// holder starts a sentence about whose counter c is.
func (o *Order) holder(c *budget.Charge) string {
	switch {
	case c.Key == budget.OverflowKey:
		return "New callers, who share one counter just now, have"
	case c.Limit.Keeps(budget.ByIP):
		return "Your network address, which other devices may share, has"
	case o.license != nil:
		return "Your account has"
	}
	return "This device has"
}

func keys(n budget.Amount) string {
	if n == budget.One {
		return "key"
	}
	return "keys"
}
