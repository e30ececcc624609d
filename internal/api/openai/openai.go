// Package openai is the wire format of OpenAI's chat completions, responses and embeddings.
package openai

import (
	"net/http"

	"github.com/caddy-budget/caddy-budget/internal/api/llm"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Kind is the API openai.
var Kind = (&llm.Provider{
	Name:           "openai",
	Endpoints:      []*llm.Endpoint{chat, responses, embeddings},
	CountTokens:    "responses/input_tokens",
	AccountHeaders: []string{"Openai-Organization", "Openai-Project"},
	WriteFactor:    1,
	Envelope:       envelope,
}).Kind()

// commonMembers are those of both chat completions and responses.
const commonMembers = `model stream stream_options service_tier tools tool_choice parallel_tool_calls temperature top_p top_logprobs
	metadata store user safety_identifier moderation prompt_cache_key prompt_cache_retention prompt_cache_options `

var chat = &llm.Endpoint{
	Path: "chat/completions",
	Members: llm.SetOf(commonMembers + `messages max_tokens max_completion_tokens n prediction audio modalities functions function_call
		response_format reasoning_effort verbosity stop seed logprobs logit_bias frequency_penalty presence_penalty
		top_k min_p repetition_penalty`),
	Request: &llm.Shape{Inside: map[string]*llm.Shape{"messages": message, "tools": tool}, Read: readChat},
	Paths:   chatPaths,
	Observe: observeChat,
}

var responses = &llm.Endpoint{
	Path: "responses",
	Members: llm.SetOf(commonMembers + `input instructions max_output_tokens max_tool_calls previous_response_id conversation
		reasoning text include truncation background image`),
	Request: &llm.Shape{Inside: map[string]*llm.Shape{"input": item, "instructions": item, "tools": tool}, Read: readResponses},
	Paths:   responsesPaths,
	Observe: observeResponses,
}

var embeddings = &llm.Endpoint{
	Path:    "embeddings",
	Members: llm.SetOf("model input dimensions encoding_format user"),
	Request: &llm.Shape{Inside: map[string]*llm.Shape{"input": part}, Read: func(c *llm.Call, _ llm.Object) { boundImages(c) }},
	Paths:   chatPaths,
	Observe: observeChat,
}

type apiError struct {
	Message          string       `json:"message"`
	Type             string       `json:"type"`
	Param            *string      `json:"param"`
	Code             refusal.Code `json:"code"`
	*refusal.Counter `json:",embed"`
}

func envelope(r *refusal.Refusal) any {
	e := apiError{Message: r.Message, Type: "invalid_request_error", Code: r.Code, Counter: r.Counter}
	switch {
	case r.Status >= http.StatusInternalServerError:
		e.Type = "server_error"
	case r.Counter != nil && r.Code != refusal.CostExceedsLimit:
		e.Type = "insufficient_quota"
	}
	return &struct {
		Error apiError `json:"error"`
	}{e}
}
