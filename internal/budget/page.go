package budget

import (
	"cmp"
	"container/heap"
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
	// Containing, if set, selects the counters with that text in their key or revealed key.
	Containing string
}

// Page picks the counters that answer a query out of all of a limit's, in
// memory that follows the page and not the limit. Offer never sorts, so a store
// may call it under its lock.
type Page struct {
	query CounterQuery
	best  worstFirst
	// held has the keys in best, because a store may offer a counter twice.
	held map[string]bool
}

// NewPage returns an empty page for q, whose Count is above 0.
func NewPage(q CounterQuery) *Page {
	return &Page{query: q, best: worstFirst{mostUsed: q.MostUsed}, held: map[string]bool{}}
}

// Offer considers one counter.
func (p *Page) Offer(key, revealed string, slots []Slot, now Instant) {
	q, best := &p.query, &p.best
	full := len(best.counters) == q.Count
	if !q.MostUsed && (q.After != "" && key <= q.After || full && key > best.counters[0].Key) {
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
	if full && best.compare(c, best.counters[0]) > 0 || p.held[key] {
		return
	}
	p.held[key] = true
	if !full {
		heap.Push(best, c)
		return
	}
	delete(p.held, best.counters[0].Key)
	best.counters[0] = c
	heap.Fix(best, 0)
}

// Counters returns the page, in order. Nothing is offered after it.
func (p *Page) Counters() []Counter {
	slices.SortFunc(p.best.counters, p.best.compare)
	return p.best.counters
}

// worstFirst is a heap whose root is the counter to beat.
type worstFirst struct {
	counters []Counter
	mostUsed bool
}

func (h *worstFirst) compare(a, b Counter) int {
	if h.mostUsed && a.Standing.Used != b.Standing.Used {
		return cmp.Compare(b.Standing.Used, a.Standing.Used)
	}
	return strings.Compare(a.Key, b.Key)
}

func (h *worstFirst) Len() int           { return len(h.counters) }
func (h *worstFirst) Less(i, j int) bool { return h.compare(h.counters[i], h.counters[j]) > 0 }
func (h *worstFirst) Swap(i, j int)      { h.counters[i], h.counters[j] = h.counters[j], h.counters[i] }
func (h *worstFirst) Push(c any)         { h.counters = append(h.counters, c.(Counter)) }
func (h *worstFirst) Pop() any           { panic("a page only replaces its worst counter") }
