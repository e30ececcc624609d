package e2e

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"testing"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// A test cannot set the binary's clock, but it can give it a time zone in which
// it is any time of day. Go reads zones from the directory in ZONEINFO.
const inventedZone = "Invented"

// writeZone writes a zone whose clock shows timeOfDay at the instant at, and
// jumps by shift an hour later.
func writeZone(c *harness.Caddy, at time.Time, timeOfDay, shift time.Duration) {
	type zoneType struct {
		Offset    int32
		DST, Name uint8
	}
	offset := int32(at.Add(-timeOfDay).Round(24 * time.Hour).Add(timeOfDay).Sub(at).Seconds())
	var file bytes.Buffer
	file.WriteString("TZif" + string(make([]byte, 16)))
	for _, part := range []any{
		[6]uint32{3: 1, 4: 2, 5: 4}, // one transition, two types, one name
		int32(at.Add(time.Hour).Unix()), uint8(1),
		[]zoneType{{offset, 0, 0}, {offset + int32(shift.Seconds()), 1, 0}},
		[]byte("INV\x00"),
	} {
		_ = binary.Write(&file, binary.BigEndian, part)
	}
	c.WriteFile(inventedZone, file.String())
}

func TestADayEndsAtMidnightWhateverTheClockDoes(t *testing.T) {
	t.Parallel()
	const hour = time.Hour
	for name, test := range map[string]struct{ timeOfDay, shift, want time.Duration }{
		"an ordinary day":      {1 * hour, 0, 23 * hour},
		"a day of 23 hours":    {1 * hour, hour, 22 * hour},
		"a day of 25 hours":    {2 * hour, -hour, 23 * hour},
		"a skipped midnight":   {23 * hour, hour, hour},
		"a repeated last hour": {23 * hour, -hour, 2 * hour},
	} {
		t.Run(name, func(t *testing.T) {
			c, now := harness.New(t, "ZONEINFO=."), time.Now().Truncate(time.Second)
			writeZone(c, now, test.timeOfDay, test.shift)
			c.Configure(guardedSite("api", "timezone "+inventedZone+"\nlimit calls 1 per day", mirrorAPI(t)))
			c.Start()
			wantRoom(t, 1, getting(c, "/")).Want(t, 429, "resets_at", now.Add(test.want).UTC().Format(time.RFC3339))
		})
	}
}

func TestWeeksEndOnMondayAndMonthsOnTheFirst(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit weekly 5 per week\nlimit monthly 5 per month")
	c.Get("/").Want(t, 200)
	for limit, begins := range map[string]func(time.Time) bool{
		"weekly":  func(day time.Time) bool { return day.Weekday() == time.Monday },
		"monthly": func(day time.Time) bool { return day.Day() == 1 },
	} {
		want := nextMidnight()
		for !begins(want) {
			want = want.AddDate(0, 0, 1)
		}
		if got := leftOf(t, c, limit).ResetsAt; got != want.Format(time.RFC3339) {
			t.Errorf("%s resets at %s, want %v", limit, got, want)
		}
	}
}

func TestNeitherARefundNorAnExcessCrossesMidnight(t *testing.T) {
	t.Parallel()
	// A busy machine may not get there before midnight, and then tries with more time.
	for lead := 3 * time.Second; !crossMidnight(t, lead); lead *= 2 {
		if lead > harness.Patience {
			t.Fatal("the requests never came before midnight")
		}
	}
}

func crossMidnight(t *testing.T, lead time.Duration) (inTime bool) {
	pool := harness.NewPool(t)
	c, midnight := harness.New(t, "ZONEINFO=."), time.Now().Add(lead).Truncate(time.Second)
	writeZone(c, midnight, 0, 0)
	c.Configure(guardedPool(pool, "timezone "+inventedZone+"\nallowance unlisted 3 small"))
	c.Start()
	hold := make(chan struct{})
	pool.Behave(harness.Behaviour{Hold: hold, Status: 409})
	failing := inBackground(acquiring(c, "", "small"))
	pool.WaitDeliveries(1)
	pool.Behave(harness.Behaviour{})
	pool.Stock(22)
	c.Acquire("", "small").Want(t, 200) // worth 32 small ones
	refusal := c.Acquire("", "small")
	if time.Now().After(midnight) {
		return false
	}
	refusal.Want(t, 429, "detail.resets_at", midnight.UTC().Format(time.RFC3339))

	time.Sleep(time.Until(midnight))
	pool.Stock(17)
	c.Acquire("", "small").Want(t, 200)
	close(hold)
	failing().Want(t, 409)
	c.Crash()
	wantRoom(t, 2, acquiring(c, "", "small"))
	return true
}

func TestRetryAfterNamesWhenEnoughRoomReturns(t *testing.T) {
	t.Parallel()
	const window = 200 * time.Second
	c := serveGeneral(t, "limit units 3 per 200s {\ncost {header.Cost}\n}")
	var earliest, latest [2]time.Time
	for i, cost := range []string{"1", "2"} {
		time.Sleep(time.Duration(i) * 4 * time.Second) // more than the 1% and the rounding
		earliest[i] = time.Now()
		c.Get("/", "Cost: "+cost).Want(t, 200)
		latest[i] = time.Now()
	}
	for i, cost := range []string{"1", "2"} {
		before := time.Now()
		wait := secondsIn(t, c.Get("/", "Cost: "+cost).Want(t, 429).Header.Get("Retry-After"))
		if wait < time.Until(earliest[i].Add(window)) || wait > latest[i].Add(window+window/100+time.Second).Sub(before) {
			t.Errorf("a cost of %s is told to wait %v, but its room returns in %v", cost, wait, time.Until(latest[i].Add(window)))
		}
	}
}

func TestWaitingExactlyRetryAfterSucceeds(t *testing.T) {
	t.Parallel()
	c := serveGeneral(t, "limit calls 2 per second")
	for refusals := 0; refusals < 3; {
		if r := c.Get("/"); r.Status != 200 {
			refusals++
			time.Sleep(secondsIn(t, r.Want(t, 429).Field("retry_after")))
			c.Get("/").Want(t, 200)
		}
	}
}

func TestAMonthFromADayEndsOnThatDay(t *testing.T) {
	t.Parallel()
	// A day that is neither today nor tomorrow, so that midnight during the test changes nothing.
	end := time.Now().UTC().Truncate(24*time.Hour).AddDate(0, 0, 10)
	c := serveGeneral(t, fmt.Sprint("limit calls 1 per month from ", end.Day()))
	wantRoom(t, 1, getting(c, "/")).Want(t, 429, "resets_at", end.Format(time.RFC3339))
}

func TestACrashFreesConcurrentRoomAndKeepsWhatNeverResets(t *testing.T) {
	t.Parallel()
	pool := harness.NewPool(t)
	c := harness.Start(t, guardedSite("api", "limit parallel 1 concurrent\nlimit lifetime 3 per ever", pool.Addr))
	release := pool.Hold()
	held := inBackground(acquiring(c, "", "small"))
	pool.WaitDeliveries(1)
	c.Acquire("", "small").Want(t, 429, "limit", "parallel")
	c.Crash()
	release()
	held()
	for range 2 {
		c.Acquire("", "small").Want(t, 200)
		harness.Eventually(t, "the room is free", func() bool { return fmt.Sprint(leftOf(t, c, "parallel").Used) == "0" })
	}
	if r := c.Acquire("", "small"); r.Status/100 != 4 || r.Field("limit") != "lifetime" {
		t.Fatalf("the fourth call got %v", r)
	}
	wantDelivered(t, pool, 3)
}
