package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestCallersOnHTTP2AreReadAndRefusedAlike(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.Start(t, guardedPool(pool, "allowance unlisted 1 large", "servers {\nprotocols h1 h2 h2c\n}"))
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	client := &http.Client{Transport: &http.Transport{Protocols: protocols}, Timeout: harness.Patience}
	defer client.CloseIdleConnections()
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

func TestABarredRetryOnHTTP2SparesTheOtherRequestsOfItsConnection(t *testing.T) {
	t.Parallel()
	var resets atomic.Int64
	waiting, arrived := context.WithCancel(t.Context())
	held, release := context.WithCancel(t.Context())
	upstream := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/reset" {
			resets.Add(1)
			panic(http.ErrAbortHandler)
		}
		arrived()
		<-held.Done()
		fmt.Fprint(w, r.Proto)
	}))
	upstream.EnableHTTP2 = true
	upstream.StartTLS()
	defer upstream.Close()
	defer release()
	c := harness.Start(t, guardedSite("api", "ceiling 9", upstream.URL+" {\nlb_retries 3\ntransport http {\ntls_insecure_skip_verify\n}\n}"))
	other := inBackground(getting(c, "/other"))
	harness.Eventually(t, "the other request has arrived", func() bool { return waiting.Err() != nil })
	c.Get("/reset").Want(t, 502)
	release()
	if r := other(); r.Body != "HTTP/2.0" || resets.Load() != 1 {
		t.Errorf("one charge was delivered %d times, and the other request got %v", resets.Load(), r)
	}
}
