package llm

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/api"
)

// Options is the settings of a language-model API.
type Options struct {
	// Prices is the path of a file in the format of LiteLLM's price table.
	Prices string `json:"prices,omitempty"`
	// Models holds prices that win over the file's, by model.
	Models map[string]Price `json:"models,omitempty"`
	// PriceFactor multiplies every price, unless it is 0.
	PriceFactor float64 `json:"price_factor,omitzero"`
	// MaxOutput lowers a request's cap on output tokens, or adds one, unless it is 0.
	MaxOutput int64 `json:"max_output,omitzero"`
	// Harmless names the members, content types and tool types that are unknown to
	// the gateway, and that cost no more than a token for each of their bytes.
	Harmless []string `json:"harmless,omitempty"`
}

// Price holds the numbers of a price line by their names: the rates in USD per
// million tokens, and the counts of tokens.
type Price map[string]float64

var rateNames = map[string]kind{
	"input": input, "cached": cached, "cache_write": written, "cache_write_long": writtenLong, "audio_input": audioInput,
	"output": output, "reasoning": reasoning, "audio_output": audioOutput,
}

var countNames = []string{"window", "max_output", "image"}

const (
	priceNames = "input, cached, cache_write, cache_write_long, audio_input, output, reasoning, audio_output, window, max_output and image"
	// maxCount bounds every count of tokens, so that no product of two overflows.
	maxCount = 1_000_000_000
)

// Keywords implements api.Options.
func (o *Options) Keywords() map[string]api.Keyword {
	return map[string]api.Keyword{
		"prices": {Usage: "<file>", Parse: func(args []string) error {
			if o.Prices = args[0]; o.Prices == "" {
				return errors.New("the file's name is empty (is an environment variable unset?)")
			}
			return nil
		}},
		"price": {Usage: "<model> <name> <number> ...", Parse: o.parsePrice, Repeatable: true},
		"price_factor": {Usage: "<number>", Parse: func(args []string) (err error) {
			if o.PriceFactor, err = parseNumber(args[0]); err == nil && o.PriceFactor == 0 {
				return errors.New("the factor must be above 0")
			}
			return err
		}},
		"max_output": {Usage: "<tokens>", Parse: func(args []string) error {
			n, err := parseCount(args[0])
			o.MaxOutput = int64(n)
			return err
		}},
		"harmless": {Usage: "<name> ...", Repeatable: true, Parse: func(args []string) error {
			o.Harmless = append(o.Harmless, args...)
			return nil
		}},
	}
}

func (o *Options) parsePrice(args []string) error {
	model, pairs := args[0], args[1:]
	if _, repeated := o.Models[model]; repeated {
		return fmt.Errorf("model %q has two price lines", model)
	}
	if len(pairs)%2 != 0 {
		return errors.New("write the model, and then names with numbers, as in: price my-model input 2.50 output 10")
	}
	price := Price{}
	for ; len(pairs) > 0; pairs = pairs[2:] {
		if _, repeated := price[pairs[0]]; repeated {
			return fmt.Errorf("the price of %q has %s twice", model, pairs[0])
		}
		parse := parseNumber
		if slices.Contains(countNames, pairs[0]) {
			parse = parseCount
		}
		n, err := parse(strings.TrimPrefix(pairs[1], "$"))
		if err != nil {
			return fmt.Errorf("%s of %q: %w", pairs[0], model, err)
		}
		price[pairs[0]] = n
	}
	if o.Models == nil {
		o.Models = map[string]Price{}
	}
	o.Models[model] = price
	return price.check(model)
}

func parseNumber(text string) (float64, error) {
	n, err := strconv.ParseFloat(strings.ReplaceAll(text, "_", ""), 64)
	if err != nil || !isRate(n) {
		return 0, fmt.Errorf("%q is not a number from 0 to %d; write it like 2.50 or 128000", text, maxCount)
	}
	return n, nil
}

// parseCount takes no point, because 128.000 may be meant as thousands.
func parseCount(text string) (float64, error) {
	n, err := parseNumber(text)
	if err != nil || !isCount(n) || strings.Contains(text, ".") {
		return 0, fmt.Errorf("%q is not a whole number of tokens from 1 to %d; write it like 128000", text, maxCount)
	}
	return n, nil
}

func isRate(n float64) bool  { return n >= 0 && n <= maxCount }
func isCount(n float64) bool { return n >= 1 && n <= maxCount && n == math.Trunc(n) }

func (p Price) check(model string) error {
	for name, n := range p {
		_, rate := rateNames[name]
		switch count := slices.Contains(countNames, name); {
		case !rate && !count:
			return fmt.Errorf("the price of %q has %q; the names are %s", model, name, priceNames)
		case count && !isCount(n):
			return fmt.Errorf("%s of %q must be a whole number of tokens above 0", name, model)
		case !isRate(n):
			return fmt.Errorf("%s of %q must be from 0 to %d", name, model, maxCount)
		case n > 0 && n < 0.0001:
			return fmt.Errorf("%s of %q is %g, which looks like the price of one token; give the price of a million", name, model, n)
		}
	}
	if _, priced := p["input"]; !priced || model == "" {
		return fmt.Errorf("the price of %q needs a model's name and an input rate", model)
	}
	return nil
}

// check covers what a config in JSON can get wrong.
func (o *Options) check() error {
	for model, price := range o.Models {
		if err := price.check(model); err != nil {
			return err
		}
	}
	if !isRate(o.PriceFactor) || o.MaxOutput < 0 || o.MaxOutput > maxCount {
		return fmt.Errorf("price_factor and max_output must be from 0 to %d", maxCount)
	}
	return nil
}

func (p Price) model(name string, provider *Provider) *model {
	given := givenRates{}
	for name, n := range p {
		if k, rate := rateNames[name]; rate {
			given.set(StandardTier, 0, k, n)
		}
	}
	return &model{
		name: name, tiers: given.complete(provider),
		window: int64(p["window"]), maxOutput: int64(p["max_output"]), image: int64(p["image"]),
	}
}
