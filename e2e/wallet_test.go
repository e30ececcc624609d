package e2e

import (
	"context"
	"fmt"
	"math/big"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestABuyingLoopCannotDrainTheWalletAcrossCrashes(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		path      string
		purchases int
	}{
		"cheap batches meet the ceiling":    {smallBuy, 10},
		"dear batches meet the daily limit": {"/stamps/2000000000/22", 5}, // 0.84 BZZ each
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, bee := serveWallet(t, "limit single 2 BZZ per request\nlimit daily 5 BZZ per day")
			turn := 0
			bee.Script(func(*http.Request) harness.Behaviour {
				turn++
				return []harness.Behaviour{{Delay: 50 * time.Millisecond}, {Status: 500}, {Delay: time.Hour}, {Drop: true}}[turn%4]
			})
			var refusals atomic.Int64
			underLoad(1, func() {
				ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
				defer cancel()
				if harness.Send(ctx, "POST", c.URL+test.path, "").Status == 429 {
					refusals.Add(1)
				}
			}, func() {
				for range 15 {
					before := int64(bee.Deliveries()) + refusals.Load()
					harness.Eventually(t, "the loop has tried again", func() bool { return int64(bee.Deliveries())+refusals.Load() > before })
					c.Crash()
				}
			})
			c.Post(test.path, "").Want(t, 429)
			if got := len(bee.Spends()); got == 0 || got > test.purchases || bee.Paid().Cmp(big.NewInt(5e16)) > 0 {
				t.Errorf("Bee made %d purchases for %v PLUR, want at most %d and 5 BZZ", got, bee.Paid(), test.purchases)
			}
		})
	}
}

func TestPurchasesThatFailTimeOutOrAreAbandonedCount(t *testing.T) {
	t.Parallel()
	c, bee := serveWallet(t, "ceiling 3\nlimit daily 5 BZZ per day\ntimeout 1s")
	bee.Behave(harness.Behaviour{Status: 500})
	c.Post(smallBuy, "").Want(t, 500)
	bee.Hold()
	c.Post(smallBuy, "").Want(t, 504)
	hangUp(c, &bee.Upstream, smallBuy, "")
	awaitSettlements(t, c, 3, "outcome=uncertain")
	c.Post(smallBuy, "").Want(t, 429)
	wantUse(t, c, "daily", "0.039324")
}

func TestPurchasesHaveACeilingOfTenByDefault(t *testing.T) {
	t.Parallel()
	wallet, bee := serveWallet(t, "limit watched unlimited BZZ per day")
	wantRoom(t, 10, func() harness.Response { return wallet.Post(smallBuy, "") })
	wantUse(t, wallet, "watched", "0.13108")
	stamps, _ := serveStamps(t, "")
	wantRoom(t, 10, func() harness.Response { return stamps.Post(harness.BuyPath, "{}") }).Want(t, 429, "code", "HOURLY_PURCHASE_CEILING_REACHED")
	wantDelivered(t, bee, 10)
}

func TestARequestDearerThanALimitIsToldThatWaitingCannotHelp(t *testing.T) {
	t.Parallel()
	c, bee := serveWallet(t, "limit single 2 BZZ per request\nlimit daily 5 BZZ per day")
	r := c.Post("/stamps/5000000000/22", "").Want(t, 400, "detail.code", "COST_EXCEEDS_LIMIT", "detail.limit", "single")
	wantWords(t, r.Field("message"), "2.097152 BZZ", "2 BZZ")
	wantHeaderValue(t, r, "Retry-After")
	for _, path := range []string{"/stamps/" + strings.Repeat("9", 40) + "/17", "/stamps/1000000000/255", "/stamps/18446744073709551616/64"} {
		c.Post(path, "").Want(t, 400, "detail.code", "COST_EXCEEDS_LIMIT")
	}
	c.Post("/stamps/-1000000000/17", "").Want(t, 400)
	wantDelivered(t, bee, 0)
	wantUse(t, c, "daily", 0)
	for range 2 {
		c.Post("/stamps/4768371582/22", "").Want(t, 201) // just under 2 BZZ
	}
	wantWords(t, c.Post("/stamps/4768371582/22", "").Want(t, 429, "detail.code", "BUDGET_EXHAUSTED", "detail.remaining", "1").Field("message"), "BZZ")
	c.Post(smallBuy, "").Want(t, 201)
}

