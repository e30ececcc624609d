// Package reconcile compares a budget's journal with a Bee node's own batches and
// balance. What Bee has spent and the journal cannot explain is journalled as
// outside, and an uncertain request whose batch appears is confirmed.
package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	unitBZZ = "BZZ"
	unitGas = "xDAI"

	interval = time.Minute
	// firstRetry is the wait after a first failure. It doubles up to interval.
	firstRetry = time.Second
	// beeTimeout is long because Bee asks the chain for its balance.
	beeTimeout = 20 * time.Second
	// A gateway that is writing outside entries saves the state every writingTurn, to
	// show that it is alive. After abandonedAfter without that, another takes over.
	writingTurn    = time.Second
	abandonedAfter = writingTurn + 3*budget.Patience

	// The wallet is low under lowDays, and then until it has enoughDays again.
	lowDays, enoughDays = 3, 4
)

type reconciler struct {
	doors  func() []*budget.Budget
	get    Get
	report func(budget.Event)

	busy        chan struct{} // holds a value during a comparison
	interrupted bool          // guarded by busy
	latest      atomic.Pointer[outcome]
}

type outcome struct {
	result *budget.Reconciliation
	err    error
}

// ForNode returns a reconciler of the Bee that get asks. doors returns every budget
// in front of that node; outside entries go to the first by name. report is told
// of them, and of a low wallet.
func ForNode(doors func() []*budget.Budget, get Get, report func(budget.Event)) budget.Reconciler {
	r := &reconciler{doors: doors, get: get, report: report, busy: make(chan struct{}, 1)}
	r.latest.Store(new(outcome))
	return r
}

func (r *reconciler) Latest() (*budget.Reconciliation, error) {
	latest := r.latest.Load()
	return latest.result, latest.err
}

func (r *reconciler) Reconcile(ctx context.Context, store budget.Store) (*budget.Reconciliation, error) {
	return r.reconcile(ctx, store, false)
}

