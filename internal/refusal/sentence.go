package refusal

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// Wording is an API's own words. The zero value speaks of requests.
type Wording struct {
	// Request is what one spending request is called, such as "purchase".
	Request string
	// Allowance is what the allowance gives away, such as "stamp".
	Allowance string
	// AllowanceCode and CeilingCode replace BudgetExhausted for those two limits.
	AllowanceCode, CeilingCode Code
	// Offer, if set, words an alternative that has an endpoint or a payment.
	Offer func(*Alternative) string
}

// Case is all that a sentence about a refused charge is made from.
type Case struct {
	Wording Wording
	Charge  *budget.Charge
	Now     budget.Micros
	Zone    *time.Location
	// Bucket and Size are the request's.
	Bucket, Size string
	// OtherSizes holds the sizes for which there is still room.
	OtherSizes  []string
	Alternative *Alternative
}

// Code returns the code of the refusal.
func (c *Case) Code() Code {
	switch {
	case c.Charge.Standing.Verdict == budget.TooCostly:
		return CostExceedsLimit
	case c.Charge.Limit.Name == budget.Allowance:
		return cmp.Or(c.Wording.AllowanceCode, BudgetExhausted)
	case c.Charge.Limit.Name == budget.Ceiling:
		return cmp.Or(c.Wording.CeilingCode, BudgetExhausted)
	}
	return BudgetExhausted
}

// givesAway reports whether the limit is an allowance of something that the API has a word for.
func (c *Case) givesAway() bool {
	return c.Wording.Allowance != "" && c.Charge.Limit.Name == budget.Allowance
}

// Wait returns the time until the charge is sure to fit, and false if it never will.
func (c *Case) Wait() (budget.Micros, bool) {
	resetsAt := c.Charge.Standing.ResetsAt
	return max(resetsAt-c.Now, 1), resetsAt != 0
}

// Sentence says what ran out, when it comes back, and what to do until then.
func (c *Case) Sentence() string {
	parts := []string{c.what()}
	if wait, comes := c.Wait(); comes {
		parts = append(parts, c.when(wait))
	} else if c.Charge.Standing.InFlight && !c.Charge.Limit.Window.Concurrent() {
		parts = append(parts, heldSentence)
	}
	if len(c.OtherSizes) > 0 {
		parts = append(parts, "There is still room for the "+plural("size", len(c.OtherSizes) == 1)+" "+series(c.OtherSizes)+".")
	}
	switch verdict := c.Charge.Standing.Verdict; {
	case c.Alternative != nil:
		parts = append(parts, c.instead())
	case verdict == budget.TooCostly:
		parts = append(parts, "Waiting will not help; ask for less.")
	case c.Charge.Limit.Window.Concurrent() && verdict == budget.Exhausted:
		parts = append(parts, "Try again when one has ended.")
	case c.Charge.Standing.InFlight:
	case c.Charge.Standing.ResetsAt == 0:
		parts = append(parts, "Ask the operator of this gateway if you need more.")
	default:
		parts = append(parts, "Try again then.")
	}
	return strings.Join(parts, " ")
}

// holder returns who the counter belongs to, and whether others share it.
func (c *Case) holder() (who string, many, shared bool) {
	l, key := c.Charge.Limit, c.Charge.Key
	switch {
	case key == budget.OverflowKey:
		return "New callers", true, true
	case l.Hashed() && strings.Contains(key, budget.EmptyValue):
		return "Callers that do not identify themselves", true, true
	case l.Keeps(budget.ByIP):
		return "Your network address", false, false
	case l.Hashed():
		return "You", true, false
	case !l.Keeps(budget.ByOrigin):
		return "All callers", true, true
	case c.Bucket == origin.Unlisted:
		return "Sites that are not listed here", true, true
	case strings.Contains(c.Bucket, "*"):
		return "The sites at " + c.Bucket, true, true
	}
	return "This site", false, false
}

func (c *Case) what() string {
	charge, s := c.Charge, c.Charge.Standing
	who, many, shared := c.holder()
	has, gets := " has", " gets"
	if many {
		has, gets = " have", " get"
	}
	sharing := ""
	if shared {
		sharing = " This " + c.kind() + " is shared."
	}
	switch {
	case s.Verdict == budget.Denied && s.Allowance == 0:
		return who + gets + " no " + c.goods(0) + c.label() + "." + sharing
	case s.Verdict == budget.TooCostly && charge.Cost >= budget.TooMuch:
		return fmt.Sprintf("This request would take more than %s, which no limit allows%s.", c.quantity(budget.MaxAmount), c.label())
	case s.Verdict == budget.TooCostly:
		most := charge.Amount
		if !charge.Limit.Window.Resets() {
			most = s.Allowance // its grants never end
		}
		return fmt.Sprintf("This request would take %s, but the %s is %s %s%s.",
			c.quantity(charge.Cost), c.kind(), c.figure(most), c.per(), c.label())
	case s.Lost:
		return "This gateway has lost its count of what was used" + c.label() + ", so it admits nothing for now."
	case charge.Limit.Window.Concurrent():
		return fmt.Sprintf("%s may have %s in flight at once%s, and there is no room for this one.%s", who, c.quantity(s.Allowance), c.label(), sharing)
	case s.Remaining() > 0:
		return fmt.Sprintf("%s%s %s left of %s%s, and this request takes %s.%s",
			who, has, c.figure(s.Remaining()), c.whole(), c.label(), c.figure(charge.Cost), sharing)
	case charge.Limit.Name == budget.Ceiling && charge.Limit.Shared():
		return fmt.Sprintf("This gateway has reached its ceiling of %s %s, which is shared by all callers.", c.quantity(s.Allowance), c.per())
	}
	return who + has + " used " + c.whole() + c.label() + "." + sharing
}

