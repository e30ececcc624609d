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

// The names of journal details, and the values of detailOperation.
const (
	detailOperation = "operation"
	detailBatch     = "batch_id"
	detailDepth     = "depth"
	detailAmount    = "amount"
	detailPLUR      = "plur"

	opBuy      = "buy"
	opForOwner = "for-owner"
	opTopUp    = "topup"
	opDilute   = "dilute"
	// opTransfer is money that left the wallet and bought no batch.
	opTransfer = "transfer"
)

// claim is a journal entry of a request that may have spent at Bee.
type claim struct {
	entry            budget.Entry
	digest           string
	operation, batch string
	depth            int
	amount           *big.Int // nil if the entry does not say
	plur             *big.Int // what it cost, as far as is known
	// done says that it can explain nothing more.
	done bool
}

func claimOf(b *budget.Budget, e budget.Entry) *claim {
	c := &claim{
		entry: e, digest: digest(fmt.Sprint(e.At, " ", e.RequestID)), operation: e.Details.Get(detailOperation),
		batch: strings.ToLower(e.Details.Get(detailBatch)), amount: number(e.Details.Get(detailAmount)), plur: number(e.Details.Get(detailPLUR)),
	}
	if depth, err := strconv.ParseUint(e.Details.Get(detailDepth), 10, 8); err == nil {
		c.depth = int(depth)
	}
	switch {
	case c.operation == opForOwner:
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

func (c *claim) is(outcome budget.Outcome) bool { return c.entry.Outcome == outcome }

func (c *claim) buys() bool { return c.operation == opBuy || c.operation == opForOwner }

// readClaims returns the claims from since on, the surest first: those that were
// kept, those in flight, and then the uncertain ones. Each kind starts with its newest.
func readClaims(ctx context.Context, store budget.Store, doors []*budget.Budget, since budget.Micros) ([]*claim, error) {
	var claims []*claim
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
			c := claimOf(b, e)
			if i, met := index[c.digest]; !met {
				index[c.digest], claims = len(claims), append(claims, c)
			} else if claims[i].is(budget.Pending) {
				claims[i] = c // it ended between two pages
			}
		})
		if err != nil {
			return nil, err
		}
	}
	order := []budget.Outcome{budget.Kept, budget.Pending, budget.Uncertain}
	slices.SortStableFunc(claims, func(a, b *claim) int {
		return slices.Index(order, a.entry.Outcome) - slices.Index(order, b.entry.Outcome)
	})
	return claims, nil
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
