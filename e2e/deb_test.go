package e2e

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// debTests install the package with the real dpkg. TestShippingTheRelease runs them.
var debTests = map[string]func(*testing.T, *debMachine){
	"keeps the count from install to purge": debFromInstallToPurge,
	"replaces a stock Caddy and goes back":  debReplacesStock,
	"takes over from the unit in deploy":    debTakesOverFromUnit,
}

const (
	debUnit     = "/lib/systemd/system/caddy.service"
	debHandUnit = "/etc/systemd/system/caddy-budget.service"
	debBudget   = "budget api {\nlimit daily 3 per day\n}"
	// debInstallStock installs the distribution's own Caddy, in place of any other.
	debInstallStock = `apt-get update -qq
		apt-get install -y -qq --no-install-recommends --allow-downgrades "caddy=$(apt-cache madison caddy | awk 'NR == 1 {print $3}')"`
)

// debMachine is a mount namespace in which changes to /etc, /usr and /var are
// private. No systemd runs in it, so the tests start what a unit would.
type debMachine struct {
	t       *testing.T
	deb     string
	pid     string // of the process that keeps the namespace open
	caddy   *harness.Caddy
	tlsPort int
}

func newDebMachine(t *testing.T, deb string) *debMachine {
	if os.Geteuid() != 0 {
		t.Skip("installing the package needs root")
	}
	harness.Program(t, "dpkg")
	holder := exec.CommandContext(t.Context(), "unshare", "--mount", "sh", "-ec", `
		resolver=$(cat /etc/resolv.conf)
		for dir in etc usr var; do
			mkdir $dir $dir.work
			mount -t overlay -o "lowerdir=/$dir,upperdir=$dir,workdir=$dir.work" overlay /$dir
		done
		mount -t tmpfs tmpfs /run
		rm -f /etc/resolv.conf; echo "$resolver" >/etc/resolv.conf
		echo ready; exec sleep infinity`)
	holder.Dir = t.TempDir()
	harness.DieWithParent(holder)
	output, err := holder.StdoutPipe()
	if err == nil {
		holder.Stderr = holder.Stdout
		err = holder.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = holder.Wait() }) // the test's context has killed it
	if line, _ := bufio.NewReader(output).ReadString('\n'); line != "ready\n" {
		t.Fatalf("cannot make a private /etc, /usr and /var: %s", line)
	}
	m := &debMachine{t: t, deb: deb, pid: strconv.Itoa(holder.Process.Pid), caddy: harness.New(t), tlsPort: harness.Port(t)}
	m.caddy.ConfigPath = "/etc/caddy/Caddyfile"
	return m
}

// run runs a script as root, with no terminal, so that a question from dpkg fails it.
func (m *debMachine) run(script string, args ...string) string {
	m.t.Helper()
	return shippingRun(m.t, "/", `exec env DEBIAN_FRONTEND=noninteractive TMPDIR=/tmp nsenter "$@"`,
		append([]string{"--mount", "--target", m.pid, "sh", "-ec", script, "sh"}, args...)...)
}

func (m *debMachine) install() string {
	m.t.Helper()
	return m.run(`dpkg -i "$1"`, m.deb)
}

// configure writes a Caddyfile with a plain site that has the directives, and an HTTPS site.
func (m *debMachine) configure(directives string) {
	m.t.Helper()
	config := harness.Site(directives+"\nrespond ok", "admin off", "skip_install_trust", "auto_https disable_redirects")
	m.run(`printf %s "$1" >/etc/caddy/Caddyfile`, config+fmt.Sprintf("localhost:%d {\ntls internal\n}\n", m.tlsPort))
}

// start ends the running Caddy with kill -9, and starts the unit's program as
// the unit's user, with the unit's environment.
func (m *debMachine) start(unit string) {
	m.t.Helper()
	setting := func(name string) string {
		return strings.Join(strings.Fields(m.run(`sed -n "s/^$1=//p" "$2"`, name, unit)), " ")
	}
	program, _, _ := strings.Cut(setting("ExecStart"), " ")
	m.caddy.Kill()
	m.caddy.Binary = m.caddy.WriteFile("start", fmt.Sprintf(`#!/bin/sh
		exec nsenter --mount --target %s setpriv --reuid %s --regid %s --init-groups --pdeathsig keep \
			env -u XDG_DATA_HOME -u XDG_CONFIG_HOME HOME=/var/lib/caddy %s %s "$@"`,
		m.pid, setting("User"), setting("Group"), setting("Environment"), program))
	m.run(`chmod +x "$1"`, m.caddy.Binary)
	m.caddy.Start()
}

