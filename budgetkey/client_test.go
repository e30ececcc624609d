package budgetkey

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-json-experiment/json"
)

// rig is a client and a scripted server, joined in memory so that they can run
// on the fake clock of synctest. The real server is met in the e2e package.
type rig struct {
	*Client
	t        testing.TB
	requests atomic.Int64
	// skew is how far the client's wall clock is ahead, and delay how long the server takes.
	skew, delay time.Duration
	// answer replaces the server's answer, given the key that it would have sent.
	answer func(Key, Request) (status int, body string)
}

func newRig(t testing.TB, config Config) *rig {
	r := &rig{t: t}
	config.URL, config.PublicKeys, config.DeviceHash, config.Version = "http://keys.test/key", trusted(1), "d1", "1.0"
	config.HTTPClient = &http.Client{Transport: r}
	var err error
	if r.Client, err = New(config); err != nil {
		t.Fatal(err)
	}
	now := r.now
	r.now = func() instant {
		i := now()
		i.wall = i.wall.Add(r.skew)
		return i
	}
	return r
}

func withRig(t *testing.T, config Config, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) { test(t, newRig(t, config)) })
}

func (r *rig) RoundTrip(call *http.Request) (*http.Response, error) {
	r.requests.Add(1)
	var request Request
	if err := json.UnmarshalRead(call.Body, &request); err != nil {
		return nil, err
	}
	key := sample
	key.Nonce, key.ExpiresAt = request.Nonce, Timestamp(time.Now().Add(30*time.Second))
	status, body := http.StatusOK, sign(r.t, key)
	if r.answer != nil {
		status, body = r.answer(key, request)
	}
	select {
	case <-time.After(r.delay):
		return &http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader(body))}, nil
	case <-call.Context().Done():
		return nil, call.Context().Err()
	}
}

func (r *rig) always(status int, body string) {
	r.answer = func(Key, Request) (int, string) { return status, body }
}

func (r *rig) edit(edit func(*Key)) {
	r.answer = func(key Key, _ Request) (int, string) {
		edit(&key)
		return http.StatusOK, sign(r.t, key)
	}
}

// spend checks that n is paid for, and how many requests have been made in all.
func (r *rig) spend(n int, requests int64) {
	r.t.Helper()
	if err := r.Spend(r.t.Context(), n); err != nil || r.requests.Load() != requests {
		r.t.Fatalf("spending %d: %v, after %d requests; want %d", n, err, r.requests.Load(), requests)
	}
}

func refused[E error](r *rig, n int, requests int64) E {
	r.t.Helper()
	err := r.Spend(r.t.Context(), n)
	typed, ok := errors.AsType[E](err)
	if !ok || r.requests.Load() != requests {
		r.t.Fatalf("spending %d: %v, after %d requests; want a %T after %d", n, err, r.requests.Load(), typed, requests)
	}
	return typed
}

const (
	rateLimited = `{"code":"KEY_RATE_LIMITED","detail":"Try again in 5 seconds.","retry_after":5}`
	exhausted   = `{"code":"KEY_QUOTA_EXHAUSTED","detail":"Come back tomorrow.","resets_at":"2027-01-04T00:00:00Z","upgrade_url":"https://pro.test"}`
	exceeded    = `{"code":"COMBOS_EXCEED_KEY","detail":"Split the work.","max_combos":100}`
)

func TestAKeyIsSpentToItsLastComboAndNoFurther(t *testing.T) {
	withRig(t, Config{}, func(t *testing.T, r *rig) {
		r.spend(0, 0)
		r.spend(60, 1)
		r.always(429, rateLimited)
		_ = refused[*RateLimitedError](r, 41, 2)
		if err := r.Spend(t.Context(), -1); err == nil {
			t.Error("a negative spend passed")
		}
		r.spend(40, 2)
		_ = refused[*RateLimitedError](r, 1, 3)
	})
}

func TestAnExpiredKeyIsRenewedUnnoticed(t *testing.T) {
	withRig(t, Config{}, func(_ *testing.T, r *rig) {
		r.spend(1, 1)
		time.Sleep(30*time.Second - time.Millisecond)
		r.spend(1, 1)
		time.Sleep(time.Millisecond)
		r.spend(1, 2)
	})
}

func TestAClockSetBackExtendsNothing(t *testing.T) {
	withRig(t, Config{}, func(_ *testing.T, r *rig) {
		r.delay = 400 * time.Millisecond // nor does an answer that is held back
		r.spend(1, 1)
		r.skew = -24 * time.Hour
		time.Sleep(30*time.Second - r.delay)
		r.always(429, rateLimited)
		_ = refused[*RateLimitedError](r, 1, 2)
	})
}

func TestAKeyEndsOnTheWallClockAfterASuspend(t *testing.T) {
	withRig(t, Config{}, func(_ *testing.T, r *rig) {
		r.spend(1, 1)
		r.skew = time.Hour
		r.edit(func(k *Key) { k.ExpiresAt = Timestamp(time.Time(k.ExpiresAt).Add(time.Hour)) })
		r.spend(1, 2)
	})
}

