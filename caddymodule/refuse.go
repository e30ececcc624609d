package caddymodule

import (
	"errors"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

var (
	errUnavailable, errPaused = refusal.ErrUnavailable, refusal.ErrPaused
)

// refusalFor returns the refusal that err is. Any other error is the store's.
func refusalFor(err error) *refusal.Refusal {
	if why, ok := errors.AsType[*refusal.Refusal](err); ok {
		return why
	}
	return errUnavailable
}

// fail ends a request that could not be put to the store.
func (c *call) fail(w http.ResponseWriter, err error, next caddyhttp.Handler) error {
	why := refusalFor(err)
	if why.Code == refusal.Unavailable {
		c.meter.unavailable.Inc()
		return c.turnDown(w, "unavailable", why, next)
	}
	c.meter.invalid.Inc()
	return c.turnDown(w, "invalid", why, next)
}

// turnDown refuses a request for a reason other than a limit. A budget in shadow
// passes it on uncharged.
func (c *call) turnDown(w http.ResponseWriter, outcome string, why *refusal.Refusal, next caddyhttp.Handler) error {
	c.logAccess(outcome, nil)
	if c.gate.Shadow {
		c.releaseStore()
		return next.ServeHTTP(w, c.r)
	}
	return c.answer(w, why)
}

// refuse answers a request for which a limit has no room.
func (c *call) refuse(w http.ResponseWriter) error {
	g, charge := c.gate, c.request.Refusal()
	c.meter.refuse(c.store, &c.request)
	c.meter.turnAway(c.origin, c.bucket)
	c.logAccess("refused", charge)

	r := g.rule(charge.Limit)
	facts := refusal.Case{
		Wording: g.wording, Charge: charge, Now: c.request.At, Zone: g.zone, Bucket: c.bucketIn(r.Limit), Size: c.size, Alternative: c.offer(charge),
	}
	about := subject{
		origin: c.origin.String(), size: c.size, alternative: facts.Alternative,
		form: refusal.Negotiate(c.r.Header["Accept"]),
	}
	// An operator's message is about having run out, which a request that is too costly has not.
	if r.config.Message != "" && (charge.Standing.Verdict != budget.TooCostly || r.perRequest()) {
		about.message = c.fillIn(r.config.Message, facts)
	}
	if r.Keeps(budget.BySize) {
		about.changes = c.meter.changes.Load()
	}
	answer := g.recent.find(about, &c.request)
	if answer == nil {
		answer = g.recent.keep(about, &c.request, c.word(r, facts, about))
	}
	return c.send(w, answer)
}

// word makes the answer to a request that r refuses.
func (c *call) word(r *rule, facts refusal.Case, about subject) refusal.Answer {
	standing := facts.Charge.Standing
	why := refusal.Refusal{Status: r.status, Code: facts.Code(), Message: about.message, Counter: &refusal.Counter{
		Limit: r.Name, Origin: refusal.Nullable(about.origin), Bucket: facts.Bucket, Size: c.size,
		Allowance: standing.Allowance, Used: standing.Used, Remaining: standing.Remaining(),
		ResetsAt: refusal.Timestamp(standing.ResetsAt), Alternative: facts.Alternative,
	}}
	for i := range c.request.Charges {
		if other := &c.request.Charges[i]; other.Refuses() {
			why.Violated = append(why.Violated, other.Limit.Name)
		}
	}
	if why.Code == refusal.CostExceedsLimit {
		why.Status = http.StatusBadRequest
	}
	if why.Message == "" {
		facts.OtherSizes = c.otherSizes(r)
		why.Message = facts.Sentence()
	}
	wait, comes := facts.Wait()
	if comes {
		why.Counter.RetryAfter = new(wait.Seconds())
	}
	answer := why.Render(about.form, c.gate.form)
	answer.Quota = refusal.QuotaOf(&c.request)
	if longest := c.gate.maxRetryAfter; comes && (longest < 0 || time.Duration(wait.Seconds())*time.Second <= longest) {
		answer.RetryAfter = strconv.FormatInt(wait.Seconds(), 10)
	}
	return answer
}

// otherSizes returns the sizes for which every limit that is kept by size still
// has room, if nothing but size is in the caller's way.
func (c *call) otherSizes(refused *rule) []string {
	if refused.perRequest() || slices.ContainsFunc(c.request.Charges, func(charge budget.Charge) bool {
		return charge.Refuses() && !charge.Limit.Keeps(budget.BySize)
	}) {
		return nil
	}
	var sizes []string
	for _, size := range c.gate.Sizes {
		if size != c.size && (size != swarm.Oversize || c.gate.api != swarm.Pool) && c.hasRoomFor(size) {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

func (c *call) hasRoomFor(size string) bool {
	other := budget.Request{Budget: c.Name}
	for _, asked := range c.request.Charges {
		r, cost := c.gate.rule(asked.Limit), budget.One
		if r.Shadow || !r.Keeps(budget.BySize) {
			continue
		}
		if r.Priced {
			cost = asked.Cost
		}
		charge, err := c.counter(r, size, cost)
		if err != nil || charge.Amount == 0 {
			return false
		}
		other.Charges = append(other.Charges, charge)
	}
	return c.store.Peek(c.r.Context(), &other, budget.Recent) == nil && other.Refusal() == nil
}

// offer returns the alternative, if it is true that the caller can use it now.
func (c *call) offer(refused *budget.Charge) *refusal.Alternative {
	g := c.gate
	if g.alternative == nil || refused.Limit.Name != budget.Allowance && g.Limit(budget.Allowance) != nil {
		return nil
	}
	if trouble, err := c.trouble(g.Watch); err != nil || len(trouble) > 0 {
		return nil
	}
	return g.alternative
}

// trouble returns a sentence for each pause and each refusing shared limit in the named budgets.
func (c *call) trouble(names []string) (sentences []string, err error) {
	for i, name := range names {
		known := c.app.budgets[name]
		if known == nil || slices.Contains(names[:i], name) {
			continue
		}
		state, err := c.store.State(c.r.Context(), name)
		if err != nil {
			return nil, err
		}
		sentences = append(sentences, refusal.Trouble(known.meter.budget, state)...)
	}
	return sentences, nil
}

// fillIn replaces the placeholders of an operator's message, in one pass, so that
// what a caller wrote is never taken for a placeholder.
func (c *call) fillIn(message string, facts refusal.Case) string {
	standing := facts.Charge.Standing
	resetsAt, resetsIn := "never", "never"
	if wait, comes := facts.Wait(); comes {
		resetsAt, resetsIn = string(refusal.Timestamp(standing.ResetsAt)), refusal.Roughly(wait)
	}
	repl := caddy.NewEmptyReplacer()
	repl.Map(func(name string) (any, bool) {
		switch name {
		case "budget.origin":
			return facts.Bucket, true
		case "budget.allowance":
			return standing.Allowance, true
		case "budget.used":
			return standing.Used, true
		case "budget.remaining":
			return standing.Remaining(), true
		case "budget.resets_at":
			return resetsAt, true
		case "budget.resets_in":
			return resetsIn, true
		}
		value, known := c.repl.GetString(name)
		return budget.Clip(value, 256), known
	})
	return repl.ReplaceKnown(message, "")
}
