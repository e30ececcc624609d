package e2e

import (
	"crypto/ed25519"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

const keysDoc = "docs/keys.md"

func TestKeysTheExampleRunsAsDocumented(t *testing.T) {
	t.Parallel()
	harness.Program(t, "curl")
	s, program := &keysServer{Caddy: harness.New(t), t: t}, keysBuildSweep(t)
	if err := os.CopyFS(filepath.Join(s.Dir, "examples"), os.DirFS(filepath.Join(harness.Root(t), "examples"))); err != nil {
		t.Fatal(err)
	}
	var printed string
	for _, block := range harness.Blocks(t, keysDoc, "sh")[:2] {
		for line := range strings.Lines(strings.ReplaceAll(block.Text, "127.0.0.1:8080", s.Addr)) {
			switch words := strings.Fields(line); {
			case strings.HasPrefix(line, "./caddy run --config"):
				s.ConfigPath = words[3]
				s.Start()
			case words[0] == "./caddy":
				s.MustRun(words[1:]...)
			case strings.HasPrefix(line, "go run ./examples/sweep"):
				printed += s.sweep(program, words[3:]...)
			default:
				shippingRun(t, s.Dir, line)
			}
		}
	}
	wantWords(t, printed, "Swept 200 combos", "Swept 200000 combos")
	s.wantIssued("community", 2, 200)
	s.wantIssued("pro", 1, 0)
	wantWords(t, s.sweep(program, "-license", "DEMO-REVOKED"), "Stopped after 0 combos. This licence has been revoked.")
	wantWords(t, s.sweep(program, "-license", "DEMO-REVOKED", "-observe"), "Would have refused 20 combos", "Swept 100 combos")
}

// keysStartDocumented runs the config and the licence file of the docs.
func keysStartDocumented(t *testing.T) *keysServer {
	s := keysInstall(t)
	s.WriteFile("licenses.json", harness.BlockUnder(t, keysDoc, "json", "Licences"))
	config := harness.BlockUnder(t, keysDoc, "caddyfile", "Configuration")
	s.Configure(harness.Site(strings.NewReplacer("/etc/caddy/sweeps-", "", "/etc/caddy/", "").Replace(config)))
	s.Start()
	return s
}

func TestKeysTheDocumentedConfigRequestAndCommandsWork(t *testing.T) {
	t.Parallel()
	s := keysStartDocumented(t)
	s.Post(keysPath, harness.BlockUnder(t, keysDoc, "json", "Asking for a key")).Want(t, 200, "combos", "100", "ttl", "30", "nonce", "Qx7TQ2mWc1")
	s.ask("d1", keysPro).Want(t, 200, "tier", "pro")
	s.ask("d1", "08a3f6d25c9b71e4").Want(t, 403)
	for line := range strings.Lines(harness.BlockUnder(t, keysDoc, "sh", "Operating")) {
		s.MustRun(strings.Fields(line)[1:]...)
	}
	s.Admin("GET", "/budget/usage?budget=sweeps&limit=community_daily", "").Want(t, 200, "counters.0.remaining", "5900")
	s.Admin("GET", "/budget/usage?budget=sweeps&limit=pro_devices", "").Want(t, 200, "counters", "[]")
}

func TestKeysTheTestVectorIsWhatTheServerSigns(t *testing.T) {
	seed := make([]byte, ed25519.SeedSize)
	for i := range seed {
		seed[i] = byte(i)
	}
	private := ed25519.NewKeyFromSeed(seed)
	public := budgetkey.PublicKeyOf(1, private)
	wantWords(t, harness.ReadFile(t, keysDoc), "`"+public.Key+"`")
	vector := harness.BlockUnder(t, keysDoc, "json", "The key")
	key, err := budgetkey.Verify([]byte(vector), []budgetkey.PublicKey{public})
	if err != nil {
		t.Fatal(err)
	}
	signed, err := key.Sign(private)
	members, _, _ := strings.Cut(string(signed), `,"sig"`)
	if err != nil || string(signed) != strings.Join(strings.Fields(vector), "") || members+"}\n" != harness.BlockUnder(t, keysDoc, "text", "The key") {
		t.Errorf("the server would send %s, %v", signed, err)
	}
}

func TestKeysNodeVerifiesAKeyFromTheDocsAlone(t *testing.T) {
	t.Parallel()
	node, s := harness.Program(t, "node"), keysStartDocumented(t)
	key := s.Post(keysPath, `{"device_hash":"<\"d\\&>","version":"1","requested_combos":1,"nonce":"é😀\u2028\u007f\u0001\n/"}`).Want(t, 200).Body
	script := harness.BlockUnder(t, keysDoc, "js", "Verifying it") + `
		const key = JSON.parse(process.argv[2]), publicKey = JSON.parse(process.argv[3]).keys[0].public_key;
		console.log(isSigned(key, publicKey), isSigned({ ...key, combos: 101 }, publicKey));`
	out, err := exec.Command(node, s.WriteFile("verify.js", script), key, s.Get(keysPath).Body).CombinedOutput()
	if err != nil || string(out) != "true false\n" {
		t.Errorf("%s%v", out, err)
	}
}

func TestKeysASigningKeyFromOpenSSLWorks(t *testing.T) {
	t.Parallel()
	harness.Program(t, "openssl")
	s := keysInstall(t)
	shippingRun(t, s.Dir, "openssl pkey -in 1.pem -noout; openssl genpkey -algorithm ed25519 -out 1.pem")
	s.Configure(keysSite())
	s.Start()
	public, err := budgetkey.ParsePublicKeys([]byte(s.Get(keysPath).Body))
	if err != nil || public[0] == s.public[0] {
		t.Fatalf("%v, %v", public, err)
	}
	keysSpend(t, s.client(budgetkey.Config{DeviceHash: "d1", PublicKeys: public}), 1)
}

func TestKeysAPageOnAnotherOriginReadsKeyAndRefusal(t *testing.T) {
	t.Parallel()
	browser, s := harness.Browser(t), keysStart(t)
	page := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!doctype html><p>sweep") }))
	defer page.Close()
	script := fmt.Sprintf(`(async () => {
		const ask = () => fetch(%q, {method: "POST", headers: {"Content-Type": "application/json"},
			body: JSON.stringify({device_hash: "d1", version: "1", requested_combos: 1})});
		const key = await ask(), refusal = await ask();
		return [(await key.json()).combos, (await refusal.json()).code, refusal.headers.has("Retry-After")].join();
	})()`, s.URL+keysPath)
	if err := chromedp.Do(browser, chromedp.Navigate(page.URL)); err != nil {
		t.Fatal(err)
	}
	if seen, err := chromedp.Run(browser, chromedp.Evaluate[string](script, chromedp.EvalAwaitPromise)); err != nil || seen != "100,KEY_RATE_LIMITED,true" {
		t.Errorf("%s, %v", seen, err)
	}
}
