package anthropic

import (
	"bytes"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/api/llm"
)

// The input tokens that Anthropic adds, rounded up from the largest in its guides.
const (
	callOverhead     = 128  // the framing of a call, and the instructions for thinking
	preambleOverhead = 1000 // the instructions for tools (804 at most), or for an output format
	builtInOverhead  = 1500 // the definition of a bash, text editor or computer tool
	imageTokens      = 4784
)

const (
	longWindow        = 1_000_000
	leastThinkingRoom = 1024
)

var request = &llm.Shape{
	Inside: map[string]*llm.Shape{
		"system":             block,
		"messages":           {Inside: map[string]*llm.Shape{"content": block}, Read: readCacheControl},
		"tools":              {Read: readTool},
		"context_management": {Inside: map[string]*llm.Shape{"edits": {Read: readContextEdit}}},
	},
	Read: readRequest,
}

func readRequest(c *llm.Call, o llm.Object) {
	readCacheControl(c, o)
	c.ImageTokens[llm.FullDetail] = imageTokens
	c.Overhead += callOverhead
	if o.Has("tools") {
		c.Overhead += preambleOverhead
	}
	if o.Has("output_format") || o.Child("output_config").Has("format") || o.Child("output_config").Has("task_budget") {
		c.Overhead += preambleOverhead
	}
	// Thinking must leave room under the cap, or Anthropic rejects the call.
	if lowered := c.Cap(o, 0, "max_tokens"); lowered && c.Output > leastThinkingRoom {
		thinking := o.Child("thinking")
		if tokens, _ := thinking.Count("budget_tokens", 0); tokens >= c.Output {
			c.SetCount(thinking, "budget_tokens", max(c.Output/2, leastThinkingRoom))
		}
	}
	// The priority tier is capacity that was paid for in advance, so it adds nothing to a call's price.
	if tier := o.Word("service_tier"); string(tier) != "auto" && string(tier) != "standard_only" {
		c.Tier = string(tier)
	}
	c.Region, c.AccountRegion, c.Speed = factorNamed(o.Word("inference_geo")), "us", factorNamed(o.Word("speed"))
	for _, betas := range c.Header["Anthropic-Beta"] {
		if strings.Contains(strings.ToLower(betas), "context-1m") {
			c.Window = longWindow
		}
	}
}

// factorNamed returns the name of a region or a speed in the price table.
func factorNamed(name []byte) string {
	switch string(name) {
	case "global", "standard", "not_available":
		return llm.Plain
	}
	return string(name)
}

func readCacheControl(c *llm.Call, o llm.Object) {
	if !o.Has("cache_control") {
		return
	}
	c.WritesCache = true
	switch ttl := o.Child("cache_control").Word("ttl"); string(ttl) {
	case "", "5m":
	case "1h":
		c.WritesCacheLong = true
	default:
		c.RefuseUnknown("cache ttl", ttl)
	}
}

// block is a piece of a message, of a tool's result or of a document.
var block = &llm.Shape{Read: func(c *llm.Call, o llm.Object) {
	readCacheControl(c, o)
	switch kind := o.Word("type"); string(kind) {
	case "text", "thinking", "redacted_thinking", "tool_use", "tool_result":
	case "image":
		c.Images[llm.FullDetail]++
		c.MediaBytes += int64(len(o.Child("source").Get("data")))
	case "document":
		if source := o.Child("source"); string(source.Word("type")) != "text" && string(source.Word("type")) != "content" {
			c.Unmeasured = "a file"
			c.MediaBytes += int64(len(source.Get("data")))
		}
		fallthrough
	case "search_result":
		if o.Child("citations").Flag("enabled") {
			c.Unmeasured = "the marks that citations add to each sentence"
		}
	case "tool_reference":
		c.Unmeasured = "what a tool_reference stands for"
	default:
		c.RefuseUnknown("content type", kind)
	}
}}

func init() {
	block.Inside = map[string]*llm.Shape{"content": block, "source": {Inside: map[string]*llm.Shape{"content": block}}}
}

// readTool reads a tool's definition. Only those that the caller runs have a
// bound: with one that Anthropic runs, max_tokens holds for each of any number of turns.
func readTool(c *llm.Call, o llm.Object) {
	readCacheControl(c, o)
	kind := o.Word("type")
	switch family := bytes.TrimRight(kind, "_0123456789"); string(family) {
	case "", "custom":
	case "bash", "text_editor", "computer":
		c.Overhead += builtInOverhead
	case "memory", "computer_toolset", "browser_toolset", "wait":
		c.Unmeasured = "the instructions of the tool " + string(kind)
	default:
		c.RefuseUnknown("tool", kind)
	}
}

// readContextEdit lets through the edits that only take input away. Compaction calls the model again.
func readContextEdit(c *llm.Call, o llm.Object) {
	if kind := o.Word("type"); !bytes.HasPrefix(kind, []byte("clear_")) {
		c.RefuseUnknown("context edit", kind)
	}
}
