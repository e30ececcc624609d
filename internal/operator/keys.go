package operator

import (
	"context"
	"slices"
	"strings"

	"golang.org/x/net/idna"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

const (
	// keysPerPage is the size of a page of one limit's keys, and keysPerLimit of each limit's part of a search.
	keysPerPage  = 50
	keysPerLimit = 10
	// keyEntries is the size of a page of one key's entries.
	keyEntries = 25
)

// KeyQuery selects keys. Empty fields select all.
type KeyQuery struct {
	Budget, Limit string
	// Find is a part of a key or of its name, or the plain value behind a hash.
	Find string
	// Page counts from 0, and is for a query that names one limit.
	Page int
}

// KeyList is a page of one limit's keys: the most used first, and then those
// that have an amount of their own and no use.
type KeyList struct {
	Limit    *budget.Limit
	Counters []Counter
	More     bool
}

// Keys returns a list for each limit in which keys were found.
func (c *Console) Keys(ctx context.Context, store budget.Store, q KeyQuery) ([]KeyList, error) {
	limits, err := c.limits(q.Budget, q.Limit)
	if err != nil {
		return nil, err
	}
	limits = where(limits, hasKeys)
	hasher, err := store.Hasher(ctx)
	if err != nil {
		return nil, err
	}
	set, err := readSetAmounts(ctx, store, limits)
	if err != nil {
		return nil, err
	}
	skip, count := 0, keysPerLimit
	if q.Budget != "" && q.Limit != "" {
		skip, count = q.Page*keysPerPage, keysPerPage
	}
	lists, err := each(limits, func(l *budget.Limit) (KeyList, error) {
		needles := c.needles(l, hasher, q.Find)
		// One more than fits tells whether there is another page.
		fetch := budget.CounterQuery{Limit: l, Count: skip + count + 1, MostUsed: true}
		found, err := each(needles, func(needle string) ([]budget.Counter, error) {
			fetch := fetch
			fetch.Containing = needle
			return c.liveCounters(ctx, store, fetch)
		})
		unused := where(slices.Concat(set.unused(l), c.listed(l, hasher)), func(counter budget.Counter) bool {
			return slices.ContainsFunc(needles, func(needle string) bool {
				return strings.Contains(counter.Key, needle) || strings.Contains(budget.RevealedText(counter.Revealed), needle)
			})
		})
		counters := withUnused(fetch, found[0], append(slices.Concat(found[1:]...), unused...))
		page := first(counters[min(skip, len(counters)):], count)
		return KeyList{Limit: l, Counters: set.countersOf(l, page), More: len(counters) > skip+count}, err
	})
	return where(lists, func(list KeyList) bool { return len(list.Counters) > 0 }), err
}

// needles returns the texts of which one is in each stored key that a search means.
func (c *Console) needles(l *budget.Limit, hasher *budget.Hasher, text string) []string {
	needles := []string{text}
	if text == "" {
		return needles
	}
	if charge, err := c.byName[l.Budget].ParseKey(hasher, l, text); err == nil {
		needles = append(needles, charge.Key)
	}
	for _, d := range l.By {
		if d.Hashed() {
			needles = append(needles, hasher.Hash(d.Normalize(text)))
		}
	}
	if l.Keeps(budget.ByOrigin) {
		if entry, err := origin.ParseName(text); err == nil {
			needles = append(needles, c.byName[l.Budget].Bucket(l, entry))
		} else if host, err := idna.Lookup.ToASCII(text); err == nil && host != "" {
			needles = append(needles, host)
		}
	}
	slices.Sort(needles)
	return slices.Compact(needles)
}

// listed returns a counter without use for each key that the config names.
func (c *Console) listed(l *budget.Limit, hasher *budget.Hasher) (counters []budget.Counter) {
	if p := c.planned()[l]; p.keys != nil {
		for _, key := range p.keys {
			if !saysNothing(l) {
				counters = append(counters, budget.Counter{Key: key, Standing: budget.Standing{Allowance: p.amounts[key]}})
			}
		}
		return counters
	}
	patterns := l.PatternNames(hasher)
	for _, line := range l.ForLines(hasher) {
		if patterns[line.Key] == "" {
			counters = append(counters, budget.Counter{Key: line.Key, Revealed: line.Revealed, Standing: budget.Standing{Allowance: line.Amount}})
		}
	}
	return counters
}

// KeyRecord is all that is known about one counter.
type KeyRecord struct {
	Limit *budget.Limit
	Counter
	// Days holds what it spent on each of the last Days days on which it spent anything, up to Today.
	Days  []budget.ReportRow
	Today budget.Date
	// Entries is a page of its journal entries, and Next the cursor of the page after.
	Entries []CallerEntry
	Next    string
	Refused []Refused
}

// Key returns the record of one counter, with the page of entries that follows a cursor.
func (c *Console) Key(ctx context.Context, store budget.Store, t Target, after string) (*KeyRecord, error) {
	charge, err := c.find(ctx, store, t, (*budget.Limit).NeedCounters)
	if err != nil {
		return nil, err
	}
	l := charge.Limit
	if l.Shared() {
		return nil, invalid("limit %s has one counter for everyone", l.Name)
	}
	r := &KeyRecord{Limit: l, Today: budget.DateOf(budget.MicrosOf(c.options.Now()), l.Window.Zone())}
	if err := together(
		func() (err error) { r.Counter, err = c.counter(ctx, store, charge); return err },
		func() (err error) {
			r.Days, err = store.Report(ctx, budget.ReportQuery{Limit: l, Key: charge.Key, From: r.Today - Days + 1, To: r.Today, ByDay: true})
			return err
		},
		func() (err error) {
			r.Entries, r.Next, err = c.callerEntries(ctx, store, budget.JournalQuery{Budget: l.Budget, Limit: l.Name, Key: charge.Key, After: after, Count: keyEntries})
			return err
		},
	); err != nil {
		return nil, err
	}
	if n := len(r.Days); r.Revealed == "" && n > 0 {
		r.CallerKey = callerKeyOf(l, r.Key, r.Days[n-1].Revealed)
	}
	refusals, _ := c.Refusals(l.Budget, everything)
	r.Refused = first(where(refusals.Callers, func(refused Refused) bool { return refused.Limit == l.Name && refused.Key == r.Key }), refusedShown)
	return r, nil
}

// counter returns the counter of a charge. Only Store.Counters says whether it is
// refusing, so it asks for a page that begins with the key.
func (c *Console) counter(ctx context.Context, store budget.Store, charge budget.Charge) (Counter, error) {
	charge.Listed = true // its own counter, also at max_keys
	judged, err := peek(ctx, store, charge)
	if err != nil {
		return Counter{}, err
	}
	counter := counterOfCharge(&judged)
	justBefore := append([]byte(charge.Key), 0xff)
	justBefore[len(charge.Key)-1]--
	page, err := c.liveCounters(ctx, store, budget.CounterQuery{Limit: charge.Limit, After: string(justBefore), Count: 1})
	if len(page) == 1 && page[0].Key == charge.Key {
		set := counter.Set
		counter = counterOf(charge.Limit, &page[0])
		counter.Set = set
	}
	return counter, err
}
