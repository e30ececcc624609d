package boltstore

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func TestAScanMissesNoCounterWhileOthersComeAndGo(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		table, unseen := newMemory().table(budget.TableID{}), map[string]bool{}
		for i := range 20 {
			unseen[table.counter(numbered(i)).key] = true
		}
		for c := range table.all {
			delete(unseen, c.key)
			for _, i := range rapid.SliceOfN(rapid.IntRange(0, 29), 0, 3).Draw(t, "changed") {
				if other := table.counters[numbered(i)]; other != nil {
					table.forgetIfEmpty(other)
					delete(unseen, other.key)
				} else {
					table.counter(numbered(i))
				}
			}
		}
		if len(unseen) > 0 || len(table.list) != len(table.counters) {
			t.Fatalf("the scan missed %v; %d counters are listed, of %d", unseen, len(table.list), len(table.counters))
		}
	})
}
