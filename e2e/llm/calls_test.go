package llm

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/examples/chat/standin"
)

const (
	tokenLimit   = 100_000
	tokensPerKey = "limit key 100000 tokens per day {\nby {header.Authorization}\n}"
)

func TestNoRequestTakesTheBillPastATokenLimit(t *testing.T) {
	t.Parallel()
	r := newRig(t, tokensPerKey)
	for _, c := range []struct {
		name, body     string
		atOnce, served int
	}{
		{"long streams", chatBody(text(20_000), object{"stream": true, "max_tokens": 500}), 1, 4},
		{"many at once", chatBody(text(49_000), object{"max_tokens": 100}), 60, 2},
		{"a prompt as long as the limit", chatBody(text(tokenLimit), object{"max_tokens": 1}), 60, 0},
		{"many choices", chatBody("Hi.", object{"max_tokens": 4096, "n": 128}), 1, 0},
		{"two caps", chatBody("Hi.", object{"max_tokens": 1, "max_completion_tokens": 5000}), 1, 19},
	} {
		script := r.header(standin.Script{Label: c.name, Dense: true, Output: 1e6})
		for range 30 / min(c.atOnce, 30) {
			harness.Parallel(c.atOnce, func(int) harness.Response { return r.Post(chatPath, c.body, script, "Authorization: Bearer "+c.name) })
		}
		if bill, calls := r.Total(c.name); bill.Tokens > tokenLimit || calls != c.served {
			t.Errorf("%s: the bill has %d tokens for %d calls, want %d calls", c.name, bill.Tokens, calls, c.served)
		}
	}
}

func TestOrdinaryCallsAreServedAndChargedWhatTheyCost(t *testing.T) {
	t.Parallel()
	r := newRig(t, tokensPerKey+"\nlimit money 5 USD per day {\nby model\n}")
	for range 24 {
		r.Post(chatPath, chatBody("Hi.", object{"stream": true, "max_tokens": 4096})).Want(t, 200)
	}
	for range 3 {
		r.Post(chatPath, chatBody("Hi.", object{"max_tokens": 4096}), r.header(standin.Script{Status: 500})).Want(t, 500)
	}
	image := object{"type": "image_url", "image_url": object{"url": "data:image/png;base64," + text(3<<20)}}
	for _, members := range []object{nil, {"max_completion_tokens": 100}, {"messages": []object{{"role": "user", "content": []object{image}}}}} {
		r.Post(chatPath, chatBody("Hi.", members)).Want(t, 200, "choices.0.message.content", standin.Answer)
	}
	wantLedgerEqualsBill(t, r.Caddy, r.provider, "openai", "money", "")
	if bill, _ := r.Total(""); used(t, r.Caddy, "openai", "key") != float64(bill.Tokens) {
		t.Errorf("the bill has %d tokens, and the ledger %.0f", bill.Tokens, used(t, r.Caddy, "openai", "key"))
	}
	r.Admin(http.MethodGet, "/budget/usage?budget=openai&limit=money", "").Want(t, 200, "counters.0.key", "demo-gpt")
}

func TestTheJournalHasWhatACallCost(t *testing.T) {
	t.Parallel()
	r := newRig(t, tokensPerKey)
	r.Post(chatPath, chatBody(text(90_000), object{"max_tokens": 100}), r.header(standin.Script{Dense: true, Output: 47, Cached: 50})).Want(t, 200)
	var journal harness.Response
	harness.Eventually(t, "the entry", func() bool {
		journal = r.Admin(http.MethodGet, "/budget/journal?budget=openai", "")
		return journal.Field("entries.0.outcome") == "kept"
	})
	journal.Want(t, 200, "entries.0.cost", "90054", "entries.0.details.model", "demo-gpt",
		"entries.0.details.input_tokens", "90007", "entries.0.details.cached_tokens", "45003", "entries.0.details.output_tokens", "47")
}

func TestOtherRoutesAreFreeOrClosed(t *testing.T) {
	t.Parallel()
	r := newRig(t, "limit none 0 USD per day")
	r.Get("/v1/models").Want(t, 200, "data.0.id", "demo-gpt")
	r.Post("/v1/messages/count_tokens", `{"system":"four"}`).Want(t, 200, "input_tokens", "1")
	r.Get("/v1/files").Want(t, 403, "error.code", "ROUTE_FORBIDDEN")
	r.Get("/v1/models/..%2Ffiles").Want(t, 403)
	r.Post("/v1/messages/batches", "{}").Want(t, 403, "type", "error", "error.type", "permission_error")
	r.Post(chatPath, chatBody("Hi.", nil)).Want(t, 429, "error.limit", "none")
}

