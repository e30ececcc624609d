package operator

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/meter"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Level is how much something should worry the operator.
type Level string

// The levels. Trouble means that callers in general are not served, or that money is not under control.
const (
	OK      Level = "ok"
	Warning Level = "warning"
	Trouble Level = "trouble"
)

func (l Level) rank() int { return slices.Index([]Level{OK, Warning, Trouble}, l) }

// Finding is something that the operator should know. One caller who has used
// up an allowance is none: that is what allowances are for.
type Finding struct {
	Level Level `json:"level"`
	// Kind is a word for programs, such as refusing or upstream.
	Kind   string `json:"kind"`
	Budget string `json:"budget,omitempty"`
	Limit  string `json:"limit,omitempty"`
	Title  string `json:"title"`
	Text   string `json:"text"`
	// Command helps with it.
	Command string `json:"command,omitempty"`
	// Cause may name a server, so the dashboard leaves it out.
	Cause string `json:"cause,omitempty"`
}

const (
	// NearlySpent is the fullness from which a counter is worth a warning.
	NearlySpent = 0.8
	// lowWalletDays is how few days a wallet may last before it is worth a warning.
	lowWalletDays = 3
)

// Roughly returns a length of time in words: "40 seconds", "5 hours".
func Roughly(d time.Duration) string {
	return strings.TrimPrefix(refusal.Roughly(budget.Micros(max(d, time.Second).Microseconds())), "about ")
}

// Moment returns a time to come in words: "00:00 UTC, in 9 hours".
func (s *Status) Moment(t time.Time) string {
	layout := "15:04 MST"
	if t.Sub(s.Time) >= 24*time.Hour {
		layout = "2 Jan " + layout
	}
	return t.Add(time.Minute-1).In(s.Zone()).Format(layout) + ", in " + Roughly(t.Sub(s.Time))
}

func (s *Status) examineLedger() {
	switch age := s.Time.Sub(s.LedgerCreated); {
	case len(s.survey.budgets) == 0:
		s.Findings = append(s.Findings, Finding{Level: Warning, Kind: "no_budget", Title: "No budget is configured", Text: "Nothing is limited."})
	case age < time.Hour:
		s.Findings = append(s.Findings, Finding{Level: OK, Kind: "ledger_new", Title: "The ledger is new", Text: fmt.Sprintf(
			"It was created %s ago. Unless this is a first start, the old one was lost and every limit began again at zero.", Roughly(age))})
	}
}

// examine adds the findings about one budget.
func (s *Status) examine(b budgetSurvey) {
	state := s.survey.states[b.Name]
	found := []*Finding{s.failure(b.upstream, "upstream", b.Name), s.failure(b.price, "price", b.Name)}
	if state.paused {
		found = slices.Insert(found, 0, &Finding{Level: Trouble, Kind: "paused", Title: "Budget " + b.Name + " is paused",
			Text: "Its spending requests get 503.", Command: "caddy budget resume " + b.Name})
	}
	if b.distrusting {
		found = append(found, &Finding{Level: Trouble, Kind: "distrust", Title: "The upstream of " + b.Name + " served a false payment",
			Text: "Requests that claim to pay count as free ones. Mend the upstream's check of payments, and then resume.", Command: "caddy budget resume " + b.Name})
	}
	for _, l := range b.Limits {
		if f := s.examineLimit(l, state); f != nil {
			f.Limit, f.Title = l.Name, fmt.Sprintf("Limit %q of %s %s", l.Name, b.Name, f.Title)
			found = append(found, f)
		}
	}
	if b.wallet != nil {
		found = append(found, s.examineWallet(b.wallet)...)
	}
	if b.Shadow {
		found = append(found, &Finding{Level: OK, Kind: "shadow", Title: "Budget " + b.Name + " is in shadow", Text: "It counts, and refuses nothing."})
	}
	for _, f := range found {
		if f != nil {
			f.Budget = b.Name
			s.Findings = append(s.Findings, *f)
		}
	}
}

