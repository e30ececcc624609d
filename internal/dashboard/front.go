package dashboard

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// front is the page about all budgets, or about one.
type front struct {
	*operator.Overview
	Choices  []choice
	Plots    []plot
	Rankings []ranking
	Refused  []refused
	Cards    []card
	Entries  []entry
}

// caller is a caller's name, and where it leads.
type caller struct {
	Name, Link string
	Unlisted   bool
}

type ranking struct {
	operator.Ranking
	Rows []spender
}

type spender struct {
	caller
	Spent       budget.Amount
	What, Width string
}

type refused struct {
	operator.Refused
	Who caller
	// Counter is the caller's hashed key, if the caller is known by its origin too.
	Counter *caller
	When    string
}

type entry struct {
	operator.Entry
	Who                       caller
	Clock, Limit, Cost, Facts string
}

func (p *page) front(o *operator.Overview) *front {
	f := &front{Overview: o, Refused: p.refused(o.Refusals.Callers), Entries: p.entries(o.Entries)}
	f.Choices, f.Plots = p.plots(o)
	for _, r := range o.Rankings {
		f.Rankings = append(f.Rankings, p.ranking(r))
	}
	for _, b := range o.Budgets {
		f.Cards = append(f.Cards, p.card(b))
	}
	return f
}

func (p *page) caller(budgetName string, c operator.Caller) caller {
	shown := caller{Name: c.Title(), Link: p.keyLink(budgetName, c.Limit, c.Key), Unlisted: c.Unlisted()}
	if c.Origin != nil {
		shown.Link = ""
		if text := cmp.Or(c.Bucket, *c.Origin); text != "" {
			shown.Link = p.link(paramBudget, budgetName, paramFind, text)
		}
	}
	return shown
}

func (p *page) ranking(r operator.Ranking) ranking {
	shown := ranking{Ranking: r}
	for _, s := range r.Spenders {
		var sizes []string
		for _, size := range slices.Sorted(maps.Keys(s.Sizes)) {
			if size != "" {
				sizes = append(sizes, count(s.Sizes[size])+" "+size)
			} else if r.Unit != "" {
				sizes = append(sizes, plural(int(s.Sizes[size]), "requests"))
			}
		}
		shown.Rows = append(shown.Rows, spender{
			p.caller(r.Budget, s.Caller), s.Spent, strings.Join(sizes, ", "), percent(height(s.Spent.Float(), r.Spenders[0].Spent.Float(), 1)),
		})
	}
	return shown
}

func (p *page) refused(callers []operator.Refused) (shown []refused) {
	for _, r := range callers {
		row := refused{Refused: r, Who: p.caller(r.Budget, r.Caller), When: p.Ago(r.Last)}
		if link := p.keyLink(r.Budget, r.Limit, r.Key); r.Origin != nil && link != "" {
			row.Counter = &caller{Name: r.Label(), Link: link}
		}
		shown = append(shown, row)
	}
	return shown
}

func (p *page) entries(entries []operator.CallerEntry) (shown []entry) {
	for _, e := range entries {
		row := entry{Entry: e.Entry, Clock: p.Clock(e.Time)}
		if !e.Caller.Nameless() {
			row.Who = p.caller(e.Budget, e.Caller)
		}
		if e.Action != budget.ActionCharge {
			row.Limit = e.Caller.Limit
		}
		if e.HasCost() && e.Outcome != budget.Refunded {
			row.Cost = e.Cost.In(e.Unit)
		}
		facts := slices.DeleteFunc([]string{e.Details["operation"], e.Size}, func(fact string) bool { return fact == "" })
		for _, name := range slices.Sorted(maps.Keys(e.Details)) {
			if name != "operation" {
				facts = append(facts, strings.ReplaceAll(name, "_", " ")+" "+e.Details[name])
			}
		}
		row.Facts = budget.Printable(withoutIDs(strings.Join(facts, " · ")))
		shown = append(shown, row)
	}
	return shown
}
