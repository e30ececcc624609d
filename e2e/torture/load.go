package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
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
	// broken says that the request's body never ended.
	broken bool
}

// load is a group of callers who send requests until they are stopped.
type load struct {
	running context.Context
	stop    context.CancelFunc
	group   sync.WaitGroup
	// reached is closed once the number of calls that was asked for have ended.
	reached chan struct{}

	mu    sync.Mutex
	calls []call
}

func (g *gateway) startLoad(calls int) *load {
	l := &load{reached: make(chan struct{})}
	l.running, l.stop = context.WithCancel(context.Background())
	for range callers {
		random := rand.New(rand.NewPCG(g.random.Uint64(), 0))
		l.group.Go(func() {
			for l.running.Err() == nil {
				c := g.call(l.running, random)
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

func (g *gateway) call(running context.Context, random *rand.Rand) call {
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
	path = "/" + doors[0].name + path
	if random.IntN(12) == 0 {
		g.breakUpload(running, random, path, body, headers)
		return call{door: doors[0], broken: true}
	}
	patience := harness.Patience
	if random.IntN(50) == 0 {
		patience = time.Duration(random.Int64N(int64(5 * time.Millisecond))) // hangs up
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return call{door: doors[0], spend: spend, response: harness.Send(ctx, http.MethodPost, g.caddy.URL+path, body, headers...)}
}

// breakUpload sends a request whose body is malformed or lacks its end. The
// caller then hangs up at once, or soon, or stalls for as long as the load runs.
func (g *gateway) breakUpload(running context.Context, random *rand.Rand, path, body string, headers []string) {
	conn, err := net.Dial("tcp", g.caddy.Addr)
	if err != nil {
		return // the gateway is gone
	}
	body += " "
	chunk := fmt.Sprintf("Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n", len(body), body)
	announced := fmt.Sprintf("Content-Length: %d\r\n\r\n", len(body)+1)
	rests := []string{announced, announced + body, chunk, chunk + "zz\r\n", "Trailer: a b\r\n" + chunk + "0\r\n\r\n"}
	fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: gateway\r\n%s\r\n%s", path, strings.Join(headers, "\r\n"), rests[random.IntN(len(rests))])
	hangUp := func() { conn.Close() }
	switch random.IntN(3) {
	case 0:
		hangUp()
	case 1:
		time.AfterFunc(time.Duration(random.Int64N(int64(20*time.Millisecond))), hangUp)
	default:
		context.AfterFunc(running, func() { time.AfterFunc(5*time.Millisecond, hangUp) }) // so that a kill finds it open
	}
}
