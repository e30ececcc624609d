package dashboard

import (
	"cmp"
	"fmt"
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// tone is how much something should worry the operator. Its name is a CSS class.
type tone int

const (
	calm tone = iota
	warning
	trouble
)

func (t tone) String() string { return [...]string{"calm", "warning", "trouble"}[t] }

// nearlySpent is the fullness from which a counter is a warning.
const nearlySpent = 0.8

// view is what page.html shows. Overview is nil while the ledger is down.
type view struct {
	*operator.Overview
	Tone     tone
	Headline string
	Notices  []notice
	Cards    []card
	Choices  []choice
	Plots    []plot
}

// notice is a line under the headline.
type notice struct {
	Tone          tone
	Subject, Text string
}

type card struct {
	operator.Budget
	Tone   tone
	State  string
	Limits []limitView
}

type limitView struct {
	operator.Limit
	Rule   string
	Meters []meter
	// Rest is a sentence about the counters that have no meter.
	Rest string
}

type meter struct {
	operator.Counter
	Tone           tone
	Name, Width    string
	Outlook, Reset string
}

func downView() *view {
	return &view{Tone: trouble, Headline: "The ledger is unavailable", Notices: []notice{
		{trouble, "Every budget", "answers its spending requests with 503 until the ledger is back. Caddy's log names the cause."},
	}}
}

func newView(o *operator.Overview, query url.Values) *view {
	v := &view{Overview: o}
	var refusing []string
	for _, b := range o.Budgets {
		c := v.card(b)
		if c.Tone == trouble {
			refusing = append(refusing, b.Budget.Budget)
		}
		v.Cards, v.Tone = append(v.Cards, c), max(v.Tone, c.Tone)
	}
	slices.SortStableFunc(v.Notices, func(a, b notice) int { return cmp.Compare(b.Tone, a.Tone) })
	switch {
	case len(o.Budgets) == 0:
		v.Tone, v.Headline = warning, "No budget is configured, so nothing is limited"
		return v
	case len(refusing) > 0:
		v.Headline = "Refusing requests in " + strings.Join(refusing, ", ")
	case slices.ContainsFunc(v.lately(), func(h operator.Hour) bool { return h.Refused > 0 }):
		v.Tone, v.Headline = warning, "Some requests were refused since "+v.latelyStart().Format("15:04 UTC")
	default:
		v.Headline = "Nothing is refusing"
	}
	v.choosePlots(query)
	return v
}

func (v *view) card(b operator.BudgetOverview) card {
	c := card{Budget: b.Budget}
	note := func(t tone, subject, text string) {
		v.Notices, c.Tone = append(v.Notices, notice{t, subject, text}), max(c.Tone, t)
	}
	if b.Paused {
		note(trouble, b.Budget.Budget, "is paused: its spending requests get 503.")
	}
	for _, l := range b.Limits {
		c.Limits = append(c.Limits, v.limitView(l))
		if t, text := v.concern(l); t != calm {
			note(t, l.Budget+" / "+l.Limit.Limit, text)
		}
	}
	if c.State = [...]string{"admitting", "needs a look", "refusing"}[c.Tone]; b.Paused {
		c.State = "paused"
	}
	return c
}

// concern returns the worst that is to be said about a limit.
func (v *view) concern(l operator.LimitOverview) (tone, string) {
	shared, worst, refuses := len(l.By) == 0, trouble, "is refusing"
	if l.Shadow {
		worst, refuses = warning, "is in shadow, and would be refusing"
	}
	refused := v.refusedLately(l.Limit)
	switch {
	case l.Refusing && l.UsedUp > 0 && l.Fullest[0].ResetsAt != nil:
		return worst, refuses + "; room returns " + v.when(*l.Fullest[0].ResetsAt) + "."
	case l.Refusing:
		return worst, refuses + ": it has admitted nothing since its last refusal."
	case shared && l.UsedUp > 0 && l.Shadow && refused != "":
		return worst, refuses + ", with " + refused + "."
	case shared && l.UsedUp > 0 && l.Fullest[0].Used > 0:
		return warning, "is used up."
	case !shared && l.UsedUp > 0:
		keys := plural(l.UsedUp, "key")
		if l.Partial {
			keys = "at least " + keys
		}
		if refused != "" {
			return worst, refuses + ": used up for " + keys + ", with " + refused + "."
		}
		return warning, "is used up for " + keys + "."
	}
	for _, f := range l.Fullest {
		if !f.RunsOut.IsZero() {
			return warning, "runs out" + prefixed(" for ", keyName(f.Counter)) + " " + v.when(f.RunsOut) + " at this pace."
		}
	}
	if len(l.Fullest) > 0 && l.Fullest[0].Used > 0 && l.Fullest[0].Fullness() >= nearlySpent {
		return warning, fmt.Sprintf("is %d%% used%s.", int(100*l.Fullest[0].Fullness()), prefixed(" by ", keyName(l.Fullest[0].Counter)))
	}
	if refused != "" {
		return warning, "has had " + refused + "."
	}
	return calm, ""
}

func (v *view) latelyStart() time.Time { return v.Now.UTC().Truncate(time.Hour).Add(-time.Hour) }

// lately returns the history of this hour and the one before.
func (v *view) lately() []operator.Hour {
	i, _ := slices.BinarySearchFunc(v.Hours, v.latelyStart(), func(h operator.Hour, t time.Time) int { return h.Hour.Compare(t) })
	return v.Hours[i:]
}

// refusedLately says how often l has lately refused, if it has.
func (v *view) refusedLately(l operator.Limit) string {
	var n int64
	for _, h := range v.lately() {
		if h.Budget == l.Budget && h.Limit == l.Limit {
			n += h.Refused + h.ShadowRefused
		}
	}
	if n == 0 {
		return ""
	}
	return plural(int(n), "refusal") + " since " + v.latelyStart().Format("15:04 UTC")
}

var dimensionWords = strings.NewReplacer(" ", " and ", "{http.request.", "{")

func (v *view) limitView(l operator.LimitOverview) limitView {
	lv := limitView{Limit: l.Limit, Rule: "per " + l.Window + prefixed(", by ", dimensionWords.Replace(l.KeptBy()))}
	if l.Window == string(budget.PerRequest) {
		lv.Rest = "At most " + figure(l.Amount) + prefixed(" ", l.Unit) + " for one request."
		return lv
	}
	for _, f := range l.Fullest {
		lv.Meters = append(lv.Meters, v.meter(l, f))
	}
	if len(lv.Meters) == 0 {
		lv.Rest = "Nothing used."
	} else if more := l.Keys - len(lv.Meters); more > 0 {
		lv.Rest = "and " + plural(more, "more key")
	}
	return lv
}

func (v *view) meter(l operator.LimitOverview, f operator.Forecast) meter {
	m := meter{Counter: f.Counter, Name: keyName(f.Counter), Width: percent(min(f.Fullness(), 1))}
	switch {
	case f.Allowance == budget.Unlimited:
		m.Width = ""
	case f.Allowance == 0:
		m.Tone, m.Outlook = trouble, "admits nothing"
	case f.Remaining == 0:
		m.Tone, m.Outlook = trouble, "used up"
	case !f.RunsOut.IsZero():
		m.Tone, m.Outlook = warning, "runs out "+v.when(f.RunsOut)
	case f.Used > 0:
		if m.Outlook = "lasts at this pace"; f.Fullness() >= nearlySpent {
			m.Tone = warning
		}
	}
	if f.ResetsAt != nil {
		if m.Reset = "room returns "; l.Calendar {
			m.Reset = "resets "
		}
		m.Reset += v.when(*f.ResetsAt)
	}
	return m
}

func keyName(c operator.Counter) string {
	return strings.ReplaceAll(operator.Printable(cmp.Or(c.Revealed, c.Key)), "|", " · ")
}

// when says how far off a time is.
func (v *view) when(t time.Time) string {
	switch d := t.Sub(v.Now); {
	case d < 90*time.Second:
		return fmt.Sprintf("in %.0f s", max(math.Ceil(d.Seconds()), 1))
	case d < 90*time.Minute:
		return fmt.Sprintf("in %.0f min", d.Minutes())
	case d < 48*time.Hour:
		return fmt.Sprintf("in %.0f h", d.Hours())
	default:
		return fmt.Sprintf("in %.0f days", d.Hours()/24)
	}
}

// Stamp returns a time of day, after its date if that is not today.
func (v *view) Stamp(t time.Time) string {
	if t.UTC().Format(time.DateOnly) == v.Now.UTC().Format(time.DateOnly) {
		return t.UTC().Format(time.TimeOnly)
	}
	return t.UTC().Format("2 Jan 15:04")
}

func prefixed(prefix, text string) string {
	if text == "" {
		return ""
	}
	return prefix + text
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return count(int64(n)) + " " + noun
}

func count(n int64) string { return humanize.Comma(n) }

// figure returns an amount exactly, with its thousands marked.
func figure(a budget.Amount) string {
	if a == budget.Unlimited {
		return a.String()
	}
	_, fraction, _ := strings.Cut(a.String(), ".")
	return count(a.Whole()) + prefixed(".", fraction)
}

func percent(share float64) string { return strconv.FormatFloat(100*share, 'f', 2, 64) + "%" }
