package logs

import (
	"errors"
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
		defer current.Store(current.Swap(zap.New(core)))
		th := Throttled(zap.ErrorLevel, t.Name())
		for _, step := range []struct {
			events int
			wait   time.Duration
		}{{5, 59 * time.Second}, {2, 2 * time.Second}, {1, 5 * time.Minute}, {1, 2 * time.Minute}} {
			for range step.events {
				th.Log(nil)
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

func TestEachCauseHasItsOwnLineWithinABound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		defer current.Store(current.Swap(zap.New(core)))
		for i := range 1000 {
			Throttled(zap.ErrorLevel, t.Name()).Log(errors.New(strconv.Itoa(i / 2)))
		}
		if n := logs.FilterField(zap.String("error", "7")).Len(); n != 1 || logs.Len() != maxCauses+1 {
			t.Errorf("one cause has %d lines, and all have %d", n, logs.Len())
		}
		time.Sleep(3 * time.Minute)
	})
}
