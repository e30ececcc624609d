package e2e

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

const (
	keysPath = "/api/sweep-key"
	// keysPro is the hash of a licence of the account acme.
	keysPro      = "5f2b9c0d41e7a386"
	keysLicenses = `[{"license_hash": "` + keysPro + `", "account": "acme", "tier": "pro"}]`
)

// keysBlock has an hour between keys, so that no test depends on the machine's
// speed. Edits are pairs of old and new text.
func keysBlock(edits ...string) string {
	return strings.NewReplacer(edits...).Replace(`budget_keys /api/sweep-key sweeps {
		signing_key 1 1.pem
		licenses licenses.json
		anonymous community
		upgrade_url https://example.com/pro
		tier community {
			combos 100
			ttl 1h
			every 1h
			daily 5000
		}
		tier pro {
			combos unlimited
			ttl 24h
			devices 3
		}
	}`)
}

// keysSite trusts X-Forwarded-For, so that a test can call from many addresses.
func keysSite(edits ...string) string {
	return harness.Site("log\n"+keysBlock(edits...), "servers {\ntrusted_proxies static 127.0.0.1\n}")
}

type keysServer struct {
	*harness.Caddy
	t *testing.T
	// public holds what keygen printed.
	public []budgetkey.PublicKey
}

// keysInstall returns a Caddy with its files, which is not running yet.
func keysInstall(t *testing.T) *keysServer {
	s := &keysServer{Caddy: harness.New(t), t: t}
	s.keygen(1)
	s.WriteFile("licenses.json", keysLicenses)
	return s
}

func keysStart(t *testing.T, edits ...string) *keysServer {
	s := keysInstall(t)
	s.Configure(keysSite(edits...))
	s.Start()
	return s
}

func (s *keysServer) keygen(version uint8) {
	printed := s.MustRun("budget", "keygen", fmt.Sprint(version, ".pem"))
	s.public = append(s.public, budgetkey.PublicKey{Version: version, Key: strings.TrimSpace(printed)})
}

// ask posts a request for one combo.
func (s *keysServer) ask(device, license string, headers ...string) harness.Response {
	return s.Post(keysPath, fmt.Sprintf(`{"device_hash":%q,"license_hash":%q,"version":"1.4.0","requested_combos":1}`, device, license), headers...)
}

// client returns a client that trusts every key made so far, unless config says otherwise.
func (s *keysServer) client(config budgetkey.Config) *budgetkey.Client {
	config.URL, config.Version = s.URL+keysPath, "1.4.0"
	if config.Timeout == 0 {
		config.Timeout = harness.Patience
	}
	if config.PublicKeys == nil {
		config.PublicKeys = s.public
	}
	client, err := budgetkey.New(config)
	if err != nil {
		s.t.Fatal(err)
	}
	return client
}

func (s *keysServer) wantIssued(tier string, keys, combos float64) {
	s.t.Helper()
	m := s.Metrics()
	got := []float64{m.Sum("caddy_budget_keys_issued_total", "tier="+tier), m.Sum("caddy_budget_combos_issued_total", "tier="+tier)}
	if want := []float64{keys, combos}; !slices.Equal(got, want) {
		s.t.Errorf("keys and combos issued to %s: %v, want %v", tier, got, want)
	}
}

func keysSpend(t *testing.T, client *budgetkey.Client, n int) {
	t.Helper()
	if err := client.Spend(t.Context(), n); err != nil {
		t.Fatalf("spending %d: %v", n, err)
	}
}

func keysRefused[E error](t *testing.T, client *budgetkey.Client, n int) E {
	t.Helper()
	err := client.Spend(t.Context(), n)
	typed, ok := errors.AsType[E](err)
	if !ok {
		t.Fatalf("spending %d: got %v, want a %T", n, err, typed)
	}
	return typed
}

// keysBuildSweep builds the example program.
func keysBuildSweep(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "sweep")
	cmd := exec.Command("go", "build", "-race=false", "-buildvcs=false", "-o", path, "./examples/sweep")
	cmd.Dir = harness.Root(t)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return path
}

// sweep runs the example program in a new process, and returns all that it prints.
func (s *keysServer) sweep(program string, args ...string) string {
	cmd := exec.Command(program, append([]string{"-url", s.URL + keysPath, "-timeout", harness.Patience.String()}, args...)...)
	cmd.Dir = s.Dir
	out, _ := cmd.CombinedOutput() // a refusal is for the test to judge
	return string(out)
}

func keysHash(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }
