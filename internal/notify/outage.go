package notify

import (
	"errors"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// unreachableFor is how long the notifier's own use of the store must fail to be
	// an outage. A request that fails is one at once.
	unreachableFor = 5 * time.Second
	// steadyFor is how long the store must work before the outage is over.
	steadyFor = 2 * time.Second
	// outageGap is the least time between two messages that the store is down.
	outageGap = 15 * time.Minute
)

// outage follows whether this gateway can use the store. It is in memory, since
// there is nowhere else to keep it.
type outage struct {
	// cause is set from the first failure until a write succeeds.
	cause       error
	lastFailure time.Time
	// failingSince is set while the notifier's own calls fail.
	failingSince time.Time
	// told says that the last message was that the store is down, at toldAt.
	told   bool
	toldAt time.Time
}

func (o *outage) ongoing() bool { return o.cause != nil }

func (o *outage) failed(now time.Time, err error) { o.cause, o.lastFailure = err, now }

// reached notes how the notifier's own use of the store went.
func (o *outage) reached(now time.Time, err error) {
	switch {
	case err == nil || errors.Is(err, errOvertaken):
		o.failingSince = time.Time{}
	case o.failingSince.IsZero():
		o.failingSince = now
	case o.ongoing() || now.Sub(o.failingSince) >= unreachableFor:
		o.failed(now, err)
	}
}

// needsProof reports whether a write would end the outage.
func (o *outage) needsProof(now time.Time) bool {
	return o.ongoing() && now.Sub(o.lastFailure) >= steadyFor
}

func (o *outage) written(now time.Time) {
	if o.needsProof(now) {
		o.cause = nil
	}
}

// news returns what is to be told now, if anything.
func (o *outage) news(now time.Time) (_ budget.Event, tell bool) {
	switch {
	case o.ongoing() && !o.told && now.Sub(o.toldAt) >= outageGap:
		o.told, o.toldAt = true, now
		return budget.Event{Name: budget.EventStoreDown, Text: storeDownText(o.cause)}, true
	case !o.ongoing() && o.told:
		o.told = false
		return budget.Event{Name: budget.EventRecovered, Text: storeBackText()}, true
	}
	return budget.Event{}, false
}