func TestAClockFarAheadIsNamedAndBurnsNoQuota(t *testing.T) {
	withRig(t, Config{}, func(t *testing.T, r *rig) {
		r.skew = 3 * time.Hour
		for range 10 {
			if err := refused[*ClockError](r, 1, 1); !strings.Contains(err.Error(), "clock is about 3h0m0s ahead") {
				t.Fatal(err)
			}
		}
		r.skew = 0
		r.spend(100, 1)
	})
}

func TestKeysThatDoNotAnswerThisRequestAreRejected(t *testing.T) {
	for cause, prepare := range map[string]func(*rig){
		"another device": func(r *rig) { r.edit(func(k *Key) { k.DeviceHash = "d2" }) },
		"key version 7":  func(r *rig) { r.edit(func(k *Key) { k.KeyVersion = 7 }) },
		"fewer combos":   func(r *rig) { r.edit(func(k *Key) { k.Combos = 99 }) },
		"signature": func(r *rig) {
			r.answer = func(k Key, _ Request) (int, string) {
				return 200, strings.Replace(sign(t, k), `"combos":100`, `"combos":900`, 1)
			}
		},
		"another request": func(r *rig) {
			r.answer = func(k Key, _ Request) (int, string) {
				r.always(200, sign(t, k))
				return 200, sign(t, k)
			}
			r.spend(100, 1)
		},
	} {
		withRig(t, Config{}, func(t *testing.T, r *rig) {
			prepare(r)
			if err := r.Spend(t.Context(), 100); !errors.Is(err, ErrInvalidKey) || !strings.Contains(err.Error(), cause) {
				t.Errorf("%s: %v", cause, err)
			}
			r.always(429, rateLimited)
			_ = refused[*RateLimitedError](r, 1, r.requests.Load()+1)
		})
	}
}

func TestEachRefusalHasItsOwnTypeAndAPrintableSentence(t *testing.T) {
	withRig(t, Config{}, func(t *testing.T, r *rig) {
		r.always(429, rateLimited)
		if err := refused[*RateLimitedError](r, 1, 1); err.RetryAfter != 5*time.Second || err.Error() != "Try again in 5 seconds." {
			t.Errorf("%#v", err)
		}
		r.always(402, exhausted)
		if err := refused[*QuotaExhaustedError](r, 1, 2); err.ResetsAt.Day() != 4 || err.UpgradeURL != "https://pro.test" {
			t.Errorf("%#v", err)
		}
		r.always(403, `{"code":"LICENSE_REJECTED","detail":"Revoked.\u001b[2J"}`)
		if err := refused[*RejectedError](r, 1, 3); err.Code != CodeLicenseRejected || err.Error() != "Revoked.\uFFFD[2J" {
			t.Errorf("%#v", err)
		}
		r.always(503, `{"code":"BUDGET_PAUSED","detail":"Paused by the operator."}`)
		if err := refused[*OfflineError](r, 1, 4); !strings.Contains(err.Error(), "Paused by the operator.") {
			t.Error(err)
		}
		r.always(407, "<html>")
		if err := refused[*OfflineError](r, 1, 5); !strings.Contains(err.Error(), "407") {
			t.Error(err)
		}
	})
}

func TestAnImpossibleSpendNeedsNoSecondRoundTrip(t *testing.T) {
	withRig(t, Config{}, func(_ *testing.T, r *rig) {
		r.always(400, exceeded)
		_ = refused[*ExceedsKeyError](r, 500, 1)
		_ = refused[*ExceedsKeyError](r, 101, 1)
		r.answer = nil
		r.spend(100, 2)
		time.Sleep(maxCombosLife)
		r.edit(func(k *Key) { k.Combos = Unlimited })
		r.spend(200_000, 3)
		r.spend(200_000, 3)
	})
}

// together spends each amount in a goroutine of its own, started in order.
func (r *rig) together(amounts ...int) []error {
	errs := make([]error, len(amounts))
	var spends sync.WaitGroup
	for i, n := range amounts {
		spends.Go(func() { errs[i] = r.Spend(r.t.Context(), n) })
		synctest.Wait()
	}
	spends.Wait()
	return errs
}

func TestConcurrentCallersShareOneRequestAndNeverOverspend(t *testing.T) {
	withRig(t, Config{}, func(t *testing.T, r *rig) {
		r.delay = 100 * time.Millisecond
		r.answer = func(k Key, _ Request) (int, string) {
			r.always(429, rateLimited)
			return 200, sign(t, k)
		}
		amounts := []int{60}
		for range 49 {
			amounts = append(amounts, 1)
		}
		paid := 0
		for i, err := range r.together(amounts...) {
			if err == nil {
				paid += amounts[i]
			} else if _, ok := errors.AsType[*RateLimitedError](err); !ok || i == 0 {
				t.Errorf("caller %d: %v", i, err)
			}
		}
		if paid != 100 || r.requests.Load() != 2 {
			t.Errorf("%d combos were paid after %d requests", paid, r.requests.Load())
		}
	})
}

func TestASmallSpendDoesNotInheritTheRefusalOfALargeOne(t *testing.T) {
	for _, refusal := range []string{exceeded, exhausted} {
		withRig(t, Config{}, func(t *testing.T, r *rig) {
			r.delay = 100 * time.Millisecond
			r.answer = func(k Key, request Request) (int, string) {
				if request.RequestedCombos > 100 {
					return 400, refusal
				}
				return 200, sign(t, k)
			}
			if errs := r.together(500, 5); errs[0] == nil || errs[1] != nil {
				t.Error(errs)
			}
		})
	}
}

func TestACallerWhoLeavesPaysNothingAndLosesNoKey(t *testing.T) {
	withRig(t, Config{}, func(t *testing.T, r *rig) {
		r.delay = 100 * time.Millisecond
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if err := r.Spend(ctx, 50); !errors.Is(err, context.DeadlineExceeded) {
			t.Error(err)
		}
		r.spend(100, 1)
	})
}

func TestAServerThatHangsIsOfflineAfterHalfASecond(t *testing.T) {
	withRig(t, Config{}, func(t *testing.T, r *rig) {
		r.delay = time.Hour
		start := time.Now()
		err := refused[*OfflineError](r, 1, 1)
		if took := time.Since(start); took != 500*time.Millisecond || !strings.Contains(err.Error(), "Check the network") {
			t.Errorf("%v, after %v", err, took)
		}
	})
}

func TestAServerThatIsDownIsOffline(t *testing.T) {
	server := httptest.NewServer(nil)
	server.Close()
	client, _ := New(Config{URL: server.URL, PublicKeys: trusted(1), DeviceHash: "d1", Version: "1.0"})
	if err, ok := errors.AsType[*OfflineError](client.Spend(t.Context(), 1)); !ok {
		t.Error(err)
	}
}

func TestAnObserverReportsRefusalsAndDoesNotHoldUpTheWork(t *testing.T) {
	var reports []error
	withRig(t, Config{Observe: func(_ int, err error) { reports = append(reports, err) }}, func(t *testing.T, r *rig) {
		r.spend(100, 1)
		r.always(429, rateLimited)
		r.spend(1, 2)
		r.spend(1, 2)
		time.Sleep(5 * time.Second)
		r.delay = time.Hour
		r.spend(1, 3)
		r.spend(1, 3)
		time.Sleep(observerRest)
		r.delay, r.answer = 0, nil
		r.spend(1, 4)
		if len(reports) != 4 {
			t.Fatal(reports)
		}
		_, limited := errors.AsType[*RateLimitedError](reports[1])
		if _, offline := errors.AsType[*OfflineError](reports[3]); !limited || !offline {
			t.Error(reports)
		}
	})
}

func TestAConfigThatCannotWorkIsRefused(t *testing.T) {
	for cause, spoil := range map[string]func(*Config){
		"URL":             func(c *Config) { c.URL = "keys.test/key" },
		"no public keys":  func(c *Config) { c.PublicKeys = nil },
		"not 32 bytes":    func(c *Config) { c.PublicKeys[0].Key = "AAAA" },
		"two public keys": func(c *Config) { c.PublicKeys = trusted(1, 1) },
		"device_hash":     func(c *Config) { c.DeviceHash = "" },
		"version":         func(c *Config) { c.Version = "" },
		"timeout":         func(c *Config) { c.Timeout = -1 },
	} {
		config := Config{URL: "https://keys.test/key", PublicKeys: trusted(1), DeviceHash: "d1", Version: "1.0"}
		spoil(&config)
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: %v", cause, err)
		}
	}
}

func newPlentifulRig(t testing.TB) *rig {
	r := newRig(t, Config{Timeout: time.Minute})
	r.edit(func(k *Key) { k.Combos, k.TTL, k.ExpiresAt = 1e12, 3600, Timestamp(time.Now().Add(time.Hour)) })
	r.spend(1, 1)
	return r
}

func TestSpendingFromAHeldKeyAllocatesNothing(t *testing.T) {
	r := newPlentifulRig(t)
	if allocations := testing.AllocsPerRun(1000, func() { _ = r.Spend(t.Context(), 1) }); allocations != 0 {
		t.Errorf("%v allocations for each spend", allocations)
	}
	r.spend(1, 1)
}

func BenchmarkSpend(b *testing.B) {
	r, ctx := newPlentifulRig(b), b.Context()
	b.ReportAllocs()
	for b.Loop() {
		if err := r.Spend(ctx, 1); err != nil {
			b.Fatal(err)
		}
	}
}
