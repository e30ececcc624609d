package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// ledgerUse returns the use of all counters of a limit together.
func ledgerUse(t *testing.T, c *harness.Caddy, budget, limit string) (used float64) {
	t.Helper()
	var usage struct{ Counters []struct{ Used float64 } }
	c.Admin("GET", "/budget/usage?budget="+budget+"&limit="+limit, "").Want(t, 200).Decode(t, &usage)
	for _, counter := range usage.Counters {
		used += counter.Used
	}
	return used
}

// wantBill checks that the provider has billed want calls without an account,
// and that a limit of the budget "b" says the same.
func wantBill(t *testing.T, c *harness.Caddy, p *harness.Provider, limit string, want int) {
	t.Helper()
	if bill, used := p.Bill(""), ledgerUse(t, c, "b", limit); bill != want || used != float64(want) {
		t.Errorf("the provider billed %d and the ledger has %v, want %d", bill, used, want)
	}
}

// serveProvider puts the budget "b" in front of a new provider.
func serveProvider(t *testing.T, lines string, globals ...string) (*harness.Caddy, *harness.Provider) {
	t.Helper()
	p := harness.NewProvider(t, "http1")
	return harness.Start(t, guardedSite("b", lines, p.Addr, globals...)), p
}

// authService approves a request as the user in its Token header, or answers with its Auth-Status.
func authService(t *testing.T) string {
	return harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		status := http.StatusOK
		_, _ = fmt.Sscan(r.Header.Get("Auth-Status"), &status)
		w.Header().Set("X-User", r.Header.Get("Token"))
		w.WriteHeader(status)
	})
}

// multiline turns a config that is written on one line, with "; " between its lines, into Caddyfile text.
var multiline = strings.NewReplacer("; ", "\n", "{ }", "{\n}", "{ ", "{\n", " }", "\n}").Replace

// A routing is one way to route a request after its budget. In site:
//
//	BUDGET, SHADOW   a budget for /v1/chat with a ceiling of 3, in force or in shadow
//	ALL              the same budget without a matcher
//	UP, UP(lines)    a proxy to the provider
//	BACKUP           the same, where the provider ignores the Reply header
//	DOWN             a proxy to a port on which nothing listens
//	AUTH             forward_auth
//	NAME, NOBODY     the budget's name, and the address of DOWN
type routing struct {
	name, site string
	// Five requests go to path with this header, of which the first gets status, unless that is 0.
	path, header string
	status       int
	// bill is what the provider bills for them, and so what the ledger must say.
	bill int
}

const (
	retries     = "lb_retries 3; lb_retry_match path *; request_buffers 1MB"
	onFailure   = "@failed status 404 500; handle_response @failed"
	onSuccess   = "@ok status 2xx; handle_response @ok"
	authWritten = "reverse_proxy AUTHADDR { method GET; rewrite /check; " + onSuccess
)

