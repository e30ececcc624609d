package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// The load generator and the upstream share the cores with the server that is
// measured. They speak just enough HTTP, so that they hide little of its cost.

const connections = 64

// serialMark is replaced, in each request, by a number that no other has.
const serialMark = "############"

var serial atomic.Int64

// request returns the bytes of an HTTP request. Headers are whole lines.
func request(method, path, body string, headers ...string) []byte {
	return fmt.Appendf(nil, "%s %s HTTP/1.1\r\nHost: 127.0.0.1\r\n%sContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s",
		method, path, strings.Join(append(headers, ""), "\r\n"), len(body), body)
}

// together runs step over and over on each of the connections.
func together(t harness.T, step func(connection int) error) contender {
	return func(d time.Duration) (int, time.Duration) {
		var done atomic.Int64
		var stop atomic.Bool
		var failure atomic.Pointer[error]
		var workers sync.WaitGroup
		start := time.Now()
		time.AfterFunc(d, func() { stop.Store(true) })
		for i := range connections {
			workers.Go(func() {
				var n int64
				for ; n == 0 || !stop.Load(); n++ {
					if err := step(i); err != nil {
						failure.Store(&err)
						break
					}
				}
				done.Add(n)
			})
		}
		workers.Wait()
		if err := failure.Load(); err != nil {
			t.Fatalf("%v", *err)
		}
		return int(done.Load()), time.Since(start)
	}
}

// dial opens the connections.
func dial(t harness.T, addr string) (conns [connections]*bufio.ReadWriter) {
	for i := range conns {
		conn, err := net.Dial("tcp", addr)
		check(t, err)
		check(t, conn.SetDeadline(time.Now().Add(time.Hour)))
		t.Cleanup(func() { conn.Close() })
		conns[i] = bufio.NewReadWriter(bufio.NewReader(conn), bufio.NewWriter(conn))
	}
	return conns
}

// exchanges sends message on every connection, and has read take each answer.
func exchanges(t harness.T, addr string, message []byte, read func(*bufio.Reader) error) contender {
	conns := dial(t, addr)
	before, after, numbered := bytes.Cut(message, []byte(serialMark))
	return together(t, func(i int) error {
		conn := conns[i]
		_, _ = conn.Write(before) // Flush reports what goes wrong
		if numbered {
			_, _ = conn.Write(strconv.AppendInt(conn.AvailableBuffer(), 1e11+serial.Add(1), 10))
			_, _ = conn.Write(after)
		}
		if err := conn.Flush(); err != nil {
			return err
		}
		return read(conn.Reader)
	})
}

// httpLoad ends the run at any answer that has another status than want.
func httpLoad(t harness.T, addr string, message []byte, want int) contender {
	status := []byte(strconv.Itoa(want))
	return exchanges(t, addr, message, func(r *bufio.Reader) error {
		line, err := r.ReadSlice('\n')
		if err != nil {
			return err
		}
		if !bytes.Contains(line, status) {
			return fmt.Errorf("%s answered %q, and not %d", addr, line, want)
		}
		return skipMessage(r)
	})
}

// skipMessage reads past the headers and the body of a request or a response.
func skipMessage(r *bufio.Reader) error {
	length, chunked := 0, false
	for {
		line, err := r.ReadSlice('\n')
		if err != nil {
			return err
		}
		name, value, found := bytes.Cut(line, []byte(":"))
		if !found {
			break
		}
		if len(name) == len("content-length") && bytes.EqualFold(name, []byte("content-length")) {
			length, _ = strconv.Atoi(string(bytes.TrimSpace(value)))
		}
		chunked = chunked || string(name) == "Transfer-Encoding"
	}
	if chunked {
		if _, err := io.Copy(io.Discard, httputil.NewChunkedReader(r)); err != nil {
			return err
		}
		length = len("\r\n")
	}
	_, err := r.Discard(length)
	return err
}

// upstream answers every request with status 200 and body.
func upstream(t harness.T, body string) (addr string) {
	listener, err := net.Listen("tcp", harness.Addr(t))
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	answer := fmt.Appendf(nil, "HTTP/1.1 %d OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", http.StatusOK, len(body), body)
	if strings.HasPrefix(body, "data:") {
		answer = eventStream(body)
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				for r := bufio.NewReader(conn); ; {
					if _, err := r.ReadSlice('\n'); err != nil || skipMessage(r) != nil {
						return
					}
					if _, err := conn.Write(answer); err != nil {
						return
					}
				}
			}()
		}
	}()
	return listener.Addr().String()
}
