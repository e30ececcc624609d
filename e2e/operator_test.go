package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// operatorJSON runs a command with --json, and returns its output as if it were a response.
func operatorJSON(c *harness.Caddy, args ...string) harness.Response {
	return harness.Response{Status: 200, Body: c.MustRun(append([]string{"budget", "--json"}, args...)...)}
}

// operatorTable runs a command, and returns its output with single spaces.
func operatorTable(c *harness.Caddy, args ...string) string {
	return strings.Join(strings.Fields(c.MustRun(append([]string{"budget"}, args...)...)), " ")
}

// operatorStory is what each record says about the pool's ceiling.
type operatorStory struct {
	usage, journal, history, metric float64
	refused                         int
	outcomes                        map[string]int
}

func operatorRead(t *testing.T, c *harness.Caddy) operatorStory {
	const name, limit = "pool", "ceiling"
	t.Helper()
	s := operatorStory{outcomes: map[string]int{}, metric: c.Metrics().Sum("caddy_budget_spent_total", "budget="+name, "limit="+limit)}
	type line struct {
		Limit               string
		Used, Amount, Spent float64
		Refused             int
	}
	var all struct {
		Counters, Hours []line
		Entries         []struct {
			Action, Outcome string
			Keys            []line
		}
	}
	operatorJSON(c, "usage", name, limit).Decode(t, &all)
	operatorJSON(c, "journal", name, "--all").Decode(t, &all)
	operatorJSON(c, "history", name).Decode(t, &all)
	s.usage = all.Counters[0].Used
	for _, e := range all.Entries {
		s.outcomes[cmp.Or(e.Outcome, e.Action)]++
		for _, key := range e.Keys {
			if key.Limit == limit && (e.Outcome == "kept" || e.Outcome == "uncertain") {
				s.journal += key.Amount
			}
		}
	}
	for _, h := range all.Hours {
		if h.Limit == limit {
			s.history, s.refused = s.history+h.Spent, s.refused+h.Refused
		}
	}
	return s
}

func (s operatorStory) want(t *testing.T, spent float64) {
	t.Helper()
	if s.usage != spent || s.journal != spent || s.history != spent || s.metric != spent {
		t.Errorf("want %v spent in every record, got %+v", spent, s)
	}
}

func TestEveryRecordTellsTheSameStoryAfterAKill(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance "+appOrigin+" 20\nallowance unlisted 3\nceiling 6")
	c.Acquire("https://stranger.example", "medium").Want(t, 200)
	pool.Behave(harness.Behaviour{Status: 409})
	c.Acquire(appOrigin, "small").Want(t, 409)
	pool.Behave(harness.Behaviour{})
	repeat(t, 4, 200, func(int) harness.Response { return c.Acquire(appOrigin, "small") })
	defer pool.Hold()()
	inFlight := inBackground(acquiring(c, appOrigin, "large"))
	pool.WaitDeliveries(7)
	repeat(t, 3, 429, func(int) harness.Response { return c.Acquire(appOrigin, "small") })
	operatorJSON(c, "journal").Want(t, 200, "entries.0.outcome", "pending")

	c.Crash()
	inFlight()
	awaitSettlements(t, c, 1, "outcome=uncertain") // which is what the alert watches
	for range 2 {                                  // recovery must book the lost request only once
		story := operatorRead(t, c)
		story.want(t, float64(len(pool.Spends())))
		if want := map[string]int{"kept": 5, "refunded": 1, "uncertain": 1}; story.usage != 6 || story.refused != 3 || !maps.Equal(story.outcomes, want) {
			t.Errorf("want 6 used, 3 refused and %v, got %+v", want, story)
		}
		c.Crash()
	}
	journal := operatorJSON(c, "journal").Want(t, 200,
		"entries.0.outcome", "uncertain", "entries.0.size", "large", "entries.5.status", "409",
		"entries.6.origin", "https://stranger.example", "entries.6.keys.0.key", "(unlisted)|medium", "entries.6.cost", "1", "entries.6.status", "200")
	if journal.Field("entries.0.request_id") == "" {
		t.Errorf("the lost request has no id: %v", journal)
	}
	metrics := c.Metrics()
	for series, want := range map[string]float64{
		`caddy_budget_used{budget="pool",key="https://app.example|small",limit="allowance"}`: 4,
		`caddy_budget_max{budget="pool",key="(unlisted)|large",limit="allowance"}`:           3,
		`caddy_budget_keys{budget="pool",limit="allowance"}`:                                 3,
		`caddy_budget_refusing{budget="pool",limit="ceiling"}`:                               1,
		`caddy_budget_store_up`: 1,
	} {
		if metrics[series] != want {
			t.Errorf("%s is %v, want %v", series, metrics[series], want)
		}
	}
}

