package caddymodule

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

func counterVec(name, help string, labels ...string) *prometheus.CounterVec {
	return prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: "caddy", Subsystem: "budget", Name: name, Help: help}, labels)
}

// These belong to the process, and each config's registry is given the same
// ones, so that a reload resets nothing.
var (
	requestsTotal       = counterVec("requests_total", "Spending requests, by what the gateway decided.", "budget", "outcome")
	refusalsTotal       = counterVec("refusals_total", "Requests that a limit refused.", "budget", "limit")
	shadowRefusalsTotal = counterVec("shadow_refusals_total", "Requests that a limit in shadow would have refused.", "budget", "limit")
	settlementsTotal    = counterVec("settlements_total", "Admitted requests, by what became of their charge.", "budget", "outcome")
	decisionSeconds     = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:    "caddy_budget_decision_seconds",
		Help:    "Time that the store took to decide on a request, and to make its charge durable.",
		Buckets: []float64{.00001, .0001, .0005, .001, .0025, .005, .01, .025, .1, .5, 2},
	}, []string{"budget"})
)

func registerMeters(registry prometheus.Registerer) error {
	return errors.Join(
		registry.Register(requestsTotal), registry.Register(refusalsTotal), registry.Register(shadowRefusalsTotal),
		registry.Register(settlementsTotal), registry.Register(decisionSeconds),
	)
}

// meter passes a budget's requests to the store, and counts and logs what happens.
type meter struct {
	budget *budget.Budget

	admitted, refused, shadowRefused, invalid, unavailable prometheus.Counter
	settled                                                map[budget.Outcome]prometheus.Counter
	seconds                                                prometheus.Observer
	limits                                                 map[string]limitMeter
	strangers                                              *tally
	// changes rises whenever a request changes a counter.
	changes atomic.Uint64
}

type limitMeter struct {
	refusals prometheus.Counter
	log      *throttle
}

func newMeter(b *budget.Budget) *meter {
	requests := func(outcome string) prometheus.Counter { return requestsTotal.WithLabelValues(b.Name, outcome) }
	strangers, _ := tallies.LoadOrStore(b.Name, &tally{counts: map[string]int64{}})
	m := &meter{
		budget: b, admitted: requests("admitted"), refused: requests("refused"), shadowRefused: requests("shadow_refused"),
		invalid: requests("invalid"), unavailable: requests("unavailable"),
		settled: map[budget.Outcome]prometheus.Counter{}, seconds: decisionSeconds.WithLabelValues(b.Name),
		limits: map[string]limitMeter{}, strangers: strangers.(*tally),
	}
	for _, outcome := range []budget.Outcome{budget.Kept, budget.Refunded, budget.Uncertain} {
		m.settled[outcome] = settlementsTotal.WithLabelValues(b.Name, string(outcome))
	}
	for _, l := range b.Limits {
		lm := limitMeter{refusalsTotal.WithLabelValues(b.Name, l.Name), throttleFor("refusing", b.Name, l.Name)}
		if l.Shadow {
			lm = limitMeter{shadowRefusalsTotal.WithLabelValues(b.Name, l.Name), throttleFor("shadow", b.Name, l.Name)}
		}
		m.limits[l.Name] = lm
	}
	return m
}

// epoch is for timing: time.Since reads one clock, where time.Now reads two.
var epoch = time.Now()

// decide reserves r, and counts it unless a limit refuses: then it returns no
// reservation and no error, and the caller tries something else or calls refuse.
func (m *meter) decide(ctx context.Context, store budget.Store, r *budget.Request) (budget.Reservation, error) {
	start := time.Since(epoch)
	reservation, err := store.Reserve(ctx, r)
	m.seconds.Observe((time.Since(epoch) - start).Seconds())
	if reservation != nil {
		m.changes.Add(1)
	}
	switch {
	case errors.Is(err, budget.ErrPaused):
		m.refuse(store, &budget.Request{Budget: r.Budget, At: r.At})
	case err != nil:
		m.unavailable.Inc()
	case reservation == nil:
	case r.ShadowRefusal() != nil:
		m.shadowRefused.Inc()
		m.noteRefusal(store, r)
	default:
		m.admitted.Inc()
	}
	return reservation, err
}

// refuse counts a request that is refused.
func (m *meter) refuse(store budget.Store, r *budget.Request) {
	m.refused.Inc()
	m.noteRefusal(store, r)
}

func (m *meter) noteRefusal(store budget.Store, r *budget.Request) {
	store.NoteRefusal(r)
	for i := range r.Charges {
		l := r.Charges[i].Limit
		if r.Charges[i].Standing.Verdict == budget.Fits {
			continue
		}
		lm := m.limits[l.Name]
		lm.refusals.Inc()
		fields := func() []zap.Field { return describe(l) }
		if l.Shadow {
			lm.log.log(zap.WarnLevel, "a limit in shadow would have refused requests", fields)
		} else if l.Shared() {
			lm.log.log(zap.ErrorLevel, "a shared limit is refusing requests", fields)
		}
	}
}

// settle ends a reservation. If the store cannot record that, the charge stays.
func (m *meter) settle(ctx context.Context, reservation budget.Reservation, s budget.Settlement) {
	m.settled[s.Outcome].Inc()
	err := reservation.Settle(ctx, s)
	if m.changes.Add(1); err != nil {
		throttleFor("settle", m.budget.Name).log(zap.ErrorLevel, "the outcome of a request is not on record yet, and may stay charged",
			func() []zap.Field { return []zap.Field{zap.String("budget", m.budget.Name), zap.Error(err)} })
	}
}

// turnAway notes the refusal of a caller, if it is from an origin that is not listed.
func (m *meter) turnAway(from origin.Origin, bucket string) {
	if bucket == origin.Unlisted && from.String() != "" {
		m.strangers.add(from.String())
	}
}

// turnedAway returns how often, at least, the unlisted origins that are refused
// most have been since the process started.
func (m *meter) turnedAway() map[string]int64 {
	m.strangers.mu.Lock()
	defer m.strangers.mu.Unlock()
	return maps.Clone(m.strangers.counts)
}

// tallies holds each budget's *tally of strangers.
var tallies sync.Map

// tally finds the most frequent of any number of names in bounded memory, by
// the method of Misra and Gries.
type tally struct {
	mu     sync.Mutex
	counts map[string]int64
}

const tallySize = 256

func (t *tally) add(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.counts) < tallySize || t.counts[name] > 0 {
		t.counts[name]++
		return
	}
	for other := range t.counts {
		if t.counts[other]--; t.counts[other] == 0 {
			delete(t.counts, other)
		}
	}
}
