package main

import (
	"math/rand/v2"
	"testing"
)

func TestAShortTortureFindsNoOverspendAndNoExcessForfeit(t *testing.T) {
	r := torture(t, killsPerLedger, rand.Uint64())
	t.Log(r)
	if r.spends == 0 || r.refused == 0 || r.unanswered == 0 || r.broken == 0 || r.repeats == 0 || r.sets == 0 {
		t.Error("one kind of request or operator action never happened")
	}
}