func TestRecordsAgreeAfterAKillUnderLoad(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "ceiling 1000000")
	underLoad(16, func() { c.Acquire(appOrigin, "small") }, func() {
		pool.WaitDeliveries(500)
		c.Kill()
	})
	c.Start()
	story := operatorRead(t, c)
	story.want(t, max(story.usage, float64(pool.Deliveries())))
}

func TestGrantResetAndPauseActAtOnceAndSurviveAKill(t *testing.T) {
	t.Parallel()
	c, _ := servePool(t, "allowance "+appOrigin+" 2\nallowance unlisted 0")
	acquire := acquiring(c, appOrigin, "small")
	wantRoom(t, 2, acquire)
	for _, then := range []func(){func() {}, c.Crash} {
		wantWords(t, operatorTable(c, "grant", "pool", "allowance", appOrigin+"|small", "3"), "Granted 3")
		then()
		wantRoom(t, 3, acquire)
	}
	for _, then := range []func(){func() {}, c.Crash} {
		wantWords(t, operatorTable(c, "reset", "--budget", "pool", "--limit", "allowance", "--key", appOrigin+"|small"), "Cleared 8")
		then()
		wantRoom(t, 8, acquire)
	}
	for _, then := range []func(){func() {}, c.Crash} {
		c.MustRun("budget", "pause", "pool")
		then()
		c.Acquire(appOrigin, "medium").Want(t, 503, "code", "BUDGET_PAUSED")
		c.Get("/health").Want(t, 200)
		wantWords(t, operatorTable(c, "usage"), "pool is paused")
		if c.Metrics().Sum("caddy_budget_paused", "budget=pool") != 1 {
			t.Error("caddy_budget_paused does not show the pause")
		}
		c.MustRun("budget", "resume", "--all")
		then()
		c.Acquire(appOrigin, "medium").Want(t, 200)
	}
	story := operatorRead(t, c)
	story.want(t, 26)
	if want := map[string]int{"kept": 26, "grant": 2, "reset": 2, "pause": 2, "resume": 2}; !maps.Equal(story.outcomes, want) {
		t.Errorf("the journal has %v, want %v", story.outcomes, want)
	}
}

func TestABackupTakenUnderLoadRestores(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "ceiling 1000000\nlimit caller 1000000 per day {\nby {http.request.header.X-Key}\n}")
	var served atomic.Int64
	var before int64
	underLoad(8, func() {
		if r := c.Acquire(appOrigin, "small", fmt.Sprint("X-Key: ", served.Load())); r.Status != 200 {
			t.Errorf("beside a backup: %v", r)
		}
		served.Add(1)
	}, func() {
		pool.WaitDeliveries(200)
		before = served.Load()
		docsRun(t, c, harness.BlockUnder(t, "docs/operations.md", "sh", "Backup and restore"))
	})
	c.MustRun("budget", "pause", "pool")
	c.Stop()
	docsRun(t, c, harness.BlockUnder(t, "docs/operations.md", "sh", "Restore"), "LEDGER="+c.LedgerPath())
	c.Start()
	story := operatorRead(t, c)
	if story.want(t, max(story.usage, float64(before))); story.outcomes["kept"] > pool.Deliveries() {
		t.Errorf("%d were delivered, but the copy has %+v", pool.Deliveries(), story)
	}
	c.Acquire(appOrigin, "small").Want(t, 200) // the pause came after the backup

	if _, err := c.Run("budget", "backup", c.LedgerPath()); err == nil || !strings.Contains(err.Error(), "exists already") {
		t.Errorf("a backup onto the live ledger: %v", err)
	}
	if info, err := os.Stat(filepath.Join(c.Dir, "ledger-backup.db")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the backup is not private: %v, %v", info, err)
	}
}

