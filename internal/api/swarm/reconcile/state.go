package reconcile

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"math/big"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const memoName = "reconcile"

// errOvertaken says that another gateway changed the state first.
var errOvertaken = errors.New("another gateway is reconciling this budget")

// state is what one comparison leaves for the next, in a memo. Sums are in PLUR.
type state struct {
	// At is when the last comparison was, and Since where the next reads the journal from.
	At, Since budget.Micros
	Wallet    string
	Balance   *big.Int
	// Batches holds the batches as far as they are accounted for, by the digest of their id.
	Batches map[string]knownBatch
	// Charges holds the journal entries from Since on that have ended, by digest. The
	// value is that of charge.done.
	Charges map[string]bool

	// Fall is how far the balance has fallen beyond what the batches show.
	Fall *big.Int
	// Suspect is the part of Fall that nothing has explained since SuspectAt.
	Suspect   *big.Int
	SuspectAt budget.Micros
	// Transfer is the last fall that was journalled, at TransferAt.
	Transfer   *big.Int
	TransferAt budget.Micros

	// Spent holds the last week's spending by hour, and Began the start of the record.
	Spent map[budget.Micros]budget.Amount
	Began budget.Micros
	// LowSince is when the wallet became low, or 0.
	LowSince budget.Micros

	// Unwritten holds outside entries that are decided, and perhaps not yet in the
	// journal. Turn changes whenever a gateway takes on or goes on writing them.
	Unwritten []budget.Entry
	Turn      int
}

type knownBatch struct {
	// Amount is as much of the batch's as is accounted for.
	Amount *big.Int `json:"amount,omitempty"`
	Depth  int      `json:"depth"`
	// Waits is when the batch was first seen, if a request that may have bought it is still in flight.
	Waits budget.Micros `json:"waits,omitempty"`
	// Gone is since when Bee has not listed it.
	Gone budget.Micros `json:"gone,omitempty"`
}

// fresh reports whether the batch's purchase is still to be accounted for.
func (k knownBatch) fresh() bool { return k.Amount == nil || k.Waits != 0 }

// digest keeps the state short, and free of batch ids.
func digest(text string) string {
	hash := sha256.Sum256([]byte(text))
	return base64.RawURLEncoding.EncodeToString(hash[:9])
}

// memo is the state, and the text that it was read from.
type memo struct {
	state
	store  budget.Store
	budget string
	text   string
}

func readMemo(ctx context.Context, store budget.Store, name string) (*memo, error) {
	text, err := store.Memo(ctx, name, memoName)
	m := &memo{store: store, budget: name, text: text}
	if json.Unmarshal([]byte(text), &m.state) != nil {
		m.state = state{} // there is none yet, so Bee's record is taken as it is
	}
	return m, err
}

// save writes the state, unless another gateway has since it was read.
func (m *memo) save(ctx context.Context) error {
	text, err := json.Marshal(&m.state)
	if err != nil {
		return err
	}
	swapped, err := m.store.SwapMemo(ctx, m.budget, memoName, m.text, string(text), 0)
	if err == nil && !swapped {
		return errOvertaken
	}
	m.text = string(text)
	return err
}
