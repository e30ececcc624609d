package delivery

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	_ "github.com/caddyserver/caddy/v2/modules/standard"
)

// describedBudget stands in for the budget handler. Its directive is
//
//	budget [<route matcher>] [only|limit <path>] [by|cost <placeholder>]...
type describedBudget struct {
	Only, Limit  caddyhttp.MatchPath
	Reads, Costs []string
}

func init() {
	caddy.RegisterModule(new(describedBudget))
	httpcaddyfile.RegisterHandlerDirective("budget", func(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
		b := new(describedBudget)
		h.Next()
		for pair := range slices.Chunk(h.RemainingArgs(), 2) {
			switch name := strings.Trim(pair[1], "{}"); pair[0] {
			case "only":
				b.Only = append(b.Only, name)
			case "limit":
				b.Limit = append(b.Limit, name)
			case "cost":
				b.Costs = append(b.Costs, name)
				fallthrough
			default:
				b.Reads = append(b.Reads, name)
			}
		}
		return b, nil
	})
	httpcaddyfile.RegisterDirectiveOrder("budget", httpcaddyfile.Before, "invoke")
}

func (*describedBudget) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.budget", New: func() caddy.Module { return new(describedBudget) }}
}

func (*describedBudget) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return next.ServeHTTP(w, r)
}

func (b *describedBudget) Describe() Description {
	d := Description{Name: "b", Source: "Caddyfile:7", Reads: b.Reads, Costs: b.Costs}
	if b.Only != nil {
		d.Match = caddyhttp.MatcherSets{{&b.Only}}
	}
	if b.Limit != nil {
		d.LimitMatches = []caddyhttp.MatcherSets{{{&b.Limit}}}
	}
	return d
}

// provisionSite provisions a site whose lines are separated by "; ". What follows
// "||" is outside the site. Nothing is started, so no address is dialled.
func provisionSite(t *testing.T, site string) *caddyhttp.Server {
	t.Helper()
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	site = strings.NewReplacer("UP", "reverse_proxy 127.0.0.1:1", "OTHER", "reverse_proxy 127.0.0.1:2",
		"AUTH", "forward_auth 127.0.0.1:3 { uri /; copy_headers X-User }", "LOGIN", "basic_auth { }").Replace(site)
	site, rest, _ := strings.Cut(strings.NewReplacer("; ", "\n", "{ }", "{\n}", "{ ", "{\n", " }", "\n}").Replace(site), "||")
	text := "{\nlog {\noutput discard\n}\n}\n" + rest + "\nhttp://a.test {\n" + site + "\n}\n"
	adapted, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(text), nil)
	var config caddy.Config
	if err == nil {
		err = json.Unmarshal(adapted, &config)
	}
	if err != nil {
		t.Fatalf("%v in\n%s", err, text)
	}
	ctx, err := caddy.ProvisionContext(&config)
	if err != nil {
		t.Fatal(err)
	}
	app, err := ctx.App("http")
	if err != nil {
		t.Fatal(err)
	}
	return app.(*caddyhttp.App).Servers["srv0"]
}

