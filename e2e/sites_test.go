// Package e2e tests the real binary from outside, as operators and callers meet it.
package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

const (
	appOrigin   = "https://app.example"
	otherOrigin = "https://other.example"
	fromApp     = "Origin: " + appOrigin

	// leftPath is the status_path of every budget that guardedSite makes.
	leftPath = "/left"
)

// guardedSite returns a Caddyfile with one budget in front of an upstream.
func guardedSite(name, lines, upstream string, globals ...string) string {
	return harness.Site(fmt.Sprintf("budget %s {\nstatus_path %s\n%s\n}\nreverse_proxy %s", name, leftPath, lines, upstream), globals...)
}

func guardedPool(pool *harness.Pool, lines string, globals ...string) string {
	return guardedSite("pool", "api swarm_pool\n"+lines, pool.Addr, globals...)
}

func servePool(t *testing.T, lines string) (*harness.Caddy, *harness.Pool) {
	t.Helper()
	pool := harness.NewPool(t)
	return harness.Start(t, guardedPool(pool, lines)), pool
}

func serveStamps(t *testing.T, lines string) (*harness.Caddy, *harness.Pool) {
	t.Helper()
	pool := harness.NewPool(t)
	return harness.Start(t, guardedSite("stamps", "api swarm_stamps "+pool.Bee.Addr+"\n"+lines, pool.Addr)), pool
}

func serveWallet(t *testing.T, lines string) (*harness.Caddy, *harness.Bee) {
	t.Helper()
	bee := harness.NewBee(t)
	return harness.Start(t, guardedSite("wallet", "api bee "+bee.Addr+"\n"+lines, bee.Addr)), bee
}

// serveGeneral puts a budget without an api in front of a mirrorAPI.
func serveGeneral(t *testing.T, lines string, globals ...string) *harness.Caddy {
	t.Helper()
	return harness.Start(t, guardedSite("api", lines, mirrorAPI(t), globals...))
}

// mirrorAPI starts an upstream that answers with the request's body, the status
// in its Reply-Status header, and a header X for each Reply-X.
func mirrorAPI(t *testing.T) string {
	return harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Content-Type", "application/json")
		for name, values := range r.Header {
			if name, ok := strings.CutPrefix(name, "Reply-"); ok {
				w.Header()[name] = values
			}
		}
		status := http.StatusOK
		_, _ = fmt.Sscan(r.Header.Get("Reply-Status"), &status)
		w.WriteHeader(status)
		_, _ = w.Write(body)
	})
}

// leftLine is one limit as status_path shows it.
type leftLine struct {
	Limit, Size                string
	Allowance, Used, Remaining json.Number
	ResetsAt                   string `json:"resets_at"`
}

// leftOf asks status_path for "limit" or "limit/size".
func leftOf(t *testing.T, c *harness.Caddy, counter string, headers ...string) leftLine {
	t.Helper()
	var status struct{ Limits []leftLine }
	c.Get(leftPath, headers...).Want(t, 200).Decode(t, &status)
	limit, size, _ := strings.Cut(counter, "/")
	for _, line := range status.Limits {
		if line.Limit == limit && line.Size == size {
			return line
		}
	}
	t.Fatalf("the status has no line for %s: %+v", counter, status.Limits)
	return leftLine{}
}

func wantUse(t *testing.T, c *harness.Caddy, counter string, want any, headers ...string) {
	t.Helper()
	if got := leftOf(t, c, counter, headers...).Used; got.String() != fmt.Sprint(want) {
		t.Errorf("%s has used %s, want %v", counter, got, want)
	}
}

// wantRoom checks that exactly want more calls succeed, and returns the refusal that follows.
func wantRoom(t *testing.T, want int, call func() harness.Response) harness.Response {
	t.Helper()
	for n := range want {
		if r := call(); r.Status/100 != 2 {
			t.Fatalf("only %d of %d calls passed, then: %v", n, want, r)
		}
	}
	r := call()
	if r.Status != http.StatusTooManyRequests {
		t.Fatalf("want a refusal after %d calls, got %v", want, r)
	}
	return r
}

func acquiring(c *harness.Caddy, origin, size string, headers ...string) func() harness.Response {
	return func() harness.Response { return c.Acquire(origin, size, headers...) }
}

func getting(c *harness.Caddy, path string, headers ...string) func() harness.Response {
	return func() harness.Response { return c.Get(path, headers...) }
}

// inBackground starts a call, and returns a function that waits for its answer.
func inBackground(call func() harness.Response) func() harness.Response {
	done := make(chan harness.Response, 1)
	go func() { done <- call() }()
	return func() harness.Response { return <-done }
}

func wantDelivered(t *testing.T, upstream interface{ Deliveries() int }, want int) {
	t.Helper()
	if got := upstream.Deliveries(); got != want {
		t.Errorf("the upstream got %d spending requests, want %d", got, want)
	}
}

// wantWords and wantNoWords ignore case.
func wantWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(strings.ToLower(text), strings.ToLower(word)) {
			t.Errorf("%q is missing from: %.2000s", word, text)
		}
	}
}

func wantNoWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if at := strings.Index(strings.ToLower(text), strings.ToLower(word)); at >= 0 {
			t.Errorf("%q should not be in: %.600q", word, text[max(0, min(at, len(text))-300):])
		}
	}
}

func wantHeaderValue(t *testing.T, r harness.Response, name string, want ...string) {
	t.Helper()
	if got := r.Header.Values(name); fmt.Sprintf("%q", got) != fmt.Sprintf("%q", want) {
		t.Errorf("header %s is %q, want %q, in %v", name, got, want, r)
	}
}

func joinedHeader(r harness.Response, name string) string {
	return strings.Join(r.Header.Values(name), ", ")
}
