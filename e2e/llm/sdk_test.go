package llm

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/examples/chat/standin"
)

// call is one call through an official SDK.
type call struct {
	url, origin, script string
	// members is set in the request, over the model and a short prompt.
	members object
	stream  bool
	// hangUp leaves a stream after its first event.
	hangUp    bool
	noRetries bool
	// answered, if set, is told of each HTTP response.
	answered func(*http.Response)
}

// sdks makes a call to each endpoint, and returns the model's text.
var sdks = map[string]func(context.Context, call) (string, error){
	"chat": func(ctx context.Context, c call) (string, error) {
		client := c.openai()
		params := openai.ChatCompletionNewParams{Model: "demo-gpt", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Hello.")}}
		if c.stream {
			return drain(c, client.Chat.Completions.NewStreaming(ctx, params), func(chunk openai.ChatCompletionChunk) string {
				if len(chunk.Choices) == 0 && c.members["stream_options"] != nil {
					return ""
				}
				return chunk.Choices[0].Delta.Content // as most programs do, which panics at a usage event
			})
		}
		completion, err := client.Chat.Completions.New(ctx, params)
		if err != nil {
			return "", err
		}
		return completion.Choices[0].Message.Content, nil
	},
	"responses": func(ctx context.Context, c call) (string, error) {
		client := c.openai()
		params := responses.ResponseNewParams{Model: "demo-gpt", Input: responses.ResponseNewParamsInputUnion{OfString: openai.String("Hello.")}}
		if c.stream {
			return drain(c, client.Responses.NewStreaming(ctx, params), func(event responses.ResponseStreamEventUnion) string { return event.Delta })
		}
		response, err := client.Responses.New(ctx, params)
		if err != nil {
			return "", err
		}
		return response.OutputText(), nil
	},
	"embeddings": func(ctx context.Context, c call) (string, error) {
		client := c.openai()
		_, err := client.Embeddings.New(ctx, openai.EmbeddingNewParams{Model: "demo-embedding", Input: openai.EmbeddingNewParamsInputUnion{OfString: openai.String("Hello.")}})
		return standin.Answer, err
	},
	"messages": func(ctx context.Context, c call) (string, error) {
		client := c.anthropic()
		params := anthropic.MessageNewParams{Model: "demo-claude", MaxTokens: 4096, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("Hello."))}}
		if c.stream {
			return drain(c, client.Messages.NewStreaming(ctx, params), func(event anthropic.MessageStreamEventUnion) string { return event.Delta.Text })
		}
		message, err := client.Messages.New(ctx, params)
		if err != nil {
			return "", err
		}
		return message.Content[0].Text, nil
	},
}

func budgetOf(endpoint string) string {
	if endpoint == "messages" {
		return "anthropic"
	}
	return "openai"
}

func (c call) RoundTrip(r *http.Request) (*http.Response, error) {
	r.Header.Set(scriptHeader, c.script)
	if c.origin != "" {
		r.Header.Set("Origin", c.origin)
	}
	response, err := http.DefaultTransport.RoundTrip(r)
	if err == nil && c.answered != nil {
		c.answered(response)
	}
	return response, err
}

func (c call) openai() openai.Client {
	options := []option.RequestOption{option.WithBaseURL(c.url + "/v1"), option.WithAPIKey("any"), option.WithHTTPClient(&http.Client{Transport: c})}
	for name, value := range c.members {
		options = append(options, option.WithJSONSet(name, value))
	}
	if c.noRetries {
		options = append(options, option.WithMaxRetries(0))
	}
	return openai.NewClient(options...)
}

func (c call) anthropic() anthropic.Client {
	options := []anthropicoption.RequestOption{
		anthropicoption.WithBaseURL(c.url), anthropicoption.WithAPIKey("any"), anthropicoption.WithHTTPClient(&http.Client{Transport: c}),
	}
	for name, value := range c.members {
		options = append(options, anthropicoption.WithJSONSet(name, value))
	}
	if c.noRetries {
		options = append(options, anthropicoption.WithMaxRetries(0))
	}
	return anthropic.NewClient(options...)
}

