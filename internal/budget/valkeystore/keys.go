package valkeystore

import (
	"hash/crc32"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// keys names what one budget has on the server. They share a hash tag, so that
// one script may use them all in a cluster.
type keys struct {
	base string
	// state is a hash of the clock and the fields named below.
	state string
	// owners is a sorted set of the hashes in which gateways list their flights,
	// each with the serial of its gateway's last message.
	owners  string
	history string
	// days is a sorted set of the hashes of day totals, by date.
	days string
	// memos is a hash, and memoEnds a sorted set of the names in it that end.
	memos, memoEnds string
	// shelves are the journal's streams.
	shelves [budget.Shelves]string
}

func keysOf(prefix, name string) keys {
	base := prefix + ":{" + url.QueryEscape(name) + ".}:" // the dot keeps a tag from being empty
	return keys{
		base: base, state: base + "state", owners: base + "owners", history: base + "history",
		days: base + "days", memos: base + "memos", memoEnds: base + "memo-ends",
		shelves: [...]string{budget.ShelfCharges: base + "journal", budget.ShelfRefunds: base + "refunds", budget.ShelfActions: base + "actions"},
	}
}

func (k *keys) day(id dayID) string {
	return k.base + "day:" + url.QueryEscape(id.limit) + ":" + strconv.Itoa(int(id.date))
}

// The fields of a budget's state.
const (
	fieldPaused   = "paused"
	fieldEntries  = "entries"   // how many each shelf holds
	fieldUpgraded = "upgraded"  // the last serial of format 1, until its journal is in the day totals
	fieldSpent    = "spent:"    // and a limit: its total
	fieldTable    = "table:"    // and a table: the sum of the window that dated its slots, or windowMixed
	fieldImported = "imported:" // and the id of a ledger file: when that had last changed

	windowMixed = "mixed"
)

// The figures that history holds.
const (
	figureSpent         = "spent"
	figureRefused       = "refused"
	figureShadowRefused = "shadow"
)

// parseHistoryField reads a field that message.history wrote.
func parseHistoryField(field string) (start budget.Micros, figure, limit string) {
	number, rest, _ := strings.Cut(field, " ")
	figure, limit, _ = strings.Cut(rest, " ")
	return parseTime(number), figure, limit
}

// parseTime reads a time that this package wrote.
func parseTime(text string) budget.Micros {
	n, _ := strconv.ParseInt(text, 10, 64)
	return budget.Micros(n)
}

func formatTime(t budget.Micros) string { return strconv.FormatInt(int64(t), 10) }

// tableID names a table. While a limit is concurrent it counts in a table apart,
// so that no use is carried into or out of it.
type tableID struct {
	budget.TableID
	concurrent bool
}

func idOf(l *budget.Limit) tableID { return tableID{l.Table(), l.Window.Concurrent()} }

const concurrentSuffix = ":concurrent"

// table is the counters of one limit.
type table struct {
	id tableID
	// counters is a hash. The next three are sorted sets of its keys: by when they
	// expire, to count them; by when they fade, to delete them; and by key, to page them.
	counters, live, fading, order string
	// amounts is a hash of what SetAmount has set.
	// The budget's state has amountsField while that is not empty.
	amounts, amountsField string
	// refused are hashes of each key's lastRefusal, the newer first.
	refused [2]string
	field   string
	// window dates the table's charges. It is nil until a limit with counters claims it.
	window atomic.Pointer[window]
}

type window struct {
	*budget.Window
	sum int // of its signature
}

func windowOf(w *budget.Window) *window { return &window{w, signatureSum(w.Signature())} }

// write tells the script how to date charges at about the time wall. w may be nil.
func (w *window) write(p *packer, wall budget.Micros) {
	if w == nil {
		p.count(0)
		p.times(0, 0, 0, 0, 0)
		return
	}
	span, length := w.Span(wall), budget.Micros(0)
	if w.Rolling() {
		length = w.Length(wall)
	}
	p.count(w.sum)
	p.times(span.From, span.To, span.Expires, length, w.Life(wall))
}

func signatureSum(signature string) int { return int(crc32.ChecksumIEEE([]byte(signature)) >> 1) }

func newTable(k *keys, id tableID) *table {
	name := url.QueryEscape(id.Limit) + ":" + url.QueryEscape(id.By)
	amounts := "amounts:" + name
	if id.concurrent {
		name += concurrentSuffix
	}
	key := func(kind string) string { return k.base + kind + ":" + name }
	return &table{
		id: id, field: fieldTable + name, counters: key("counters"), live: key("live"), fading: key("fading"), order: key("order"),
		amounts: k.base + amounts, amountsField: amounts, refused: [2]string{key("refused"), key("refused-before")},
	}
}

// parseTableField returns the table that a field of a budget's state stands for.
func parseTableField(name, field string) (id tableID, ok bool) {
	rest, ok := strings.CutPrefix(field, fieldTable)
	limit, by, _ := strings.Cut(rest, ":")
	by, concurrent := strings.CutSuffix(by, concurrentSuffix)
	limit, _ = url.QueryUnescape(limit) // newTable escaped both
	by, _ = url.QueryUnescape(by)
	return tableID{budget.TableID{Budget: name, Limit: limit, By: by}, concurrent}, ok
}

// windowFor returns the window in which a charge to l is judged.
func (t *table) windowFor(l *budget.Limit) *budget.Window {
	if counted(l) {
		return t.window.Load().Window
	}
	return l.Window
}

func counted(l *budget.Limit) bool { return l.Window.HasCounters() }
