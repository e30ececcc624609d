package caddymodule

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func TestAThrottleLogsAtOnceAndThenOnceAMinuteWithACount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		defer currentLog.Store(currentLog.Swap(zap.New(core)))
		var th throttle
		for _, step := range []struct {
			events int
			wait   time.Duration
		}{{5, 59 * time.Second}, {2, 2 * time.Second}, {1, 5 * time.Minute}, {1, 2 * time.Minute}} {
			for range step.events {
				th.log(zap.ErrorLevel, "refusing", func() []zap.Field { return nil })
			}
			time.Sleep(step.wait)
		}
		var got [][2]int64
		for _, line := range logs.All() {
			got = append(got, [2]int64{int64(line.Time.Sub(logs.All()[0].Time).Seconds()), line.ContextMap()["count"].(int64)})
		}
		if diff := cmp.Diff([][2]int64{{0, 1}, {60, 6}, {120, 1}, {361, 1}}, got); diff != "" {
			t.Errorf("seconds and counts: %s", diff)
		}
	})
}

func TestATallyKeepsAFrequentNameAmongEndlessOthers(t *testing.T) {
	strangers := tally{counts: map[string]int64{}}
	for i := range 100_000 {
		if strangers.add(strconv.Itoa(i)); i%20 == 0 {
			strangers.add("regular")
		}
	}
	if n := strangers.counts["regular"]; len(strangers.counts) > tallySize || n < 4500 || n > 5000 {
		t.Fatalf("it has %d names, and counts %d of 5000", len(strangers.counts), n)
	}
}
