//go:build unix

package valkeystore

import (
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

func TestAServerThatWouldHandOutFreshBudgetsIsRefusedUntilItIsFixed(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ setting, wrong, right, acl string }{
		{"maxmemory-policy", "allkeys-lru", "noeviction", "+info"},
		{"maxmemory-policy", "volatile-ttl", "noeviction", "-info"},
		{"appendonly", "no", "yes", "+info"},
	} {
		t.Run(test.wrong, func(t *testing.T) {
			t.Parallel()
			server, l := valkeytest.Start(t, test.setting+" "+test.wrong), hourly("n", 10*one)
			server.Do("ACL", "SETUSER", "default", test.acl)
			remedy := "set " + test.setting + " " + test.right
			g := open(t, server.URL(), Options{}, l)
			g.wantUnavailable(l, remedy)
			g.waitLog(remedy)
			if keys := server.Keys(); len(keys) > 0 {
				t.Errorf("it was given %q", keys)
			}
			server.Do("CONFIG", "SET", test.setting, test.right)
			g.mustSpend(charge(l, "", one))

			g.logs.TakeAll()
			server.Do("CONFIG", "SET", test.setting, test.wrong)
			g.waitLog(remedy)
			g.wantUnavailable(l, remedy)
		})
	}
}

func TestAServerThatRestartsWithoutItsLogAdmitsNothing(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t, "appendonly no"), hourly("n", 10*one)
	server.Do("CONFIG", "SET", "appendonly", "yes") // but not in its file
	g := open(t, server.URL(), Options{}, l)
	g.mustSpend(charge(l, "", 10*one))
	server.Kill()
	server.Start()
	g.wantUnavailable(l, "set appendonly yes")
}

func TestAServerThatIsUsableButNotIdealGetsAWarning(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ config, query, warning string }{
		{"appendfsync everysec", "", "set appendfsync always"},
		{"appendonly no", "?require_aof=false", "require_aof=false allows"},
		{"appendfsync everysec\nuser default on nopass ~* &* +@all -config", "", "appendfsync cannot be checked"},
		{"user default on nopass ~* &* +@all -info -config", "", "does not show its settings"},
	} {
		l := hourly("n", 10*one)
		g := open(t, valkeytest.Start(t, test.config).URL()+test.query, Options{}, l)
		g.mustSpend(charge(l, "", one))
		g.waitLog(test.warning)
	}
}

func TestALedgerOfANewerFormatIsRefusedByName(t *testing.T) {
	t.Parallel()
	server, l := valkeytest.Start(t), hourly("n", 10*one)
	server.Do("HSET", DefaultPrefix+":ledger", fieldFormat, "3", fieldSecret, "x")
	open(t, server.URL(), Options{}, l).wantUnavailable(l, `has format "3"`)
}

func TestASentinelWithoutAMasterSetIsNamedAsSuch(t *testing.T) {
	t.Parallel()
	l := hourly("n", 10*one)
	open(t, valkeytest.Replicate(t).Sentinel.URL(), Options{}, l).wantUnavailable(l, "add ?master_set=")
}

func TestASentinelAndItsPrimaryEachGetTheirOwnPassword(t *testing.T) {
	t.Parallel()
	servers, l := valkeytest.Replicate(t), hourly("n", 10*one)
	servers.Primary.Do(strings.Fields("ACL SETUSER gateway on >first ~caddy-budget:* +@all -@dangerous +info +role")...)
	servers.Sentinel.Do("ACL", "SETUSER", "default", ">second")
	url := strings.Replace(servers.URL(), "//", "//gateway:first@", 1)
	open(t, url, Options{}, l).wantUnavailable(l, "NOAUTH")
	open(t, url+"&sentinel_password=second", Options{}, l).mustSpend(charge(l, "", one))
}

func TestAPasswordIsUsedAndNeverShown(t *testing.T) {
	t.Parallel()
	l := hourly("n", 10*one)
	server := valkeytest.Start(t, "requirepass right-s3cret", "user gateway on >own-s3cret ~caddy-budget:* +@all -@dangerous +info")
	open(t, "redis://:right-s3cret@"+server.Addr+"/3", Options{}, l).mustSpend(charge(l, "", one))
	open(t, "redis://gateway:own-s3cret@"+server.Addr, Options{}, l).mustSpend(charge(l, "", one))
	open(t, server.URL(), Options{}, l).wantUnavailable(l, "NOAUTH")

	// This one quotes the commands that it does not know.
	quoting := valkeytest.Start(t, `rename-command AUTH ""`)
	for _, addr := range []string{server.Addr, quoting.Addr, harness.Addr(t)} {
		g := open(t, "redis://:wrong-s3cret@"+addr+"?master_set=x&sentinel_password=wrong-s3cret", Options{}, l)
		h := open(t, "redis://nobody:wrong-s3cret@"+addr, Options{}, l)
		for _, g := range []gateway{g, h} {
			_, err := g.Hasher(t.Context())
			if g.waitLog("cannot be used"); err == nil || strings.Contains(g.logText()+err.Error(), "s3cret") {
				t.Errorf("the error is %v, and the log:\n%s", err, g.logText())
			}
		}
	}
}

func TestTLSVerifiesTheServer(t *testing.T) {
	t.Parallel()
	donor := httptest.NewTLSServer(nil) // for its certificate, which names 127.0.0.1
	donor.Close()
	key, err := x509.MarshalPKCS8PrivateKey(donor.TLS.Certificates[0].PrivateKey)
	must(t, err)
	certPath, keyPath := filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	must(t, os.WriteFile(certPath, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: donor.Certificate().Raw}), 0o600))
	must(t, os.WriteFile(keyPath, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	addr, l := harness.Addr(t), hourly("n", 10*one)
	_, port, _ := net.SplitHostPort(addr)
	valkeytest.Start(t, "tls-port "+port, "tls-cert-file "+certPath, "tls-key-file "+keyPath, "tls-auth-clients no")

	open(t, "rediss://"+addr+"?ca_file="+certPath, Options{}, l).mustSpend(charge(l, "", one))
	open(t, "rediss://"+addr, Options{}, l).wantUnavailable(l, "unknown authority")
}
