package e2e

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

var allBodies = flag.Bool("all-bodies", false, "hold 2,000 bodies under the default max_buffer, and not a tenth of that")

// dialSite opens a connection that lasts until the test ends.
func dialSite(t *testing.T, c *harness.Caddy) *net.TCPConn {
	t.Helper()
	conn, err := net.Dial("tcp", c.Addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(harness.Patience))
	return conn.(*net.TCPConn)
}

// sendRaw opens a connection and sends a POST to the paid path, of which rest
// holds the further header lines, the empty line and any part of the body.
func sendRaw(t *testing.T, c *harness.Caddy, rest string) *net.TCPConn {
	t.Helper()
	conn := dialSite(t, c)
	fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: gateway\r\n%s", harness.PaidPath, rest)
	return conn
}

// rawStatus returns the status of the answer on a connection, or 0 if there is none.
func rawStatus(conn net.Conn) int {
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return 0
	}
	return response.StatusCode
}

// h2cClient speaks HTTP/2 to a site whose server has h2cServer among its global options.
func h2cClient(t *testing.T) *http.Client {
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	client := &http.Client{Transport: &http.Transport{Protocols: protocols}, Timeout: harness.Patience}
	t.Cleanup(client.CloseIdleConnections)
	return client
}

const h2cServer = "servers {\nprotocols h1 h2 h2c\n}"

func TestABrokenRequestCostsNothingAndLeavesNoCounter(t *testing.T) {
	t.Parallel()
	const chunked = "Transfer-Encoding: chunked\r\n"
	p := harness.NewProvider(t, "http1")
	c := harness.Start(t, harness.Site(multiline("request_body { max_size 100 }; budget b { ceiling 3; limit key 9 per month { by {header.Key} } }; ")+p.Proxy()))
	for name, rest := range map[string]string{
		"a bad chunk":               chunked + "\r\nzz\r\n",
		"a bad second chunk":        chunked + "\r\n2\r\n{}\r\nzz\r\n",
		"no last chunk":             chunked + "\r\n2\r\n{}\r\n",
		"a bad trailer name":        chunked + "Trailer: a b\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
		"a bad trailer line":        chunked + "\r\n2\r\n{}\r\n0\r\nno colon\r\n\r\n",
		"a bad upgrade":             "Connection: upgrade\r\nUpgrade: \xff\r\nContent-Length: 3\r\n\r\n{}",
		"no body":                   "Content-Length: 10\r\n\r\n",
		"half a body":               "Content-Length: 10\r\n\r\n{}",
		"half a gRPC body":          "Content-Type: application/grpc\r\nContent-Length: 10\r\n\r\n{}",
		"half an incremental body":  "Incremental: ?1\r\n" + chunked + "\r\n2\r\n{}\r\n",
		"no body after a go-ahead":  "Expect: 100-continue\r\nContent-Length: 10\r\n\r\n",
		"announced past max_size":   "Content-Length: 200\r\n\r\n" + strings.Repeat(" ", 200),
		"chunked past the max_size": chunked + "\r\nc8\r\n" + strings.Repeat(" ", 200) + "\r\n0\r\n\r\n",
	} {
		for i := range 5 {
			conn := sendRaw(t, c, fmt.Sprintf("Key: %s %d\r\n%s", name, i, rest))
			_ = conn.CloseWrite()
			_, _ = io.Copy(io.Discard, conn)
		}
		if bill, used := p.Bill(""), ledgerUse(t, c, "b", "ceiling"); bill != 0 || used != 0 {
			t.Fatalf("%s: %d were billed and %v charged", name, bill, used)
		}
	}
	if status := rawStatus(sendRaw(t, c, chunked+"Trailer: a b\r\n\r\n2\r\n{}\r\n0\r\n\r\n")); status != 400 {
		t.Errorf("a bad trailer name got %d", status)
	}
	if keys := c.Metrics().Sum("caddy_budget_keys", "limit=key"); keys != 0 {
		t.Errorf("%v counters are left", keys)
	}
	wantRoom(t, 3, func() harness.Response { return c.Post(harness.PaidPath, "{}") })
}

