package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// scenario is a site with a budget, and the same site without it.
type scenario struct {
	name string
	// site has the budget. In it, UPSTREAM stands for the upstream's address.
	site    string
	request []byte
	// answer is the upstream's body, which defaults to anyAnswer.
	answer string
	// status is what every request must get. It defaults to 200.
	status int
	// respond makes the baseline `respond` with that status, and not a bare proxy.
	respond bool
	valkey  bool
	env     []string
}

const (
	large      = "1000000000"
	fromApp    = "Origin: https://app.example"
	busyKey    = "X-Api-Key: busy"
	newKey     = "X-Api-Key: " + serialMark
	perKey     = "budget api {\nlimit calls " + large + " per day {\nby {header.X-Api-Key}\nmax_keys 100000000\n}\n}"
	smallQuota = "budget api {\nlimit calls 1000 per day {\nby {header.X-Api-Key}\nmax_keys 100000000\n}\n}"
	spentKey   = "budget api {\nlimit calls 1 per day {\nby {header.X-Api-Key}\n}\n}"
	batch      = "abababababababababababababababababababababababababababababababab"
	// anyAnswer does for the pool, for Bee's price and depth, and for a model's usage.
	anyAnswer = `{"success":true,"batch_id":"` + batch + `","depth":17,"size_name":"small","currentPrice":"24000","usage":{"total_tokens":70}}`
)

func pool(allowance string, more ...string) string {
	return "budget pool {\napi swarm_pool\nallowance https://app.example " + allowance + "\nallowance unlisted 0\nceiling " + large +
		"\n" + strings.Join(more, "\n") + "\n}"
}

func purchases(api string) string {
	return "budget money {\napi " + api + " UPSTREAM\nceiling " + large + "\nlimit daily " + large + " BZZ per day\n}"
}

// manyOrigins lists 10,000 origins, half of them with wildcards.
func manyOrigins() string {
	var lines strings.Builder
	for i := range 5000 {
		fmt.Fprintf(&lines, "allowance https://site%d.example %s\nallowance https://*.site%[1]d.example %[2]s\n", i, large)
	}
	return lines.String()
}

func scenarios() []scenario {
	call := func(key string) []byte { return request(http.MethodPost, "/call", `{"size":"small"}`, key) }
	acquire := request(http.MethodPost, "/api/v1/pool/acquire", `{"size":"small"}`, fromApp)
	const tokens = "budget model {\nlimit tokens 1000000000000 tokens per day {\nby {header.X-Api-Key}\ncost {budget.body.max_tokens}\n" +
		"settle {budget.response.body.usage.total_tokens}\n}\n}"
	prompt := func(bytes int) []byte {
		return request(http.MethodPost, "/chat", `{"prompt":"`+strings.Repeat("word ", bytes/5)+`","max_tokens":100}`, busyKey)
	}
	return append([]scenario{
		{name: "admitted, busy key", site: perKey, request: call(busyKey)},
		{name: "admitted, busy key, 5 ms syncs", site: perKey, request: call(busyKey), env: []string{syncDelay + "=5ms"}},
		{name: "admitted, `swarm_pool`", site: pool(large), request: acquire},
		{name: "refused", site: spentKey, request: call(busyKey), status: 429, respond: true},
		{name: "refused, `swarm_pool`", site: pool("1"), request: acquire, status: 429, respond: true},
		{name: "refused, a new key each time", site: strings.Replace(spentKey, " 1 ", " 0 ", 1), request: call(newKey), status: 429, respond: true},
		{name: "a new key on every request", site: smallQuota, request: call(newKey)},
		{name: "five limits at once", request: request(http.MethodPost, "/call", `{}`, busyKey, fromApp), site: strings.ReplaceAll(
			"budget api {\nceiling N\nlimit site N per day {\nby origin\n}\nlimit address N per minute {\nby ip\n}\n"+
				"limit key N per month {\nby {header.X-Api-Key}\n}\nlimit all N per week\n}", "N", large)},
		{name: "spends nothing", site: pool(large), request: request(http.MethodGet, "/api/v1/data/"+batch, "", fromApp)},
		{name: "Valkey, admitted", site: perKey, request: call(busyKey), valkey: true},
		{name: "Valkey, a new key on every request", site: smallQuota, request: call(newKey), valkey: true},
		{name: "Valkey, refused", site: spentKey, request: call(busyKey), status: 429, respond: true, valkey: true},
		{name: "signed keys, distinct devices", respond: true,
			site: "budget_keys /key sweeps {\nsigning_key 1 key.pem\nanonymous free\n" +
				"tier free {\ncombos 100\nttl 30s\nevery 5s\ndaily 5000\nper_ip 100000000\n}\n}",
			request: request(http.MethodPost, "/key", `{"device_hash":"`+batch[:52]+serialMark+`","version":"1.0.0","requested_combos":20}`)},
		{name: "10,000 origins, by wildcard", site: pool(large, manyOrigins()),
			request: request(http.MethodPost, "/api/v1/pool/acquire", `{}`, "Origin: https://a.b.site4321.example")},
		{name: "`swarm_stamps`, buy", site: purchases("swarm_stamps"), request: request(http.MethodPost, "/api/v1/stamps/", `{"duration_hours":48}`)},
		{name: "`swarm_stamps`, extend", site: purchases("swarm_stamps"), request: request(http.MethodPatch, "/api/v1/stamps/"+batch+"/extend", `{}`)},
		{name: "`bee`, buy", site: purchases("bee"), request: request(http.MethodPost, "/stamps/500000000/17", "")},
		{name: "`cost` and `settle`, small bodies", site: tokens, request: prompt(200)},
		{name: "`cost` and `settle`, 500 kB each way", site: tokens, request: prompt(500_000),
			answer: `{"text":"` + strings.Repeat("word ", 100_000) + `","usage":{"total_tokens":70}}`},
		{name: "pool status, merged", site: pool(large), request: request(http.MethodGet, "/api/v1/pool/status", "", fromApp),
			answer: `{"enabled":true,"available_stamps":{"17":["` + batch + `"]},"total_stamps":1,"errors":[]}`},
		{name: "`status_path`", site: pool(large, "status_path /budget"), request: request(http.MethodGet, "/budget", "", fromApp), respond: true},
	}, modelScenarios()...)
}

