package gateway

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/body"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// rig is a gateway on a real ledger, with itself for a host.
type rig struct {
	t       *testing.T
	gateway *Gateway
	store   budget.Store
	events  []budget.Event
}

func newRig(t *testing.T, config string, kinds ...api.Kind) *rig {
	t.Helper()
	r, c := &rig{t: t}, &policy.Config{Name: "b"}
	r.must(json.Unmarshal([]byte(config), c))
	p, err := policy.Compile(c, policy.Setting{Server: r, Kinds: kinds})
	r.must(err)
	r.store, err = boltstore.Open(filepath.Join(t.TempDir(), "ledger.db"), boltstore.Options{Log: logs.Logger})
	r.must(err)
	t.Cleanup(func() { r.must(r.store.Close()) })
	r.store.Configure(p.Limits, budget.DefaultRetain)
	shared := &Shared{Host: r, Ledger: r, Bodies: body.NewPool(), Observer: r, Accounts: map[string]*Account{}}
	r.gateway = New(p, shared.NewAccount(p.Budget))
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

type nextFunc func(http.ResponseWriter, *http.Request) error

func (f nextFunc) ServeHTTP(w http.ResponseWriter, r *http.Request) error { return f(w, r) }

// reply is what an upstream does with one attempt. Without a status, it does not
// answer, and with unreachable it does not get the request either.
type reply struct {
	status      int
	header      http.Header
	body        string
	unreachable bool
}

// upstream records what it gets.
type upstream struct{ got []string }

var errProxy = errors.New("the proxy failed")

// proxy makes an attempt for each reply, as a proxy that retries does, and passes on the last.
func (u *upstream) proxy(replies ...reply) nextFunc {
	return func(w http.ResponseWriter, r *http.Request) error {
		for _, reply := range replies {
			out := r.Clone(r.Context())
			trip, err := rigProxy.Depart((*rig)(nil).LastVisit(r), out)
			if err != nil {
				w.WriteHeader(statusCancelled)
				return nil
			}
			if trip != nil {
				trip.Begin(out.Context())
			}
			if !reply.unreachable && (trip == nil || trip.Sending()) {
				sent, err := io.ReadAll(out.Body)
				if err != nil {
					trip.Finish(true, true, 0)
					return errProxy
				}
				u.got = append(u.got, string(sent))
			}
			if trip != nil {
				trip.Finish(true, !reply.unreachable, reply.status)
			}
		}
		last := replies[len(replies)-1]
		if last.status == 0 {
			return errProxy
		}
		for name, values := range last.header {
			w.Header()[name] = values
		}
		w.WriteHeader(last.status)
		for part := range slices.Chunk([]byte(last.body), 7) {
			if _, err := w.Write(part); err != nil {
				return err
			}
		}
		return nil
	}
}

type lastVisitKey struct{}

func (r *rig) post(body io.Reader, next Next, headers ...string) *httptest.ResponseRecorder {
	request := httptest.NewRequestWithContext(context.WithValue(r.t.Context(), lastVisitKey{}, new(*Visit)), http.MethodPost, "/call", body)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Add(name, value)
	}
	w := httptest.NewRecorder()
	if err := r.gateway.Serve(w, request, next); err != nil && w.Body.Len() == 0 {
		w.Code = http.StatusBadGateway
	}
	return w
}

// used returns what a limit has used, over all its keys.
func (r *rig) used(limit string) string {
	r.t.Helper()
	counters, err := r.store.Counters(r.t.Context(), budget.CounterQuery{Limit: r.gateway.policy.Limit(limit), Count: 100})
	r.must(err)
	var sum budget.Amount
	for _, c := range counters {
		sum += c.Standing.Used
	}
	return sum.String()
}

func (r *rig) want(w *httptest.ResponseRecorder, status int, limit, used string) {
	r.t.Helper()
	if got := r.used(limit); w.Code != status || got != used {
		r.t.Errorf("got status %d with %s used, want %d with %s; the answer was %q", w.Code, got, status, used, w.Body)
	}
}

func (r *rig) Acquire() (budget.Store, error)           { return r.store, nil }
func (*rig) Release()                                   {}
func (*rig) Decided(*budget.Request, bool)              {}
func (*rig) Settled(*budget.Request, budget.Settlement) {}
func (*rig) Failed(string, error)                       {}
func (r *rig) Report(e budget.Event)                    { r.events = append(r.events, e) }

func (*rig) LastVisit(r *http.Request) *Visit { return *r.Context().Value(lastVisitKey{}).(**Visit) }
func (*rig) SetLastVisit(r *http.Request, v *Visit, _ bool) {
	*r.Context().Value(lastVisitKey{}).(**Visit) = v
}
func (*rig) Address(*http.Request) string                           { return "192.0.2.1" }
func (*rig) Placeholder(*http.Request, string) (string, bool)       { return "", false }
func (*rig) HasPlaceholder(string) bool                             { return true }
func (*rig) RequestID(*http.Request) string                         { return "" }
func (*rig) AccessLog(*http.Request) AccessLog                      { return nil }
func (*rig) LimitStalls(*http.Request, time.Duration, int64) func() { return func() {} }
func (*rig) FullDuplex(*http.Request) bool                          { return false }
func (*rig) Error(_ int, cause error) error                         { return cause }
func (*rig) Failure(_ *http.Request, err error) (status int, ok bool) {
	return 502, errors.Is(err, errProxy)
}
func (*rig) MatchResponse(m *policy.ResponseMatcher, status int, _ http.Header) bool {
	return slices.Contains(m.StatusCode, status)
}

var rigProxy = new(Proxy)
