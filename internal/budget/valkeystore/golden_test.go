//go:build unix

package valkeystore

import (
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/storetest"
)

var goldenStart = time.Date(2030, time.January, 9, 10, 20, 0, 0, time.UTC)

// goldenLimits are those under which the golden ledgers were written.
type goldenLimits struct{ caller, money, devices, each, other *budget.Limit }

func newGoldenLimits() goldenLimits {
	l := goldenLimits{
		caller: hourly("caller", 5*one, budget.ByIP), money: hourly("money", 10*one), devices: hourly("devices", 2*one, budget.ByOrigin),
		each: hourly("each", 9*one), other: hourly("n", 9*one),
	}
	l.caller.Window, l.caller.Reveal, l.caller.MaxKeys = budget.CalendarWindow(budget.Day, time.UTC), true, 2
	l.money.Priced, l.each.Window, l.other.Budget = true, budget.RequestWindow(), "other"
	return l
}

func (l goldenLimits) all() []*budget.Limit {
	return []*budget.Limit{l.caller, l.money, l.devices, l.each, l.other}
}

// writeGolden does some of everything that a ledger of format 1 can hold, a minute apart.
func writeGolden(g gateway, clock *storetest.Clock, l goldenLimits) {
	t := g.t
	hasher, err := g.Hasher(t.Context())
	must(t, err)
	step := func() {
		g.outcomes()
		clock.Advance(time.Minute)
	}
	reserve := func(id, ip string, cost budget.Amount) (budget.Reservation, *budget.Request) {
		r := request(l.caller.Charge(hasher, []string{ip}, one), charge(l.money, "", cost), charge(l.each, "", cost))
		r.ID, r.Origin, r.Size = id, "https://app.example", "small"
		reservation, err := g.Reserve(t.Context(), r)
		must(t, err)
		return reservation, r
	}
	for _, spend := range []struct {
		id, ip  string
		outcome budget.Outcome
	}{{"kept", "192.0.2.1", budget.Kept}, {"refunded", "192.0.2.1", budget.Refunded}, {"uncertain", "192.0.2.2", budget.Uncertain}, {"overflow", "192.0.2.3", budget.Kept}} {
		reservation, r := reserve(spend.id, spend.ip, 5*one/2)
		must(t, settle(t, reservation, r, spend.outcome))
		step()
	}
	_, refused := reserve("refused", "192.0.2.1", 4*one)
	g.NoteRefusal(refused)
	device := charge(l.devices, "account", one)
	device.Member = 7
	g.mustSpend(device)
	step()
	_, err = g.Grant(t.Context(), new(l.caller.Charge(hasher, []string{"192.0.2.2"}, 3*one)), "")
	must(t, err)
	step()
	g.mustSpend(charge(l.other, "", 4*one))
	step()
	must(t, g.Reset(t.Context(), new(charge(l.other, "", 0))))
	step()
	must(t, g.SetPaused(t.Context(), "other", true))
	step()
	reserve("in flight", "192.0.2.1", one)
	step()
}