var routings = []routing{
	{"a plain proxy", "BUDGET; UP", "/v1/chat", "", 200, 3},
	{"a free path", "BUDGET; UP", "/v1/models", "", 200, 0},
	{"turned down", "BUDGET; UP", "/v1/chat", "Reply: 404", 404, 0},
	{"a server error", "BUDGET; UP", "/v1/chat", "Reply: 500", 500, 3},
	{"no answer", "BUDGET; UP", "/v1/chat", "Reply: drop", 502, 3},
	{"no connection", "BUDGET; DOWN", "/v1/chat", "", 502, 0},
	{"a trailing slash", "BUDGET; UP", "/v1/chat/", "", 200, 3},
	{"a path parameter", "BUDGET; UP", "/v1/chat;x", "", 200, 3},

	{"rewrite before", "rewrite /ask /v1/chat; BUDGET; UP", "/ask", "", 200, 3},
	{"rewrite in handle", "BUDGET; handle { rewrite /ask /v1/chat; UP }", "/ask", "", 200, 3},
	{"rewrite in route", "route { BUDGET; uri replace /v0/ /v1/; UP }", "/v0/chat", "", 200, 3},
	{"rewrite in the proxy", "BUDGET; UP(rewrite /v1/chat)", "/ask", "", 200, 3},
	{"rewrite in a named route", "BUDGET; invoke ask", "/ask", "", 200, 3},
	{"rewrite in the proxy, for an expression", "@paid `{path} == '/v1/chat'`; budget @paid NAME { ceiling 3 }; UP(rewrite /v1/chat)", "/ask", "", 200, 3},
	{"rewrite, and the inner budget is full", "route { BUDGET; budget /v1/chat NAMEx { ceiling 2 }; UP(rewrite /v1/chat) }", "/ask", "", 200, 2},
	{"rewrite, and the outer budget is full", "route { budget /v1/chat NAMEx { ceiling 2 }; BUDGET; UP(rewrite /v1/chat) }", "/ask", "", 200, 2},
	{"rewrite to a free path", "BUDGET; handle { rewrite /ask /v1/models; UP }", "/ask", "", 200, 0},
	{"rewrite, turned down", "BUDGET; UP(rewrite /v1/chat)", "/ask", "Reply: 404", 404, 0},
	{"rewrite and retries", "BUDGET; UP(rewrite /v1/chat; " + retries + ")", "/ask", "Reply: drop", 502, 3},
	{"rewrite after auth", "BUDGET; route { AUTH; rewrite * /v1/chat; UP }", "/ask", "", 200, 3},
	{"rewrite between two passes", "BUDGET; handle_path /api/* { BUDGET; UP }", "/api/v1/chat", "", 200, 3},
	{"handle_path", "BUDGET; handle_path /api/* { UP }", "/api/v1/chat", "", 200, 3},
	{"inside handle_path", "handle_path /api/* { BUDGET; UP }", "/api/v1/chat", "", 200, 3},
	{"rewrite of a charged request", "ALL; handle { rewrite * /eu{uri}; UP }", "/v1/chat", "", 200, 3},

	{"auth before", "AUTH; BUDGET; UP", "/v1/chat", "", 200, 3},
	{"auth after", "BUDGET; handle { AUTH; UP }", "/v1/chat", "", 200, 3},
	{"auth says 401", "BUDGET; handle { AUTH; UP }", "/v1/chat", "Auth-Status: 401", 401, 0},
	{"auth says 500", "BUDGET; handle { AUTH; UP }", "/v1/chat", "Auth-Status: 500", 500, 0},
	{"auth, turned down", "BUDGET; handle { AUTH; UP }", "/v1/chat", "Reply: 404", 404, 0},
	{"auth, no connection", "BUDGET; handle { AUTH; DOWN }", "/v1/chat", "", 502, 0},
	{"auth, none healthy", "BUDGET; handle { AUTH; DOWN(fail_duration 1h) }", "/v1/chat", "", 0, 0},
	{"auth is down", "BUDGET; handle { forward_auth NOBODY { uri / }; UP }", "/v1/chat", "", 502, 0},
	{"auth written out", "BUDGET; route { " + authWritten + " { request_header X-User a } }; UP }", "/v1/chat", "", 200, 3},
	{"auth written around the proxy", "BUDGET; " + authWritten + " { UP } }", "/v1/chat", "", 200, 3},

	{"retry after no connection", "BUDGET; UP(to NOBODY; lb_policy round_robin; " + retries + ")", "/v1/chat", "", 200, 3},
	{"retry after no answer", "BUDGET; UP(" + retries + ")", "/v1/chat", "Reply: drop", 502, 3},
	{"retry for a while", "BUDGET; UP(lb_try_duration 2s; lb_try_interval 1ms; lb_retry_match path *)", "/v1/chat", "Reply: drop", 502, 3},
	{"retry on a status", "BUDGET; UP(lb_retries 3; request_buffers 1MB; lb_retry_match `{rp.status_code} == 500`)", "/v1/chat", "Reply: 500", 500, 3},
	{"retry in shadow", "SHADOW; UP(" + retries + ")", "/v1/chat", "Reply: drop", 502, 20},

	{"response replaced", "BUDGET; UP(" + onSuccess + " { respond 404 })", "/v1/chat", "", 404, 3},
	{"response copied", "BUDGET; UP(" + onSuccess + " { copy_response 404 })", "/v1/chat", "", 404, 3},
	{"success, then a missing file", "BUDGET; UP(" + onSuccess + " { rewrite * /file; UP(method GET; header_up Reply 404) })", "/v1/chat", "", 404, 3},
	{"success, then no connection", "BUDGET; UP(" + onSuccess + " { rewrite * /file; DOWN })", "/v1/chat", "", 502, 3},
	{"success, then the same again", "BUDGET; UP(" + onSuccess + " { BACKUP })", "/v1/chat", "", 502, 3},
	{"server error, then a backup", "BUDGET; UP(" + onFailure + " { BACKUP })", "/v1/chat", "Reply: 500", 502, 3},
	{"server error, then a backup with the budget", "BUDGET; UP(" + onFailure + " { BUDGET; BACKUP })", "/v1/chat", "Reply: 500", 200, 3},
	{"turned down, then a backup", "BUDGET; UP(" + onFailure + " { BACKUP })", "/v1/chat", "Reply: 404", 200, 3},
	{"free, then a paid backup", "BUDGET; UP(" + onFailure + " { rewrite * /v1/chat; BACKUP(method GET) })", "/v1/models", "Reply: 404", 200, 3},

	{"handle_errors", "BUDGET; DOWN; handle_errors { BACKUP }", "/v1/chat", "", 502, 0},
	{"handle_errors with a prefix", "BUDGET; DOWN; handle_errors { rewrite * /backup{uri}; BACKUP }", "/v1/chat", "", 502, 0},
	{"handle_errors after a rewrite", "rewrite /ask /v1/chat; BUDGET; DOWN; handle_errors { BACKUP(rewrite /eu/v1/chat) }", "/ask", "", 502, 0},
	{"handle_errors after no answer", "BUDGET; UP; handle_errors { BACKUP }", "/v1/chat", "Reply: drop", 502, 3},
	{"handle_errors with the budget", "BUDGET; DOWN; handle_errors { BUDGET; BACKUP }", "/v1/chat", "", 200, 3},
	{"handle_errors with the budget and a prefix", "BUDGET; DOWN; handle_errors { route { BUDGET; rewrite * /backup{uri}; BACKUP } }", "/v1/chat", "", 200, 3},
	{"handle_errors with a prefix before the budget", "BUDGET; DOWN; handle_errors { rewrite * /backup{uri}; BUDGET; BACKUP }", "/v1/chat", "", 200, 3},
	{"handle_errors after an error before the budget", "basic_auth { }; BUDGET; UP; handle_errors { BACKUP }", "/v1/chat", "", 502, 0},
	{"handle_errors for a free request", "BUDGET; DOWN; handle_errors { BACKUP }", "/v1/models", "", 200, 0},
	{"handle_errors with a page", "BUDGET; DOWN; handle_errors { rewrite * /sorry; BACKUP }", "/v1/chat", "", 200, 0},
	{"handle_errors in shadow", "SHADOW; DOWN; handle_errors { rewrite * /backup{uri}; BACKUP }", "/v1/chat", "", 200, 5},

	{"intercept", "BUDGET; UP; intercept { " + onFailure + " { BACKUP } }", "/v1/chat", "Reply: 404", 502, 0},
	{"intercept with a prefix", "BUDGET; UP; intercept { " + onFailure + " { rewrite * /backup{uri}; BACKUP } }", "/v1/chat", "Reply: 404", 502, 0},
	{"intercept after a server error", "BUDGET; UP; intercept { " + onFailure + " { BACKUP } }", "/v1/chat", "Reply: 500", 502, 3},
	{"intercept inside the budget", "BUDGET; handle { UP; intercept { " + onFailure + " { BACKUP } } }", "/v1/chat", "Reply: 500", 502, 3},
	{"intercept with the budget", "BUDGET; UP; intercept { " + onFailure + " { BUDGET; BACKUP } }", "/v1/chat", "Reply: 404", 200, 3},
	{"intercept after a refusal", "BUDGET; UP; intercept { @full status 429; handle_response @full { BACKUP } }", "/v1/chat", "", 200, 3},
	{"intercept inside the budget, with the budget", "BUDGET; handle { UP; intercept { " + onFailure + " { BUDGET; BACKUP } } }", "/v1/chat", "Reply: 500", 200, 3},
	{"intercept in shadow", "SHADOW; UP; intercept { " + onFailure + " { BACKUP(method GET) } }", "/v1/chat", "Reply: 500", 0, 10},
	{"intercept with a page", "BUDGET; UP; intercept { " + onFailure + " { rewrite * /sorry; BACKUP } }", "/v1/chat", "Reply: 404", 200, 0},
}

