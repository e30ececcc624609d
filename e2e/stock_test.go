package e2e

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestChecksOfThePoolNeverOverlapAndAFailedOneBlocksNoOther(t *testing.T) {
	t.Parallel()
	const signed = "X-Debug-Signature: 0xab"
	var checks atomic.Int64
	begun, finish := make(chan struct{}), make(chan struct{})
	c := harness.Start(t, guardedSite("pool", "api swarm_pool", harness.Serve(t, func(http.ResponseWriter, *http.Request) {
		switch checks.Add(1) {
		case 1:
			panic(http.ErrAbortHandler)
		case 2:
			close(begun)
			<-finish
		}
	})))
	defer close(finish)
	c.Post(harness.CheckPath, "", signed).Want(t, 502)

	ctx, hangUp := context.WithCancel(t.Context())
	go func() { <-begun; hangUp() }()
	if r := harness.Send(ctx, "POST", c.URL+harness.CheckPath, "", signed); r.Err == nil {
		t.Fatalf("after a failed check, the next got %s", r)
	}
	for range 5 {
		time.Sleep(20 * time.Millisecond)
		c.Post(harness.CheckPath, "", signed).Want(t, 409)
	}
	finish <- struct{}{}
	harness.Eventually(t, "a check passes", func() bool { return c.Post(harness.CheckPath, "", signed).Status == 200 })
}

func TestAnAllowanceAloneHidesThePoolsIDsExceptInShadow(t *testing.T) {
	t.Parallel()
	const lines = "allowance unlisted 3 small\nceiling 30\n"
	c, _ := servePool(t, lines)
	shadow, _ := servePool(t, lines+"shadow")
	for _, path := range []string{harness.StatusPath, "/api/v1/pool/available", harness.BuyPath, harness.BuyPath + "?wallet=0xab&global=true"} {
		wantNoWords(t, c.Get(path).Body, harness.BatchID[:16])
		wantWords(t, shadow.Get(path).Want(t, 200).Body, harness.BatchID)
	}
}
