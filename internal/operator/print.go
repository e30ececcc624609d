package operator

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Decode reads an answer that was sent as JSON.
func Decode(data []byte, answer Answer) error {
	// Sums may be larger than any amount that a config can have.
	return json.Unmarshal(data, answer, json.WithUnmarshalers(json.UnmarshalFunc(func(text []byte, a *budget.Amount) error {
		whole, fraction, _ := strings.Cut(string(text), ".")
		n, err := strconv.ParseInt(whole+(fraction + "000000")[:6], 10, 64)
		if *a = budget.Amount(n); n < 0 {
			*a = budget.Unlimited
		}
		return err
	})))
}

// Printable returns text as it is, or quoted if a terminal would act on any of it.
func Printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) || r == '\uFFFD' }) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

// sheet prints sentences and aligned tables.
type sheet struct{ *tabwriter.Writer }

func newSheet(w io.Writer) sheet { return sheet{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (s sheet) row(cells ...string) {
	for i, cell := range cells {
		cells[i] = Printable(cmp.Or(cell, "-"))
	}
	fmt.Fprintln(s, strings.Join(cells, "\t"))
}

func (s sheet) say(format string, args ...any) {
	fmt.Fprintln(s, Printable(fmt.Sprintf(format, args...)))
}

func withUnit(a budget.Amount, unit string) string {
	if a == budget.Unlimited {
		unit = ""
	}
	return strings.TrimSpace(a.String() + " " + unit)
}

func withRevealed(key, revealed string) string {
	if revealed == "" {
		return key
	}
	return key + " (" + revealed + ")"
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// words joins the names whose condition holds.
func words(conditions []bool, names ...string) string {
	var chosen []string
	for i, holds := range conditions {
		if holds {
			chosen = append(chosen, names[i])
		}
	}
	return strings.Join(chosen, ", ")
}

func (c Counter) cells() []string {
	resets := ""
	if c.ResetsAt != nil {
		resets = stamp(*c.ResetsAt)
	}
	limit := c.Limit
	if c.Shadow {
		limit += " (shadow)"
	}
	return []string{
		c.Budget, limit, withRevealed(c.Key, c.Revealed),
		c.Used.String(), withUnit(c.Allowance, c.Unit), c.Remaining.String(), c.Window, resets,
	}
}

func (s sheet) counterHeader(more ...string) {
	s.row(append([]string{"BUDGET", "LIMIT", "KEY", "USED", "ALLOWANCE", "REMAINING", "PER", "RESETS"}, more...)...)
}

// Print implements Answer.
func (u *Usage) Print(w io.Writer) error {
	s := newSheet(w)
	if len(u.Counters) == 0 {
		s.say("No counter is in use.")
	} else {
		s.counterHeader()
	}
	for _, c := range u.Counters {
		s.row(c.cells()...)
	}
	for _, name := range u.Paused {
		s.say("Budget %s is paused.", name)
	}
	if u.Omitted > 0 {
		s.say("%d less used counters are not shown; --all lists every one.", u.Omitted)
	}
	return s.Flush()
}

// Print implements Answer.
func (l *Limits) Print(w io.Writer) error {
	s := newSheet(w)
	s.row("BUDGET", "API", "SOURCE", "WATCHES", "STATE")
	for _, b := range l.Budgets {
		s.row(b.Budget, b.API, b.Source, strings.Join(b.Watch, ", "), words([]bool{b.Paused, b.Shadow}, "paused", "shadow"))
	}
	s.say("")
	s.row("BUDGET", "LIMIT", "BY", "FOR", "AMOUNT", "PER", "STATE", "TERMS")
	for _, limit := range l.Limits {
		per, rest := strings.TrimSpace(limit.Window+" "+limit.Timezone), ""
		for _, line := range limit.For {
			s.row(limit.Budget, limit.Limit, limit.KeptBy(), withRevealed(line.Key, line.Revealed), withUnit(line.Amount, limit.Unit), per, "", "")
			rest = "any other"
		}
		s.row(limit.Budget, limit.Limit, limit.KeptBy(), rest, withUnit(limit.Amount, limit.Unit), per,
			words([]bool{limit.Refusing, limit.Shadow}, "refusing", "shadow"), limit.Terms.String())
	}
	if l.StoreError != "" {
		s.say("Pauses, refusals and hashed keys are not shown: %s", l.StoreError)
	}
	return s.Flush()
}

// KeptBy returns the limit's dimensions as a config has them.
func (l Limit) KeptBy() string { return strings.Trim(fmt.Sprint(l.By), "[]") }

// Print implements Answer.
func (e *Explanation) Print(w io.Writer) error {
	s := newSheet(w)
	switch e.Verdict {
	case "paused":
		s.say("Refused: budget %s is paused.", e.Budget)
	case "refused":
		if e.Limit == "" {
			s.say("Refused.")
		} else {
			s.say("Refused by limit %s.", e.Limit)
		}
	case "shadow_refused":
		s.say("Admitted, but limit %s would refuse it if it were not in shadow.", e.Limit)
	default:
		s.say("Admitted.")
	}
	if len(e.Counters) > 0 {
		s.counterHeader("COST", "VERDICT")
	}
	for _, d := range e.Counters {
		s.row(append(d.cells(), d.Cost.String(), d.Verdict)...)
	}
	for _, note := range e.Notes {
		s.say("%s", note)
	}
	return s.Flush()
}

// Print implements Answer.
func (j *Journal) Print(w io.Writer) error {
	s := newSheet(w)
	if len(j.Entries) == 0 {
		s.say("No entries.")
	} else {
		s.row("TIME", "BUDGET", "ACTION", "ORIGIN", "SIZE", "COST", "OUTCOME", "STATUS", "REQUEST", "KEYS")
	}
	for _, e := range j.Entries {
		var keys []string
		for _, line := range e.Keys {
			if line.Key != "" {
				keys = append(keys, line.Limit+"="+withRevealed(line.Key, line.Revealed))
			} else if e.Action != budget.ActionCharge {
				keys = append(keys, line.Limit)
			}
		}
		status := ""
		if e.Status != 0 {
			status = strconv.Itoa(e.Status)
		}
		s.row(stamp(e.Time), e.Budget, string(e.Action), e.Origin, e.Size, e.Price(), string(e.Outcome), status, e.RequestID, strings.Join(keys, " "))
	}
	return s.Flush()
}

// Price returns the cost with its unit, or nothing for an entry that has none.
func (e Entry) Price() string {
	if e.Action == budget.ActionPause || e.Action == budget.ActionResume {
		return ""
	}
	return withUnit(e.Cost, e.Unit)
}

// Print implements Answer.
func (h *History) Print(w io.Writer) error {
	s := newSheet(w)
	if len(h.Hours) == 0 {
		s.say("Nothing was spent or refused.")
	} else {
		s.row("HOUR", "BUDGET", "LIMIT", "SPENT", "REFUSED", "SHADOW REFUSED")
	}
	for _, hour := range h.Hours {
		s.row(stamp(hour.Hour), hour.Budget, cmp.Or(hour.Limit, "(requests)"), withUnit(hour.Spent, hour.Unit),
			strconv.FormatInt(hour.Refused, 10), strconv.FormatInt(hour.ShadowRefused, 10))
	}
	return s.Flush()
}

// Print implements Answer.
func (c *Change) Print(w io.Writer) error {
	s := newSheet(w)
	switch {
	case c.Granted != nil:
		s.say("Granted %s.", withUnit(*c.Granted, c.Unit))
	case c.Cleared != nil && *c.Cleared > 0:
		s.say("Cleared %s.", withUnit(*c.Cleared, c.Unit))
	default:
		s.say("This counter had no use to clear.")
	}
	s.counterHeader()
	s.row(c.cells()...)
	return s.Flush()
}

// Print implements Answer.
func (p *Pause) Print(w io.Writer) error {
	s := newSheet(w)
	for _, name := range p.Budgets {
		if p.Paused {
			s.say("Budget %s is paused: its spending requests get 503 until it is resumed.", name)
		} else {
			s.say("Budget %s is spending again, within its limits.", name)
		}
	}
	return s.Flush()
}