func (r *reconciler) Run(ctx context.Context, store budget.Store, failed func(error)) {
	for retry := firstRetry; ; {
		wait := interval
		if _, err := r.reconcile(ctx, store, true); err == nil {
			retry = firstRetry
		} else if ctx.Err() == nil {
			wait, retry = retry, min(2*retry, interval)
			failed(err)
		}
		if sleep(ctx, wait) != nil {
			return
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *reconciler) reconcile(ctx context.Context, store budget.Store, patient bool) (*budget.Reconciliation, error) {
	select {
	case r.busy <- struct{}{}:
		defer func() { <-r.busy }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	result := &budget.Reconciliation{Unit: unitBZZ, GasUnit: unitGas}
	err := errOvertaken
	for try := 0; try < 10 && errors.Is(err, errOvertaken); try++ {
		err = r.compare(ctx, store, patient, result)
	}
	if err == nil {
		r.latest.Store(&outcome{result: result})
		return result, nil
	}
	if ctx.Err() == nil {
		r.latest.Store(&outcome{result: r.latest.Load().result, err: err})
	}
	return nil, err
}

// compare reads the state, then Bee, then the journal. So whatever Bee shows of
// the gateway's own spending is in the journal, if only as a request in flight.
func (r *reconciler) compare(ctx context.Context, store budget.Store, patient bool, result *budget.Reconciliation) error {
	doors := slices.SortedFunc(slices.Values(r.doors()), func(a, b *budget.Budget) int { return strings.Compare(a.Name, b.Name) })
	doors = slices.CompactFunc(doors, func(a, b *budget.Budget) bool { return a.Name == b.Name })
	m, err := readMemo(ctx, store, doors[0].Name)
	if err == nil && len(m.Unwritten) > 0 {
		err = r.takeOver(ctx, m, result)
	}
	if err != nil {
		return err
	}
	beeCtx, cancel := context.WithTimeout(ctx, beeTimeout)
	defer cancel()
	record, err := readRecord(beeCtx, r.get)
	if err != nil {
		r.interrupted = true
		return err
	}
	summary, err := store.Summary(ctx, nil)
	if err != nil {
		return err
	}
	c := &comparison{state: &m.state, budget: m.budget, now: summary.Now, patient: patient, interrupted: r.interrupted}
	since := m.Since
	if m.Balance == nil {
		since = c.now - week
	}
	if c.charges, err = readCharges(ctx, store, doors, since); err != nil {
		return err
	}
	c.run(record)

	// If the state is not saved after this, the entry explains its batch by id next time.
	for _, proved := range c.confirmed {
		if err := store.Confirm(ctx, &proved.entry, proved.details); err != nil {
			return err
		}
		proved.entry.Outcome, proved.entry.Details = budget.Kept, proved.entry.Details.With(proved.details)
		result.Confirmed = append(result.Confirmed, proved.entry)
	}
	result.At, result.Pace = c.now, m.pace()
	result.Balance, result.Gas = inSteps(record.balance, plurPerStep), inSteps(record.gas, weiPerStep)
	days, spending := result.DaysLeft()
	if !spending || days >= enoughDays {
		m.LowSince = 0
	} else if days < lowDays && m.LowSince == 0 {
		m.LowSince = c.now
	}
	if err := m.save(ctx); err != nil {
		return err
	}
	r.interrupted = false
	if err := r.write(ctx, m, nil, result); err != nil {
		return err
	}
	if spending && days < lowDays {
		r.report(budget.Event{Name: budget.EventWalletLow, Budget: m.budget, Cause: fmt.Sprint(m.LowSince), Text: fmt.Sprintf(
			"The wallet of budget %s has %s left, enough for %.1f days at %s a day. Send BZZ to the Bee node, or lower the limits.",
			m.budget, result.Balance.In(unitBZZ), days, result.Pace.In(unitBZZ))})
	}
	return nil
}

// takeOver waits for the gateway that is writing outside entries, and writes the
// rest of them if that one has stopped.
func (r *reconciler) takeOver(ctx context.Context, m *memo, result *budget.Reconciliation) error {
	for since := time.Now(); time.Since(since) < abandonedAfter; {
		if err := sleep(ctx, 100*time.Millisecond); err != nil {
			return err
		}
		current, err := readMemo(ctx, m.store, m.budget)
		if err != nil {
			return err
		}
		if current.text != m.text {
			*m, since = *current, time.Now()
		}
		if len(m.Unwritten) == 0 {
			return nil
		}
	}
	m.Turn++
	if err := m.save(ctx); err != nil {
		return err
	}
	written := map[string]bool{}
	if err := eachEntry(ctx, m.store, m.budget, m.Unwritten[0].At-minute, func(e budget.Entry) { written[e.RequestID] = true }); err != nil {
		return err
	}
	return r.write(ctx, m, written, result)
}

// write journals the state's outside entries, except those that are written already.
func (r *reconciler) write(ctx context.Context, m *memo, written map[string]bool, result *budget.Reconciliation) error {
	if len(m.Unwritten) == 0 {
		return nil
	}
	turn := time.Now()
	for _, e := range m.Unwritten {
		if written[e.RequestID] {
			continue
		}
		if time.Since(turn) > writingTurn {
			turn, m.Turn = time.Now(), m.Turn+1
			if err := m.save(ctx); err != nil {
				return err
			}
		}
		if err := m.store.Record(ctx, &e); err != nil {
			return err
		}
		result.Outside = append(result.Outside, e)
	}
	r.report(outsideEvent(m.Unwritten))
	m.Unwritten = nil
	return m.save(ctx)
}

func outsideEvent(entries []budget.Entry) budget.Event {
	const named = 3
	var total budget.Amount
	var what []string
	for i, e := range entries {
		total = total.Plus(e.Cost)
		id := shortID(e.Details.Get(DetailBatch))
		switch operation := e.Details.Get(DetailOperation); {
		case i >= named:
		case operation == OpBuy:
			what = append(what, fmt.Sprintf("the purchase of batch %s at depth %s", id, e.Details.Get(DetailDepth)))
		case operation == OpTopUp:
			what = append(what, "a top-up of batch "+id)
		default:
			what = append(what, "a payment that bought no batch, such as a withdrawal, a stake or a chequebook deposit")
		}
	}
	if len(entries) > named {
		what = append(what, fmt.Sprintf("and %d more", len(entries)-named))
	}
	name := entries[0].Budget
	return budget.Event{Name: budget.EventOutside, Budget: name, Cause: entries[0].RequestID, Text: fmt.Sprintf(
		"Bee spent %s that did not pass through budget %s: %s. If that was not you, close Bee's API port to everything but the gateway. See `caddy budget journal %s`.",
		total.In(unitBZZ), name, strings.Join(what, ", "), name)}
}
