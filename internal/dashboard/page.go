package dashboard

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// The page's own query parameters. Their names keep clear of what a site's matcher is likely to need.
const (
	paramBudget = "show_budget"
	paramLimit  = "show_limit"
	paramKey    = "show_key"
	paramPage   = "show_page"
	paramAfter  = "show_after"
	paramFind   = "find"
	paramPlot   = "plot"
)

const (
	findingsShown = 8
	// maxPage keeps a page's place within an int.
	maxPage = 10_000_000
)

// page is what the templates show: the status, and below it one of Front, Keys, Key and Mistake.
type page struct {
	*operator.Status
	Front   *front
	Keys    *keyLists
	Key     *keyPage
	Mistake string
	// Down says that the ledger could not be read.
	Down bool

	query url.Values
	// Kept holds the parameters that are not the page's own. Every link keeps them.
	Kept url.Values
}

func newPage(query url.Values) *page {
	p := &page{query: query, Kept: maps.Clone(query)}
	for _, name := range []string{paramBudget, paramLimit, paramKey, paramPage, paramAfter, paramFind, paramPlot} {
		p.Kept.Del(name)
	}
	return p
}

func (p *page) load(ctx context.Context, console *operator.Console, store budget.Store) (err error) {
	if p.Status, err = console.Status(ctx, store); err != nil {
		return err
	}
	target := operator.Target{Budget: p.Scope(), Limit: p.query.Get(paramLimit), Key: p.query.Get(paramKey)}
	switch {
	case target.Key != "":
		record, err := console.Key(ctx, store, target, p.query.Get(paramAfter))
		if err == nil {
			p.Key = p.keyPage(record)
		}
		return err
	case target.Limit != "" || p.query.Has(paramFind):
		number, _ := strconv.Atoi(p.query.Get(paramPage))
		q := operator.KeyQuery{Budget: target.Budget, Limit: target.Limit, Find: p.Find(), Page: min(max(number, 1), maxPage) - 1}
		lists, err := console.Keys(ctx, store, q)
		if err == nil {
			p.Keys = p.keyLists(q, lists)
		}
		return err
	}
	overview, err := console.Overview(ctx, store, p.Status, target.Budget)
	if err == nil && len(overview.Budgets) > 0 {
		p.Front = p.front(overview)
	}
	return err
}

// explain puts the error of load on the page, and returns the page's HTTP status.
func (p *page) explain(err error) int {
	if err == nil {
		return http.StatusOK
	}
	if _, mistake := errors.AsType[*operator.Error](err); mistake || errors.Is(err, budget.ErrBadCursor) {
		p.Mistake = err.Error()
		return operator.StatusOf(err)
	}
	// The cause may name a file or a server, and the page may be open to all.
	const title = "The ledger is unavailable"
	p.Down, p.Status = true, &operator.Status{Level: operator.Trouble, Headline: title, Findings: []operator.Finding{
		{Level: operator.Trouble, Title: title, Text: "Spending requests get 503 until it is back. Caddy's log names the cause."},
	}}
	return http.StatusServiceUnavailable
}

// Scope returns the budget that the page is about, or "" for all.
func (p *page) Scope() string { return p.query.Get(paramBudget) }

// Find returns the text that is searched for.
func (p *page) Find() string { return strings.TrimSpace(p.query.Get(paramFind)) }

// Lead returns the finding that the headline is about, if there is one.
func (p *page) Lead() *operator.Finding {
	if p.Level == operator.OK {
		return nil
	}
	return &p.Findings[0]
}

// findingList is the findings below the headline. Folded holds those that must be opened to be seen.
type findingList struct{ Shown, Folded []operator.Finding }

// Others returns the findings but the Lead.
func (p *page) Others() findingList {
	others := p.Findings
	if p.Lead() != nil {
		others = others[1:]
	}
	n := min(len(others), findingsShown)
	return findingList{others[:n], others[n:]}
}

// Clock returns a time of day, after its date if that is not today.
func (p *page) Clock(t time.Time) string {
	t = t.In(p.Zone())
	if t.Format(time.DateOnly) == p.Time.In(p.Zone()).Format(time.DateOnly) {
		return t.Format(time.TimeOnly)
	}
	return t.Format("2 Jan 15:04")
}

// Ago returns how long ago a time was.
func (p *page) Ago(t time.Time) string { return operator.Roughly(p.Time.Sub(t)) + " ago" }

// link returns the page's URL with the given names and values, of which empty ones are left out.
func (p *page) link(pairs ...string) string {
	query := maps.Clone(p.Kept)
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			query.Set(pair[0], pair[1])
		}
	}
	return "?" + query.Encode()
}

// BudgetLink returns the URL of one budget's front page, or that of all for an empty name.
func (p *page) BudgetLink(name string) string { return p.link(paramBudget, name) }

func (p *page) keyLink(budgetName, limit, key string) string {
	if key == "" || key == budget.OtherKey {
		return ""
	}
	return p.link(paramBudget, budgetName, paramLimit, limit, paramKey, key)
}