func TestTheWalletDoorBarsOtherWaysToMoveFunds(t *testing.T) {
	t.Parallel()
	c, bee := serveWallet(t, "")
	for _, route := range []string{
		"POST /stake/100", "DELETE /stake", "DELETE /stake/withdrawable", "POST /chequebook/deposit?amount=1", "POST /chequebook/withdraw",
		"POST /chequebook/cashout/" + harness.BatchID, "POST /wallet/withdraw/bzz", "POST /transactions/0xab", "DELETE /transactions/0xab",
		"POST /st%61ke/100", "POST /wallet%2Fwithdraw%2Fbzz", "POST /chequebook/withdraw/",
	} {
		method, path, _ := strings.Cut(route, " ")
		for _, prefix := range []string{"", "/v1"} {
			c.Send(method, prefix+path, "").Want(t, 403, "code", "403", "detail.code", "ROUTE_FORBIDDEN")
		}
	}
	if others := bee.Others(); len(others) > 0 {
		t.Errorf("Bee got %q", others)
	}
	for _, route := range []string{"GET /stake", "GET /wallet", "GET /stamps", "GET /transactions/0xab", "GET /chequebook/cashout/ab", "POST /bzz", "POST /pss/send/transactions/ab"} {
		method, path, _ := strings.Cut(route, " ")
		c.Send(method, path, "").Want(t, 200)
	}
	c.Post(smallBuy, "", "Gas-Price: 999999999999", "gas-limit: 99999999", "Immutable: true").Want(t, 201)
	if got := bee.Spends()[0].Header; got.Get("Gas-Price")+got.Get("Gas-Limit") != "" || got.Get("Immutable") != "true" {
		t.Errorf("Bee got the headers %v", got)
	}
	wantUse(t, c, "ceiling", 1)
}

func TestATopUpIsPricedAtTheBatchsDepthOfTheMoment(t *testing.T) {
	t.Parallel()
	c, bee := serveWallet(t, "limit daily 100 BZZ per day")
	topUp := func(id string) harness.Response { return c.Send("PATCH", "/stamps/topup/"+id+"/10000000000", "") }
	topUp(harness.BatchID).Want(t, 202)
	wantUse(t, c, "daily", "1.048576")
	bee.SetDepth(harness.BatchID, 21)
	topUp(harness.BatchID).Want(t, 202)
	wantUse(t, c, "daily", "3.145728")
	unknown := strings.Repeat("cd", 32)
	topUp(unknown).Want(t, 404)
	bee.BeOld()
	topUp(strings.ToUpper(harness.BatchID)).Want(t, 202)
	wantUse(t, c, "daily", "5.24288")
	topUp(unknown).Want(t, 404)
	wantDelivered(t, bee, 3)
}

func TestANewPriceAppliesWithinSeconds(t *testing.T) {
	t.Parallel()
	c, pool := serveStamps(t, "ceiling unlimited\nlimit single 0.01 BZZ per request")
	c.Post(harness.BuyPath, "{}").Want(t, 201)
	pool.Bee.SetPrice(2 * harness.BeePrice)
	harness.Eventually(t, "the new price refuses the purchase", func() bool { return c.Post(harness.BuyPath, "{}").Status == 400 })
}

func TestWithoutAPriceSpendingIsClosed(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*harness.Bee){
		"syncing": func(bee *harness.Bee) { bee.SetPrice(0) },
		"broken": func(bee *harness.Bee) {
			bee.OnLookup(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
		},
		"failing": func(bee *harness.Bee) {
			bee.OnLookup(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "failing", http.StatusInternalServerError) })
		},
		"garbled": func(bee *harness.Bee) {
			bee.OnLookup(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "<html>", http.StatusOK) })
		},
		"frozen": func(bee *harness.Bee) {
			bee.OnLookup(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, pool := serveStamps(t, "limit daily 2 BZZ per day")
			fault(pool.Bee)
			wantNoWords(t, c.Post(harness.BuyPath, "{}").Want(t, 503, "code", "BUDGET_UNAVAILABLE").Body, pool.Bee.Addr)
			c.Send("PATCH", harness.ExtendPath(harness.BatchID), "{}").Want(t, 503)
			c.Get(harness.BuyPath).Want(t, 200)
			wantDelivered(t, pool, 0)
			wantUse(t, c, "ceiling", 0)
			pool.Bee.SetPrice(harness.BeePrice)
			pool.Bee.OnLookup(nil)
			harness.Eventually(t, "a purchase passes", func() bool { return c.Post(harness.BuyPath, "{}").Status == 201 })
		})
	}
}

