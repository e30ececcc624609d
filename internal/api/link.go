package api

import (
	"context"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Linker is an API whose budget works together with others.
type Linker interface {
	// Link is called once all budgets of a config are known, before any request.
	// An error stops the load.
	Link(own Door, all []Door) error
}

// Starter is an API that has work to do in the background.
type Starter interface {
	// Start is called on a goroutine of its own when the config starts, and ctx ends with the config.
	Start(ctx context.Context)
}

// Door is a budget as an API sees it.
type Door interface {
	Budget() *budget.Budget
	// API is nil for a budget that has none.
	API() API
	// Listens returns the network addresses of the servers that the budget is in,
	// as host:port. The host is empty for all of the machine's addresses.
	Listens() []string
	// Fleet reports whether other gateways may share the ledger.
	Fleet() bool
	// Check returns the refusal that the budget is sure to give an order now, or
	// nil. The order has no caller, so only limits that are kept by nothing but
	// size and have no match or cost line are asked, and a pause.
	Check(ctx context.Context, o Order) *refusal.Refusal
	// Charge charges an order that does not pass through the budget to the limits
	// that Check asks, under a request id. Unless it is refused, the charge must be
	// ended by calling settle, which calls the order's Conclude.
	Charge(ctx context.Context, o Order, id string) (settle func(Response), why *refusal.Refusal)
	// Flag reports whether the budget has a flag set in the ledger, or that cannot be read.
	Flag(ctx context.Context, name string) bool
	// SetFlag sets or clears a flag, whose name is one word. It holds across restarts
	// and a fleet, until the operator resumes the budget.
	SetFlag(ctx context.Context, name string, set bool) error
	// Report tells the operator. It does not block.
	Report(budget.Event)
}
