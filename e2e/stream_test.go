package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// streamBudgets are the ways in which a stream can meet a budget.
var streamBudgets = map[string]string{
	"free of charge": "api swarm_pool",
	"charged":        "limit calls 100 per day",
	"to be settled":  "limit calls 100 per day {\nsettle {budget.response.body.total}\n}",
}

// peakMemory returns the most memory that the process has held, in MiB.
func peakMemory(t *testing.T, c *harness.Caddy) int {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("peak memory is read from Linux's /proc")
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.PID()))
	if err != nil {
		t.Fatal(err)
	}
	kib, _ := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	return kib >> 10
}

// endless reads as its byte for ever.
type endless byte

func (e endless) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = byte(e)
	}
	return len(p), nil
}

func openStream(t *testing.T, method, url string, body io.Reader) *http.Response {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, url, body)
	if err != nil {
		t.Fatal(err)
	}
	response, err := harness.Client.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { response.Body.Close() })
	return response
}

func TestUploadsAndDownloadsPassInConstantMemory(t *testing.T) {
	t.Parallel()
	const size = 256 << 20
	for name, lines := range streamBudgets {
		t.Run(name, func(t *testing.T) {
			c := harness.Start(t, guardedSite("b", lines, harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
				n, _ := io.Copy(io.Discard, r.Body)
				w.Header().Set("Content-Type", "application/json")
				_, _ = io.CopyN(w, endless(' '), n)
			})))
			before := peakMemory(t, c)
			n, err := io.Copy(io.Discard, openStream(t, "POST", c.URL+"/bzz", io.LimitReader(endless(' '), size)).Body)
			if n != size || err != nil {
				t.Errorf("%d of %d bytes came back: %v", n, size, err)
			}
			if grown := peakMemory(t, c) - before; grown > 100 {
				t.Errorf("memory grew by %d MiB", grown)
			}
		})
	}
}

func TestEventsArriveOneByOneAndOutliveTheTimeout(t *testing.T) {
	t.Parallel()
	for name, lines := range streamBudgets {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			next, ended := make(chan string), make(chan struct{})
			c := harness.Start(t, guardedSite("b", lines+"\ntimeout 2s", harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
				defer close(ended)
				w.Header().Set("Content-Type", "text/event-stream")
				for {
					w.(http.Flusher).Flush()
					select {
					case event := <-next:
						fmt.Fprint(w, event)
					case <-r.Context().Done():
						return
					}
				}
			})))
			response := openStream(t, "GET", c.URL+"/events", nil)
			events := bufio.NewReader(response.Body)
			for _, pause := range []time.Duration{0, 2500 * time.Millisecond} {
				time.Sleep(pause)
				select {
				case next <- "data: tick\n":
				case <-ended:
					t.Fatal("the stream was ended")
				}
				if got, err := events.ReadString('\n'); got != "data: tick\n" {
					t.Fatalf("got the event %q: %v", got, err)
				}
			}
			response.Body.Close()
			select {
			case <-ended:
			case <-time.After(harness.Patience):
				t.Error("the upstream goes on streaming to a caller who has left")
			}
		})
	}
}

func TestWebSocketsPassAndAreChargedOnce(t *testing.T) {
	t.Parallel()
	for name, lines := range streamBudgets {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			echo := websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) })
			c := harness.Start(t, guardedSite("b", lines+"\ntimeout 2s", harness.Serve(t, echo.ServeHTTP)))
			conn, err := websocket.Dial("ws://"+c.Addr+"/socket", "", appOrigin)
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(harness.Patience))
			for _, pause := range []time.Duration{0, 2500 * time.Millisecond} {
				time.Sleep(pause)
				var got string
				if websocket.Message.Send(conn, "ping") != nil || websocket.Message.Receive(conn, &got) != nil || got != "ping" {
					t.Fatalf("after %v the echo is %q", pause, got)
				}
			}
			if name != "free of charge" {
				awaitSettlements(t, c, 1, "outcome=kept")
				wantUse(t, c, "calls", 1)
			}
		})
	}
}

