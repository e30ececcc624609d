package operator

import (
	"cmp"
	"math"

	"github.com/prometheus/client_golang/prometheus"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("caddy_budget_"+name, help, labels, nil)
}

var (
	upDesc          = describe("store_up", "Whether the ledger can be used.")
	createdDesc     = describe("ledger_created_timestamp_seconds", "When the ledger was created.")
	pausedDesc      = describe("paused", "Whether the operator has paused the budget.", "budget")
	failingDesc     = describe("failing", "Whether the last three requests failed at the upstream, or for want of a price.", "budget", "cause")
	distrustingDesc = describe("distrusting", "Whether claims of payment count as free requests, because the upstream served a false one.", "budget")
	refusingDesc    = describe("refusing", "Whether a shared limit refused a request within the last hour, and would refuse it again.", "budget", "limit")
	spentDesc       = describe("spent_total", "All that was kept or is uncertain, over the life of the ledger.", "budget", "limit")
	keysDesc        = describe("keys", "Live counters.", "budget", "limit")
	usedDesc        = describe("used", "What a counter has used in its window.", "budget", "limit", "key")
	maxDesc         = describe("max", "A counter's amount with its grants; +Inf if unlimited.", "budget", "limit", "key")
	reconciledDesc  = describe("reconciled_timestamp_seconds", "When the journal was last compared with the upstream's record; 0 if it has not been.", "budget")
	outsideDesc     = describe("outside", "What was spent around the gateway in the last 24 hours.", "budget")
	balanceDesc     = describe("wallet_balance", "The money that is left in the wallet.", "budget")
	gasDesc         = describe("wallet_gas", "What is left in the wallet for fees.", "budget")
	daysLeftDesc    = describe("wallet_days_left", "How long the wallet lasts at the last week's pace; +Inf if nothing is spent.", "budget")
)

// Collector is a prometheus.Collector that reads the ledger at each scrape. An
// error shows as store_up 0, so that the scrape's other metrics still arrive.
type Collector func() (*Gauges, error)

// Describe implements prometheus.Collector.
func (Collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		upDesc, createdDesc, pausedDesc, failingDesc, distrustingDesc, refusingDesc, spentDesc, keysDesc, usedDesc, maxDesc,
		reconciledDesc, outsideDesc, balanceDesc, gasDesc, daysLeftDesc,
	} {
		descs <- desc
	}
}

// Collect implements prometheus.Collector.
func (read Collector) Collect(metrics chan<- prometheus.Metric) {
	out := samples(metrics)
	g, err := read()
	if out.flag(upDesc, err == nil); err != nil {
		return
	}
	out.gauge(createdDesc, float64(g.created.UnixMilli())/1000)
	for _, b := range g.budgets {
		state := g.states[b.Name]
		out.flag(pausedDesc, state.paused, b.Name)
		out.flag(failingDesc, b.upstream.Down(), b.Name, "upstream")
		out.flag(failingDesc, b.price.Down(), b.Name, "price")
		out.flag(distrustingDesc, b.distrusting, b.Name)
		if b.wallet != nil {
			out.wallet(b.wallet)
		}
		for _, l := range b.Limits {
			out.send(prometheus.CounterValue, spentDesc, g.totals[l].Spent.Float(), b.Name, l.Name)
			out.gauge(keysDesc, float64(g.totals[l].Keys), b.Name, l.Name)
			if l.Shared() {
				out.flag(refusingDesc, state.refusing(l), b.Name, l.Name)
			}
			for _, level := range g.levels[l] {
				out.gauge(usedDesc, level.used.Float(), b.Name, l.Name, level.key)
				out.gauge(maxDesc, level.max.Float(), b.Name, l.Name, level.key)
			}
		}
	}
}

type samples chan<- prometheus.Metric

func (out samples) wallet(w *Wallet) {
	out.gauge(outsideDesc, w.OutsideLately.Float(), w.Budget)
	if w.Time == nil {
		out.gauge(reconciledDesc, 0, w.Budget)
		return
	}
	out.gauge(reconciledDesc, float64(w.Time.Unix()), w.Budget)
	out.gauge(balanceDesc, w.Balance.Float(), w.Budget)
	out.gauge(gasDesc, w.Gas.Float(), w.Budget)
	out.gauge(daysLeftDesc, *cmp.Or(w.DaysLeft, new(math.Inf(1))), w.Budget)
}

func (out samples) flag(desc *prometheus.Desc, on bool, labels ...string) {
	out.gauge(desc, map[bool]float64{true: 1}[on], labels...)
}

func (out samples) gauge(desc *prometheus.Desc, value float64, labels ...string) {
	out.send(prometheus.GaugeValue, desc, value, labels...)
}

func (out samples) send(kind prometheus.ValueType, desc *prometheus.Desc, value float64, labels ...string) {
	metric, err := prometheus.NewConstMetric(desc, kind, value, labels...)
	if err != nil {
		metric = prometheus.NewInvalidMetric(desc, err)
	}
	out <- metric
}
