package llm

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/examples/chat/standin"
)

var (
	callsEach = flag.Int("calls", 4, "calls that each of the 200 callers of random traffic makes")
	seed      = flag.Uint64("seed", 1, "the seed of the random traffic")
)

const (
	callers = 200
	sites   = 4
)

type dice struct{ *rand.Rand }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// members returns a random request to an endpoint.
func (d dice) members(endpoint string) object {
	prompt, limit := text(oneOf(d, 1, 50, 2000, 20_000)), oneOf(d, 16, 300, 9000)
	if d.oneIn(60) {
		prompt = text(210_000) // at the dearer rates for long input
	}
	const picture = "data:image/png;base64,AAAA"
	m, schema := object{}, object{"type": "object", "properties": object{"city": object{"type": "string"}}}
	var parts []object
	sometimes := func(n int, member string, value any) {
		if d.oneIn(n) {
			m[member] = value
		}
	}
	sometimesPart := func(n int, part object) {
		if d.oneIn(n) {
			parts = append(parts, part)
		}
	}
	switch endpoint {
	case "embeddings":
		return object{"input": oneOf[any](d, prompt, []string{prompt, prompt}, []int{1, 2, 3})}
	case "chat":
		parts = []object{{"type": "text", "text": prompt}}
		sometimesPart(6, object{"type": "image_url", "image_url": object{"url": picture}})
		sometimesPart(60, object{"type": "file", "file": object{"file_id": "file-1"}})
		sometimes(2, "max_tokens", oneOf(d, 1, limit))
		sometimes(2, "max_completion_tokens", limit)
		sometimes(4, "n", 1+d.IntN(8))
		sometimes(4, "stream_options", object{"include_usage": d.oneIn(2)})
		sometimes(3, "service_tier", oneOf(d, "auto", "default", "flex", "priority"))
		sometimes(4, "tools", []object{{"type": "function", "function": object{"name": "weather", "parameters": schema}}})
		m["messages"] = []object{{"role": "user", "content": parts}}
	case "responses":
		parts = []object{{"type": "input_text", "text": prompt}}
		sometimesPart(6, object{"type": "input_image", "image_url": picture})
		sometimes(2, "max_output_tokens", limit)
		sometimes(60, "previous_response_id", "resp_1")
		sometimes(3, "service_tier", oneOf(d, "auto", "default", "flex", "fast"))
		sometimes(4, "tools", []object{{"type": "function", "name": "weather", "parameters": schema}})
		m["input"] = []object{{"role": "user", "content": parts}}
	case "messages":
		parts = []object{{"type": "text", "text": prompt}}
		sometimesPart(6, object{"type": "image", "source": object{"type": "base64", "data": "AAAA"}})
		sometimesPart(60, object{"type": "document", "source": object{"type": "file", "file_id": "file_1"}})
		sometimesPart(2, object{"type": "text", "text": "Be brief.", "cache_control": object{"type": "ephemeral", "ttl": oneOf(d, "5m", "1h")}})
		sometimes(4, "inference_geo", oneOf(d, "global", "us"))
		sometimes(4, "tools", []object{{"name": "weather", "input_schema": schema}})
		m["max_tokens"], m["messages"] = limit, []object{{"role": "user", "content": parts}}
	}
	return m
}

func (d dice) script() standin.Script {
	pause := time.Duration(d.IntN(3)) * time.Millisecond
	s := standin.Script{
		Dense: !d.oneIn(4), Output: oneOf[int64](d, 5, 200, 1e6, 1e6), Premium: d.oneIn(2), FailsEarly: d.oneIn(15),
		Cached: oneOf[int64](d, 0, 0, 60), Written: oneOf[int64](d, 0, 30, 100), Reasoning: oneOf[int64](d, 0, 80),
		Before: func(int) { time.Sleep(pause) },
	}
	if d.oneIn(12) {
		s.Status = oneOf(d, 400, 429, 500, 529)
	}
	return s
}

// traffic makes random calls, 200 at once, and returns how many were refused by a limit.
// With breaks, the provider drops some connections. Each call's label is its budget and its site.
func (r *rig) traffic(breaks bool) (refused int64) {
	var running sync.WaitGroup
	var refusals atomic.Int64
	for caller := range callers {
		running.Go(func() {
			d := dice{rand.New(rand.NewPCG(*seed, uint64(caller)))}
			for range *callsEach {
				endpoint, script := oneOf(d, "chat", "chat", "responses", "messages", "messages", "embeddings"), d.script()
				c := call{url: r.URL, origin: site(d.IntN(sites)), members: d.members(endpoint), stream: d.oneIn(2), hangUp: d.oneIn(6), noRetries: true}
				script.Label, script.Breaks = budgetOf(endpoint)+c.origin, breaks && d.oneIn(15)
				ctx, leave := context.WithCancel(r.t.Context())
				if d.oneIn(12) {
					script.Before = func(int) { leave() } // before the answer's head
				}
				c.script = r.name(script)
				got, err := sdks[endpoint](ctx, c)
				status, message := refusalIn(err)
				switch scripted := script.Status != 0 || script.FailsEarly || errors.Is(err, errHungUp) || ctx.Err() != nil; {
				case status == 429 && script.Status != 429:
					refusals.Add(1)
					time.Sleep(20 * time.Millisecond)
				case breaks && status == 0 && err != nil && !scripted:
					time.Sleep(200 * time.Millisecond) // the gateway may be starting again
				case !breaks && !scripted && got != standin.Answer:
					r.t.Errorf("%s got %q, %v %s", endpoint, got, err, message)
				}
				leave()
			}
		})
	}
	running.Wait()
	return refusals.Load()
}

