package boltstore

import (
	"context"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// memo ends as a budget.Slot does: at expires on the wall clock, and at the
// latest at fades on the running clock.
type memo struct {
	text           string
	expires, fades budget.Micros
}

func (b *book) memo(name string, now budget.Instant) string {
	if m := b.memos[name]; now.Wall < m.expires && now.Running < m.fades {
		return m.text
	}
	return ""
}

func (b *book) putMemo(name string, m memo) {
	if m.text == "" {
		delete(b.memos, name)
	} else {
		b.memos[name] = m
	}
}

func (s *Store) writeMemoLocked(b *book, name, text string, keep time.Duration, now budget.Instant) {
	m := memo{text: text, expires: budget.Never, fades: budget.Never}
	if life := budget.Micros(keep.Microseconds()); keep != 0 {
		m.expires, m.fades = now.Wall+life, now.Running+life
	}
	b.putMemo(name, m)
	encodeMemo(s.settings(), b, name, m)
}

// Memo implements budget.Store.
func (s *Store) Memo(_ context.Context, budgetName, name string) (string, error) {
	now, err := s.lock()
	if err != nil {
		return "", err
	}
	defer s.mu.Unlock()
	return s.book(budgetName).memo(name, now), nil
}

// SwapMemo implements budget.Store.
func (s *Store) SwapMemo(_ context.Context, budgetName, name, old, text string, keep time.Duration) (bool, error) {
	now, err := s.lock()
	if err != nil {
		return false, err
	}
	b := s.book(budgetName)
	if b.memo(name, now) != old {
		s.mu.Unlock()
		return false, nil
	}
	s.writeMemoLocked(b, name, text, keep, now)
	commit := s.awaitLocked()
	s.mu.Unlock()
	err = commit.wait()
	return err == nil, err
}
