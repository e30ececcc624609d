// Package meter counts and logs what happens to requests.
package meter

import (
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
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

// Register adds the metrics to a config's registry.
func Register(registry prometheus.Registerer) error {
	return errors.Join(
		registry.Register(requestsTotal), registry.Register(refusalsTotal), registry.Register(shadowRefusalsTotal),
		registry.Register(settlementsTotal), registry.Register(decisionSeconds),
	)
}

// Recovered counts a charge that a crash has left uncertain.
func Recovered(name string) { settlementsTotal.WithLabelValues(name, string(budget.Uncertain)).Inc() }

// Meter counts the requests of one budget.
type Meter struct {
	budget *budget.Budget

	admitted, refused, shadowRefused, invalid, unavailable prometheus.Counter
	settled                                                map[budget.Outcome]prometheus.Counter
	seconds                                                prometheus.Observer
	limits                                                 map[string]limitMeter
	strangers                                              *tally
}

type limitMeter struct {
	refusals prometheus.Counter
	log      *logs.Throttle // nil if its refusals are nothing to log
}

// New returns a budget's meter.
func New(b *budget.Budget) *Meter {
	requests := func(outcome string) prometheus.Counter { return requestsTotal.WithLabelValues(b.Name, outcome) }
	strangers, _ := tallies.LoadOrStore(b.Name, &tally{counts: map[string]int64{}})
	m := &Meter{
		budget: b, admitted: requests("admitted"), refused: requests("refused"), shadowRefused: requests("shadow_refused"),
		invalid: requests("invalid"), unavailable: requests("unavailable"),
		settled: map[budget.Outcome]prometheus.Counter{}, seconds: decisionSeconds.WithLabelValues(b.Name),
		limits: map[string]limitMeter{}, strangers: strangers.(*tally),
	}
	for _, outcome := range []budget.Outcome{budget.Kept, budget.Refunded, budget.Uncertain} {
		m.settled[outcome] = settlementsTotal.WithLabelValues(b.Name, string(outcome))
	}
	for _, l := range b.Limits {
		lm := limitMeter{refusals: refusalsTotal.WithLabelValues(b.Name, l.Name)}
		if l.Shadow {
			lm = limitMeter{shadowRefusalsTotal.WithLabelValues(b.Name, l.Name), logs.Throttled(zap.WarnLevel, "a limit in shadow would have refused requests", logs.Limit(l)...)}
		} else if l.Shared() {
			lm.log = logs.Throttled(zap.ErrorLevel, "a shared limit is refusing requests", logs.Limit(l)...)
		}
		m.limits[l.Name] = lm
	}
	return m
}

// Timed records how long the store took to decide.
func (m *Meter) Timed(took time.Duration) { m.seconds.Observe(took.Seconds()) }

// Admitted counts a request that is charged.
func (m *Meter) Admitted(r *budget.Request) {
	if r.ShadowRefusal() == nil {
		m.admitted.Inc()
		return
	}
	m.shadowRefused.Inc()
	m.countLimits(r)
}

// Refused counts a request that a limit refuses or, if it has no charges, a pause or another budget.
func (m *Meter) Refused(r *budget.Request) {
	m.refused.Inc()
	m.countLimits(r)
	if from, err := origin.Parse(r.Origin); err == nil && len(r.Charges) > 0 {
		m.turnAway(from, m.budget.Bucket(nil, from))
	}
}

func (m *Meter) countLimits(r *budget.Request) {
	for i := range r.Charges {
		if r.Charges[i].Standing.Verdict == budget.Fits {
			continue
		}
		lm := m.limits[r.Charges[i].Limit.Name]
		if lm.refusals.Inc(); lm.log != nil {
			lm.log.Log(nil)
		}
	}
}

// Invalid counts a request that cannot be read.
func (m *Meter) Invalid() { m.invalid.Inc() }

// NoLedger counts a request that could not be put to the store.
func (m *Meter) NoLedger() { m.unavailable.Inc() }

// NoPrice counts a request whose price could not be looked up.
func (m *Meter) NoPrice() { m.unavailable.Inc() }

// NoMemory counts a request whose body could not be held.
func (m *Meter) NoMemory() { m.unavailable.Inc() }

// Settled counts what became of a charge. Unanswered says that the upstream is to blame for giving no status.
func (m *Meter) Settled(_ *budget.Request, s budget.Settlement, _ bool) { m.settled[s.Outcome].Inc() }

// turnAway notes the refusal of a caller, if it is from an origin that is not listed.
func (m *Meter) turnAway(from origin.Origin, bucket string) {
	if bucket == origin.Unlisted && from.String() != "" {
		m.strangers.add(from.String())
	}
}

// TurnedAway returns how often, at least, the unlisted origins that are refused
// most have been since the process started.
func (m *Meter) TurnedAway() map[string]int64 {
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
