package operator

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Flow is what one budget spent in one unit in one hour. With an empty Unit it counts requests.
type Flow struct {
	Start        budget.Micros
	Budget, Unit string
	Spent        budget.Amount
	// Refused and ShadowRefused are only in a flow of requests.
	Refused, ShadowRefused int64
	// Outside says that the money went around the gateway.
	Outside bool
	// PaidBy names another budget whose flows have the same money.
	PaidBy string
}

// priceUnit returns what a limit's charges are added up as, and "" if it only counts requests.
func priceUnit(l *budget.Limit) string {
	if l == nil || !l.Priced || !spends(l) {
		return ""
	}
	return cmp.Or(l.Unit, l.Name)
}

func pricedIn(b *budget.Budget, unit string) []*budget.Limit {
	if b == nil {
		return nil
	}
	return where(b.Limits, func(l *budget.Limit) bool { return priceUnit(l) == unit })
}

// flowsOf turns a budget's history into flows. Limits in one unit are charged the
// same money, or a part of it, so each hour takes the largest and not the sum.
func (c *Console) flowsOf(b budgetSurvey, hours []budget.Hour) []Flow {
	var flows []Flow
	places := map[Flow]int{}
	for _, h := range hours {
		flow := Flow{Start: h.Start, Budget: b.Name, Unit: priceUnit(b.Limit(h.Limit))}
		if flow.Unit == "" {
			if h.Limit == "" {
				flow.Spent, flow.Refused, flow.ShadowRefused = h.Spent, h.Refused, h.ShadowRefused
				flows = append(flows, flow)
			}
			continue
		}
		if b.PaidBy != "" && len(pricedIn(c.byName[b.PaidBy], flow.Unit)) > 0 {
			flow.PaidBy = b.PaidBy
		}
		i, known := places[flow]
		if !known {
			i, places[flow], flows = len(flows), len(flows), append(flows, flow)
		}
		flows[i].Spent = max(flows[i].Spent, h.Spent)
	}
	if b.wallet != nil && b.wallet.Unit != "" {
		for _, e := range b.wallet.outside {
			flows = append(flows, Flow{Start: budget.HourOf(e.At), Budget: b.Name, Unit: b.wallet.Unit, Spent: e.Cost, Outside: true})
		}
	}
	return flows
}

// Sums is an amount for today, and one for this month.
type Sums struct {
	Today budget.Amount `json:"today"`
	Month budget.Amount `json:"month"`
}

func (s *Sums) add(amount budget.Amount, today bool) {
	if s.Month = s.Month.Plus(amount); today {
		s.Today = s.Today.Plus(amount)
	}
}

// Spending is what was spent in one unit, counting each payment once.
type Spending struct {
	Unit string `json:"unit"`
	Sums
	// AtLeast says that a budget has several limits in this unit, and each has a match, so none knows the whole.
	AtLeast bool    `json:"at_least,omitempty"`
	Parts   []Share `json:"parts"`

	// within is the sum of the parts that another budget pays for.
	within Sums
}

// Share is one budget's part of a Spending.
type Share struct {
	Budget string `json:"budget"`
	Sums
	// Outside says that this part went around the gateway.
	Outside bool `json:"outside,omitempty"`
	// PaidBy names the budget whose part includes this one.
	PaidBy string `json:"paid_by,omitempty"`
}

// calendar says when today and this month began.
type calendar struct {
	zone         *time.Location
	today, month budget.Micros
}

// calendar uses the time zone of the budgets. It uses UTC if they differ, or if
// the zone's days do not begin with one of the history's hours.
func (c *Console) calendar(now time.Time) calendar {
	zone := time.UTC
	limits := limitsOf(c.budgets)
	if len(limits) > 0 && !slices.ContainsFunc(limits, func(l *budget.Limit) bool {
		_, offset := now.In(l.Window.Zone()).Zone()
		return offset%3600 != 0 || l.Window.Zone().String() != limits[0].Window.Zone().String()
	}) {
		zone = limits[0].Window.Zone()
	}
	year, month, day := now.In(zone).Date()
	return calendar{zone, budget.NewDate(year, month, day).Start(zone), budget.NewDate(year, month, 1).Start(zone)}
}

// spendingOf adds up the flows of budgets in each currency that they charge, and each other unit that they spent this month.
func spendingOf(budgets []*budget.Budget, flows []Flow, cal calendar) []Spending {
	byUnit, selected := map[string]*Spending{}, map[string]bool{}
	in := func(unit string) *Spending {
		if byUnit[unit] == nil {
			byUnit[unit] = &Spending{Unit: unit, Parts: []Share{}}
		}
		return byUnit[unit]
	}
	for _, b := range budgets {
		selected[b.Name] = true
		for _, l := range b.Limits {
			if unit := priceUnit(l); unit != "" {
				alike := pricedIn(b, unit)
				partial := len(alike) > 1 && !slices.ContainsFunc(alike, func(l *budget.Limit) bool { return !l.Terms.Match })
				in(unit).AtLeast = in(unit).AtLeast || partial
			}
		}
	}
	for _, f := range flows {
		if f.Unit == "" || f.Start < cal.month || f.Spent == 0 || !selected[f.Budget] {
			continue
		}
		s, share := in(f.Unit), Share{Budget: f.Budget, Outside: f.Outside}
		if selected[f.PaidBy] {
			share.PaidBy = f.PaidBy
			s.within.add(f.Spent, f.Start >= cal.today)
		} else {
			s.add(f.Spent, f.Start >= cal.today)
		}
		// The flows of one share follow each other.
		if n := len(s.Parts); n == 0 || s.Parts[n-1].Budget != f.Budget || s.Parts[n-1].Outside != f.Outside {
			s.Parts = append(s.Parts, share)
		}
		s.Parts[len(s.Parts)-1].add(f.Spent, f.Start >= cal.today)
	}
	spending := []Spending{}
	for _, unit := range slices.SortedFunc(maps.Keys(byUnit), compareUnits) {
		s := byUnit[unit]
		if len(s.Parts) == 0 && !isCurrency(unit) {
			continue
		}
		// A pool that does not buy through the wallet door leaves only the front door's count.
		s.Today, s.Month = max(s.Today, s.within.Today), max(s.Month, s.within.Month)
		slices.SortStableFunc(s.Parts, func(a, b Share) int { return cmp.Or(cmp.Compare(a.PaidBy, b.PaidBy), cmp.Compare(b.Month, a.Month)) })
		spending = append(spending, *s)
	}
	return spending
}

// isCurrency takes a unit with capitals, such as USD, for money.
func isCurrency(unit string) bool { return unit != strings.ToLower(unit) }

// compareUnits puts currencies first, and requests last.
func compareUnits(a, b string) int {
	rank := func(unit string) int {
		return slices.Index([]bool{isCurrency(unit), unit != "", true}, true)
	}
	return cmp.Or(cmp.Compare(rank(a), rank(b)), strings.Compare(a, b))
}
