package main

import (
	"context"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

const (
	callers = 8
	// A request tells the upstream how to fail, and when it was sent.
	faultHeader, sentHeader = "Fault", "Sent"
)

var behaviours = map[string]harness.Behaviour{
	"slow": {Delay: 10 * time.Millisecond},
	"409":  {Status: http.StatusConflict, Delay: time.Millisecond},
	"500":  {Status: http.StatusInternalServerError},
	"drop": {Drop: true},
	"cut":  {Cut: true},
}

// faults is drawn from evenly. Each of the other half of the requests has none.
var faults = []string{"slow", "slow", "slow", "409", "409", "409", "500", "drop", "cut", "slow"}

func misbehave(r *http.Request) harness.Behaviour { return behaviours[r.Header.Get(faultHeader)] }

// A call is one request and what its caller saw.
type call struct {
	door     *door
	spend    harness.Spend
	response harness.Response
}

// load is a group of callers who send requests until they are stopped.
type load struct {
	stopped atomic.Bool
	group   sync.WaitGroup
	// reached is closed once the number of calls that was asked for have ended.
	reached chan struct{}

	mu    sync.Mutex
	calls []call
}

func (g *gateway) startLoad(calls int) *load {
	l := &load{reached: make(chan struct{})}
	for range callers {
		random := rand.New(rand.NewPCG(g.random.Uint64(), 0))
		l.group.Go(func() {
			for !l.stopped.Load() {
				c := g.call(random)
				l.mu.Lock()
				if l.calls = append(l.calls, c); len(l.calls) == calls {
					close(l.reached)
				}
				l.mu.Unlock()
			}
		})
	}
	return l
}

func (g *gateway) call(random *rand.Rand) call {
	doors := g.doors
	for n := random.IntN(100); n >= doors[0].share; doors = doors[1:] {
		n -= doors[0].share
	}
	path, body, spend := doors[0].order(random)
	if n := random.IntN(2 * len(faults)); n < len(faults) {
		spend.Header.Set(faultHeader, faults[n])
	}
	headers := []string{sentHeader + ": " + strconv.FormatInt(int64(time.Since(g.began)), 10)}
	for name := range spend.Header {
		headers = append(headers, name+": "+spend.Header.Get(name))
	}
	patience := harness.Patience
	if random.IntN(50) == 0 {
		patience = time.Duration(random.Int64N(int64(5 * time.Millisecond))) // hangs up
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return call{doors[0], spend, harness.Send(ctx, http.MethodPost, g.caddy.URL+"/"+doors[0].name+path, body, headers...)}
}
