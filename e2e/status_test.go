package e2e

import (
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestStatusPathTellsCallersWhatTheyHaveLeft(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance https://*.app.example 3 small\nallowance unlisted 1\nceiling 30")
	const from = "Origin: https://WWW.app.example"
	c.Acquire("", "small", from).Want(t, 200)
	c.Get(leftPath, from).Want(t, 200, "origin", "https://www.app.example", "bucket", "https://*.app.example")
	for counter, want := range map[string]leftLine{
		"allowance/small": {"allowance", "small", "3", "1", "2", nextMidnight().Format(time.RFC3339)},
		"allowance/large": {"allowance", "large", "0", "0", "0", ""},
	} {
		if got := leftOf(t, c, counter, from); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	c.Get(leftPath).Want(t, 200, "bucket", "(unlisted)")
	wantUse(t, c, "allowance/small", 0)
	wantUse(t, c, "ceiling", 1)
	wantDelivered(t, pool, 1)
}

func TestThePoolsStatusGainsTheBudgetAndLosesItsBatchIDs(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance https://app.example 3\nallowance unlisted 0")
	c.Acquire(appOrigin, "small").Want(t, 200)
	c.Acquire("", "small").Want(t, 429) // not a shared limit, so no error of the pool
	for _, path := range []string{harness.StatusPath, harness.StatusPath + "%0A", "/api/v1/pool%2Fst%61tus?x"} {
		r := c.Get(path, fromApp).Want(t, 200, "enabled", "true", "errors", "[]", "available_stamps.17", `[""]`, "budget.bucket", appOrigin)
		r.Want(t, 200, "budget.limits", c.Get(leftPath, fromApp).Field("limits"))
		wantNoWords(t, r.Body, harness.BatchID)
		wantWords(t, joinedHeader(r, "Vary")+joinedHeader(r, "Cache-Control"), "Origin")
	}
	c.Reload(guardedPool(pool, "ceiling 5"))
	c.Get(harness.StatusPath).Want(t, 200, "available_stamps.17.0", harness.BatchID)
}

func TestNoStatusOfThePoolIsBrokenByTheMerge(t *testing.T) {
	t.Parallel()
	status := `{"available_stamps":{"17":["` + harness.BatchID + `"]},"big":12345678901234567890,"errors":["its own"]}`
	c := harness.Start(t, guardedSite("pool", "api swarm_pool\nallowance unlisted 3\nceiling 0", harness.Serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Etag", `"v1"`)
		query := r.URL.Query()
		switch {
		case query.Has("gzip") && (query.Has("always") || strings.Contains(r.Header.Get("Accept-Encoding"), "gzip")):
			w.Header().Set("Content-Encoding", "gzip")
			fmt.Fprint(w, gzipped(status))
		case query.Has("error"):
			http.Error(w, `{"detail":"broken"}`, http.StatusInternalServerError)
		case query.Has("body"):
			fmt.Fprint(w, query.Get("body"))
		case query.Has("huge"):
			fmt.Fprint(w, `{"pad":"`+strings.Repeat("x", 8<<20)+`"}`)
		default:
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader(status))
		}
	})))
	c.Acquire("", "small").Want(t, 429)
	for _, request := range [][2]string{
		{"", "Accept: */*"}, {"?gzip", "Accept-Encoding: gzip"}, {"?gzip&always", "Accept-Encoding: gzip"}, {"?gzip&always", "Accept: */*"},
		{"", "Range: bytes=0-99"}, {"", `If-None-Match: "v1"`},
	} {
		r := c.Get(harness.StatusPath+request[0], request[1])
		if r.Header.Get("Content-Encoding") == "gzip" {
			reader, err := gzip.NewReader(strings.NewReader(r.Body))
			if err != nil {
				t.Fatalf("%q: %v", request, err)
			}
			plain, _ := io.ReadAll(reader)
			r.Body = string(plain)
		}
		r.Want(t, 200, "big", "12345678901234567890", "errors.0", "its own", "budget.bucket", "(unlisted)")
		wantWords(t, r.Field("errors.1"), "ceiling")
		wantNoWords(t, r.Body, harness.BatchID)
	}
	c.Get(harness.StatusPath+"?error").Want(t, 500, "detail", "broken", "budget", "")
	for _, body := range []string{"", "maintenance", "[1]", "null", `{"cut":`} {
		if r := c.Get(harness.StatusPath+"?body="+body).Want(t, 200); r.Body != body {
			t.Errorf("the status %q became %q", body, r.Body)
		}
	}
	c.Get(harness.StatusPath+`?body={"errors":null,"available_stamps":7}`).Want(t, 200, "budget.bucket", "(unlisted)")
	if got := len(c.Get(harness.StatusPath+"?huge").Want(t, 200).Field("pad")); got != 8<<20 {
		t.Errorf("a huge status kept %d bytes", got)
	}
	c.Send("HEAD", harness.StatusPath, "").Want(t, 200)
}

func TestARefusingWalletShowsAtTheFrontDoor(t *testing.T) {
	t.Parallel()
	pool, door := harness.NewPool(t), harness.Addr(t)
	c := harness.Start(t, guardedPool(pool, "allowance unlisted 0\nwatch wallet")+fmt.Sprintf(`
		http://%s {
			budget wallet {
				api bee %[2]s
				limit single 1 BZZ per request
				limit daily 1 BZZ per day
			}
			reverse_proxy %[2]s
		}`, door, pool.Bee.Addr))
	buy := func(path string) harness.Response { return harness.Send(t.Context(), "POST", "http://"+door+path, "") }
	want := func(limit string) {
		t.Helper()
		var status struct{ Errors []string }
		harness.Eventually(t, "the pool's status has the errors of "+limit, func() bool {
			c.Get(harness.StatusPath).Want(t, 200).Decode(t, &status)
			return (len(status.Errors) == 0) == (limit == "")
		})
		if limit != "" {
			wantWords(t, strings.Join(status.Errors, " "), "wallet", limit)
		}
		if offered := c.Acquire("", "small").Want(t, 429).Field("detail.alternative") != ""; offered != (limit == "") {
			t.Errorf("with the errors %q, an alternative is offered: %t", status.Errors, offered)
		}
	}
	const dear = "/stamps/2000000000/22"
	buy(dear).Want(t, 201)
	want("")
	buy(dear).Want(t, 429)
	want("daily")
	c.Admin("POST", "/budget/reset", `{"budget":"wallet","limit":"daily"}`).Want(t, 200)
	want("")
	buy("/stamps/2000000000/24").Want(t, 400) // it could never fit, so it says nothing of the limit
	want("")
	c.Admin("POST", "/budget/pause", `{"budget":"wallet"}`).Want(t, 200)
	harness.Eventually(t, "a paused wallet ends the offer", func() bool { return c.Acquire("", "small").Field("detail.alternative") == "" })
}
