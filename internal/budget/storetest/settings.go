package storetest

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func (f *fixture) set(l *budget.Limit, key string, amount *budget.Amount) budget.Standing {
	f.Helper()
	c := charge(l, key, 0)
	f.must(f.store.SetAmount(f.ctx, &c, amount))
	return c.Standing
}

func (f *fixture) grantOnce(l *budget.Limit, key, id string, amount budget.Amount) bool {
	f.Helper()
	c := charge(l, key, amount)
	granted, err := f.store.Grant(f.ctx, &c, id)
	f.must(err)
	return granted
}

func (f *fixture) memo(budgetName, name string) string {
	f.Helper()
	text, err := f.store.Memo(f.ctx, budgetName, name)
	f.must(err)
	return text
}

// swapMemo swaps the memo "m".
func (f *fixture) swapMemo(old, text string, keep time.Duration) bool {
	f.Helper()
	swapped, err := f.store.SwapMemo(f.ctx, "api", "m", old, text, keep)
	f.must(err)
	return swapped
}

var settingTests = []test{
	{"sets one key's amount over the config's, until it is unset", func(f *fixture) {
		l, other := f.limit("plan", one, daily(), keyed), f.limit("other", one, daily(), keyed)
		f.spend(charge(l, "a", one))
		s := f.set(l, "a", new(3*one))
		equal(f, "allowance and use", []budget.Amount{s.Allowance, s.Used}, []budget.Amount{3 * one, one})
		f.reopen(400 * day)
		c := f.spend(charge(l, "a", 3*one)).Charges[0]
		equal(f, "the charge", []any{c.Amount, c.Listed, c.Set}, []any{3 * one, true, true})
		f.refuse(charge(l, "a", 1))
		f.refuse(charge(l, "b", 2*one))
		equal(f, "listed", f.counters(budget.CounterQuery{Limit: l, Count: 5, Amounts: map[string]budget.Amount{"a": 9 * one}})[0].Standing.Allowance, 3*one)
		amounts, err := f.store.SetAmounts(f.ctx, []*budget.Limit{other, l})
		f.must(err)
		equal(f, "amounts", amounts, []map[string]budget.Amount{nil, {"a": 3 * one}})

		f.set(l, "b", new(budget.Unlimited))
		equal(f, "unset", f.set(l, "a", nil).Allowance, one)
		f.reopen(0)
		equal(f, "allowance", f.peek(charge(l, "a", 0)).Allowance, one)
		f.spend(charge(l, "b", budget.MaxAmount))
		entries := f.journal(budget.JournalQuery{})
		equal(f, "journal", entries[1:3], []budget.Entry{
			{At: f.now(), Budget: "api", Action: budget.ActionUnset, Lines: []budget.Line{{Limit: "plan", Key: "a"}}},
			{At: f.now(), Budget: "api", Action: budget.ActionSet, Lines: []budget.Line{{Limit: "plan", Key: "b", Amount: budget.Unlimited}}},
		})
	}},

	{"blocks a key that is set to 0, whatever it was granted", func(f *fixture) {
		l := f.limit("balance", 0, budget.EverWindow(), keyed)
		f.grant(l, "a", 5*one)
		r := f.admit(charge(l, "a", one))
		f.set(l, "a", new(budget.Amount(0)))
		equal(f, "standing", f.refuse(charge(l, "a", one)).Refusal().Standing, budget.Standing{Used: one, Verdict: budget.Denied})
		equal(f, "growth", f.grow(r, 0, one), 0)
		f.keep(r)
		f.set(l, "a", nil)
		f.spend(charge(l, "a", 4*one))
	}},

	{"gives a key with a set amount its own counter past max_keys", func(f *fixture) {
		l := f.limit("plan", one, daily(), keyed, maxKeys(1))
		f.spend(charge(l, "first", one))
		f.set(l, "paying", new(2*one))
		f.set(l, "blocked", new(budget.Amount(0)))
		equal(f, "key", f.spend(charge(l, "paying", 2*one)).Charges[0].Key, "paying")
		equal(f, "key refused", f.refuse(charge(l, "blocked", one)).Refusal().Key, "blocked")
	}},

	{"sets the amount of a shared limit, and of a concurrent one", func(f *fixture) {
		shared, parallel := f.limit("shared", one, hourly()), f.limit("parallel", one, budget.ConcurrentWindow(), keyed)
		f.set(shared, "", new(2*one))
		f.set(parallel, "k", new(2*one))
		f.reopen(0)
		f.admit(charge(shared, "", 2*one), charge(parallel, "k", 2*one))
		f.refuse(charge(parallel, "k", one))
		f.noteRefusal(charge(shared, "", one))
		f.set(shared, "", new(3*one))
		f.wantRefusing()
	}},

	{"grants once for each id in a budget, for good", func(f *fixture) {
		l, other := f.limit("balance", 0, budget.EverWindow(), keyed), f.limit("balance", 0, budget.EverWindow(), keyed, inBudget("other"))
		var granted atomic.Int64
		f.inParallel(20, func(int) error {
			ok, err := f.store.Grant(f.ctx, new(charge(l, "a", one)), "payment-1")
			if ok {
				granted.Add(1)
			}
			return err
		})
		equal(f, "granted", granted.Load(), 1)
		equal(f, "details", f.journal(budget.JournalQuery{})[0].Details.Get("id"), "payment-1")
		equal(f, "entries", len(f.journal(budget.JournalQuery{})), 1)
		f.clock.Advance(400 * day)
		f.reopen(0)
		repeat := charge(l, "a", 7*one)
		again, err := f.store.Grant(f.ctx, &repeat, "payment-1")
		f.must(err)
		equal(f, "a repeat", []any{again, repeat.Standing.Allowance}, []any{false, one})
		equal(f, "another key, id and budget", []bool{
			f.grantOnce(l, "b", "payment-1", one), f.grantOnce(l, "a", "payment-2", one), f.grantOnce(other, "a", "payment-1", one),
		}, []bool{false, true, true})
		equal(f, "counters", f.keysOf(budget.CounterQuery{Limit: l}), []string{"a"})
	}},

	{"swaps a memo only from the text that it holds", func(f *fixture) {
		equal(f, "swaps", []bool{f.swapMemo("x", "y", 0), f.swapMemo("", "a", 0), f.swapMemo("", "b", 0), f.swapMemo("a", "c\x00", 0)},
			[]bool{false, true, false, true})
		f.reopen(400 * day)
		equal(f, "memos", []string{f.memo("api", "m"), f.memo("api", "n"), f.memo("other", "m")}, []string{"c\x00", "", ""})
		equal(f, "deleted", f.swapMemo("c\x00", "", 0), true)
		f.reopen(0)
		equal(f, "after deleting", f.memo("api", "m"), "")

		var winners atomic.Int64
		f.inParallel(20, func(i int) error {
			won, err := f.store.SwapMemo(f.ctx, "api", "race", "", fmt.Sprint(i), 0)
			if won {
				winners.Add(1)
			}
			return err
		})
		equal(f, "winners", winners.Load(), 1)
	}},

	{"forgets a memo when its time is up", func(f *fixture) {
		f.swapMemo("", "a", time.Hour)
		f.reopen(59 * time.Minute)
		equal(f, "in time", f.memo("api", "m"), "a")
		f.clock.Advance(2 * time.Minute)
		equal(f, "too late", f.memo("api", "m"), "")
		equal(f, "swaps", []bool{f.swapMemo("a", "b", 0), f.swapMemo("", "b", 0)}, []bool{false, true})
	}},
}
