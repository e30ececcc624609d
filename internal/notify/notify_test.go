package notify

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const byKey = "{http.request.header.X-Key}"

func TestEachEventIsToldOnceForItsCauseAndWindow(t *testing.T) {
	g := newRig(t, 10, "day", byKey)
	g.spend("ann", 7)
	g.want()
	g.spend("ann", 1)
	g.wantWords(g.want("nearly_spent")[0].Text, "`ann`", "8 requests used of 10 requests per day", "caddy budget grant api calls 'h:")
	g.spend("ann", 20)
	g.wantWords(g.want("refusing")[0].Text, "until 11 Jun 2026 00:00 UTC")

	g.Notifier = new(Notifier)
	g.spend("ann", 20)
	g.want()
	g.grant("ann", 1)
	g.want("recovered")
	g.spend("ann", 20)
	g.want("nearly_spent", "refusing")

	g.skip(12 * time.Hour)
	g.want("recovered")
	g.spend("ann", 20)
	g.want("nearly_spent", "refusing")
}

func TestATopUpIsNotNearlySpentUntilItIs(t *testing.T) {
	g := newRig(t, 0, "ever", byKey)
	g.grant("bob", 100)
	g.spend("bob", 100)
	g.want("nearly_spent")
	g.grant("bob", 10)
	g.spend("bob", 1)
	g.want()
	g.spend("bob", 6)
	g.want()
	g.spend("bob", 1)
	g.wantWords(g.want("nearly_spent")[0].Text, "108 requests used of 110")
}

func TestAKeyThatIsRefusedAtTwoAmountsInOneMomentIsToldOnce(t *testing.T) {
	g := newRig(t, 0, "day", byKey)
	g.spend("ann", 1)
	g.grant("ann", 1)
	g.spend("ann", 2)
	g.wantWords(g.want("nearly_spent", "refusing")[1].Text, "1 request used of 1 request")
	g.grant("ann", 5)
	g.want("recovered")
}

func TestAKeyThatInheritsTheOverflowHasNotRecoveredUntilItIsReset(t *testing.T) {
	g := newRig(t, 1, "hour", byKey)
	g.budget.Limits[0].MaxKeys = 1
	first := g.begin("ann", 1)
	g.spend("bob", 1)
	first(budget.Refunded)
	g.spend("cy", 1)
	g.wantWords(g.want("nearly_spent", "refusing")[1].Text, "`cy`", "until 10 Jun 2026 13:01 UTC")
	g.want()
	g.check(g.store.Reset(t.Context(), new(g.charge("cy", 0))))
	g.want("recovered")
}

func TestALedgerThatAnEarlierVersionSpentFromIsNotNew(t *testing.T) {
	g := newRig(t, 10, "day")
	g.spend("", 1)
	g.skip(50 * time.Minute)
	record, err := g.store.Memo(t.Context(), memoBudget, memoName)
	g.check(err)
	_, err = g.store.SwapMemo(t.Context(), memoBudget, memoName, record, "", 0)
	g.check(err)
	g.want()
}

func TestAFleetTellsOnce(t *testing.T) {
	g := newRig(t, 1, "day")
	first := g.Notifier
	g.spend("", 2)
	g.Notifier = new(Notifier)
	g.spend("", 2)
	g.run(10*time.Second, first)
	g.want("nearly_spent", "refusing")
}

func TestALoopAgainstARollingWindowDoesNotFlap(t *testing.T) {
	g := newRig(t, 10, "hour")
	for range 10 {
		g.spend("", 1)
		g.skip(6 * time.Minute)
	}
	g.skip(-time.Minute)
	g.spend("", 1)
	g.want("nearly_spent", "refusing")
	for range 40 {
		g.skip(time.Minute)
		g.run(3 * time.Second)
		g.spend("", 2)
	}
	g.want()
	g.skip(time.Hour)
	g.want("recovered")
}

func TestRoomThatIsOnlyHeldIsNoNews(t *testing.T) {
	for outcome, events := range map[budget.Outcome][]string{budget.Refunded: nil, budget.Kept: {"nearly_spent", "refusing"}} {
		g := newRig(t, 10, "day")
		end := g.begin("", 9)
		g.spend("", 2)
		g.begin("", 11) // it can never fit
		g.want()
		end(outcome)
		g.want(events...)
	}
}

func TestAFloodBecomesOneSummary(t *testing.T) {
	g := newRig(t, 0, "day", byKey)
	for i := range 3000 {
		if g.spend(fmt.Sprint("junk-", i), 1); i%100 == 99 && i > 200 {
			g.run(time.Second)
		}
	}
	g.wantWords(g.want("refusing")[0].Text, "more than 100 callers, such as `junk-0`")

	g.check(g.budget.AddFor(g.budget.Limits[0], "customer", budget.One))
	g.spend("customer", 1)
	g.wantWords(g.want("nearly_spent")[0].Text, "`customer`")

	// What came after the summary is in the next, also after a crash.
	g.Notifier = new(Notifier)
	g.skip(time.Hour)
	g.want("refusing")
	g.skip(time.Hour)
	g.want()
}

