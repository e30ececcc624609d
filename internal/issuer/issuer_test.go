package issuer

import (
	"cmp"
	"crypto/ed25519"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
	"github.com/caddy-budget/caddy-budget/internal/license"
)

const (
	day       = 24 * time.Hour
	unlimited = budget.Unlimited
	licences  = `[
		{"license_hash": "a1", "account": "acme", "tier": "pro"},
		{"license_hash": "a2", "account": "acme", "tier": "pro", "expires_at": "2027-01-03T13:00:00Z"},
		{"license_hash": "c1", "account": "d1", "tier": "community"}]`
)

var noon = time.Date(2027, 1, 3, 12, 0, 0, 0, time.UTC)

// desk is an issuer on a real ledger, with a clock that the test moves.
type desk struct {
	*Issuer
	t       *testing.T
	store   *boltstore.Store
	elapsed atomic.Int64
}

// newDesk starts from the tiers of docs/keys.md, with a daily quota of 250.
func newDesk(t *testing.T, edit func(c *Config, community, pro *Tier)) *desk {
	path := filepath.Join(t.TempDir(), "licenses.json")
	if err := os.WriteFile(path, []byte(licences), 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := license.Open(path, []string{"community", "pro"}, nil)
	if err != nil {
		t.Fatal(err)
	}
	config := Config{Name: "sweeps", Anonymous: "community", Licenses: file, SigningKeys: map[uint8]ed25519.PrivateKey{}, Tiers: []Tier{
		{Name: "community", Combos: 100 * budget.One, TTL: 30 * time.Second, Every: 5 * time.Second, Daily: 250 * budget.One, PerIP: 4 * budget.One},
		{Name: "pro", Combos: unlimited, TTL: day, Daily: unlimited, PerIP: 4 * budget.One, Devices: new(3 * budget.One)},
	}}
	for _, version := range []uint8{1, 2, 5} {
		_, config.SigningKeys[version], _ = ed25519.GenerateKey(nil)
	}
	if edit != nil {
		edit(&config, &config.Tiers[0], &config.Tiers[1])
	}
	d := &desk{t: t}
	if d.Issuer, err = New(config); err != nil {
		t.Fatal(err)
	}
	d.store, err = boltstore.Open(filepath.Join(t.TempDir(), "ledger.db"), boltstore.Options{Clock: func() budget.Instant {
		return budget.Instant{Wall: budget.MicrosOf(d.now()), Running: budget.Micros(d.elapsed.Load() / 1000)}
	}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { d.store.Close() })
	d.store.Configure(d.Budget().Limits, budget.DefaultRetain)
	return d
}

func (d *desk) now() time.Time          { return noon.Add(time.Duration(d.elapsed.Load())) }
func (d *desk) wait(span time.Duration) { d.elapsed.Add(int64(span)) }

type caller struct {
	device, licence, ip string
	combos              int64
	versions            []int
}

// ask returns the key, and the refusal that was made or that a shadow spared.
func (d *desk) ask(c caller) (budgetkey.Key, budgetkey.Problem) {
	r := &budgetkey.Request{DeviceHash: cmp.Or(c.device, "d1"), LicenseHash: c.licence, RequestedCombos: cmp.Or(c.combos, 1), KeyVersions: c.versions}
	order, problem := d.Review(r, d.now())
	if order == nil {
		return budgetkey.Key{}, *problem
	}
	reservation, err := order.Reserve(d.t.Context(), d.store, cmp.Or(c.ip, "192.0.2.1"))
	if err != nil {
		d.t.Error(err)
		return budgetkey.Key{}, budgetkey.Problem{}
	}
	if reservation == nil {
		return budgetkey.Key{}, *order.Refusal(order.Request.Refusal())
	}
	if spared := order.Request.ShadowRefusal(); problem == nil && spared != nil {
		problem = order.Refusal(spared)
	}
	signed, err := order.Sign(d.now())
	key, unverified := budgetkey.Verify(signed, d.PublicKeys().Keys)
	if err := cmp.Or(err, unverified, reservation.Settle(d.t.Context(), order.Keep())); err != nil {
		d.t.Error(err)
	}
	return key, *cmp.Or(problem, new(budgetkey.Problem))
}

// want checks the combos of the key, 0 for none, and the code of the refusal.
func (d *desk) want(c caller, combos int64, code budgetkey.Code, phrases ...string) budgetkey.Problem {
	d.t.Helper()
	key, p := d.ask(c)
	if key.Combos != combos || p.Code != code || slices.ContainsFunc(phrases, func(s string) bool { return !strings.Contains(p.Detail, s) }) {
		d.t.Fatalf("%+v got %d combos and %+v; want %d and %q with %q", c, key.Combos, p, combos, code, phrases)
	}
	return p
}

func TestTheNextKeyComesAfterEveryAndRetryAfterIsEnough(t *testing.T) {
	d := newDesk(t, nil)
	d.want(caller{}, 100, "")
	d.wait(5*time.Second - time.Millisecond)
	p := d.want(caller{}, 0, budgetkey.CodeRateLimited, "This device has had the 1 key that the community tier gives per 5s. Try again in 1 second.")
	d.wait(time.Duration(p.RetryAfter) * time.Second)
	d.want(caller{}, 100, "")
}

func TestTheLastKeyOfADayIsTheRestOfTheQuota(t *testing.T) {
	d := newDesk(t, nil)
	for range 2 {
		d.wait(6 * time.Second)
		d.want(caller{}, 100, "")
	}
	d.want(caller{combos: 50}, 0, budgetkey.CodeRateLimited) // the quota would cover it
	d.wait(6 * time.Second)
	d.want(caller{combos: 51}, 0, budgetkey.CodeQuotaExhausted, "50 left of today's 250 combos", "needs 51", "keys issued")
	d.want(caller{combos: 20}, 50, "")
	p := d.want(caller{}, 0, budgetkey.CodeQuotaExhausted, "00:00 UTC, in about 12 hours")
	if p.ResetsAt != "2027-01-04T00:00:00Z" || p.Status != 402 {
		t.Errorf("%+v", p)
	}
	d.wait(time.Duration(p.RetryAfter) * time.Second)
	d.want(caller{}, 100, "")
}

func TestDevicesRacingForAnAddressQuotaGetExactlyAllOfIt(t *testing.T) {
	d := newDesk(t, func(_ *Config, community, _ *Tier) { community.Every, community.PerIP = 0, 3*budget.One })
	var issued atomic.Int64
	var callers sync.WaitGroup
	for i := range 50 {
		callers.Go(func() {
			key, _ := d.ask(caller{device: fmt.Sprint("d", i), ip: fmt.Sprintf("2001:db8::%x", i)})
			issued.Add(key.Combos)
		})
	}
	callers.Wait()
	if issued.Load() != 750 {
		t.Errorf("%d combos were issued to one /64", issued.Load())
	}
	d.want(caller{device: "new", ip: "2001:db8::ffff"}, 0, budgetkey.CodeQuotaExhausted, "Your network address")
	d.want(caller{device: "new", ip: "2001:db8:1::1"}, 100, "")
}

func TestARequestThatNoKeyCouldCoverIsToldTheMost(t *testing.T) {
	for _, c := range []struct {
		combos, daily budget.Amount
		most          int64
	}{{100 * budget.One, unlimited, 100}, {100 * budget.One, 30 * budget.One, 30}, {unlimited, 70 * budget.One, 70}} {
		d := newDesk(t, func(_ *Config, community, _ *Tier) { community.Combos, community.Daily = c.combos, c.daily })
		for _, combos := range []int64{c.most + 1, 1e12 + 1} {
			if p := d.want(caller{combos: combos}, 0, budgetkey.CodeCombosExceedKey); *p.MaxCombos != c.most {
				t.Errorf("asked for %d: max_combos is %d, want %d", combos, *p.MaxCombos, c.most)
			}
		}
		d.want(caller{}, c.most, "")
	}
}

func TestAQuotaOfZeroPromisesNoReset(t *testing.T) {
	d := newDesk(t, func(_ *Config, community, _ *Tier) { community.Daily = 0 })
	if p := d.want(caller{}, 0, budgetkey.CodeQuotaExhausted); p.ResetsAt != "" || p.RetryAfter != 0 {
		t.Errorf("%+v", p)
	}
}

func TestADeviceHoldsItsPlaceForThirtyDaysFromItsLastKey(t *testing.T) {
	d := newDesk(t, nil)
	for _, device := range []string{"d1", "d2", "d3", "d1"} {
		d.want(caller{device: device, licence: "a1"}, -1, "")
	}
	d.want(caller{device: "d4", licence: "a2"}, 0, budgetkey.CodeDeviceLimit, "3 within 30 days", "about 30 days")
	d.wait(20 * day)
	d.want(caller{device: "d1", licence: "a1"}, -1, "")
	d.want(caller{device: "d2", licence: "a1"}, -1, "")
	d.wait(11 * day)
	d.want(caller{device: "d4", licence: "a1"}, -1, "")
	d.want(caller{device: "d3", licence: "a1"}, 0, budgetkey.CodeDeviceLimit)
}

func TestDevicesThatNothingLimitsAreRememberedOnlyUpToABound(t *testing.T) {
	d := newDesk(t, func(_ *Config, _, pro *Tier) { pro.Devices = new(unlimited) })
	for i := range MaxDevices + 5 {
		d.want(caller{device: fmt.Sprint("d", i), licence: "a1"}, -1, "")
	}
	counters, err := d.store.Counters(t.Context(), budget.CounterQuery{Limit: d.Budget().Limit("pro_devices"), Count: 1})
	if err != nil || counters[0].Standing.Used != MaxDevices*budget.One {
		t.Errorf("%+v, %v", counters, err)
	}
}

func TestADeviceCannotSpendTheAccountOfTheSameName(t *testing.T) {
	d := newDesk(t, nil)
	d.want(caller{device: "d1"}, 100, "")
	d.want(caller{device: "d2", licence: "c1"}, 100, "")
	d.want(caller{device: "d3", licence: "c1"}, 0, budgetkey.CodeRateLimited, "Your account")
}

func TestAKeyEndsWithItsLicence(t *testing.T) {
	d := newDesk(t, nil)
	if key, _ := d.ask(caller{licence: "a2"}); key.TTL != 3600 || !time.Time(key.ExpiresAt).Equal(noon.Add(time.Hour)) {
		t.Errorf("%+v", key)
	}
	d.wait(time.Hour)
	d.want(caller{licence: "a2"}, 0, budgetkey.CodeLicenseRejected, "expired on 3 January 2027 at 13:00 UTC")
}

func TestTheHighestKeyVersionThatBothHoldSigns(t *testing.T) {
	d := newDesk(t, nil)
	for want, versions := range map[uint8][]int{1: nil, 2: {2, 1, 3}, 5: {1, 5, 6}} {
		if key, _ := d.ask(caller{licence: "a1", versions: versions}); key.KeyVersion != want {
			t.Errorf("for %v, version %d signed", versions, key.KeyVersion)
		}
	}
	d.want(caller{versions: []int{0, 3}}, 0, budgetkey.CodeKeyVersionRetired)
	d.want(caller{}, 100, "") // that was not charged
}

func TestAShadowIssuesWhatItWouldHaveRefused(t *testing.T) {
	d := newDesk(t, func(c *Config, _, _ *Tier) { c.Shadow = true })
	d.want(caller{}, 100, "")
	d.want(caller{}, 100, budgetkey.CodeRateLimited)
	d.wait(6 * time.Second)
	d.want(caller{combos: 50}, 50, "")
	d.want(caller{}, 100, budgetkey.CodeQuotaExhausted)
	d.want(caller{device: "d2", combos: 500}, 500, budgetkey.CodeCombosExceedKey)
	d.want(caller{device: "d3", licence: "unknown"}, 100, budgetkey.CodeLicenseRejected)

	d = newDesk(t, func(c *Config, _, _ *Tier) { c.Shadow, c.Anonymous = true, "" })
	d.want(caller{device: "d1"}, 100, budgetkey.CodeLicenseRejected)
	d.want(caller{licence: "c1"}, 100, "")
}

func TestANameDrawsOnTheLimitsOfItsOwnTier(t *testing.T) {
	d := newDesk(t, nil)
	const community = "community_keys community_ip_keys community_daily community_ip_daily"
	for name, want := range map[string]string{"acme": "pro_keys pro_devices", "d1": community, "account d1": community} {
		limits, _ := d.Budget().Draws(name)
		var names []string
		for _, l := range limits {
			names = append(names, l.Name)
		}
		if got := strings.Join(names, " "); got != want {
			t.Errorf("%s draws on %s", name, got)
		}
	}
}