func TestWhatHasNoPriceIsNotSent(t *testing.T) {
	t.Parallel()
	r := newRig(t, "limit daily 100 USD per day")
	for name, members := range map[string]object{
		"gpt-9": {"model": "gpt-9"}, "ultrafast": {"service_tier": "ultrafast"}, "web_search": {"tools": []object{{"type": "web_search"}}},
	} {
		_, err := sdks["responses"](t.Context(), call{url: r.URL, members: members})
		if status, message := refusalIn(err); status != 400 || !strings.Contains(message, `"`+name+`"`) {
			t.Errorf("%s got %d %q", name, status, message)
		}
	}
	if items := r.Items(); len(items) > 0 {
		t.Errorf("the provider billed %v", items)
	}
	err := r.Validate(harness.Site("budget chat {\napi openai\nlimit daily 2 USD per day\n}\nreverse_proxy " + r.url))
	if err == nil || !strings.Contains(err.Error(), "has no prices") {
		t.Errorf("a limit in USD without prices: %v", err)
	}
}

func TestACallerCannotChooseTheAccount(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("OpenAI-Project")+","+r.Header.Get("OpenAI-Organization"))
	}))
	defer upstream.Close()
	c := harness.Start(t, harness.Site("budget chat {\napi openai\nmax_output 10\n"+tokensPerKey+"\n}\nreverse_proxy "+upstream.URL+" {\nheader_up OpenAI-Project ours\n}"))
	if got := c.Post(chatPath, chatBody("Hi.", nil), "OpenAI-Project: theirs", "OpenAI-Organization: theirs").Body; got != "ours," {
		t.Errorf("the provider got %q", got)
	}
}

// The provider sends each event only once the caller has the one before, so a gateway that held any back would hang.
func TestAStreamArrivesByteForByteAndEventByEvent(t *testing.T) {
	t.Parallel()
	r := newRig(t, "limit daily 100 USD per day")
	asked := object{"stream": true, "stream_options": object{"include_usage": true}}
	for _, c := range []struct {
		path, body, direct string
	}{
		{path: chatPath, body: chatBody("Hi.", asked)},
		{path: chatPath, body: chatBody("Hi.", object{"stream": true}), direct: chatBody("Hi.", asked)},
		{path: "/v1/responses", body: `{"model":"demo-gpt","input":"Hi.","stream":true}`},
		{path: "/v1/messages", body: chatBody("Hi.", object{"model": "demo-claude", "max_tokens": 100, "stream": true})},
	} {
		hides := c.direct != ""
		if !hides {
			c.direct = c.body
		}
		direct := harness.Send(t.Context(), http.MethodPost, r.url+c.path, c.direct, "X-Api-Key: "+standin.Key).Want(t, 200).Body
		next := make(chan struct{}, 1)
		next <- struct{}{}
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, r.URL+c.path, strings.NewReader(c.body))
		request.Header.Set(scriptHeader, r.name(standin.Script{Before: func(int) {
			select {
			case <-next:
			case <-t.Context().Done():
			}
		}}))
		response, err := (&http.Client{Timeout: harness.Patience}).Do(request)
		if err != nil {
			t.Fatal(err)
		}
		body := bufio.NewReader(response.Body)
		for event := range strings.SplitAfterSeq(direct, "\n\n") {
			if !hides || !strings.Contains(event, `"choices":[]`) {
				got := make([]byte, len(event))
				if _, err := io.ReadFull(body, got); err != nil || string(got) != event {
					t.Fatalf("%s: got %q and %v, want %q", c.path, got, err, event)
				}
			}
			if event != "" {
				next <- struct{}{}
			}
		}
		if rest, err := io.ReadAll(body); len(rest) > 0 || err != nil {
			t.Errorf("%s goes on with %q, %v", c.path, rest, err)
		}
		response.Body.Close()
	}
}

func TestACallerWhoLeavesIsChargedTheUsage(t *testing.T) {
	eachSDK(t, func(t *testing.T, endpoint string) {
		r, g := newRig(t, "limit daily 2 USD per day"), newGate(t, 5)
		if _, err := sdks[endpoint](t.Context(), call{url: r.URL, script: r.name(g.script), stream: true, hangUp: true}); !errors.Is(err, errHungUp) {
			t.Fatal(err)
		}
		<-g.reached
		g.open()
		wantLedgerEqualsBill(t, r.Caddy, r.provider, budgetOf(endpoint), "daily", "")
	})
}