func TestRoutesThatMiscountDoNotLoad(t *testing.T) {
	const big = "@big vars {budget.body.model} big; "
	for cause, sites := range map[string][]string{
		"which forward_auth sets only after": {
			"budget by {header.X-User}; handle { AUTH; UP }",
			"budget by {header.x-user}; request_header -X-User; route { AUTH; UP }",
			"budget by {header.X-User}; request_header X-User nobody; handle { AUTH; UP }",
			"budget only /v1/* by {header.X-User}; handle /v1/chat { AUTH; UP }",
			"budget by {header.X-User}; invoke api || &(api) { AUTH; UP }",
			"map {header.X-User} {plan} { default free }; budget by {plan}; handle { AUTH; UP }",
			"budget by {rp.header.X-User}; handle { AUTH; UP }",
			"budget by {header.X-User}; handle { AUTH; UP } || http://b.test { AUTH; OTHER }",
			"handle /a { AUTH }; handle { budget by {header.X-User}; route { AUTH; UP } }",
		},
		"which authentication sets only after": {"budget by {http.auth.user.id}; handle { LOGIN; UP }"},
		"which request_header sets only after": {"budget by {header.X-User}; handle { LOGIN; request_header X-User {http.auth.user.id}; UP }"},
		"read {http.auth.user.id} instead":     {"LOGIN; budget by {header.X-User}; UP { header_up X-User {http.auth.user.id} }"},
		"which vars sets only after":           {"budget cost {vars.price}; handle /a { vars price 5; UP }"},
		"which map sets only after":            {"budget cost {price}; handle { map {path} {price} { default 5 }; UP }"},
		"which a rewrite changes after": {
			"budget cost {query.n}; handle { uri query n 100; UP }",
			"budget cost {query.n}; handle { uri query +n 100; UP }",
			"budget cost {query.n}; handle { uri query -n; UP }",
			"budget cost {query.n}; handle { uri query count>n; UP }",
			"budget cost {query.n}; handle { uri query n 1 100; UP }",
			"budget cost {query.n}; handle { uri replace n=1 n=100; UP }",
			"budget cost {query.n}; handle { rewrite * /x?{query}&n=100; UP }",
			"budget cost {query.n}; UP { rewrite /x?key=1 }",
			"vars n {query.n}; budget cost {vars.n}; UP { rewrite ?n=2 }",
		},
		"which request_body changes after": {
			"budget cost {budget.body.n}; handle { request_body { set 100 }; UP }",
			"budget cost {budget.body}; handle { request_body { set 100 }; UP }",
		},
		"which header_up changes after": {"budget cost {header.X-Count}; UP { header_up X-Count 100 }"},
		"a matcher before it reads {budget.body.model}": {
			big + "budget @big; UP",
			big + "handle @big { budget; UP }",
			big + "vars @big price 5; budget cost {vars.price}; UP",
			"@big not expression `{budget.body.model} == 'small'`; route @big { budget; UP }",
			"map {budget.body.model} {tier} { default big }; @big vars {tier} big; handle @big { budget; UP }",
		},
		"which vars makes from {budget.body.model}": {"vars model {budget.body.model}; budget by {vars.model}; UP"},
		"reach the upstream uncharged": {
			"budget /v1/chat*; handle_path /api/* { UP }",
			"budget /v1/chat*; handle_path /api/* { UP }; UP",
			"budget /v1/chat*; handle /ask { rewrite * /v1/chat; UP }; UP",
			"budget /v1/chat*; handle { rewrite * /v1{uri}; UP }",
			"budget /v1/chat*; UP { rewrite /v1/chat }",
			"budget /v1/chat*; route { uri replace /v0 /v1; UP }",
			"budget /v1/chat; route { uri strip_suffix .json; UP }",
			"handle /v1/* { budget; UP }; handle_path /public/* { UP }",
		},
		"a limit matches only /v1/chat*": {
			"budget limit /v1/chat*; handle_path /api/* { UP }",
			"budget limit /v1/chat*; handle_path /api/* { reverse_proxy /v1/chat* 127.0.0.1:1 }",
			"budget only /v1/* limit /v1/chat*; handle { rewrite /v1/ask /v1/chat; UP }",
		},
		"answers every request": {"route { UP; budget }", "handle { UP }; route { budget; UP }"},
	} {
		for _, site := range sites {
			if _, err := Check(provisionSite(t, site)); err == nil || !strings.HasPrefix(err.Error(), "Caddyfile:7: budget b: ") || !strings.Contains(err.Error(), cause) {
				t.Errorf("%s\nwant an error with %q, got %v", site, cause, err)
			}
		}
	}
}

