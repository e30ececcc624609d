package operator

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// Probe describes a request that is never made.
type Probe struct {
	Budget, Origin, Size, IP string
	// Key is the value of the placeholder that a limit is kept by, or of several, joined by "|".
	Key string
	// Cost is for priced limits. Without one they only need to have some room.
	Cost string
}

// Explanation is what would happen to a request.
type Explanation struct {
	Budget string `json:"budget"`
	Origin string `json:"origin"`
	Bucket string `json:"bucket"`
	Size   string `json:"size,omitempty"`
	// Verdict is admitted, refused, shadow_refused or paused.
	Verdict string `json:"verdict"`
	// Limit is the one that the refusal would report.
	Limit    string `json:"limit,omitempty"`
	Counters []Draw `json:"counters"`
	// Notes says what was assumed.
	Notes []string `json:"notes,omitempty"`
}

// Draw is a counter that a request would draw on.
type Draw struct {
	Counter
	Cost budget.Amount `json:"cost"`
	// Verdict is fits, exhausted, too_costly or denied.
	Verdict string `json:"verdict"`
}

var verdictNames = map[budget.Verdict]string{
	budget.Fits: "fits", budget.Exhausted: "exhausted", budget.TooCostly: "too_costly", budget.Denied: "denied",
}

// Explain judges a request against every limit of its budget, and charges nothing.
func (c *Console) Explain(ctx context.Context, store budget.Store, p Probe) (*Explanation, error) {
	b, err := c.budget(p.Budget)
	if err != nil {
		return nil, err
	}
	e := &Explanation{Budget: b.Name, Verdict: "admitted", Counters: []Draw{}}
	caller, err := origin.Parse(p.Origin)
	if err != nil && p.Origin != "" {
		e.note("This origin counts as %s: %v.", origin.Unlisted, err)
	}
	e.Origin, e.Bucket = caller.String(), b.Bucket(nil, caller)
	if p.Size != "" {
		if e.Size, err = b.ParseSize(p.Size); err != nil {
			return nil, invalid("%v", err)
		}
	} else if len(b.Sizes) > 0 {
		e.Size = b.Sizes[0]
	}

	limits := b.Limits
	if b.Draws != nil {
		var note string
		limits, note = b.Draws(p.Key)
		if e.note("%s", note); len(limits) == 0 {
			e.Verdict = "refused"
			return e, nil
		}
	}
	r := budget.Request{Budget: b.Name}
	for _, l := range limits {
		charge, err := parseKey(ctx, store, b, l, e.key(l, b.Bucket(l, caller), p))
		if err != nil {
			return nil, err
		}
		if charge.Cost, err = e.cost(l, p); err != nil {
			return nil, err
		}
		if l.Terms.Match {
			e.note("Limit %s applies only to requests that its match passes, and this is taken to be one.", l.Name)
		}
		r.Charges = append(r.Charges, charge)
	}
	var state budget.State
	if err := together(
		func() error { return store.Peek(ctx, &r, budget.Current) },
		func() (err error) { state, err = store.State(ctx, b.Name); return err },
	); err != nil {
		return nil, err
	}
	e.conclude(&r, state)
	return e, nil
}

func (e *Explanation) cost(l *budget.Limit, p Probe) (budget.Amount, error) {
	switch {
	case !l.Priced:
		return budget.One, nil
	case budget.IsByteSize(p.Cost) && !strings.EqualFold(l.Unit, budget.UnitBytes):
		e.note("The cost is in bytes, so limit %s is only asked for some room.", l.Name)
		return 0, nil
	case p.Cost == "":
		e.note("No cost was given, so limit %s is only asked for some room.", l.Name)
		return 0, nil
	}
	cost, err := parseAmount(p.Cost, l.Unit)
	if cost == budget.Unlimited {
		return 0, invalid("a cost cannot be negative or unlimited")
	}
	return cost, err
}

// key returns the key under which l would count the probe, as a person would type it.
func (e *Explanation) key(l *budget.Limit, bucket string, p Probe) string {
	known := map[budget.Dimension]string{budget.ByOrigin: bucket, budget.BySize: e.Size, budget.ByIP: p.IP}
	placeholders := slices.DeleteFunc(slices.Clone(l.By), func(d budget.Dimension) bool { _, ok := known[d]; return ok })
	for i, value := range strings.SplitN(p.Key, "|", len(placeholders)) {
		known[placeholders[i]] = value
	}
	values := make([]string, len(l.By))
	for i, d := range l.By {
		if values[i] = cmp.Or(known[d], budget.EmptyValue); known[d] == "" {
			e.note("No value was given for %s, so limit %s counts it as %s.", d, l.Name, budget.EmptyValue)
		}
	}
	return strings.Join(values, "|")
}

func (e *Explanation) conclude(r *budget.Request, state budget.State) {
	for i := range r.Charges {
		c := &r.Charges[i]
		e.Counters = append(e.Counters, Draw{Counter: counterOfCharge(c), Cost: c.Cost, Verdict: verdictNames[c.Standing.Verdict]})
	}
	switch refusal, shadow := r.Refusal(), r.ShadowRefusal(); {
	case state.Paused:
		e.Verdict = "paused"
	case refusal != nil:
		e.Verdict, e.Limit = "refused", refusal.Limit.Name
	case shadow != nil:
		e.Verdict, e.Limit = "shadow_refused", shadow.Limit.Name
	}
}

func (e *Explanation) note(format string, args ...any) {
	e.Notes = append(e.Notes, fmt.Sprintf(format, args...))
}
