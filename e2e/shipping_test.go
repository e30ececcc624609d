package e2e

import (
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// shippingClone returns a fresh clone of the last commit, if TEST_SHIPPING asks
// for the test. A build takes minutes until Go's cache is warm.
func shippingClone(t *testing.T, level string) string {
	switch asked := os.Getenv("TEST_SHIPPING"); asked {
	case level, "all":
	case "", "native":
		t.Skipf("runs on request: set TEST_SHIPPING=%s", level)
	default:
		t.Fatalf("TEST_SHIPPING is %q; set native or all", asked)
	}
	clone := t.TempDir()
	shippingRun(t, clone, `git clone -q "file://$1" .`, harness.Root(t))
	return clone
}

func shippingRun(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", append([]string{"-ec", script, "sh"}, args...)...)
	// A static binary cannot have the race detector that the tests may run with.
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOFLAGS=-race=false", "TMPDIR="+t.TempDir())
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out[max(0, len(out)-4000):])
	}
	return string(out)
}

func shippingCommand(t *testing.T, heading string) string {
	return strings.TrimSpace(harness.BlockUnder(t, "docs/building.md", "sh", heading))
}

// shippingMainJob spends an allowance through binary, in a directory of its own.
func shippingMainJob(t *testing.T, binary, example string) {
	const app = "https://app.example"
	pool := harness.NewPool(t)
	c := harness.New(t)
	c.Binary = binary
	c.MustRun("validate", "--adapter", "caddyfile", "--config", example)
	c.Configure(harness.Site(fmt.Sprintf(`
		budget pool {
			api swarm_pool
			allowance %s 3
			allowance unlisted 0
		}
		reverse_proxy %s`, app, pool.Addr)))
	c.Start()
	for range 3 {
		c.Acquire(app, "small").Want(t, 200)
	}
	for _, restart := range []func(){func() {}, c.Restart, c.Crash} {
		restart()
		refusal := c.Acquire(app, "small").Want(t, 429, "detail.code", "DAILY_STAMP_ALLOWANCE_EXHAUSTED", "detail.used", "3")
		if message := refusal.Field("detail.message"); !strings.Contains(message, "today's 3 free small stamps") {
			t.Errorf("the refusal says %q", message)
		}
	}
}

func TestShippingEachDocumentedBuildOfAFreshCloneDoesTheMainJob(t *testing.T) {
	for _, heading := range []string{"From go.mod", "From xcaddy.json", "With xcaddy"} {
		t.Run(heading, func(t *testing.T) {
			clone, installed := shippingClone(t, "native"), t.TempDir()
			shippingRun(t, clone, shippingCommand(t, heading))
			shippingRun(t, installed, `mv "$1/caddy" "$1/Caddyfile.example" .; rm -rf "$1"`, clone)
			shippingMainJob(t, filepath.Join(installed, "caddy"), filepath.Join(installed, "Caddyfile.example"))
		})
	}
}

// shippingUnpack checks an archive, and returns the directory that it holds.
func shippingUnpack(t *testing.T, dist, arch string) string {
	name := "caddy-budget_v0.1.0_linux_" + arch
	if out := shippingRun(t, dist, "LC_ALL=C sha256sum -c SHA256SUMS"); !strings.Contains(out, name+".tar.gz: OK") {
		t.Errorf("the checksums do not cover %s:\n%s", name, out)
	}
	dir := t.TempDir()
	shippingRun(t, dir, `tar xzf "$1/$2.tar.gz"; cd "$2"; test -x caddy
		ls Caddyfile.example CHANGELOG.md LICENSE README.md docs/keys.md deploy/config/Caddyfile`, dist, name)
	binary, err := elf.Open(filepath.Join(dir, name, "caddy"))
	if err != nil {
		t.Fatal(err)
	}
	defer binary.Close()
	if want := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[arch]; binary.Machine != want {
		t.Errorf("the %s binary is for %v", arch, binary.Machine)
	}
	if binary.Section(".interp") != nil || binary.Section(".dynamic") != nil {
		t.Errorf("the %s binary is not static", arch)
	}
	return filepath.Join(dir, name)
}

// shippingRelease makes a release of a fresh clone, and returns its directory.
func shippingRelease(t *testing.T, level string) string {
	clone := shippingClone(t, level)
	harness.Program(t, "goreleaser")
	script := shippingCommand(t, "Make a release")
	if level == "native" {
		script = "export ONLY_ARCH=" + runtime.GOARCH + "\n" + script
	}
	shippingRun(t, clone, "git tag -l | xargs -r git tag -d\n"+script)
	return filepath.Join(clone, "dist")
}

func TestShippingTheRelease(t *testing.T) {
	dist := shippingRelease(t, "native")
	checksums := shippingRun(t, dist, "cat SHA256SUMS")
	t.Run("is reproducible", func(t *testing.T) {
		t.Parallel()
		if again := shippingRun(t, shippingRelease(t, "native"), "cat SHA256SUMS"); again != checksums {
			t.Errorf("two clones gave different files:\n%s\n%s", checksums, again)
		}
	})
	t.Run("has an archive that does the main job", func(t *testing.T) {
		t.Parallel()
		dir := shippingUnpack(t, dist, runtime.GOARCH)
		shippingMainJob(t, filepath.Join(dir, "caddy"), filepath.Join(dir, "Caddyfile.example"))
	})
	deb := "caddy-budget_v0.1.0_linux_" + runtime.GOARCH + ".deb"
	wantWords(t, checksums, deb)
	for name, test := range debTests {
		t.Run("has a package that "+name, func(t *testing.T) {
			t.Parallel()
			test(t, newDebMachine(t, filepath.Join(dist, deb)))
		})
	}
}

func TestShippingAReleaseHasBothArchitectures(t *testing.T) {
	dist := shippingRelease(t, "all")
	shippingUnpack(t, dist, "amd64")
	shippingUnpack(t, dist, "arm64")
}

func TestShippingMacOSAndWindowsCompile(t *testing.T) {
	shippingRun(t, shippingClone(t, "all"), `for target in darwin/arm64 windows/amd64; do
		GOOS=${target%/*} GOARCH=${target#*/} go build -o /dev/null ./cmd/caddy
	done`)
}

func TestTheDefaultConfigOfThePackageAndTheImageRefusesAfterTenRequests(t *testing.T) {
	t.Parallel()
	wantWords(t, harness.ReadFile(t, "deploy/Dockerfile"), "COPY deploy/Caddyfile.default /etc/caddy/Caddyfile")
	c := harness.New(t)
	deployStart(c, harness.ReadFile(t, "deploy/Caddyfile.default"), "GATEWAY_SITE="+c.URL)
	wantRoom(t, 10, getting(c, "/"))
}
