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
	// operator changes amounts while the load runs.
	operator *operator
	// ranOut holds "door limit bucket size" of each counter that has refused.
	ranOut map[string]bool
	// ending says how the last process ended.
	ending string
}

func newGateway(t harness.T, random *rand.Rand, r *report) *gateway {
	g := &gateway{t: t, random: random, report: r, doors: newDoors(t, random), began: time.Now(), ranOut: map[string]bool{}}
	for _, d := range g.doors {
		d.upstream.Script(misbehave)
	}
	g.caddy = harness.Start(t, g.config())
	g.operator = newOperator(g)
	return g
}

func (g *gateway) door(name string) *door {
	return g.doors[slices.IndexFunc(g.doors, func(d *door) bool { return d.name == name })]
}

// blocks spreads a block that was written on one line over several.
var blocks = strings.NewReplacer("{ ", "{\n", " }", "\n}")

// config returns the Caddyfile, each time in another order.
func (g *gateway) config() string {
	var site strings.Builder
	for _, i := range g.random.Perm(len(g.doors)) {
		d := g.doors[i]
		lines := strings.Split(d.lines, "\n")
		g.random.Shuffle(len(lines), func(a, b int) { lines[a], lines[b] = lines[b], lines[a] })
		fmt.Fprintf(&site, "handle_path /%s/* {\nbudget %[1]s {\nstatus_path /left\n%s\n}\nreverse_proxy %s\n}\n",
			d.name, blocks.Replace(strings.Join(lines, "\n")), d.upstream.Addr)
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
	l.group.Go(func() { g.operator.work(l.running) })
	<-l.reached
	time.Sleep(time.Duration(g.random.Int64N(int64(time.Millisecond))))
	crash := g.random.IntN(8) > 0
	l.stop()
	if crash {
		g.caddy.Kill()
		g.report.kills++
		g.ending = fmt.Sprint("kill ", g.report.kills)
	} else {
		g.caddy.Stop()
		g.report.stops++
		g.ending = fmt.Sprint("clean stop ", g.report.stops)
	}
	l.group.Wait()
	took := time.Since(start)
	g.caddy.Start()

	g.operator.check()
	if held, _ := g.standing(g.door("narrow"), &counter{limit: "places"}); held != 0 {
		g.violation("%d places are still taken after a restart", held/unit)
	}
	for _, d := range g.doors {
		sent, inFlight := g.tally(d, l.calls)
		for _, c := range d.counters {
			var ahead int64
			if crash && c.amount >= 100*unit {
				// "About one second of recent use" is taken to be at most two.
				ahead = min(c.amount/100, int64(2*float64(c.sum(sent))/min(took.Seconds(), 1)))
			}
			if !crash {
				inFlight = nil // a clean stop waits for each outcome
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
		if c.broken {
			g.report.broken++ // it may never be charged, not even by a crash
			continue
		}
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
	used, _ := g.standing(d, c)
	spent := c.sum(d.upstream.Spends())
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
		g.violation("%sforfeited %d, with %d in flight and at most %d written ahead; the journal ends with\n%s", name, forfeited, inFlight, ahead,
			g.caddy.MustRun("budget", "journal", d.name, "--count", "30"))
	}
}

// standing returns a counter's use and amount, as the gateway has them.
func (g *gateway) standing(d *door, c *counter) (used, amount int64) {
	var status struct {
		Limits []struct {
			Limit, Size     string
			Used, Allowance float64
		}
	}
	g.caddy.Get("/"+d.name+"/left", "Origin: "+c.origin).Want(g.t, http.StatusOK).Decode(g.t, &status)
	for _, line := range status.Limits {
		if line.Limit == c.limit && line.Size == c.size {
			return int64(math.Round(line.Used * unit)), int64(math.Round(line.Allowance * unit))
		}
	}
	g.t.Fatalf("the status of %s lacks %s %s", d.name, c.limit, c.size)
	return 0, 0
}

// checkNarrow checks that the narrow door's upstream never had too many slow requests at once.
func (g *gateway) checkNarrow() {
	slow := slices.DeleteFunc(g.door("narrow").upstream.Spends(), func(spend harness.Spend) bool { return spend.Header.Get(faultHeader) != "slow" })
	for i := narrowPlaces; i < len(slow); i++ {
		if slow[i].At.Sub(slow[i-narrowPlaces].At) < behaviours["slow"].Delay {
			g.violation("more than %d requests were in flight at once", narrowPlaces)
		}
	}
}

// checkPaced checks the paced door. A request was admitted some time between being
// sent and arriving, so those that did both within one window must fit in it.
func (g *gateway) checkPaced() {
	paced := g.door("paced").upstream.Spends()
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
}

func (g *gateway) finish() {
	g.caddy.Kill()
	g.checkPaced()
	g.checkNarrow()
	g.report.counters += 2
	g.report.exhausted += len(g.ranOut)
	for _, d := range g.doors {
		g.report.spends += len(d.upstream.Spends())
		g.report.counters += len(d.counters)
	}
}

func (g *gateway) violation(format string, args ...any) {
	g.report.violations++
	g.t.Errorf("after %s: %s", g.ending, fmt.Sprintf(format, args...))
}