func (c *Case) kind() string {
	if name := c.Charge.Limit.Name; name == budget.Allowance || name == budget.Ceiling {
		return name
	}
	return "limit"
}

// label names a limit that kind does not.
func (c *Case) label() string {
	if c.kind() != "limit" {
		return ""
	}
	return ` (limit "` + c.Charge.Limit.Name + `")`
}

// whole returns "today's 20 free small stamps" or "the 5 requests allowed per hour".
func (c *Case) whole() string {
	all := c.quantity(c.Charge.Standing.Allowance)
	switch current := c.Charge.Limit.Window.Current(); {
	case c.Charge.Amount == 0:
		return "the " + all + " granted"
	case current != "":
		return current + " " + all
	}
	return "the " + all + " allowed " + c.per()
}

func (c *Case) per() string { return c.Charge.Limit.Window.Phrase() }

// figure returns an amount without its unit, unless that is bytes.
func (c *Case) figure(n budget.Amount) string {
	if c.Charge.Limit.Unit == budget.UnitBytes {
		return n.In(budget.UnitBytes)
	}
	return n.String()
}

func (c *Case) quantity(n budget.Amount) string {
	if c.Charge.Limit.Unit == budget.UnitBytes {
		return c.figure(n)
	}
	return n.String() + " " + c.goods(n)
}

// goods returns what the limit counts: "free small stamps", "BZZ".
func (c *Case) goods(n budget.Amount) string {
	l, goods := c.Charge.Limit, c.things(n)
	switch {
	case l.Keeps(budget.BySize) && c.Size != "" && l.Priced:
		goods += " for size " + c.Size
	case l.Keeps(budget.BySize) && c.Size != "":
		goods = c.Size + " " + goods
	}
	if c.givesAway() && !l.Priced {
		return "free " + goods
	}
	return goods
}

func (c *Case) things(n budget.Amount) string {
	l, thing := c.Charge.Limit, cmp.Or(c.Wording.Request, "request")
	switch {
	case l.Unit != "" && n == budget.One:
		return budget.Singular(l.Unit)
	case l.Unit != "":
		return l.Unit
	case l.Priced:
		thing = "unit"
	case c.givesAway():
		thing = c.Wording.Allowance
	}
	return plural(thing, n == budget.One)
}

func plural(word string, one bool) string {
	if one {
		return word
	}
	return word + "s"
}

const heldSentence = "Requests that are still in flight hold some of that and may give it back, so try again shortly."

func (c *Case) when(wait budget.Micros) string {
	moment := "in " + Roughly(wait)
	if window := c.Charge.Limit.Window; window.Calendar() || wait > 120*budget.Second {
		at := (c.Now + wait + 60*budget.Second - 1).Time().Truncate(time.Minute).In(c.Zone)
		layout := "at 15:04 MST"
		if days := wait / (24 * 3600 * budget.Second); days >= 300 {
			layout = "on 2 January 2006 " + layout
		} else if wait > 24*3600*budget.Second {
			layout = "on 2 January " + layout
		}
		moment = at.Format(layout) + ", " + moment
	}
	more := "More are available "
	if l := c.Charge.Limit; l.Unit != "" {
		more = "More is available "
	}
	if c.Charge.Standing.InFlight {
		return heldSentence + " Otherwise " + strings.ToLower(more) + moment + "."
	}
	return more + moment + "."
}

// Roughly returns a wait in words: "40 seconds", "about 5 hours".
func Roughly(wait budget.Micros) string {
	seconds := wait.Seconds()
	about, unit, length := "about ", "day", int64(86400)
	switch {
	case seconds < 90:
		about, unit, length = "", "second", 1
	case seconds < 55*60:
		unit, length = "minute", 60
	case seconds < 36*3600:
		unit, length = "hour", 3600
	}
	n := (seconds + length/2) / length
	return fmt.Sprint(about, n, " ", plural(unit, n == 1))
}

func (c *Case) instead() string {
	a := c.Alternative
	switch {
	case a.Endpoint == "" && a.Payment == "":
		return a.Note
	case c.Wording.Offer != nil:
		return c.Wording.Offer(a)
	case a.Payment != "":
		return "To go on now, pay with " + a.Payment + Phrase(" at ", a.Endpoint) + "." + Phrase(" ", a.Note)
	}
	return "To go on now, use " + a.Endpoint + "." + Phrase(" ", a.Note)
}

// Phrase returns text after lead, or nothing if there is no text.
func Phrase(lead, text string) string {
	if text == "" {
		return ""
	}
	return lead + text
}

func series(words []string) string {
	last := len(words) - 1
	return strings.TrimPrefix(strings.Join(words[:last], ", ")+" and "+words[last], " and ")
}

// Trouble returns the sentences that tell a pool's operator what troubles a budget.
func Trouble(b *budget.Budget, state budget.State) []string {
	var sentences []string
	if state.Paused {
		sentences = append(sentences, fmt.Sprintf("Budget %q is paused by the operator, so it refuses all spending.", b.Name))
	}
	for _, r := range state.Refusing {
		i := slices.IndexFunc(b.Limits, func(l *budget.Limit) bool { return l.Name == r.Limit && l.Shared() && !l.Shadow })
		if i < 0 {
			continue // it is from an earlier config
		}
		l := b.Limits[i]
		sentences = append(sentences, fmt.Sprintf(
			"Limit %q of budget %q (%s %s) is refusing: it last refused a request at %s, and still has no room for it.",
			l.Name, b.Name, l.Format(l.Amount), l.Window.Phrase(), r.At.Time().Format(time.RFC3339)))
	}
	return sentences
}
