// Package api is the seam between the gateway and the upstreams that it knows.
// An API says which requests spend, what each may cost, what its response shows
// that it did cost, and how its clients want to be refused.
//
// To add one, write a package that exports a Kind, and list that in caddymodule.
package api

import (
	"context"
	"net/http"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Kind is a value of the api setting.
type Kind struct {
	Name string
	// AddressOf names the server whose address must follow the name, such as "Bee".
	// It is empty if the API takes none.
	AddressOf string
	// OwnUnits holds the units, with all their spellings, that no budget may have
	// unless its API knows them.
	OwnUnits []string
	// Options returns empty settings of the API's own. It is nil if there are none.
	Options func() Options
	// New checks a setup. It starts nothing and asks no server.
	New func(Setup) (API, error)
}

// Options is a pointer to a struct, which is the budget's "options" in JSON.
type Options interface {
	// Keywords returns the Caddyfile lines that fill the struct in.
	Keywords() map[string]Keyword
}

// Keyword is one kind of line in a Caddyfile block.
type Keyword struct {
	// Usage shows the arguments. Those in square brackets are optional, and "..." allows more.
	Usage string
	// Parse is given as many arguments as Usage allows.
	Parse      func(args []string) error
	Repeatable bool
}

// Setup is what a config says about one budget's API.
type Setup struct {
	Budget, Address string
	// Options is what Kind.Options returned, filled in.
	Options Options
	// Adapting says that the config is only being translated, perhaps on another
	// machine, so the files that it names need not be there.
	Adapting bool
}

// API is one budget's upstream. It is safe for concurrent use.
type API interface {
	// Profile returns the same value each time.
	Profile() *Profile
	// Route says what a request does, by its method and percent-decoded path. It
	// runs for every request except OPTIONS, so it must be cheap.
	Route(method, path string) Effect
	// Read reads a request that Spends as the upstream will, or says why one that
	// is Closed is. An error is a *refusal.Refusal, or else a clause that tells the
	// caller why the answer is 400.
	Read(Request) (Order, error)
}

// Effect is what a request does.
type Effect uint8

// The effects.
const (
	// Free passes untouched.
	Free Effect = iota
	// Edited is free, but its response goes through the API's Editor.
	Edited
	// Closed may spend in a way that no limit covers, so it is refused.
	Closed
	// Spends is charged.
	Spends
)

// Profile is what is the same for all of an API's requests.
type Profile struct {
	// Units holds the units in which an Order knows its cost, such as "BZZ". Each
	// unit comes with its other spellings. Letter case is ignored.
	Units map[string][]string
	// Sizes holds the sizes that an order can have. The first is the default.
	Sizes []string
	// Oversize, if set, is the size that only a line which names it gives an allowance.
	Oversize string
	// Dimensions holds the names that a by line can use beside origin, size and
	// ip. Their values are hashed, unless budget.Dimension.Hashed says otherwise.
	Dimensions []budget.Dimension
	// Ceiling, if set, gives every budget the limits allowance and ceiling, and is
	// the ceiling's default amount.
	Ceiling *budget.Amount
	// MaxBody and MaxRetryAfter replace the defaults of those settings, unless 0.
	MaxBody       int64
	MaxRetryAfter time.Duration
	// Alternative is what a refusal offers unless the config says otherwise.
	Alternative *refusal.Alternative
	Wording     refusal.Wording
	// Envelope puts a refusal in the form that the API's clients read.
	Envelope refusal.Envelope
	// DropHeaders holds the request headers that must not reach the upstream with
	// a spending request, in canonical form.
	DropHeaders []string
	// ReadsResponses says that orders read response bodies, so the upstream is
	// asked not to compress them.
	ReadsResponses bool
	// LooksUp says that Learn can have work to do, and may wait on a server.
	LooksUp bool
	// TakesPayments says that a Claim can be made, so free_only has a meaning.
	TakesPayments bool
}

// Request is a request as an API sees it. An API must not change it, nor keep it
// or its body after the call that it was passed to.
type Request struct {
	Method string
	// Path is percent-decoded, and Query is not.
	Path, Query string
	Header      http.Header
	// Body returns the whole body. Its error is a refusal, to be returned as it is.
	Body interface{ Bytes() ([]byte, error) }
}

// Order is one spending request. The gateway calls its methods one at a time,
// and in this order, except that Cost and Value may be called at any time.
// Embed Defaults to leave out those that have nothing to do.
type Order interface {
	// Learn looks up what finite limits need and the request does not say. It is
	// called again whenever more is needed. An error is a *refusal.Refusal.
	Learn(ctx context.Context, needs Need) error
	// Cost returns the most that the order can cost in one of the API's units, as
	// far as is known. With the unit "" it returns how much allowance the order
	// takes. After Conclude, it returns what the order did cost.
	Cost(unit string) budget.Amount
	// Value returns the order's size, or its value in one of the API's dimensions.
	Value(budget.Dimension) string
	// Review is the API's last word before the order is put to the ledger. Its
	// errors are like those of Read.
	Review(ctx context.Context, terms Terms) (Plan, error)
	// Admitted is called once the charge is durable, with the request's id in the
	// journal. If it returns a *refusal.Refusal, the charge is given back, the
	// request is not sent, and Conclude is told so.
	Admitted(ctx context.Context, id string) error
	// Refused ends an order that was read and is not admitted, for any reason.
	Refused(why *refusal.Refusal)
	// Follow is called at the response's head, if there is one, and says what the
	// order needs of the body.
	Follow(head Response) Follow
	// Conclude ends an order that was admitted. It is given the result by the usual
	// rules, and returns the true one.
	Conclude(response Response, usual Result) Result
}

// Need is a set of facts that limits need.
type Need uint8

// The needs.
const (
	// NeedViable asks whether the upstream is sure to reject the order.
	NeedViable Need = 1 << iota
	NeedSize
	// NeedAllowance is for Cost(""), and NeedCost for the other units.
	NeedAllowance
	NeedCost
)

// Terms is what Review is told about the order's charges.
type Terms struct {
	// TooCostly says that a limit is about to refuse the order as beyond every amount.
	TooCostly bool
	// Shadow says that the budget only watches, so the order passes whatever Review says.
	Shadow bool
}

// Plan is how an order is to be charged and sent.
type Plan struct {
	// ID, if set, is the request's id in the journal, so that two entries can share one.
	ID      string
	Details budget.Details
	// Claim lets the order skip the limits that are only for free requests.
	Claim Claim
	// Body, if set, is sent in place of the caller's, as these pieces in turn. They
	// may be parts of the body that Read was given, which is kept until it is sent.
	Body [][]byte
}

// Claim is a reason why an order should not need free room.
type Claim uint8

// The claims. If the result is Unpaid, the order is charged as a free one after
// all, and its response is withheld if there is no room.
const (
	NoClaim Claim = iota
	// Pays says that the request carries a payment. Once an upstream has served
	// such a request unpaid, the gateway reports that and believes no more of them
	// until the operator resumes the budget.
	Pays
	// AsksPrice says that the upstream is expected to answer only with its price.
	AsksPrice
)

// AlternativeChecker is an API that cannot offer every alternative.
type AlternativeChecker interface {
	// CheckAlternative is called at load, and its error stops that.
	CheckAlternative(*refusal.Alternative) error
}
