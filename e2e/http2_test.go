package e2e

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestCallersOnHTTP2AreReadAndRefusedAlike(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.Start(t, guardedPool(pool, "allowance unlisted 1 large", h2cServer))
	client := h2cClient(t)
	acquire := func(body io.Reader) (r harness.Response) {
		response, err := client.Post(c.URL+harness.AcquirePath, "application/json", body)
		if err != nil {
			return harness.Response{Err: err}
		}
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		return harness.Response{Status: response.StatusCode, Body: string(text), Err: err}
	}
	never, writer := io.Pipe()
	defer writer.Close()
	stalled := inBackground(func() harness.Response { return acquire(never) })
	acquire(endless(' ')).Want(t, 413, "code", "REQUEST_UNREADABLE")
	wantRoom(t, 1, func() harness.Response { return acquire(io.MultiReader(strings.NewReader(`{"size":"large"}`))) })
	stalled().Want(t, 408, "code", "REQUEST_UNREADABLE")
	wantDelivered(t, pool, 1)
}

func TestAStoppedRetrySparesTheOtherRequestsOfItsConnection(t *testing.T) {
	t.Parallel()
	for _, protocol := range []string{"http2", "h2c"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			p := harness.NewProvider(t, protocol)
			c := harness.Start(t, harness.Site("budget b {\nceiling 200\n}\n"+p.Proxy("lb_retries 3")))
			c.Get(harness.PaidPath).Want(t, 200)
			others := make(chan map[int]int)
			go func() {
				others <- harness.Parallel(100, func(int) harness.Response { return c.Get(harness.PaidPath, "Reply: hold") })
			}()
			p.WaitCalls(t, 101)
			c.Get(harness.PaidPath, "Reply: drop").Want(t, 502)
			p.Release()
			if statuses := <-others; statuses[200] != 100 {
				t.Errorf("the other requests got %v", statuses)
			}
			wantBill(t, c, p, "ceiling", 102)
		})
	}
}

// startNginx runs nginx with HTTP/2 over TLS, and returns its address and the path of its access log.
func startNginx(t *testing.T) (addr, accessLog string) {
	program, dir, addr := harness.Program(t, "nginx", "/usr/sbin/nginx"), t.TempDir(), harness.Addr(t)
	server := httptest.NewTLSServer(nil) // for its certificate
	server.Close()
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	config := fmt.Sprintf(`daemon off; master_process off; pid nginx.pid; events {}
		http {
			client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
			access_log access.log; ssl_certificate tls.pem; ssl_certificate_key tls.pem;
			server { listen %s ssl http2; return 200 $server_protocol; }
		}`, addr)
	for name, content := range map[string][]byte{
		"nginx.conf": []byte(config),
		"tls.pem": append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
			pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...),
	} {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	cmd := exec.CommandContext(t.Context(), program, "-e", "stderr", "-p", dir, "-c", "nginx.conf")
	cmd.Stderr = t.Output()
	if harness.DieWithParent(cmd); cmd.Start() != nil {
		t.Fatal("nginx did not start")
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	harness.Eventually(t, "nginx listens", func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	return addr, filepath.Join(dir, "access.log")
}

// nginx ends a connection with GOAWAY after 1,000 requests, and ignores those that were sent meanwhile.
func TestNoRequestFailsAtTheRoutineGoAwayOfNginx(t *testing.T) {
	t.Parallel()
	const callers, each = 64, 50
	for name, body := range map[string]string{"bodyless": "", "body": "{}"} {
		t.Run(name, func(t *testing.T) {
			addr, accessLog := startNginx(t)
			c := harness.Start(t, guardedSite("b", "ceiling 99999", "https://"+addr+" {\ntransport http {\ntls_insecure_skip_verify\n}\n}"))
			harness.Parallel(callers, func(int) (r harness.Response) {
				for range each {
					if r = c.Post(harness.PaidPath, body); r.Body != "HTTP/2.0" {
						t.Errorf("a request got %v", r)
					}
				}
				return r
			})
			wantUse(t, c, "ceiling", callers*each)
			if served := bytes.Count(mustRead(t, accessLog), []byte(harness.PaidPath)); served != callers*each {
				t.Errorf("nginx served %d of %d requests", served, callers*each)
			}
		})
	}
}

func TestACleanStopWaitsForTheOutcomeOfCallersWhoLeft(t *testing.T) {
	t.Parallel()
	c, p := serveProvider(t, "ceiling 10", h2cServer)
	client := h2cClient(t)
	ctx, hangUp := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	for range 10 {
		request, _ := http.NewRequestWithContext(ctx, http.MethodPost, c.URL+harness.PaidPath, strings.NewReader("{}"))
		request.Header.Set("Reply", "hold 404")
		callers.Go(func() { _, _ = client.Do(request) })
	}
	p.WaitCalls(t, 10)
	hangUp()
	callers.Wait()
	client.CloseIdleConnections()
	time.AfterFunc(time.Second, p.Release)
	c.Restart()
	wantBill(t, c, p, "ceiling", 0)
}