func TestASlowBeeStillGivesAPrice(t *testing.T) {
	t.Parallel()
	pool, answered := harness.NewPool(t), make(chan struct{}, 10)
	pool.Bee.OnLookup(func(http.ResponseWriter, *http.Request) {
		time.Sleep(3 * time.Second)
		answered <- struct{}{}
	})
	c := harness.Start(t, guardedSite("stamps", "api swarm_stamps "+pool.Bee.Addr+"\nlimit daily 2 BZZ per day", pool.Addr))
	harness.Eventually(t, "Bee has told its price, with no purchase", func() bool { return len(answered) > 0 })
	c.Post(harness.BuyPath, "{}").Want(t, 201)
	for pool.Bee.Lookups() < 2 { // until the price is asked for again
		c.Post(harness.BuyPath, `{"amount":1}`).Want(t, 400)
		time.Sleep(100 * time.Millisecond)
	}
}

func TestWithoutAWalletDoorAPurchaseIsChargedWhatALaterPoolPays(t *testing.T) {
	t.Parallel()
	c, pool := serveStamps(t, "limit daily 5 BZZ per day")
	pool.Set(harness.PoolSetup{Later: true})
	pool.Bee.SetMinimumHours(30)
	c.Post(harness.BuyPath, `{"size":"large"}`).Want(t, 201)
	c.Post(harness.BuyPath, `{"duration_hours":31}`).Want(t, 201)
	c.Post(harness.BuyPath, `{"amount":900000001}`).Want(t, 201)
	c.Send("PATCH", harness.ExtendPath(harness.BatchID), `{"duration_hours":24}`).Want(t, 200)
	c.Post(harness.BuyPath, fmt.Sprintf(`{"amount":%d}`, 29*harness.BlocksPerHour*harness.BeePrice)).Want(t, 400)
	c.Send("PATCH", harness.ExtendPath(harness.BatchID), `{"amount":1}`).Want(t, 400, "code", "REQUEST_UNREADABLE")
	wantUse(t, c, "daily", bzzOf(pool.Spends()))
	wantDelivered(t, pool, 4)
}

func TestAnswersOfThePoolThatSpentNothingAreGivenBack(t *testing.T) {
	t.Parallel()
	stamps, stampsPool := serveStamps(t, "")
	stock, stockPool := servePool(t, "")
	for path, door := range map[string]struct {
		*harness.Caddy
		pool *harness.Pool
	}{harness.BuyPath: {stamps, stampsPool}, harness.AcquirePath: {stock, stockPool}} {
		for _, code := range []string{"GATEWAY_DAILY_SPEND_CEILING", "PURCHASE_CAPACITY", "SIGNER_BUSY", "BEE_BUSY"} {
			door.pool.Behave(harness.Behaviour{Status: 503, Code: code})
			door.Post(path, "{}").Want(t, 503, "detail.code", code)
		}
		door.pool.Behave(harness.Behaviour{Header: http.Header{"Idempotent-Replayed": {"true"}}})
		wantWords(t, door.Post(path, "{}").Body, "batch")
		wantUse(t, door.Caddy, "ceiling", 0)
		door.pool.Behave(harness.Behaviour{Status: 503, Code: "SOMETHING_NEW"})
		door.Post(path, "{}").Want(t, 503)
		wantUse(t, door.Caddy, "ceiling", 1)
	}
}

func TestAWalletDoorCannotBeItsOwnBee(t *testing.T) {
	t.Parallel()
	for _, address := range []string{"127.0.0.1:{$PORT}", "http://localhost:{$PORT}/", "http://127.0.0.1:{$PORT}/v1"} {
		err := harness.New(t).Validate(guardedSite("wallet", "api bee "+address, "127.0.0.1:{$PORT}"))
		wantWords(t, fmt.Sprint(err), "that of this wallet door", "Caddyfile:")
	}
}

