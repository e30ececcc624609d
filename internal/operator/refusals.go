package operator

import (
	"cmp"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/meter"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// Refusals is the callers that this gateway refused today and yesterday in UTC, the most refused first.
type Refusals struct {
	Callers []Refused `json:"callers"`
	// Margin is how much too low a count may be. A caller with no more refusals than that may be missing.
	Margin int64 `json:"margin"`
	// Omitted is the number of callers beyond those asked for.
	Omitted int `json:"omitted,omitempty"`
}

// Refused is how often one caller was refused for one reason.
type Refused struct {
	Budget string `json:"budget"`
	// Caller's counter, if it has one, is the one to give room to or to block.
	Caller
	Size string `json:"size,omitempty"`
	// By is the limit that refused, and is empty for another reason, such as a pause or a linked budget's limit.
	By      string    `json:"by"`
	Shadow  bool      `json:"shadow,omitempty"`
	Refused int64     `json:"refused"`
	Last    time.Time `json:"last"`
}

// Refusals returns the top callers that were refused in one budget, or in all for an empty name.
func (c *Console) Refusals(name string, top int) (*Refusals, error) {
	budgets, err := c.budgetOrAll(name)
	if err != nil {
		return nil, err
	}
	refusals := &Refusals{Callers: []Refused{}}
	for _, b := range budgets {
		counted := c.options.Activity(b.Name).Refusals(budget.MicrosOf(c.options.Now()))
		refusals.Callers, refusals.Margin = append(refusals.Callers, refusedIn(b, counted)...), max(refusals.Margin, counted.Margin)
	}
	slices.SortFunc(refusals.Callers, func(a, b Refused) int {
		return cmp.Or(cmp.Compare(b.Refused, a.Refused), b.Last.Compare(a.Last), cmp.Compare(a.Budget, b.Budget), cmp.Compare(a.Key, b.Key), cmp.Compare(a.Title(), b.Title()))
	})
	all := len(refusals.Callers)
	refusals.Callers = first(refusals.Callers, cmp.Or(top, DefaultPage))
	refusals.Omitted = all - len(refusals.Callers)
	return refusals, nil
}

// refusedIn lists each origin and each key, and an origin that has only one key together with it.
func refusedIn(b *budget.Budget, counted meter.Refusals) (callers []Refused) {
	sameRequests := func(r meter.Refused) meter.Refused {
		r.Limit, r.Key, r.Revealed = "", "", ""
		return r
	}
	origins := map[meter.Refused]meter.Refused{}
	for _, r := range counted.Origins {
		origins[sameRequests(r)] = r
	}
	add := func(r meter.Refused, caller Caller) {
		l := b.Limit(r.By)
		caller.Limit, caller.CallerKey = r.Limit, callerKeyOf(b.Limit(r.Limit), r.Key, r.Revealed)
		callers = append(callers, Refused{
			Budget: b.Name, Caller: caller, Size: r.Size, By: r.By, Shadow: l != nil && l.Shadow, Refused: r.Count, Last: r.Last.Time(),
		})
	}
	for _, r := range counted.Keys {
		var caller Caller
		if _, same := origins[sameRequests(r)]; same {
			delete(origins, sameRequests(r))
			caller = originCaller(b, r.Origin)
		}
		add(r, caller)
	}
	for _, r := range origins {
		add(r, originCaller(b, r.Origin))
	}
	return callers
}

// Reason names the limit that refused the caller, if one did.
func (r Refused) Reason() string {
	return r.By + noted(words([]bool{r.Shadow}, "shadow"))
}

// Print implements Answer.
func (r *Refusals) Print(w io.Writer) error {
	s := newSheet(w)
	if len(r.Callers) == 0 {
		s.say("This gateway has refused nobody today or yesterday.")
	} else {
		s.row("REFUSED", "LAST", "BY", "ORIGIN", "SIZE", "BUDGET", "LIMIT", "KEY")
	}
	for _, c := range r.Callers {
		from := ""
		if c.Origin != nil {
			from = origin.Name(*c.Origin)
		}
		s.row(strconv.FormatInt(c.Refused, 10), stamp(c.Last), c.Reason(), from, c.Size, c.Budget, c.Limit, c.cell())
	}
	if r.Omitted > 0 {
		s.say("%d callers with fewer refusals are not shown; --top shows more.", r.Omitted)
	}
	if r.Margin > 0 {
		s.say("There were too many callers to count each exactly, so a count may be too low by up to %d.", r.Margin)
	}
	return s.Flush()
}
