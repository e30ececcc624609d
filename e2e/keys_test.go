package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestKeysOneKeyCoversFiveSpendsAndTheNextComesAfterFiveSeconds(t *testing.T) {
	t.Parallel()
	s := keysStart(t, "every 1h", "every 5s")
	client := s.client(budgetkey.Config{DeviceHash: "d1"})
	if err := keysRefused[*budgetkey.ExceedsKeyError](t, client, 101); err.MaxCombos != 100 {
		t.Errorf("%+v", err)
	}
	start := time.Now()
	for range 5 {
		keysSpend(t, client, 20)
	}
	s.wantIssued("community", 1, 100)

	err := client.Spend(t.Context(), 100)
	if limited, ok := errors.AsType[*budgetkey.RateLimitedError](err); ok {
		wantWords(t, err.Error(), "Try again in", "https://example.com/pro")
		time.Sleep(limited.RetryAfter)
		err = client.Spend(t.Context(), 100)
	}
	if took := time.Since(start); err != nil || took < 5*time.Second {
		t.Errorf("the second full spend ended after %v with: %v", took, err)
	}
}

func TestKeysOneProKeyCoversEverythingAndCountsNoCombos(t *testing.T) {
	t.Parallel()
	s := keysStart(t)
	client := s.client(budgetkey.Config{DeviceHash: "d1", LicenseHash: keysPro})
	keysSpend(t, client, 200_000)
	for range 200_000 {
		keysSpend(t, client, 1)
	}
	s.wantIssued("pro", 1, 0)
	s.ask("d1", keysPro).Want(t, 200, "combos", "-1", "tier", "pro", "ttl", "86400")
	s.ask("d2", keysPro).Want(t, 200)
	s.ask("d3", keysPro).Want(t, 200)
	s.Crash()
	s.ask("d4", keysPro).Want(t, 403, "code", "DEVICE_LIMIT_REACHED")
	s.ask("d1", keysPro).Want(t, 200)
}

func TestKeysFreshProcessesAndACrashedServerGainNothing(t *testing.T) {
	t.Parallel()
	s, program := keysStart(t), keysBuildSweep(t)
	s.WriteFile("sweep-keys.json", s.Get(keysPath).Want(t, 200).Body)
	var swept atomic.Int64
	run := func() {
		if out := s.sweep(program, "-wait=false"); strings.HasPrefix(out, "Swept 100 combos") {
			swept.Add(1)
		} else {
			wantWords(t, out, "Stopped after 0 combos. This device has had the 1 key")
		}
	}
	var processes sync.WaitGroup
	for range 50 {
		processes.Go(run)
	}
	processes.Wait()
	for _, between := range []func(){func() {}, s.Crash, s.Restart, func() { s.Reload(keysSite()) }} {
		between()
		run()
	}
	if swept.Load() != 1 {
		t.Errorf("%d processes got a key", swept.Load())
	}
}

func TestKeysTheDailyQuotaEndsIn402WithTheResetTime(t *testing.T) {
	t.Parallel()
	s := keysStart(t, "every 1h", "", "daily 5000", "daily 250")
	for _, combos := range []string{"100", "100", "50"} {
		s.ask("d1", "").Want(t, 200, "combos", combos)
		s.Crash()
	}
	midnight := time.Now().UTC().Truncate(24 * time.Hour).Add(24 * time.Hour)
	r := s.ask("d1", "").Want(t, 402, "code", "KEY_QUOTA_EXHAUSTED", "resets_at", midnight.Format(time.RFC3339))
	wantWords(t, r.Field("detail"), "today's 250 combos", "keys issued", "00:00 UTC")
	if r.Header.Get("Content-Type") != "application/problem+json" || r.Header.Get("Retry-After") != r.Field("retry_after") {
		t.Errorf("%v", r.Header)
	}
	if err := keysRefused[*budgetkey.QuotaExhaustedError](t, s.client(budgetkey.Config{DeviceHash: "d1"}), 1); !err.ResetsAt.Equal(midnight) {
		t.Errorf("%+v", err)
	}
}

func TestKeysRotatingDevicesFromOneAddressIsCapped(t *testing.T) {
	t.Parallel()
	s := keysStart(t)
	statuses := harness.Parallel(50, func(i int) harness.Response {
		return s.ask(fmt.Sprint("d", i), "", fmt.Sprintf("X-Forwarded-For: 2001:db8::%x", i+1))
	})
	if statuses[200] != 4 || statuses[429] != 46 {
		t.Errorf("one /64 got %v", statuses)
	}
	r := s.ask("new", "", "X-Forwarded-For: 2001:db8::ffff").Want(t, 429, "code", "KEY_RATE_LIMITED", "limit", "community_ip_keys")
	wantWords(t, r.Field("detail"), "Your network address")
	s.ask("new", "", "X-Forwarded-For: 192.0.2.1").Want(t, 200) // the refusal did not charge the device
}

// keysTamperer changes requests and answers on their way, as a user's own proxy could.
type keysTamperer struct{ request, answer func(string) string }

func (k keysTamperer) RoundTrip(r *http.Request) (*http.Response, error) {
	body, _ := io.ReadAll(r.Body)
	response := harness.Send(r.Context(), r.Method, r.URL.String(), k.request(string(body)))
	return &http.Response{StatusCode: response.Status, Body: io.NopCloser(bytes.NewBufferString(k.answer(response.Body)))}, response.Err
}

