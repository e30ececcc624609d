package e2e

import (
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestAFailoverOutsideTheBudgetCannotSpendUncharged(t *testing.T) {
	t.Parallel()
	for name, failover := range map[string]string{
		"handle_errors": "reverse_proxy %[1]s\nhandle_errors {\nreverse_proxy %[3]s\n}",
		"intercept":     "reverse_proxy %[2]s\nintercept {\n@empty status 409\nhandle_response @empty {\nreverse_proxy %[3]s\n}\n}",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			empty, backup := harness.NewPool(t), harness.NewPool(t)
			empty.Behave(harness.Behaviour{Status: http.StatusConflict})
			c := harness.Start(t, proxiedPool("", fmt.Sprintf(failover, harness.Addr(t), empty.Addr, backup.Addr)))
			c.Get("/health") // which may leave an idle connection to the backup
			before := backup.Deliveries()
			for range 7 {
				if got := c.Acquire("", "small"); got.Status != http.StatusBadGateway {
					t.Fatalf("want status 502, got %v", got)
				}
			}
			if sent := backup.Deliveries() - before; sent != 0 {
				t.Fatalf("the backup got %d requests that nothing was charged for", sent)
			}
			c.WaitLog("put the same budget in the handle_errors or intercept block")
		})
	}
}

func TestAnErrorPageMayComeFromAnotherServer(t *testing.T) {
	t.Parallel()
	pages := harness.Serve(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })
	c := harness.Start(t, proxiedPool("", "reverse_proxy "+harness.Addr(t)+"\nhandle_errors {\nrewrite * /sorry\nreverse_proxy "+pages+"\n}"))
	c.Acquire("", "small").Want(t, http.StatusTeapot)
}

func TestARequestThatWasTurnedDownIsRetriedWithItsBody(t *testing.T) {
	t.Parallel()
	p := harness.NewProvider(t, "http1")
	busy := harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(http.StatusTooManyRequests)
	})
	c := harness.Start(t, harness.Site("budget b {\nceiling 4\n}\n"+
		p.Proxy("to "+busy, "lb_policy round_robin", "lb_retries 1", "lb_retry_match `{rp.status_code} == 429`")))
	for range 4 {
		c.Post(harness.PaidPath, "{}").Want(t, 200, "size", "2")
	}
	wantBill(t, c, p, "ceiling", 4)
}
