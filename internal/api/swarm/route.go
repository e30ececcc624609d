package swarm

import (
	"net/http"
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/api/swarm/reconcile"
)

// operation is what a request does.
type operation uint8

// The operations. Those from opAcquire on spend.
const (
	opFree operation = iota
	opPoolStatus
	opPoolStock
	opPoolCheck
	opListStamps
	opMoveFunds // in a way that no limit covers
	opAcquire
	opBuy
	opForOwner
	opExtend
	opBeeBuy
	opBeeTopUp
	opBeeDilute
	operations
)

// operationNames holds what the journal calls each operation that spends.
var operationNames = [operations]string{
	opAcquire: "acquire", opBuy: reconcile.OpBuy, opForOwner: reconcile.OpForOwner, opExtend: "extend",
	opBeeBuy: reconcile.OpBuy, opBeeTopUp: reconcile.OpTopUp, opBeeDilute: reconcile.OpDilute,
}

// route is an operation and the parts of the path that it takes.
type route struct {
	op   operation
	args [2]string
}

// pattern is a method and the end of a path, in which "*" is any segment.
type pattern struct {
	method string
	ending []string
	op     operation
}

func on(method, ending string, op operation) pattern {
	return pattern{method, strings.Split(ending, "/"), op}
}

// router recognises the routes of one API. The first pattern that matches wins.
type router []pattern

var (
	poolRoutes = router{
		on(http.MethodPost, "pool/acquire", opAcquire),
		on(http.MethodPost, "pool/check", opPoolCheck),
		on(http.MethodGet, "pool/status", opPoolStatus),
		on(http.MethodGet, "pool/available", opPoolStock),
		on(http.MethodGet, "stamps", opListStamps),
	}
	stampRoutes = router{
		on(http.MethodPost, "stamps", opBuy),
		on(http.MethodPost, "stamps/for-owner", opForOwner),
		on(http.MethodPatch, "stamps/*/extend", opExtend),
	}
	beeRoutes = router{
		on(http.MethodPost, "pss/send/*/*", opFree), // its topic is any word, also one of those below
		on(http.MethodPost, "stamps/*/*", opBeeBuy),
		on(http.MethodPatch, "stamps/topup/*/*", opBeeTopUp),
		on(http.MethodPatch, "stamps/dilute/*/*", opBeeDilute),
		on(http.MethodPost, "stake/*", opMoveFunds),
		on(http.MethodDelete, "stake", opMoveFunds),
		on(http.MethodDelete, "stake/withdrawable", opMoveFunds),
		on(http.MethodPost, "chequebook/deposit", opMoveFunds),
		on(http.MethodPost, "chequebook/withdraw", opMoveFunds),
		on(http.MethodPost, "chequebook/cashout/*", opMoveFunds),
		on(http.MethodPost, "wallet/withdraw/*", opMoveFunds),
		on(http.MethodPost, "transactions/*", opMoveFunds),
		on(http.MethodDelete, "transactions/*", opMoveFunds),
	}
)

// Route implements api.API.
func (r router) Route(method, decodedPath string) api.Effect {
	switch op := r.find(method, decodedPath).op; {
	case op == opFree:
		return api.Free
	case op == opMoveFunds:
		return api.Closed
	case op < opAcquire:
		return api.Edited
	}
	return api.Spends
}

// find recognises a request by its method and its percent-decoded path.
//
// It takes more spellings than the upstreams do, since a rewrite or a later
// version may accept them. That is safe: what the upstream turns down is given back.
func (r router) find(method, decodedPath string) route {
	var cleaned string
	for _, p := range r {
		if !strings.EqualFold(method, p.method) {
			continue
		}
		if cleaned == "" {
			cleaned = clean(decodedPath)
		}
		if found, ok := p.match(cleaned); ok {
			return found
		}
	}
	return route{}
}

func clean(p string) string {
	last := strings.LastIndexByte(p, '/') + 1
	if cut := strings.IndexAny(p[last:], "#;"); cut >= 0 {
		p = p[:last+cut]
	}
	return path.Clean(strings.TrimRightFunc(p, unicode.IsSpace))
}

func (p pattern) match(rest string) (found route, ok bool) {
	arg := len(found.args)
	for _, want := range slices.Backward(p.ending) {
		slash := strings.LastIndexByte(rest, '/')
		segment := rest[slash+1:]
		rest = rest[:max(slash, 0)]
		if want == "*" && segment != "" {
			arg--
			found.args[arg] = segment
		} else if !strings.EqualFold(segment, want) {
			return route{}, false
		}
	}
	found.op = p.op
	return found, true
}
