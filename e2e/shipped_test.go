package e2e

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// startShipped runs one of the Swarm configs that people copy. A caller's address is in X-Forwarded-For.
func startShipped(t *testing.T, file string, setup harness.PoolSetup, env ...string) twoDoors {
	t.Helper()
	c, pool := harness.New(t), harness.NewPool(t)
	setup.WalletDoor = harness.Addr(t)
	pool.Set(setup)
	config, wallet := harness.ReadFile(t, file), "http://"+setup.WalletDoor
	if strings.HasSuffix(file, ".md") {
		config = strings.NewReplacer("gateway.example.com", c.URL, "127.0.0.1:8000", pool.Addr, "http://:8082", wallet).
			Replace(harness.BlockUnder(t, file, "caddyfile", "The config"))
	}
	config, _, _ = strings.Cut(strings.Replace(config, "# allowance https", "allowance https", 1), "# STAND-IN")
	deployStart(c, "{\nservers {\ntrusted_proxies static 127.0.0.1\n}\n}\n"+config, append(env,
		"GATEWAY_SITE="+c.URL, "WALLET_SITE="+wallet, "OPERATOR_SITE=http://"+harness.Addr(t),
		"POOL_ADDRESS="+pool.Addr, "BEE_ADDRESS="+pool.Bee.Addr, "SWARM_BEE_API_URL=http://"+pool.Bee.Addr)...)
	return twoDoors{Caddy: c, t: t, pool: pool, wallet: wallet}
}

const movingPage = "docs/swarm-moving.md"

func fromAddress(n int) string { return fmt.Sprint("X-Forwarded-For: 198.51.100.", n) }

// takeAll sends every kind of request from one address, the dearest first, and returns all answers.
func (d twoDoors) takeAll() (answers string) {
	send := func(method, path, body string, headers ...string) {
		answers += d.Send(method, path, body, append(headers, fromAddress(1))...).Body
	}
	extend := harness.ExtendPath(strings.Repeat("cd", 32))
	d.pool.Bee.SetDepth(strings.Repeat("cd", 32), 17)
	for range 10 {
		send("PATCH", extend, `{"amount":1}`, paysNot)
		send("POST", harness.BuyPath, `{"amount":1}`, paysNot)
	}
	for _, size := range []string{`"depth":23`, `"size":"large"`, `"size":"medium"`, `"size":"small"`} {
		for _, origin := range []string{appOrigin, "https://x.preview.example", otherOrigin} {
			for _, payment := range []string{paysJunk, paysNot, paysNot, paysNot, paysNot} {
				ctx, hangUp := context.WithTimeout(d.t.Context(), 2*time.Millisecond)
				harness.Send(ctx, "POST", d.URL+harness.BuyPath, "{"+size+"}", payment, fromAddress(1))
				hangUp()
				d.Post(harness.AcquirePath+"%0A", "{"+size+"}", "Origin: "+origin, payment, fromAddress(1))
				send("POST", harness.BuyPath, "{"+size+`,"duration_hours":60}`, payment)
				send("POST", harness.ForOwnerPath, "{"+size+"}", payment)
				send("PATCH", extend, "{}", payment)
			}
		}
	}
	d.steerWallet("pause")
	d.pool.TopUp().Want(d.t, 503) // which the pool's errors quote
	d.steerWallet("resume")
	for _, path := range []string{harness.StatusPath, "/api/v1/pool/available", harness.BuyPath, harness.BuyPath + "?wallet=0xab&global=true"} {
		send("GET", path, "")
	}
	send("POST", harness.CheckPath, "")
	send("POST", harness.CheckPath, "", "X-Debug-Signature: junk")
	return answers
}

func TestOneAddressCannotShutOthersOutOfAShippedConfig(t *testing.T) {
	t.Parallel()
	// A share is the address's BZZ for purchases, and the refills of its stamps.
	for file, share := range map[string]string{"Caddyfile.example": "2.23", "deploy/config/Caddyfile": "0.63", movingPage: "6.93"} {
		for _, setup := range []harness.PoolSetup{{}, {Later: true, Network: "base"}} {
			t.Run(fmt.Sprint(file, setup), func(t *testing.T) {
				t.Parallel()
				d := startShipped(t, file, setup, "POOL_DAILY_ALLOWANCES=https://app.example=20")
				wantNoWords(t, d.takeAll(), harness.BatchID[:16])
				most, _ := budget.ParseAmount(share)
				lost := bzzOf(slices.Concat(d.pool.Bee.Spends(), d.pool.Spends()))
				if t.Logf("one address cost %s BZZ", lost); lost == 0 || lost > most {
					t.Errorf("its share is %s", most)
				}
				before := len(d.pool.Bee.Spends())
				d.Acquire(appOrigin, "small", fromAddress(2)).Want(t, 200)
				d.buy(paysNot, fromAddress(2)).Want(t, 201)
				d.pool.TopUp().Want(t, 202)
				if got := len(d.pool.Bee.Spends()) - before; got != 3 {
					t.Errorf("a refill, a purchase and a top-up made %d transactions", got)
				}
			})
		}
	}
}

