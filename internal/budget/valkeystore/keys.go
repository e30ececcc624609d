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
	// state is a hash of the clock, the pause and the fields named below.
	state string
	// owners is a sorted set of the hashes in which gateways list their requests
	// in flight, each with the serial of its gateway's last call.
	owners  string
	history string
	// shelves are the journal's two streams.
	shelves [2]string
}

// The journal has two shelves, so that refunds can be dropped first.
const (
	shelfMain = iota
	shelfRefunds
)

func keysOf(prefix, name string) keys {
	base := prefix + ":{" + url.QueryEscape(name) + ".}:" // the dot keeps a tag from being empty
	return keys{
		base: base, state: base + "state", owners: base + "owners", history: base + "history",
		shelves: [2]string{shelfMain: base + "journal", shelfRefunds: base + "refunds"},
	}
}

// The fields of a budget's state. All but the first end in the name of a limit or a table.
const (
	fieldPaused  = "paused"
	fieldSpent   = "spent:"
	fieldRefused = "refused:"
	fieldTable   = "table:"
)

// The figures that history holds.
const (
	figureSpent         = "spent"
	figureRefused       = "refused"
	figureShadowRefused = "shadow"
)

func historyField(start budget.Micros, figure, limit string) string {
	return strconv.FormatInt(int64(start), 10) + " " + figure + " " + limit
}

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

// table is the counters of one limit.
type table struct {
	id budget.TableID
	// keys are a hash of the counters, and two sorted sets of their keys: by when
	// they expire, to count the live ones, and by when they fade, to delete them.
	keys         [3]string
	field        string
	refusedField string // empty unless the limit is shared
	// window dates the table's charges. It is nil until a limit with counters claims it.
	window atomic.Pointer[window]
}

type window struct {
	*budget.Window
	sum int // of its signature
}

func windowOf(w *budget.Window) *window { return &window{w, signatureSum(w.Signature())} }

func signatureSum(signature string) int { return int(crc32.ChecksumIEEE([]byte(signature)) >> 1) }

func newTable(k *keys, id budget.TableID) *table {
	name := url.QueryEscape(id.Limit) + ":" + url.QueryEscape(id.By)
	t := &table{
		id: id, field: fieldTable + name,
		keys: [3]string{k.base + "counters:" + name, k.base + "live:" + name, k.base + "fading:" + name},
	}
	if id.By == "" {
		t.refusedField = fieldRefused + id.Limit
	}
	return t
}

// parseTableField returns the table that a field of a budget's state stands for.
func parseTableField(name, field string) (id budget.TableID, ok bool) {
	rest, ok := strings.CutPrefix(field, fieldTable)
	limit, by, _ := strings.Cut(rest, ":")
	limit, _ = url.QueryUnescape(limit) // newTable escaped both
	by, _ = url.QueryUnescape(by)
	return budget.TableID{Budget: name, Limit: limit, By: by}, ok
}

// windowFor returns the window in which a charge to l is judged.
func (t *table) windowFor(l *budget.Limit) *budget.Window {
	if counted(l) {
		return t.window.Load().Window
	}
	return l.Window
}

func counted(l *budget.Limit) bool { return l.Window.Period() != budget.PerRequest }
