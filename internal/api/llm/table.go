package llm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// This file reads the format of LiteLLM's model_prices_and_context_window.json.

const maxTableSize = 64 << 20

// entry is one model's fields.
type entry map[string]any

var rateFields = map[string]kind{
	"input_cost_per_token":                       input,
	"cache_read_input_token_cost":                cached,
	"input_cost_per_token_cache_hit":             cached,
	"cache_creation_input_token_cost":            written,
	"cache_creation_input_token_cost_above_1hr":  writtenLong,
	"cache_creation_input_token_cost_above_12hr": writtenLong,
	"input_cost_per_audio_token":                 audioInput,
	"output_cost_per_token":                      output,
	"output_cost_per_reasoning_token":            reasoning,
	"output_cost_per_audio_token":                audioOutput,
}

var (
	// rateField splits a field's name into one of rateFields, a threshold and a tier.
	rateField = regexp.MustCompile(`^(.+?)(?:_above_(\d{1,6})k_tokens)?(?:_(flex|priority|ultrafast|balanced))?$`)
	// neverBilled matches the prices of what cannot be asked for through the gateway,
	// and those that repeat another price in other units.
	neverBilled = regexp.MustCompile(`_batch|_dbu_|^(search_|file_search_|code_interpreter_|vector_store_|computer_use_|google_maps_)|^cache_.*(audio|image)`)
	// mediaPrice matches the prices of input other than text that are not by the plain token.
	mediaPrice = regexp.MustCompile(`^input_cost_per_(image|video|audio_per_second)`)
)

// parseTable reads a price file. An entry that it cannot read makes only that model unpriced.
func parseTable(data []byte, p *Provider) (map[string]*model, error) {
	// Of two entries with one name the last counts, as it does for LiteLLM.
	var raw map[string]jsontext.Value
	data = bytes.TrimPrefix(data, []byte("\uFEFF"))
	if err := json.Unmarshal(data, &raw, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)); err != nil {
		line := 1
		if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
			line += bytes.Count(data[:min(int(syntax.ByteOffset), len(data))], []byte("\n"))
		}
		return nil, fmt.Errorf("line %d: the file must be a JSON object in UTF-8, with an entry for each model: %w", line, err)
	}
	table, priced := make(map[string]*model, len(raw)), false
	for name, value := range raw {
		m := &model{name: name}
		var e entry
		if err := json.Unmarshal(value, &e, jsontext.AllowInvalidUTF8(true)); err != nil {
			m.unpriced = "its entry is not an object in which each field occurs once"
		} else if err := e.fill(m, p); err != nil {
			m.unpriced = err.Error()
		}
		table[name], priced = m, priced || m.unpriced == ""
	}
	if !priced {
		example := ""
		if names := slices.Sorted(maps.Keys(table)); len(names) > 0 {
			example = fmt.Sprintf(" (%.80q: %s)", names[0], table[names[0]].unpriced)
		}
		return nil, errors.New("the file prices no model" + example)
	}
	return table, nil
}

func (e entry) fill(m *model, p *Provider) error {
	switch e["mode"] {
	case nil, "chat", "responses", "embedding":
	default:
		return fmt.Errorf("its mode is %.40q, and not chat, responses or embedding", fmt.Sprint(e["mode"]))
	}
	if e["litellm_provider"] == "perplexity" && e["search_context_cost_per_query"] != nil {
		return errors.New("it is billed for a search on each call")
	}
	given := givenRates{}
	if err := e.addRates(m, given, 0); err != nil {
		return err
	}
	if m.tiers = given.complete(p); m.tiers == nil {
		return errors.New("it has no input_cost_per_token")
	}
	var err error
	number := func(e entry, field string) float64 {
		n, ok := e[field].(float64)
		if e[field] != nil && (!ok || !isRate(n)) {
			err = fmt.Errorf("its %.40s is not a number from 0 to %d", field, maxCount)
		}
		return n
	}
	factors, _ := e["provider_specific_entry"].(map[string]any)
	for name, value := range factors {
		// Other providers keep settings here that are not numbers.
		if _, isNumber := value.(float64); (isNumber || name == "us" || name == "fast") && number(factors, name) != 0 {
			if m.factors == nil {
				m.factors = map[string]float64{}
			}
			m.factors[name] = number(factors, name)
		}
	}
	m.window = int64(number(e, "max_input_tokens"))
	m.maxOutput = int64(cmp.Or(number(e, "max_output_tokens"), number(e, "max_tokens")))
	return err
}

// addRates adds the entry's rates, as those for more than above tokens of input.
func (e entry) addRates(m *model, given givenRates, above int64) error {
	for _, field := range slices.Sorted(maps.Keys(e)) {
		value := e[field]
		if lower := strings.ToLower(field); value == nil || !strings.Contains(lower, "cost") && !strings.Contains(lower, "pricing") {
			continue
		}
		parts := rateField.FindStringSubmatch(field)
		if parts == nil {
			parts = make([]string, 4)
		}
		k, known := rateFields[parts[1]]
		perToken, isNumber := value.(float64)
		switch {
		case known && (!isNumber || perToken < 0 || perToken > 1):
			return fmt.Errorf("its %s is not a number of dollars for one token", field)
		case known:
			thousands, _ := strconv.ParseInt(parts[2], 10, 64) // 0 if there is no threshold
			given.set(cmp.Or(parts[3], StandardTier), max(above, thousands*1000), k, perToken*1e6)
		case field == "tiered_pricing":
			if err := addRanges(m, given, value); err != nil {
				return err
			}
		case isNumber && perToken == 0, neverBilled.MatchString(field):
		case mediaPrice.MatchString(field):
			m.textOnly = true
		default:
			return fmt.Errorf("it has a kind of price that the gateway cannot bound, %.80q", field)
		}
	}
	return nil
}

// addRanges reads a list of entries, each with the range of input lengths that it prices.
func addRanges(m *model, given givenRates, list any) error {
	errShape := errors.New("its tiered_pricing is not a list of prices by the length of the input")
	ranges, ok := list.([]any)
	if !ok {
		return errShape
	}
	for _, element := range ranges {
		fields, _ := element.(map[string]any)
		span, _ := fields["range"].([]any)
		if len(span) != 2 {
			return errShape
		}
		from, ok := span[0].(float64)
		if !ok || !isRate(from) {
			return errShape
		}
		if err := entry(fields).addRates(m, given, int64(from)); err != nil {
			return err
		}
	}
	return nil
}
