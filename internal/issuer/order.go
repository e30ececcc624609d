package issuer

import (
	"context"
	"crypto/rand"
	"net/http"
	"time"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/license"
)

// Ledger is the part of a budget.Store that an order is charged to.
type Ledger interface {
	Hasher(context.Context) (*budget.Hasher, error)
	Peek(context.Context, *budget.Request, budget.Freshness) error
	Reserve(context.Context, *budget.Request) (budget.Reservation, error)
}

// Order is one request for a key, from its review to its signature.
type Order struct {
	// Request is what Reserve asked of the ledger, and how that was judged.
	Request budget.Request

	issuer     *Issuer
	request    *budgetkey.Request
	keyVersion uint8
	tier       *tier
	account    string
	license    *license.License // nil for a device
	combos     budget.Amount    // what the key is good for
}

// Tier returns the name of the caller's tier.
func (o *Order) Tier() string { return o.tier.Name }

// Combos returns what the key is good for, which may be budget.Unlimited.
func (o *Order) Combos() budget.Amount { return o.combos }

// Daily returns the combos that the account has been issued today, or 0 if they are not counted.
func (o *Order) Daily() budget.Amount { return o.used(o.tier.daily) }

// Devices returns how many devices the account has used, or 0 if they are not counted.
func (o *Order) Devices() budget.Amount { return o.used(o.tier.devices) }

func (o *Order) used(l *budget.Limit) budget.Amount {
	for i := range o.Request.Charges {
		if c := &o.Request.Charges[i]; c.Limit == l {
			return c.Standing.Used
		}
	}
	return 0
}

func (o *Order) requested() budget.Amount { return budget.One.Times(o.request.RequestedCombos) }

// Reserve charges every limit of the tier for a full key, or else for the rest
// of the daily quota if that covers the request. It returns nil if a limit
// refuses.
func (o *Order) Reserve(ctx context.Context, ledger Ledger, ip string) (budget.Reservation, error) {
	if err := o.prepare(ctx, ledger, budget.ByIP.Normalize(ip)); err != nil {
		return nil, err
	}
	o.offer(o.combos)
	if o.issuer.config.Shadow { // no refusal will tell of the rest
		if err := ledger.Peek(ctx, &o.Request, budget.Current); err != nil {
			return nil, err
		}
		if rest := o.rest(); rest >= o.requested() {
			o.offer(rest)
		}
	}
	for {
		reservation, err := ledger.Reserve(ctx, &o.Request)
		if reservation != nil || err != nil {
			return reservation, err
		}
		// Others may take from the rest meanwhile, but each round asks for less.
		// The last asks for just the request, so a refusal is about that.
		rest := max(o.rest(), o.requested())
		if rest >= o.combos {
			return nil, nil
		}
		o.offer(rest)
	}
}

// offer prices the charges for a key of so many combos.
func (o *Order) offer(combos budget.Amount) {
	o.combos = combos
	for i := range o.Request.Charges {
		c := &o.Request.Charges[i]
		if c.Cost = budget.One; c.Limit.Priced {
			c.Cost = combos
		}
	}
}

func (o *Order) prepare(ctx context.Context, ledger Ledger, ip string) error {
	hasher, err := ledger.Hasher(ctx)
	if err != nil {
		return err
	}
	limits := o.tier.limits(o.license != nil)
	r := &o.Request
	r.Budget, r.Size, r.Charges = o.issuer.budget.Name, o.tier.Name, make([]budget.Charge, 0, len(limits))
	account, address := o.tier.keys.Charge(hasher, []string{o.account}, 0), budget.Charge{}
	for _, l := range limits {
		c := account
		if l.Keeps(budget.ByIP) {
			if address.Limit == nil {
				address = l.Charge(hasher, []string{ip}, 0)
			}
			c = address
		}
		c.Limit, c.Amount = l, l.Amount // each value is hashed once, for all its limits
		if l == o.tier.devices {
			c.Member = hasher.Member(o.request.DeviceHash)
			if full, err := o.remembersTooMany(ctx, ledger, c); err != nil {
				return err
			} else if full {
				continue
			}
		}
		r.Charges = append(r.Charges, c)
	}
	return nil
}

// remembersTooMany stops a count of devices that no limit stops, so that
// inventing devices cannot make an account ever slower to judge.
func (o *Order) remembersTooMany(ctx context.Context, ledger Ledger, c budget.Charge) (bool, error) {
	if c.Amount != budget.Unlimited && !c.Limit.Shadow {
		return false, nil
	}
	c.Cost = budget.One
	probe := budget.Request{Budget: o.Request.Budget, Charges: []budget.Charge{c}}
	err := ledger.Peek(ctx, &probe, budget.Current)
	return probe.Charges[0].Standing.Used >= MaxDevices*budget.One, err
}

// rest returns the whole combos that every daily quota still has room for.
func (o *Order) rest() budget.Amount {
	rest := o.combos
	for i := range o.Request.Charges {
		if c := &o.Request.Charges[i]; c.Limit.Priced {
			rest = min(rest, c.Standing.Remaining()/budget.One*budget.One)
		}
	}
	return rest
}

// Keep returns the settlement of a key that was issued, and sets each charge's Final.
func (o *Order) Keep() budget.Settlement {
	for i := range o.Request.Charges {
		o.Request.Charges[i].Final = o.Request.Charges[i].Cost
	}
	return budget.Settlement{Outcome: budget.Kept, Status: http.StatusOK}
}

// Sign returns the order's key, which never outlives its licence.
func (o *Order) Sign(now time.Time) ([]byte, error) {
	life := o.tier.TTL
	if o.license != nil && !o.license.ExpiresAt.IsZero() {
		life = min(life, max(o.license.ExpiresAt.Sub(now).Truncate(time.Second), time.Second))
	}
	key := budgetkey.Key{
		Combos: o.combos.Whole(), DeviceHash: o.request.DeviceHash, ExpiresAt: budgetkey.Timestamp(now.Add(life)),
		KeyVersion: o.keyVersion, Nonce: o.request.Nonce, Tier: o.tier.Name, TTL: int64(life / time.Second),
	}
	if o.combos == budget.Unlimited {
		key.Combos = budgetkey.Unlimited
	}
	if key.Nonce == "" {
		key.Nonce = rand.Text()
	}
	return key.Sign(o.issuer.config.SigningKeys[o.keyVersion])
}
