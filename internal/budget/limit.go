package budget

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// Dimension is one thing that a limit keeps separate counters by. Its values
// are taken to be personal or secret, unless it is one of the few that are known not to be.
type Dimension string

// The dimensions that are treated specially.
const (
	ByOrigin        Dimension = "origin"
	BySize          Dimension = "size"
	ByIP            Dimension = "ip"
	ByAccount       Dimension = "account" // of a signed key
	ByAuthorization Dimension = "{http.request.header.Authorization}"

	// An API adds one of these. Their values are few and public, and may hold any character.
	ByModel Dimension = "model"
	ByBuyer Dimension = "buyer"
)

// Hashed reports whether the dimension's values are stored as hashes.
func (d Dimension) Hashed() bool { return d.open() && !d.fromAPI() }

// open reports whether the dimension has values that the config does not list.
func (d Dimension) open() bool { return d != ByOrigin && d != BySize }

func (d Dimension) fromAPI() bool { return d == ByModel || d == ByBuyer }

// Normalize gives all spellings of one caller the same value.
func (d Dimension) Normalize(value string) string {
	switch d {
	case ByIP:
		host, _, _ := strings.Cut(value, "/")
		addr, err := netip.ParseAddr(host)
		if err != nil {
			return value
		}
		if addr = addr.Unmap(); addr.Is4() {
			return addr.String()
		}
		return netip.PrefixFrom(addr, callerBits).Masked().String()
	case ByAuthorization:
		if words := strings.Fields(value); len(words) > 1 {
			words[0] = strings.ToLower(words[0])
			return strings.Join(words, " ")
		}
	}
	return strings.TrimSpace(value)
}

// The names of the two limits that have a shorthand.
const (
	Allowance = "allowance"
	Ceiling   = "ceiling"
)

// DefaultMaxKeys is the MaxKeys of a limit that does not set it.
const DefaultMaxKeys = 1_000_000

// Limit is so much per window, for each key. It does not change once in use.
type Limit struct {
	Budget, Name string
	Amount       Amount
	Unit         string
	Window       *Window
	By           []Dimension
	// For holds other amounts, by plain key or pattern. Budget.AddFor fills it in.
	For map[string]Amount
	// Origins holds the origins that this limit lists itself.
	Origins origin.List
	// MaxKeys is how many live counters there may be before new keys share OverflowKey. 0 is any number.
	MaxKeys int
	// Priced says that requests differ in cost, so the limit does not count requests.
	Priced bool
	// Reveal keeps plain values beside hashed keys.
	Reveal bool
	// Shadow makes the limit count and report, but admit everything.
	Shadow bool
	Terms  Terms

	written map[string]bool // the for lines so far, to find one that is repeated
	shapes  []shape         // of the patterns in For, the most specific first
}

// Terms tells an operator how requests are charged to a limit. It decides nothing.
type Terms struct {
	// Cost and Settle are factors, as the config has them.
	Cost   []string `json:"cost,omitempty"`
	Settle []string `json:"settle,omitempty"`
	// Match and Refund say that the limit has such rules, whose values may be secret.
	Match  bool `json:"match,omitempty"`
	Refund bool `json:"refund,omitempty"`
}

// String lists the terms, and is empty for a limit that has none.
func (t Terms) String() string {
	var terms []string
	if len(t.Cost) > 0 {
		terms = append(terms, "cost "+strings.Join(t.Cost, " "))
	}
	if len(t.Settle) > 0 {
		terms = append(terms, "settle "+strings.Join(t.Settle, " "))
	}
	if t.Match {
		terms = append(terms, "match")
	}
	if t.Refund {
		terms = append(terms, "refund")
	}
	return strings.Join(terms, ", ")
}

// Shared reports whether all callers draw on one counter.
func (l *Limit) Shared() bool { return len(l.By) == 0 }

// NeedCounters returns an error if the limit has no counters to change.
func (l *Limit) NeedCounters() error {
	if l.Window.Period() == PerRequest {
		return fmt.Errorf("limit %s caps each request by itself, so it has no counter", l.Name)
	}
	return nil
}

// Keeps reports whether the limit keeps separate counters by d.
func (l *Limit) Keeps(d Dimension) bool { return slices.Contains(l.By, d) }

// Hashed reports whether any part of the limit's keys is a hash.
func (l *Limit) Hashed() bool { return slices.ContainsFunc(l.By, Dimension.Hashed) }

// TableID names the counters of one limit. They outlive the limit, and are
// found again by any later one with the same ID.
type TableID struct {
	Budget, Limit string
	By            string // the dimensions, joined by spaces
}

// Table returns the ID of the limit's counters.
func (l *Limit) Table() TableID {
	by := make([]string, len(l.By))
	for i, d := range l.By {
		by[i] = string(d)
	}
	return TableID{Budget: l.Budget, Limit: l.Name, By: strings.Join(by, " ")}
}

// DistrustMemo names the memo that is set while a budget's upstream is known to
// serve false claims of payment.
const DistrustMemo = "distrust"

// FlagsMemo names the memo with the flags that a budget's API has set, separated by spaces.
const FlagsMemo = "flags"

// Budget is a named set of limits, to which a request is charged all or nothing.
type Budget struct {
	Name string
	// Source is where the budget is configured, as "file:line", if that is known.
	Source string
	// API names the kind of upstream, and is empty for a general budget.
	API    string
	Limits []*Limit
	// Sizes holds the sizes that a request can have. The first is the default.
	Sizes []string
	// Origins holds every origin that any of the limits lists.
	Origins origin.List
	// ListsAllowances says that the Allowance limit alone decides who is listed in it.
	ListsAllowances bool
	// Watch names the budgets whose trouble is this one's trouble too.
	Watch  []string
	Shadow bool
	// PaidBy names the budget that is charged the same money again, as the wallet
	// door is for a front door that is linked to it.
	PaidBy string
	// Reconcile is set where the upstream keeps a record that the journal can be
	// compared with. It does that now.
	Reconcile func(context.Context, Store) (*Reconciliation, error)
	// Reconciled returns the latest result of Reconcile, if there is one, and the
	// error of the latest try. It is set exactly when Reconcile is.
	Reconciled func() (*Reconciliation, error)
	// Draws is set where a caller draws on only some of the limits. It returns
	// those of the caller whom an operator names by key, and a sentence on why.
	// With no limits, the caller is refused outright.
	Draws func(key string) (limits []*Limit, note string)
}

// Limit returns the limit of that name, or nil.
func (b *Budget) Limit(name string) *Limit {
	for _, l := range b.Limits {
		if l.Name == name {
			return l
		}
	}
	return nil
}

// Bucket returns the entry under which l counts o. The limit's own entries come
// first, so that another limit's list cannot split one of its wildcards. With a
// nil limit it returns the entry under which the budget as a whole knows o.
func (b *Budget) Bucket(l *Limit, o origin.Origin) string {
	if l == nil {
		l = b.Limit(Allowance)
	}
	if l != nil {
		bucket := l.Origins.Bucket(o)
		if bucket != origin.Unlisted || b.ListsAllowances && l.Name == Allowance {
			return bucket
		}
	}
	return b.Origins.Bucket(o)
}