func TestEachShippedConfigBoundsUploadsAndDownloads(t *testing.T) {
	t.Parallel()
	for _, file := range []string{"Caddyfile.example", "deploy/config/Caddyfile", movingPage} {
		d := startShipped(t, file, harness.PoolSetup{})
		d.Post(harness.DataPath, strings.Repeat("x", 1000), fromAddress(1)).Want(t, 200)
		d.Get(harness.DataPath+"2000", fromAddress(1)).Want(t, 200)
		harness.Eventually(t, "the bytes are counted", func() bool { return dailyUse(t, d.Caddy, "data") >= 3000*budget.One })
		d.Admin("POST", "/budget/set", `{"budget":"data","limit":"caller","key":"198.51.100.1","amount":3500}`).Want(t, 200)
		for _, path := range []string{harness.DataPath, harness.DataPath + "manifest", "/api/v1/chunks/", "/api/v1/data%2F"} {
			if r := d.Post(path, strings.Repeat("x", 1000), fromAddress(1)); r.Field("limit") != "caller" {
				t.Errorf("%s: an upload to %s past the room got %v", file, path, r)
			}
		}
		d.Get(harness.DataPath+"2000", fromAddress(2)).Want(t, 200)

		// A download that is abandoned at its start counts whole.
		d.Admin("POST", "/budget/set", `{"budget":"data","limit":"fetched","key":"198.51.100.3","amount":"40MB"}`).Want(t, 200)
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, d.URL+harness.DataPath+"40000000", nil)
		request.Header.Set("X-Forwarded-For", "198.51.100.3")
		response, err := harness.Client.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		harness.Eventually(t, "the address has no room", func() bool { return d.Get(harness.DataPath+"0", fromAddress(3)).Field("limit") == "fetched" })
	}
}

func TestAPayerFindsItsStampsAndAnAdminChecksThePool(t *testing.T) {
	t.Parallel()
	d := startShipped(t, "Caddyfile.example", harness.PoolSetup{Later: true, Network: "base"})
	id := d.buy(paysWell).Want(t, 201).Field("batchID")
	d.Get(harness.BuyPath+"?wallet=0xab").Want(t, 200, "stamps.0.batchID", id, "total_count", "1")
	wantHeaderValue(t, d.Get(harness.BuyPath, fromApp).Want(t, 403), "Access-Control-Allow-Origin", appOrigin)
	for range 2 {
		d.Post(harness.CheckPath, "", "X-Debug-Signature: 0xab", "X-Debug-Timestamp: 1").Want(t, 200)
	}
}

func TestMovingOverKeepsTheMeaningOfThePoolsSettings(t *testing.T) {
	t.Parallel()
	d := startShipped(t, movingPage, harness.PoolSetup{}, "POOL_DAILY_ALLOWANCES=https://app.example:8443/path=2,https://other.example=50",
		"POOL_DEFAULT_DAILY_ALLOWANCE=1", "POOL_ALLOWANCE_PER_IP=3", "STAMP_POOL_MAX_PURCHASES_PER_HOUR=7",
		"STAMP_DAILY_BZZ_PER_CALLER=0.012", "X402_MAX_STAMP_BZZ=0.01", "GATEWAY_DAILY_BZZ_FREE_CEILING=0.02")
	d.Post(harness.BuyPath, `{"duration_hours":48}`).Want(t, 400, "detail.limit", "single")
	wantRoom(t, 2, func() harness.Response { return d.buy(fromAddress(1)) }).Want(t, 429, "detail.limit", "caller")
	wantRoom(t, 1, func() harness.Response { return d.buy(fromAddress(2)) }).Want(t, 429, "detail.limit", "free")
	wantRoom(t, 2, acquiring(d.Caddy, appOrigin, "small", fromAddress(1))).Want(t, 429, "detail.limit", "allowance")
	wantRoom(t, 3, acquiring(d.Caddy, otherOrigin, "small", fromAddress(2))).Want(t, 429, "detail.limit", "share")
	wantRoom(t, 1, acquiring(d.Caddy, "", "small", fromAddress(3)))
	wantRoom(t, 1, d.pool.TopUp) // after six refills; the three purchases do not count

	for _, noCap := range []string{"0", "0.0", "-1.0"} {
		d = startShipped(t, movingPage, harness.PoolSetup{}, "X402_MAX_STAMP_BZZ="+noCap,
			"STAMP_DAILY_BZZ_PER_CALLER=-1.0", "GATEWAY_DAILY_BZZ_FREE_CEILING=-1.0", "GATEWAY_DAILY_BZZ_CEILING=8")
		wantRoom(t, 1, func() harness.Response { return d.Post(harness.BuyPath, `{"size":"large","duration_hours":1000}`) }).
			Want(t, 429, "detail.limit", "daily", "detail.allowance", "8") // 7.2 BZZ each
	}
}
