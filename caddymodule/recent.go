package caddymodule

import (
	"hash/maphash"
	"slices"
	"sync/atomic"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// recentAnswers spares a flood of refusals the wording. The store still judges
// every request, and an answer is used again only if the verdict is the same in
// every figure. Just its waits can be out of date, by at most answerAge, and
// then they are too long.
type recentAnswers [64]atomic.Pointer[recentAnswer]

const answerAge = budget.Second / 10

type recentAnswer struct {
	subject
	charges []budget.Charge
	at      budget.Micros
	answer  refusal.Answer
}

// subject is all that an answer depends on beside the charges and the time.
type subject struct {
	origin, size string
	form         refusal.Form
	alternative  *refusal.Alternative
	message      string // the operator's, filled in
	changes      uint64 // meter.changes, if the answer speaks of other counters
}

var recentSeed = maphash.MakeSeed()

func (all *recentAnswers) place(about subject, r *budget.Request) *atomic.Pointer[recentAnswer] {
	hash := maphash.String(recentSeed, about.origin) ^ maphash.String(recentSeed, r.Refusal().Key)
	return &all[hash%uint64(len(all))]
}

func (all *recentAnswers) find(about subject, r *budget.Request) *refusal.Answer {
	known := all.place(about, r).Load()
	if known == nil || known.subject != about || r.At < known.at || r.At-known.at > answerAge || !slices.Equal(known.charges, r.Charges) {
		return nil
	}
	return &known.answer
}

func (all *recentAnswers) keep(about subject, r *budget.Request, answer refusal.Answer) *refusal.Answer {
	known := &recentAnswer{subject: about, charges: slices.Clone(r.Charges), at: r.At, answer: answer}
	all.place(about, r).Store(known)
	return &known.answer
}