func TestRoutesThatCountRightLoad(t *testing.T) {
	for _, site := range []string{
		"AUTH; budget by {header.X-User}; UP",
		"handle { budget by {header.X-User}; AUTH; UP }",
		"AUTH; budget by {header.X-User}; handle { AUTH; UP }",
		"budget by {header.Authorization}; handle { AUTH; UP }",
		"budget by {header.Authorization}; UP { header_up Authorization {env.KEY} }",
		"budget by {header.X-Api-Key}; handle { request_header X-Api-Key secret; UP }",
		"vars key {header.X-User}; budget by {vars.key}; handle { AUTH; UP }",
		"budget only /v1/* by {header.X-User}; handle /admin/* { AUTH; OTHER }; UP",
		"budget only /v1/* by {header.X-User}; handle /v1/* { UP }; handle { AUTH; OTHER }",
		"handle /v1/* { budget by {header.X-User}; UP }; handle { AUTH; OTHER }",
		"budget by {header.X-User}; UP || http://b.test { AUTH; OTHER }",
		"LOGIN; budget by {http.auth.user.id}; UP { header_up X-User {http.auth.user.id} }",
		"LOGIN; budget by {http.auth.user.id}; UP; handle_errors { budget by {http.auth.user.id}; OTHER }",
		"vars price 1; budget cost {vars.price}; handle { vars price 2; UP }",
		"budget by {query.key}; handle { uri query key secret; UP }",
		"budget cost {query.n}; handle_path /api/* { rewrite * /v1{uri}; UP }",
		"budget cost {query.n}; UP { rewrite /x?{query}&key=1 }",
		"budget cost {query.n}; UP { rewrite /x?count={query.n} }",
		"budget cost {query.n}; handle { uri query n>count; UP }",
		"budget cost {query.n}; handle /app/* { rewrite * /index.html?; respond ok }; UP",
		"budget cost {query.n}; UP; handle_errors { rewrite * /sorry?code=1; OTHER }",
		"handle { uri query n 100; budget cost {query.n}; UP }",
		"budget cost {header.X-Cost}; UP { header_up -X-Cost }",
		"budget cost {budget.body.n}; handle { request_body { max_size 1MB }; UP }",
		"budget cost {budget.body.n}; handle { request_body { set count={budget.body.n} }; UP }",
		"map {budget.body.model} {price} { default 1 }; budget cost {price}; UP",
		"budget; @small vars {budget.size} small; handle @small { budget; UP }",
		"@small vars {budget.size} small; header @small X-Small yes; budget; UP",
		"budget only /v1/chat*; handle_path /api/* { UP }",
		"budget /api/v1/chat*; handle_path /api/* { UP }",
		"budget /v1/chat*; handle_path /docs/* { OTHER }; UP",
		"budget /v1/*; handle /v1/old { rewrite * /v1/new; UP }; UP",
		"rewrite /ask /v1/chat; handle /v1/* { budget; UP }; handle { rewrite * /site{uri}; UP }",
		"handle_path /a/* { budget; UP }; handle_path /b/* { UP }",
		"handle /v1/* { budget; UP }; handle_path /b/* { budget; UP }",
		"handle /v1/* { budget; UP }; handle_path /staff/* { LOGIN; UP }",
		"handle /v1/* { budget; php_fastcgi 127.0.0.1:1 }; handle { php_fastcgi 127.0.0.1:1 }",
		"budget limit /api/v1/chat*; handle_path /api/* { UP }",
		"budget limit /v1/chat*; handle_path /docs/* { OTHER }; UP",
		"budget only /v1/* limit /v1/chat*; handle_path /api/* { UP }",
		"handle_path /api/* { budget limit /v1/chat*; UP }",
		"route { respond closed 503; budget; UP }",
		"route { reverse_proxy /docs/* 127.0.0.1:2; budget; UP }",
		"budget; invoke loop || &(loop) { invoke /again loop; UP }",
	} {
		if _, err := Check(provisionSite(t, site)); err != nil {
			t.Errorf("%s\n%v", site, err)
		}
	}
}

