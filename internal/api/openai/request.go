package openai

import (
	"bytes"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/api/llm"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// The input tokens that OpenAI adds, with room to spare: a few that start the
// reply, and a short preamble for tools and for a response format.
const (
	callOverhead     = 64
	preambleOverhead = 256
)

func readChat(c *llm.Call, o llm.Object) {
	readCommon(c, o, "response_format")
	// OpenAI's reasoning models reject max_tokens. But a prediction takes no other
	// name for the cap, and many compatible servers ignore the newer one.
	if isOpenAIs(c.Model()) && !o.Has("prediction") {
		c.Cap(o, 1, "max_completion_tokens", "max_tokens")
	} else {
		c.Cap(o, 1, "max_tokens", "max_completion_tokens")
	}
	if o.Has("prediction") { // predicted tokens that go unused are billed as output
		c.Output += int64(len(o.Get("prediction")))
	}
	if n, given := o.Count("n", 1); given {
		c.Choices = n
	}
	c.SpeaksAudio = o.Has("audio")
	o.Get("modalities").Each(func(_ []byte, modality strictjson.Value) {
		if name := modality.Unquoted(); string(name) == "audio" {
			c.SpeaksAudio = true
		} else if string(name) != "text" {
			c.RefuseUnknown("modality", name)
		}
	})
	if options := o.Child("stream_options"); o.Flag("stream") && !options.Flag("include_usage") {
		if c.HidesUsage = true; o.Has("stream_options") {
			c.Set(options, "include_usage", "true")
		} else {
			c.Set(o, "stream_options", `{"include_usage":true}`)
		}
	}
}

func readResponses(c *llm.Call, o llm.Object) {
	readCommon(c, o, "text")
	c.Cap(o, 1, "max_output_tokens")
	if o.Has("previous_response_id") || o.Has("conversation") {
		c.Unmeasured = "earlier responses"
	}
	if o.Flag("background") {
		c.Refuse(`with "background", the response does not report its usage`)
	}
	// The pro mode runs the model several times over.
	if mode := o.Child("reasoning").Word("mode"); len(mode) > 0 && string(mode) != "standard" {
		c.RefuseUnknown("reasoning mode", mode)
	}
}

// readCommon reads what both endpoints have. Format is the member that can hold a schema for the output.
func readCommon(c *llm.Call, o llm.Object, format string) {
	if model := c.Model(); strings.Contains(model, "-search-") || strings.Contains(model, "deep-research") {
		c.Refuse("the model %q runs searches, which are billed beside its tokens", model)
	}
	c.Overhead += callOverhead
	if o.Has("tools") || o.Has("functions") {
		c.Overhead += preambleOverhead
	}
	if o.Has(format) {
		c.Overhead += preambleOverhead
	}
	c.WritesCache = true // newer models do so unasked
	readLifetime(c, o.Child("prompt_cache_options"))
	if c.AccountTier = priority; string(o.Word("service_tier")) != "auto" {
		c.Tier = tierNamed(o.Word("service_tier"))
	}
	boundImages(c)
}

const priority = "priority"

// tierNamed returns a service tier's name in the price table.
func tierNamed(name []byte) string {
	switch string(name) {
	case "fast", priority:
		return priority
	case llm.StandardTier, "auto":
		return llm.StandardTier
	}
	return string(name)
}

func readLifetime(c *llm.Call, cache llm.Object) {
	switch ttl := cache.Word("ttl"); string(ttl) {
	case "", "30m":
	case "12h":
		c.WritesCacheLong = true
	default:
		c.RefuseUnknown("cache ttl", ttl)
	}
}

// baseName returns a model's name without the prefix of a provider or a fine-tuning.
func baseName(model string) string {
	return strings.TrimPrefix(model[strings.LastIndexByte(model, '/')+1:], "ft:")
}

// isOpenAIs reports whether a model is named like those that only OpenAI and its resellers serve.
func isOpenAIs(model string) bool {
	name := baseName(model)
	is := func(family string) bool { return strings.HasPrefix(name, family) }
	return is("gpt-") && !is("gpt-oss") || is("chat") && strings.HasSuffix(name, "-latest") ||
		len(name) > 1 && name[0] == 'o' && '1' <= name[1] && name[1] <= '9'
}

// boundImages sets the most tokens of one image, by OpenAI's guide to images and vision.
func boundImages(c *llm.Call) {
	model := baseName(c.Model())
	is := func(family string) bool { return strings.HasPrefix(model, family) }
	const tiles = 8
	switch {
	case is("gpt-4o-mini"):
		// Its images are billed as 33 times the tokens that they take in the window.
		c.ImageTokens, c.WindowFactor = [...]int64{2833 + tiles*5667, 2833 + tiles*5667, 2833}, 34
	case is("gpt-4o"), is("gpt-4-"), model == "gpt-4.1", is("gpt-4.1-2"), is("o1"), is("o3"):
		c.ImageTokens = [...]int64{85 + tiles*170, 85 + tiles*170, 85}
	default:
		// 30,000 patches at 1.2 tokens; or, scaled down to 2,048 pixels a side, 4,096 patches at up to 2.46.
		c.ImageTokens = [...]int64{36_001, 10_077, 10_077}
	}
}

// message is a message of a chat.
var message = &llm.Shape{Inside: map[string]*llm.Shape{"content": part}, Read: func(c *llm.Call, o llm.Object) {
	if o.Has("audio") {
		c.Unmeasured, c.HearsAudio = "earlier audio", true
	}
}}

// part is a piece of a message or of a tool's output.
var part = &llm.Shape{Read: func(c *llm.Call, o llm.Object) {
	readLifetime(c, o.Child("prompt_cache_breakpoint"))
	switch kind := o.Word("type"); string(kind) {
	case "text", "input_text", "output_text", "reasoning_text", "refusal":
	case "image_url":
		if o.Get("image_url").Quoted() {
			readImage(c, o, "image_url")
		} else {
			readImage(c, o.Child("image_url"), "url")
		}
	case "input_image", "computer_screenshot":
		readImage(c, o, "image_url")
	case "input_audio":
		c.Unmeasured, c.HearsAudio = "audio", true
		c.MediaBytes += int64(len(o.Child("input_audio").Get("data")))
	case "file", "input_file":
		c.Unmeasured = "a file"
		c.MediaBytes += int64(len(o.Get("file_data")) + len(o.Child("file").Get("file_data")))
	default:
		c.RefuseUnknown("content type", kind)
	}
}}

func readImage(c *llm.Call, image llm.Object, urlMember string) {
	switch string(image.Word("detail")) {
	case "low":
		c.Images[llm.LowDetail]++
	case "high":
		c.Images[llm.HighDetail]++
	default:
		c.Images[llm.FullDetail]++
	}
	if url := image.Get(urlMember); bytes.HasPrefix(url, []byte(`"data:`)) {
		c.MediaBytes += int64(len(url))
	}
}

// item is an element of a response's input.
var item = &llm.Shape{Inside: map[string]*llm.Shape{"content": part, "output": part, "tools": tool}, Read: func(c *llm.Call, o llm.Object) {
	switch kind := o.Word("type"); string(kind) {
	case "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output", "configuration_update",
		"apply_patch_call", "apply_patch_call_output", "local_shell_call", "local_shell_call_output", "computer_call", "computer_call_output":
	case "", "message":
		if !o.Has("content") {
			c.Unmeasured = "a stored item"
		}
	case "reasoning":
		if !o.Has("encrypted_content") {
			c.Unmeasured = "stored reasoning"
		}
	case "item_reference", "compaction":
		c.Unmeasured = "a stored item"
	default:
		c.RefuseUnknown("input type", kind)
	}
}}

// tool is a tool's definition. Only those that the caller runs have a bound: one
// that OpenAI runs has fees of its own, and calls the model any number of times.
var tool = &llm.Shape{Read: func(c *llm.Call, o llm.Object) {
	switch kind := o.Word("type"); string(kind) {
	case "function", "custom", "namespace":
	case "apply_patch", "local_shell", "computer", "computer_use_preview":
		c.Unmeasured = "the instructions of the tool " + string(kind)
	default:
		c.RefuseUnknown("tool", kind)
	}
}}

func init() { tool.Inside = map[string]*llm.Shape{"tools": tool} } // a namespace holds tools
