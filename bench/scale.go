package main

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// scale measures what grows with the ledger and the config, through the binary.
func (b *bench) scale() {
	b.row("ledger sizes", func(t harness.T) {
		columns := [...]*column{
			b.measure(t, b.keys/1000, perKey), b.measure(t, b.keys/10, perKey), b.measure(t, b.keys, perKey),
			b.measure(t, b.keys/1000, perKey+"\n"+pool(large, manyOrigins())),
		}
		fmt.Printf("\n| live keys | %d | %d | %d | %[1]d, and 10,000 origins |\n|---|--:|--:|--:|--:|\n", b.keys/1000, b.keys/10, b.keys)
		for i, name := range columns[0].names {
			fmt.Print("| ", name)
			for _, c := range columns {
				fmt.Print(" | ", c.values[i])
			}
			fmt.Println(" |")
		}
	})
}

type column struct{ names, values []string }

func (c *column) add(name, format string, value any) {
	c.names, c.values = append(c.names, name), append(c.values, fmt.Sprintf(format, value))
}

func heap() float64 {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func (b *bench) measure(t harness.T, keys int, site string) *column {
	col, c := new(column), newCaddy(t)
	timed := func(name string, run func()) {
		var times []time.Duration
		for range b.rounds {
			start := time.Now()
			run()
			times = append(times, time.Since(start))
		}
		col.add(name, "%.0f ms", median(times).Seconds()*1000)
	}

	filling := &scope{T: t}
	before := heap()
	l := openLedger(filling, c.LedgerPath())
	l.fill(t, keys)
	time.Sleep(time.Second) // for the last commit's buffers to go
	col.add("heap", "%.1f MB", (heap()-before)/1e6)
	check(t, l.Close())
	info, err := os.Stat(c.LedgerPath())
	check(t, err)
	col.add("file, with the journal", "%.1f MB", float64(info.Size())/1e6)
	timed("opening the ledger", func() { check(t, openLedger(&scope{T: t}, c.LedgerPath()).Close()) })

	config := harness.Site("@call not path /metrics /dashboard\n" + strings.Replace(site, "budget api", "budget @call api", 1) +
		"\nmetrics /metrics\nbudget_dashboard /dashboard open")
	c.Configure(config)
	timed("starting Caddy", func() {
		c.Kill()
		c.Start()
	})
	timed("`caddy reload`", func() { c.Reload(config) })
	timed("`caddy version`, for comparison", func() { c.MustRun("version") })
	for _, command := range commands {
		timed("`caddy budget "+command[0]+"`", func() {
			c.MustRun(append([]string{"budget"}, command...)...)
			_ = os.Remove(filepath.Join(c.Dir, "backup.db")) // backup overwrites nothing
		})
	}
	fetch := func(path, holding string) {
		if body := c.Get(path).Want(t, http.StatusOK).Body; !strings.Contains(body, holding) {
			t.Fatalf("%s does not show %s", path, holding)
		}
	}
	timed("metrics scrape", func() { fetch("/metrics", "caddy_budget_keys") })
	start := time.Now() // only once, because a costly overview is reused
	fetch("/dashboard", "calls")
	col.add("dashboard", "%d ms", time.Since(start).Milliseconds())
	c.Stop()
	return col
}

var commands = [][]string{
	{"usage", "api"}, {"limits"}, {"explain", "api", "--key", "7"}, {"journal", "api"}, {"history", "api"},
	{"grant", "api", "calls", "7", "1"}, {"reset", "api", "calls", "7"}, {"pause", "api"}, {"resume", "api"}, {"backup", "backup.db"},
}
