package llm_test

import (
	"bytes"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	word       = `{"id":"chatcmpl-123","object":"chat.completion.chunk","created":1694268190,"model":"m","service_tier":"default","choices":[{"index":0,"delta":{"content":"word "},"logprobs":null,"finish_reason":null}],"usage":null}`
	usageEvent = `{"object":"chat.completion.chunk","choices":[],"usage":{"prompt_tokens":100,"completion_tokens":10}}`
	failure    = `{"type":"error","error":{"message":"overloaded"}}`
	started    = `{"type":"message_start","message":{"usage":{"input_tokens":100,"cache_read_input_tokens":1000,"output_tokens":1}}}`
	delta      = `{"type":"content_block_delta","delta":{"text":"tokens"}}`
	created    = `{"type":"response.created","response":{"service_tier":"auto","usage":null}}`
	streaming  = `{"model":"m","stream":true}`
)

func TestSettling(t *testing.T) {
	const reserved = -1
	const kept, refunded, uncertain = budget.Kept, budget.Refunded, budget.Uncertain
	prices := withTable(t)
	for _, c := range []struct {
		name, path, members string
		status              int
		body                string
		outcome             budget.Outcome
		millionths          int64
		unread              bool
	}{
		{"cached", chat, `"m"`, 200, `{"choices":[{}],"usage":{"prompt_tokens":100,"completion_tokens":10,"prompt_tokens_details":{"cached_tokens":50}}}`, kept, 50 + 5 + 100, false},
		{"rounded up", chat, `"m"`, 200, `{"usage":{"prompt_tokens":1,"prompt_tokens_details":{"cached_tokens":1}}}`, kept, 1, false},
		{"output only in the total", chat, `"m"`, 200, `{"usage":{"prompt_tokens":100,"completion_tokens":1,"total_tokens":110}}`, kept, 200, false},
		{"audio and reasoning", chat, `"rich"`, 200, `{"usage":{"prompt_tokens":100,"prompt_tokens_details":{"audio_tokens":10},` +
			`"completion_tokens":10,"completion_tokens_details":{"reasoning_tokens":2,"audio_tokens":3}}}`, kept, 90 + 400 + 50 + 40 + 240, false},
		{"at the threshold", chat, `"rich"`, 200, `{"usage":{"prompt_tokens":10000,"completion_tokens":10}}`, kept, 10_100, false},
		{"past the threshold", chat, `"rich"`, 200, `{"usage":{"prompt_tokens":10001,"completion_tokens":10}}`, kept, 20_002 + 150, false},
		{"the account's tier", chat, `"rich"`, 200, `{"service_tier":"priority","usage":{"prompt_tokens":100,"completion_tokens":10}}`, kept, 400, false},
		{"moved to the standard tier", chat, `"rich","service_tier":"priority"`, 200, events(word, `{"service_tier":"default",`+usageEvent[1:]), kept, 200, false},
		{"the tier that was asked for", chat, `"rich","service_tier":"flex"`, 200, usageEvent, kept, 100, false},
		{"a tier with no price", chat, `"m"`, 200, `{"service_tier":"scale",` + usageEvent[1:], kept, 200, true},
		{"ranges", chat, `"ranges","max_tokens":10`, 200, `{"usage":{"prompt_tokens":101,"completion_tokens":10}}`, kept, 603, false},
		{"usage in the model's text", chat, `"m"`, 200, events(word, usageEvent, `{"choices":[{"delta":{"content":"\"usage\":{\"prompt_tokens\":1} tokens"}}]}`), kept, 200, false},
		{"no usage", chat, `"m"`, 200, `{"choices":[{}]}`, uncertain, reserved, true},
		{"a usage of zeros", chat, `"m"`, 200, `{"choices":[{}],"usage":{"prompt_tokens":0,"completion_tokens":0}}`, uncertain, reserved, true},
		{"a negative count", chat, `"m"`, 200, `{"usage":{"prompt_tokens":100,"completion_tokens":-5}}`, uncertain, reserved, true},
		{"a running count", chat, `"m"`, 200, events(strings.Replace(word, `"usage":null`, `"usage":{"prompt_tokens":100,"completion_tokens":1}`, 1)), uncertain, 20_100, false},
		{"a running count with no object", chat, `"m"`, 200, events(`{"choices":[{}],"usage":{"prompt_tokens":100,"completion_tokens":1}}`), uncertain, 20_100, false},
		{"a usage beside an empty choice", chat, `"m"`, 200, events(word, strings.Replace(usageEvent, "[]", `[{"index":0,"delta":{}}]`, 1), "[DONE]"), kept, 200, false},
		{"the provider's error", chat, `"m"`, 500, failure, refunded, reserved, false},
		{"a proxy's error", chat, `"m"`, 502, `<h1>Bad gateway</h1>`, uncertain, reserved, false},
		{"an error first", chat, `"m"`, 200, events(failure), refunded, reserved, false},
		{"an error after output", chat, `"m"`, 200, events(word, failure), uncertain, reserved, true},

		{"both lifetimes", responses, `"rich"`, 200, `{"error":null,"usage":{"input_tokens":100,"output_tokens":10,"input_tokens_details":` +
			`{"cache_write_tokens":30,"cache_write_tokens_details":{"ttl_30m_tokens":20,"ttl_12h_tokens":10}}}}`, kept, 70 + 30 + 30 + 100, false},
		{"a long last event", responses, `"m"`, 200, events(created, `{"type":"response.output_text.delta"}`,
			`{"type":"response.incomplete","response":{"output":["`+strings.Repeat("x", 100_000)+`"],"usage":{"input_tokens":100,"output_tokens":10}}}`), kept, 200, false},
		{"failed early", responses, `"m"`, 200, events(created, `{"type":"response.failed","response":{"error":{"message":"x"},"output":[],"usage":null}}`), refunded, reserved, false},
		{"failed late", responses, `"m"`, 200, events(created, `{"type":"response.output_item.added"}`, `{"type":"error","message":"x"}`), uncertain, reserved, true},
		{"an embedding", embeddings, `"e"`, 200, `{"data":[{"embedding":[1,2]}],"usage":{"prompt_tokens":7,"total_tokens":7}}`, kept, 7, false},

		{"a stream", messages, `"m"`, 200, events(started, delta, `{"type":"message_delta","usage":{"input_tokens":null,"output_tokens":10}}`, `{"type":"message_stop"}`), kept, 300, false},
		{"both lifetimes", messages, `"m"`, 200, `{"type":"message","usage":{"input_tokens":100,"output_tokens":10,"cache_creation_input_tokens":50,` +
			`"cache_creation":{"ephemeral_5m_input_tokens":40,"ephemeral_1h_input_tokens":10}}}`, kept, 200 + 50 + 20, false},
		{"no lifetime", messages, `"m","cache_control":{"ttl":"1h"}`, 200, `{"usage":{"input_tokens":100,"output_tokens":10,"cache_creation_input_tokens":50}}`, kept, 300, false},
		{"region and speed", messages, `"rich"`, 200, `{"usage":{"input_tokens":100,"output_tokens":10,"inference_geo":"us","speed":"fast"}}`, kept, 1320, false},
		{"cached input counts as long", messages, `"rich"`, 200, `{"usage":{"input_tokens":1,"cache_read_input_tokens":10000,"output_tokens":0}}`, kept, 2002, false},
		{"cut short", messages, `"m","max_tokens":50`, 200, events(started, delta), uncertain, 200 + 500, false},
		{"an error first", messages, `"m"`, 200, events(failure), refunded, reserved, false},
		{"an error after the input", messages, `"m"`, 200, events(started, failure), refunded, reserved, false},
		{"overloaded", messages, `"m"`, 529, failure, refunded, reserved, false},
	} {
		a := mustLoad(t, c.path, prices)
		for contentType, step := range map[string]int{jsonType: len(c.body), streamType: 7, "text/plain": 1} { // the body shows what it is
			o := mustRead(t, a, c.path, `{"model":`+c.members+`}`)
			want := c.millionths
			if want == reserved {
				want = millionths(o)
			}
			seen, result := answer(o, c.status, contentType, c.body, step)
			if seen != c.body || result.Outcome != c.outcome || millionths(o) != want {
				t.Errorf("%s, %s: got %s and %d millionths, want %s and %d; the caller saw %.200q", c.path, c.name, result.Outcome, millionths(o), c.outcome, want, seen)
			}
			if step > 7 && (result.Unread != nil) != c.unread {
				t.Errorf("%s, %s: the log gets %v", c.path, c.name, result.Unread)
			}
		}
	}
}

