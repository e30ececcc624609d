package llm_test

import (
	"bytes"
	"encoding/json"
	"math"
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/api/llm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

func TestRoutes(t *testing.T) {
	for path, effects := range map[string]map[api.Effect]string{
		chat: {
			api.Spends: "POST /v1/chat/completions,POST /v1/chat/completions/,POST /openai/v1/responses,POST /embeddings,POST /api/chat/completions",
			api.Free:   "GET /v1/models,HEAD /models,GET /v1/models/org/name,POST /v1/responses/input_tokens",
			api.Closed: "GET /v1/chat/completions,GET /v1/responses,GET /v1/responses/resp_1,POST /v1/responses/compact,POST /v1/completions," +
				"POST /v1/batches,DELETE /v1/models/ft,GET /v1/files/models,GET /v1/models/../files,GET /v1/models/%2e%2e/files,GET /v1/models/..;/files," +
				"GET /v1/files/v1/models,POST /v1/evals/x/responses,POST /v1/images/generations?/v1/responses,POST /v1/responses\n,POST /v1/messages,POST /,POST ",
		},
		messages: {
			api.Spends: "POST /v1/messages",
			api.Free:   "POST /v1/messages/count_tokens,GET /v1/models",
			api.Closed: "POST /v1/messages/batches,POST /v1/chat/completions,POST /v1/sessions/1/messages,GET /v1/files",
		},
	} {
		a := mustLoad(t, path)
		for want, routes := range effects {
			for route := range strings.SplitSeq(routes, ",") {
				method, path, _ := strings.Cut(route, " ")
				if got := a.Route(method, path); got != want {
					t.Errorf("%q has the effect %d, want %d", route, got, want)
				}
			}
		}
		_, err := read(a, "/v1/files", "")
		if why := refusal.Invalid(http.StatusBadRequest, err); why.Status != http.StatusForbidden {
			t.Errorf("a closed route gets %d", why.Status)
		}
	}
}

func user(content string) string { return `"messages":[{"role":"user","content":[` + content + `]}]` }

func TestTheReservation(t *testing.T) {
	const picture = `"data:image/png;base64,AAAA"`
	const whole = -1 // as the extra tokens: the input is the window, 50,000
	prices := withTable(t)
	for _, c := range []struct {
		path, members   string
		extra, output   int64 // extra is the input beside the body's bytes
		inRate, outRate float64
	}{
		{chat, `"model":"m","max_tokens":100`, 64, 100, 1, 10},
		{chat, `"model":"m","max_tokens":1,"max_completion_tokens":5000`, 64, 5000, 1, 10},
		{chat, `"model":"m","max_\u0074okens":5e3,"max_completion_tokens":1,"n":128`, 64, 640_000, 1, 10},
		{chat, `"model":"m","max_tokens":null,"web_search_options":null`, 64, 2000, 1, 10},
		{chat, `"model":"m","max_tokens":1,"prediction":{"content":"abc"}`, 64, 18, 1, 10},
		{chat, `"model":"m","tools":[{"type":"function","function":{"parameters":{"type":"file"}}}]`, 64 + 256, 2000, 1, 10},
		{chat, `"model":"ft:m:org::id","max_tokens":1`, 64, 1, 3, 30},
		{chat, `"model":"prefixed","max_tokens":1`, 64, 1, 1, 10},
		{chat, `"model":"m",` + user(`{"image_url":{"url":`+picture+`},"type":"image_url"}`), 64 + 36_001 - int64(len(picture)), 2000, 1, 10},
		{chat, `"model":"gpt-4o","max_tokens":1,` + user(`{"type":"image_url","image_url":{"url":"https://a"}}`), 64 + 1445, 1, 1, 10},
		{chat, `"model":"gpt-4o-mini","max_tokens":1,` + user(`{"type":"image_url","image_url":"https://a"}`), 64 + 48_169, 1, 1, 10},
		{chat, `"model":"gpt-4o-mini","max_tokens":1,` + user(`{"type":"image_url","image_url":{"detail":"low"}}`), 64 + 2833, 1, 1, 10},
		{chat, `"model":"m",` + user(`{"type":"file","file":{"file_data":"`+strings.Repeat("A", 60_000)+`"}}`), whole, 2000, 1, 10},
		{chat, `"model":"rich","service_tier":"default"`, 64, 2000, 1.5, 20},
		{chat, `"model":"rich","service_tier":"flex"`, 64, 2000, 1.5, 20},
		{chat, `"model":"rich"`, 64, 2000, 3, 40},
		{chat, `"model":"rich","service_tier":"fast","user":"` + strings.Repeat("x", 10_000) + `"`, 64, 2000, 6, 60},
		{chat, `"model":"rich","service_tier":"default","modalities":["text","audio"]`, 64, 2000, 1.5, 80},
		{chat, `"model":"rich","service_tier":"default",` + user(`{"type":"input_audio"}`), whole, 2000, 80, 30},
		{responses, `"model":"m","max_output_tokens":16,"input":"hi","background":false`, 64, 16, 1, 10},
		{responses, `"model":"m","previous_response_id":"r"`, whole, 2000, 1, 10},
		{responses, `"model":"m","conversation":{"id":"c"}`, whole, 2000, 1, 10},
		{responses, `"model":"m","input":[{"id":"msg_1"}]`, whole, 2000, 1, 10},
		{responses, `"model":"m","input":[{"type":"reasoning","id":"rs_1"}]`, whole, 2000, 1, 10},
		{responses, `"model":"m","input":[{"type":"function_call_output","output":[{"type":"input_file","file_url":"u"}]}]`, whole, 2000, 1, 10},
		{responses, `"model":"m","input":[{"type":"computer_call_output","output":{"type":"computer_screenshot"}}]`, 64 + 36_001, 2000, 1, 10},
		{responses, `"model":"rich","service_tier":"default","input":[{"content":[{"type":"input_text","prompt_cache_breakpoint":{"ttl":"12h"}}]}]`, 64, 2000, 3, 20},
		{embeddings, `"model":"e","input":[[1,2],[3]]`, 0, 0, 1, 0},
		{messages, `"model":"m","max_tokens":0`, 128, 0, 1, 10},
		{messages, `"model":"m","max_tokens":9,"cache_control":{"type":"ephemeral"}`, 128, 9, 1.25, 10},
		{messages, `"model":"m","max_tokens":9,"tools":[{"name":"a","cache_control":{"ttl":"1h"}},{"type":"bash_20250124"}]`, 128 + 1000 + 1500, 9, 2, 10},
		{messages, `"model":"m","max_tokens":9,` + user(`{"type":"tool_result","content":[{"type":"image","source":{"data":"AAAA"}}]}`), 128 + 4784 - 6, 9, 1, 10},
		{messages, `"model":"m","max_tokens":9,` + user(`{"type":"document","source":{"type":"content","content":[{"type":"image"}]}}`), 128 + 4784, 9, 1, 10},
		{messages, `"model":"m","max_tokens":9,` + user(`{"type":"document","source":{"type":"url"}}`), whole, 9, 1, 10},
		{messages, `"model":"m","max_tokens":9,` + user(`{"type":"document","source":{"type":"text"},"citations":{"enabled":true}}`), whole, 9, 1, 10},
		{messages, `"model":"rich","max_tokens":9`, 128, 9, 1.1, 22},
		{messages, `"model":"rich","max_tokens":9,"inference_geo":"global","speed":"fast"`, 128, 9, 6, 120},
	} {
		request := "{" + c.members + "}"
		o, input := mustRead(t, mustLoad(t, c.path, prices), c.path, request), int64(len(request))+c.extra
		if c.extra == whole {
			input = 50_000
		}
		want := int64(math.Ceil(float64(input)*c.inRate + float64(c.output)*c.outRate - 1e-6))
		if tokens(o) != input+c.output || millionths(o) != want {
			t.Errorf("%.150s reserves %d tokens and %d millionths, want %d and %d", request, tokens(o), millionths(o), input+c.output, want)
		}
	}
	huge := mustRead(t, mustLoad(t, chat, prices), chat, `{"model":"m","max_tokens":1e9,"n":1e9}`)
	if huge.Cost(llm.USD) != budget.TooMuch || huge.Cost(llm.Tokens) != budget.TooMuch {
		t.Errorf("the largest request reserves %s USD and %s tokens", huge.Cost(llm.USD), huge.Cost(llm.Tokens))
	}
}

func TestWhatHasNoBoundIsRefusedByName(t *testing.T) {
	prices := withTable(t)
	for path, cases := range map[string]map[string]string{
		chat: {
			`{"model":"other"}`:                                  `model "other"`,
			`{"model":"by-call"}`:                                "input_cost_per_request",
			`{"model":"quoted"}`:                                 "input_cost_per_token is not a number",
			`{"model":"per-million"}`:                            "for one token",
			`{"model":"twice"}`:                                  "occurs once",
			`{"model":"junk"}`:                                   "not an object",
			`{"model":"painter"}`:                                `mode is "image_generation"`,
			`{"model":"quoted-window"}`:                          "max_input_tokens is not a number",
			`{"model":"quoted-factor"}`:                          "us is not a number",
			`{"model":"e","max_tokens":1}`:                       "no price for output",
			`{"model":"gpt-4o"}`:                                 `must have "max_completion_tokens"`,
			`{"model":"gpt-5-search-api"}`:                       "runs searches",
			`{"model":"m","service_tier":"priority"}`:            `service_tier "priority"`,
			`{"model":"m","web_search_options":{}}`:              `"web_search_options"`,
			`{"model":"m","best_of":9}`:                          `"best_of"`,
			`{"model":"m","audio":{}}`:                           "audio output",
			`{"model":"m","modalities":["image"]}`:               `"image"`,
			`{"model":"m","messages":[{"audio":{"id":"a"}}]}`:    "audio input",
			`{"model":"m",` + user(`{"type":"video_url"}`) + `}`: `"video_url"`,
			`{"model":"by-image","max_tokens":1,` + user(`{"type":"image_url"}`) + `}`: "only text",
			`{"model":"gpt-4o","max_tokens":1,` + user(`{"type":"file"}`) + `}`:        "cannot measure a file",

			`{}`:                                            `"model"`,
			`{"model":["m"]}`:                               "must be a string",
			`{"model":"m","n":"2"}`:                         `"n" must be a whole number`,
			`{"model":"m","max_tokens":0}`:                  "whole number",
			`{"model":"m","max_tokens":-1}`:                 "whole number",
			`{"model":"m","max_tokens":1.5}`:                "whole number",
			`{"model":"m","stream":1}`:                      "true or false",
			`{"model":"m","stream_options":[]}`:             "must be an object",
			`{"model":"m","n":1,"\u006e":9}`:                `duplicate key "n"`,
			`{"model":"m","N":9}`:                           `"N"`,
			`{"model":"m","messages":[{"Content":[]}]}`:     `spelled "content"`,
			`{"model":"m",` + user(`{"TYPE":"file"}`) + `}`: `spelled "type"`,
			`{"model":"m"}{"n":9}`:                          "goes on after",
			`{"model":"m",}`:                                "not valid JSON",
			`{"model":"m","user":"\"}`:                      "ends in the middle",
			"{\"model\":\"m\",\"user\":\"\xff\"}":           "not UTF-8",
			`[]`:                                            "JSON object",
			``:                                              "empty",
			`{"stop":` + strings.Repeat("[", 1<<20):         "levels deep",
		},
		responses: {
			`{"model":"m","tools":[{"type":"web_search"}]}`:                         `tool "web_search"`,
			`{"model":"m","tools":[{"type":"namespace","tools":[{"type":"mcp"}]}]}`: `tool "mcp"`,
			`{"model":"m","input":[{"type":"additional_tools","tools":[]}]}`:        `"additional_tools"`,
			`{"model":"m","prompt":{"id":"p"}}`:                                     `"prompt"`,
			`{"model":"m","background":true}`:                                       `"background"`,
			`{"model":"m","context_management":[]}`:                                 `"context_management"`,
			`{"model":"m","reasoning":{"mode":"pro"}}`:                              `"pro"`,
			`{"model":"m","prompt_cache_options":{"ttl":"12h"}}`:                    "longer ttl",
		},
		messages: {
			`{"model":"m","tools":[{"type":"web_search_20250305","max_uses":1}]}`:        `"web_search_20250305"`,
			`{"model":"m","mcp_servers":[]}`:                                             `"mcp_servers"`,
			`{"model":"m","fallbacks":"default"}`:                                        `"fallbacks"`,
			`{"model":"m","container":"c"}`:                                              `"container"`,
			`{"model":"m","speed":"fast"}`:                                               `speed "fast"`,
			`{"model":"m","inference_geo":"us"}`:                                         `inference_geo "us"`,
			`{"model":"m","system":[{"type":"text","cache_control":{"ttl":"24h"}}]}`:     `"24h"`,
			`{"model":"m","context_management":{"edits":[{"type":"compact_20260112"}]}}`: `"compact_20260112"`,
		},
	} {
		a := mustLoad(t, path, prices)
		for request, want := range cases {
			_, err := read(a, path, request)
			wantError(t, request, err, want)
		}
	}
}

func TestHeadersThatChangeTheBill(t *testing.T) {
	a := mustLoad(t, messages, withTable(t))
	file := `"max_tokens":0,` + user(`{"type":"document"}`) + "}"
	if o, err := read(a, messages, `{"model":"rich",`+file, "Anthropic-Beta", "a,context-1m-2025-08-07"); err != nil || tokens(o) != 1_000_000 {
		t.Errorf("a file does not count the larger window: %v", err)
	}
	_, err := read(a, messages, `{"model":"m",`+file, "Anthropic-Beta", "context-1m-2025-08-07")
	wantError(t, "a larger window without its price", err, "more than 50000 tokens")
	_, err = read(a, messages, `{"model":"m"}`, "Content-Encoding", "br")
	wantError(t, "an encoded body", err, "Content-Encoding")
}

func TestAPathCannotNameADearerModelThanTheBody(t *testing.T) {
	a := mustLoad(t, chat, withTable(t))
	mustRead(t, a, "/openai/deployments/m/chat/completions", `{"model":"m"}`)
	_, err := read(a, "/openai/Deployments/rich/chat/completions", `{"model":"m"}`)
	wantError(t, "another deployment", err, `deployment "rich"`)
}

func sent(t testing.TB, o api.Order, request string) string {
	plan, err := o.Review(t.Context(), api.Terms{})
	if err != nil {
		t.Fatal(err)
	}
	if plan.Body == nil {
		return request
	}
	return string(bytes.Join(plan.Body, nil))
}

func TestWhatIsSent(t *testing.T) {
	for _, c := range []struct{ path, request, want string }{
		{chat, ` { "model" : "m", "max_tokens" : 5 } `, ` { "model" : "m", "max_tokens" : 5 } `},
		{chat, `{"model":"m"}`, `{"max_tokens":4096,"model":"m"}`},
		{chat, `{"model":"o3"}`, `{"max_completion_tokens":4096,"model":"o3"}`},
		{chat, `{"model":"gpt-short"}`, `{"max_completion_tokens":100,"model":"gpt-short"}`},
		{chat, `{"model":"o3","max_completion_tokens":null}`, `{"model":"o3","max_completion_tokens":4096}`},
		{chat, `{"max_tokens":9000,"model":"m","max_completion_tokens": 1e5}`, `{"max_tokens":4096,"model":"m","max_completion_tokens": 4096}`},
		{chat, `{"model":"o3","prediction":{}}`, `{"max_tokens":4096,"model":"o3","prediction":{}}`},
		{chat, `{"model":"m","stream":true}`, `{"max_tokens":4096,"stream_options":{"include_usage":true},"model":"m","stream":true}`},
		{chat, `{"model":"m","max_tokens":1,"stream":true,"stream_options":{ }}`, `{"model":"m","max_tokens":1,"stream":true,"stream_options":{"include_usage":true }}`},
		{chat, `{"model":"m","max_tokens":1,"stream":true,"stream_options":{"include_usage":false}}`, `{"model":"m","max_tokens":1,"stream":true,"stream_options":{"include_usage":true}}`},
		{chat, `{"model":"m","max_tokens":1,"stream":true,"stream_options":{"a":1}}`, `{"model":"m","max_tokens":1,"stream":true,"stream_options":{"include_usage":true,"a":1}}`},
		{chat, `{"model":"m","max_tokens":1,"mirostat":1}`, `{"model":"m","max_tokens":1,"mirostat":1}`},
		{responses, `{"model":"m","stream":true}`, `{"max_output_tokens":4096,"model":"m","stream":true}`},
		{embeddings, `{"model":"m"}`, `{"model":"m"}`},
		{messages, `{"thinking":{"budget_tokens":8000},"model":"m","max_tokens":9000}`, `{"thinking":{"budget_tokens":2048},"model":"m","max_tokens":4096}`},
	} {
		a := mustLoad(t, c.path, "price m input 1 output 10", "price o3 input 1 output 10", "price gpt-short input 1 output 10 max_output 100",
			"max_output 4096", "harmless mirostat")
		if got := sent(t, mustRead(t, a, c.path, c.request), c.request); got != c.want {
			t.Errorf("%s is sent as\n%s, want\n%s", c.request, got, c.want)
		}
	}
}

// What a parser reads in the body that is sent must be within what was reserved.
func FuzzTheBodyThatIsSentIsTheOneThatWasPriced(f *testing.F) {
	f.Add(`{"model":"m","stream":true,"n":2,"max_tokens":900,"stream_options":{},"user":"\\\"\\",` + user(`{"type":"text","text":"a"}`) + `}`)
	a := mustLoad(f, chat, "price m input 1 output 10 window 1000", "max_output 100")
	f.Fuzz(func(t *testing.T, request string) {
		o, err := read(a, chat, request)
		if !json.Valid([]byte(request)) {
			return
		}
		if err != nil {
			if strings.HasSuffix(err.Error(), "not valid JSON") {
				t.Fatalf("%q: %v", request, err)
			}
			return
		}
		var got struct {
			N       float64
			Old     float64 `json:"max_tokens"`
			New     float64 `json:"max_completion_tokens"`
			Stream  bool
			Options struct {
				Usage bool `json:"include_usage"`
			} `json:"stream_options"`
		}
		text := sent(t, o, request)
		if err := json.Unmarshal([]byte(text), &got); err != nil && (got.Stream || !json.Valid([]byte(text))) {
			t.Fatalf("%q is sent as %q: %v", request, text, err)
		}
		most := max(got.Old, got.New)
		if most < 1 || most > 100 || most*max(got.N, 1) > float64(tokens(o)) || got.Stream && !got.Options.Usage {
			t.Errorf("%q is sent as %q, and reserves %d tokens", request, text, tokens(o))
		}
	})
}

func TestWhenClientsAreToldToRetry(t *testing.T) {
	envelope := mustLoad(t, chat).Profile().Envelope
	waiting := func(header, wait int64) *refusal.Refusal {
		return &refusal.Refusal{Status: 429, RetryAfter: header, Counter: &refusal.Counter{RetryAfter: &wait}}
	}
	for why, want := range map[*refusal.Refusal]string{
		waiting(2, 9000): "true", waiting(60, 60): "true", refusal.ErrUnavailable: "true",
		waiting(61, 61): "false", waiting(30, 9000): "false", {Status: 429}: "false", refusal.ErrPaused: "false",
	} {
		if got := envelope(why).Header["X-Should-Retry"]; got != want {
			t.Errorf("%+v has X-Should-Retry %q, want %q", *why, got, want)
		}
	}
}
