package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// A gateway is one ledger and the processes that use it one after another.
type gateway struct {
	t      harness.T
	random *rand.Rand
	report *report
	caddy  *harness.Caddy
	doors  []*door
	began  time.Time
	// ranOut holds "door limit bucket size" of each counter that has refused.
	ranOut map[string]bool
}

func newGateway(t harness.T, random *rand.Rand, r *report) *gateway {
	g := &gateway{t: t, random: random, report: r, doors: newDoors(t, random), began: time.Now(), ranOut: map[string]bool{}}
	for _, d := range g.doors {
		d.upstream.Script(misbehave)
	}
	g.caddy = harness.Start(t, g.config())
	return g
}

// config returns the Caddyfile, each time in another order.
func (g *gateway) config() string {
	var site strings.Builder
	for _, i := range g.random.Perm(len(g.doors)) {
		d := g.doors[i]
		lines := strings.Split(d.lines, "\n")
		g.random.Shuffle(len(lines), func(a, b int) { lines[a], lines[b] = lines[b], lines[a] })
		fmt.Fprintf(&site, "handle_path /%s/* {\nbudget %[1]s {\nstatus_path /left\n%s\n}\nreverse_proxy %s\n}\n",
			d.name, strings.Join(lines, "\n"), d.upstream.Addr)
	}
	return harness.Site(site.String())
}

// round runs load for a while, ends the process under it, and checks the next one.
func (g *gateway) round() {
	start := time.Now()
	l := g.startLoad(int(between(g.random, 10, 200)))
	if g.random.IntN(10) == 0 {
		g.caddy.Reload(g.config())
		g.report.reloads++
	}
	<-l.reached
	time.Sleep(time.Duration(g.random.Int64N(int64(time.Millisecond))))
	crash := g.random.IntN(20) > 0
	l.stopped.Store(true)
	if crash {
		g.caddy.Kill()
		g.report.kills++
	} else {
		g.caddy.Stop()
		g.report.stops++
	}
	l.group.Wait()
	took := time.Since(start)
	g.caddy.Start()

	for _, d := range g.doors {
		sent, inFlight := g.tally(d, l.calls)
		for _, c := range d.counters {
			var ahead int64
			if crash && c.amount >= 100*unit {
				// "About one second of recent use" is taken to be at most two.
				ahead = min(c.amount/100, int64(2*float64(c.sum(sent))/min(took.Seconds(), 1)))
			}
			g.check(d, c, c.sum(inFlight), ahead)
		}
	}
}

// tally returns what a door was asked for, and the part of it that may have been in flight.
func (g *gateway) tally(d *door, calls []call) (sent, inFlight []harness.Spend) {
	for _, c := range calls {
		if c.door != d {
			continue
		}
		g.report.requests++
		sent = append(sent, c.spend)
		switch r := c.response; r.Status {
		case 0:
			g.report.unanswered++
			unknown := c.spend
			unknown.Header = c.spend.Header.Clone()
			unknown.Header.Del(faultHeader) // the gateway may never have learnt of it
			inFlight = append(inFlight, unknown)
		case http.StatusTooManyRequests:
			g.report.refused++
			key := d.name + " " + r.Field("limit") + r.Field("detail.limit")
			if r.Field("detail.limit") == "allowance" {
				key += " " + r.Field("detail.bucket") + " " + r.Field("detail.size")
			}
			g.ranOut[key] = true
		case http.StatusOK, http.StatusCreated, http.StatusConflict, http.StatusInternalServerError:
		case http.StatusBadGateway:
			inFlight = append(inFlight, c.spend) // a dropped connection: the outcome is unknown
		default:
			g.violation("%s answered %v", d.name, r)
		}
	}
	return sent, inFlight
}

func (g *gateway) check(d *door, c *counter, inFlight, ahead int64) {
	used, spent := g.used(d, c), c.sum(d.upstream.Spends())
	forfeited := used - spent - c.excess
	c.excess = used - spent
	g.report.checks++
	if forfeited > inFlight {
		g.report.ahead++
		g.report.worstAhead = max(g.report.worstAhead, float64(forfeited-inFlight)/float64(c.amount))
	}
	name := fmt.Sprintln(d.name, c.limit, c.origin, c.size, "(amounts in millionths)")
	switch {
	case spent > c.amount:
		g.violation("%soverspent: the upstream recorded %d, and the limit is %d", name, spent, c.amount)
	case used < spent:
		g.violation("%sforgot a charge: the upstream recorded %d, and the gateway %d", name, spent, used)
	case forfeited > inFlight+ahead:
		g.violation("%sforfeited %d, with %d in flight and at most %d written ahead", name, forfeited, inFlight, ahead)
	}
}

func (g *gateway) used(d *door, c *counter) int64 {
	var status struct {
		Limits []struct {
			Limit, Size string
			Used        float64
		}
	}
	g.caddy.Get("/"+d.name+"/left", "Origin: "+c.origin).Want(g.t, http.StatusOK).Decode(g.t, &status)
	for _, line := range status.Limits {
		if line.Limit == c.limit && line.Size == c.size {
			return int64(math.Round(line.Used * unit))
		}
	}
	g.t.Fatalf("the status of %s lacks %s %s", d.name, c.limit, c.size)
	return 0
}

// finish checks the paced door. A request was admitted some time between being
// sent and arriving, so those that did both within one window must fit in it.
func (g *gateway) finish() {
	g.caddy.Kill()
	paced := g.doors[0].upstream.Spends()
	sentAt := func(spend harness.Spend) time.Time {
		since, _ := strconv.ParseInt(spend.Header.Get(sentHeader), 10, 64)
		return g.began.Add(time.Duration(since))
	}
	for _, first := range paced {
		start := sentAt(first)
		within := slices.DeleteFunc(slices.Clone(paced), func(spend harness.Spend) bool {
			return sentAt(spend).Before(start) || spend.At.Sub(start) >= pacedWindow
		})
		if len(within) > pacedAmount {
			g.violation("%d paced requests passed within %v, and the limit is %d", len(within), pacedWindow, pacedAmount)
		}
	}
	g.report.counters++ // the paced one
	g.report.exhausted += len(g.ranOut)
	for _, d := range g.doors {
		g.report.spends += len(d.upstream.Spends())
		g.report.counters += len(d.counters)
	}
}

func (g *gateway) violation(format string, args ...any) {
	g.report.violations++
	g.t.Errorf("after kill %d: %s", g.report.kills, fmt.Sprintf(format, args...))
}