func TestABackupThatIsCutShortLeavesNoFile(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	admin := harness.Serve(t, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(make([]byte, 1<<16))
		panic(http.ErrAbortHandler)
	})
	_, err := c.Run("budget", "backup", "copy.db", "--address", admin)
	if files, _ := filepath.Glob(filepath.Join(c.Dir, "copy.db*")); err == nil || len(files) > 0 {
		t.Errorf("got %v, and the files %v", err, files)
	}
}

func TestAdminRoutesBelongToTheRunningConfigAfterAFailedReload(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "ceiling 2")
	wantRoom(t, 2, acquiring(c, appOrigin, "small"))
	// The first fails while it is provisioned, and the second only once it starts.
	rejected := guardedSite("other", "ceiling 50", pool.Addr)
	for i, config := range []string{guardedPool(pool, "ceiling 50\nwatch nobody"), rejected + "http://" + pool.Addr + " {\nrespond taken\n}"} {
		if c.TryReload(config) == nil {
			t.Fatalf("config %d loaded", i)
		}
		operatorJSON(c, "limits").Want(t, 200, "budgets.0.budget", "pool", "budgets.1", "", "limits.1.amount", "2")
		c.Admin("POST", "/budget/grant", `{"budget": "pool", "limit": "ceiling", "amount": 1}`).Want(t, 200, "remaining", "1")
		wantRoom(t, 1, acquiring(c, appOrigin, "small"))
		operatorRead(t, c).want(t, float64(3+i))
	}
	c.Reload(guardedPool(pool, "ceiling 50"))
	c.Admin("GET", "/budget/usage?limit=ceiling", "").Want(t, 200, "counters.0.allowance", "52", "counters.0.used", "4")
	c.Reload(harness.Site("respond ok"))
	wantWords(t, c.Admin("GET", "/budget/limits", "").Want(t, 404).Body, "no budgets")
}

func TestTheOperatorSeesHowALimitChargesButNotWhatItMatches(t *testing.T) {
	t.Parallel()
	const terms = "cost {budget.body.n} 2, settle {budget.response.header.Cost}, match, refund"
	c := harness.Start(t, harness.Site(`budget api {
		limit plain 5 per hour
		limit tokens 9 per hour {
			cost {budget.body.n} 2
			settle {budget.response.header.Cost}
			match header X-Key hunter2
			refund header Receipt *
		}
	}`))
	c.WaitLog("limit in force", "tokens", terms)
	table, explained := operatorTable(c, "limits"), operatorTable(c, "explain", "api")
	wantWords(t, table, "api plain - - 5 hour - - api tokens - - 9 hour - "+terms)
	limits := operatorJSON(c, "limits").Want(t, 200, "limits.0.terms", "", "limits.1.terms.cost.1", "2", "limits.1.terms.match", "true")
	wantWords(t, explained, "Limit tokens applies only to requests that its match passes")
	wantNoWords(t, table+limits.Body+explained, "hunter2", "Limit plain applies")
}

