package llm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Usage is the tokens that a provider reports. Input and Output are the totals, and the others parts of them.
type Usage struct {
	Input, Cached, AudioInput int64
	// Written counts the tokens written to the cache, and the next two those whose lifetime is reported.
	Written, WrittenShort, WrittenLong int64
	Output, Reasoning, AudioOutput     int64
}

// Report is what a response has said so far.
type Report struct {
	Usage Usage
	// Tier, Region and Speed are what the call was served with, if the response says.
	Tier, Region, Speed string
	// Streams says that the response is a stream of events, and Final that Usage will not grow.
	Streams, Final bool
	// Answered says that the model has begun its output, and Failed that the provider has sent an error.
	Answered, Failed bool
	// Err says why a usage could not be read.
	Err error
}

// order is one call.
type order struct {
	api.Defaults
	endpoint *Endpoint
	model    *model
	factor   float64
	body     [][]byte
	// asked holds what the request asked for. It is used if the response does not say what was served.
	asked struct {
		tier, region, speed string
		writesLong          bool
	}
	hidesUsage  bool
	outputBound int64

	price, tokens budget.Amount
	report        Report
	tap           tap
}

func (a *modelAPI) readOrder(e *Endpoint, r api.Request, body []byte) (api.Order, error) {
	c := calls.Get().(*Call)
	defer c.release()
	c.body, c.Header, c.options, c.Choices = body, r.Header, a.options, 1
	if c.read(e, r.Path, a.prices); c.err != nil {
		return nil, c.err
	}
	in, out := c.inputBound(), c.Output*c.Choices
	price := c.priceBound(in, out)
	if c.err != nil {
		return nil, c.err
	}
	o := &order{
		endpoint: e, model: c.model, factor: cmp.Or(a.options.PriceFactor, 1), body: c.edited(),
		hidesUsage: c.HidesUsage, outputBound: out, price: price, tokens: budget.One.Times(in + out),
	}
	o.asked.tier, o.asked.region, o.asked.speed, o.asked.writesLong = c.Tier, c.Region, c.Speed, c.WritesCacheLong
	return o, nil
}

func (o *order) Cost(unit string) budget.Amount {
	switch unit {
	case USD:
		return o.price
	case Tokens:
		return o.tokens
	}
	return budget.One
}

func (o *order) Value(d budget.Dimension) string {
	if d == budget.ByModel {
		return o.model.name
	}
	return ""
}

func (o *order) Review(context.Context, api.Terms) (api.Plan, error) {
	plan := api.Plan{Body: o.body, Details: budget.Details{{Name: "model", Value: o.model.name}}}
	o.body = nil
	return plan, nil
}

func (o *order) Follow(head api.Response) api.Follow {
	o.report.Streams = strings.Contains(strings.ToLower(head.Header.Get("Content-Type")), "event-stream")
	o.tap = tap{endpoint: o.endpoint, report: &o.report, hides: o.hidesUsage && head.Status/100 == 2, emptyLine: true}
	return api.Follow{Alters: o.tap.hides, Tap: func(caller io.Writer) io.WriteCloser { return o.tap.open(caller) }}
}

func (o *order) Conclude(response api.Response, result api.Result) api.Result {
	r := &o.report
	u := r.Usage
	reported := u.Input+u.Output > 0
	switch succeeded := response.Status/100 == 2; {
	case r.Err != nil:
		result.Outcome, result.Unread = budget.Uncertain, fmt.Errorf("the usage in the response cannot be read: %w", r.Err)
	case reported && r.Final:
		result.Outcome, result.Unread = budget.Kept, o.settle(u)
		result.Details = u.details()
	case r.Failed && !r.Answered:
		result.Outcome = budget.Refunded
	case reported:
		// The stream broke off, and the model may have gone on to its cap.
		u.Output = max(u.Output, o.outputBound)
		result.Outcome, result.Unread = budget.Uncertain, o.settle(u)
	case succeeded && result.Outcome != budget.Refunded:
		if result.Outcome = budget.Uncertain; response.Whole && !r.Failed {
			result.Unread = errors.New("the response reports no usage")
		}
	}
	return result
}

// settle makes the order cost what was used. An error says that the price may be wrong.
func (o *order) settle(u Usage) (err error) {
	o.tokens = budget.One.Times(u.Input + u.Output)
	m, r := o.model, &o.report
	if m.tiers == nil {
		return nil
	}
	bands := m.tiers[cmp.Or(r.Tier, o.asked.tier, StandardTier)]
	if bands == nil {
		bands = m.tiers[cmp.Or(o.asked.tier, StandardTier)]
		err = fmt.Errorf("the model %q was served at the service tier %.40q, which has no price", m.name, r.Tier)
	}
	rates := ratesAt(bands, u.Input)
	var millionths float64
	for k, n := range u.split(o.asked.writesLong) {
		rate := rates[k]
		if rate == unknown && n > 0 {
			rate = rates.dearest(kind(k).plain())
			err = fmt.Errorf("the model %q used a kind of token that has no price", m.name)
		}
		millionths += float64(n) * rate
	}
	for _, name := range [...]string{cmp.Or(r.Region, o.asked.region), cmp.Or(r.Speed, o.asked.speed)} {
		millionths *= cmp.Or(m.factors[name], 1)
	}
	o.price = amountOf(millionths * o.factor)
	return err
}

// split counts each token as one kind. Writes of no reported lifetime count as long ones if those were asked for.
func (u Usage) split(writesLong bool) (n [kinds]int64) {
	n[input], n[output] = u.Input, u.Output
	if writesLong {
		u.WrittenLong = max(u.WrittenLong, u.Written-u.WrittenShort)
	}
	parts := [kinds]int64{
		cached: u.Cached, written: max(u.Written-u.WrittenLong, 0), writtenLong: u.WrittenLong, audioInput: u.AudioInput,
		reasoning: u.Reasoning, audioOutput: u.AudioOutput,
	}
	// The dearer parts go first, in case the parts overlap.
	for _, k := range [...]kind{audioInput, writtenLong, written, cached, audioOutput, reasoning} {
		n[k] = min(parts[k], n[k.plain()])
		n[k.plain()] -= n[k]
	}
	return n
}

func (u Usage) details() budget.Details {
	details := make(budget.Details, 0, 3)
	for i, count := range [...]struct {
		name string
		n    int64
	}{
		{"input_tokens", u.Input}, {"output_tokens", u.Output},
		{"cached_tokens", u.Cached}, {"cache_write_tokens", u.Written}, {"reasoning_tokens", u.Reasoning},
	} {
		if i < 2 || count.n > 0 {
			details = append(details, budget.Detail{Name: count.name, Value: strconv.FormatInt(count.n, 10)})
		}
	}
	return details
}
