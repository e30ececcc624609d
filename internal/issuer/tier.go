package issuer

import (
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// DefaultPerIP is how many accounts' worth an address gets unless a tier says so.
	DefaultPerIP = 4
	// MaxDevices bounds the devices that are remembered for one account.
	MaxDevices = 1000

	deviceDays = 30
	// byAccount has a licence's account or a device's hash for its value.
	byAccount = budget.ByAccount
)

// Tier is the terms on which some accounts get keys. Its amounts are whole
// numbers, or budget.Unlimited.
type Tier struct {
	Name string
	// Combos is what a key is good for, and TTL for how many whole seconds.
	Combos budget.Amount
	TTL    time.Duration
	// Every is the least time between an account's keys, or 0.
	Every time.Duration
	// Daily is the combos that an account is issued per UTC day.
	Daily budget.Amount
	// PerIP is how many accounts' worth of Every and Daily an address gets.
	PerIP budget.Amount
	// Devices, if set, is how many devices may use one licensed account.
	Devices *budget.Amount
}

// tier is a Tier as limits. Those that it has no use for are nil.
type tier struct {
	Tier
	keys, ipKeys   *budget.Limit // count keys
	daily, ipDaily *budget.Limit // count combos
	devices        *budget.Limit
}

// newTier adds the limits of t to b.
func newTier(b *budget.Budget, t Tier) *tier {
	add := func(name string, amount budget.Amount, unit string, window *budget.Window, by budget.Dimension) *budget.Limit {
		l := &budget.Limit{
			Budget: b.Name, Name: t.Name + "_" + name, Amount: amount, Unit: unit, Window: window,
			By: []budget.Dimension{by}, MaxKeys: budget.DefaultMaxKeys, Priced: unit == "combos", Shadow: b.Shadow,
		}
		b.Limits = append(b.Limits, l)
		return l
	}
	limits, day := &tier{Tier: t}, budget.CalendarWindow(budget.Day, time.UTC)
	shares := t.PerIP != budget.Unlimited

	if t.Every == 0 {
		limits.keys = add("keys", budget.Unlimited, "", day, byAccount)
	} else {
		every := budget.RollingWindow(t.Every)
		limits.keys = add("keys", budget.One, "", every, byAccount)
		if shares {
			limits.ipKeys = add("ip_keys", t.PerIP, "", every, budget.ByIP)
		}
	}
	// An unlimited key has no number of combos, so it is counted only as a key.
	if t.Combos != budget.Unlimited || t.Daily != budget.Unlimited {
		limits.daily = add("daily", t.Daily, "combos", day, byAccount)
	}
	if shares && t.Daily != budget.Unlimited {
		limits.ipDaily = add("ip_daily", min(t.Daily.Times(t.PerIP.Whole()), budget.MaxAmount), "combos", day, budget.ByIP)
	}
	if t.Devices != nil {
		limits.devices = add("devices", *t.Devices, "devices", budget.RollingWindow(deviceDays*24*time.Hour), byAccount)
	}
	return limits
}

// limits returns the limits that a request draws on. Without a licence the
// account is the device, so there are no devices to count.
func (t *tier) limits(licensed bool) []*budget.Limit {
	limits := []*budget.Limit{t.keys, t.ipKeys, t.daily, t.ipDaily, t.devices}
	return slices.DeleteFunc(limits, func(l *budget.Limit) bool { return l == nil || l == t.devices && !licensed })
}
