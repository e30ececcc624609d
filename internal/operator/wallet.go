package operator

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Wallet is what an upstream's own record says about the money that a budget guards.
type Wallet struct {
	Budget string `json:"budget"`
	// Time is when the record was last read. While it is nil, the balances and the pace are not known.
	Time    *time.Time    `json:"time"`
	Balance budget.Amount `json:"balance"`
	Unit    string        `json:"unit"`
	// Gas is what is left for fees.
	Gas     budget.Amount `json:"gas"`
	GasUnit string        `json:"gas_unit"`
	// Pace is what was spent a day over the last week. DaysLeft is nil if that is nothing.
	Pace     budget.Amount `json:"pace"`
	DaysLeft *float64      `json:"days_left"`
	// OutsideLately is what was spent around the gateway in the last 24 hours.
	OutsideLately budget.Amount `json:"outside_24h"`
	// Error is why the last try to read the record failed. It may name a server.
	Error string `json:"error,omitempty"`

	// outside holds the entries of the last Days days that went around the gateway.
	outside []budget.Entry
}

// Lasts says how long the balance lasts: "about 12 days".
func (w *Wallet) Lasts() string {
	switch {
	case w.DaysLeft == nil:
		return ""
	case *w.DaysLeft > 3650:
		return "over 10 years"
	}
	return "about " + Roughly(time.Duration(*w.DaysLeft*24*float64(time.Hour)))
}

// title names the wallet at the start of a sentence.
func (w *Wallet) title() string {
	if w.Budget == "wallet" {
		return "The wallet"
	}
	return "The wallet of " + w.Budget
}

func (w *Wallet) sentence() string {
	if w.Time == nil {
		return w.title() + " has not been read yet."
	}
	outlook := "Nothing was spent in the last week."
	if w.DaysLeft != nil {
		outlook = fmt.Sprintf("That lasts %s, at the last week's pace of %s a day.", w.Lasts(), w.Pace.In(w.Unit))
	}
	return fmt.Sprintf("%s holds %s, and %s for gas. %s", w.title(), w.Balance.In(w.Unit), w.Gas.In(w.GasUnit), outlook)
}

// walletUnit returns the unit of what is spent around a budget, which is nil if it has left the config.
func walletUnit(b *budget.Budget) string {
	if b == nil {
		return ""
	}
	if b.Reconciled != nil {
		if latest, _ := b.Reconciled(); latest != nil {
			return latest.Unit
		}
	}
	if i := slices.IndexFunc(b.Limits, func(l *budget.Limit) bool { return l.Priced }); i >= 0 {
		return b.Limits[i].Unit
	}
	return ""
}

func (c *Console) wallet(ctx context.Context, store budget.Store, b *budget.Budget, now time.Time) (w *Wallet, err error) {
	w = &Wallet{Budget: b.Name, Unit: walletUnit(b)}
	latest, failure := b.Reconciled()
	if failure != nil {
		w.Error = failure.Error()
	}
	if latest != nil {
		w.Time, w.Balance, w.Gas, w.Pace = new(latest.At.Time()), latest.Balance, latest.Gas, latest.Pace
		w.GasUnit = latest.GasUnit
		if days, spending := latest.DaysLeft(); spending {
			w.DaysLeft = new(math.Floor(100*days) / 100)
		}
	}
	w.outside, err = c.outside[b].read(ctx, store, b.Name, now)
	for _, e := range w.outside {
		if now.Sub(e.At.Time()) < 24*time.Hour {
			w.OutsideLately = w.OutsideLately.Plus(e.Cost)
		}
	}
	return w, err
}

// outsideLog remembers a budget's entries that went around the gateway, so that
// each scrape reads only the newest part of the journal.
type outsideLog struct {
	mu      sync.Mutex
	entries []budget.Entry
	readAt  time.Time
}

// clockSlack is how far an entry's time may lie before its writing, as clocks in a fleet differ.
const clockSlack = 5 * time.Minute

func (o *outsideLog) read(ctx context.Context, store budget.Store, name string, now time.Time) ([]budget.Entry, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	oldest := budget.MicrosOf(now.AddDate(0, 0, -Days-2))
	since := oldest
	if !o.readAt.IsZero() {
		since = max(since, budget.MicrosOf(o.readAt.Add(-clockSlack)))
	}
	fresh, _, err := entriesWith(ctx, store, budget.JournalQuery{Budget: name, Since: since, Count: everything}, budget.ActionOutside)
	if err != nil {
		return nil, err
	}
	o.entries = append(fresh, where(o.entries, func(e budget.Entry) bool { return oldest <= e.At && e.At < since })...)
	o.readAt = now
	return o.entries, nil
}

// Reconciliation is a wallet, and what one comparison with the journal found.
type Reconciliation struct {
	Wallet
	// Outside holds the entries that it added, and Confirmed the uncertain ones that it found to be kept.
	Outside   []Entry `json:"outside"`
	Confirmed []Entry `json:"confirmed"`
}

// Reconcile compares a budget's journal with the upstream's own record now. The
// name may be left out if only one budget has such a record.
func (c *Console) Reconcile(ctx context.Context, store budget.Store, name string) (*Reconciliation, error) {
	able := where(c.budgets, func(b *budget.Budget) bool { return b.Reconcile != nil })
	if name == "" && len(able) == 1 {
		name = able[0].Name
	}
	b, err := c.budget(name)
	switch {
	case len(able) == 0 && (err == nil || name == ""):
		return nil, invalid("only a budget with api bee can be reconciled, and the running config has none")
	case err != nil:
		return nil, err
	case b.Reconcile == nil:
		return nil, invalid("only a budget with api bee can be reconciled, such as %s", able[0].Name)
	}
	result, err := b.Reconcile(ctx, store)
	if err != nil {
		return nil, &Error{http.StatusServiceUnavailable, err.Error()}
	}
	wallet, err := c.wallet(ctx, store, b, c.options.Now())
	return &Reconciliation{*wallet, c.entriesOf(result.Outside), c.entriesOf(result.Confirmed)}, err
}

// Print implements Answer.
func (r *Reconciliation) Print(w io.Writer) error {
	s := newSheet(w)
	s.say("%s", r.sentence())
	if len(r.Outside)+len(r.Confirmed) == 0 {
		s.say("The comparison found nothing new.")
	}
	s.entries(slices.Concat(r.Outside, r.Confirmed))
	if r.OutsideLately > 0 {
		s.say("%s went around the gateway in the last 24 hours. See: %s", r.OutsideLately.In(r.Unit), outsideCommand(r.Budget))
	}
	return s.Flush()
}

func outsideCommand(name string) string { return "caddy budget journal " + name + " --action outside" }