func TestBeeIsAskedOnlyForWhatALimitNeeds(t *testing.T) {
	t.Parallel()
	c, pool := serveStamps(t, "limit watched unlimited BZZ per day")
	c.Post(harness.BuyPath, "{}").Want(t, 201)
	c.Send("PATCH", harness.ExtendPath(harness.BatchID), "{}").Want(t, 200)
	wallet, bee := serveWallet(t, "limit daily 5 BZZ per day")
	wallet.Post(smallBuy, "").Want(t, 201)
	wallet.Send("PATCH", "/stamps/dilute/"+harness.BatchID+"/21", "").Want(t, 202)
	if pool.Bee.Lookups() != 0 || bee.Lookups() != 0 {
		t.Errorf("Bee was asked %d times for the stamp API and %d times for the wallet door", pool.Bee.Lookups(), bee.Lookups())
	}
}

func TestConcurrentPurchasesShareALookUp(t *testing.T) {
	t.Parallel()
	c, pool := serveStamps(t, "ceiling unlimited\nlimit daily 2 BZZ per day")
	pool.Bee.OnLookup(func(http.ResponseWriter, *http.Request) { time.Sleep(200 * time.Millisecond) })
	statuses := harness.Parallel(50, func(int) harness.Response { return c.Post(harness.BuyPath, "{}") })
	if statuses[201] != 50 || pool.Bee.Lookups() > 10 {
		t.Errorf("the answers %v took %d look-ups", statuses, pool.Bee.Lookups())
	}
}

func TestALongLifeTakesMoreUnitsOfAllowance(t *testing.T) {
	t.Parallel()
	c, _ := serveStamps(t, "allowance unlisted 10\nceiling 20")
	const week = 168 * harness.BlocksPerHour * harness.BeePrice
	used := 0
	for body, units := range map[string]int{
		"{}": 1, `{"duration_hours":168}`: 1, `{"duration_hours":169}`: 2,
		fmt.Sprintf(`{"amount":%d}`, week): 1, fmt.Sprintf(`{"amount":%d}`, 2*week+1): 3,
	} {
		c.Post(harness.BuyPath, body).Want(t, 201)
		used += units
		wantUse(t, c, "allowance/small", used)
	}
	wantUse(t, c, "ceiling", 5)
	c.Post(harness.BuyPath, `{"duration_hours":400}`).Want(t, 429, "detail.remaining", "2")
	c.Post(harness.BuyPath, `{"duration_hours":87600}`).Want(t, 400, "code", "COST_EXCEEDS_LIMIT")
	c.Send("PATCH", harness.ExtendPath(harness.BatchID), `{"duration_hours":337}`).Want(t, 200)
	wantUse(t, c, "allowance/medium", 3)
	c.Send("PATCH", harness.ExtendPath(strings.Repeat("cd", 32)), "{}").Want(t, 404)
}

func TestOversizeNeedsALineOfItsOwn(t *testing.T) {
	t.Parallel()
	c, _ := serveStamps(t, "allowance https://app.example 5\nallowance https://app.example 1 oversize\nallowance unlisted unlimited")
	c.Post(harness.BuyPath, `{"depth":23}`).Want(t, 429, "detail.size", "oversize", "detail.allowance", "0")
	wantRoom(t, 1, func() harness.Response { return c.Post(harness.BuyPath, `{"depth":23}`, fromApp) })
}

func TestAnAmountThatIsSetOnAnUnlimitedLimitHolds(t *testing.T) {
	t.Parallel()
	c, pool := serveStamps(t, "limit caller unlimited BZZ per day {\nby ip\n}")
	c.Admin("POST", "/budget/set", `{"budget":"stamps","limit":"caller","key":"127.0.0.1","amount":0.013}`).Want(t, 200)
	wantRoom(t, 2, func() harness.Response { return c.Post(harness.BuyPath, "{}") }).Want(t, 429, "detail.limit", "caller")
	c.Send("PATCH", harness.ExtendPath(harness.BatchID), "{}").Want(t, 400, "code", "COST_EXCEEDS_LIMIT")
	wantDelivered(t, pool, 2)
}
