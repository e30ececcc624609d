package meter

import (
	"strconv"
	"testing"
)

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
