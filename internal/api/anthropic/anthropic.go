// Package anthropic is the wire format of Anthropic's messages.
package anthropic

import (
	"net/http"

	"github.com/caddy-budget/caddy-budget/internal/api/llm"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Kind is the API anthropic.
var Kind = (&llm.Provider{
	Name:            "anthropic",
	Endpoints:       []*llm.Endpoint{messages},
	CountTokens:     "messages/count_tokens",
	AccountHeaders:  []string{"Anthropic-Workspace-Id", "Anthropic-User-Profile-Id"},
	WriteFactor:     1.25,
	LongWriteFactor: 2,
	Envelope:        envelope,
}).Kind()

var messages = &llm.Endpoint{
	Path: "messages",
	Members: llm.SetOf(`model messages system max_tokens stream thinking tools tool_choice output_config output_format cache_control
		context_management service_tier inference_geo speed stop_sequences temperature top_k top_p metadata diagnostics server_timeout_minutes`),
	Request: request,
	Paths:   paths,
	Observe: observe,
}

type apiError struct {
	Type             string       `json:"type"`
	Message          string       `json:"message"`
	Code             refusal.Code `json:"code"`
	*refusal.Counter `json:",embed"`
}

func envelope(r *refusal.Refusal) any {
	e := apiError{Type: "invalid_request_error", Message: r.Message, Code: r.Code, Counter: r.Counter}
	switch {
	case r.Status >= http.StatusInternalServerError:
		e.Type = "api_error"
	case r.Status == http.StatusTooManyRequests:
		e.Type = "rate_limit_error"
	case r.Status == http.StatusPaymentRequired:
		e.Type = "billing_error"
	case r.Status == http.StatusForbidden:
		e.Type = "permission_error"
	case r.Status == http.StatusRequestEntityTooLarge:
		e.Type = "request_too_large"
	}
	return &struct {
		Type  string   `json:"type"`
		Error apiError `json:"error"`
	}{"error", e}
}
