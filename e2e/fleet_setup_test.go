//go:build unix

package e2e

import (
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore/valkeytest"
)

const fleetDoc = "docs/fleet.md"

// fleetPassword has the characters that break a URL or a template.
const fleetPassword = "s3cret/@:?#%41+{env.HOME}&="

// fleetFromDocs starts the server of the docs, and returns their config for it.
func fleetFromDocs(t *testing.T, c *harness.Caddy, upstream string) (*valkeytest.Server, *strings.Replacer) {
	config := strings.Replace(harness.BlockUnder(t, fleetDoc, "conf", "Set-up"), "gateway-password", fleetPassword, 1)
	server := valkeytest.New(t, valkeytest.Redis, config)
	server.User, server.Password = "admin", "admin-password"
	server.Start()
	c.Env = append(c.Env, "VALKEY_PASSWORD="+fleetPassword)
	return server, strings.NewReplacer("10.0.0.5:6379", server.Addr, "\n:8080 {", "\n"+c.URL+" {\nbind 127.0.0.1", "127.0.0.1:8000", upstream,
		shippedLedger(t), c.LedgerPath())
}

// shippedLedger returns where the systemd unit keeps the ledger.
func shippedLedger(t *testing.T) string {
	home := regexp.MustCompile(`XDG_DATA_HOME=(\S+)`).FindStringSubmatch(harness.ReadFile(t, "deploy/caddy-budget.service"))
	return home[1] + "/caddy/budget/ledger.db"
}

func TestTheFleetSetUpInTheDocsRunsAndShowsItsPasswordNowhere(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	server, local := fleetFromDocs(t, c, mirrorAPI(t))
	c.Configure(local.Replace(harness.BlockUnder(t, fleetDoc, "caddyfile", "Set-up")))
	c.Start()
	fleetAwait(t, c)
	wantRoom(t, 50, getting(c, "/"))
	operatorJSON(c, "journal").Want(t, 200, "entries.0.outcome", "kept")
	if logs := c.Logs(`"level":"warn"`, `"logger":"budget"`); len(logs) != 1 || !strings.Contains(logs[0].Msg, "created a new") {
		t.Errorf("the warnings are %v", logs)
	}

	server.Kill()
	shown := []string{c.Admin(http.MethodGet, "/config/", "").Body, c.Admin(http.MethodGet, "/budget/usage", "").Want(t, 503).Body,
		c.Admin(http.MethodGet, "/budget/limits", "").Body, c.Get("/").Body, c.MustRun("adapt", "--config", c.ConfigPath)}
	c.WaitLog("spending requests get 503")
	if err := filepath.WalkDir(c.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path)
			shown = append(shown, string(content))
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	wantNoWords(t, strings.Join(append(shown, c.Output()), "\n"), "s3cret")
}

func TestAPasswordInTheConfigIsWarnedOfAndABadURLStopsTheLoadWithoutIt(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t, "requirepass s3cret")
	site := func(url string) string {
		return harness.Site("budget api {\nceiling 1\n}\nrespond ok", fleetStore(url))
	}
	c := fleetStart(t, 1, site("redis://:{$PASSWORD}@"+server.Addr), "PASSWORD=s3cret", "URL=redis://:s3cret@"+server.Addr)[0]
	c.Get("/").Want(t, 200)
	c.WaitLog("write {env.NAME}")
	for _, url := range []string{"{env.URL}", "redis://:{file." + c.WriteFile("password", "s3cret\n") + "}@" + server.Addr + "/0"} {
		c.Reload(site(url))
		fleetAwait(t, c)
		c.Get("/").Want(t, 429)
	}
	if warnings := c.Logs("write {env.NAME}"); len(warnings) != 1 {
		t.Errorf("%d warnings of a password in the config", len(warnings))
	}

	for url, cause := range map[string]string{
		"{$UNSET}":                                 "environment variable unset",
		"redis://:{$UNSET}@cache":                  "environment variable unset",
		"redis://:{env.UNSET}@cache":               "{env.UNSET}",
		"redis://:s3cret{s3cret}@cache":            "braces",
		"redis://:s3cret/x@cache":                  "percent-encode",
		"cache:6379":                               "redis://",
		"redis://:s3cret@cache?prefx=a":            "prefx",
		"redis://:s3cret@cache?import=/no/such.db": "/no/such.db",
	} {
		err := c.TryReload(site(url))
		if err == nil {
			t.Fatalf("%s loaded", url)
		}
		wantWords(t, err.Error(), cause, "Caddyfile:")
		wantNoWords(t, err.Error(), "s3cret")
	}
	wantNoWords(t, c.Output(), "s3cret")
}

func TestEveryStoreURLInTheDocsLoads(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "VALKEY_PASSWORD="+fleetPassword)
	urls := regexp.MustCompile("\\| `(rediss?://[^`]+)`").FindAllStringSubmatch(harness.ReadFile(t, fleetDoc), -1)
	if len(urls) == 0 {
		t.Fatal("found no URL")
	}
	for _, url := range urls {
		if err := c.Validate(harness.Site("budget api {\nceiling 1\n}", fleetStore(url[1]))); err != nil { // which connects to nothing
			t.Errorf("%s: %v", url[1], err)
		}
	}
}

