package operator

import (
	"cmp"
	"context"
	"encoding/base64"
	"iter"
	"math"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// The sizes of a page of counters or of journal entries.
const (
	DefaultPage = 1000
	MaxPage     = 50_000
	// everything is the size of a page that leaves nothing out.
	everything = math.MaxInt32
)

// UsageQuery selects counters. Empty names select all.
type UsageQuery struct {
	Budget, Limit string
	// Top, if above 0, asks for so many of each limit's most used counters, and not for a page.
	Top int
	// Count is the size of a page, and After the Next of the page before.
	Count int
	After string
	// All asks for every page. They come from one pass over the ledger, where each
	// page that is asked for by itself may take a pass of its own.
	All bool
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

// Usage returns the pages of the counters that are live, shared, or have an amount set.
func (c *Console) Usage(ctx context.Context, store budget.Store, q UsageQuery) (iter.Seq[Answer], error) {
	limits, err := c.limits(q.Budget, q.Limit)
	if err != nil {
		return nil, err
	}
	if q.Top > 0 && (q.After != "" || q.Count != 0 || q.All) {
		return nil, invalid("top is not paged, so it takes neither count, after nor all")
	}
	limits, after, err := resume(where(limits, hasCounters), q.After)
	if err != nil {
		return nil, err
	}
	budgets, _ := c.budgetOrAll(q.Budget)
	standings, err := readStandings(ctx, store, budgets)
	if err != nil {
		return nil, err
	}
	listing := usageListing{limits: limits, set: standings.set, pageSize: cmp.Or(q.Count, DefaultPage), all: q.All}
	for _, b := range budgets {
		if standings.states[b.Name].paused {
			listing.paused = append(listing.paused, b.Name)
		}
	}
	// One more than fits tells whether there is another page.
	fetch := budget.CounterQuery{Count: cmp.Or(q.Top, listing.pageSize+1), MostUsed: q.Top > 0}
	if q.All {
		fetch.Count = everything
	}
	listing.counters, err = each(limits, func(l *budget.Limit) ([]budget.Counter, error) {
		if l.Shared() {
			return []budget.Counter{*standings.states[l.Budget].shared[l]}, nil
		}
		fetch := fetch
		if fetch.Limit = l; l == limits[0] {
			fetch.After = after
		}
		live, err := c.liveCounters(ctx, store, fetch)
		return withUnused(fetch, live, standings.set.unused(l)), err
	})
	if err != nil || q.Top == 0 {
		return listing.pages, err
	}
	summary, err := store.Summary(ctx, limits)
	for i, totals := range summary.Limits {
		if len(listing.counters[i]) == q.Top {
			listing.omitted += max(totals.Keys-q.Top, 0)
		}
	}
	listing.pageSize = everything
	return listing.pages, err
}

// usageListing is the counters of each limit, before they are cut into pages.
type usageListing struct {
	limits            []*budget.Limit
	counters          [][]budget.Counter
	set               setAmounts
	paused            []string
	pageSize, omitted int
	all               bool
}

func (u usageListing) pages(yield func(Answer) bool) {
	page := &Usage{Counters: []Counter{}, Paused: u.paused, Omitted: u.omitted}
	for i, l := range u.limits {
		for j := range u.counters[i] {
			if len(page.Counters) == u.pageSize {
				last := page.Counters[u.pageSize-1]
				page.Next = base64.RawURLEncoding.EncodeToString([]byte(position(last.Budget, last.Limit) + last.Key))
				if !yield(page) || !u.all {
					return
				}
				page = &Usage{Paused: u.paused}
			}
			page.Counters = append(page.Counters, u.set.counterOf(l, &u.counters[i][j]))
		}
	}
	yield(page)
}

func position(budget, limit string) string { return budget + "\x00" + limit + "\x00" }

// resume returns the limits that are left at a cursor, and the key to go on after in the first.
func resume(limits []*budget.Limit, cursor string) (rest []*budget.Limit, after string, err error) {
	if cursor == "" {
		return limits, "", nil
	}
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