// gateway measures requests through the binary.
func (b *bench) gateway() {
	fmt.Print("\n" + comparisonHead + " bytes added | allocations added |\n" + comparisonRule + "--:|--:|\n")
	for _, s := range scenarios() {
		b.row(s.name, func(t harness.T) {
			addr, status := upstream(t, cmp.Or(s.answer, anyAnswer)), cmp.Or(s.status, http.StatusOK)
			var globals []string
			if s.valkey {
				redis, found := startRedis(t)
				if !found {
					return
				}
				globals = append(globals, "budget {\nstore valkey redis://"+redis+"\n}")
			}
			c := newCaddy(t, s.env...)
			if strings.Contains(s.site, "key.pem") {
				c.MustRun("budget", "keygen", "key.pem")
			}
			c.Configure(harness.Site(strings.ReplaceAll(s.site+"\n"+proxyTo("UPSTREAM"), "UPSTREAM", addr), globals...))
			c.Start()
			if status != http.StatusOK {
				useUp(t, c.Addr, s.request)
			}
			ours := httpLoad(t, c.Addr, s.request, status)
			against, bare, theirs := baseline(t, addr, s.request, status, s.respond)
			b.compare(s.name, against, ours, theirs)
			bytes, objects := b.garbage(t, c, ours)
			bareBytes, bareObjects := b.garbage(t, bare, theirs)
			fmt.Printf(" %.0f | %.0f |\n", bytes-bareBytes, objects-bareObjects)
			b.profile(t, s.name, c, ours)
		})
	}
	b.rivals()
}

func newCaddy(t harness.T, env ...string) *harness.Caddy {
	self, err := os.Executable()
	check(t, err)
	c := harness.New(t, append(env, asCaddy+"=1")...)
	c.Binary = self
	return c
}

// proxyTo keeps an idle connection for each caller, so that dialling is not what is measured.
func proxyTo(upstream string) string {
	return fmt.Sprintf("reverse_proxy %s {\ntransport http {\nkeepalive_idle_conns_per_host %d\n}\n}", upstream, 2*connections)
}

// garbage returns what a Caddy allocates for each request. Unlike a rate, that does
// not depend on what else the machine is doing.
func (b *bench) garbage(t harness.T, c *harness.Caddy, load contender) (bytes, objects float64) {
	var before, after struct {
		Memstats struct{ TotalAlloc, Mallocs float64 }
	}
	c.Admin(http.MethodGet, "/debug/vars", "").Decode(t, &before)
	requests, _ := load(b.round / 2)
	c.Admin(http.MethodGet, "/debug/vars", "").Decode(t, &after)
	return (after.Memstats.TotalAlloc - before.Memstats.TotalAlloc) / float64(requests), (after.Memstats.Mallocs - before.Memstats.Mallocs) / float64(requests)
}

// baseline starts a Caddy without a budget.
func baseline(t harness.T, upstream string, message []byte, status int, respond bool) (name string, c *harness.Caddy, load contender) {
	name, site := "`reverse_proxy`", proxyTo(upstream)
	if respond {
		site = fmt.Sprint("respond ", status)
		name = "`" + site + "`"
	}
	c = newCaddy(t)
	c.Configure(harness.Site(site))
	c.Start()
	return name, c, httpLoad(t, c.Addr, message, status)
}

// useUp sends a request on every connection, whatever the answer.
func useUp(t harness.T, addr string, message []byte) {
	exchanges(t, addr, message, func(r *bufio.Reader) error {
		_, err := r.ReadSlice('\n')
		return cmp.Or(err, skipMessage(r))
	})(0)
}

func (b *bench) profile(t harness.T, name string, c *harness.Caddy, load contender) {
	if b.profiles == "" {
		return
	}
	answer := make(chan harness.Response)
	go func() {
		answer <- harness.Send(context.Background(), http.MethodGet, c.AdminURL+"/debug/pprof/profile?seconds=8", "")
	}()
	load(8 * time.Second)
	file := strings.Trim(regexp.MustCompile(`\W+`).ReplaceAllString(name, "-"), "-") + ".prof"
	check(t, os.WriteFile(filepath.Join(b.profiles, file), []byte((<-answer).Body), 0o600))
	check(t, os.WriteFile(filepath.Join(b.profiles, "allocs-"+file), []byte(c.Admin(http.MethodGet, "/debug/pprof/allocs", "").Body), 0o600))
}
