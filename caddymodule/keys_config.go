package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/issuer"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// KeysConfig defines a budget that is handed out as signed keys.
type KeysConfig struct {
	// The name that the budget's counters are kept under. Required.
	Name string `json:"name"`
	// The keys to sign with. At least one is required.
	SigningKeys []SigningKey `json:"signing_keys"`
	// The path of the licence file, which is read again when it changes.
	Licenses string `json:"licenses,omitempty"`
	// The tier of callers without a licence. Without it, a licence is required.
	Anonymous string `json:"anonymous,omitempty"`
	// Where refusals send callers who need more.
	UpgradeURL string `json:"upgrade_url,omitempty"`
	// Count and report, but issue every key.
	Shadow bool `json:"shadow,omitempty"`
	// The terms on which keys are issued. At least one is required.
	Tiers []*Tier `json:"tiers"`
}

// SigningKey is a file that holds an Ed25519 private key, as PKCS#8 in PEM form.
type SigningKey struct {
	// The number by which clients know the public key.
	Version uint8  `json:"version"`
	File    string `json:"file"`
}

func (k SigningKey) setting() string { return fmt.Sprint("signing_key ", k.Version) }

// Tier is the terms on which some accounts get keys. Its amounts are whole
// numbers, or "unlimited" (also -1).
type Tier struct {
	Name string `json:"name"`
	// What one key is good for. Required.
	Combos *budget.Amount `json:"combos"`
	// How long a key lasts, in whole seconds. Required.
	TTL caddy.Duration `json:"ttl"`
	// The least time between an account's keys. Default: none.
	Every caddy.Duration `json:"every,omitempty"`
	// The combos issued per account per UTC day. Default: unlimited.
	Daily *budget.Amount `json:"daily,omitempty"`
	// How many accounts' worth of every and daily one address gets. Default: 4.
	PerIP *budget.Amount `json:"per_ip,omitempty"`
	// Distinct devices per licensed account within 30 days. Default: not counted.
	Devices *budget.Amount `json:"devices,omitempty"`

	lines policy.Lines
}

// check finds the mistakes that need no file to be read. Sources holds the place
// of each setting, and that of the whole under "budget_keys".
func (c *KeysConfig) check(sources policy.Lines) error {
	fail := func(at string, err error) error {
		return fmt.Errorf("budget_keys %s: %w", c.Name, policy.ErrorAt(cmp.Or(at, sources[keysDirective]), err))
	}
	if err := policy.CheckName("budget", c.Name); err != nil {
		return fail("", err)
	}
	for i, key := range c.SigningKeys {
		switch {
		case slices.ContainsFunc(c.SigningKeys[:i], func(other SigningKey) bool { return other.Version == key.Version }):
			return fail(sources[key.setting()], fmt.Errorf("there are two signing keys of version %d", key.Version))
		case strings.Contains(key.File, "PRIVATE KEY") || strings.HasPrefix(key.File, ed25519Preamble):
			return fail(sources[key.setting()], errors.New("signing_key takes the path of a file, not the key itself"))
		}
	}
	names := c.tierNames()
	for i, t := range c.Tiers {
		if t == nil {
			return fail("", errors.New("a tier is null"))
		}
		keyword, err := t.check()
		if err == nil && slices.ContainsFunc(names[:i], func(name string) bool { return strings.EqualFold(name, t.Name) }) {
			err = errors.New("it is defined twice")
		}
		if err == nil && t.Devices != nil && t.Name == c.Anonymous && c.Licenses == "" {
			keyword, err = "devices", errors.New("devices would have no effect: without a licence, each device is its own account")
		}
		if err != nil {
			return fail(cmp.Or(t.lines[keyword], t.lines["tier"]), fmt.Errorf("tier %s: %w", t.Name, err))
		}
	}
	switch u, err := url.Parse(c.UpgradeURL); {
	case len(c.SigningKeys) == 0:
		return fail("", errors.New("there is no signing_key; make one with: caddy budget keygen <file>"))
	case len(c.Tiers) == 0:
		return fail("", errors.New("there is no tier"))
	case c.Anonymous == "" && c.Licenses == "":
		return fail("", errors.New("nobody could get a key; set anonymous, licenses or both"))
	case c.Anonymous != "" && !slices.Contains(names, c.Anonymous):
		return fail(sources["anonymous"], fmt.Errorf("anonymous: there is no tier %q; the tiers are %s", c.Anonymous, strings.Join(names, ", ")))
	case c.UpgradeURL != "" && (err != nil || !u.IsAbs()):
		return fail(sources["upgrade_url"], fmt.Errorf("upgrade_url %q is not a whole URL, like https://example.com/pro", c.UpgradeURL))
	}
	return nil
}

// ed25519Preamble starts every Ed25519 PKCS#8 key in base64.
const ed25519Preamble = "MC4CAQAwBQYDK2Vw"

func (c *KeysConfig) tierNames() (names []string) {
	for _, t := range c.Tiers {
		if t != nil {
			names = append(names, t.Name)
		}
	}
	return names
}

// check returns a mistake, and the setting that it is in.
func (t *Tier) check() (keyword string, err error) {
	if err := policy.CheckName("tier", t.Name); err != nil {
		return "", err
	}
	for keyword, amount := range map[string]*budget.Amount{"combos": t.Combos, "daily": t.Daily, "per_ip": t.PerIP, "devices": t.Devices} {
		if amount != nil && *amount != budget.Unlimited && *amount%budget.One != 0 {
			return keyword, fmt.Errorf("%s is %s, but must be a whole number or unlimited", keyword, amount)
		}
	}
	terms := t.terms()
	switch {
	case t.Combos == nil:
		return "", errors.New("combos is missing; write: combos <amount>|unlimited")
	case t.TTL == 0:
		return "", errors.New("ttl is missing; write: ttl <duration>")
	case terms.TTL < 0 || terms.TTL%time.Second != 0:
		return "ttl", fmt.Errorf("ttl is %s, but must be whole seconds above 0", terms.TTL)
	case t.Every != 0 && terms.Every < time.Millisecond:
		return "every", fmt.Errorf("every is %s, but must be 1ms or more", terms.Every)
	case terms.PerIP == 0:
		return "per_ip", errors.New("per_ip 0 would refuse every address; write unlimited for no limit")
	case t.PerIP != nil && terms.PerIP != budget.Unlimited && t.Every == 0 && terms.Daily == budget.Unlimited:
		return "per_ip", errors.New("per_ip would have no effect: it multiplies every and daily, and the tier has neither")
	case t.Devices != nil && *t.Devices != budget.Unlimited && t.Devices.Whole() > issuer.MaxDevices:
		return "devices", fmt.Errorf("devices is above the largest, %d; write unlimited for no limit", issuer.MaxDevices)
	}
	return "", nil
}

// terms fills in the defaults.
func (t *Tier) terms() issuer.Tier {
	unlimited, perIP := budget.Unlimited, issuer.DefaultPerIP*budget.One
	return issuer.Tier{
		Name: t.Name, Combos: *cmp.Or(t.Combos, new(budget.Amount)), TTL: time.Duration(t.TTL), Every: time.Duration(t.Every),
		Daily: *cmp.Or(t.Daily, &unlimited), PerIP: *cmp.Or(t.PerIP, &perIP), Devices: t.Devices,
	}
}
