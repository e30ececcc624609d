package budget

import (
	"cmp"
	"container/heap"
	"encoding/binary"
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
	// Refusing selects the keys that are refusing, also those with no live counter.
	Refusing bool
}

// Page picks the counters that answer a query out of all of a limit's, in
// memory that follows the page and not the limit. Add never sorts, so a store
// may call it under its lock. A store may add a counter twice.
type Page struct {
	query CounterQuery
	best  worstFirst
	// held has the keys in best. It is nil, and best is a plain list, until Count were added.
	held map[string]bool
}

// NewPage returns an empty page for q, whose Count is above 0.
func NewPage(q CounterQuery) *Page {
	return &Page{query: q, best: worstFirst{mostUsed: q.MostUsed}}
}

// Expect makes room for as many of n counters as the page may take.
func (p *Page) Expect(n int) {
	if p.query.Containing == "" {
		p.best.counters = slices.Grow(p.best.counters, min(n, p.query.Count))
	}
}

// Full reports whether the page has Count counters.
func (p *Page) Full() bool { return len(p.best.counters) >= p.query.Count }

// Add considers one counter.
func (p *Page) Add(stored *StoredCounter, now Instant) {
	q, best, key, full := &p.query, &p.best, stored.Key, p.Full()
	if !q.MostUsed && (q.After != "" && key <= q.After || full && key > best.counters[0].Key) {
		return
	}
	if !q.Refusing && !stored.Live(now) || !strings.Contains(key, q.Containing) && !strings.Contains(RevealedText(stored.Revealed), q.Containing) {
		return
	}
	c := stored.Counter(q.Limit, q.Amounts, now)
	if q.Refusing && c.RefusedAt == 0 {
		return
	}
	if p.held == nil {
		if best.counters = append(best.counters, c); p.Full() {
			p.makeHeap()
		}
		return
	}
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

func (p *Page) makeHeap() {
	p.held = make(map[string]bool, len(p.best.counters))
	p.best.counters = withoutRepeats(p.best.counters, p.held)
	heap.Init(&p.best)
}

func withoutRepeats(counters []Counter, seen map[string]bool) []Counter {
	return slices.DeleteFunc(counters, func(c Counter) bool {
		repeat := seen[c.Key]
		seen[c.Key] = true
		return repeat
	})
}

// Counters returns the page, in order. Nothing is added after it.
func (p *Page) Counters() []Counter {
	counters := p.best.counters
	if p.query.MostUsed {
		counters = withoutRepeats(counters, map[string]bool{})
		slices.SortFunc(counters, p.best.compare)
		return counters
	}
	order := OrderByKey(len(counters), func(i int) string { return counters[i].Key })
	sorted := make([]Counter, len(order))
	for n, i := range order {
		sorted[n] = counters[i]
	}
	return sorted
}

// OrderByKey returns the numbers from 0 to n-1 in the order of their keys, with
// one number for a key that is repeated. It sorts copies of each key's first bytes,
// since a million keys do not fit the CPU's cache.
func OrderByKey(n int, key func(i int) string) []int {
	items := make([]keyStart, n)
	for i := range items {
		var start [16]byte
		copy(start[:], key(i))
		items[i] = keyStart{binary.BigEndian.Uint64(start[:]), binary.BigEndian.Uint64(start[8:]), i}
	}
	compare := func(a, b keyStart) int {
		switch {
		case a.high != b.high:
			return cmp.Compare(a.high, b.high)
		case a.low != b.low:
			return cmp.Compare(a.low, b.low)
		}
		return strings.Compare(key(a.i), key(b.i))
	}
	sortByHigh(items, 56, compare)
	items = slices.CompactFunc(items, func(a, b keyStart) bool { return compare(a, b) == 0 })
	order := make([]int, len(items))
	for i := range items {
		order[i] = items[i].i
	}
	return order
}

// keyStart is the first 16 bytes of the key with the number i.
type keyStart struct {
	high, low uint64
	i         int
}

// sortByHigh sorts items that agree in the bytes of high above shift. It splits
// long lists by one byte at a time, so that the time grows only with their length.
func sortByHigh(items []keyStart, shift int, compare func(a, b keyStart) int) {
	const short = 256
	if len(items) <= short || shift < 0 {
		slices.SortFunc(items, compare)
		return
	}
	var next, end [256]int
	for i := range items {
		end[byte(items[i].high>>shift)]++
	}
	for b := 1; b < len(end); b++ {
		next[b], end[b] = end[b-1], end[b]+end[b-1]
	}
	start := 0
	for b := range end {
		for next[b] < end[b] {
			to := byte(items[next[b]].high >> shift)
			items[next[b]], items[next[to]] = items[next[to]], items[next[b]]
			next[to]++
		}
		sortByHigh(items[start:end[b]], shift-8, compare)
		start = end[b]
	}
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
