package openai

import (
	"bytes"

	"github.com/caddy-budget/caddy-budget/internal/api/llm"
	"github.com/caddy-budget/caddy-budget/internal/pick"
)

// The indexes of what is picked from a chat completion or a response.
const (
	inputTokens = iota
	cachedTokens
	writtenTokens
	writtenShortTokens
	writtenLongTokens
	audioInputTokens
	outputTokens
	reasoningTokens
	audioOutputTokens
	totalTokens
	serviceTier
	failure
	outputLength
	pathsPerObject
)

// objectPaths returns those paths. The two endpoints differ in their words for input and output.
func objectPaths(prefix, in, out, outputs string) []string {
	in, out = "usage."+in+"_tokens", "usage."+out+"_tokens"
	paths := []string{
		inputTokens:        in,
		cachedTokens:       in + "_details.cached_tokens",
		writtenTokens:      in + "_details.cache_write_tokens",
		writtenShortTokens: in + "_details.cache_write_tokens_details.ttl_30m_tokens",
		writtenLongTokens:  in + "_details.cache_write_tokens_details.ttl_12h_tokens",
		audioInputTokens:   in + "_details.audio_tokens",
		outputTokens:       out,
		reasoningTokens:    out + "_details.reasoning_tokens",
		audioOutputTokens:  out + "_details.audio_tokens",
		totalTokens:        "usage.total_tokens",
		serviceTier:        "service_tier",
		failure:            "error.message",
		outputLength:       outputs + ".#",
	}
	for i := range paths {
		paths[i] = prefix + paths[i]
	}
	return paths
}

// observeObject reads the paths of objectPaths, which start at the index first.
func observeObject(r *llm.Report, p *pick.Picker, first int) (hasUsage, hasOutput bool) {
	count := func(path int) int64 { return r.Count(p.Value(first + path)) }
	if tier := p.Value(first + serviceTier); tier.Quoted() {
		r.Tier = tierNamed(tier.Unquoted())
	}
	r.Failed = r.Failed || !p.Value(first+failure).Null()
	hasOutput = count(outputLength) > 0
	r.Answered = r.Answered || hasOutput
	if p.Value(first + inputTokens).Null() {
		return false, hasOutput
	}
	in := count(inputTokens)
	r.Usage = llm.Usage{
		Input: in, Cached: count(cachedTokens), AudioInput: count(audioInputTokens),
		Written: count(writtenTokens), WrittenShort: count(writtenShortTokens), WrittenLong: count(writtenLongTokens),
		// Some servers count reasoning only in the total.
		Output: max(count(outputTokens), count(totalTokens)-in), Reasoning: count(reasoningTokens), AudioOutput: count(audioOutputTokens),
	}
	return true, hasOutput
}

const finishReason = pathsPerObject

var chatPaths = pick.NewPaths(append(objectPaths("", "prompt", "completion", "choices"), "choices.0.finish_reason")...)

func observeChat(r *llm.Report, p *pick.Picker) (onlyUsage bool) {
	hasUsage, hasOutput := observeObject(r, p, 0)
	if hasUsage {
		// Some servers put a running count in every chunk.
		running := r.Streams && hasOutput && p.Value(finishReason).Null()
		r.Final = !running
	}
	return hasUsage && !hasOutput && p.Value(failure).Null()
}

// An event of a stream has the response inside it.
const eventType = 2 * pathsPerObject

var responsesPaths = pick.NewPaths(append(append(
	objectPaths("", "input", "output", "output"), objectPaths("response.", "input", "output", "output")...), "type")...)

func observeResponses(r *llm.Report, p *pick.Picker) (onlyUsage bool) {
	event := p.Value(eventType).Unquoted()
	switch string(event) {
	case "response.created", "response.queued", "response.in_progress":
		return false
	case "error":
		r.Failed = true
	case "response.failed":
	default:
		r.Answered = r.Answered || bytes.HasPrefix(event, []byte("response."))
	}
	for _, first := range [...]int{0, pathsPerObject} {
		if hasUsage, _ := observeObject(r, p, first); hasUsage {
			r.Final = true
		}
	}
	return false
}