var routingProxy = regexp.MustCompile(`(UP|BACKUP|DOWN)(?:\(((?:[^()]|\([^()]*\))*)\))?`)

// expand returns a routing's site as Caddyfile text, with a budget of the given name.
func (r routing) expand(p *harness.Provider, auth, nobody, name string) string {
	var proxies func(string) string
	proxies = func(text string) string {
		return routingProxy.ReplaceAllStringFunc(text, func(found string) string {
			parts := routingProxy.FindStringSubmatch(found)
			lines := proxies(parts[2])
			switch parts[1] {
			case "BACKUP":
				return p.Proxy("header_up -Reply", lines)
			case "DOWN":
				return strings.Replace(p.Proxy(lines), p.Addr, nobody, 1)
			}
			return p.Proxy(lines)
		})
	}
	return multiline(strings.NewReplacer(
		"BUDGET", "budget /v1/chat "+name+" { ceiling 3 }", "SHADOW", "budget /v1/chat "+name+" { ceiling 3; shadow }", "ALL", "budget "+name+" { ceiling 3 }",
		"AUTHADDR", auth, "AUTH", "forward_auth "+auth+" { uri /; copy_headers X-User }", "NOBODY", nobody, "NAME", name,
	).Replace(proxies(r.site)))
}

func TestTheLedgerEqualsTheBillWhateverCaddyDoesAfterTheBudget(t *testing.T) {
	t.Parallel()
	bodies := map[string]string{"bodyless": "", "body": `{"prompt":"hello"}`}
	for _, protocol := range harness.Protocols {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			p, auth, nobody := harness.NewProvider(t, protocol), authService(t), harness.Addr(t)
			config := "{\ndefault_bind 127.0.0.1\n}\n&(ask) {\nrewrite * /v1/chat\n" + p.Proxy() + "\n}\n"
			for i, r := range routings {
				for kind := range bodies {
					cell := fmt.Sprint(kind, i)
					config += fmt.Sprintf("http://%s.test:{$PORT} {\n%s\n}\n", cell, r.expand(p, auth, nobody, cell))
				}
			}
			c := harness.Start(t, config)
			for i, r := range routings {
				for kind, body := range bodies {
					t.Run(r.name+"/"+kind, func(t *testing.T) {
						cell := fmt.Sprint(kind, i)
						headers := []string{"Host: " + cell + ".test", "Account: " + cell}
						if r.header != "" {
							headers = append(headers, r.header)
						}
						var statuses []int
						for range 5 {
							statuses = append(statuses, c.Post(r.path, body, headers...).Status)
						}
						if bill, used := p.Bill(cell), ledgerUse(t, c, cell, "ceiling"); bill != r.bill || used != float64(bill) || r.status != 0 && statuses[0] != r.status {
							t.Errorf("billed %d, ledger %v, statuses %v; want %d and first %d", bill, used, statuses, r.bill, r.status)
						}
					})
				}
			}
		})
	}
}