type stream[Event any] interface {
	Next() bool
	Current() Event
	Err() error
	Close() error
}

var errHungUp = errors.New("hung up")

func drain[Event any](c call, s stream[Event], textOf func(Event) string) (string, error) {
	defer s.Close()
	var text strings.Builder
	for s.Next() {
		if text.WriteString(textOf(s.Current())); c.hangUp {
			return "", errHungUp
		}
	}
	return text.String(), s.Err()
}

// refusalIn returns the status and the message of an SDK's error.
func refusalIn(err error) (status int, message string) {
	if e, ok := errors.AsType[*openai.Error](err); ok {
		return e.StatusCode, e.Message
	}
	if e, ok := errors.AsType[*anthropic.Error](err); ok {
		return e.StatusCode, e.Error()
	}
	return 0, ""
}

func eachSDK(t *testing.T, test func(t *testing.T, endpoint string)) {
	t.Parallel()
	for _, endpoint := range []string{"chat", "messages"} {
		t.Run(endpoint, func(t *testing.T) {
			t.Parallel()
			test(t, endpoint)
		})
	}
}

func TestOneCallerCanUseMostOfABudgetAndIsThenToldAtOnce(t *testing.T) {
	eachSDK(t, func(t *testing.T, endpoint string) {
		r := newRig(t, "max_output 4096\nlimit daily 2 USD per day")
		attempts := 0
		c := call{url: r.URL, script: r.name(standin.Script{Output: 600}), answered: func(*http.Response) { attempts++ }}
		c.members = object{"messages": []object{{"role": "user", "content": text(2000)}}}
		for i := 0; ; i++ {
			c.stream = i%2 == 0
			if got, err := sdks[endpoint](t.Context(), c); err != nil {
				break
			} else if got != standin.Answer || i > 1000 {
				t.Fatalf("call %d got %q", i, got)
			}
		}
		wantLedgerEqualsBill(t, r.Caddy, r.provider, budgetOf(endpoint), "daily", "")
		if bill, _ := r.Total(""); bill.Price < dollars(1.90) || bill.Price > dollars(2) {
			t.Errorf("the bill is %s, want at least 95%% of $2", bill.Price)
		}

		// An SDK that slept would meet the deadline, and one that retried would be counted.
		ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
		defer cancel()
		for _, c.stream = range []bool{false, true} {
			attempts = 0
			start := time.Now()
			_, err := sdks[endpoint](ctx, c)
			t.Logf("refused in %s: %v", time.Since(start), err)
			if status, message := refusalIn(err); status != 429 || attempts != 1 || !strings.Contains(message, "More is available at 00:00") {
				t.Errorf("after %d attempts, got %d %q (%v)", attempts, status, message, err)
			}
		}
	})
}

func TestAnSDKRidesOutRoomThatIsOnlyHeld(t *testing.T) {
	eachSDK(t, func(t *testing.T, endpoint string) {
		r := newRig(t, "max_output 4096\nlimit daily 0.10 USD per day") // room for one reservation
		g := newGate(t, 0)
		go sdks[endpoint](t.Context(), call{url: r.URL, script: r.name(g.script)}) //nolint:errcheck // the bill shows that it was served
		<-g.reached
		var refusals atomic.Int64
		got, err := sdks[endpoint](t.Context(), call{url: r.URL, answered: func(response *http.Response) {
			if response.StatusCode == http.StatusTooManyRequests {
				refusals.Add(1)
				g.open()
			}
		}})
		if _, calls := r.Total(""); err != nil || got != standin.Answer || refusals.Load() == 0 || calls != 2 {
			t.Errorf("after %d refusals, got %q and %v; the bill has %d calls", refusals.Load(), got, err, calls)
		}
	})
}