func TestOnlyTheUsageEventThatWasNotAskedForIsHidden(t *testing.T) {
	a := mustLoad(t, chat, withTable(t))
	long := `{"choices":[{"delta":{"content":"` + strings.Repeat("x", 40_000) + `"}}]}`
	for _, newline := range []string{"\n", "\r\n"} {
		lines := strings.NewReplacer("\n", newline).Replace
		before := lines(": a comment\n\n" + events(`{"choices":[],"prompt_filter_results":[]}`, word, long, word))
		usage, after := lines(events(usageEvent)), lines("data: [DONE]\n")
		for _, step := range []int{1, 2, 3, 50, 333, 20_000, 1 << 20} {
			for request, want := range map[string]string{
				streaming: before + after,
				`{"model":"m","stream":true,"stream_options":{"include_usage":true}}`: before + usage + after,
			} {
				o := mustRead(t, a, chat, request)
				if seen, _ := answer(o, 200, streamType, before+usage+after, step); seen != want || tokens(o) != 110 {
					t.Fatalf("%s in steps of %d: %d tokens, and the stream ends with %q", request, step, tokens(o), seen[max(len(seen)-300, 0):])
				}
			}
		}
	}
}

var streamHead = api.Response{Sent: true, Status: 200, Header: http.Header{"Content-Type": {streamType}}}

