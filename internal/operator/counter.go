package operator

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// CallerKey is the key of a counter, which is empty for a shared limit.
type CallerKey struct {
	Key      string `json:"key"`
	Revealed string `json:"revealed,omitempty"`
	// Name is budget.Limit.CallerName, or the pattern of a for line, where that is not the key itself.
	Name string `json:"name,omitempty"`
}

// callerKeyOf takes a key as a store has it. The limit is nil if it has left the config.
func callerKeyOf(l *budget.Limit, key, revealed string) CallerKey {
	k := CallerKey{Key: key}
	if text := budget.RevealedText(revealed); text != key && (l == nil || l.Reveal && l.Hashed()) {
		k.Revealed = text
	}
	// Only these have another name, and a listing may have a million keys.
	if l != nil && (k.Revealed != "" || strings.Contains(key, "xn--")) {
		if name := l.CallerName(key, revealed); name != key {
			k.Name = name
		}
	}
	return k
}

// Label returns the key as a person best knows it. The commands accept that too.
func (k CallerKey) Label() string { return cmp.Or(k.Name, budget.Printable(k.Key)) }

// Counter is how much of one limit one key has used.
type Counter struct {
	Budget string `json:"budget"`
	Limit  string `json:"limit"`
	CallerKey
	// Allowance is the limit's amount for this key, plus grants.
	Allowance budget.Amount `json:"allowance"`
	Used      budget.Amount `json:"used"`
	Remaining budget.Amount `json:"remaining"`
	// ResetsAt is when room next returns, or nil if none will. For a counter that
	// is refusing, it is when the refused request will fit.
	ResetsAt *time.Time `json:"resets_at"`
	Unit     string     `json:"unit,omitempty"`
	Window   string     `json:"window"`
	Shadow   bool       `json:"shadow,omitempty"`
	// Set is the amount that the operator has set, over the config's.
	Set *budget.Amount `json:"set,omitempty"`
	// Refusing says that the counter refused a request lately, and would refuse it again.
	Refusing bool `json:"refusing,omitempty"`
}

// Fullness returns the share of the allowance that is used. It is 0 for an unlimited one.
func (c Counter) Fullness() float64 {
	if c.Allowance == 0 {
		return 1
	}
	return c.Used.Float() / c.Allowance.Float()
}

// setAmounts holds the amounts that operators have set, by limit and key.
type setAmounts map[*budget.Limit]map[string]budget.Amount

func readSetAmounts(ctx context.Context, store budget.Store, limits []*budget.Limit) (setAmounts, error) {
	limits = where(limits, hasCounters)
	amounts, err := store.SetAmounts(ctx, limits)
	set := setAmounts{}
	for i := range amounts {
		set[limits[i]] = amounts[i]
	}
	return set, err
}

func counterOf(l *budget.Limit, from *budget.Counter) Counter {
	s := from.Standing
	return Counter{
		Budget: l.Budget, Limit: l.Name, CallerKey: callerKeyOf(l, from.Key, from.Revealed),
		Allowance: s.Allowance, Used: s.Used, Remaining: s.Remaining(), ResetsAt: deadline(s.ResetsAt),
		Unit: l.Unit, Window: l.Window.String(), Shadow: l.Shadow, Refusing: from.RefusedAt != 0,
	}
}

func counterOfCharge(c *budget.Charge) Counter {
	counter := counterOf(c.Limit, &budget.Counter{Key: c.Key, Revealed: c.Revealed, Standing: c.Standing})
	if c.Set {
		counter.Set = new(c.Amount)
	}
	return counter
}

func (set setAmounts) counterOf(l *budget.Limit, from *budget.Counter) Counter {
	c := counterOf(l, from)
	if amount, ok := set[l][from.Key]; ok {
		c.Set = new(amount)
	}
	return c
}

func (set setAmounts) countersOf(l *budget.Limit, from []budget.Counter) []Counter {
	counters := make([]Counter, len(from))
	for i := range from {
		counters[i] = set.counterOf(l, &from[i])
	}
	return counters
}

// unused returns a counter without use for each key of l whose amount is set.
func (set setAmounts) unused(l *budget.Limit) []budget.Counter {
	counters := make([]budget.Counter, 0, len(set[l]))
	for key, amount := range set[l] {
		counters = append(counters, budget.Counter{Key: key, Standing: budget.Standing{Allowance: amount}})
	}
	return counters
}

// liveCounters answers q, which is about a limit that has keys, and whose Amounts it fills in.
func (c *Console) liveCounters(ctx context.Context, store budget.Store, q budget.CounterQuery) ([]budget.Counter, error) {
	if q.Amounts = c.planned()[q.Limit].amounts; q.Amounts == nil {
		hasher, err := store.Hasher(ctx)
		if err != nil {
			return nil, err
		}
		q.Amounts = q.Limit.Amounts(hasher)
	}
	return store.Counters(ctx, q)
}

// withUnused adds to a page of live counters those of unused that belong on it.
// Of several with one key, the first counts.
func withUnused(q budget.CounterQuery, live, unused []budget.Counter) []budget.Counter {
	if len(unused) == 0 {
		return live
	}
	seen := make(map[string]bool, len(live))
	for i := range live {
		seen[live[i].Key] = true
	}
	for _, counter := range unused {
		if !seen[counter.Key] && counter.Key > q.After {
			live, seen[counter.Key] = append(live, counter), true
		}
	}
	slices.SortFunc(live, func(a, b budget.Counter) int {
		if q.MostUsed && a.Standing.Used != b.Standing.Used {
			return cmp.Compare(b.Standing.Used, a.Standing.Used)
		}
		return strings.Compare(a.Key, b.Key)
	})
	return first(live, q.Count)
}
