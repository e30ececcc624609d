package harness

import (
	"cmp"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/fcgi"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Protocols are the ways in which Caddy can reach a Provider.
var Protocols = []string{"http1", "http2", "h2c", "fastcgi"}

// PaidPath is how the paths end that a Provider bills for.
const PaidPath = "/v1/chat"

// Provider stands in for any paid API. It reads each request to its end, and
// answers as the request's Reply header says:
//
//	(none)    200
//	a status  that status; only 2xx and 5xx are billed
//	drop      it bills, and breaks the connection without an answer
//	hold ...  it waits for Release, and goes on as the rest says
type Provider struct {
	// Addr is the host and port.
	Addr string
	// Release lets the held requests go on, and all later ones.
	Release func()

	protocol string
	released chan struct{}
	mu       sync.Mutex
	calls    []Call
}

// Call is a request that a Provider got.
type Call struct {
	// At is when the body had ended or broken off.
	At           time.Time
	Method, Path string
	Header       http.Header
	BodySize     int64
	Billed       bool
}

// NewProvider starts a Provider that speaks one of Protocols.
func NewProvider(t T, protocol string) *Provider {
	p := &Provider{protocol: protocol, released: make(chan struct{})}
	p.Release = sync.OnceFunc(func() { close(p.released) })
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		p.serve(w, r, func() { panic(http.ErrAbortHandler) })
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	p.Addr = server.Listener.Addr().String()
	switch protocol {
	case "fastcgi":
		go p.serveFastCGI(server.Listener)
	case "http2":
		server.EnableHTTP2 = true
		server.StartTLS()
	default:
		server.Config.Protocols = new(http.Protocols)
		server.Config.Protocols.SetHTTP1(protocol == "http1")
		server.Config.Protocols.SetUnencryptedHTTP2(protocol == "h2c")
		server.Start()
	}
	t.Cleanup(func() {
		p.Release()
		server.CloseClientConnections()
		server.Close()
	})
	return p
}

// Proxy returns a reverse_proxy directive for the Provider, with lines in its block.
func (p *Provider) Proxy(lines ...string) string {
	transport := map[string]string{
		"http1":   "http {\nversions 1.1\n}",
		"http2":   "http {\ntls_insecure_skip_verify\nversions 2\n}",
		"h2c":     "http {\nversions h2c\n}",
		"fastcgi": "fastcgi {\nsplit .php\n}",
	}[p.protocol]
	return fmt.Sprintf("reverse_proxy %s {\ntransport %s\n%s\n}", p.Addr, transport, strings.Join(lines, "\n"))
}

// Calls returns the record, oldest first.
func (p *Provider) Calls() []Call {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.calls)
}

// WaitCalls waits until there have been at least n Calls.
func (p *Provider) WaitCalls(t T, n int) {
	t.Helper()
	Eventually(t, fmt.Sprint("the provider has got ", n, " requests"), func() bool { return len(p.Calls()) >= n })
}

// Bill returns how many of the calls with this Account header were billed.
func (p *Provider) Bill(account string) (n int) {
	for _, call := range p.Calls() {
		if call.Billed && call.Header.Get("Account") == account {
			n++
		}
	}
	return n
}

func (p *Provider) serve(w http.ResponseWriter, r *http.Request, drop func()) {
	// net/http/fcgi gives all bodyless requests one reader, whose WriteTo is not safe for that.
	size, err := io.Copy(io.Discard, struct{ io.Reader }{r.Body})
	reply, held := strings.CutPrefix(r.Header.Get("Reply"), "hold")
	reply = strings.TrimSpace(reply)
	status, _ := strconv.Atoi(reply)
	status = cmp.Or(status, http.StatusOK)
	path := cmp.Or(fcgi.ProcessEnv(r)["DOCUMENT_URI"], r.URL.Path) // FastCGI's REQUEST_URI is from before any rewrite
	// Like many frameworks, it ignores path parameters and what trails.
	route, _, _ := strings.Cut(path, ";")
	paid := strings.HasSuffix(strings.TrimRight(route, "/\n"), PaidPath)

	p.mu.Lock()
	p.calls = append(p.calls, Call{time.Now(), r.Method, path, r.Header, size, paid && err == nil && (status < 300 || status >= 500)})
	p.mu.Unlock()
	if held {
		<-p.released
	}
	if reply == "drop" || err != nil {
		drop()
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	fmt.Fprintf(w, `{"size":%12d}`, size) // of one length, as intercept keeps the Content-Length of the answer it replaces
}

// serveFastCGI gives each connection a server of its own, so that the handler can break it.
func (p *Provider) serveFastCGI(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		_ = fcgi.Serve(&oneConn{listener, conn}, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			p.serve(w, r, func() { conn.Close() })
		})) // it returns once the connection is taken
	}
}

type oneConn struct {
	net.Listener
	conn net.Conn
}

func (l *oneConn) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		err = net.ErrClosed
	}
	return conn, err
}