func TestTheOperatorIsToldThatTheLedgerIsDown(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site("budget_dashboard /page open\nbudget api {\nceiling 7\n}"))
	c.Stop()
	replaceFile(t, c.LedgerPath(), []byte("damaged"))
	c.Start()
	wantWords(t, operatorTable(c, "limits"), "api ceiling - - 7 hour", "unavailable")
	c.Admin("GET", "/budget/usage", "").Want(t, 503)
	c.Admin("GET", "/budget/backup", "").Want(t, 503)
	c.Admin("POST", "/budget/pause", `{"budget": "api"}`).Want(t, 503)
	page := c.Get("/page").Want(t, 503)
	wantWords(t, page.Body, "The ledger is unavailable")
	wantNoWords(t, page.Body, c.Dir)
	if up, ok := c.Metrics()["caddy_budget_store_up"]; !ok || up != 0 {
		t.Errorf("caddy_budget_store_up is %v, present: %v", up, ok)
	}
}

func TestCommandsFailWithTheCauseAndTheChoices(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit caller 2 per day {\nby {http.request.header.X-Key}\n}\nceiling 9")
	for command, want := range map[string]string{
		"paws api --json":                    "the commands are",
		"pause":                              "name a budget; the budgets are api",
		"--force pause":                      "unknown flag",
		"pause api pool":                     "too many arguments",
		"usage api calls":                    "the limits are",
		"grant api caller 5":                 "a key of limit caller has the form",
		"grant api caller 5 s3cret":          "must be a number",
		"grant api ceiling s3cret 5":         "takes no key",
		"journal --since soon":               "90m or 7d",
		"set api caller":                     "a key of limit caller has the form",
		"set api ceiling":                    "needs an amount",
		"grant api ceiling 5 --id=":          "the id is empty",
		"report --month 1/2027":              "like 2027-01",
		"report --csv --json":                "[csv json]",
		"reconcile":                          "api bee",
		"notify":                             "notify",
		"repair ledger.db":                   "a new file",
		"repair missing.db new.db":           "missing.db",
		"backup":                             "name one file",
		"backup missing/copy.db":             "no backup was saved",
		"usage --address " + harness.Addr(t): "is Caddy running",
		"limits --address " + harness.Serve(t, http.NotFound): "built with caddy-budget",
	} {
		out, err := c.Run(strings.Fields("budget " + command)...)
		if err == nil || out != "" || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: want an error with %q, got %q and %v", command, want, out, err)
		}
	}
	wantWords(t, c.Admin("GET", "/budget/pause", "").Want(t, 405).Body, "POST")
	wantWords(t, c.Admin("GET", "/budget/", "").Want(t, 404).Body, "GET /budget/usage")

	wantRoom(t, 2, getting(c, "/", "X-Key: s3cret"))
	c.MustRun("budget", "grant", "api", "caller", operatorJSON(c, "usage", "api", "caller").Field("counters.0.key"), "1")
	docsRun(t, c, `printf 's3cret\r\n' | caddy budget grant api caller - 2`)
	wantRoom(t, 3, getting(c, "/", "X-Key: s3cret"))
	wantNoWords(t, c.Output()+operatorTable(c, "journal"), "s3cret")
}

func TestCommandsFollowPages(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit caller 2 per day {\nby {http.request.header.X-Key}\n}")
	repeat(t, 60, 200, func(i int) harness.Response { return c.Get("/", fmt.Sprint("X-Key: ", i)) })
	for command, want := range map[string]int{
		"usage": 20, "usage --all": 60, "usage --count 7": 7, "usage --count 7 --all": 60, "usage --json": 60,
		"journal": 50, "journal --all": 60, "journal --json --count 7 --all": 60,
	} {
		out := c.MustRun(strings.Fields("budget " + command)...)
		if got := strings.Count(out, "h:"); got != want {
			t.Errorf("%s shows %d keys, want %d", command, got, want)
		}
		for line := range strings.Lines(out) {
			if json.Valid([]byte(line)) != strings.Contains(command, "--json") {
				t.Errorf("%s prints %q", command, line)
			}
		}
	}
}
