package operator

import (
	"cmp"
	"context"
	"encoding/base64"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// The sizes of a page of counters or of journal entries.
const (
	DefaultPage = 1000
	MaxPage     = 50_000
)

// Counter is how much of one limit one key has used.
type Counter struct {
	Budget string `json:"budget"`
	Limit  string `json:"limit"`
	// Key is empty for a shared limit.
	Key      string `json:"key"`
	Revealed string `json:"revealed,omitempty"`
	// Allowance is the limit's amount for this key, plus grants.
	Allowance budget.Amount `json:"allowance"`
	Used      budget.Amount `json:"used"`
	Remaining budget.Amount `json:"remaining"`
	// ResetsAt is when room next returns, or nil if none will.
	ResetsAt *time.Time `json:"resets_at"`
	Unit     string     `json:"unit,omitempty"`
	Window   string     `json:"window"`
	Shadow   bool       `json:"shadow,omitempty"`
}

func counterOf(l *budget.Limit, key, revealed string, s budget.Standing) Counter {
	c := Counter{
		Budget: l.Budget, Limit: l.Name, Key: key,
		Allowance: s.Allowance, Used: s.Used, Remaining: s.Remaining(), ResetsAt: deadline(s.ResetsAt),
		Unit: l.Unit, Window: l.Window.String(), Shadow: l.Shadow,
	}
	if l.Reveal && l.Hashed() {
		c.Revealed = revealed
	}
	return c
}

func counterOfCharge(c *budget.Charge) Counter {
	return counterOf(c.Limit, c.Key, c.Revealed, c.Standing)
}

// Fullness returns the share of the allowance that is used. It is 0 for an unlimited one.
func (c Counter) Fullness() float64 {
	if c.Allowance == 0 {
		return 1
	}
	return c.Used.Float() / c.Allowance.Float()
}

// UsageQuery selects counters. Empty names select all.
type UsageQuery struct {
	Budget, Limit string
	// Top, if above 0, asks for so many of each limit's most used counters, and not for a page.
	Top int
	// Count is the size of the page, and After the Next of the page before.
	Count int
	After string
}

// Usage is a page of counters, ordered by budget, limit and key.
type Usage struct {
	Counters []Counter `json:"counters"`
	Next     string    `json:"next,omitempty"`
	// Omitted is the number of live counters that Top left out.
	Omitted int `json:"omitted,omitempty"`
	// Paused names the selected budgets that are paused.
	Paused []string `json:"paused,omitempty"`
}

// Usage returns the live counters, and those of shared limits even when unused.
func (c *Console) Usage(ctx context.Context, store budget.Store, q UsageQuery) (*Usage, error) {
	budgets, err := c.budgetOrAll(q.Budget)
	if err != nil {
		return nil, err
	}
	limits, err := limitsNamed(budgets, q.Limit)
	if err != nil {
		return nil, err
	}
	usage := &Usage{Counters: []Counter{}}
	for _, b := range budgets {
		state, err := store.State(ctx, b.Name)
		if err != nil {
			return nil, err
		}
		if state.Paused {
			usage.Paused = append(usage.Paused, b.Name)
		}
	}
	if q.Top == 0 {
		return usage, c.fillPage(ctx, store, usage, limits, q)
	}
	if q.After != "" || q.Count != 0 {
		return nil, invalid("top is not paged, so it takes neither count nor after")
	}
	return usage, c.fillTop(ctx, store, usage, limits, q.Top)
}

func (c *Console) fillTop(ctx context.Context, store budget.Store, usage *Usage, limits []*budget.Limit, top int) error {
	summary, err := store.Summary(ctx, limits)
	if err != nil {
		return err
	}
	for i, l := range limits {
		counters, err := c.counters(ctx, store, budget.CounterQuery{Limit: l, Count: top, MostUsed: true})
		if err != nil {
			return err
		}
		usage.Counters = append(usage.Counters, counters...)
		if len(counters) == top {
			usage.Omitted += max(summary.Limits[i].Keys-top, 0)
		}
	}
	return nil
}

func (c *Console) fillPage(ctx context.Context, store budget.Store, usage *Usage, limits []*budget.Limit, q UsageQuery) (err error) {
	var after string
	if q.After != "" {
		if limits, after, err = resume(limits, q.After); err != nil {
			return err
		}
	}
	count := cmp.Or(q.Count, DefaultPage)
	for _, l := range limits {
		// One more than fits tells whether there is another page.
		counters, err := c.counters(ctx, store, budget.CounterQuery{Limit: l, Count: count + 1 - len(usage.Counters), After: after})
		if err != nil {
			return err
		}
		after = ""
		if usage.Counters = append(usage.Counters, counters...); len(usage.Counters) > count {
			usage.Counters = usage.Counters[:count]
			last := usage.Counters[count-1]
			usage.Next = base64.RawURLEncoding.EncodeToString([]byte(position(last.Budget, last.Limit) + last.Key))
			break
		}
	}
	return nil
}

func position(budget, limit string) string { return budget + "\x00" + limit + "\x00" }

// resume returns the limits that are left at a cursor, and the key to go on after in the first.
func resume(limits []*budget.Limit, cursor string) (rest []*budget.Limit, after string, err error) {
	text, err := base64.RawURLEncoding.DecodeString(cursor)
	i := slices.IndexFunc(limits, func(l *budget.Limit) bool {
		return strings.HasPrefix(string(text), position(l.Budget, l.Name))
	})
	switch {
	case err != nil || i < 0:
		return nil, "", budget.ErrBadCursor
	case limits[i].Shared():
		return limits[i+1:], "", nil
	}
	return limits[i:], string(text[len(position(limits[i].Budget, limits[i].Name)):]), nil
}

// counters answers q, whose Amounts it fills in. A shared limit always has its one counter.
func (c *Console) counters(ctx context.Context, store budget.Store, q budget.CounterQuery) ([]Counter, error) {
	l := q.Limit
	if !counts(l) {
		return nil, nil
	}
	if l.Shared() {
		counter, err := peek(ctx, store, l.Charge(nil, nil, 0))
		return []Counter{counter}, err
	}
	if q.Amounts = c.planned()[l].amounts; l.Hashed() {
		hasher, err := store.Hasher(ctx)
		if err != nil {
			return nil, err
		}
		q.Amounts = l.Amounts(hasher)
	}
	live, err := store.Counters(ctx, q)
	counters := make([]Counter, len(live))
	for i, counter := range live {
		counters[i] = counterOf(l, counter.Key, counter.Revealed, counter.Standing)
	}
	return counters, err
}

func peek(ctx context.Context, store budget.Store, charge budget.Charge) (Counter, error) {
	r := budget.Request{Budget: charge.Limit.Budget, Charges: []budget.Charge{charge}}
	err := store.Peek(ctx, &r, budget.Current)
	return counterOfCharge(&r.Charges[0]), err
}
