// Package llm tests the language-model APIs through the binary, with the official
// SDKs, against a stand-in provider's own bill. It is a package of its own because
// the SDKs are slow to compile.
package llm

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/examples/chat/standin"
)

const (
	chatPath  = "/v1/chat/completions"
	millionth = standin.Dollar / 1_000_000
)

// provider is a stand-in that plays the script which a call's header names.
type provider struct {
	standin.Provider
	url     string
	scripts sync.Map
	serial  atomic.Int64
	// usual is the script of a call that names none.
	usual standin.Script
}

const scriptHeader = "Test-Script"

func newProvider(t *testing.T, usual standin.Script) *provider {
	p := &provider{usual: usual}
	p.Script = func(r *http.Request) standin.Script {
		if script, named := p.scripts.Load(r.Header.Get(scriptHeader)); named {
			return script.(standin.Script)
		}
		return p.usual
	}
	server := httptest.NewServer(p)
	t.Cleanup(server.Close)
	p.url = server.URL
	return p
}

// name returns the value of scriptHeader that plays a script.
func (p *provider) name(script standin.Script) string {
	name := fmt.Sprint(p.serial.Add(1))
	p.scripts.Store(name, script)
	return name
}

func (p *provider) header(script standin.Script) string { return scriptHeader + ": " + p.name(script) }

func pricesPath(t *testing.T) string {
	return filepath.Join(harness.Root(t), "examples", "chat", "prices.json")
}

// rig is a gateway with a budget for each API, both with the same lines.
type rig struct {
	*harness.Caddy
	*provider
	t *testing.T
}

func newRig(t *testing.T, lines string) *rig {
	t.Helper()
	p := newProvider(t, standin.Script{})
	lines = fmt.Sprintf("prices %q\n%s", pricesPath(t), lines)
	return &rig{t: t, provider: p, Caddy: harness.Start(t, harness.Site(fmt.Sprintf(`
		handle /v1/messages* {
			budget anthropic {
				api anthropic
				%[1]s
			}
			reverse_proxy %[2]s {
				header_up X-Api-Key %[3]s
			}
		}
		handle {
			budget openai {
				api openai
				%[1]s
			}
			reverse_proxy %[2]s {
				header_up Authorization "Bearer %[3]s"
			}
		}`, lines, p.url, standin.Key)))}
}

// used returns the sum of a limit's counters.
func used(t *testing.T, c *harness.Caddy, budget, limit string) (sum float64) {
	t.Helper()
	var usage struct{ Counters []struct{ Used float64 } }
	c.Admin(http.MethodGet, "/budget/usage?budget="+budget+"&limit="+limit, "").Want(t, 200).Decode(t, &usage)
	for _, counter := range usage.Counters {
		sum += counter.Used
	}
	return sum
}

func dollars(n float64) standin.Picodollars {
	return standin.Picodollars(math.Round(n*1e6)) * millionth
}

// wantLedgerEqualsBill waits until a limit in USD is what the provider billed under
// a label, to a millionth of a dollar a call and never less.
func wantLedgerEqualsBill(t *testing.T, c *harness.Caddy, p *provider, budget, limit, label string) {
	t.Helper()
	var ledger standin.Picodollars
	var bill standin.Item
	var calls int
	defer func() {
		t.Logf("%s: the ledger has %s, and the bill is %s for %d calls", budget, ledger, bill.Price, calls)
	}()
	harness.Eventually(t, "the ledger to equal the bill", func() bool {
		ledger = dollars(used(t, c, budget, limit))
		bill, calls = p.Total(label)
		return calls > 0 && bill.Price <= ledger && ledger <= bill.Price+standin.Picodollars(calls)*millionth
	})
}

type object = map[string]any

func chatBody(prompt string, members object) string {
	request := object{"model": "demo-gpt", "messages": []object{{"role": "user", "content": prompt}}}
	for name, value := range members {
		request[name] = value
	}
	body, _ := json.Marshal(request)
	return string(body)
}

func text(bytes int) string { return strings.Repeat("a", bytes) }

// gate holds a call at one piece of its answer.
type gate struct {
	reached chan struct{}
	open    context.CancelFunc
	script  standin.Script
}

func newGate(t *testing.T, piece int) *gate {
	opened, open := context.WithCancel(t.Context())
	g := &gate{reached: make(chan struct{}), open: open}
	g.script.Before = func(at int) {
		if at == piece {
			close(g.reached)
			<-opened.Done()
		}
	}
	return g
}
