package operator

import (
	"cmp"
	"context"
	"io"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Days is how far back the dashboard looks.
const Days = 30

// Status says whether anything is wrong, what was spent, and how long the wallets last.
type Status struct {
	Time time.Time `json:"time"`
	// Timezone is where today and this month are.
	Timezone      string    `json:"timezone"`
	LedgerCreated time.Time `json:"ledger_created"`
	// Level and Headline are those of the worst finding.
	Level    Level      `json:"level"`
	Headline string     `json:"headline"`
	Findings []Finding  `json:"findings"`
	Spent    []Spending `json:"spent"`
	Wallets  []*Wallet  `json:"wallets"`

	survey   *survey
	calendar calendar
	flows    map[string][]Flow // by budget
	// runsOut holds the shared limits that will be used up early at their present pace.
	runsOut map[*budget.Limit]time.Time
}

// Zone returns the time zone that Timezone names.
func (s *Status) Zone() *time.Location { return s.calendar.zone }

// Status returns the state of all budgets.
func (c *Console) Status(ctx context.Context, store budget.Store) (*Status, error) {
	now := c.options.Now()
	s := &Status{
		Time: now.UTC(), Level: OK, Headline: "Every budget is admitting requests", Findings: []Finding{}, Wallets: []*Wallet{},
		calendar: c.calendar(now), flows: map[string][]Flow{}, runsOut: map[*budget.Limit]time.Time{},
	}
	since := min(s.calendar.month, budget.MicrosOf(now.AddDate(0, 0, -Days)))
	var histories [][]budget.Hour
	if err := together(
		func() (err error) { s.survey, err = c.survey(ctx, store); return err },
		func() (err error) {
			histories, err = each(c.budgets, func(b *budget.Budget) ([]budget.Hour, error) { return store.History(ctx, b.Name, since) })
			return err
		},
	); err != nil {
		return nil, err
	}
	s.Timezone, s.LedgerCreated = s.Zone().String(), s.survey.created
	for i, b := range s.survey.budgets {
		s.flows[b.Name] = c.flowsOf(b, histories[i])
		for l, counter := range s.survey.states[b.Name].shared {
			s.runsOut[l] = runsOut(l, counter.Standing, now, histories[i])
		}
		if s.examine(b); b.wallet != nil {
			s.Wallets = append(s.Wallets, b.wallet)
		}
	}
	s.examineLedger()
	slices.SortStableFunc(s.Findings, func(a, b Finding) int { return cmp.Compare(b.Level.rank(), a.Level.rank()) })
	if len(s.Findings) > 0 && s.Findings[0].Level != OK {
		s.Level, s.Headline = s.Findings[0].Level, s.Findings[0].Title
	}
	s.Spent = spendingOf(c.budgets, s.flowsIn(c.budgets), s.calendar)
	return s, nil
}

func (s *Status) flowsIn(budgets []*budget.Budget) (flows []Flow) {
	for _, b := range budgets {
		flows = append(flows, s.flows[b.Name]...)
	}
	return flows
}

const (
	hour = 3600 * budget.Second
	// shortestForecast is the shortest window that gets a forecast. In a shorter one, any burst looks like a pace.
	shortestForecast = 12 * hour
	// fewestForPace is how many recent requests make a pace, and not a coincidence.
	fewestForPace = 5
)

// runsOut returns when a shared counter will be used up, or the zero time if room
// returns first. It extends the faster of two paces: the average since the oldest
// use that still counts, and that of this hour and the last, which shows a runaway sooner.
func runsOut(l *budget.Limit, s budget.Standing, now time.Time, hours []budget.Hour) time.Time {
	at := budget.MicrosOf(now)
	length, left := l.Window.Length(at), s.ResetsAt-at
	if s.Used == 0 || s.Remaining() == 0 || s.Allowance == budget.Unlimited || s.ResetsAt == 0 || length < shortestForecast {
		return time.Time{}
	}
	start := budget.HourOf(at) - hour
	var recent, requests budget.Amount
	for _, h := range hours {
		switch {
		case h.Start < start:
		case h.Limit == l.Name:
			recent = recent.Plus(h.Spent)
		case h.Limit == "":
			requests = requests.Plus(h.Spent)
		}
	}
	// A window's first moments say little, so they count as a quarter of it.
	pace := float64(s.Used) / float64(max(length-left, length/4))
	if requests >= fewestForPace*budget.One {
		pace = max(pace, float64(min(recent, s.Used))/float64(at-start))
	}
	if lasts := float64(s.Remaining()) / pace; lasts < float64(left) {
		return now.Add(time.Duration(lasts) * time.Microsecond)
	}
	return time.Time{}
}

// Print implements Answer.
func (st *Status) Print(w io.Writer) error {
	s := newSheet(w)
	if st.Level == OK {
		s.say("%s.", st.Headline)
	}
	for _, f := range st.Findings {
		s.say("%s: %s. %s", map[Level]string{OK: "Note", Warning: "Warning", Trouble: "Trouble"}[f.Level], f.Title, f.Text)
		for _, line := range []string{f.Cause, f.Command} {
			if line != "" {
				s.say("  %s", line)
			}
		}
	}
	if len(st.Spent) > 0 {
		s.say("")
		s.row("SPENT IN", "TODAY", "THIS MONTH")
	}
	for _, spent := range st.Spent {
		s.row("all budgets"+noted(words([]bool{spent.AtLeast}, "at least")), withUnit(spent.Today, spent.Unit), withUnit(spent.Month, spent.Unit))
		for _, part := range spent.Parts {
			s.row("  "+part.Label(), withUnit(part.Today, spent.Unit), withUnit(part.Month, spent.Unit))
		}
	}
	for _, wallet := range st.Wallets {
		s.say("")
		s.say("%s", wallet.sentence())
	}
	return s.Flush()
}

// Label names a share for people.
func (s Share) Label() string {
	switch {
	case s.Outside:
		return "around the gateway"
	case s.PaidBy != "":
		return s.Budget + " (within " + s.PaidBy + ")"
	}
	return s.Budget
}