// certificate returns the serial number of the certificate that the HTTPS site serves.
func (m *debMachine) certificate() (serial string) {
	m.t.Helper()
	harness.Eventually(m.t, "the site has a certificate", func() bool {
		conn, err := tls.Dial("tcp", fmt.Sprintf("127.0.0.1:%d", m.tlsPort), &tls.Config{ServerName: "localhost", InsecureSkipVerify: true})
		if err != nil {
			return false
		}
		defer conn.Close()
		serial = conn.ConnectionState().PeerCertificates[0].SerialNumber.String()
		return true
	})
	return serial
}

func (m *debMachine) wantCertificate(want string) {
	m.t.Helper()
	if got := m.certificate(); got != want {
		m.t.Errorf("the site serves certificate %s, and had %s", got, want)
	}
}

func debFromInstallToPurge(t *testing.T, m *debMachine) {
	m.install()
	m.run(`cmp /etc/caddy/Caddyfile "$1"; systemctl is-enabled caddy; ! systemctl is-enabled caddy-api`, harness.Root(t)+"/deploy/Caddyfile.default")
	// An unknown setting is only a warning, so nothing may be said about the units.
	if out := m.run("systemd-analyze verify caddy.service caddy-api.service"); strings.Contains(out, "caddy") {
		t.Error(out)
	}
	m.configure(debBudget)
	m.start(debUnit)
	wantRoom(t, 3, getting(m.caddy, "/"))
	for _, step := range []string{`dpkg -i "$1"`, `dpkg -r caddy; dpkg -i "$1"`, `dpkg -P caddy; test ! -e /usr/bin/caddy; dpkg -i "$1"`} {
		m.run(step+"; systemctl is-enabled caddy; test -s /var/lib/caddy/budget/ledger.db", m.deb)
		m.start(debUnit)
		m.caddy.Get("/").Want(t, 429)
	}
	m.run(`systemctl disable caddy; dpkg -i "$1"; ! systemctl is-enabled caddy`, m.deb)
}

func debReplacesStock(t *testing.T, m *debMachine) {
	m.run(debInstallStock)
	m.configure("")
	m.start(debUnit)
	certificate, config := m.certificate(), m.run("cat /etc/caddy/Caddyfile")

	m.install()
	if got := m.run("systemctl -q is-enabled caddy; cat /etc/caddy/Caddyfile"); got != config {
		t.Errorf("the Caddyfile is now:\n%s", got)
	}
	if upgrade := m.run("apt-get --simulate dist-upgrade"); strings.Contains(upgrade, "Inst caddy ") {
		t.Errorf("apt would bring the stock package back:\n%s", upgrade)
	}
	m.configure(debBudget)
	m.start(debUnit)
	m.wantCertificate(certificate)
	wantRoom(t, 3, getting(m.caddy, "/"))

	m.configure("")
	m.run(debInstallStock + "\nsystemctl is-enabled caddy; ! caddy list-modules | grep budget")
	m.start(debUnit)
	m.wantCertificate(certificate)

	m.install()
	m.configure(debBudget)
	m.start(debUnit)
	m.caddy.Get("/").Want(t, 429)
}

// The machine also has what an earlier, packaged Caddy left: an older ledger and
// certificate, and the link that enabled its unit.
func debTakesOverFromUnit(t *testing.T, m *debMachine) {
	m.run(`useradd --system caddy; install -d -o caddy /var/lib/caddy /etc/caddy
		dpkg-deb --fsys-tarfile "$1" | tar -xO ./usr/bin/caddy >/usr/local/bin/caddy; chmod 755 /usr/local/bin/caddy
		cp "$2" "$3"; systemctl enable caddy-budget; grep -v XDG_ "$2" >/etc/earlier.service
		ln -s "$4" /etc/systemd/system/multi-user.target.wants/`,
		m.deb, harness.Root(t)+"/deploy/caddy-budget.service", debHandUnit, debUnit)
	m.configure(debBudget)
	m.start("/etc/earlier.service")
	m.certificate()
	m.start(debHandUnit)
	certificate := m.certificate()
	m.caddy.Get("/").Want(t, 200)

	wantWords(t, m.install(), "caddy-budget.service is left as it is", "/usr/local/bin/caddy is another build")
	m.run("test -s /var/lib/caddy/.local/share/caddy/budget.unused/ledger.db; ! systemctl is-enabled caddy")
	if out := m.install(); strings.Contains(out, "unused") {
		t.Errorf("an upgrade moved data again:\n%s", out)
	}
	m.caddy.Get("/").Want(t, 200) // what is spent after the install counts too

	m.start(debUnit)
	m.wantCertificate(certificate)
	wantRoom(t, 1, getting(m.caddy, "/"))
	m.start(debHandUnit)
	m.caddy.Get("/").Want(t, 429)
}
