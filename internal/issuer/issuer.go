// Package issuer decides who gets a budget key, and signs it. Its tiers are
// limits of the budget package. It knows nothing of Caddy.
package issuer

import (
	"crypto/ed25519"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/license"
)

// A tier keeps its usual kind of account under its plain name: devices in the
// anonymous tier, licensed accounts in the others. The other kind has a prefix.
// A device hash has no space and an account no NUL, so neither can pass for the other.
const (
	accountPrefix = "account "
	devicePrefix  = "device\x00"
)

// Config is what an Issuer is made from.
type Config struct {
	Name string
	// SigningKeys and Tiers are not empty.
	SigningKeys map[uint8]ed25519.PrivateKey
	Tiers       []Tier
	// Anonymous names the tier of callers without a licence, if they are served.
	Anonymous string
	// Licenses is nil if there are none.
	Licenses   *license.File
	UpgradeURL string
	Shadow     bool
}

// Issuer answers requests for keys. It is safe for concurrent use.
type Issuer struct {
	config   Config
	budget   *budget.Budget
	tiers    map[string]*tier
	versions []uint8 // rising
}

// New returns an issuer for a config whose Anonymous, if set, is among its Tiers.
func New(config Config) (*Issuer, error) {
	is := &Issuer{
		config:   config,
		budget:   &budget.Budget{Name: config.Name, Shadow: config.Shadow},
		tiers:    map[string]*tier{},
		versions: slices.Sorted(maps.Keys(config.SigningKeys)),
	}
	is.budget.Draws = is.draws
	for _, t := range config.Tiers {
		is.tiers[t.Name] = newTier(is.budget, t)
	}
	for _, l := range is.budget.Limits {
		if is.budget.Limit(l.Name) != l {
			return nil, fmt.Errorf("two tiers would both have a limit named %s; rename one", l.Name)
		}
	}
	return is, nil
}

// Budget returns the limits of all tiers.
func (is *Issuer) Budget() *budget.Budget { return is.budget }

// PublicKeys lists the signing keys, by rising version.
func (is *Issuer) PublicKeys() (list budgetkey.KeyList) {
	for _, version := range is.versions {
		list.Keys = append(list.Keys, budgetkey.PublicKeyOf(version, is.config.SigningKeys[version]))
	}
	return list
}

// Review makes the checks that need no ledger. It returns a refusal, or an
// order to charge. In shadow it may return both.
func (is *Issuer) Review(r *budgetkey.Request, now time.Time) (*Order, *budgetkey.Problem) {
	version, held := is.keyVersion(r.KeyVersions)
	if !held {
		return nil, newProblem(http.StatusBadRequest, budgetkey.CodeKeyVersionRetired,
			"This version of the program can verify none of the keys that the server signs with. Update the program.")
	}
	o := &Order{issuer: is, request: r, keyVersion: version}
	problem := is.identify(o, now)
	if problem == nil && o.requested() > o.tier.Combos {
		problem = o.exceeds()
	}
	if problem != nil && !is.config.Shadow {
		return nil, problem
	}
	if o.combos = o.tier.Combos; o.combos == budget.Unlimited {
		o.combos = o.tier.Daily // a quota cannot be charged for an unlimited key
	}
	o.combos = max(o.combos, o.requested()) // a shadow, or a grant, may admit more
	return o, problem
}

func (is *Issuer) keyVersion(known []int) (version uint8, held bool) {
	if len(known) == 0 {
		return is.versions[0], true
	}
	for _, version := range slices.Backward(is.versions) {
		if slices.Contains(known, int(version)) {
			return version, true
		}
	}
	return 0, false
}

func (is *Issuer) licenses(now time.Time) (set license.Set) {
	if is.config.Licenses != nil {
		set, _ = is.config.Licenses.Current(now) // the file reports its own trouble
	}
	return set
}

// identify fills in the order's tier and account. A caller whom it rejects is
// left as a device, for a shadow to serve.
func (is *Issuer) identify(o *Order, now time.Time) *budgetkey.Problem {
	o.tier, o.account = is.tiers[is.config.Anonymous], o.request.DeviceHash
	anonymous := o.tier != nil
	if !anonymous {
		o.tier, o.account = is.tiers[is.config.Tiers[0].Name], devicePrefix+o.account
	}
	reject := func(sentence string) *budgetkey.Problem {
		return is.upgradable(newProblem(http.StatusForbidden, budgetkey.CodeLicenseRejected, sentence), "Licences are at")
	}
	if o.request.LicenseHash == "" {
		if anonymous {
			return nil
		}
		return reject("This work needs a licence, and none was given. Enter your licence key.")
	}
	l, known := is.licenses(now).Find(o.request.LicenseHash)
	switch {
	case !known:
		return reject("This licence is not known. Check the licence key for typing mistakes.")
	case l.Revoked:
		return reject("This licence has been revoked. Ask its seller why, or use another.")
	case !l.ExpiresAt.IsZero() && !now.Before(l.ExpiresAt):
		return reject("This licence expired on " + l.ExpiresAt.Format("2 January 2006 at 15:04 MST") + ". Renew it to go on.")
	}
	o.tier, o.account, o.license = is.tiers[l.Tier], is.accountOf(l), &l
	return nil
}

func (is *Issuer) accountOf(l license.License) string {
	if l.Tier == is.config.Anonymous {
		return accountPrefix + l.Account
	}
	return l.Account
}

// draws is Budget.Draws: it finds the tiers in which a name is counted.
func (is *Issuer) draws(name string) (limits []*budget.Limit, note string) {
	licensed := map[string]bool{}
	for _, l := range is.licenses(time.Now()) {
		if is.accountOf(l) == name {
			licensed[l.Tier] = true
		}
	}
	for _, t := range is.config.Tiers {
		if licensed[t.Name] {
			limits = append(limits, is.tiers[t.Name].limits(true)...)
		}
	}
	switch anonymous := is.tiers[is.config.Anonymous]; {
	case limits != nil:
		return limits, "The key is a licensed account. A limit on devices is asked for one more device; those that it knows always fit."
	case anonymous != nil:
		return anonymous.limits(false), "No licence has this key for its account, so it is taken as the hash of a device without a licence."
	}
	return nil, "No licence has this key for its account, and a licence is required."
}
