package harness

import (
	"encoding/json"
	"math/big"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"
)

// Serve runs handler on loopback until the test ends, and returns its host and port.
func Serve(t T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.Listener.Addr().String()
}

// Behaviour is how a stand-in treats one spending request. The zero value is
// a prompt and ordinary answer.
type Behaviour struct {
	// Delay and Hold keep the answer back, for a time and until Hold is closed.
	// The money is gone before either.
	Delay time.Duration
	Hold  <-chan struct{}
	// Status replaces the answer with an error. A 500 or 502 follows a spend;
	// with any other, nothing is spent.
	Status int
	// Code is the error's detail.code, as swarm_connect gives it.
	Code string
	// Drop closes the connection after the spend, without an answer.
	Drop bool
	// Cut closes the connection in the middle of the answer's body.
	Cut bool
	// Header is added to the answer.
	Header http.Header
}

// Spend is one thing that a stand-in handed over or paid for.
type Spend struct {
	At time.Time
	// Kind is acquire, buy, for-owner, extend, topup or dilute.
	Kind          string
	Batch, TxHash string
	Depth         int
	// PLUR is the price paid; 10^16 PLUR are one BZZ.
	PLUR *big.Int
	// Header is the request's.
	Header http.Header
}

// Upstream is what the stand-ins share: an address, a script and a record.
type Upstream struct {
	// Addr is the host and port.
	Addr string

	t          T
	closing    chan struct{}
	mu         sync.Mutex
	script     func(*http.Request) Behaviour
	deliveries int
	spends     []Spend
}

func (u *Upstream) start(t T, handler http.HandlerFunc) {
	u.t, u.closing = t, make(chan struct{})
	u.Behave(Behaviour{})
	u.Addr = Serve(t, handler)
	t.Cleanup(func() { close(u.closing) })
}

// Behave sets how spending requests are treated from now on.
func (u *Upstream) Behave(b Behaviour) {
	u.Script(func(*http.Request) Behaviour { return b })
}

// Script lets choose decide for each spending request, one at a time.
func (u *Upstream) Script(choose func(*http.Request) Behaviour) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.script = choose
}

// Hold keeps all answers back until release is called.
func (u *Upstream) Hold() (release func()) {
	hold := make(chan struct{})
	u.Behave(Behaviour{Hold: hold})
	return sync.OnceFunc(func() { close(hold) })
}

// Deliveries returns how many requests reached a spending route, whatever came of them.
func (u *Upstream) Deliveries() int {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.deliveries
}

// WaitDeliveries waits until there have been at least n Deliveries.
func (u *Upstream) WaitDeliveries(n int) {
	u.t.Helper()
	Eventually(u.t, "the upstream has got the requests", func() bool { return u.Deliveries() >= n })
}

// Spends returns the record, oldest first.
func (u *Upstream) Spends() []Spend {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.spends)
}

// Paid returns the PLUR of all Spends.
func (u *Upstream) Paid() *big.Int {
	sum := new(big.Int)
	for _, spend := range u.Spends() {
		sum.Add(sum, spend.PLUR)
	}
	return sum
}

// answer is a stand-in's ordinary reply to a spending request.
type answer struct {
	status int
	body   any
	spend  *Spend // nil if it costs nothing
	apply  func() // if set, it is run when the spend takes place
}

type object = map[string]any

// deliver records a spending request and replies as the script says.
func (u *Upstream) deliver(w http.ResponseWriter, r *http.Request, a answer) {
	u.mu.Lock()
	b := u.script(r)
	u.deliveries++
	if a.spend != nil && (b.Status == 0 || b.Status == http.StatusInternalServerError || b.Status == http.StatusBadGateway) {
		a.spend.At, a.spend.Header = time.Now(), r.Header
		u.spends = append(u.spends, *a.spend)
		if a.apply != nil {
			a.apply()
		}
	}
	u.mu.Unlock()

	if b.Hold != nil {
		select {
		case <-b.Hold:
		case <-u.closing:
		}
	}
	if b.Delay > 0 {
		select {
		case <-time.After(b.Delay):
		case <-u.closing:
		}
	}
	for name, values := range b.Header {
		w.Header()[name] = values
	}
	if b.Status != 0 {
		a = failure(b.Status, http.StatusText(b.Status))
	}
	if b.Code != "" {
		a.body = object{"detail": object{"code": b.Code}}
	}
	if b.Cut {
		w.Header().Set("Content-Length", "1000")
		a.write(w)
		w.(http.Flusher).Flush()
	}
	if b.Cut || b.Drop {
		panic(http.ErrAbortHandler)
	}
	a.write(w)
}

func (a answer) write(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(a.status)
	_ = json.NewEncoder(w).Encode(a.body) // the caller may have gone
}

func failure(status int, message string) answer {
	return answer{status: status, body: object{"code": status, "message": message}}
}

// BatchID is a batch of depth 20 that every stand-in Bee knows.
var BatchID = strings.Repeat("ab", 32)
