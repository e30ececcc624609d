package operator

import (
	"context"
	"io"
	"iter"
	"net/http"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// RoutePrefix is where the verbs are on Caddy's admin endpoint.
const RoutePrefix = "/budget/"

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
	run    func(context.Context, *Console, budget.Store, *params) (iter.Seq[Answer], error)
}

func one(answer Answer, err error) (iter.Seq[Answer], error) {
	return slices.Values([]Answer{answer}), err
}

// Verbs holds every verb but backup, whose answer is a file.
var Verbs = []Verb{
	{"status", http.MethodGet, nil,
		func(ctx context.Context, c *Console, s budget.Store, _ *params) (iter.Seq[Answer], error) {
			return one(c.Status(ctx, s))
		}},
	{"usage", http.MethodGet, []string{"budget", "limit", "top", "count", "after", "all"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return c.Usage(ctx, s, UsageQuery{Budget: p.Budget, Limit: p.Limit, Top: p.top, Count: p.count, After: p.after, All: p.all})
		}},
	{"limits", http.MethodGet, []string{"budget"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Limits(ctx, s, p.Budget))
		}},
	{"explain", http.MethodPost, []string{"budget", "origin", "size", "ip", "key", "cost"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Explain(ctx, s, Probe{Budget: p.Budget, Origin: p.origin, Size: p.size, IP: p.ip, Key: p.Key, Cost: p.cost}))
		}},
	{"journal", http.MethodGet, []string{"budget", "action", "since", "count", "after"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Journal(ctx, s, budget.JournalQuery{Budget: p.Budget, Since: p.since, Count: p.count, After: p.after}, p.action))
		}},
	{"history", http.MethodGet, []string{"budget", "since"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.History(ctx, s, p.Budget, p.since))
		}},
	{"report", http.MethodGet, []string{"budget", "limit", "from", "to", "month", "daily"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Report(ctx, s, ReportQuery{Budget: p.Budget, Limit: p.Limit, Period: p.Period, Daily: p.daily}))
		}},
	{"refusals", http.MethodGet, []string{"budget", "top"},
		func(_ context.Context, c *Console, _ budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Refusals(p.Budget, p.top))
		}},
	{"grant", http.MethodPost, []string{"budget", "limit", "key", "amount", "id"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Grant(ctx, s, p.Target, p.amount, p.id))
		}},
	{"set", http.MethodPost, []string{"budget", "limit", "key", "amount"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			if slices.Contains(p.null, "amount") {
				return one(c.Unset(ctx, s, p.Target))
			}
			return one(c.Set(ctx, s, p.Target, p.amount))
		}},
	{"unset", http.MethodPost, []string{"budget", "limit", "key"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Unset(ctx, s, p.Target))
		}},
	{"reset", http.MethodPost, []string{"budget", "limit", "key"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Reset(ctx, s, p.Target))
		}},
	{"pause", http.MethodPost, []string{"budget", "all"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.SetPaused(ctx, s, p.Budget, p.all, true))
		}},
	{"resume", http.MethodPost, []string{"budget", "all"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.SetPaused(ctx, s, p.Budget, p.all, false))
		}},
	{"reconcile", http.MethodPost, []string{"budget"},
		func(ctx context.Context, c *Console, s budget.Store, p *params) (iter.Seq[Answer], error) {
			return one(c.Reconcile(ctx, s, p.Budget))
		}},
	{"notify", http.MethodPost, nil,
		func(ctx context.Context, c *Console, _ budget.Store, _ *params) (iter.Seq[Answer], error) {
			return one(c.Notify(ctx))
		}},
}

// Answer reads the verb's parameters from r, and carries it out. There is one
// answer, unless every page of a listing was asked for.
func (v Verb) Answer(c *Console, store budget.Store, r *http.Request) (iter.Seq[Answer], error) {
	p, err := v.read(r)
	if err != nil {
		return nil, err
	}
	return v.run(r.Context(), c, store, p)
}
