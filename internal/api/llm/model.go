package llm

import (
	"maps"
	"math"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// kind is a kind of token that has a price of its own.
type kind uint8

const (
	input kind = iota
	cached
	written     // to the cache
	writtenLong // to the cache, for its longer lifetime
	audioInput
	output
	reasoning
	audioOutput
	kinds
)

// plain returns input or output, whichever k is a part of.
func (k kind) plain() kind {
	if k < output {
		return input
	}
	return output
}

// rates holds the price of each kind in USD per million tokens, which is
// millionths of a dollar per token.
type rates [kinds]float64

const unknown = -1

// band is the rates of a call whose input has more than above tokens.
type band struct {
	above int64
	rates rates
}

// StandardTier is the service tier that prices without a tier belong to.
const StandardTier = "default"

// model is what is known of one model. It does not change.
type model struct {
	name string
	// unpriced, if set, says why the model's entry in the price file cannot be used.
	unpriced string
	// tiers holds each service tier's bands, rising from 0. It is nil in a budget without prices.
	tiers map[string][]band
	// factors multiply the whole price, by the name of a region or a speed.
	factors map[string]float64
	// window, maxOutput and image are the most tokens of input, of output and of one image, or 0 if not known.
	window, maxOutput, image int64
	// textOnly says that other input is priced by the piece or the second, not by the token.
	textOnly bool
}

// ratesAt returns the rates for a call with that much input.
func ratesAt(bands []band, inputTokens int64) *rates {
	at := len(bands) - 1
	for at > 0 && inputTokens <= bands[at].above {
		at--
	}
	return &bands[at].rates
}

// dearest returns the highest known rate of the given kinds.
func (r *rates) dearest(of ...kind) (rate float64) {
	for _, k := range of {
		rate = max(rate, r[k])
	}
	return rate
}

// amountOf rounds millionths of a dollar up, but not for the error of a float.
func amountOf(millionths float64) budget.Amount {
	if millionths > float64(budget.MaxAmount) {
		return budget.TooMuch
	}
	return budget.Amount(math.Ceil(millionths * (1 - 1e-14)))
}

// givenRates holds the rates that a source states, by tier and by band.
type givenRates map[string]map[int64]*rates

var noRates = rates{unknown, unknown, unknown, unknown, unknown, unknown, unknown, unknown}

func (g givenRates) set(tier string, above int64, k kind, rate float64) {
	if g[tier] == nil {
		g[tier] = map[int64]*rates{}
	}
	if g[tier][above] == nil {
		g[tier][above] = new(noRates)
	}
	g[tier][above][k] = rate
}

func (g givenRates) get(tier string, above int64) rates {
	if r := g[tier][above]; r != nil {
		return *r
	}
	return noRates
}

// complete works out the rates that are not stated. A tier without an input rate is left out.
func (g givenRates) complete(p *Provider) map[string][]band {
	base := g.get(StandardTier, 0)
	if base[input] == unknown {
		return nil
	}
	base.addDefaults(p)
	standard := []band{{0, base}}
	for _, above := range slices.Sorted(maps.Keys(g[StandardTier]))[1:] {
		below := standard[len(standard)-1].rates
		standard = append(standard, band{above, g.get(StandardTier, above).like(below)})
	}
	tiers := map[string][]band{StandardTier: standard}
	for tier, given := range g {
		first := g.get(tier, 0)
		if tier == StandardTier || first[input] == unknown || first[output] == unknown && base[output] != unknown {
			continue
		}
		first = first.like(base)
		thresholds := slices.AppendSeq(slices.Collect(maps.Keys(given)), maps.Keys(g[StandardTier]))
		slices.Sort(thresholds)
		for _, above := range slices.Compact(thresholds) {
			// Long input raises a tier's rates as it raises the standard ones.
			long, raised := ratesAt(standard, above+1), noRates
			for _, k := range [...]kind{input, output} {
				raised[k] = scale(first[k], long[k], base[k])
			}
			tiers[tier] = append(tiers[tier], band{above, g.get(tier, above).like(raised.like(first))})
		}
	}
	return tiers
}

func (r *rates) addDefaults(p *Provider) {
	if r[cached] == unknown {
		r[cached] = r[input]
	}
	if r[reasoning] == unknown {
		r[reasoning] = r[output]
	}
	if r[written] == unknown {
		r[written] = r[input] * p.WriteFactor
	}
	// No provider charges less for the longer lifetime, though the public table has such entries.
	if r[writtenLong] < r[written] {
		if r[writtenLong] = unknown; p.LongWriteFactor > 0 {
			r[writtenLong] = max(r[input]*p.LongWriteFactor, r[written])
		}
	}
}

// like fills in the unknown rates from other, keeping their proportion to plain input and output.
func (r rates) like(other rates) rates {
	for k := range kinds {
		switch plain := k.plain(); {
		case r[k] != unknown:
		case k == plain:
			r[k] = other[k]
		default:
			r[k] = scale(other[k], r[plain], other[plain])
		}
	}
	return r
}

// scale returns rate × to / from, or just rate if there is no such proportion.
func scale(rate, to, from float64) float64 {
	if rate == unknown || to == unknown || from <= 0 {
		return rate
	}
	return rate * to / from
}