func TestAnUploadThatIsCancelledOnHTTP2CostsNothing(t *testing.T) {
	t.Parallel()
	c, p := serveProvider(t, "ceiling 3", h2cServer)
	client := h2cClient(t)
	for _, length := range []int64{-1, 10, -1, 10} {
		body, writer := io.Pipe()
		request, _ := http.NewRequest(http.MethodPost, c.URL+harness.PaidPath, body)
		request.Header.Set("Content-Type", "application/json")
		request.ContentLength = length
		go func() {
			fmt.Fprint(writer, "{")
			time.Sleep(300 * time.Millisecond)
			writer.CloseWithError(context.Canceled)
		}()
		if _, err := client.Do(request); err == nil {
			t.Fatal("a request that broke off was answered")
		}
	}
	wantRoom(t, 3, getting(c, harness.PaidPath))
	wantBill(t, c, p, "ceiling", 3)
}

func TestADrippingBodyHoldsNoRoom(t *testing.T) {
	t.Parallel()
	c, p := serveProvider(t, "ceiling 2")
	var dripping []net.Conn
	for _, rest := range []string{"Content-Length: 1000\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\nfff\r\n"} {
		conn := sendRaw(t, c, rest)
		dripping = append(dripping, conn)
		go func() {
			for err := error(nil); err == nil; time.Sleep(3 * time.Second) {
				_, err = fmt.Fprint(conn, " ")
			}
		}()
	}
	c.Get(harness.PaidPath).Want(t, 200)
	for _, conn := range dripping {
		wantUnreadable(t, conn, 408)
	}
	wantBill(t, c, p, "ceiling", 1)
}

func TestAUsedUpLimitRefusesWithoutReadingTheBody(t *testing.T) {
	t.Parallel()
	c, _ := serveProvider(t, "ceiling 1")
	c.Get(harness.PaidPath).Want(t, 200)
	for _, rest := range []string{"Content-Length: 1000000\r\n\r\n", "Expect: 100-continue\r\nContent-Length: 1000\r\n\r\n"} {
		if status := rawStatus(sendRaw(t, c, rest)); status != 429 {
			t.Errorf("%q got %d", rest, status)
		}
	}
}

func TestAnUploadThatBreaksOffPastMaxBodyIsUncertain(t *testing.T) {
	t.Parallel()
	c, p := serveProvider(t, "ceiling 9\nmax_body 1KiB")
	conn := sendRaw(t, c, "Content-Length: 100000\r\n\r\n"+strings.Repeat(" ", 50000))
	harness.Eventually(t, "it is charged", func() bool { return ledgerUse(t, c, "b", "ceiling") == 1 })
	conn.Close()
	awaitSettlements(t, c, 1, "outcome=uncertain")
	p.WaitCalls(t, 1)
	wantUse(t, c, "ceiling", 1)
}

func TestUploadsThatEndTogetherStayWithinARollingWindow(t *testing.T) {
	t.Parallel()
	const window, size = 500 * time.Millisecond, 8000
	for _, maxBody := range []string{"1MiB", "1KiB"} {
		t.Run("max_body "+maxBody, func(t *testing.T) {
			t.Parallel()
			c, p := serveProvider(t, fmt.Sprintf("ceiling 5 per %v\nmax_body %s", window, maxBody))
			var uploads []net.Conn
			for range 4 {
				for range 5 {
					uploads = append(uploads, sendRaw(t, c, fmt.Sprintf("Content-Length: %d\r\n\r\n%s", size, strings.Repeat(" ", size-1))))
				}
				time.Sleep(window * 6 / 5)
			}
			ended := time.Now()
			for _, conn := range uploads {
				fmt.Fprint(conn, " ")
			}
			for _, conn := range uploads {
				rawStatus(conn)
			}
			harness.Parallel(5, func(int) harness.Response { return c.Get(harness.PaidPath) })
			within := 0
			for _, call := range p.Calls() {
				if call.Billed && call.At.Sub(ended) < window {
					within++
				}
			}
			if within > 5 || p.Bill("") < 5 {
				t.Errorf("the provider billed %d within one window, and %d in all", within, p.Bill(""))
			}
		})
	}
}

