// Package meter counts and logs what happens to requests.
package meter

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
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
	activity *Activity

	admitted, refused, shadowRefused, invalid, unavailable prometheus.Counter
	settled                                                map[budget.Outcome]prometheus.Counter
	seconds                                                prometheus.Observer
	limits                                                 map[string]limitMeter
}

type limitMeter struct {
	refusals prometheus.Counter
	log      *logs.Throttle // nil if its refusals are nothing to log
}

// New returns a budget's meter.
func New(b *budget.Budget) *Meter {
	requests := func(outcome string) prometheus.Counter { return requestsTotal.WithLabelValues(b.Name, outcome) }
	m := &Meter{
		activity: ActivityOf(b.Name), admitted: requests("admitted"), refused: requests("refused"), shadowRefused: requests("shadow_refused"),
		invalid: requests("invalid"), unavailable: requests("unavailable"),
		settled: map[budget.Outcome]prometheus.Counter{}, seconds: decisionSeconds.WithLabelValues(b.Name),
		limits: map[string]limitMeter{},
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
	if m.activity.NotePrice(); r.ShadowRefusal() == nil {
		m.admitted.Inc()
		return
	}
	m.shadowRefused.Inc()
	m.countRefusal(r)
}

// Refused counts a request that a limit refuses or, if it has no charges, a pause or another budget.
func (m *Meter) Refused(r *budget.Request) {
	m.refused.Inc()
	m.countRefusal(r)
}

func (m *Meter) countRefusal(r *budget.Request) {
	m.activity.NoteRefusal(r)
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
func (m *Meter) NoPrice() {
	m.unavailable.Inc()
	m.activity.NoteNoPrice(now())
}

// NoMemory counts a request whose body could not be held.
func (m *Meter) NoMemory() { m.unavailable.Inc() }

// Settled counts what became of a charge. Unanswered says that it is the upstream's fault that there is no status.
func (m *Meter) Settled(_ *budget.Request, s budget.Settlement, unanswered bool) {
	if m.settled[s.Outcome].Inc(); s.Status != 0 || unanswered {
		m.activity.NoteAnswer(s.Status, now)
	}
}

func now() budget.Micros { return budget.MicrosOf(time.Now()) }
