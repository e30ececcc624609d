package llm

import (
	"cmp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// inputBound returns the most input tokens that the call can be billed for. No
// tokenizer makes more than one token of a byte, and the JSON around each message
// is longer than the tokens that frame it.
func (c *Call) inputBound() int64 {
	m := c.model
	tokens := int64(len(c.body)) - c.MediaBytes + c.Overhead
	for detail, n := range c.Images {
		tokens += n * cmp.Or(m.image, c.ImageTokens[detail])
	}
	if m.textOnly && (c.Unmeasured != "" || c.Images != [ImageDetails]int64{}) {
		c.Refuse("it can price only text for the model %q", m.name)
	}
	if c.Unmeasured != "" {
		if m.window == 0 {
			c.Refuse("it cannot measure %s, and does not know the window of the model %q", c.Unmeasured, m.name)
		}
		tokens = max(tokens, max(m.window, c.Window)*max(c.WindowFactor, 1))
	}
	if 0 < m.window && m.window < c.Window && m.window < tokens && len(m.tiers[StandardTier]) == 1 {
		c.Refuse("it has no price for more than %d tokens of input to the model %q", m.window, m.name)
	}
	return tokens
}

// priceBound returns the most that so many tokens can cost: each at the dearest
// rate that the request leaves open.
func (c *Call) priceBound(in, out int64) budget.Amount {
	m := c.model
	if m.tiers == nil {
		return budget.TooMuch
	}
	if c.Tier != "" && m.tiers[c.Tier] == nil {
		c.Refuse("it has no price for the service_tier %q of the model %q", c.Tier, m.name)
	}
	var room [2][kinds]kind
	inKinds, outKinds := append(room[0][:0], input, cached), append(room[1][:0], reasoning)
	for _, may := range [...]struct {
		kind  kind
		apply bool
		name  string
	}{
		{written, c.WritesCache, "writing to the cache"},
		{writtenLong, c.WritesCacheLong, "the cache's longer ttl"},
		{audioInput, c.HearsAudio, "audio input"},
		{output, out > 0, "output"},
		{audioOutput, c.SpeaksAudio, "audio output"},
	} {
		switch {
		case !may.apply:
		case m.tiers[StandardTier][0].rates[may.kind] == unknown:
			c.Refuse("it has no price for %s with the model %q", may.name, m.name)
		case may.kind.plain() == input:
			inKinds = append(inKinds, may.kind)
		default:
			outKinds = append(outKinds, may.kind)
		}
	}
	var most float64
	// A provider may serve any call at the standard tier.
	for _, tier := range [...]string{StandardTier, cmp.Or(c.Tier, c.AccountTier)} {
		for _, b := range m.tiers[tier] {
			if b.above < in {
				most = max(most, float64(in)*b.rates.dearest(inKinds...)+float64(out)*b.rates.dearest(outKinds...))
			}
		}
	}
	region := c.factor("inference_geo", c.Region)
	if c.Region == "" {
		region = m.factors[c.AccountRegion]
	}
	return amountOf(most * max(region, 1) * max(c.factor("speed", c.Speed), 1) * cmp.Or(c.options.PriceFactor, 1))
}

// Plain is the Region or Speed that does not change the price.
const Plain = "standard"

func (c *Call) factor(member, name string) float64 {
	factor, known := c.model.factors[name]
	if !known && name != "" && name != Plain {
		c.Refuse("it has no price for the %s %q of the model %q", member, name, c.model.name)
	}
	return factor
}
