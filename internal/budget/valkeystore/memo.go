package valkeystore

import (
	"context"
	"time"

	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// The kinds of memo. Each is the start of a name in a budget's hash of memos.
const (
	memoCaller    = "memo:"      // those of Store.Memo
	memoConfirmed = "confirmed:" // the details that Confirm added to an entry
	memoClaim     = "claim:"     // an owner whose flights some gateway is settling
	memoTotalled  = "totalled"   // how far the journal of format 1 has been added to the day totals
)

// memoEndSize is the size of the time that comes before a memo's text.
const memoEndSize = 8

// swapMemo replaces a memo if it holds old, and only then does the steps that
// then adds. It returns the index of its result, which is empty if it did not.
func (m *message) swapMemo(name, old, text string, keep budget.Micros, then func()) int {
	p := m.step(stepMemo)
	p.text(name)
	p.text(old)
	p.text(text)
	p.times(min(keep, budget.Never/2))
	m.guard(then)
	return m.result()
}

func (l *lane) swapMemo(name, old, text string, keep budget.Micros) (swapped bool, _ error) {
	var result int
	err := l.do(func(m *message) { result = m.swapMemo(name, old, text, keep, func() {}) }, func(r *reply) { swapped = r.results[result] != "" })
	return swapped, err
}

// memoScript returns the text of a memo that has not ended, by the server's time unless it is given one.
var memoScript = valkey.NewLuaScript(`#!lua flags=no-writes
local stored, time = redis.call('HGET', KEYS[1], ARGV[1]), redis.call('TIME')
local wall = tonumber(ARGV[2]) or time[1] * 1e6 + time[2]
return stored and wall < struct.unpack('<d', stored) and stored:sub(9) or ''`)

func (l *lane) memo(ctx context.Context, name string) (string, error) {
	return ask(ctx, l.store, func(ctx context.Context, c valkey.Client) (string, error) {
		return memoScript.Exec(ctx, c, []string{l.keys.memos}, []string{name, l.store.lentTime()}).ToString()
	})
}

// Memo implements budget.Store.
func (s *Store) Memo(ctx context.Context, budgetName, name string) (string, error) {
	l, err := s.lane(budgetName)
	if err != nil {
		return "", err
	}
	return l.memo(ctx, memoCaller+name)
}

// SwapMemo implements budget.Store.
func (s *Store) SwapMemo(_ context.Context, budgetName, name, old, text string, keep time.Duration) (bool, error) {
	l, err := s.lane(budgetName)
	if err != nil {
		return false, err
	}
	return l.swapMemo(memoCaller+name, old, text, budget.Micros(keep.Microseconds()))
}