func TestAnAnswerOfAnySizeSettlesInConstantMemory(t *testing.T) {
	t.Parallel()
	const size, usage = 100_000_000, `"usage":{"total":600}`
	type answer struct{ contentType, head, filler, tail string }
	answers := map[string]answer{
		"one long string":  {"application/json", `{"text":"`, "x", `",` + usage + `}`},
		"a long array":     {"application/json", `{"data":[`, `{"embedding":[0.25,0.5],"usage":{"total":1}},`, `0],` + usage + `}`},
		"the usage first":  {"application/json", `{` + usage + `,"text":"`, "x", `"}`},
		"many events":      {"text/event-stream", "", `data: {"text":"` + strings.Repeat("x", 200) + `","usage":null}` + "\n\n", "data: {" + usage + "}\n\ndata: [DONE]\n\n"},
		"one long event":   {"text/event-stream; charset=utf-8", `data: {"text":"`, "x", `",` + usage + "}\r\n\r\n"},
		"one long keyname": {"application/json", `{"`, "x", `":1,` + usage + `}`},
	}
	c := harness.Start(t, guardedSite("b", "limit tokens 99999 per day {\nby {query.answer}\nsettle {budget.response.body.usage.total}\n}",
		harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
			a := answers[r.URL.Query().Get("answer")]
			w.Header().Set("Content-Type", a.contentType)
			fmt.Fprint(w, a.head)
			block := []byte(strings.Repeat(a.filler, 1<<16/len(a.filler)))
			for sent := 0; sent < size; sent += len(block) {
				_, _ = w.Write(block)
			}
			fmt.Fprint(w, a.tail)
		})))
	before := peakMemory(t, c)
	for name := range answers {
		query := "?answer=" + url.QueryEscape(name)
		if n, err := io.Copy(io.Discard, openStream(t, "GET", c.URL+query, nil).Body); n < size || err != nil {
			t.Errorf("%s: %d bytes arrived: %v", name, n, err)
		}
		c.Get(leftPath+query).Want(t, 200, "limits.0.used", "600")
		if grown := peakMemory(t, c) - before; grown > 50 && !harness.Race() {
			t.Fatalf("%s: memory grew by %d MiB", name, grown)
		}
	}
	t.Logf("memory grew by %d MiB", peakMemory(t, c)-before)
}

func TestAnEndlessStreamSettlesOnItsLastUsageWhenItIsCut(t *testing.T) {
	t.Parallel()
	const events = 200_000
	cut := make(chan struct{})
	c := harness.Start(t, guardedSite("b", "limit tokens 1000000 per day {\nsettle {budget.response.body.total}\n}", harness.Serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for i := range events {
			fmt.Fprintf(w, "data: {\"text\":\"%0500d\",\"total\":%d}\n\n", 0, i+1)
		}
		w.(http.Flusher).Flush()
		<-cut
		panic(http.ErrAbortHandler)
	})))
	before := peakMemory(t, c)
	lines := bufio.NewScanner(openStream(t, "GET", c.URL, nil).Body)
	for n := 0; n < 2*events && lines.Scan(); n++ { // none is held back
	}
	close(cut)
	awaitSettlements(t, c, 1)
	wantUse(t, c, "tokens", events)
	if grown := peakMemory(t, c) - before; grown > 50 && !harness.Race() {
		t.Errorf("memory grew by %d MiB", grown)
	}
}

func TestALimitInBytesCountsAndCutsAWebSocket(t *testing.T) {
	t.Parallel()
	echo := websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) })
	c := harness.Start(t, guardedSite("b", "limit traffic 1MB bytes per day", harness.Serve(t, echo.ServeHTTP)))
	conn, err := websocket.Dial("ws://"+c.Addr+"/socket", "", appOrigin)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(harness.Patience))
	echoes, message := 0, make([]byte, 10_000)
	for ; echoes < 100; echoes++ {
		_, _ = conn.Write(message) // if it fails, so does the read
		if _, err := io.ReadFull(conn, message); err != nil {
			break
		}
	}
	if echoes != 49 { // the frames' heads count too
		t.Errorf("%d messages came back", echoes)
	}
	awaitSettlements(t, c, 1)
	wantUse(t, c, "traffic", 1_000_000)
}
