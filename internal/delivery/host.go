// Package delivery is all that leans on how Caddy behaves around a budget. It
// sees each attempt that a reverse_proxy makes, and stops the load of routes that
// could make a budget miscount in a way that it cannot see.
package delivery

import (
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/gateway"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// Host is Caddy as a gateway.Host.
type Host struct{}

// visitVar holds a request's last visit among Caddy's variables.
const visitVar = "budget.visit"

func replacerOf(r *http.Request) *caddy.Replacer {
	return r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
}

func serverOf(r *http.Request) *caddyhttp.Server {
	return r.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
}

// LastVisit implements gateway.Host.
func (Host) LastVisit(r *http.Request) *gateway.Visit {
	v, _ := caddyhttp.GetVar(r.Context(), visitVar).(*gateway.Visit)
	return v
}

// SetLastVisit implements gateway.Host.
func (Host) SetLastVisit(r *http.Request, v *gateway.Visit, first bool) {
	if caddyhttp.SetVar(r.Context(), visitVar, v); first {
		replacerOf(r).Map(v.Provide)
	}
}

// Address implements policy.Server.
func (Host) Address(r *http.Request) string {
	address, _ := caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
	return address
}

// Placeholder implements policy.Server.
func (Host) Placeholder(r *http.Request, name string) (string, bool) {
	return replacerOf(r).GetString(name)
}

// HasPlaceholder implements policy.Server, by trying the name on a made-up request.
func (Host) HasPlaceholder(name string) bool {
	if strings.HasPrefix(name, "http.request.tls.") || strings.HasPrefix(name, "http.request.local") {
		return true // these need a real connection
	}
	probe, _ := http.NewRequest(http.MethodGet, "http://localhost/", nil)
	probe.RemoteAddr = "127.0.0.1:1"
	repl := caddy.NewReplacer()
	caddyhttp.PrepareRequest(probe, repl, nil, new(caddyhttp.Server))
	_, known := repl.Get(name)
	return known
}

// MatchResponse implements policy.Server.
func (Host) MatchResponse(m *policy.ResponseMatcher, status int, header http.Header) bool {
	return caddyhttp.ResponseMatcher(*m).Match(status, header)
}

// RequestID implements gateway.Host.
func (h Host) RequestID(r *http.Request) (id string) {
	// Caddy makes the id when it is first asked for, which is not cheap.
	if serverOf(r).Logs != nil || caddyhttp.GetVar(r.Context(), "uuid") != nil {
		id, _ = h.Placeholder(r, "http.request.uuid")
	}
	return id
}

// AccessLog implements gateway.Host.
func (Host) AccessLog(r *http.Request) gateway.AccessLog {
	if serverOf(r).Logs == nil {
		return nil
	}
	return accessLog{r.Context().Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields)}
}

type accessLog struct{ *caddyhttp.ExtraLogFields }

func (l accessLog) Text(name, value string)           { l.Set(zap.String(name, value)) }
func (l accessLog) Number(name string, value float64) { l.Set(zap.Float64(name, value)) }

// LimitStalls implements gateway.Host. A stricter timeout of the operator's stands.
func (Host) LimitStalls(r *http.Request, patience time.Duration, rate int64) (restore func()) {
	if idle, _ := caddyhttp.IdleTimeoutsFromContext(r.Context()); idle != nil && idle.Deadline.Timeout > patience {
		return idle.Override(patience, rate)
	}
	return func() {}
}

// FullDuplex implements gateway.Host.
func (Host) FullDuplex(r *http.Request) bool { return serverOf(r).EnableFullDuplex }

// Error implements gateway.Host.
func (Host) Error(status int, cause error) error { return caddyhttp.Error(status, cause) }

// Failure implements gateway.Host.
func (Host) Failure(r *http.Request, err error) (status int, ofProxy bool) {
	status = http.StatusInternalServerError
	if failure, ok := errors.AsType[caddyhttp.HandlerError](err); ok && failure.StatusCode != 0 {
		status = failure.StatusCode
	}
	_, ofProxy = replacerOf(r).Get("http.reverse_proxy.duration") // which a proxy sets as it returns
	return status, ofProxy
}

var _ gateway.Host = Host{}
