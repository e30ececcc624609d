package operator

import (
	"context"
	"io"
	"net/http"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Answer is a verb's result. It is sent as JSON, and the commands print it.
type Answer interface {
	// Print writes the answer for a person at a terminal.
	Print(w io.Writer) error
}

// Verb is an admin route with a JSON answer, and the command of the same name.
// Verbs that take plain keys are POSTs, because Caddy logs admin URLs.
type Verb struct {
	Name, Method string
	// Params names what the verb takes: in the query of a GET, or the body of a POST.
	Params []string
	run    func(context.Context, *Console, budget.Store, *params) (Answer, error)
}

// Verbs holds every verb but backup, whose answer is a file.
var Verbs = []Verb{
	{"usage", http.MethodGet, []string{"budget", "limit", "top", "count", "after"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.Usage(ctx, s, UsageQuery{Budget: p.Budget, Limit: p.Limit, Top: p.top, Count: p.count, After: p.after})
		}},
	{"limits", http.MethodGet, []string{"budget"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.Limits(ctx, s, p.Budget)
		}},
	{"explain", http.MethodPost, []string{"budget", "origin", "size", "ip", "key", "cost"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.Explain(ctx, s, Probe{Budget: p.Budget, Origin: p.origin, Size: p.size, IP: p.ip, Key: p.Key, Cost: p.cost})
		}},
	{"journal", http.MethodGet, []string{"budget", "since", "count", "after"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.Journal(ctx, s, budget.JournalQuery{Budget: p.Budget, Since: p.since, Count: p.count, After: p.after})
		}},
	{"history", http.MethodGet, []string{"budget", "since"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.History(ctx, s, p.Budget, p.since)
		}},
	{"grant", http.MethodPost, []string{"budget", "limit", "key", "amount"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.Grant(ctx, s, p.Target, p.amount)
		}},
	{"reset", http.MethodPost, []string{"budget", "limit", "key"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.Reset(ctx, s, p.Target)
		}},
	{"pause", http.MethodPost, []string{"budget", "all"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.SetPaused(ctx, s, p.Budget, p.all, true)
		}},
	{"resume", http.MethodPost, []string{"budget", "all"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (Answer, error) {
			return c.SetPaused(ctx, s, p.Budget, p.all, false)
		}},
}

// Answer reads the verb's parameters from r, and carries it out.
func (v Verb) Answer(c *Console, store budget.Store, r *http.Request) (Answer, error) {
	p, err := v.read(r)
	if err != nil {
		return nil, err
	}
	answer, err := v.run(r.Context(), c, store, p)
	if err != nil {
		return nil, err
	}
	return answer, nil
}

// RoutePrefix is where the verbs are on Caddy's admin endpoint.
const RoutePrefix = "/budget/"
