package policy

import (
	"errors"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/pick"
)

// UsualOutcome says what becomes of a charge, unless the API or a limit knows better.
func UsualOutcome(r api.Response) budget.Outcome {
	switch {
	case !r.Sent, r.Status >= 300 && r.Status < 500:
		return budget.Refunded
	case r.Status == 0 || r.Status >= 500:
		return budget.Uncertain
	}
	return budget.Kept
}

// Ending is all that is known of a request once it is over.
type Ending struct {
	Response api.Response
	Result   api.Result
	// Picked holds what settle lines read in the response's body, if any do.
	Picked *pick.Picker
	// Unanswered says that the upstream, and not the caller, is to blame for there being no status.
	Unanswered bool
	// Bytes is how much of both bodies has passed, if a limit is Metered.
	Bytes int64
	// Repeats counts earlier attempts that may have spent too. Only a budget in shadow allows any.
	Repeats int64
}

// NewPicker returns a picker of what settle lines read in a response's body.
func (p *Policy) NewPicker() *pick.Picker { return pick.New(p.pickPaths) }

// SettlesOnBody reports whether a settle line of one of the charges reads the response's body.
func (p *Policy) SettlesOnBody(charges []budget.Charge) bool {
	return len(p.picks) > 0 && slices.ContainsFunc(charges, func(c budget.Charge) bool { return p.Rule(c.Limit).settle.reads(fromResponseBody) })
}

// Settle fills in what each charge comes to, and returns what to record.
func (r *Reading) Settle(charges []budget.Charge, hasher *budget.Hasher, end *Ending) budget.Settlement {
	result := &end.Result
	s := budget.Settlement{Outcome: result.Outcome, Status: end.Response.Status, Size: result.Size, Details: result.Details}
	if result.Unread != nil {
		r.warnUnread(result.Unread)
	}
	kept := false
	for i := range charges {
		charge := &charges[i]
		rule := r.policy.Rule(charge.Limit)
		charge.Final = 0
		if end.Repeats > 0 {
			charge.Final, kept, s.Outcome = charge.Cost.Times(end.Repeats), true, budget.Uncertain
		}
		if r.policy.givesBack(rule, end) {
			continue
		}
		charge.Final, kept = charge.Final.Plus(r.trueCost(rule, charge.Cost, end)), true
		if result.Size != "" && rule.Keeps(budget.BySize) {
			if move, err := r.Counter(rule, hasher, result.Size, charge.Final); err == nil {
				charge.Move = &move
			}
			charge.Final = charge.Final.Times(result.Worth)
		}
	}
	// A limit's own rules may have overturned the usual outcome.
	if kept && s.Outcome == budget.Refunded {
		s.Outcome = budget.Kept
	} else if !kept && len(charges) > 0 {
		s.Outcome = budget.Refunded
	}
	return s
}

// givesBack says whether one limit gives its charge back.
func (p *Policy) givesBack(rule *Rule, end *Ending) bool {
	back := end.Result.Outcome == budget.Refunded || end.Result.Empty && rule.Name == budget.Allowance
	matched := false
	for _, refund := range rule.refunds {
		switch {
		case refund.Match == nil:
			back = false
		case end.Response.Status == 0 || !p.server.MatchResponse(refund.Match, end.Response.Status, end.Response.Header):
		case refund.Never:
			return false
		default:
			matched = true
		}
	}
	return back || matched
}

// trueCost returns what a charge that is kept comes to.
func (r *Reading) trueCost(rule *Rule, reserved budget.Amount, end *Ending) budget.Amount {
	switch {
	case rule.settle != nil && end.Response.Status != 0:
		cost, err := rule.settle.evaluate(func(p placeholder) (string, error) { return r.endValue(p, end) })
		switch {
		case err != nil && end.Result.Outcome == budget.Kept:
			r.warnUnread(errors.New("limit " + rule.Name + ": " + err.Error()))
		case err != nil:
		case rule.settle.reads(fromResponseBody) && !end.Response.Whole:
			return max(cost, reserved) // the rest of the body might have said more
		default:
			return cost
		}
	case rule.Metered:
		return budget.Amount(min(end.Bytes, budget.MaxAmount.Whole())) * budget.One
	case rule.fromOrder && end.Result.Outcome != budget.Refunded:
		return r.Order.Cost(rule.orderUnit())
	}
	return reserved
}

func (r *Reading) endValue(p placeholder, end *Ending) (string, error) {
	switch {
	case p.source == fromResponseHeader:
		return strings.Join(end.Response.Header[p.field], ","), nil
	case p.source != fromResponseBody:
		return r.value(p)
	case end.Picked == nil:
		return "", nil
	}
	return end.Picked.Value(slices.Index(r.policy.picks, p.field)).Text(), nil
}

func (r *Reading) warnUnread(cause error) {
	logs.Throttled(zap.WarnLevel, "a response does not say what it cost, so the charge stands as it was made", zap.String("budget", r.policy.Name)).Log(cause)
}
