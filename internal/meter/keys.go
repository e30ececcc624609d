package meter

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/issuer"
)

func tierHistogram(name, help string, buckets ...float64) *prometheus.HistogramVec {
	return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: "caddy_budget_" + name, Help: help, Buckets: buckets}, []string{"budget", "tier"})
}

// Like those of meter.go, these belong to the process.
var (
	keysIssuedTotal   = counterVec("keys_issued_total", "Signed keys that were issued.", "budget", "tier")
	combosIssuedTotal = counterVec("combos_issued_total", "Combos in the keys that were issued, without unlimited keys.", "budget", "tier")
	keyRefusalsTotal  = counterVec("key_refusals_total", "Requests for a key that were refused, or that a shadow would have refused.", "budget", "reason", "shadow")
	accountCombos     = tierHistogram("account_combos", "At each key, the combos that its account has been issued that day.",
		10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5, 1e6, 1e7)
	accountDevices = tierHistogram("account_devices", "At each key, the devices that its account has used within 30 days.",
		1, 2, 3, 5, 10, 30, 100, 300)
)

// Keys counts what is particular to signed keys.
type Keys struct {
	budget string
	tiers  map[string]tierMeter
}

type tierMeter struct {
	keys, combos   prometheus.Counter
	daily, devices prometheus.Observer
}

// NewKeys returns the meter of an issuer, and adds its metrics to a registry.
func NewKeys(registry prometheus.Registerer, config issuer.Config) (*Keys, error) {
	collectors := []prometheus.Collector{keysIssuedTotal, combosIssuedTotal, keyRefusalsTotal, accountCombos, accountDevices}
	if config.Licenses != nil {
		collectors = append(collectors, prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "caddy_budget_licenses_ok", Help: "1 if the licence file is in force as it stands, 0 if it is broken.",
			ConstLabels: prometheus.Labels{"budget": config.Name},
		}, func() float64 {
			if _, err := config.Licenses.Current(time.Now()); err != nil {
				return 0
			}
			return 1
		}))
	}
	for _, collector := range collectors {
		// Another handler of the same config may have come first.
		if err := registry.Register(collector); err != nil && !errors.As(err, new(prometheus.AlreadyRegisteredError)) {
			return nil, err
		}
	}
	m := &Keys{budget: config.Name, tiers: map[string]tierMeter{}}
	for _, t := range config.Tiers {
		labels := []string{config.Name, t.Name}
		m.tiers[t.Name] = tierMeter{
			keys: keysIssuedTotal.WithLabelValues(labels...), combos: combosIssuedTotal.WithLabelValues(labels...),
			daily: accountCombos.WithLabelValues(labels...), devices: accountDevices.WithLabelValues(labels...),
		}
	}
	return m, nil
}

// Issued counts a key.
func (m *Keys) Issued(o *issuer.Order) {
	t := m.tiers[o.Tier()]
	t.keys.Inc()
	if o.Combos() != budget.Unlimited {
		t.combos.Add(o.Combos().Float())
		t.daily.Observe(o.Daily().Float())
	}
	if devices := o.Devices(); devices > 0 {
		t.devices.Observe(devices.Float())
	}
}

// Refused counts a request that is refused, or in shadow would have been.
func (m *Keys) Refused(code budgetkey.Code, shadow bool) {
	keyRefusalsTotal.WithLabelValues(m.budget, strings.ToLower(string(code)), strconv.FormatBool(shadow)).Inc()
}