func TestRoutesThatWouldMiscountStopTheLoadWithLineAndFix(t *testing.T) {
	t.Parallel()
	c, p := harness.New(t), harness.NewProvider(t, "http1")
	limit := func(line string) string { return "budget b { limit l 5 per day { " + line + " } }; " }
	for site, words := range map[string][]string{
		limit("by {header.X-User}") + "handle { AUTH; UP }":                              {"X-User", "forward_auth", "move the budget into the same block"},
		limit("match { header X-User gold }") + "handle { AUTH; UP }":                    {"X-User", "forward_auth"},
		limit("cost {vars.price}") + "handle { vars price 5; UP }":                       {"{http.vars.price}", "vars"},
		limit("cost {query.n}") + "UP(rewrite ?n=100)":                                   {"query.n", "before the budget"},
		"budget b { ceiling 5; size {query.size} s l }; handle { uri query size l; UP }": {"query.size", "before the budget"},
		"handle @big { BUDGET; UP }; @big vars {budget.body.model} big":                  {"{budget.body.model}", "give the matcher to the budget itself"},
		"handle /v1/* { ALL; UP }; handle_path /public/* { UP }":                         {"/v1/*", "uncharged"},
		limit("match { path /v1/chat }") + "handle_path /api/* { UP }":                   {"a limit matches only /v1/chat"},
		"route { UP; ALL }": {"move the budget before that proxy"},
		limit("cost {budget.body.n}") + "route { request_body { set 9 }; UP }": {"request_body"},
	} {
		config := harness.Site(routing{site: site}.expand(p, p.Addr, p.Addr, "b"))
		line := strings.Count(config[:strings.Index(config, "\nbudget ")], "\n") + 2
		wantWords(t, fmt.Sprint(c.Validate(config)), append(words, fmt.Sprintf("Caddyfile:%d: budget b:", line))...)
	}
}

