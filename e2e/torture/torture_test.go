package main

import (
	"math/rand/v2"
	"testing"
)

func TestAShortTortureFindsNoOverspendAndNoExcessForfeit(t *testing.T) {
	r := torture(t, killsPerLedger, rand.Uint64())
	t.Log(r)
	if r.spends == 0 || r.refused == 0 || r.unanswered == 0 {
		t.Error("the load never spent, was never refused or was never interrupted")
	}
}