func TestMovingOverFromAFileAsTheDocsSayRefillsNothing(t *testing.T) {
	t.Parallel()
	site := "budget api {\nlimit address 5 per month {\nby ip\n}\n}\nrespond ok"
	c := harness.New(t)
	_, local := fleetFromDocs(t, c, "")
	c.Configure(harness.Site(site))
	c.Start()
	repeat(t, 3, 200, func(int) harness.Response { return c.Get("/") })

	global := strings.TrimSpace(local.Replace(harness.BlockUnder(t, fleetDoc, "caddyfile", "Moving over from a file")))
	global = global[1 : len(global)-1]
	c.Reload(harness.Site(site, global))
	c.WaitLog("import can be taken out")
	c.Get("/").Want(t, 200)
	c.Restart()
	harness.Eventually(t, "the import to be skipped", func() bool { return len(c.Logs("import can be taken out")) == 2 })
	wantRoom(t, 1, getting(c, "/"))

	c.Reload(harness.Site(site, regexp.MustCompile(`\?import=\S+`).ReplaceAllString(global, "")))
	c.WaitLog("unless it has been imported", c.LedgerPath())
	fleetAwait(t, c)
	wantRoom(t, 0, getting(c, "/"))
}

func TestAFileThatWasUsedAgainIsImportedAgain(t *testing.T) {
	t.Parallel()
	const site = "budget api {\nceiling 40\n}\nrespond ok"
	c := harness.Start(t, harness.Site(site))
	importing := harness.Site(site, fleetStore(valkeytest.Start(t).URL()+"?import="+c.LedgerPath()))
	for imports, next := range []string{importing, harness.Site(site), importing} {
		repeat(t, 10, 200, func(int) harness.Response { return c.Get("/") })
		c.Stop()
		c.Configure(next)
		c.Start()
		harness.Eventually(t, "the import", func() bool { return len(c.Logs("import can be taken out")) > imports/2 })
	}
	wantRoom(t, 10, getting(c, "/"))
}

func TestAReplicaAndASentinelWorkWithTheUsersInTheDocs(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	primary, _ := fleetFromDocs(t, c, "")
	replica, _ := fleetFromDocs(t, c, "")
	host, port, _ := net.SplitHostPort(primary.Addr)
	replica.Do("REPLICAOF", host, port)
	servers := valkeytest.Watch(primary, replica, harness.BlockUnder(t, fleetDoc, "conf", "Replicas and Sentinel"))
	c.Configure(harness.Site("budget api {\nceiling 5\n}\nrespond ok", fleetStore(strings.Replace(servers.URL(), "//", "//gateway:{env.VALKEY_PASSWORD}@", 1))))
	c.Start()
	fleetAwait(t, c)
	repeat(t, 3, 200, func(int) harness.Response { return c.Get("/") })
	servers.CatchUp()
	primary.Kill()
	replica.Await("role:master", "INFO", "replication")
	fleetAwait(t, c)
	wantRoom(t, 2, getting(c, "/"))
}

func TestABackupOfTheServerRestoresAsTheDocsSay(t *testing.T) {
	t.Parallel()
	harness.Program(t, "redis-cli")
	c := harness.New(t, "REDISCLI_AUTH=admin-password")
	server, _ := fleetFromDocs(t, c, "")
	c.Configure(harness.Site("budget api {\nceiling 5\n}\nrespond ok", fleetStore("redis://gateway:{env.VALKEY_PASSWORD}@"+server.Addr)))
	c.Start()
	fleetAwait(t, c)
	repeat(t, 3, 200, func(int) harness.Response { return c.Get("/") })
	_, port, _ := net.SplitHostPort(server.Addr)
	run := func(n int) {
		docsRun(t, c, strings.ReplaceAll(harness.Blocks(t, fleetDoc, "sh")[n].Text, "redis-cli", "redis-cli -h 127.0.0.1 -p "+port))
	}
	run(0)

	server.Kill()
	server.Wipe()
	if err := os.Rename(filepath.Join(c.Dir, "dump.rdb"), filepath.Join(server.Dir, "dump.rdb")); err != nil {
		t.Fatal(err)
	}
	server.Start("--appendonly", "no")
	c.WaitLog("set appendonly yes")
	run(1)
	fleetAwait(t, c)
	wantRoom(t, 2, getting(c, "/"))
}

func TestAPrimaryWithoutAReplicaAdmitsNothingWhenSetAsTheDocsSay(t *testing.T) {
	t.Parallel()
	server := valkeytest.Start(t, harness.BlockUnder(t, fleetDoc, "conf", "Failover"))
	c := harness.Start(t, harness.Site("budget api {\nceiling 5\n}\nrespond ok", fleetStore(server.URL())))
	c.Get("/").Want(t, 503)
	c.WaitLog("NOREPLICAS")
	valkeytest.Start(t, "replicaof "+strings.Replace(server.Addr, ":", " ", 1))
	fleetAwait(t, c)
	wantRoom(t, 5, getting(c, "/"))
}
