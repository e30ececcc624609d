package operator

import (
	"github.com/prometheus/client_golang/prometheus"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("caddy_budget_"+name, help, labels, nil)
}

var (
	upDesc       = describe("store_up", "Whether the ledger can be used.")
	createdDesc  = describe("ledger_created_timestamp_seconds", "When the ledger was created.")
	pausedDesc   = describe("paused", "Whether the operator has paused the budget.", "budget")
	refusingDesc = describe("refusing", "Whether a shared limit refused within the last hour and has admitted nothing since.", "budget", "limit")
	spentDesc    = describe("spent_total", "All that was kept or is uncertain, over the life of the ledger.", "budget", "limit")
	keysDesc     = describe("keys", "Live counters.", "budget", "limit")
	usedDesc     = describe("used", "What a counter has used in its window.", "budget", "limit", "key")
	maxDesc      = describe("max", "A counter's amount with its grants; +Inf if unlimited.", "budget", "limit", "key")
)

// Collector is a prometheus.Collector that reads the ledger at each scrape. An
// error shows as store_up 0, so that the scrape's other metrics still arrive.
type Collector func() (*Gauges, error)

// Describe implements prometheus.Collector.
func (Collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{upDesc, createdDesc, pausedDesc, refusingDesc, spentDesc, keysDesc, usedDesc, maxDesc} {
		descs <- desc
	}
}

// Collect implements prometheus.Collector.
func (read Collector) Collect(metrics chan<- prometheus.Metric) {
	send := func(kind prometheus.ValueType, desc *prometheus.Desc, value float64, labels ...string) {
		metric, err := prometheus.NewConstMetric(desc, kind, value, labels...)
		if err != nil {
			metric = prometheus.NewInvalidMetric(desc, err)
		}
		metrics <- metric
	}
	const gauge = prometheus.GaugeValue
	flag := map[bool]float64{true: 1}
	gauges, err := read()
	if send(gauge, upDesc, flag[err == nil]); err != nil {
		return
	}
	send(gauge, createdDesc, float64(gauges.Created.UnixMilli())/1000)
	for _, b := range gauges.Budgets {
		send(gauge, pausedDesc, flag[b.Paused], b.Budget)
	}
	for _, l := range gauges.Limits {
		name := l.Limit.Limit
		send(prometheus.CounterValue, spentDesc, l.Spent.Float(), l.Budget, name)
		send(gauge, keysDesc, float64(l.Keys), l.Budget, name)
		if len(l.By) == 0 {
			send(gauge, refusingDesc, flag[l.Refusing], l.Budget, name)
		}
		for _, level := range l.Levels {
			send(gauge, usedDesc, level.Used.Float(), l.Budget, name, level.Key)
			send(gauge, maxDesc, level.Max.Float(), l.Budget, name, level.Key)
		}
	}
}