func TestAJSONRouteCannotHideRewrittenRequestsFromItsBudget(t *testing.T) {
	t.Parallel()
	c, p := harness.New(t), harness.NewProvider(t, "http1")
	config := func(inRoute, inHandler string) string {
		return fmt.Sprintf(`{"apps": {"http": {"servers": {"s": {"listen": [%q], "routes": [
			{%s "handle": [{%s "handler": "budget", "name": "b", "ceiling": {"amount": 3}}]},
			{"handle": [{"handler": "rewrite", "strip_path_prefix": "/api"}, {"handler": "reverse_proxy", "upstreams": [{"dial": %q}]}]}
		]}}}}}`, c.Addr, inRoute, inHandler, p.Addr)
	}
	const match = `"match": [{"path": ["/v1/chat*"]}],`
	c.Configure(config(match, ""))
	wantWords(t, fmt.Sprint(c.TryStart()), "budget b", "give the matcher to the budget itself")
	c.Configure(config("", match))
	c.Start()
	wantRoom(t, 3, getting(c, "/api/v1/chat"))
	wantBill(t, c, p, "ceiling", 3)
}

func TestABudgetAfterForwardAuthCountsByTheUser(t *testing.T) {
	t.Parallel()
	p := harness.NewProvider(t, "http1")
	site := routing{site: "handle { budget b { limit user 2 per day { by {header.X-User} } }; AUTH; UP(header_up Authorization provider-key) }"}
	c := harness.Start(t, harness.Site(site.expand(p, authService(t), "", "b")))
	forged := 0
	for _, user := range []string{"ann", "bob"} {
		wantRoom(t, 2, func() harness.Response {
			forged++
			return c.Get(harness.PaidPath, "Token: "+user, fmt.Sprint("X-User: ", forged))
		})
	}
	wantBill(t, c, p, "user", 4)
}

