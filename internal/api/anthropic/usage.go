package anthropic

import (
	"github.com/caddy-budget/caddy-budget/internal/api/llm"
	"github.com/caddy-budget/caddy-budget/internal/pick"
)

// The indexes of what is picked from a usage.
const (
	uncachedTokens = iota
	cachedTokens
	writtenTokens
	writtenShortTokens
	writtenLongTokens
	outputTokens
	thinkingTokens
	region
	speed
	pathsPerUsage
)

// A message and a message_delta have a usage, and a message_start has one in its message.
const (
	eventType = 2*pathsPerUsage + iota
	failure
)

var paths = pick.NewPaths(append(append(usagePaths("usage."), usagePaths("message.usage.")...), "type", "error.message")...)

func usagePaths(usage string) []string {
	return []string{
		uncachedTokens:     usage + "input_tokens",
		cachedTokens:       usage + "cache_read_input_tokens",
		writtenTokens:      usage + "cache_creation_input_tokens",
		writtenShortTokens: usage + "cache_creation.ephemeral_5m_input_tokens",
		writtenLongTokens:  usage + "cache_creation.ephemeral_1h_input_tokens",
		outputTokens:       usage + "output_tokens",
		thinkingTokens:     usage + "output_tokens_details.thinking_tokens",
		region:             usage + "inference_geo",
		speed:              usage + "speed",
	}
}

func observe(r *llm.Report, p *pick.Picker) (onlyUsage bool) {
	r.Failed = r.Failed || !p.Value(failure).Null()
	switch string(p.Value(eventType).Unquoted()) {
	case "error":
		r.Failed = true
	case "message_start":
		observeUsage(r, p, pathsPerUsage)
	case "content_block_start", "content_block_delta":
		r.Answered = true
	default:
		if !p.Value(outputTokens).Null() {
			observeUsage(r, p, 0)
			r.Final = true
		}
	}
	return false
}

// observeUsage reads the paths of usagePaths, which start at the index first. Counts
// are totals so far, and a later event may leave out those that have not changed.
func observeUsage(r *llm.Report, p *pick.Picker, first int) {
	u := &r.Usage
	uncached := u.Input - u.Cached - u.Written
	for path, total := range [...]*int64{
		uncachedTokens: &uncached, cachedTokens: &u.Cached, writtenTokens: &u.Written,
		writtenShortTokens: &u.WrittenShort, writtenLongTokens: &u.WrittenLong, outputTokens: &u.Output, thinkingTokens: &u.Reasoning,
	} {
		if n := r.Count(p.Value(first + path)); n > 0 {
			*total = n
		}
	}
	u.Written = max(u.Written, u.WrittenShort+u.WrittenLong)
	u.Input = uncached + u.Cached + u.Written
	if name := p.Value(first + region); name.Quoted() {
		r.Region = factorNamed(name.Unquoted())
	}
	if name := p.Value(first + speed); name.Quoted() {
		r.Speed = factorNamed(name.Unquoted())
	}
}
