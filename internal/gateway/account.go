package gateway

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"net/http"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/body"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/meter"
)

// Shared is what all budgets of one config have in common.
type Shared struct {
	Host     Host
	Ledger   Ledger
	Bodies   *body.Pool
	Observer Observer
	// Fleet says that other gateways may share the ledger.
	Fleet bool
	// Accounts holds each budget's account, by name.
	Accounts map[string]*Account
}

// Observer is told what happens, on the request's goroutine. It must neither
// block nor keep what it is given.
type Observer interface {
	Decided(r *budget.Request, admitted bool)
	Settled(*budget.Request, budget.Settlement)
	// Failed is told that a budget cannot use the store.
	Failed(budget string, err error)
	Report(budget.Event)
}

// Account is one budget, however many places in the routes have it. It puts
// requests to the store, and sees that each decision is counted and observed.
type Account struct {
	*Shared
	Budget *budget.Budget
	Meter  *meter.Meter
	// changes rises whenever a request changes a counter.
	changes atomic.Uint64
}

// NewAccount opens a budget's account.
func (s *Shared) NewAccount(b *budget.Budget) *Account {
	a := &Account{Shared: s, Budget: b, Meter: meter.New(b)}
	s.Accounts[b.Name] = a
	return a
}

// started is for timing: time.Since reads one clock, where time.Now reads two.
var started = time.Now()

func uptime() time.Duration { return time.Since(started) }

// reserve puts r to the store. If a limit has no room, it returns no reservation
// and no error, and the caller tries something else or calls refused.
func (a *Account) reserve(ctx context.Context, store budget.Store, r *budget.Request) (budget.Reservation, error) {
	start := uptime()
	reservation, err := store.Reserve(ctx, r)
	a.Meter.Timed(uptime() - start)
	switch {
	case errors.Is(err, budget.ErrPaused):
		a.refused(store, &budget.Request{Budget: r.Budget, Origin: r.Origin, Size: r.Size, At: r.At})
	case err != nil:
		a.failed(err)
	case reservation != nil:
		a.changes.Add(1)
		if r.ShadowRefusal() != nil {
			store.NoteRefusal(r)
		}
		a.Meter.Admitted(r)
		a.Observer.Decided(r, true)
	}
	return reservation, err
}

// refused counts a request that is refused for lack of room, or by a pause.
func (a *Account) refused(store budget.Store, r *budget.Request) {
	store.NoteRefusal(r)
	a.Meter.Refused(r)
	a.Observer.Decided(r, false)
}

// failed counts a request that could not be put to the store.
func (a *Account) failed(err error) {
	if a.Meter.NoLedger(); errors.Is(err, budget.ErrUnavailable) {
		a.Observer.Failed(a.Budget.Name, err)
	}
}

// settle ends a reservation, and reports whether the store has recorded that. If
// not, the charge may stay.
func (a *Account) settle(reservation budget.Reservation, r *budget.Request, s budget.Settlement, unanswered bool) bool {
	err := reservation.Settle(context.Background(), s)
	a.changes.Add(1)
	a.Meter.Settled(r, s, unanswered)
	a.Observer.Settled(r, s)
	if err != nil {
		logs.Throttled(zap.ErrorLevel, "the outcome of a request is not on record yet, and may stay charged", zap.String("budget", a.Budget.Name)).Log(err)
	}
	return err == nil
}

// requestID returns the server's id of the request if anything else shows it,
// and otherwise a cheaper one.
func (a *Account) requestID(r *http.Request) string {
	if id := a.Host.RequestID(r); id != "" {
		return id
	}
	var raw [8]byte
	var text [16]byte
	binary.BigEndian.PutUint64(raw[:], rand.Uint64())
	hex.Encode(text[:], raw[:])
	return string(text[:])
}

// logAccess adds the outcome to the access log, with the key and cost of the
// charge that refused or, if that is nil, of the request.
func (a *Account) logAccess(r *http.Request, outcome string, request *budget.Request, refused *budget.Charge) {
	log := a.Host.AccessLog(r)
	if log == nil {
		return
	}
	key, cost := "", request.Cost()
	for i := 0; i < len(request.Charges) && key == ""; i++ {
		key = request.Charges[i].Key
	}
	if refused != nil {
		key, cost = cmp.Or(refused.Key, key), refused.Cost
		log.Text("budget_limit", refused.Limit.Name)
	}
	log.Text("budget", a.Budget.Name)
	log.Text("budget_key", key)
	log.Number("budget_cost", cost.Float())
	log.Text("budget_outcome", outcome)
}
