// Package swarm knows what the three Swarm APIs spend: swarm_connect's pool, its
// stamp API, and the Bee node behind both.
//
// The first two are the front door, which callers reach. The third is the wallet
// door, through which swarm_connect reaches Bee. A purchase passes both, and a
// link lets the front door learn what became of it at the wallet door.
package swarm

import (
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// bzz holds the unit of prices, and its other spelling.
var bzz = []string{"BZZ", "xBZZ"}

// Kinds holds the three Swarm APIs.
var Kinds = []api.Kind{
	{Name: "swarm_pool", Options: newOptions, New: newPool},
	{Name: "swarm_stamps", AddressOf: "Bee", OwnUnits: bzz, Options: newOptions, New: newStamps},
	{Name: "bee", AddressOf: "Bee", OwnUnits: bzz, New: newWallet},
}

// sdkPatience is the longest Retry-After for swarm_connect's client, which sleeps for all of it.
const sdkPatience = time.Minute

// base is what the three APIs share.
type base struct {
	router
	profile api.Profile
}

// Profile implements api.API.
func (b *base) Profile() *api.Profile { return &b.profile }

// CheckAlternative rejects an alternative that sends callers back to the pool.
func (*base) CheckAlternative(a *refusal.Alternative) error {
	if a != nil && poolRoutes.find(http.MethodPost, a.Endpoint).op == opAcquire {
		return errors.New("the alternative cannot be the pool itself, whose stamps are not for sale")
	}
	return nil
}

// limitsMoreThanCeiling reports whether a budget has a finite limit beside its ceiling.
func limitsMoreThanCeiling(b *budget.Budget) bool {
	return slices.ContainsFunc(b.Limits, func(l *budget.Limit) bool { return l.Name != budget.Ceiling && l.EverFinite() })
}

// buyingProfile is the profile of an API whose requests have a price in BZZ.
func buyingProfile() api.Profile {
	return api.Profile{
		Units: map[string][]string{bzz[0]: bzz[1:]}, Sizes: sizes, Oversize: oversize,
		Ceiling: new(10 * budget.One), Wording: purchaseWording, LooksUp: true,
	}
}
