package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestKeysAnOperatorSteersByPlainNames(t *testing.T) {
	t.Parallel()
	s := keysStart(t, "daily 5000", "daily 100\nper_ip 1", "devices 3", "devices 1")
	steer := func(verb, limit, key, more string) {
		t.Helper()
		s.Admin("POST", "/budget/"+verb, fmt.Sprintf(`{"budget":"sweeps","limit":%q,"key":%q%s}`, limit, key, more)).Want(t, 200)
	}
	explain := func(key string) harness.Response {
		return s.Admin("POST", "/budget/explain", fmt.Sprintf(`{"budget":"sweeps","key":%q,"ip":"127.0.0.1"}`, key))
	}
	s.ask("d1", "").Want(t, 200)
	explain("d1").Want(t, 200, "verdict", "refused", "limit", "community_daily")
	explain("acme").Want(t, 200, "verdict", "admitted", "counters.0.limit", "pro_keys") // whatever its address has used

	steer("grant", "community_daily", "d1", `,"amount":30`)
	s.ask("d1", "").Want(t, 402, "limit", "community_ip_daily")
	steer("reset", "community_ip_daily", "127.0.0.1", "")
	s.ask("d1", "").Want(t, 429)
	steer("reset", "community_keys", "d1", "")
	steer("grant", "community_ip_keys", "127.0.0.1", `,"amount":1`)
	s.ask("d1", "").Want(t, 200, "combos", "30")

	s.ask("d1", keysPro).Want(t, 200)
	s.ask("d2", keysPro).Want(t, 403, "code", "DEVICE_LIMIT_REACHED")
	steer("reset", "pro_devices", "acme", "")
	s.Admin("POST", "/budget/pause", `{"budget":"sweeps"}`).Want(t, 200)
	s.ask("d2", keysPro).Want(t, 503, "code", "BUDGET_PAUSED")
	s.Admin("POST", "/budget/resume", `{"budget":"sweeps"}`).Want(t, 200)
	s.ask("d2", keysPro).Want(t, 200)
}

func TestKeysAppearInUsageJournalDashboardAndMetricsWithoutNamingAnyone(t *testing.T) {
	t.Parallel()
	const address = "198.51.100.77"
	device := keysHash("laptop")
	s := keysInstall(t)
	s.Configure(harness.Site("budget_dashboard /dashboard* open\n"+keysBlock(), "servers {\ntrusted_proxies static 127.0.0.1\n}"))
	s.Start()
	from := "X-Forwarded-For: " + address
	s.ask(device+"2", keysPro, from).Want(t, 200)
	s.ask(device, keysPro, from).Want(t, 200)
	s.ask(device, "", from).Want(t, 200)
	s.ask(device, "", from).Want(t, 429)
	s.ask(device, "0123", from).Want(t, 403)

	usage := s.Admin("GET", "/budget/usage?budget=sweeps&limit=community_daily", "").Want(t, 200, "counters.0.used", "100", "counters.0.remaining", "4900")
	journal := s.Admin("GET", "/budget/journal?budget=sweeps", "").Want(t, 200,
		"entries.0.size", "community", "entries.0.cost", "100", "entries.0.outcome", "kept", "entries.2.size", "pro", "entries.3", "")
	dashboard := s.Get("/dashboard").Want(t, 200)
	wantWords(t, dashboard.Body, "community_daily", "pro_devices")
	metrics := s.Metrics()
	for series, want := range map[string]float64{
		`caddy_budget_key_refusals_total{budget="sweeps",reason="key_rate_limited",shadow="false"}`: 1,
		`caddy_budget_key_refusals_total{budget="sweeps",reason="license_rejected",shadow="false"}`: 1,
		`caddy_budget_requests_total{budget="sweeps",outcome="admitted"}`:                           3,
		`caddy_budget_requests_total{budget="sweeps",outcome="refused"}`:                            2,
		`caddy_budget_spent_total{budget="sweeps",limit="community_daily"}`:                         100,
		`caddy_budget_spent_total{budget="sweeps",limit="pro_keys"}`:                                2,
		`caddy_budget_account_combos_sum{budget="sweeps",tier="community"}`:                         100,
		`caddy_budget_account_combos_count{budget="sweeps",tier="pro"}`:                             0,
		`caddy_budget_account_devices_bucket{budget="sweeps",tier="pro",le="1"}`:                    1,
		`caddy_budget_account_devices_bucket{budget="sweeps",tier="pro",le="2"}`:                    2,
	} {
		if got, ok := metrics[series]; !ok || got != want {
			t.Errorf("%s is %v, want %v", series, got, want)
		}
	}

	shown := map[string]string{
		"usage": usage.Body, "journal": journal.Body, "dashboard": dashboard.Body, "metrics": fmt.Sprint(metrics),
		"adapted config": s.MustRun("adapt"), "running config": s.Admin("GET", "/config/", "").Body,
	}
	s.Stop()
	ledger, _ := os.ReadFile(s.LedgerPath())
	pem, _ := os.ReadFile(filepath.Join(s.Dir, "1.pem"))
	wantWords(t, string(ledger), "community_daily")
	shown["ledger"], shown["log"] = string(ledger), s.Output()
	for place, text := range shown {
		for _, secret := range []string{device[:16], keysPro, `"acme"`, address, strings.Split(string(pem), "\n")[1][24:]} {
			if strings.Contains(text, secret) {
				t.Errorf("the %s holds %s", place, secret)
			}
		}
	}
}

