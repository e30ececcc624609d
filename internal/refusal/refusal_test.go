package refusal

import (
	"maps"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func TestASentenceSaysWhatRanOutWhenItReturnsAndWhatToDo(t *testing.T) {
	const one, hour = budget.One, 3600 * budget.Second
	now := budget.MicrosOf(time.Date(2027, 1, 2, 19, 0, 0, 0, time.UTC))
	berlin, _ := time.LoadLocation("Europe/Berlin")
	day := budget.CalendarWindow(budget.Day, time.UTC)
	allowance := &budget.Limit{Name: budget.Allowance, Window: day, By: []budget.Dimension{budget.ByOrigin, budget.BySize}}
	ceiling := &budget.Limit{Name: budget.Ceiling, Window: budget.RollingWindow(time.Hour)}
	money := &budget.Limit{Name: "caller", Unit: "BZZ", Priced: true, Window: day, By: []budget.Dimension{budget.ByIP}}
	charge := func(l *budget.Limit, amount, used, cost budget.Amount, verdict budget.Verdict, wait budget.Micros) *budget.Charge {
		c := &budget.Charge{Limit: l, Amount: amount, Cost: cost, Standing: budget.Standing{Allowance: amount, Used: used, Verdict: verdict}}
		if wait != 0 {
			c.Standing.ResetsAt = now + wait
		}
		return c
	}
	held := charge(ceiling, one, one, one, budget.Exhausted, 40*budget.Second)
	held.Standing.InFlight = true
	trial := &budget.Limit{Name: "trial", Unit: "calls", Window: budget.EverWindow(), By: []budget.Dimension{budget.ByAccount}}
	granted, lost := charge(trial, 2*one, 0, 9*one, budget.TooCostly, 0), charge(money, one, one, one, budget.Exhausted, 5*hour)
	granted.Standing.Allowance, lost.Standing.Lost = 7*one, true
	x402 := Alternative{Endpoint: "POST /stamps/", Payment: "x402", Note: "It takes a minute."}
	stamps, purchases := Wording{Request: "stamp", Allowance: "stamp"}, Wording{Request: "purchase", Allowance: "stamp"}
	for want, c := range map[string]Case{
		`This request would take 9 calls, but the limit is 7 in all (limit "trial"). Waiting will not help; ask for less.`: {Charge: granted},
		`You have used the 1 call allowed in all (limit "trial"). Ask the operator of this gateway if you need more.`: {
			Charge: charge(trial, one, one, one, budget.Exhausted, 0),
		},
		`This gateway has lost its count of what was used (limit "caller"), so it admits nothing for now. ` +
			"More is available at 00:00 UTC, in about 5 hours. Try again then.": {Charge: lost},
		"This site has used today's 20 free small stamps. More are available at 00:00 UTC, in about 5 hours. " +
			"To go on now, pay with x402 at POST /stamps/. It takes a minute.": {
			Wording: stamps, Charge: charge(allowance, 20*one, 20*one, one, budget.Exhausted, 5*hour), Bucket: "https://app.example", Size: "small", Alternative: &x402,
		},
		"The sites at https://*.x.example get no free large stamps. This allowance is shared. There is still room for the sizes small and medium. " +
			"Ask the operator of this gateway if you need more.": {
			Wording: stamps, Charge: charge(allowance, 0, 0, one, budget.Denied, 0), Bucket: "https://*.x.example", Size: "large", OtherSizes: []string{"small", "medium"},
		},
		"This gateway has reached its ceiling of 10 purchases per hour, which is shared by all callers. " +
			"More are available at 20:13 CET, in about 12 minutes. Try again then.": {
			Wording: purchases, Charge: charge(ceiling, 10*one, 10*one, one, budget.Exhausted, 721*budget.Second), Zone: berlin,
		},
		"This gateway has reached its ceiling of 1 request per hour, which is shared by all callers. Requests that are still in flight " +
			"hold some of that and may give it back, so try again shortly. Otherwise more are available in 40 seconds.": {Charge: held},
		`Your network address has 0.1 left of today's 0.5 BZZ (limit "caller"), and this request takes 0.2. ` +
			"More is available at 00:00 UTC, in about 5 hours. Try again then.": {
			Wording: purchases, Charge: charge(money, one/2, 4*one/10, one/5, budget.Exhausted, 5*hour),
		},
		`This request would take 19.8 BZZ, but the limit is 0.5 per day (limit "caller"). Waiting will not help; ask for less.`: {
			Wording: purchases, Charge: charge(money, one/2, 0, 198*one/10, budget.TooCostly, 0),
		},
	} {
		if c.Now = now; c.Zone == nil {
			c.Zone = time.UTC
		}
		if got := c.Sentence(); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestOnlyAClientThatPrefersTextGetsIt(t *testing.T) {
	for accept, want := range map[string]Form{
		"": Enveloped, "*/*": Enveloped, "application/json, text/plain, */*": Enveloped, "text/html;q=0": Enveloped, "text/html;q=0.5, application/*": Enveloped, "text/event-stream": Enveloped,
		"text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8": Page, "TEXT/PLAIN": Text, "text/*": Text, "text/plain, */*": Text,
	} {
		if got := Negotiate([]string{accept}); got != want {
			t.Errorf("%q gets form %d, want %d", accept, got, want)
		}
	}
}

func TestTheOperatorsCORSHeadersAreAddedToAndNeverReplaced(t *testing.T) {
	w := httptest.NewRecorder()
	maps.Copy(w.Header(), http.Header{allowOrigin: {"https://only.example"}, exposeHeaders: {"X-Mine, retry-after"}, "Vary": {"origin"}})
	(&Answer{Status: 429, ContentType: "application/json"}).Write(w, Reader{CrossOrigin: true, Origin: "https://app.example", Listed: true})
	if diff := cmp.Diff(http.Header{
		allowOrigin: {"https://only.example"}, exposeHeaders: {"X-Mine, retry-after, RateLimit, RateLimit-Policy"}, "Vary": {"origin, Accept"},
		"Cache-Control": {"no-store"}, "Content-Type": {"application/json"},
	}, w.Header()); diff != "" {
		t.Error(diff)
	}
}
