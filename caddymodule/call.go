package caddymodule

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
	"github.com/caddy-budget/caddy-budget/internal/swarm"
)

// call is one request's way through one budget.
type call struct {
	*Handler
	r    *http.Request
	repl *caddy.Replacer
	// earlier is the call before this one on the same request. Unless it has
	// ended, this one runs inside it.
	earlier *call
	ended   bool
	// stopped says that a budget inside this one kept the request from the upstream.
	stopped bool

	store  budget.Store // nil once released
	hasher *budget.Hasher

	origin  origin.Origin
	bucket  string
	size    string
	order   swarm.Order
	body    *strictjson.Document
	bodyErr error
	held    heldBody
	// unreadable is the first error of a placeholder that was read for a matcher.
	unreadable error

	request  budget.Request
	charges  [2]budget.Charge // room for most requests
	exchange *exchange        // nil until the request is forwarded
}

// callVar holds a request's last call among Caddy's variables.
const callVar = "budget.call"

func lastCall(r *http.Request) *call {
	c, _ := caddyhttp.GetVar(r.Context(), callVar).(*call)
	return c
}

func (h *Handler) begin(r *http.Request) *call {
	ctx := r.Context()
	c := &call{Handler: h, r: r, repl: ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer), earlier: lastCall(r)}
	if values := r.Header["Origin"]; len(values) == 1 {
		c.origin, _ = origin.Parse(values[0]) // one that is malformed is unlisted
	}
	c.bucket = h.gate.Bucket(nil, c.origin)
	caddyhttp.SetVar(ctx, callVar, c)
	if c.earlier == nil {
		c.repl.Map(c.provide)
	}
	return c
}

func (c *call) end() { c.ended = true }

// acquireStore keeps the ledger open until releaseStore.
func (c *call) acquireStore() (err error) {
	c.app.activate()
	if c.store, err = c.app.ledger.acquire(); err == nil {
		c.hasher, err = c.store.Hasher(c.r.Context())
	}
	return err
}

func (c *call) releaseStore() {
	if c.store != nil {
		c.store = nil
		c.app.ledger.release()
	}
}

// provide gives Caddy the {budget.*} placeholders of the innermost call.
func (c *call) provide(name string) (any, bool) {
	if !strings.HasPrefix(name, "budget.") {
		return nil, false
	}
	last := lastCall(c.r)
	for open := last; open != nil; open = open.earlier {
		if !open.ended {
			return open.lookUp(name)
		}
	}
	return last.lookUp(name)
}

func (c *call) lookUp(name string) (any, bool) {
	switch name {
	case "budget.origin":
		return c.bucket, true
	case "budget.size":
		return c.size, true
	}
	p := newPlaceholder(name)
	if p.source == fromCaddy {
		return nil, false
	}
	value, err := c.value(p)
	if err != nil && c.unreadable == nil {
		c.unreadable = err
	}
	return value, true
}

func (c *call) accessLogged() bool {
	server, _ := c.r.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	return server != nil && server.Logs != nil
}

// requestID returns Caddy's id of the request if anything else shows it, and
// otherwise a cheaper one.
func (c *call) requestID() string {
	if c.accessLogged() || caddyhttp.GetVar(c.r.Context(), "uuid") != nil {
		id, _ := c.repl.GetString("http.request.uuid")
		return id
	}
	var id [8]byte
	binary.BigEndian.PutUint64(id[:], rand.Uint64())
	return hex.EncodeToString(id[:])
}

// logAccess adds the outcome to the access log, with the key and cost of the
// charge that refused or, if that is nil, of the request.
func (c *call) logAccess(outcome string, refused *budget.Charge) {
	if !c.accessLogged() {
		return
	}
	extra := c.r.Context().Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields)
	key, cost := "", c.request.Cost()
	for i := 0; i < len(c.request.Charges) && key == ""; i++ {
		key = c.request.Charges[i].Key
	}
	if refused != nil {
		key, cost = cmp.Or(refused.Key, key), refused.Cost
		extra.Set(zap.String("budget_limit", refused.Limit.Name))
	}
	extra.Set(zap.String("budget", c.Name))
	extra.Set(zap.String("budget_key", key))
	extra.Set(zap.Float64("budget_cost", cost.Float()))
	extra.Set(zap.String("budget_outcome", outcome))
}