func site(i int) string { return fmt.Sprintf("https://site%d.example", i) }

// limits are tight enough to refuse much of the traffic.
type limits struct{ site, all, tokens int }

func scaledLimits() limits { return limits{*callsEach * 2, *callsEach * 6, *callsEach * 1_150_000} }

func (l limits) lines() string {
	listed := ""
	for i := range sites {
		listed += fmt.Sprintf("for %s %d\n", site(i), l.site)
	}
	return fmt.Sprintf("max_output 4096\nlimit site 0 USD per day {\nby origin\n%s}\nlimit all %d USD per day\nlimit words %d tokens per day", listed, l.all, l.tokens)
}

func (r *rig) wantBillWithin(l limits) {
	r.t.Helper()
	for _, budget := range []string{"openai", "anthropic"} {
		bill, calls := r.Total(budget)
		ledger := dollars(used(r.t, r.Caddy, budget, "all"))
		r.t.Logf("%s: %d calls, %s of $%d, %d of %d tokens; the ledger has %s", budget, calls, bill.Price, l.all, bill.Tokens, l.tokens, ledger)
		if calls == 0 || bill.Price > dollars(float64(l.all)) || bill.Tokens > int64(l.tokens) || bill.Price > ledger {
			r.t.Errorf("%s's bill is empty, or has passed a limit or the ledger", budget)
		}
		for i := range sites {
			if bill, _ := r.Total(budget + site(i)); bill.Price > dollars(float64(l.site)) {
				r.t.Errorf("%s billed %s for %s, whose limit is $%d", budget, bill.Price, site(i), l.site)
			}
		}
	}
}

func TestTheLedgerEqualsTheBillForRandomTraffic(t *testing.T) {
	l := scaledLimits()
	r := newRig(t, l.lines())
	if refused := r.traffic(false); refused == 0 {
		t.Error("no limit was reached")
	}
	for _, budget := range []string{"openai", "anthropic"} {
		wantLedgerEqualsBill(t, r.Caddy, r.provider, budget, "all", budget)
		if bill, _ := r.Total(budget); used(t, r.Caddy, budget, "words") != float64(bill.Tokens) {
			t.Errorf("%s billed %d tokens, and the ledger has %.0f", budget, bill.Tokens, used(t, r.Caddy, budget, "words"))
		}
	}
	r.wantBillWithin(l)
}

func TestTheBillStaysWithinTheLimitsThroughKills(t *testing.T) {
	l := scaledLimits()
	r := newRig(t, l.lines())
	for range 3 {
		_, before := r.Total("")
		done := make(chan struct{})
		go func() {
			defer close(done)
			r.traffic(true)
		}()
		harness.Eventually(t, "calls to be in flight", func() bool {
			_, calls := r.Total("")
			select {
			case <-done:
				return true
			default:
				return calls >= before+20
			}
		})
		r.Crash()
		<-done
	}
	if refused := r.traffic(true); refused == 0 {
		t.Error("no limit was reached")
	}
	r.wantBillWithin(l)
}

// With nothing but the reservation to go by, the ledger must still cover each call.
func TestEachReservationCoversItsCall(t *testing.T) {
	t.Parallel()
	r := newRig(t, "limit all unlimited USD per day\nlimit words unlimited tokens per day")
	d := dice{rand.New(rand.NewPCG(*seed, callers))}
	for i := range 40 * *callsEach {
		endpoint := oneOf(d, "chat", "responses", "messages", "embeddings")
		budget, label := budgetOf(endpoint), fmt.Sprint(i, ".")
		price, tokens := used(t, r.Caddy, budget, "all"), used(t, r.Caddy, budget, "words")
		worst := standin.Script{Label: label, Dense: true, Output: 1e6, Written: 100, Premium: true, Breaks: true}
		c := call{url: r.URL, members: d.members(endpoint), script: r.name(worst), noRetries: true}
		_, _ = sdks[endpoint](t.Context(), c)
		price, tokens = used(t, r.Caddy, budget, "all")-price, used(t, r.Caddy, budget, "words")-tokens
		if bill, calls := r.Total(label); calls != 1 || bill.Price > dollars(price) || float64(bill.Tokens) > tokens {
			t.Errorf("%s billed %d calls, %s and %d tokens, but $%f and %.0f were reserved for %.300v", endpoint, calls, bill.Price, bill.Tokens, price, tokens, c.members)
		}
	}
}