func TestHeldBodiesStayWithinMaxBuffer(t *testing.T) {
	if harness.Race() {
		t.Skip("the race detector takes several times the program's memory")
	}
	const size = 1 << 20
	bodies, allowed, global := 200, 50, "budget {\nmax_buffer 16MiB\n}"
	if *allBodies {
		bodies, allowed, global = 2000, 300_000_000>>20, ""
	}
	text := []byte(`{"n":1,"text":"` + strings.Repeat("x", size-17) + `"}`)
	head := fmt.Sprintf("Reply: hold\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n", size)
	// peak returns the MiB that a site needs for bodies that lack their last byte,
	// or else for whole ones whose callers leave while the upstream hangs.
	peak := func(t *testing.T, budget string, whole bool, small int) int {
		p := harness.NewProvider(t, "http1")
		c := harness.Start(t, harness.Site(multiline(budget)+"\n"+p.Proxy(), global))
		for range bodies {
			conn := sendRaw(t, c, head)
			if _, _ = conn.Write(text[:size-1]); whole { // it may have been refused
				_, _ = conn.Write(text[size-1:])
				defer time.AfterFunc(200*time.Millisecond, func() { conn.Close() }).Stop()
			}
		}
		repeat(t, 20, small, func(int) harness.Response { return c.Post(harness.PaidPath, `{"n":1}`) })
		return peakMemory(t, c)
	}
	var bare int
	t.Run("bare", func(t *testing.T) { bare = peak(t, "", false, 200) })
	for _, test := range []struct {
		name, budget string
		whole        bool
		small        int
	}{
		{"unfinished", "budget b { ceiling 9999 }", false, 200},
		{"unfinished and priced", "budget b { limit l 9999 per day { cost {budget.body.n} } }", false, 200},
		{"no room", "budget b { ceiling 0; limit l 9999 per day { cost {budget.body.n} } }", false, 429},
		{"abandoned", "budget b { limit l 9999 per day { cost {budget.body.n} } }", true, 200},
	} {
		t.Run(test.name, func(t *testing.T) {
			added := peak(t, test.budget, test.whole, test.small) - bare
			if t.Logf("%d bodies add %d MiB to the bare proxy's %d", bodies, added, bare); added > allowed {
				t.Errorf("that is more than %d", allowed)
			}
		})
	}
}

func TestFullDuplexStreamsPassAndAreChargedOnce(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "hello") // it speaks first
		w.(http.Flusher).Flush()
		for lines := bufio.NewScanner(r.Body); lines.Scan(); w.(http.Flusher).Flush() {
			fmt.Fprintln(w, lines.Text())
		}
	}))
	upstream.Config.Protocols = new(http.Protocols)
	upstream.Config.Protocols.SetUnencryptedHTTP2(true)
	upstream.Start()
	t.Cleanup(upstream.Close)
	c := harness.Start(t, guardedSite("b", "ceiling 9", "h2c://"+upstream.Listener.Addr().String(), "servers {\nprotocols h1 h2 h2c\nenable_full_duplex\n}"))
	streams := 0
	for _, client := range []*http.Client{h2cClient(t), harness.Client} {
		for _, header := range []http.Header{
			{"Content-Type": {"application/grpc"}},
			{"Content-Type": {"application/json"}, "Incremental": {"?1"}},
			{"Content-Type": {"application/x-ndjson"}},
			{},
		} {
			body, writer := io.Pipe()
			request, _ := http.NewRequest(http.MethodPost, c.URL+"/talk", body)
			request.Header = header
			response, err := client.Do(request)
			if err != nil {
				t.Fatalf("%v: %v", header, err)
			}
			answers := bufio.NewReader(response.Body)
			for i, line := range []string{"hello\n", "one\n", "two\n"} {
				if i > 0 {
					fmt.Fprint(writer, line)
				}
				if got, err := answers.ReadString('\n'); got != line {
					t.Fatalf("%s %v: got %q, %v; want %q", response.Proto, header, got, err, line)
				}
			}
			writer.Close()
			_, _ = io.Copy(io.Discard, answers)
			streams++
		}
	}
	awaitSettlements(t, c, streams, "outcome=kept")
}

func TestABodyThatALaterHandlerSetsIsTheOneSent(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, harness.Site("budget b {\nceiling 9\n}\nhandle {\nrequest_body {\nset ours\n}\nreverse_proxy "+mirrorAPI(t)+"\n}"))
	for _, body := range []string{"mine", "a longer one"} {
		if got := c.Post("/", body).Want(t, 200).Body; got != "ours" {
			t.Errorf("for %q the upstream got %q", body, got)
		}
	}
}