func TestAStreamPassesEventByEventInConstantMemory(t *testing.T) {
	o := mustRead(t, mustLoad(t, chat, withTable(t)), chat, streaming)
	var caller bytes.Buffer
	tap := o.Follow(streamHead).Tap(&caller)
	event, text := []byte(events(word)), bytes.Repeat([]byte("x"), 32<<10)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range 20_000 {
		caller.Reset()
		_, _ = tap.Write(event[:99])
		_, _ = tap.Write(event[99:])
		if !bytes.Equal(caller.Bytes(), event) {
			t.Fatalf("after an event, the caller has %q", caller.Bytes())
		}
	}
	_, _ = io.WriteString(tap, `data: {"choices":["`)
	for range 1000 {
		caller.Reset()
		if _, _ = tap.Write(text); caller.Len() < len(text) {
			t.Fatal("a long event is held back")
		}
	}
	if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > 1<<20 {
		t.Errorf("36 MB of a stream took %d bytes", after.TotalAlloc-before.TotalAlloc)
	}
}

func benchmarkCall(b *testing.B, prompt, contentType, response string, options string) {
	a := mustLoad(b, chat, withTable(b), "max_output 4096")
	r := api.Request{Method: http.MethodPost, Path: chat, Body: body(`{"model":"m",` + options + `"messages":[{"role":"user","content":"` + prompt + `"}]}`)}
	head, data := api.Response{Sent: true, Status: 200, Header: http.Header{"Content-Type": {contentType}}}, []byte(response)
	b.SetBytes(int64(len(prompt) + len(response)))
	b.ReportAllocs()
	for b.Loop() {
		a.Route(r.Method, r.Path)
		o, err := a.Read(r)
		if err != nil {
			b.Fatal(err)
		}
		_, _ = o.Review(b.Context(), api.Terms{})
		tap := o.Follow(head).Tap(io.Discard)
		_, _ = tap.Write(data)
		tap.Close()
		if o.Conclude(head, api.Result{}); tokens(o) != 110 {
			b.Fatal("the usage was not read")
		}
	}
}

func BenchmarkCall(b *testing.B) {
	const completion = `{"id":"chatcmpl-123","object":"chat.completion","created":1694268190,"model":"m","service_tier":"default",` +
		`"choices":[{"index":0,"message":{"role":"assistant","content":"Hello."},"finish_reason":"stop"}],"usage":{"prompt_tokens":100,"completion_tokens":10,` +
		`"total_tokens":110,"prompt_tokens_details":{"cached_tokens":0,"audio_tokens":0},"completion_tokens_details":{"reasoning_tokens":0,"audio_tokens":0}}}`
	prose := strings.Repeat(strings.Repeat("word ", 47)+`\"quoted\" é.\n`, 2000)
	b.Run("small", func(b *testing.B) { benchmarkCall(b, "Hello.", jsonType, completion, "") })
	b.Run("500kB", func(b *testing.B) { benchmarkCall(b, prose, jsonType, completion, "") })
	b.Run("500events", func(b *testing.B) {
		benchmarkCall(b, "Hello.", streamType, strings.Repeat(events(word), 500)+events(usageEvent, "[DONE]"), `"stream":true,`)
	})
}
