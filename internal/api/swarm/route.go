// Package swarm knows what the three Swarm APIs spend: swarm_connect's pool,
// its stamp API, and the Bee node behind both.
package swarm

import (
	"net/http"
	"path"
	"slices"
	"strings"
	"unicode"
)

// API is a kind of upstream.
type API string

// The APIs.
const (
	Pool   API = "swarm_pool"
	Stamps API = "swarm_stamps"
	Bee    API = "bee"
)

// Buys reports whether each spending request is a purchase, with a price in BZZ.
func (api API) Buys() bool { return api == Stamps || api == Bee }

// Op is what a request does.
type Op uint8

// The operations. Those from Acquire on spend.
const (
	Free Op = iota
	PoolStatus
	Forbidden // moves funds in a way that no limit covers
	Acquire
	Buy
	Extend
	BeeBuy
	BeeTopUp
	BeeDilute
)

// Spends reports whether the operation is charged.
func (op Op) Spends() bool { return op >= Acquire }

// Route is an operation and the parts of the path that it takes.
type Route struct {
	Op   Op
	args [2]string
}

// pattern is a method and the end of a path, in which "*" is any segment.
type pattern struct {
	method string
	ending []string
	op     Op
}

func on(method, ending string, op Op) pattern {
	return pattern{method, strings.Split(ending, "/"), op}
}

var patterns = map[API][]pattern{
	Pool: {
		on(http.MethodPost, "pool/acquire", Acquire),
		on(http.MethodGet, "pool/status", PoolStatus),
	},
	Stamps: {
		on(http.MethodPost, "stamps", Buy),
		on(http.MethodPost, "stamps/for-owner", Buy),
		on(http.MethodPatch, "stamps/*/extend", Extend),
	},
	Bee: {
		on(http.MethodPost, "stamps/*/*", BeeBuy),
		on(http.MethodPatch, "stamps/topup/*/*", BeeTopUp),
		on(http.MethodPatch, "stamps/dilute/*/*", BeeDilute),
		on(http.MethodPost, "stake/*", Forbidden),
		on(http.MethodDelete, "stake", Forbidden),
		on(http.MethodDelete, "stake/withdrawable", Forbidden),
		on(http.MethodPost, "chequebook/deposit", Forbidden),
		on(http.MethodPost, "chequebook/withdraw", Forbidden),
		on(http.MethodPost, "chequebook/cashout/*", Forbidden),
		on(http.MethodPost, "wallet/withdraw/*", Forbidden),
		on(http.MethodPost, "transactions/*", Forbidden),
		on(http.MethodDelete, "transactions/*", Forbidden),
	},
}

// Router recognises the routes of one API.
type Router []pattern

// Router returns the API's router.
func (api API) Router() Router { return patterns[api] }

// Route recognises a request by its method and its percent-decoded path.
//
// It takes more spellings than the upstreams do, since a rewrite or a later
// version may accept them. That is safe: what the upstream turns down is given back.
func (r Router) Route(method, decodedPath string) Route {
	var cleaned string
	for _, p := range r {
		if !strings.EqualFold(method, p.method) {
			continue
		}
		if cleaned == "" {
			cleaned = clean(decodedPath)
		}
		if route, ok := p.match(cleaned); ok {
			return route
		}
	}
	return Route{}
}

func clean(p string) string {
	last := strings.LastIndexByte(p, '/') + 1
	if cut := strings.IndexAny(p[last:], "#;"); cut >= 0 {
		p = p[:last+cut]
	}
	return path.Clean(strings.TrimRightFunc(p, unicode.IsSpace))
}

func (p pattern) match(rest string) (route Route, ok bool) {
	arg := len(route.args)
	for _, want := range slices.Backward(p.ending) {
		slash := strings.LastIndexByte(rest, '/')
		segment := rest[slash+1:]
		rest = rest[:max(slash, 0)]
		if want == "*" && segment != "" {
			arg--
			route.args[arg] = segment
		} else if !strings.EqualFold(segment, want) {
			return Route{}, false
		}
	}
	route.Op = p.op
	return route, true
}

// GasHeaders are the request headers with which a caller of Bee could name any fee.
var GasHeaders = [...]string{"Gas-Price", "Gas-Limit"}