func TestKeysThatAreEditedBorrowedOrReplayedAreRejected(t *testing.T) {
	t.Parallel()
	s := keysInstall(t)
	s.keygen(2)
	s.Configure(keysSite("every 1h", "", "1.pem", "1.pem\nsigning_key 2 2.pem"))
	s.Start()
	same, earlier := strings.NewReplacer().Replace, s.ask("mine", "").Want(t, 200).Body
	for cause, tamperer := range map[string]keysTamperer{
		"its signature is wrong": {same, strings.NewReplacer(`"combos":100`, `"combos":-1`).Replace},
		"another device":         {strings.NewReplacer(`"mine"`, `"other"`).Replace, same},
		"another request":        {same, func(string) string { return earlier }},
		"key version 2":          {strings.NewReplacer("[1]", "[2]").Replace, same},
	} {
		client := s.client(budgetkey.Config{DeviceHash: "mine", PublicKeys: s.public[:1], HTTPClient: &http.Client{Transport: tamperer}})
		if err := client.Spend(t.Context(), 1); !errors.Is(err, budgetkey.ErrInvalidKey) || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
	}
}

func TestKeysARotationBreaksNoClientUntilTheOldKeyIsRemoved(t *testing.T) {
	t.Parallel()
	s := keysStart(t, "every 1h", "")
	older := s.client(budgetkey.Config{DeviceHash: "d1"})
	s.keygen(2)
	both := s.client(budgetkey.Config{DeviceHash: "d2"})
	newer := s.client(budgetkey.Config{DeviceHash: "d3", PublicKeys: s.public[1:]})
	keysSpend(t, older, 100)
	keysSpend(t, both, 100)

	s.Reload(keysSite("every 1h", "", "1.pem", "1.pem\nsigning_key 2 2.pem"))
	s.Get(keysPath).Want(t, 200, "keys.0.public_key", s.public[0].Key, "keys.1.key_version", "2", "keys.1.public_key", s.public[1].Key)
	s.ask("d4", "").Want(t, 200, "key_version", "1")
	for _, client := range []*budgetkey.Client{older, both, newer} {
		keysSpend(t, client, 100)
	}

	s.Reload(keysSite("every 1h", "", "1 1.pem", "2 2.pem"))
	keysSpend(t, both, 100)
	keysSpend(t, newer, 100)
	if err := keysRefused[*budgetkey.RejectedError](t, older, 100); err.Code != budgetkey.CodeKeyVersionRetired {
		t.Errorf("%+v", err)
	}
}

func TestKeysAnExpiredKeyIsRenewedUnnoticed(t *testing.T) {
	t.Parallel()
	s := keysStart(t, "every 1h", "", "ttl 1h", "ttl 4s")
	client := s.client(budgetkey.Config{DeviceHash: "d1"})
	keysSpend(t, client, 1)
	time.Sleep(4 * time.Second)
	keysSpend(t, client, 1)
	s.wantIssued("community", 2, 200)
}

func TestKeysAServerThatHangsOrIsDownIsOffline(t *testing.T) {
	t.Parallel()
	s := keysStart(t)
	client := s.client(budgetkey.Config{DeviceHash: "d1", Timeout: budgetkey.DefaultTimeout})
	if err := syscall.Kill(s.PID(), syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	wantWords(t, keysRefused[*budgetkey.OfflineError](t, client, 1).Error(), "within 500ms", "try again")
	s.Kill()
	wantWords(t, keysRefused[*budgetkey.OfflineError](t, client, 1).Error(), "Check the network")
}

func TestKeysBadLicencesAreRefusedAndARevocationNeedsNoReload(t *testing.T) {
	t.Parallel()
	s := keysStart(t, "anonymous community", "")
	rejected := func(license, cause string) {
		t.Helper()
		wantWords(t, s.ask("d1", license).Want(t, 403, "code", "LICENSE_REJECTED").Field("detail"), cause)
	}
	licensesOK := func() float64 { return s.Metrics().Sum("caddy_budget_licenses_ok", "budget=sweeps") }
	rejected("", "needs a licence")
	rejected("0123", "not known")
	s.ask("d1", strings.ToUpper(keysPro)).Want(t, 200, "tier", "pro")

	s.WriteFile("licenses.json", "[\n{broken")
	s.ask("d1", keysPro).Want(t, 200)
	if log := s.WaitLog("licence file is broken", "line 2"); log.Level != "error" || licensesOK() != 0 {
		t.Errorf("%v, and the gauge is %v", log, licensesOK())
	}
	s.WriteFile("licenses.json", strings.Replace(keysLicenses, "}", `, "revoked": true}`, 1))
	rejected(keysPro, "revoked")
	s.WriteFile("licenses.json", strings.Replace(keysLicenses, "}", `, "expires_at": "2020-02-29T12:00:00Z"}`, 1))
	rejected(keysPro, "expired on 29 February 2020")
	if licensesOK() != 1 {
		t.Error("the gauge has not recovered")
	}
}

func TestKeysUnreadableRequestsAreRefusedAndChargeNothing(t *testing.T) {
	t.Parallel()
	s := keysStart(t)
	for cause, r := range map[string]harness.Response{
		"400 empty":                  s.Post(keysPath, ""),
		"400 device_hash is missing": s.Post(keysPath, "{}"),
		"400 compressed":             s.ask("d1", "", "Content-Encoding: gzip"),
		"413 larger than 16 KiB":     s.ask(strings.Repeat("d", 20_000), ""),
		"405 POST":                   s.Send("PUT", keysPath, "{}"),
	} {
		status, phrase, _ := strings.Cut(cause, " ")
		if r.Field("status") != status || r.Field("code") != "REQUEST_UNREADABLE" || !strings.Contains(r.Field("detail"), phrase) {
			t.Errorf("want %s, got %v", cause, r)
		}
	}
	const nonce = `</script>{env.HOME}"`
	s.Post(keysPath, fmt.Sprintf("\uFEFF"+`{"device_hash":"d1","version":1,"requested_combos":"20.0","nonce":%q}`, nonce)).Want(t, 200, "nonce", nonce)
}
