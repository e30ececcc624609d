package dashboard

import (
	"cmp"
	"net/url"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// choice is something that can be plotted: a budget's requests, or what a priced limit was charged.
type choice struct {
	budget, limit, unit string
	Label, Link         string
	Chosen              bool
}

// plot has spending above its axis and refusals below. Each has its own scale,
// because they may differ in unit, and a flood of refusals would flatten the rest.
type plot struct {
	ID, Title, Step, Unit string
	Bars                  []bar
	Ticks                 []tick
	Spent, MostSpent      budget.Amount
	Refused, MostRefused  int64
	ShadowRefused         int64
}

type bar struct {
	Label                  string
	Spent                  budget.Amount
	Refused, ShadowRefused int64
	// The rest is geometry, in percent of the plot.
	X, Width, Top, Up, Down, ShadowDown string
}

type tick struct{ X, Label string }

// The axis lies at this share of a plot's height. page.html draws it there.
const axis = 0.68

// choosePlots draws what the query's "plot" names, or else the budget that is in most trouble.
func (v *view) choosePlots(query url.Values) {
	for _, b := range v.Budgets {
		name := b.Budget.Budget
		v.Choices = append(v.Choices, choice{budget: name, unit: "requests", Label: name})
		for _, l := range b.Limits {
			if l.Priced && l.Window != string(budget.PerRequest) {
				v.Choices = append(v.Choices, choice{budget: name, limit: l.Limit.Limit, unit: cmp.Or(l.Unit, "units"), Label: name + " / " + l.Limit.Limit})
			}
		}
	}
	worst := slices.MaxFunc(v.Cards, func(a, b card) int { return cmp.Compare(a.Tone, b.Tone) })
	wanted := cmp.Or(query.Get("plot"), worst.Budget.Budget)
	chosen := &v.Choices[max(slices.IndexFunc(v.Choices, func(c choice) bool { return c.Label == wanted }), 0)]
	chosen.Chosen = true
	for i := range v.Choices {
		query.Set("plot", v.Choices[i].Label) // the rest of the query may be what the matcher needs
		v.Choices[i].Link = "?" + query.Encode()
	}
	v.Plots = []plot{
		v.draw(chosen, plot{ID: "day", Title: "Last 24 hours", Step: "hour"}, time.Hour, 24, "15:04"),
		v.draw(chosen, plot{ID: "month", Title: "Last 30 days", Step: "day"}, 24*time.Hour, operator.Days, "2 Jan"),
	}
}

// draw fills p with n bars of one step each, of which the last holds the present.
func (v *view) draw(c *choice, p plot, step time.Duration, n int, layout string) plot {
	start := v.Now.UTC().Truncate(step).Add(-step * time.Duration(n-1))
	p.Unit, p.Bars = c.unit, make([]bar, n)
	for _, h := range v.Hours {
		i := int(h.Hour.Sub(start) / step)
		if h.Budget != c.budget || h.Limit != c.limit || h.Hour.Before(start) || i >= n {
			continue
		}
		b := &p.Bars[i]
		b.Spent, b.Refused, b.ShadowRefused = b.Spent.Plus(h.Spent), b.Refused+h.Refused, b.ShadowRefused+h.ShadowRefused
		p.Spent, p.Refused, p.ShadowRefused = p.Spent.Plus(h.Spent), p.Refused+h.Refused, p.ShadowRefused+h.ShadowRefused
		p.MostSpent, p.MostRefused = max(p.MostSpent, b.Spent), max(p.MostRefused, b.Refused+b.ShadowRefused)
	}
	slot := 1 / float64(n)
	for i := range p.Bars {
		b := &p.Bars[i]
		b.Label = start.Add(step * time.Duration(i)).Format(layout)
		up := height(b.Spent.Float(), p.MostSpent.Float(), axis)
		b.X, b.Width, b.Top, b.Up = percent((float64(i)+0.12)*slot), percent(0.76*slot), percent(axis-up), percent(up)
		b.Down = percent(height(float64(b.Refused), float64(p.MostRefused), 1-axis))
		b.ShadowDown = percent(height(float64(b.Refused+b.ShadowRefused), float64(p.MostRefused), 1-axis))
		if i%6 == 3 {
			p.Ticks = append(p.Ticks, tick{percent((float64(i) + 0.5) * slot), b.Label})
		}
	}
	return p
}

// height scales value so that most fills room, and anything above 0 can be seen.
func height(value, most, room float64) float64 {
	if value == 0 {
		return 0
	}
	return max(value/most*room, 0.012)
}
