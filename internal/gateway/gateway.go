// Package gateway takes a request through a budget: route, read, quote, reserve,
// forward, settle and answer. It knows neither the server that it runs in, which
// is its Host, nor any upstream, which is the policy's API.
package gateway

import (
	"context"
	"net/http"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// Host is the server that a gateway runs in.
type Host interface {
	policy.Server
	// LastVisit returns the request's latest visit to a budget, or nil.
	LastVisit(*http.Request) *Visit
	// SetLastVisit records a visit. The first visit of a request is also to be
	// asked for placeholders from then on.
	SetLastVisit(r *http.Request, v *Visit, first bool)
	// RequestID returns the server's own id of a request if anything shows that, or else "".
	RequestID(*http.Request) string
	// AccessLog returns where to note more about a request, or nil if it is not logged.
	AccessLog(*http.Request) AccessLog
	// LimitStalls makes reading the body fail once it is patience behind so many
	// bytes a second, until restore is called.
	LimitStalls(r *http.Request, patience time.Duration, rate int64) (restore func())
	// FullDuplex reports whether a caller on HTTP/1 may read the response while it still sends.
	FullDuplex(*http.Request) bool
	// Error returns an error that the server answers with that status.
	Error(status int, cause error) error
	// Failure says what the error of a later handler means: the status that the
	// server answers it with, and whether it is a proxy's.
	Failure(r *http.Request, err error) (status int, ofProxy bool)
}

// AccessLog takes fields for the server's log of one request.
type AccessLog interface {
	Text(name, value string)
	Number(name string, value float64)
}

// Next is the handlers that come after a budget.
type Next interface {
	ServeHTTP(http.ResponseWriter, *http.Request) error
}

// Gateway is one budget at one place in the routes.
type Gateway struct {
	*Account
	policy *policy.Policy
	// Direct says that nothing after the budget can turn a free request into one
	// that spends. It may be set before the first request.
	Direct bool

	// roomy says that the last request was admitted, and left room for another.
	roomy  atomic.Bool
	recent recentRefusals
}

// New returns the gateway for a policy, whose budget the account belongs to.
func New(p *policy.Policy, account *Account) *Gateway { return &Gateway{Account: account, policy: p} }

// Serve takes a request through the budget.
func (g *Gateway) Serve(w http.ResponseWriter, r *http.Request, next Next) error {
	p := g.policy
	if p.StatusPath != "" && strings.EqualFold(path.Clean(r.URL.Path), p.StatusPath) {
		v := g.enter(w, r)
		defer v.leave()
		return g.serveStatus(w, v)
	}
	effect, match := p.Route(r.Method, r.URL.Path), p.Match
	if effect != api.Free && match != nil && !match.HasPlaceholders {
		// Such a matcher needs no visit, which most free requests are then spared.
		if matches, err := match.Matches(r); err == nil {
			if match = nil; !matches {
				effect = api.Free
			}
		}
	}
	if effect == api.Free && g.Direct || g.Host.LastVisit(r).judgedBy(p.Name) {
		return next.ServeHTTP(w, r)
	}

	v := g.enter(w, r)
	defer v.leave()
	var err error
	if effect != api.Free && match != nil {
		var matches bool
		if matches, err = v.open.reading.Matches(match.Matches); err == nil && !matches {
			effect = api.Free
		}
	}
	switch {
	case effect == api.Free: // it may yet be rewritten; see Proxy.Depart
		v.header = r.Header.Clone()
	case effect == api.Edited && err == nil:
		return g.serveEdited(w, v, next)
	default:
		if refused := v.admit(effect, err); refused != nil {
			v.send(w, &refused.answer)
			return nil
		}
		v.open.ticket.prepare(r.Header)
	}
	return v.forward(w, r, next)
}

// Ledger lends out the store.
type Ledger interface {
	// Acquire returns the store, and keeps it open until Release.
	Acquire() (budget.Store, error)
	Release()
}

// withStore keeps the store open while use runs.
func withStore(ctx context.Context, ledger Ledger, use func(budget.Store, *budget.Hasher) error) error {
	store, err := ledger.Acquire()
	if err != nil {
		return err
	}
	defer ledger.Release()
	hasher, err := store.Hasher(ctx)
	if err != nil {
		return err
	}
	return use(store, hasher)
}
