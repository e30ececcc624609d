package gateway

import (
	"context"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// refused is a refusal, and the answer that says it in the form that the caller reads best.
type refused struct {
	why    *refusal.Refusal
	answer refusal.Answer
}

// heldWait is the longest wait, in seconds, for room that only requests in flight hold.
const heldWait = 2

func (t *ticket) render(why *refusal.Refusal) *refused {
	p := t.gateway.policy
	if p.MaxRetryAfter >= 0 && time.Duration(why.RetryAfter)*time.Second > p.MaxRetryAfter {
		why = new(*why) // it may be another budget's
		why.RetryAfter = 0
	}
	return &refused{why: why, answer: why.Render(refusal.Negotiate(t.accept), p.Profile.Envelope)}
}

// refuse counts, logs and words the refusal that an error of reserve stands for.
func (t *ticket) refuse(err error) *refused {
	g, outcome := t.gateway, "refused"
	var charge *budget.Charge
	var r *refused
	if errors.Is(err, errNoRoom) {
		charge = t.request.Refusal()
		g.refused(t.store, &t.request)
		r = t.explain(charge)
	} else {
		r = t.render(refusal.Invalid(http.StatusBadRequest, err))
		outcome = t.count(r.why)
	}
	if t.reading.Request != nil {
		g.logAccess(t.reading.Request, outcome, &t.request, charge)
	}
	return r
}

// count counts a refusal that the store has not, and returns its outcome for the access log.
func (t *ticket) count(why *refusal.Refusal) (outcome string) {
	switch g := t.gateway; {
	case why == refusal.ErrPaused:
		return "refused"
	case why == refusal.ErrUnavailable:
		return "unavailable"
	case why == errNoMemory:
		g.Meter.NoMemory()
		return "unavailable"
	case why.Code == refusal.Unavailable:
		g.Meter.NoPrice()
		return "unavailable"
	case why.Counter != nil || why.Code == refusal.Paused: // another budget's reason
		g.refused(t.store, &budget.Request{Budget: g.Budget.Name, Origin: t.request.Origin, Size: t.request.Size, At: budget.MicrosOf(time.Now())})
		return "refused"
	default:
		g.Meter.Invalid()
		return "invalid"
	}
}

// refuseLate words the refusal of a request that has left already. It may run
// beside the request's handler, so it reads no placeholder.
func (t *ticket) refuseLate(request budget.Request) *refused {
	charge := request.Refusal()
	if charge == nil {
		return t.render(refusal.ErrUnavailable)
	}
	request.At = budget.MicrosOf(time.Now())
	t.gateway.refused(t.store, &request)
	facts := t.facts(&request, charge)
	return t.word(&request, facts, facts.Sentence())
}

func (t *ticket) facts(request *budget.Request, charge *budget.Charge) refusal.Case {
	p := t.gateway.policy
	return refusal.Case{Wording: p.Profile.Wording, Charge: charge, Now: request.At, Zone: p.Zone, Bucket: t.reading.BucketIn(charge.Limit), Size: request.Size}
}

// explain words the refusal of a charge that has no room.
func (t *ticket) explain(charge *budget.Charge) *refused {
	g := t.gateway
	rule, facts := g.policy.Rule(charge.Limit), t.facts(&t.request, charge)
	facts.Alternative = t.offer(charge)
	about := subject{origin: t.request.Origin, size: t.request.Size, alternative: facts.Alternative, form: refusal.Negotiate(t.accept)}
	// An operator's message is about having run out, which a request that is too costly has not.
	if rule.Message != "" && (charge.Standing.Verdict != budget.TooCostly || !rule.Window.HasCounters()) {
		about.message = t.fillIn(rule.Message, facts)
	}
	if rule.Keeps(budget.BySize) {
		about.changes = g.changes.Load()
	}
	if known := g.recent.find(about, &t.request); known != nil {
		return known
	}
	message := about.message
	if message == "" {
		facts.OtherSizes = t.otherSizes(rule)
		message = facts.Sentence()
	}
	return g.recent.keep(about, &t.request, t.word(&t.request, facts, message))
}

// word puts a message together with the figures of the counter that refuses.
func (t *ticket) word(request *budget.Request, facts refusal.Case, message string) *refused {
	p, standing := t.gateway.policy, facts.Charge.Standing
	rule := p.Rule(facts.Charge.Limit)
	why := &refusal.Refusal{Status: rule.Status, Code: facts.Code(), Message: message, Counter: &refusal.Counter{
		Limit: rule.Name, Origin: refusal.Nullable(request.Origin), Bucket: facts.Bucket, Size: request.Size,
		Allowance: standing.Allowance, Used: standing.Used, Remaining: standing.Remaining(),
		ResetsAt: refusal.Timestamp(standing.ResetsAt), Alternative: facts.Alternative,
	}}
	for i := range request.Charges {
		if other := &request.Charges[i]; other.Refuses() {
			why.Violated = append(why.Violated, other.Limit.Name)
		}
	}
	if why.Code == refusal.CostExceedsLimit {
		why.Status = http.StatusBadRequest
	}
	if wait, comes := facts.Wait(); comes || standing.InFlight {
		seconds := wait.Seconds()
		if standing.InFlight {
			seconds = min(seconds, heldWait)
		}
		why.Counter.RetryAfter, why.RetryAfter = &seconds, seconds
	}
	r := t.render(why)
	r.answer.Quota = refusal.QuotaOf(request)
	return r
}

// otherSizes returns the sizes for which every limit that is kept by size still
// has room, if nothing but size is in the caller's way.
func (t *ticket) otherSizes(refusing *policy.Rule) (sizes []string) {
	p := t.gateway.policy
	if !refusing.Window.HasCounters() || t.reading.Request == nil || slices.ContainsFunc(t.request.Charges, func(c budget.Charge) bool {
		return c.Refuses() && !c.Limit.Keeps(budget.BySize)
	}) {
		return nil
	}
	for _, size := range p.Sizes {
		// Where nothing is bought, there is nothing oversize to be had.
		if size != t.request.Size && (size != p.Profile.Oversize || len(p.Profile.Units) > 0) && t.hasRoomFor(size) {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

func (t *ticket) hasRoomFor(size string) bool {
	other := budget.Request{Budget: t.request.Budget}
	for _, asked := range t.request.Charges {
		rule, cost := t.gateway.policy.Rule(asked.Limit), budget.One
		if rule.Shadow || !rule.Keeps(budget.BySize) {
			continue
		}
		if rule.Priced {
			cost = asked.Cost
		}
		charge, err := t.reading.Counter(rule, t.hasher, size, cost)
		if err != nil || charge.Amount == 0 {
			return false
		}
		other.Charges = append(other.Charges, charge)
	}
	return t.store.Peek(context.Background(), &other, budget.Recent) == nil && other.Refusal() == nil
}

// offer returns the alternative, if it is true that the caller can use it now.
func (t *ticket) offer(refusing *budget.Charge) *refusal.Alternative {
	p := t.gateway.policy
	if p.Alternative == nil || refusing.Limit.Name != budget.Allowance && p.Limit(budget.Allowance) != nil {
		return nil
	}
	if troubles, err := t.gateway.troubles(context.Background(), t.store, p.Watch); err != nil || len(troubles) > 0 {
		return nil
	}
	return p.Alternative
}

// troubles returns a sentence for each pause and each refusing shared limit in the named budgets.
func (s *Shared) troubles(ctx context.Context, store budget.Store, names []string) (sentences []string, err error) {
	for i, name := range names {
		account := s.Accounts[name]
		if account == nil || slices.Contains(names[:i], name) {
			continue
		}
		state, err := store.State(ctx, name)
		if err != nil {
			return nil, err
		}
		sentences = append(sentences, refusal.Trouble(account.Budget, state)...)
	}
	return sentences, nil
}

// inMessage matches a placeholder, and a brace that is escaped so as not to start or end one.
var inMessage = regexp.MustCompile(`\\[{}]|\{[^{}\s]+\}`)

// fillIn replaces the placeholders of an operator's message, in one pass, so that
// what a caller wrote is never taken for a placeholder.
func (t *ticket) fillIn(message string, facts refusal.Case) string {
	if !strings.ContainsAny(message, "{}") {
		return message
	}
	standing := facts.Charge.Standing
	resetsAt, resetsIn := "never", "never"
	if wait, comes := facts.Wait(); comes {
		resetsAt, resetsIn = string(refusal.Timestamp(standing.ResetsAt)), refusal.Roughly(wait)
	}
	return inMessage.ReplaceAllStringFunc(message, func(found string) string {
		name := strings.Trim(found, "{}")
		switch name {
		case `\`:
			return found[1:]
		case policy.OriginPlaceholder:
			return facts.Bucket
		case "budget.allowance":
			return standing.Allowance.String()
		case "budget.used":
			return standing.Used.String()
		case "budget.remaining":
			return standing.Remaining().String()
		case "budget.resets_at":
			return resetsAt
		case "budget.resets_in":
			return resetsIn
		}
		if r := t.reading.Request; r != nil {
			if value, known := t.gateway.Host.Placeholder(r, name); known {
				return budget.Clip(value, 256)
			}
		}
		return found
	})
}
