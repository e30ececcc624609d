package llm_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/api/llm"
	"github.com/caddy-budget/caddy-budget/internal/api/openai"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// paid returns the price of 100 tokens in and 10 out, in millionths of a dollar.
func paid(t *testing.T, a api.API) int64 {
	o := mustRead(t, a, chat, `{"model":"m","max_tokens":10}`)
	answer(o, 200, jsonType, usageEvent, 1000)
	return millionths(o)
}

func TestAPriceLineWinsOverTheFile(t *testing.T) {
	if got := paid(t, mustLoad(t, chat, withTable(t), "price m input $2.50 cached 1.25 output 10 window 128_000")); got != 350 {
		t.Errorf("got %d millionths, want 350", got)
	}
	a := mustLoad(t, chat, withTable(t), "price_factor 1.1")
	if got := paid(t, a); got != 220 {
		t.Errorf("with a factor, got %d millionths, want 220", got)
	}
	if got := millionths(mustRead(t, a, chat, `{"model":"m","max_tokens":7}`)); got != 179 { // (28 + 64 + 70) × 1.1
		t.Errorf("with a factor, %d millionths are reserved, want 179", got)
	}
}

func TestThePriceFileIsReadAgain(t *testing.T) {
	path := writeFile(t, filepath.Join(t.TempDir(), "prices.json"), table)
	a := mustLoad(t, chat, "prices "+path)
	for _, step := range []struct {
		name   string
		change func()
		want   int64
	}{
		{"changed", func() {
			writeFile(t, path, "\uFEFF"+`{"m":{"input_cost_per_token":2e-6,"output_cost_per_token":2e-5}}`)
		}, 400},
		{"half written", func() { writeFile(t, path, table[:200]) }, 400},
		{"removed", func() { os.Remove(path) }, 400},
		{"restored", func() { writeFile(t, path, table) }, 200},
	} {
		step.change()
		time.Sleep(150 * time.Millisecond) // longer than the file goes unchecked
		if got := paid(t, a); got != step.want {
			t.Errorf("with the file %s, got %d millionths, want %d", step.name, got, step.want)
		}
	}
}

func TestTokensCanBeCountedWithoutPrices(t *testing.T) {
	o := mustRead(t, mustLoad(t, chat, "max_output 100"), chat, `{"model":"any","service_tier":"flex"}`)
	_, result := answer(o, 200, jsonType, usageEvent, 1000)
	if tokens(o) != 110 || o.Value(budget.ByModel) != "any" || result.Details.Get("input_tokens") != "100" || result.Unread != nil {
		t.Errorf("got %d tokens of %q, and %+v", tokens(o), o.Value(budget.ByModel), result)
	}
}

func TestBadSettingsStopTheLoad(t *testing.T) {
	file := func(content string) string { return "prices " + writeFile(t, filepath.Join(t.TempDir(), "p"), content) }
	for line, want := range map[string]string{
		"prices /no/such/file":           "no such file",
		"prices " + t.TempDir():          "must be a file",
		file("{\n\"m\": {},\n}"):         "line 2",
		file("[]"):                       "JSON object",
		file(`{"m":{"input":1}}`):        `"m": it has no input_cost_per_token`,
		"price m input":                  "names with numbers",
		"price m input 2,50":             `"2,50" is not a number`,
		"price m input NaN":              "not a number",
		"price m input -1":               "not a number",
		"price m input 2.5e-6":           "price of a million",
		"price m output 1":               "input rate",
		"price m input 1 input 2":        "twice",
		"price m input 1 outlay 2":       `"outlay"; the names are`,
		"price m input 1 window 128.000": "whole number",
		"price m input 1 window 0.5":     "whole number",
		"max_output 0":                   "whole number",
		"price_factor 0":                 "above 0",
	} {
		_, err := load(chat, line)
		wantError(t, line, err, want)
	}
	if _, err := openai.Kind.New(api.Setup{Options: &llm.Options{Prices: "/no/such/file"}, Adapting: true}); err != nil {
		t.Errorf("adapting needs the file: %v", err)
	}
}
