package operator

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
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

// sheet prints sentences and aligned tables.
type sheet struct{ *tabwriter.Writer }

func newSheet(w io.Writer) sheet { return sheet{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (s sheet) row(cells ...string) {
	for i, cell := range cells {
		cells[i] = budget.Printable(cmp.Or(cell, "-"))
	}
	fmt.Fprintln(s, strings.Join(cells, "\t"))
}

func (s sheet) say(format string, args ...any) {
	fmt.Fprintln(s, budget.Printable(fmt.Sprintf(format, args...)))
}

// figure writes an amount so that a command takes it back: without its unit, unless it is a size in bytes.
func figure(a budget.Amount, unit string) string {
	if strings.EqualFold(unit, budget.UnitBytes) && a >= 1000*budget.One {
		return a.In(unit)
	}
	return a.String()
}

func withUnit(a budget.Amount, unit string) string {
	if text := figure(a, unit); text != a.String() || a == budget.Unlimited {
		return text
	}
	return strings.TrimSpace(a.String() + " " + unit)
}

// cell shows a revealed key beside its hash, which is what logs have.
func (k CallerKey) cell() string {
	if k.Revealed != "" {
		return k.Key + " (" + k.Revealed + ")"
	}
	return k.Label()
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
	return []string{
		c.Budget, c.Limit + noted(words([]bool{c.Shadow}, "shadow")), c.cell(), figure(c.Used, c.Unit),
		withUnit(c.Allowance, c.Unit) + noted(words([]bool{c.Set != nil}, "set")),
		figure(c.Remaining, c.Unit) + noted(words([]bool{c.Refusing}, "refusing")), c.Window, resets,
	}
}

func noted(note string) string {
	if note == "" {
		return ""
	}
	return " (" + note + ")"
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
		for _, line := range limit.Set {
			s.row(limit.Budget, limit.Limit, limit.keptBy(), line.cell(), withUnit(line.Amount, limit.Unit), per, "set", "")
		}
		for _, line := range limit.For {
			s.row(limit.Budget, limit.Limit, limit.keptBy(), line.cell(), withUnit(line.Amount, limit.Unit), per, "", "")
		}
		if len(limit.By) > 0 && len(limit.Set)+len(limit.For) > 0 {
			rest = "any other"
		}
		s.row(limit.Budget, limit.Limit, limit.keptBy(), rest, withUnit(limit.Amount, limit.Unit), per,
			words([]bool{limit.Refusing, limit.Shadow}, "refusing", "shadow"), limit.Terms.String())
	}
	if l.StoreError != "" {
		s.say("Pauses, refusals, set amounts and hashed keys are not shown: %s", l.StoreError)
	}
	return s.Flush()
}

// keptBy returns the limit's dimensions as a config has them.
func (l Limit) keptBy() string { return strings.Trim(fmt.Sprint(l.By), "[]") }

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
		s.row(append(d.cells(), figure(d.Cost, d.Unit), d.Verdict)...)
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
	}
	s.entries(j.Entries)
	return s.Flush()
}

func (s sheet) entries(entries []Entry) {
	if len(entries) > 0 {
		s.row("TIME", "BUDGET", "ACTION", "ORIGIN", "SIZE", "COST", "OUTCOME", "STATUS", "REQUEST", "KEYS", "DETAILS")
	}
	for _, e := range entries {
		var keys, details []string
		for _, line := range e.Keys {
			if line.Key != "" {
				keys = append(keys, line.Limit+"="+line.cell())
			} else if e.Action != budget.ActionCharge {
				keys = append(keys, line.Limit)
			}
		}
		for _, name := range slices.Sorted(maps.Keys(e.Details)) {
			details = append(details, name+"="+e.Details[name])
		}
		var from, cost, status string
		if e.Origin != "" {
			from = origin.Name(e.Origin)
		}
		if e.HasCost() {
			cost = withUnit(e.Cost, e.Unit)
		}
		if e.Status != 0 {
			status = strconv.Itoa(e.Status)
		}
		s.row(stamp(e.Time), e.Budget, string(e.Action), from, e.Size, cost, string(e.Outcome), status, e.RequestID,
			strings.Join(keys, " "), strings.Join(details, " "))
	}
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
	case c.Freed:
		s.say("Limit %s admits requests again. The counters that the repair saved still count.", c.Limit)
		return s.Flush()
	case c.Repeated:
		s.say("A grant with this id was made before, so nothing changed.")
	case c.Action == budget.ActionUnset:
		s.say("The config's amount applies.")
	case c.Action == budget.ActionSet && c.Allowance == 0:
		s.say("Blocked, until the amount is set again or unset.")
	case c.Action == budget.ActionSet && c.Set != nil:
		s.say("Set to %s, until it is set again or unset.", withUnit(*c.Set, c.Unit))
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