func TestABudgetIsDirectUnlessARequestCanChangeAfterIt(t *testing.T) {
	for site, want := range map[string]bool{
		"budget; UP": true,
		"rewrite * /x; encode gzip; budget; handle { AUTH; UP { lb_retries 3 } }":               true,
		"budget; UP; handle_errors { rewrite * /sorry; file_server }":                           true,
		"handle /a { budget; UP }; handle_path /b/* { OTHER }":                                  true,
		"budget; UP || http://b.test { handle_path /b/* { UP } }":                               true,
		"budget only /v1/*; handle_path /api/* { UP }":                                          false,
		"budget; route { method POST; UP }":                                                     false,
		"budget; UP { rewrite /x }":                                                             false,
		"budget; UP { handle_response { OTHER } }":                                              false,
		"budget; UP; handle_errors { OTHER }":                                                   false,
		"budget; UP; intercept { handle_response { OTHER } }":                                   false,
		"budget; invoke x || &(x) { rewrite * /x; UP }":                                         false,
		"handle /a { invoke x; UP { rewrite /x } }; handle { invoke x; UP } || &(x) { budget }": false,
	} {
		direct, err := Check(provisionSite(t, site))
		if err != nil || len(direct) != 1 {
			t.Errorf("%s: got %v, %v", site, direct, err)
		}
		for _, got := range direct {
			if got.Direct != want {
				t.Errorf("%s: direct is %t", site, got.Direct)
			}
		}
	}
}

func TestEveryProxyIsFoundOnce(t *testing.T) {
	server := provisionSite(t, "AUTH; intercept { handle_response { UP } }; invoke /a x; invoke /b x; "+
		"handle /c { UP { handle_response { UP } } }; handle_errors { UP } || &(x) { UP }")
	if got := len(Proxies(server)); got != 6 {
		t.Errorf("found %d proxies, want 6", got)
	}
}

func TestAnAuthCheckIsKnownByItsConfig(t *testing.T) {
	for site, want := range map[string]bool{
		"AUTH": true,
		"forward_auth 127.0.0.1:3 { uri /; method POST; @no status 401; handle_response @no { redir * /login } }":        true,
		"UP { method GET; rewrite /check; @ok status 2xx; handle_response @ok { request_header X-User {rp.header.X} } }": true,
		"UP { method GET; rewrite /check; @ok status 200; handle_response @ok { OTHER } }":                               true,
		"UP":                            false,
		"UP { method GET; rewrite /x }": false,
		"UP { @ok status 2xx; handle_response @ok { header X y } }":                                       false,
		"UP { rewrite /x; @ok status 2xx; handle_response @ok { OTHER } }":                                false,
		"UP { method GET; rewrite /x; handle_response { copy_response } }":                                false,
		"UP { method GET; rewrite /x; handle_response { respond done } }":                                 false,
		"UP { method GET; rewrite /x; @bad status 5xx; handle_response @bad { OTHER } }":                  false,
		"UP { method GET; rewrite /x; @file header X-Accel-Redirect *; handle_response @file { OTHER } }": false,
	} {
		if got := isAuthCheck(Proxies(provisionSite(t, site))[0]); got != want {
			t.Errorf("%s: got %t", site, got)
		}
	}
}

func TestAProxyInHandleErrorsIsGuardedByTheBudgetsOfItsSite(t *testing.T) {
	for site, want := range map[string]int{
		"LOGIN; budget; route { budget }; UP; handle_errors 401 { OTHER }": 2,
		"handle /a { budget; UP }; handle_errors { OTHER }":                0,
		"UP; handle_errors { OTHER } || http://b.test { budget; UP }":      0,
	} {
		server := provisionSite(t, site)
		proxies := Proxies(server)
		if got := len(guards(server)[proxies[len(proxies)-1]]); got != want {
			t.Errorf("%s: %d budgets guard the proxy, want %d", site, got, want)
		}
	}
}
