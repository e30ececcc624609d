// Package standin stands in for OpenAI and Anthropic. It answers their official
// SDKs, and keeps a bill. It shares no code and no price with the gateway, so that
// its bill can judge the gateway's ledger.
package standin

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// Key is the only API key that the provider accepts.
const Key = "stand-in-key"

// Picodollars is money, in units so small that every price is a whole number.
type Picodollars int64

// Dollar is one dollar.
const Dollar Picodollars = 1e12

func (p Picodollars) String() string { return fmt.Sprintf("$%.6f", float64(p)/float64(Dollar)) }

// Item is one call on the bill.
type Item struct {
	// Label is the script's.
	Label  string
	Price  Picodollars
	Tokens int64
}

// Script says what happens to one call. The zero value is a short, ordinary answer.
type Script struct {
	Label string
	// Dense makes each byte of text a token. Otherwise it takes four.
	Dense bool
	// Output is how many tokens the model wants to write for each choice.
	Output int64
	// The shares, in percent, of the input that is read from and written to the cache, and of the output that is reasoning.
	Cached, Written, Reasoning int64
	// Premium says that the account's defaults are the dearer ones: the priority tier, and the region us.
	Premium bool
	// Status, if set, is that of an error that costs nothing.
	Status int
	// FailsEarly makes a stream send an error before any output, which costs nothing.
	FailsEarly bool
	// Breaks drops the connection in the middle of an answer, which is billed in full.
	Breaks bool
	// Before, if set, is called before each piece of the answer is sent.
	Before func(piece int) `json:"-"`
}

// Provider is an http.Handler for both APIs.
type Provider struct {
	// Script, if set, chooses what happens to each call.
	Script func(*http.Request) Script

	mu   sync.Mutex
	bill []Item
}

// Items returns the bill. A call is on it before its answer starts, and stays if its caller leaves.
func (p *Provider) Items() []Item {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.bill)
}

// Total returns the sum of the items whose label starts with prefix, and their number.
func (p *Provider) Total(prefix string) (sum Item, calls int) {
	for _, item := range p.Items() {
		if strings.HasPrefix(item.Label, prefix) {
			sum.Price, sum.Tokens, calls = sum.Price+item.Price, sum.Tokens+item.Tokens, calls+1
		}
	}
	return sum, calls
}

type object = map[string]any

// call is one request, and what it uses.
type call struct {
	Script
	w       http.ResponseWriter
	request object
	pieces  int

	// input and output are totals, and the others parts of them.
	input, cached, written, output, reasoning int64
}

func (p *Provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Access-Control-Allow-Origin", "*")
	if r.Method == http.MethodOptions {
		w.Header().Set("Access-Control-Allow-Headers", r.Header.Get("Access-Control-Request-Headers"))
		return
	}
	c := &call{w: w}
	if p.Script != nil {
		c.Script = p.Script(r)
	}
	serve := map[string]func(*call) (Picodollars, func()){
		"POST /v1/chat/completions": chat, "POST /v1/responses": response, "POST /v1/embeddings": embedding, "POST /v1/messages": message,
	}[r.Method+" "+r.URL.Path]
	switch {
	case r.Header.Get("Authorization") != "Bearer "+Key && r.Header.Get("X-Api-Key") != Key:
		c.fail(http.StatusUnauthorized, "The API key is wrong.")
	case r.URL.Path == "/v1/models":
		c.send(object{"object": "list", "data": []object{{"id": "demo-gpt"}, {"id": "demo-embedding"}, {"id": "demo-claude"}}})
	case json.NewDecoder(r.Body).Decode(&c.request) != nil:
		c.fail(http.StatusBadRequest, "The body is not JSON.")
	case r.URL.Path == "/v1/messages/count_tokens":
		c.send(object{"input_tokens": c.count(c.request)})
	case serve == nil:
		c.fail(http.StatusNotFound, "There is no such route.")
	case c.Status != 0:
		c.fail(c.Status, "The provider has failed.")
	case c.FailsEarly && c.streams():
		c.event("error", envelope("The provider is overloaded."))
	default:
		price, answer := serve(c)
		p.mu.Lock()
		p.bill = append(p.bill, Item{c.Label, price, c.input + c.output})
		p.mu.Unlock()
		answer()
	}
}

// envelope has the members of both providers' errors.
func envelope(message string) object {
	return object{"type": "error", "error": object{"type": "api_error", "message": message}}
}

func (c *call) fail(status int, message string) {
	c.w.Header().Set("Content-Type", "application/json")
	c.w.WriteHeader(status)
	_ = json.NewEncoder(c.w).Encode(envelope(message))
}

func (c *call) streams() bool { return c.request["stream"] == true }

func (c *call) write(contentType, piece string) {
	if c.Before != nil {
		c.Before(c.pieces)
	}
	c.pieces++
	c.w.Header().Set("Content-Type", contentType)
	fmt.Fprint(c.w, piece)
}

func (c *call) send(body object) {
	c.breakIfScripted()
	text, _ := json.Marshal(body)
	c.write("application/json", string(text))
}

func (c *call) event(name string, data any) {
	text, plain := data.(string)
	if !plain {
		encoded, _ := json.Marshal(data)
		text = string(encoded)
	}
	if text = "data: " + text + "\n\n"; name != "" {
		text = "event: " + name + "\n" + text
	}
	c.write("text/event-stream; charset=utf-8", text)
	_ = http.NewResponseController(c.w).Flush()
}

func (c *call) breakIfScripted() {
	if c.Breaks {
		panic(http.ErrAbortHandler)
	}
}

// Answer is what every model says, however many tokens it is billed for.
const Answer = "I am a stand-in, and know nothing. But I bill for every token, as a real model would. "

// speak sends the answer a word at a time.
func (c *call) speak(send func(word string)) {
	for word := range strings.FieldsSeq(Answer) {
		send(word + " ")
		c.breakIfScripted()
	}
}
