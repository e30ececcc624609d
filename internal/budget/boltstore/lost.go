package boltstore

import (
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// loss keeps a table used up after a repair that may have lost some of its use.
type loss struct {
	// slot says until when. It is zero until a limit gives the table a window.
	slot budget.Slot
	// freed holds the keys that the operator has reset since.
	freed map[string]bool
}

func newLoss() *loss { return &loss{freed: map[string]bool{}} }

// lostUntil returns budget.StoredCounter.LostUntil.
func (t *table) lostUntil(key string, now budget.Instant) budget.Micros {
	if t.loss == nil || !t.loss.slot.Counts(now) || t.loss.freed[key] {
		return 0
	}
	return t.loss.slot.Ends(now)
}

// dateLossLocked makes a loss last as long as a charge made now, once the window is known.
func (s *Store) dateLossLocked(t *table, now budget.Instant) {
	if t.loss != nil && t.loss.slot.Expires == 0 && t.window.Accumulates() {
		t.loss.slot = t.newSlot(t.window, t.window.Span(now.Wall).Expires, now)
		encodeLoss(s.settings(), t)
	}
}

// dropUndatedLossesLocked runs once a config has dated the losses of its limits.
// It forgets the others, so a limit that is added later does not start used up.
func (s *Store) dropUndatedLossesLocked() {
	if s.allLost {
		s.allLost = false
		ints(s.settings(), rowAllLost, bit(false))
	}
	for _, t := range s.tables {
		if t.loss != nil && t.loss.slot.Expires == 0 {
			s.freeLocked(t, "")
		}
	}
}

// freeLocked ends a loss for one key, or with no key for all.
func (s *Store) freeLocked(t *table, key string) {
	if t.loss == nil {
		return
	}
	if key == "" {
		t.loss = nil
		encodeLoss(s.settings(), t)
	} else {
		t.loss.freed[key] = true
		encodeFreed(s.settings(), t, key)
	}
}
