package reconcile

import (
	"context"
	"fmt"
	"math/big"
	"slices"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// The names of the details that the Swarm APIs journal, and values of DetailOperation.
const (
	DetailOperation = "operation"
	DetailBatch     = "batch_id"
	DetailDepth     = "depth"
	DetailTx        = "tx_hash"
	// DetailAmount is in PLUR per chunk, and DetailPLUR is the whole, exact price.
	DetailAmount = "amount"
	DetailPLUR   = "plur"

	OpBuy      = "buy"
	OpForOwner = "for-owner"
	OpTopUp    = "topup"
	OpDilute   = "dilute"
	// opTransfer is money that left the wallet and bought no batch.
	opTransfer = "transfer"
)

// charge is a journal entry of a request that may have spent at Bee.
type charge struct {
	entry            budget.Entry
	digest           string
	operation, batch string
	depth            int
	amount           *big.Int // nil if the entry does not say
	plur             *big.Int // what it cost, as far as is known
	// done says that it has been matched with Bee's record, or is too old for that.
	done bool
}

func chargeOf(b *budget.Budget, e budget.Entry) *charge {
	c := &charge{
		entry: e, digest: digest(fmt.Sprint(e.At, " ", e.RequestID)), operation: e.Details.Get(DetailOperation),
		batch: strings.ToLower(e.Details.Get(DetailBatch)), amount: number(e.Details.Get(DetailAmount)), plur: number(e.Details.Get(DetailPLUR)),
	}
	if depth, err := strconv.ParseUint(e.Details.Get(DetailDepth), 10, 8); err == nil {
		c.depth = int(depth)
	}
	switch {
	case c.operation == OpForOwner:
		c.amount, c.plur = nil, new(big.Int) // the pool pays for it from a wallet of its own
	case c.plur != nil:
	case c.amount != nil && c.depth > 0:
		c.plur = price(c.amount, c.depth)
	default:
		c.plur = new(big.Int)
		for _, line := range e.Lines {
			if l := b.Limit(line.Limit); l != nil && l.Unit == unitBZZ {
				c.plur.Mul(big.NewInt(int64(line.Amount)), plurPerStep)
			}
		}
	}
	return c
}

func (c *charge) is(outcome budget.Outcome) bool { return c.entry.Outcome == outcome }

func (c *charge) buys() bool { return c.operation == OpBuy || c.operation == OpForOwner }

// readCharges returns the charges from since on, the surest first: those that were
// kept, those in flight, and then the uncertain ones. Each kind starts with its newest.
func readCharges(ctx context.Context, store budget.Store, doors []*budget.Budget, since budget.Micros) ([]*charge, error) {
	var charges []*charge
	index, firstDoor := map[string]int{}, map[string]string{}
	for _, b := range doors {
		err := eachEntry(ctx, store, b.Name, since, func(e budget.Entry) {
			if e.Action != budget.ActionCharge || e.Outcome == budget.Refunded {
				return
			}
			if door, met := firstDoor[e.RequestID]; met && door != b.Name && e.RequestID != "" {
				return // one request that passed two budgets
			}
			firstDoor[e.RequestID] = b.Name
			c := chargeOf(b, e)
			if i, met := index[c.digest]; !met {
				index[c.digest], charges = len(charges), append(charges, c)
			} else if charges[i].is(budget.Pending) {
				charges[i] = c // it ended between two pages
			}
		})
		if err != nil {
			return nil, err
		}
	}
	order := []budget.Outcome{budget.Kept, budget.Pending, budget.Uncertain}
	slices.SortStableFunc(charges, func(a, b *charge) int {
		return slices.Index(order, a.entry.Outcome) - slices.Index(order, b.entry.Outcome)
	})
	return charges, nil
}

func eachEntry(ctx context.Context, store budget.Store, name string, since budget.Micros, visit func(budget.Entry)) error {
	q := budget.JournalQuery{Budget: name, Since: since, Count: 5000}
	for {
		entries, next, err := store.Journal(ctx, q)
		for _, e := range entries {
			visit(e)
		}
		if q.After = next; err != nil || next == "" {
			return err
		}
	}
}
