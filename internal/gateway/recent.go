package gateway

import (
	"hash/maphash"
	"slices"
	"sync/atomic"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// recentRefusals spares a flood of refusals the wording. The store still judges
// every request, and an answer is used again only if the verdict is the same in
// every figure. Just its waits can be out of date, by at most answerAge, and
// then they are too long.
type recentRefusals [64]atomic.Pointer[recentRefusal]

const answerAge = budget.Second / 10

type recentRefusal struct {
	subject
	charges []budget.Charge
	at      budget.Micros
	refused *refused
}

// subject is all that an answer depends on beside the charges and the time.
type subject struct {
	origin, size string
	form         refusal.Form
	alternative  *refusal.Alternative
	message      string // the operator's, filled in
	changes      uint64 // Account.changes, if the answer speaks of other counters
}

var recentSeed = maphash.MakeSeed()

func (all *recentRefusals) place(about subject, r *budget.Request) *atomic.Pointer[recentRefusal] {
	hash := maphash.String(recentSeed, about.origin) ^ maphash.String(recentSeed, r.Refusal().Key)
	return &all[hash%uint64(len(all))]
}

func (all *recentRefusals) find(about subject, r *budget.Request) *refused {
	known := all.place(about, r).Load()
	if known == nil || known.subject != about || r.At < known.at || r.At-known.at > answerAge || !slices.Equal(known.charges, r.Charges) {
		return nil
	}
	return known.refused
}

func (all *recentRefusals) keep(about subject, r *budget.Request, why *refused) *refused {
	known := &recentRefusal{subject: about, charges: slices.Clone(r.Charges), at: r.At, refused: why}
	all.place(about, r).Store(known)
	return known.refused
}