func TestARewrittenRequestIsChargedToTheKeyThatItsCallerSent(t *testing.T) {
	t.Parallel()
	for by, replace := range map[string]string{
		"{header.Key}": "request_header Key provider; UP", "{http.request.header.Key}": "UP(header_up Key provider)",
		"{query.key}": "uri query key provider; UP", "{http.request.uri.query.key}": "UP(rewrite ?key=provider)",
	} {
		t.Run(replace, func(t *testing.T) {
			p := harness.NewProvider(t, "http1")
			site := routing{site: "budget /v1/chat b { limit key 2 per day { by " + by + " } }; handle { uri strip_prefix /api; " + replace + " }"}
			c := harness.Start(t, harness.Site(site.expand(p, "", "", "b")))
			for _, key := range []string{"ann", "bob"} {
				c.Get("/v1/chat?key="+key, "Key: "+key).Want(t, 200)
				wantRoom(t, 1, getting(c, "/api/v1/chat?key="+key, "Key: "+key))
			}
			wantBill(t, c, p, "key", 4)
		})
	}
}

func TestFastCGIIsChargedByTheOriginalPathToo(t *testing.T) {
	t.Parallel()
	p := harness.NewProvider(t, "fastcgi")
	c := harness.Start(t, harness.Site(routing{site: "rewrite * /index.php; BUDGET; UP"}.expand(p, "", "", "b")))
	wantRoom(t, 3, getting(c, harness.PaidPath))
	c.Get("/v1/models").Want(t, 200)
	if calls := len(p.Calls()); calls != 4 {
		t.Errorf("the provider got %d requests, want 4", calls)
	}
}

func TestABodyThatAnEarlierProxyUsedUpIsNotChargedFor(t *testing.T) {
	t.Parallel()
	p := harness.NewProvider(t, "http1")
	c := harness.Start(t, harness.Site(routing{site: "BUDGET; UP(" + onFailure + " { rewrite * /v1/chat; BACKUP })"}.expand(p, "", "", "b")))
	c.Post("/v1/models", "{}", "Reply: 404").Want(t, 400)
	wantBill(t, c, p, "ceiling", 0)
}

// Caddy provisions servers and named routes in no fixed order, so this loads several times.
func TestBudgetsInNamedRoutesAndSeveralServersAreFollowedAndChecked(t *testing.T) {
	t.Parallel()
	p, c, second, third := harness.NewProvider(t, "http1"), harness.New(t), harness.Addr(t), harness.Addr(t)
	config := func(guard string) string {
		return routing{site: "{\ndefault_bind 127.0.0.1\n}\n&(guard) { " + guard + " }; &(paid) { route { AUTH; UP(rewrite /v1/chat) } }; &(both) { route { invoke guard; invoke paid } }; " +
			"http://:{$PORT} { invoke guard; invoke paid }; http://" + second + " { invoke both; invoke /never guard; invoke /never paid }; http://" + third + " { UP }"}.expand(p, authService(t), "", "b")
	}
	counted := config("budget /v1/chat b { ceiling 99 }")
	c.Configure(counted)
	c.Start()
	for i := range 4 {
		c.Get("/ask").Want(t, 200)
		harness.Send(t.Context(), "GET", "http://"+second+"/ask", "").Want(t, 200)
		wantBill(t, c, p, "ceiling", 2*(i+1))
		c.Reload(counted)
		wantWords(t, fmt.Sprint(c.Validate(config("budget b { limit l 1 per day { by {header.X-User} } }"))), "forward_auth sets only after")
	}
}

func TestARewrittenRequestSettlesOnAnAnswerThatCaddyCompresses(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site(multiline("budget /v1/chat b { limit tokens 9999 per day { settle {budget.response.body.total} } }; "+
		"handle_path /api/* { encode zstd gzip; reverse_proxy "+mirrorAPI(t)+" }")))
	for i, coding := range []string{"gzip", "zstd"} {
		r := c.Post("/api/v1/chat", `{"text":"`+strings.Repeat("x", 5000)+`","total":600}`, "Accept-Encoding: "+coding).Want(t, 200)
		if used := ledgerUse(t, c, "b", "tokens"); r.Header.Get("Content-Encoding") != coding || used != float64(600*(i+1)) {
			t.Errorf("after an answer in %q, %v are used", r.Header.Get("Content-Encoding"), used)
		}
	}
}
