package e2e

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// servePlan runs a config of docs/plans.md, behind an auth service that knows the keys of acme and bolt.
func servePlan(t *testing.T, heading, upstream, receiver string) *harness.Caddy {
	auth := harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		customer := map[string]string{"Bearer a1": "acme", "Bearer a2": "acme", "Bearer b1": "bolt"}[r.Header.Get("Authorization")]
		if w.Header().Set("X-Customer", customer); customer == "" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	return harness.Start(t, strings.NewReplacer(
		"api.example.com {", "http://:{$PORT} {\nbind 127.0.0.1", "127.0.0.1:8000", upstream, "127.0.0.1:8001", auth, "127.0.0.1:9000", receiver,
	).Replace(harness.BlockUnder(t, "docs/plans.md", "caddyfile", heading)))
}

func planCommands(t *testing.T, heading string) string {
	return harness.BlockUnder(t, "docs/plans.md", "sh", heading)
}

func TestRecipeForAPrepaidBalance(t *testing.T) {
	t.Parallel()
	const secret = "whsec_test"
	python, pool, port := harness.Program(t, "python3"), harness.NewPool(t), harness.Port(t)
	c := servePlan(t, "A prepaid balance", pool.Addr, fmt.Sprint("127.0.0.1:", port))
	script := strings.NewReplacer("localhost:2019", c.AdminAddr, "9000", fmt.Sprint(port)).
		Replace(harness.BlockUnder(t, "docs/plans.md", "python", "Top it up from a payment webhook"))
	receiver := exec.CommandContext(t.Context(), python, c.WriteFile("receiver.py", script))
	receiver.Env = append(receiver.Environ(), "STRIPE_WEBHOOK_SECRET="+secret, "no_proxy=*")
	harness.DieWithParent(receiver)
	if err := receiver.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = receiver.Wait() }) // the end of the test kills it
	harness.Eventually(t, "the receiver listens", func() bool { return c.Post("/stripe", "{}").Status == 400 })

	pay := func(secret, session, status string, cents int, age time.Duration) harness.Response {
		event := fmt.Sprintf(`{"data": {"object": {"id": %q, "client_reference_id": "acme", "payment_status": %q, "currency": "usd", "amount_total": %d}}}`, session, status, cents)
		sent, mac := time.Now().Add(-age).Unix(), hmac.New(sha256.New, []byte(secret))
		fmt.Fprintf(mac, "%d.%s", sent, event)
		return c.Post("/stripe", event, fmt.Sprintf("Stripe-Signature: t=%d,v1=%x", sent, mac.Sum(nil)))
	}
	acme := acquiring(c, "", "small", "Authorization: Bearer a1")
	pay("another secret", "cs_0", "paid", 1000, 0).Want(t, 400)
	pay(secret, "cs_0", "paid", 1000, time.Hour).Want(t, 400)
	pay(secret, "cs_1", "unpaid", 110, 0).Want(t, 204)
	c.Post("/budget/grant", `{"budget": "api", "limit": "balance", "key": "acme", "amount": 9}`).Want(t, 401)
	wantWords(t, wantRoom(t, 0, acme).Field("detail"), "Your balance is 0 USD")

	if answers := harness.Parallel(4, func(int) harness.Response { return pay(secret, "cs_1", "paid", 110, 0) }); answers[204] != 4 {
		t.Errorf("the repeats of one event got %v", answers)
	}
	c.Crash()
	pay(secret, "cs_1", "paid", 110, 0).Want(t, 204)
	wantRoom(t, 0, acquiring(c, "", "small", "Authorization: Bearer b1", "X-Customer: acme"))
	wantRoom(t, 4, acme)
	pay(secret, "cs_2", "paid", 40, 0).Want(t, 204)
	c.Get("/balance", "Authorization: Bearer a2").Want(t, 200, "limits.0.remaining", "0.5")
	c.MustRun("budget", "set", "api", "balance", "acme", "0")
	wantRoom(t, 0, acme)
	c.MustRun("budget", "unset", "api", "balance", "acme")
	wantRoom(t, 2, acme)
	wantDelivered(t, pool, 6) // 1.50 USD were paid

	wantWords(t, docsRun(t, c, planCommands(t, "Look at a balance, or change it by hand")), "Granted 5 USD.", "(acme)", "6.5 USD", "id=cs_1")
}

func TestRecipeForPlans(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := servePlan(t, "Plans", pool.Addr, "")
	acme, bolt := acquiring(c, "", "small", "Authorization: Bearer a1"), acquiring(c, "", "small", "Authorization: Bearer b1")
	wantRoom(t, 100, acme)

	docsRun(t, c, planCommands(t, "Upgrade a customer"))
	c.Crash()
	release := pool.Hold()
	var inFlight []func() harness.Response
	for range 20 {
		inFlight = append(inFlight, inBackground(acme))
	}
	inFlight = append(inFlight, inBackground(bolt), inBackground(bolt))
	pool.WaitDeliveries(122)
	acme().Want(t, 429, "limit", "parallel")
	bolt().Want(t, 429, "limit", "parallel")
	release()
	for _, answer := range inFlight {
		answer().Want(t, 200)
	}

	docsRun(t, c, planCommands(t, "Suspend a customer"))
	acme().Want(t, 429, "allowance", "0")
	docsRun(t, c, planCommands(t, "Return a customer to the free plan"))
	acme().Want(t, 429, "allowance", "100", "used", "120")
	today := time.Now().UTC().Format(time.DateOnly)
	bill := docsRun(t, c, strings.NewReplacer("2027-01-15", today, "2027-02-14", today).Replace(planCommands(t, "Bill for what was used")))
	wantWords(t, bill, ",120,calls,acme\n", ",2,calls,bolt\n")
	wantDelivered(t, pool, 122)
}
