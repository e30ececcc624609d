package dashboard

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// choice is a unit that can be plotted.
type choice struct {
	Label, Link string
	Chosen      bool
}

// plot has spending above its axis and refusals below. Each has its own scale,
// because they may differ in unit, and a flood of refusals would flatten the rest.
type plot struct {
	ID, Title, Step, Unit string
	Bars                  []bar
	Ticks                 []tick
	Total                 operator.Flow
	MostSpent             budget.Amount
	MostRefused           int64
	// Axis is the axis's distance from the top.
	Axis string
}

type bar struct {
	Label string
	operator.Flow
	// The rest is geometry, in percent of the plot.
	X, Width, Top, Up, Down, ShadowDown string
}

type tick struct{ X, Label string }

// plots draws the unit that the query names, or else the first.
func (p *page) plots(o *operator.Overview) (choices []choice, _ []plot) {
	var units []string
	for _, spent := range o.Spent {
		units = append(units, spent.Unit)
	}
	units = append(units, "")
	label := func(unit string) string { return cmp.Or(unit, "requests") }
	chosen := units[max(slices.IndexFunc(units, func(unit string) bool { return label(unit) == p.query.Get(paramPlot) }), 0)]
	for _, unit := range units {
		choices = append(choices, choice{label(unit), p.link(paramBudget, p.Scope(), paramPlot, label(unit)), unit == chosen})
	}

	const hours = 24
	firstHour := p.Time.Truncate(time.Hour).Add(-(hours - 1) * time.Hour)
	today := budget.DateOf(budget.MicrosOf(p.Time), p.Zone())
	hourly, daily := plot{ID: "day", Title: "Last 24 hours", Step: "hour", Unit: chosen}, dailyPlot(today, chosen)
	for i := range hours {
		hourly.Bars = append(hourly.Bars, bar{Label: firstHour.Add(time.Duration(i) * time.Hour).In(p.Zone()).Format("15:04")})
	}
	// As in the totals, what a front door charged counts only where it is more than its wallet door did.
	within := [2]plot{{Bars: make([]bar, hours)}, {Bars: make([]bar, operator.Days)}}
	for _, flow := range o.Flows {
		byHour, byDay := &hourly, &daily
		if flow.Unit != chosen {
			flow.Spent = 0
		} else if flow.PaidBy != "" {
			byHour, byDay = &within[0], &within[1]
		}
		byHour.add(int(flow.Start.Time().Sub(firstHour)/time.Hour), flow)
		byDay.add(int(budget.DateOf(flow.Start, p.Zone())-today)+operator.Days-1, flow)
	}
	hourly.raiseTo(&within[0])
	daily.raiseTo(&within[1])
	hourly.arrange()
	daily.arrange()
	return choices, []plot{hourly, daily}
}

// dailyPlot returns an empty plot whose last bar is today.
func dailyPlot(today budget.Date, unit string) plot {
	p := plot{ID: "month", Title: "Last 30 days", Step: "day", Unit: unit}
	for day := today - operator.Days + 1; day <= today; day++ {
		p.Bars = append(p.Bars, bar{Label: day.Time().Format("2 Jan")})
	}
	return p
}

// add counts a flow in the bar with that index, if there is one.
func (p *plot) add(i int, flow operator.Flow) {
	if i < 0 || i >= len(p.Bars) {
		return
	}
	b := &p.Bars[i]
	b.Add(flow)
	p.Total.Add(flow)
	p.MostSpent, p.MostRefused = max(p.MostSpent, b.Spent), max(p.MostRefused, b.Refused+b.ShadowRefused)
}

// raiseTo makes each bar, and the total, at least as high as that of another plot.
func (p *plot) raiseTo(other *plot) {
	for i := range p.Bars {
		p.Bars[i].Spent = max(p.Bars[i].Spent, other.Bars[i].Spent)
	}
	p.Total.Spent, p.MostSpent = max(p.Total.Spent, other.Total.Spent), max(p.MostSpent, other.MostSpent)
}

// arrange works out the geometry.
func (p *plot) arrange() {
	axis := 1.0
	if p.MostRefused > 0 {
		axis = 0.7
	}
	p.Axis = percent(axis)
	slot, tickEvery := 1/float64(len(p.Bars)), len(p.Bars)/6
	for i := range p.Bars {
		b := &p.Bars[i]
		up := height(b.Spent.Float(), p.MostSpent.Float(), axis)
		b.X, b.Width, b.Top, b.Up = percent((float64(i)+0.12)*slot), percent(0.76*slot), percent(axis-up), percent(up)
		b.Down = percent(height(float64(b.Refused), float64(p.MostRefused), 1-axis))
		b.ShadowDown = percent(height(float64(b.Refused+b.ShadowRefused), float64(p.MostRefused), 1-axis))
		if i%tickEvery == 2 {
			p.Ticks = append(p.Ticks, tick{percent((float64(i) + 0.5) * slot), b.Label})
		}
	}
}

// height scales value so that most fills room, and anything above 0 can be seen.
func height(value, most, room float64) float64 {
	if value == 0 {
		return 0
	}
	return max(value/most*room, 0.012)
}
