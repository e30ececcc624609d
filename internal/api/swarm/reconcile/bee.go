package reconcile

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Get asks Bee for a path, and decodes its answer. Any status but 200 is an error.
type Get func(ctx context.Context, path string, into any) error

// The smallest budget.Amount of BZZ and of gas, in the units that Bee counts in.
var (
	plurPerStep = big.NewInt(1e16 / int64(budget.One))
	weiPerStep  = big.NewInt(1e18 / int64(budget.One))
)

// record is what Bee says of itself.
type record struct {
	wallet       string
	balance, gas *big.Int
	batches      []batch
}

// batch is one of the node's own. Its amount is what was paid for each chunk: the
// purchase plus all top-ups. Neither time nor a dilution lowers it.
type batch struct {
	id     string
	depth  int
	amount *big.Int
}

// readRecord asks for the batches first, so that the balance is after every
// payment that they show. A node that is syncing answers 503 for them.
func readRecord(ctx context.Context, get Get) (*record, error) {
	var list struct {
		Stamps *[]struct {
			BatchID string
			Depth   uint8
			Amount  json.Number
		}
	}
	if err := get(ctx, "stamps", &list); err != nil {
		return nil, err
	}
	var wallet struct {
		BZZBalance, NativeTokenBalance json.Number
		WalletAddress                  string
	}
	if err := get(ctx, "wallet", &wallet); err != nil {
		return nil, err
	}
	r := &record{
		wallet: strings.ToLower(wallet.WalletAddress), balance: number(wallet.BZZBalance.String()), gas: number(wallet.NativeTokenBalance.String()),
	}
	if list.Stamps == nil || r.balance == nil || r.gas == nil {
		return nil, errors.New("the answers of Bee lack its stamps or its balances; is that the address of a Bee node?")
	}
	for _, stamp := range *list.Stamps {
		b := batch{id: strings.ToLower(stamp.BatchID), depth: int(stamp.Depth), amount: number(stamp.Amount.String())}
		if b.amount == nil {
			return nil, fmt.Errorf("the batch %s at Bee has no amount", shortID(b.id))
		}
		r.batches = append(r.batches, b)
	}
	return r, nil
}

// number returns nil unless text is a whole number that is not negative.
func number(text string) *big.Int {
	if n, ok := new(big.Int).SetString(text, 10); ok && n.Sign() >= 0 {
		return n
	}
	return nil
}

// shortID is enough of a batch id to find the batch, and too little to use it.
func shortID(id string) string { return budget.Clip(id, 8) }

func sum(a, b *big.Int) *big.Int { return new(big.Int).Add(a, b) }

// less returns a minus b, down to zero.
func less(a, b *big.Int) *big.Int {
	if a.Cmp(b) <= 0 {
		return new(big.Int)
	}
	return new(big.Int).Sub(a, b)
}

func price(amount *big.Int, depth int) *big.Int { return new(big.Int).Lsh(amount, uint(depth)) }

// inSteps divides, rounds down, and stops at budget.MaxAmount.
func inSteps(n, step *big.Int) budget.Amount {
	if steps := new(big.Int).Quo(n, step); steps.IsInt64() {
		return min(budget.Amount(steps.Int64()), budget.MaxAmount)
	}
	return budget.MaxAmount
}

// costOf returns PLUR in BZZ, rounded up as a charge is.
func costOf(plur *big.Int) budget.Amount {
	return inSteps(sum(plur, less(plurPerStep, big.NewInt(1))), plurPerStep)
}
