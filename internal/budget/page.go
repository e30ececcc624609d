package budget

import (
	"cmp"
	"slices"
	"strings"
)

// CounterQuery selects a page of one limit's counters.
type CounterQuery struct {
	Limit *Limit
	// Amounts is what Limit.Amounts returns.
	Amounts map[string]Amount
	// Count is the size of the page.
	Count int
	// MostUsed orders the page by use, from the highest. Otherwise it is ordered
	// by key, and starts after the key After unless that is empty.
	MostUsed bool
	After    string
}

// Page picks the counters that answer a query out of all of a limit's, in
// memory that follows the page and not the limit.
type Page struct {
	query    CounterQuery
	counters []Counter
	full     bool // counters[query.Count-1] is the one to beat
}

// NewPage returns an empty page for q, whose Count is above 0.
func NewPage(q CounterQuery) *Page { return &Page{query: q} }

// Offer considers one counter.
func (p *Page) Offer(key, revealed string, slots []Slot, now Instant) {
	q := &p.query
	if !q.MostUsed && (q.After != "" && key <= q.After || p.full && key > p.counters[q.Count-1].Key) {
		return
	}
	amount, listed := q.Amounts[key]
	if !listed {
		amount = q.Limit.Amount
	}
	if !slices.ContainsFunc(slots, func(s Slot) bool { return s.Used != 0 && s.Counts(now) }) {
		return
	}
	c := Counter{Key: key, Revealed: revealed, Standing: Judge(slots, q.Limit.Window, amount, 0, now)}
	if p.full && p.compare(c, p.counters[q.Count-1]) > 0 {
		return
	}
	if p.counters = append(p.counters, c); len(p.counters)/2 >= q.Count {
		p.counters = p.Counters()
		p.full = len(p.counters) == q.Count
	}
}

// Counters returns the page, in order.
func (p *Page) Counters() []Counter {
	slices.SortFunc(p.counters, p.compare)
	p.counters = slices.CompactFunc(p.counters, func(a, b Counter) bool { return a.Key == b.Key })
	return p.counters[:min(len(p.counters), p.query.Count)]
}

func (p *Page) compare(a, b Counter) int {
	if p.query.MostUsed && a.Standing.Used != b.Standing.Used {
		return cmp.Compare(b.Standing.Used, a.Standing.Used)
	}
	return strings.Compare(a.Key, b.Key)
}