// failure returns the finding about a run of failures, if there is one.
func (s *Status) failure(run meter.Failure, kind, name string) *Finding {
	if run.Count == 0 {
		return nil
	}
	f := &Finding{Level: Warning, Kind: kind, Title: "The upstream of " + name + " is failing"}
	requests, latest := "request", ""
	if run.Count > 1 {
		requests, latest = (budget.Amount(run.Count) * budget.One).In("requests"), "most recently "
	}
	what := fmt.Sprintf("failed, %swith status %d", latest, run.Status)
	switch {
	case kind == "price":
		f.Title, what = "Budget "+name+" cannot find out prices", "got 503, because the server that knows the price did not tell it"
	case run.Status == 0:
		what = "failed, " + latest + "with no answer"
	}
	if run.Down() {
		f.Level = Trouble
	}
	f.Text = fmt.Sprintf("The last %s %s. That was %s ago.", requests, what, Roughly(s.Time.Sub(run.Last.Time())))
	return f
}

// examineLimit returns the worst that is to be said about l, with a title that follows its name.
func (s *Status) examineLimit(l *budget.Limit, state budgetState) *Finding {
	target := l.Budget + " " + l.Name
	switch {
	case state.lost[l]:
		return &Finding{Level: Trouble, Kind: "repaired", Title: "is used up for every key",
			Text: "A repair of the ledger may have lost some of its counters.", Command: "caddy budget reset " + target}
	case hasKeys(l) && l.MaxKeys > 0 && s.survey.totals[l].Keys >= l.MaxKeys:
		return &Finding{Level: Warning, Kind: "max_keys", Title: "has reached max_keys", Text: "New callers share the counter " + budget.OverflowKey + "."}
	case state.shared[l] == nil:
		return nil
	}
	c := counterOf(l, state.shared[l])
	f := &Finding{Level: Warning, Text: fmt.Sprintf("It has used %s of %s %s.", figure(c.Used, l.Unit), l.Format(c.Allowance), l.Window.Phrase())}
	switch {
	case c.Allowance == 0 && l.Terms.Match:
		return nil // it forbids some requests, as it is meant to
	case c.Allowance == 0:
		f.Level, f.Kind, f.Title, f.Text = Trouble, "refusing", "admits nothing", "Its amount is 0."
	case c.Refusing:
		f.Level, f.Kind, f.Title, f.Command = Trouble, "refusing", "is refusing", "caddy budget journal "+l.Budget
	case !spends(l):
		return nil // being full for a moment is normal
	case c.Remaining == 0:
		f.Kind, f.Title = "used_up", "is used up"
	case !s.runsOut[l].IsZero():
		f.Kind, f.Title = "running_out", "runs out in "+Roughly(s.runsOut[l].Sub(s.Time))+" at this pace"
	case c.Fullness() >= NearlySpent:
		f.Kind, f.Title = "nearly_spent", fmt.Sprintf("is %d%% used", int(100*c.Fullness()))
	default:
		return nil
	}
	if c.ResetsAt != nil {
		f.Text += " Room returns at " + s.Moment(*c.ResetsAt) + "."
	}
	if l.Shadow {
		f.Level, f.Text = Warning, f.Text+" It is in shadow, so it refuses nothing."
	}
	return f
}

func (s *Status) examineWallet(w *Wallet) (found []*Finding) {
	if w.OutsideLately > 0 {
		found = append(found, &Finding{Level: Trouble, Kind: "outside", Title: w.OutsideLately.In(w.Unit) + " went around the gateway",
			Text: "The wallet paid that in the last 24 hours, and budget " + w.Budget + " saw no request for it.", Command: outsideCommand(w.Budget)})
	}
	if w.Error != "" {
		found = append(found, &Finding{Level: Warning, Kind: "reconcile", Title: w.title() + " cannot be read",
			Text: "Bee may be down or syncing. Spending around the gateway is not seen meanwhile.", Cause: w.Error, Command: "caddy budget reconcile " + w.Budget})
	}
	low := &Finding{Level: Trouble, Kind: "wallet_low", Text: "Purchases fail until it is funded."}
	switch {
	case w.Time == nil:
		return found
	case w.Balance == 0:
		low.Title = w.title() + " is empty"
	case w.Gas == 0:
		low.Title = w.title() + " has no gas"
	case w.DaysLeft != nil && *w.DaysLeft < lowWalletDays:
		low.Level, low.Title = Warning, w.title()+" lasts "+w.Lasts()
		low.Text = fmt.Sprintf("It holds %s, and spends %s a day.", w.Balance.In(w.Unit), w.Pace.In(w.Unit))
	default:
		return found
	}
	return append(found, low)
}
