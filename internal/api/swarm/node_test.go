package swarm

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func testNode(t *testing.T, serve http.HandlerFunc) *node {
	bee := httptest.NewServer(serve)
	t.Cleanup(bee.Close)
	base, _ := url.Parse(bee.URL)
	return &node{base: base}
}

func TestADepthNeverComesFromALookUpThatBeganBeforeTheCall(t *testing.T) {
	var depth atomic.Int64
	depth.Store(20)
	asked, proceed := make(chan struct{}, 2), make(chan struct{})
	n := testNode(t, func(w http.ResponseWriter, _ *http.Request) {
		seen := depth.Load()
		asked <- struct{}{}
		<-proceed
		fmt.Fprintf(w, `{"depth":%d}`, seen)
	})
	go func() { _, _ = n.depth(t.Context(), someBatch) }()
	<-asked
	depth.Store(24) // a dilution
	time.AfterFunc(20*time.Millisecond, func() { close(proceed) })
	if got, err := n.depth(t.Context(), someBatch); got != 24 {
		t.Fatalf("got depth %d, %v", got, err)
	}
}

func TestALookUpsErrorHasNoBatchID(t *testing.T) {
	n := testNode(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	if _, err := n.depth(t.Context(), someBatch); err == nil || strings.Contains(err.Error(), someBatch) {
		t.Fatalf("got %v", err)
	}
}

func TestASlowBeeIsBridgedByARecentPrice(t *testing.T) {
	prices := make(chan int)
	n := testNode(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, `{"currentPrice":"%d"}`, <-prices) })
	defer close(prices)
	age := func(by time.Duration, slow bool) {
		n.last.Store(&rate{price: someRate.price, heard: time.Now().Add(-by), slow: slow})
	}
	want := func(price string, deadline time.Time) {
		t.Helper()
		got := "none"
		if r, err := n.rate(t.Context(), deadline); err == nil {
			got = r.price.String()
		}
		if got != price {
			t.Errorf("the price is %s, want %s", got, price)
		}
	}
	want("none", time.Now())
	age(recentPrice/2, false)
	want("24000", time.Now())
	age(2*recentPrice, false)
	want("none", time.Now())
	age(2*recentPrice, true) // a node that is known to be slow is waited for
	time.AfterFunc(20*time.Millisecond, func() { prices <- 30000 })
	want("30000", time.Now())
}
