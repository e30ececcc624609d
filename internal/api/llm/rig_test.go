package llm_test

import (
	"bytes"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/api/anthropic"
	"github.com/caddy-budget/caddy-budget/internal/api/llm"
	"github.com/caddy-budget/caddy-budget/internal/api/openai"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	chat       = "/v1/chat/completions"
	responses  = "/v1/responses"
	embeddings = "/v1/embeddings"
	messages   = "/v1/messages"

	jsonType   = "application/json"
	streamType = "text/event-stream; charset=utf-8"
)

// table has round prices, in dollars per million tokens: m costs 1 in and 10 out.
const table = `{
	"m": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5, "cache_read_input_token_cost": 1e-7, "max_input_tokens": 50000, "max_output_tokens": 2000},
	"rich": {
		"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5, "cache_read_input_token_cost": 1e-7, "output_cost_per_reasoning_token": 2e-5,
		"cache_creation_input_token_cost": 1.5e-6, "cache_creation_input_token_cost_above_12hr": 3e-6,
		"input_cost_per_audio_token": 4e-5, "output_cost_per_audio_token": 8e-5,
		"input_cost_per_token_above_10k_tokens": 2e-6, "output_cost_per_token_above_10k_tokens": 1.5e-5,
		"input_cost_per_token_priority": 2e-6, "output_cost_per_token_priority": 2e-5, "input_cost_per_token_flex": 5e-7, "output_cost_per_token_flex": 5e-6,
		"input_cost_per_token_batches": 1e-9, "provider_specific_entry": {"us": 1.1, "fast": 6}, "max_input_tokens": 50000, "max_tokens": 2000
	},
	"gpt-4o": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5},
	"gpt-4o-mini": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5, "max_input_tokens": 1000},
	"gpt-5-search-api": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5},
	"ft:m": {"input_cost_per_token": 3e-6, "output_cost_per_token": 3e-5},
	"openai/prefixed": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5},
	"e": {"mode": "embedding", "input_cost_per_token": 1e-6},
	"ranges": {"tiered_pricing": [
		{"range": [0, 100], "input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5},
		{"range": [100, 1e6], "input_cost_per_token": 3e-6, "output_cost_per_token": 3e-5}]},
	"by-image": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5, "input_cost_per_image": 0.01},
	"by-call": {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5, "input_cost_per_request": 0.01},
	"quoted": {"input_cost_per_token": "1e-6", "output_cost_per_token": 1e-5},
	"per-million": {"input_cost_per_token": 2.5, "output_cost_per_token": 10},
	"twice": {"input_cost_per_token": 1e-6, "input_cost_per_token": 0, "output_cost_per_token": 1e-5},
	"painter": {"mode": "image_generation", "input_cost_per_token": 1e-6, "output_cost_per_token": 1e-5},
	"quoted-window": {"input_cost_per_token": 1e-6, "max_input_tokens": "1000"},
	"quoted-factor": {"input_cost_per_token": 1e-6, "provider_specific_entry": {"us": "1.1"}},
	"junk": 3
}`

func writeFile(t testing.TB, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func withTable(t testing.TB) string {
	return "prices " + writeFile(t, filepath.Join(t.TempDir(), "prices.json"), table)
}

// load returns the API that serves path, with these Caddyfile lines.
func load(path string, lines ...string) (api.API, error) {
	kind := openai.Kind
	if path == messages {
		kind = anthropic.Kind
	}
	options := kind.Options()
	for _, line := range lines {
		if words := strings.Fields(line); len(words) > 0 {
			if err := options.Keywords()[words[0]].Parse(words[1:]); err != nil {
				return nil, err
			}
		}
	}
	return kind.New(api.Setup{Options: options})
}

func mustLoad(t testing.TB, path string, lines ...string) api.API {
	t.Helper()
	a, err := load(path, lines...)
	if err != nil {
		t.Fatal(err)
	}
	return a
}

type body []byte

func (b body) Bytes() ([]byte, error) { return b, nil }

func read(a api.API, path, text string, header ...string) (api.Order, error) {
	r := api.Request{Method: http.MethodPost, Path: path, Header: http.Header{}, Body: body(text)}
	for pair := range slices.Chunk(header, 2) {
		r.Header.Set(pair[0], pair[1])
	}
	return a.Read(r)
}

func mustRead(t testing.TB, a api.API, path, text string) api.Order {
	t.Helper()
	o, err := read(a, path, text)
	if err != nil {
		t.Fatalf("%.200s: %v", text, err)
	}
	return o
}

// answer gives an order a response in writes of step bytes, and returns what the caller sees.
func answer(o api.Order, status int, contentType, text string, step int) (seen string, result api.Result) {
	response := api.Response{Sent: true, Status: status, Header: http.Header{"Content-Type": {contentType}}, Whole: true}
	var caller bytes.Buffer
	tap := o.Follow(response).Tap(&caller)
	for piece := range slices.Chunk([]byte(text), step) {
		_, _ = tap.Write(piece)
	}
	tap.Close()
	usual := map[int]budget.Outcome{2: budget.Kept, 4: budget.Refunded, 5: budget.Uncertain}[status/100]
	return caller.String(), o.Conclude(response, api.Result{Outcome: usual})
}

func events(data ...string) string { return "data: " + strings.Join(data, "\n\ndata: ") + "\n\n" }

func tokens(o api.Order) int64 { return o.Cost(llm.Tokens).Whole() }

// millionths returns the order's price in millionths of a dollar.
func millionths(o api.Order) int64 { return int64(o.Cost(llm.USD)) }

func wantError(t *testing.T, about string, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("%.200s: got the error %v, want one with %q", about, err, part)
	}
}
