package api

import (
	"context"
	"io"
	"net/http"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Response is what is known of the upstream's answer.
type Response struct {
	// Sent is false only if the upstream certainly never got the request.
	Sent bool
	// Status is the upstream's own, or 0 if it gave none.
	Status int
	Header http.Header
	// Body is set if Follow asked to hold it, and it arrived whole within max_body.
	Body []byte
	// Whole says that a body which was held or tapped was read to its end.
	Whole bool
}

// Follow is what an order needs of a response's body. With the zero value, the
// order is concluded at the head.
type Follow struct {
	// Hold keeps the response from the caller until the order is concluded. It is
	// for short answers: one that outgrows max_body is concluded without its body.
	Hold bool
	// Tap, if set, returns a writer that is given the body, uncompressed, as it
	// arrives, and is then closed. It passes on to caller what the caller is to
	// see. Writes to caller never fail: if the caller leaves, the gateway reads on.
	Tap func(caller io.Writer) io.WriteCloser
	// Alters says that the tap may leave something out, so Content-Length is dropped.
	Alters bool
}

// Result is how an order ended.
type Result struct {
	Outcome budget.Outcome
	// Empty says that the caller got nothing, so its allowance is given back even
	// if the outcome is uncertain.
	Empty bool
	// Size, if set, is a larger size that was served, and Worth how many of the
	// size that was asked for it is worth.
	Size  string
	Worth int64
	// Unpaid says that an order with a Claim was served without proof of payment.
	Unpaid bool
	// Instead, if set, is sent in place of a response that has not left yet.
	Instead *refusal.Refusal
	Details budget.Details
	// Unread, if set, says why the response did not tell what the order cost. It is logged.
	Unread error
}

// Defaults has the methods of an Order that has nothing to look up, add or follow.
type Defaults struct{}

// Learn implements Order.
func (Defaults) Learn(context.Context, Need) error { return nil }

// Review implements Order.
func (Defaults) Review(context.Context, Terms) (Plan, error) { return Plan{}, nil }

// Admitted implements Order.
func (Defaults) Admitted(context.Context, string) error { return nil }

// Refused implements Order.
func (Defaults) Refused(*refusal.Refusal) {}

// Follow implements Order.
func (Defaults) Follow(Response) Follow { return Follow{} }

// Conclude implements Order.
func (Defaults) Conclude(_ Response, usual Result) Result { return usual }

// Editor is an API that has routes with the effect Edited.
type Editor interface {
	// Edit is given the whole, uncompressed body of a response with status 200. It
	// returns the body to send. If that is an error, the caller gets 502 instead,
	// as it does for a body too long to be edited.
	Edit(r Request, body []byte, standing Standing) ([]byte, error)
}

// Screener is an Editor that may refuse a request before it is sent.
type Screener interface {
	// Screen is not called in shadow. An error is a *refusal.Refusal. Done, if set,
	// is called when the upstream has answered or failed, even if the caller has left.
	Screen(r Request) (done func(), err error)
}

// Standing is what an Editor can say about the budget.
type Standing interface {
	// Left returns what the caller has left, as the JSON of the status path, or nil if that is not known.
	Left() []byte
	// Troubles returns a sentence for each pause and each refusing shared limit, in
	// the budget and in those that it watches.
	Troubles() []string
}
