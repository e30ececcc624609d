package dashboard

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

const amountsShown = 6

// card is a budget and its limits.
type card struct {
	operator.Budget
	Level       operator.Level
	State, Link string
	Limits      []limit
}

type limit struct {
	Name, Rule string
	Shadow     bool
	Meters     []meter
	// Amounts holds the keys that have an amount of their own, and MoreAmounts counts those left out.
	Amounts     []amountLine
	MoreAmounts int
	// Rest is the amount of the other keys, if some have their own.
	Rest string
	// Keys is the text of the link to all keys.
	Keys, Link string
	// Return says when room returns, if that is at one time for all keys.
	Return string
}

type amountLine struct {
	Name, Amount string
	Set          bool
}

// meter shows one counter.
type meter struct {
	caller
	Level                  operator.Level
	Used, Allowance, Width string
	State, Return          string
	Set, Full              bool
}

func (p *page) card(b operator.BudgetOverview) card {
	c := card{Budget: b.Budget, Level: operator.OK, State: "admitting", Link: p.BudgetLink(b.Budget.Budget)}
	words := map[string]string{"paused": "paused", "refusing": "refusing", "upstream": "failing", "price": "failing"}
	if f := p.worst(b.Budget.Budget, ""); f != nil {
		c.Level, c.State = f.Level, cmp.Or(words[f.Kind], "needs a look")
	} else if f := p.worst(b.PaidBy, ""); f != nil && b.PaidBy != "" && words[f.Kind] != "" {
		c.Level, c.State = f.Level, b.PaidBy+" is "+words[f.Kind]
	}
	for _, l := range b.Limits {
		c.Limits = append(c.Limits, p.limit(l, b.Sizes))
	}
	return c
}

// worst returns the worst finding about a budget, or about one of its limits, unless all is well.
func (p *page) worst(budgetName, limit string) *operator.Finding {
	for i, f := range p.Findings {
		if f.Budget == budgetName && (limit == "" || f.Limit == limit) && f.Level != operator.OK {
			return &p.Findings[i]
		}
	}
	return nil
}

// rule says what a limit allows: "5 stamps per day for each origin and size".
func rule(l *budget.Limit, withAmount bool) string {
	text := l.Window.Phrase()
	if withAmount {
		text = l.Format(l.Amount) + " " + text
	}
	if !l.Shared() {
		text += " for each " + l.KeptBy()
	}
	if l.Terms.Match {
		text += ", for matching requests"
	}
	return text
}

func (p *page) limit(o operator.LimitOverview, sizes []string) limit {
	l := o.Config
	amounts := append(amountLines(l, o.Set, sizes, true), amountLines(l, o.For, sizes, false)...)
	if l.Shared() {
		amounts = nil // its meter has the amount
	}
	shown := limit{Name: l.Name, Rule: rule(l, len(amounts) == 0), Shadow: l.Shadow, Amounts: amounts[:min(len(amounts), amountsShown)]}
	if shown.MoreAmounts = len(amounts) - len(shown.Amounts); len(amounts) > 0 && (l.Amount != 0 || !l.NamesUnlisted()) {
		shown.Rest = l.Format(l.Amount)
	}
	for _, counter := range o.Fullest {
		m := p.meter(l, counter, o.RunsOut)
		if !l.Shared() && l.Window.Calendar() && m.Return != "" {
			shown.Return, m.Return = m.Return, ""
		}
		shown.Meters = append(shown.Meters, m)
	}
	if l.Shared() || !l.Window.HasCounters() {
		return shown
	}
	shown.Link = p.link(paramBudget, l.Budget, paramLimit, l.Name)
	if shown.Keys = plural(o.Keys, "keys") + " in use"; o.Keys == 0 {
		shown.Keys = "No key in use"
	}
	if o.UsedUp > 0 {
		shown.Keys += ", " + count(int64(o.UsedUp)) + " out of room"
	}
	return shown
}

// amountLines writes one line for each key, or for all sizes of a key together.
func amountLines(l *budget.Limit, amounts []operator.KeyAmount, sizes []string, set bool) (lines []amountLine) {
	at := slices.Index(l.By, budget.BySize)
	bySize := map[string][]string{}
	for _, a := range amounts {
		parts := strings.Split(a.Label(), "|")
		if set || at < 0 || len(l.By) == 1 || len(parts) != len(l.By) || !slices.Contains(sizes, parts[at]) {
			lines = append(lines, amountLine{a.Label(), l.Format(a.Amount), set})
			continue
		}
		size := parts[at]
		name := strings.Join(slices.Delete(parts, at, at+1), "|")
		if bySize[name] == nil {
			bySize[name], lines = make([]string, len(sizes)), append(lines, amountLine{Name: name})
		}
		amount := figure(a.Amount, l.Unit)
		if l.Priced {
			amount = l.Format(a.Amount) + " for"
		}
		bySize[name][slices.Index(sizes, size)] = amount + "\u00a0" + size
	}
	for i, line := range lines {
		if line.Amount == "" {
			lines[i].Amount = strings.Join(slices.DeleteFunc(bySize[line.Name], func(text string) bool { return text == "" }), ", ")
		}
	}
	return lines
}

// meter takes its colour from the findings, so a caller who has used up an allowance is never red.
func (p *page) meter(l *budget.Limit, c operator.Counter, runsOut time.Time) meter {
	m := meter{
		caller: caller{Name: c.Label(), Link: p.keyLink(c.Budget, c.Limit, c.Key)}, Level: operator.OK, Set: c.Set != nil,
		Used: figure(c.Used, l.Unit), Allowance: l.Format(c.Allowance), Full: c.Refusing || c.Remaining == 0,
	}
	if f := p.worst(c.Budget, c.Limit); f != nil && l.Shared() {
		m.Level = f.Level
	}
	if c.Allowance != budget.Unlimited {
		m.Width = percent(min(c.Fullness(), 1))
	}
	if c.ResetsAt != nil && (c.Used > 0 || c.Refusing) {
		if m.Return = "room returns in "; l.Window.Calendar() {
			m.Return = "resets in "
		}
		m.Return += operator.Roughly(c.ResetsAt.Sub(p.Time))
	}
	switch {
	case c.Allowance == 0 && m.Set:
		m.State = "blocked"
	case c.Allowance == 0:
		m.State = "gets nothing"
	case c.Refusing && c.ResetsAt != nil:
		m.State, m.Return = "refusing until "+p.Moment(*c.ResetsAt), ""
	case c.Refusing:
		m.State = "refusing"
	case c.Remaining == 0:
		m.State = "used up"
	case !runsOut.IsZero():
		m.State = "runs out in " + operator.Roughly(runsOut.Sub(p.Time))
	}
	return m
}
