package storetest

import (
	"fmt"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var keyTests = []test{
	{"makes new keys share one counter past max_keys, and evicts none", func(f *fixture) {
		l := f.limit("caller", 2*one, daily(), keyed, maxKeys(2))
		f.spend(charge(l, "a", one))
		f.spend(charge(l, "b", one))
		f.refund(f.admit(charge(l, "given back", one)))
		for _, key := range []string{"c", "d"} {
			c := charge(l, key, one)
			c.Revealed = "plain"
			c = f.spend(c).Charges[0]
			equal(f, "key", []string{c.Key, c.Revealed}, []string{budget.OverflowKey, ""})
		}
		f.reopen(0)
		for range 2 {
			equal(f, "key refused", f.refuse(charge(l, "e", one)).Refusal().Key, budget.OverflowKey)
		}
		equal(f, "a key that it holds", f.spend(charge(l, "a", one)).Charges[0].Key, "a")
		listed := charge(l, "listed", one)
		listed.Listed = true
		equal(f, "a listed key", f.spend(listed).Charges[0].Key, "listed")
		equal(f, "key on record", f.journal(budget.JournalQuery{})[2].Lines[0].Key, budget.OverflowKey)
	}},

	{"frees the place of a counter that is back at zero", func(f *fixture) {
		l := f.limit("caller", 2*one, daily(), keyed, maxKeys(1))
		r := f.admit(charge(l, "a", one))
		f.spend(charge(l, "b", one))
		f.refund(r)
		equal(f, "after a refund", f.spend(charge(l, "c", one)).Charges[0].Key, "c")
		f.reset(l, budget.OverflowKey)
		f.reset(l, "c")
		equal(f, "after a reset", f.spend(charge(l, "d", one)).Charges[0].Key, "d")
		f.advanceTo(f.at("2030-01-10T00:00:00Z"))
		equal(f, "keys after midnight", f.totals(l).Keys, 0)
		equal(f, "after midnight", f.spend(charge(l, "e", one)).Charges[0].Key, "e")
		equal(f, "yesterday's key", f.spend(charge(l, "d", one)).Charges[0].Key, budget.OverflowKey)
	}},

	{"starts a key that may have shared the overflow from that counter's use", func(f *fixture) {
		l := f.limit("caller", 5*one, budget.RollingWindow(4*time.Second), keyed, maxKeys(1))
		f.spend(charge(l, "first", one))
		f.clock.Advance(3 * time.Second)
		equal(f, "key", f.spend(charge(l, "second", 4*one)).Charges[0].Key, budget.OverflowKey)
		f.clock.Advance(2 * time.Second)
		f.refuse(charge(l, "second", 2*one))
		f.refund(f.admit(charge(l, "given back", one)))
		f.refund(f.admit(charge(l, "given back unknown", 0)))
		equal(f, "counters", f.keysOf(budget.CounterQuery{Limit: l}), []string{budget.OverflowKey})
		equal(f, "key, with a place for it", f.spend(charge(l, "second", one)).Charges[0].Key, "second")
		f.reopen(0)
		f.refuse(charge(l, "second", one))
		listed := charge(l, "listed", 5*one)
		listed.Listed = true
		f.spend(listed)
		equal(f, "used, after a grant", f.grant(l, "granted", one).Used, 4*one)
		equal(f, "used, after a set", f.set(l, "set", new(9*one)).Used, 4*one)
		f.clock.Advance(2100 * time.Millisecond)
		f.wantUsed(l, "second", one)
		equal(f, "spent", f.totals(l).Spent, 11*one)
	}},

	{"gives a key that is reset all its room, whatever the overflow has used", func(f *fixture) {
		for name, window := range map[string]*budget.Window{"daily": daily(), "hourly": hourly(), "ever": budget.EverWindow()} {
			l := f.limit(name, 2*one, window, keyed, maxKeys(1))
			f.spend(charge(l, "a", 2*one))
			f.spend(charge(l, "b", 2*one))
			equal(f, "used, after the reset", f.reset(l, "a").Used, 0)
			f.reopen(0)
			equal(f, "key of another caller", f.refuse(charge(l, "c", one)).Refusal().Key, budget.OverflowKey)
			f.refund(f.admit(charge(l, "a", one)))
			equal(f, "key", f.spend(charge(l, "a", 2*one)).Charges[0].Key, "a")
			f.refuse(charge(l, "a", 1))
			f.set(l, "a", new(9*one))
			f.reset(l, "a")
			equal(f, "used, after a reset with an amount set", f.set(l, "a", nil).Used, 0)
			f.wantUsed(l, "a", 0)
			if f.clock.Advance(2 * day); window.Resets() {
				equal(f, "keys, a window later", f.totals(l).Keys, 0)
			}
		}
	}},

	{"counts each key's own requests in flight, however many keys there are", func(f *fixture) {
		l := f.limit("parallel", one, budget.ConcurrentWindow(), keyed, maxKeys(1))
		first := f.admit(charge(l, "a", one))
		equal(f, "key", f.admit(charge(l, "b", one)).Charges[0].Key, "b")
		f.keep(first)
		f.refuse(charge(l, "b", one))
		f.admit(charge(l, "a", one))
	}},

	{"selects counters by a text in their key or revealed key", func(f *fixture) {
		l := f.limit("caller", one, daily(), keyed)
		for key, revealed := range map[string]string{"h:ann": "", "h:b": "joanna", "h:c": "bob"} {
			c := charge(l, key, one)
			c.Revealed = revealed
			f.spend(c)
		}
		equal(f, "keys", f.keysOf(budget.CounterQuery{Limit: l, Containing: "ann"}), []string{"h:ann", "h:b"})
	}},

	{"pages counters as they are now, also those made since the last page", func(f *fixture) {
		l := f.limit("caller", 9*one, daily(), keyed)
		for n := range 40 {
			f.spend(charge(l, fmt.Sprintf("k%02d", n), one))
		}
		q := budget.CounterQuery{Limit: l, After: "k36"}
		equal(f, "keys", f.keysOf(q), []string{"k37", "k38", "k39"})
		f.reset(l, "k37")
		f.reset(l, "k38")
		f.spend(charge(l, "k38", one))
		f.spend(charge(l, "k36b", one))
		equal(f, "keys, after changes", f.keysOf(q), []string{"k36b", "k38", "k39"})
	}},

	{"holds max_keys against parallel new keys", func(f *fixture) {
		l := f.limit("caller", 1000*one, daily(), keyed, maxKeys(10))
		f.inParallel(100, func(i int) error {
			_, err := f.store.Reserve(f.ctx, request(charge(l, fmt.Sprint(i), one)))
			return err
		})
		equal(f, "keys", f.totals(l).Keys, 11)
		f.wantUsed(l, budget.OverflowKey, 90*one)
	}},

	{"counts distinct members, each for a window from when it was last seen", func(f *fixture) {
		l := f.limit("devices", 2*one, budget.RollingWindow(30*day), keyed)
		device := func(n uint64) budget.Charge {
			c := charge(l, "account", one)
			c.Member = 1<<53 - n
			return c
		}
		f.spend(device(1))
		equal(f, "cost of a known member", f.spend(device(1)).Charges[0].Cost, 0)
		f.refund(f.admit(device(2)))
		f.reopen(0)
		f.refuse(device(3))
		f.clock.Advance(20 * day)
		f.refuse(device(3))
		equal(f, "used with a known member", f.spend(device(1)).Charges[0].Standing.Used, 2*one)
		f.clock.Advance(11 * day)
		f.wantUsed(l, "account", one)
		f.spend(device(3))
		f.refuse(device(2))
	}},

	{"adds no member when another limit refuses", func(f *fixture) {
		devices, none := f.limit("devices", one, hourly()), f.limit("none", 0, daily())
		c := charge(devices, "", one)
		c.Member = 7
		f.refuse(c, charge(none, "", one))
		f.wantUsed(devices, "", 0)
	}},

	{"lists live counters in pages, by key or by use", func(f *fixture) {
		l := f.limit("caller", 50*one, hourly(), keyed, func(l *budget.Limit) { l.Reveal = true })
		f.spend(charge(l, "expired", one))
		f.clock.Advance(2 * time.Hour)
		f.refund(f.admit(charge(l, "refunded", one)))
		var want []string
		for n := range 25 {
			c := charge(l, fmt.Sprintf("k%02d", n), budget.Amount(n+1)*one)
			c.Revealed = "plain " + c.Key
			f.spend(c)
			want = append(want, fmt.Sprint(c.Key, c.Revealed, c.Cost))
		}
		f.reopen(0)
		var got []string
		q := budget.CounterQuery{Limit: l, Count: 10}
		for page := f.counters(q); len(page) > 0; page = f.counters(q) {
			for _, c := range page {
				got, q.After = append(got, fmt.Sprint(c.Key, c.Revealed, c.Standing.Used)), c.Key
			}
		}
		equal(f, "by key", got, want)

		got = nil
		for _, c := range f.counters(budget.CounterQuery{Limit: l, Count: 2, MostUsed: true, Amounts: map[string]budget.Amount{"k23": 99 * one}}) {
			got = append(got, fmt.Sprintf("%s %s/%s", c.Key, c.Standing.Used, c.Standing.Allowance))
		}
		equal(f, "by use", got, []string{"k24 25/50", "k23 24/99"})
		equal(f, "keys", f.totals(l).Keys, 25)
		equal(f, "a limit that was never charged", f.counters(budget.CounterQuery{Limit: newLimit("new", one, daily()), Count: 5}), nil)
	}},

	{"hashes keys alike for as long as the ledger lasts", func(f *fixture) {
		hash := func() string {
			h, err := f.store.Hasher(f.ctx)
			f.must(err)
			return h.Hash("192.0.2.1")
		}
		before := hash()
		f.reopen(day)
		equal(f, "hash", hash(), before)
		if before == budget.NewHasher(make([]byte, budget.SecretSize)).Hash("192.0.2.1") {
			f.Errorf("the secret is all zeros")
		}
	}},
}
