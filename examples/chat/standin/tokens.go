package standin

import (
	"cmp"
	"encoding/json"
	"strings"
)

// Every model has these limits, and dearer rates for input longer than longInput.
const (
	window    = 400_000
	maxOutput = 16_384
	longInput = 200_000
)

func (c *call) text(s string) int64 {
	if c.Dense {
		return int64(len(s))
	}
	return int64(len(s)+3) / 4
}

// count returns the input tokens of a part of a request. Each image is as large as one can be, and a file fills the window.
func (c *call) count(part any) (tokens int64) {
	switch part := part.(type) {
	case string:
		return c.text(part)
	case float64: // a token's number
		return 1
	case []any:
		for _, element := range part {
			tokens += c.count(element)
		}
	case object:
		switch part["type"] {
		case "image_url", "input_image":
			return 36_000
		case "image":
			return 4784
		case "file", "input_file", "document":
			return window
		}
		if part["role"] != nil {
			tokens += 4
		}
		for _, name := range []string{"system", "instructions", "messages", "input", "content", "text"} {
			tokens += c.count(part[name])
		}
	}
	return tokens
}

// use works out the call's tokens. Caps are the names of the cap on output: of two, the first counts.
func (c *call) use(toolsOverhead int64, caps ...string) {
	c.input = 3 + c.count(c.request)
	if tools := c.request["tools"]; tools != nil {
		definitions, _ := json.Marshal(tools)
		c.input += toolsOverhead + c.text(string(definitions))
	}
	if c.request["previous_response_id"] != nil || c.input > window && (c.mentions(`"file_id"`) || c.mentions(`"document"`)) {
		c.input = window
	}
	c.cached = c.input * c.Cached / 100
	c.written = (c.input - c.cached) * c.Written / 100

	var limit int64
	for _, name := range caps {
		limit = cmp.Or(limit, c.number(name))
	}
	c.output = min(cmp.Or(c.Output, 30), cmp.Or(limit, maxOutput)) * cmp.Or(c.number("n"), 1)
	c.reasoning = c.output * c.Reasoning / 100
}

func (c *call) number(name string) int64 {
	n, _ := c.request[name].(float64)
	return int64(n)
}

func (c *call) mentions(text string) bool {
	request, _ := json.Marshal(c.request)
	return strings.Contains(string(request), text)
}

// price takes the rates for one token, for input that is not long.
func (c *call) price(input, cached, written, output Picodollars) Picodollars {
	in := Picodollars(c.input-c.cached-c.written)*input + Picodollars(c.cached)*cached + Picodollars(c.written)*written
	out := Picodollars(c.output) * output
	if c.input > longInput {
		return in*2 + out*3/2
	}
	return in + out
}
