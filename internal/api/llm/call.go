package llm

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Unpriced is the code of a refusal of something whose cost has no known bound.
const Unpriced refusal.Code = "PRICE_UNKNOWN"

// Call is a request while it is read. A provider's shapes fill it in.
type Call struct {
	scanner
	options *Options
	model   *model
	edits   []edit

	Header http.Header

	// Overhead is the input tokens that the provider adds to the text.
	Overhead int64
	// Images counts the images by how they are to be looked at. ImageTokens gives the most that one takes.
	Images      [ImageDetails]int64
	ImageTokens [ImageDetails]int64
	// MediaBytes is how much of the body is the data of images and files, and so not text.
	MediaBytes int64
	// Unmeasured, if set, names input whose tokens the request does not show.
	Unmeasured string
	// Window, if set, is a larger window than the model's, which the request asks for.
	Window int64
	// WindowFactor, if set, is the most tokens that are billed for each token of the window.
	WindowFactor int64

	// Output is the most output tokens of one choice, and Choices their number.
	Output, Choices int64

	// WritesCache, WritesCacheLong, HearsAudio and SpeaksAudio say which dearer kinds of token can be billed.
	WritesCache, WritesCacheLong, HearsAudio, SpeaksAudio bool
	// Tier is the service tier that is asked for, or empty if the account's settings
	// decide. AccountTier is the dearest tier that those can choose.
	Tier, AccountTier string
	// Region and Speed name the factors of the price that are asked for. AccountRegion
	// is the region that the account may choose if none is.
	Region, AccountRegion, Speed string
	// HidesUsage says that the caller did not ask for the stream's usage event.
	HidesUsage bool
}

// ImageDetail is how closely an image is to be looked at.
type ImageDetail uint8

// The details.
const (
	FullDetail ImageDetail = iota
	HighDetail
	LowDetail
	ImageDetails
)

// Model returns the model's name. It is known to the Read of the request's outermost shape.
func (c *Call) Model() string { return c.model.name }

// Refuse refuses the request for something that can raise the bill by an unknown amount.
func (c *Call) Refuse(format string, args ...any) {
	c.Fail(&refusal.Refusal{
		Status: http.StatusBadRequest, Code: Unpriced,
		Message: "This gateway cannot tell what this call may cost: " + fmt.Sprintf(format, args...) + ". Nothing was charged.",
	})
}

// RefuseUnknown refuses a member, content type or tool type, unless the operator has called it harmless.
func (c *Call) RefuseUnknown(what string, name []byte) {
	if !slices.Contains(c.options.Harmless, string(name)) {
		c.Refuse("it has no price for the %s %.80q", what, string(name))
	}
}

// Cap sets Output to the highest of the request's caps, and lowers them to
// max_output. If there is no cap, max_output is added under the first name; but no
// more than the model can write, as the provider would reject that.
func (c *Call) Cap(o Object, least int64, names ...string) (lowered bool) {
	limit, capped := c.options.MaxOutput, false
	for _, name := range names {
		n, given := o.Count(name, least)
		if limit > 0 && n > limit {
			n, lowered = limit, true
			c.SetCount(o, name, n)
		}
		c.Output, capped = max(c.Output, n), capped || given
	}
	switch {
	case capped:
	case limit > 0:
		c.Output = min(limit, cmp.Or(c.model.maxOutput, limit))
		c.SetCount(o, names[0], c.Output)
	default:
		if c.Output = cmp.Or(c.model.maxOutput, c.model.window); c.Output == 0 {
			c.Refuse("it does not know how much the model %q can write, so the request must have %q", c.model.name, names[0])
		}
	}
	return lowered
}

// edit replaces body[from:to].
type edit struct {
	from, to int
	text     []byte
}

// Set replaces or adds a member of o in the body that is sent. O must be in the request.
func (c *Call) Set(o Object, name, value string) {
	if m := o.find(name); m.value != nil {
		c.edits = append(c.edits, edit{m.at, m.at + len(m.value), []byte(value)})
		return
	}
	text := append(make([]byte, 0, len(name)+len(value)+len(`"":,`)), '"')
	if text = append(append(append(text, name...), `":`...), value...); len(o.members) > 0 {
		text = append(text, ',')
	}
	c.edits = append(c.edits, edit{o.at, o.at, text})
}

// SetCount is Set for a number.
func (c *Call) SetCount(o Object, name string, n int64) { c.Set(o, name, strconv.FormatInt(n, 10)) }

// edited returns the pieces of the body to send, or nil if it is unchanged.
func (c *Call) edited() [][]byte {
	if len(c.edits) == 0 {
		return nil
	}
	slices.SortStableFunc(c.edits, func(a, b edit) int { return a.from - b.from })
	pieces, at := make([][]byte, 0, 2*len(c.edits)+1), 0
	for _, e := range c.edits {
		if at < e.from {
			pieces = append(pieces, c.body[at:e.from])
		}
		pieces, at = append(pieces, e.text), e.to
	}
	return append(pieces, c.body[at:])
}

var calls = sync.Pool{New: func() any { return new(Call) }}

// release returns the call to the pool, with no reference to the body.
func (c *Call) release() {
	members, edits := c.members[:0], c.edits[:0]
	clear(members[:cap(members)])
	*c = Call{scanner: scanner{members: members}, edits: edits}
	calls.Put(c)
}

// deploymentIn returns the model that a path of Azure's names. That one serves the
// call, whatever the body says.
func deploymentIn(path string) string {
	_, rest, _ := strings.Cut(strings.ToLower(path), "/deployments/")
	name, _, _ := strings.Cut(rest, "/")
	return name
}

// read fills the call in from its body.
func (c *Call) read(e *Endpoint, path string, prices *priceList) {
	top := c.scan(e.Request)
	if c.err != nil {
		return
	}
	name := top.Word("model")
	if len(name) == 0 {
		c.Fail(errors.New(`the body must have a "model"`))
		return
	}
	deployment := deploymentIn(path)
	switch c.model = prices.find(name); {
	case deployment != "" && !strings.EqualFold(deployment, string(name)):
		c.Refuse("the path names the deployment %.80q, and the body the model %q", deployment, string(name))
		return
	case c.model == nil:
		c.Refuse("it has no price for the model %q", string(name))
		return
	case c.model.unpriced != "":
		c.Refuse("it has no price for the model %q, because %s", string(name), c.model.unpriced)
		return
	}
	for _, m := range top.members {
		if !e.Members[string(m.name)] && !m.value.Null() {
			c.RefuseUnknown("member", m.name)
		}
	}
	e.Request.Read(c, top)
}
