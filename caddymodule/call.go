package caddymodule

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/http"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// call is one request's way through one budget.
type call struct {
	*Handler
	r    *http.Request
	repl *caddy.Replacer
	*visit
	// stopped says that a budget inside this one kept the request from the upstream.
	stopped bool
	// refused says that a limit had no room.
	refused bool

	store  budget.Store // nil once released
	hasher *budget.Hasher

	origin  origin.Origin
	order   swarm.Order
	body    *strictjson.Document
	bodyErr error
	// unreadable is the first error of a placeholder that was read for a matcher.
	unreadable error

	request budget.Request
	charges [2]budget.Charge // room for most requests
	// spareID is a request id that was made, and not used if the call is refused.
	spareID  string
	exchange *exchange // nil until the request is forwarded
}

// spareCalls holds calls that a limit refused. Nothing refers to those any more,
// and in a flood, making them anew is a good part of the cost.
var spareCalls = sync.Pool{New: func() any { return new(call) }}

// begin starts a call, after the given visit if there was one.
func (h *Handler) begin(r *http.Request, earlier *visit) *call {
	ctx, c := r.Context(), spareCalls.Get().(*call)
	c.Handler, c.r, c.repl = h, r, ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	if values := r.Header["Origin"]; len(values) == 1 {
		c.origin, _ = origin.Parse(values[0]) // one that is malformed is unlisted
	}
	c.visit = &visit{budget: h.Name, bucket: h.gate.Bucket(nil, c.origin), call: c, earlier: earlier}
	caddyhttp.SetVar(ctx, visitVar, c.visit)
	if earlier != nil {
		earlier.later = c.visit
	} else {
		c.repl.Map(c.provide)
	}
	return c
}

func (c *call) end() {
	c.releaseStore()
	if c.call = nil; c.refused {
		*c = call{spareID: c.spareID}
		spareCalls.Put(c)
	}
}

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
	if c.spareID == "" {
		c.spareID = hex.EncodeToString(binary.BigEndian.AppendUint64(make([]byte, 0, 8), rand.Uint64()))
	}
	return c.spareID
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