func TestUncertainChargesAreCountedAndNoneIsLost(t *testing.T) {
	g := newRig(t, 1000, "day")
	g.begin("", 1)(budget.Uncertain)
	g.Crashed("api")
	g.wantWords(g.want("uncertain", "uncertain")[1].Text, "A gateway stopped")
	for range 2 {
		for range 7 {
			g.begin("", 1)(budget.Uncertain)
		}
		g.run(2 * time.Second)
	}
	g.wantWords(g.want("uncertain")[0].Text, "7 in all")
	g.skip(time.Hour)
	g.wantWords(g.want("uncertain")[0].Text, "7 in all")
}

func TestAWebhookThatFailsGetsEveryEventLater(t *testing.T) {
	for name, c := range map[string]struct {
		answer http.HandlerFunc
		tries  int // in two minutes
	}{
		"500": {func(w http.ResponseWriter, r *http.Request) {
			http.Error(w, r.URL.Path, http.StatusInternalServerError)
		}, 7},
		"redirect": {func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, secret, http.StatusFound) }, 7},
		"no answer": {func(w http.ResponseWriter, _ *http.Request) {
			connection, _, _ := http.NewResponseController(w).Hijack()
			_ = connection.Close()
		}, 7},
		"429": {func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "70.5")
			w.WriteHeader(http.StatusTooManyRequests)
		}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, 1, "month")
			g.answerWith(c.answer)
			g.spend("", 2)
			g.run(2 * time.Minute)
			if tries := g.answerWith(nil); tries != c.tries || g.Waiting() != 2 {
				t.Errorf("it was tried %d times, want %d; %d messages wait", tries, c.tries, g.Waiting())
			}
			g.Notifier = new(Notifier)
			g.skip(maxAge - time.Hour)
			g.want("nearly_spent", "refusing")
			memo, _ := g.store.Memo(t.Context(), memoBudget, memoName)
			if text := fmt.Sprint(g.logs.All(), memo); strings.Contains(text, secret) || strings.Contains(text, g.config.Webhooks[0].url.Host) {
				t.Errorf("the URL is in %s", text)
			}
		})
	}
}

func TestAQueueIsBoundedAndSaysWhatItDrops(t *testing.T) {
	g := newRig(t, 1, "month")
	g.answerWith(http.NotFound)
	for i := range maxQueued + 3 {
		g.Report(budget.Event{Name: budget.EventOutside, Budget: fmt.Sprint(i)})
	}
	g.run(2 * time.Second)
	if dropped := g.logs.FilterMessageSnippet("dropped").All(); g.Waiting() != maxQueued || len(dropped) != 1 || dropped[0].ContextMap()["count"] != int64(3) {
		t.Errorf("%d wait, and the log has %v", g.Waiting(), dropped)
	}
}

func TestAnOutageOfTheStoreIsToldWithoutIt(t *testing.T) {
	g := newRig(t, 1, "day")
	g.spend("", 2)
	g.store.broken = true
	g.Failed("api", errors.New("no space left on device"))
	g.wantWords(g.want("store_down")[0].Text, "no space left")
	g.skip(time.Hour)
	g.want()
	g.store.broken = false
	g.want("nearly_spent", "refusing", "recovered")
}

func TestACallersTextCannotPingOrFormat(t *testing.T) {
	id := strings.Repeat("ab", 32)
	g := newRig(t, 0, "day", byKey)
	g.spend("<!channel> <@U1> @everyone `*b*` [a](http://x) ||s|| ~d~ &lt; "+id, 1)
	g.Report(budget.Event{Name: budget.EventOutside, Key: id, Text: "@here " + id + strings.Repeat("é", 3000)})
	for _, p := range g.want("outside", "refusing") {
		body, _ := json.Marshal(p)
		g.wantWords(string(body), `"allowed_mentions":{"parse":[]}`)
		if p.Content != p.Text || len(p.Text) > 2000 || strings.Contains(string(body), id[:12]) ||
			regexp.MustCompile(`[@<>&*~\[]|\|\|`).MatchString(p.Text) || strings.Count(p.Text, "`") > 4 {
			t.Errorf("the payload is %s", body)
		}
	}
}

func TestAFloodOfRefusalsAllocatesNothing(t *testing.T) {
	g := newRig(t, 0, "day", byKey)
	var requests []*budget.Request
	for i := range 2000 {
		c := g.charge(fmt.Sprint(i), 1)
		c.Standing = budget.Standing{Verdict: budget.Exhausted, Allowance: budget.One, Used: budget.One}
		requests = append(requests, &budget.Request{Charges: []budget.Charge{c}, At: budget.Micros(g.now.Load())})
	}
	observe := func(requests []*budget.Request) {
		for _, r := range requests {
			g.Decided(r, false)
			g.Settled(r, budget.Settlement{Outcome: budget.Uncertain})
			g.Failed("api", budget.ErrUnavailable)
		}
	}
	// The first run, which is not counted, fills the piles. The second sees new keys and old ones.
	end := 0
	if n := testing.AllocsPerRun(1, func() { end += 1000; observe(requests[:end]) }); n > 0 {
		t.Errorf("2,000 requests made %v allocations", n)
	}
}

func TestABadURLIsAnErrorThatDoesNotRepeatIt(t *testing.T) {
	for _, urls := range [][]string{{""}, {"hooks.example" + secret}, {"https://a b" + secret}, {"https://a" + secret, " https://a" + secret}} {
		if _, err := ParseWebhooks(urls); err == nil || strings.Contains(err.Error(), secret) {
			t.Errorf("%q gave %v", urls, err)
		}
	}
}