func TestKeysARolloutObservesThenAnnouncesThenEnforces(t *testing.T) {
	t.Parallel()
	s := keysStart(t, "anonymous", "shadow\nanonymous")
	var notices []error
	observer := s.client(budgetkey.Config{DeviceHash: "d1", Observe: func(_ int, err error) { notices = append(notices, err) }})
	for _, n := range []int{100, 100, 500} {
		keysSpend(t, observer, n)
	}
	if spared := s.Metrics().Sum("caddy_budget_key_refusals_total", "shadow=true"); spared != 2 || notices != nil {
		t.Errorf("the shadow spared %v requests, and the observer saw %v", spared, notices)
	}
	s.WaitLog(`"client_version":"1.4.0"`, `"budget_outcome":"shadow_refused"`)

	s.Reload(keysSite())
	keysSpend(t, observer, 100)
	wantWords(t, fmt.Sprint(notices), "Try again in")
	_ = keysRefused[*budgetkey.RateLimitedError](t, s.client(budgetkey.Config{DeviceHash: "d1"}), 1)
}

func TestKeysAreNotIssuedWithoutALedgerExceptInShadow(t *testing.T) {
	t.Parallel()
	s := keysInstall(t)
	s.WriteFile("empty.db", "")
	s.Configure(harness.Site(keysBlock(), "budget {\nstore bolt empty.db\n}"))
	s.Start()
	s.ask("d1", "").Want(t, 503, "code", "BUDGET_UNAVAILABLE")
	s.Get(keysPath).Want(t, 200)
	s.Reload(harness.Site(keysBlock("anonymous", "shadow\nanonymous"), "budget {\nstore bolt empty.db\n}"))
	s.ask("d1", "").Want(t, 200, "combos", "100")
}

func TestKeysTwoSitesOfOneNameShareTheirCounters(t *testing.T) {
	t.Parallel()
	s := keysInstall(t)
	s.Configure(harness.Site(keysBlock(keysPath, "/v2/key") + "\n" + keysBlock()))
	s.Start()
	s.Post("/v2/key", `{"device_hash":"d1","version":"2","requested_combos":1}`).Want(t, 200)
	s.ask("d1", "").Want(t, 429)
}

func TestKeysConfigMistakesStopTheLoadWithLineAndCause(t *testing.T) {
	t.Parallel()
	s := keysInstall(t)
	s.WriteFile("bad.pem", "not a key")
	s.WriteFile("bad.json", strings.Replace(keysLicenses, `"pro"`, `"gold"`, 1))
	pem, _ := os.ReadFile(filepath.Join(s.Dir, "1.pem"))
	secret := strings.Split(string(pem), "\n")[1]
	// The line to blame ends in "#".
	for _, c := range [][]string{
		{"no such file", "1.pem", "missing.pem #"},
		{"not a PEM file", "1.pem", "bad.pem #"},
		{"not the key itself", "1.pem", secret + " #"},
		{"from 0 to 255", "1 1.pem", "256 1.pem #"},
		{"two signing keys of version 1", "1.pem", "1.pem\nsigning_key 1 bad.pem #"},
		{"there is no signing_key", "sweeps {", "sweeps { #", "signing_key 1 1.pem", ""},
		{"no such file", "licenses.json", "missing.json #"},
		{"bad.json: line 1: tier", "licenses.json", "bad.json #"},
		{"environment variable", "licenses.json", "{$UNSET} #"},
		{"nobody could get a key", "sweeps {", "sweeps { #", "licenses licenses.json", "", "anonymous community", ""},
		{"the tiers are community, pro", "anonymous community", "anonymous free #"},
		{"not a whole URL", "https://example.com/pro", "example.com #"},
		{"defined twice", "tier pro {", "tier Community { #"},
		{"both have a limit named community_ip_keys", "sweeps {", "sweeps { #", "tier pro", "tier community_ip", "licenses licenses.json", ""},
		{"combos is missing", "tier pro {", "tier pro { #", "combos unlimited", ""},
		{"ttl is missing", "tier pro {", "tier pro { #", "ttl 24h", ""},
		{"whole number", "combos 100", "combos 1.5 #"},
		{"whole seconds", "ttl 1h", "ttl 1500ms #"},
		{"not a duration", "every 1h", "every 5 #"},
		{"per_ip 0 would refuse", "daily 5000", "per_ip 0 #"},
		{"per_ip would have no effect", "devices 3", "per_ip 2 #"},
		{"devices would have no effect", "daily 5000", "devices 2 #", "licenses licenses.json", ""},
		{"above the largest", "devices 3", "devices 1001 #"},
		{"the settings are combos, daily", "daily 5000", "weekly 5000 #"},
	} {
		config := keysSite(c[1:]...)
		before, _, _ := strings.Cut(config, " #\n")
		err := fmt.Sprint(s.Validate(config))
		wantWords(t, err, c[0], fmt.Sprintf("Caddyfile:%d", 1+strings.Count(before, "\n")))
		if strings.Contains(err, secret) {
			t.Errorf("the private key is in: %s", err)
		}
	}
}

func TestKeysTheAdaptedJSONServesAndIsChecked(t *testing.T) {
	t.Parallel()
	s := keysInstall(t)
	s.Configure(keysSite())
	adapted := s.MustRun("adapt")
	s.Configure(strings.Replace(adapted, `"combos":100,`, "", 1))
	wantWords(t, fmt.Sprint(s.TryStart()), "combos is missing")
	s.Configure(adapted)
	s.Start()
	s.ask("d1", keysPro).Want(t, 200, "combos", "-1")
	s.ask("d1", "").Want(t, 200, "combos", "100", "ttl", "3600")
	s.ask("d1", "").Want(t, 429)
}
