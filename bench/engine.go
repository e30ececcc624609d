package main

import (
	"bufio"
	"context"
	"crypto/sha1"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strconv"
	"time"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
)

// ledger is a bolt store with the limit that perKey configures.
type ledger struct {
	*boltstore.Store
	limit  *budget.Limit
	hasher *budget.Hasher
}

func openLedger(t harness.T, path string) *ledger {
	store, err := boltstore.Open(path, boltstore.Options{})
	check(t, err)
	t.Cleanup(func() { check(t, store.Close()) })
	l := &ledger{Store: store, limit: &budget.Limit{
		Budget: "api", Name: "calls", Amount: 1e9 * budget.One, Window: budget.CalendarWindow(budget.Day, time.UTC),
		By: []budget.Dimension{"{http.request.header.X-Api-Key}"}, MaxKeys: 1e8,
	}}
	store.Configure([]*budget.Limit{l.limit}, budget.DefaultRetain)
	l.hasher, err = store.Hasher(context.Background())
	check(t, err)
	return l
}

func newLedger(t harness.T) *ledger { return openLedger(t, filepath.Join(t.TempDir(), "ledger.db")) }

// decide is one whole decision: hash the key, reserve durably, settle, journal.
// With exact, it is a small cost under a limit below 100, which no mark covers.
func (l *ledger) decide(key string, exact bool) error {
	r := &budget.Request{Budget: "api", ID: "0123456789abcdef", Charges: []budget.Charge{l.limit.Charge(l.hasher, []string{key}, budget.One)}}
	charge := &r.Charges[0]
	if exact {
		charge.Amount, charge.Cost = 99*budget.One, 1
	}
	reservation, err := l.Reserve(context.Background(), r)
	if reservation == nil {
		return errors.Join(errors.New("the ledger refused"), err)
	}
	charge.Final = charge.Cost
	return reservation.Settle(context.Background(), budget.Settlement{Outcome: budget.Kept, Status: 200})
}

// fill charges the keys from 0 to n-1.
func (l *ledger) fill(t harness.T, n int) {
	const workers = 1000
	failures := make(chan error)
	for worker := range workers {
		go func() {
			var err error
			for i := worker; i < n && err == nil; i += workers {
				err = l.decide(strconv.Itoa(i), false)
			}
			failures <- err
		}()
	}
	for range workers {
		check(t, <-failures)
	}
}

const checkAndAdd = `local used = tonumber(redis.call('GET', KEYS[1]) or 0)
if used + 1 > tonumber(ARGV[1]) then return -1 end
used = redis.call('INCR', KEYS[1])
if used == 1 then redis.call('EXPIRE', KEYS[1], 86400) end
return used`

func redisCommand(words ...string) []byte {
	command := fmt.Appendf(nil, "*%d\r\n", len(words))
	for _, word := range words {
		command = fmt.Appendf(command, "$%d\r\n%s\r\n", len(word), word)
	}
	return command
}

func redisCount(r *bufio.Reader) error {
	line, err := r.ReadSlice('\n')
	if err == nil && (line[0] != ':' || line[1] == '-') {
		return fmt.Errorf("redis answered %q", line)
	}
	return err
}

// engine measures decisions without HTTP around them.
func (b *bench) engine() {
	fmt.Print("\n" + comparisonHead + "\n" + comparisonRule + "\n")
	for _, c := range []struct {
		name, redisKey string
		key            func() string
	}{
		{"engine, busy key", "busy", func() string { return "busy" }},
		{"engine, a new key each time", serialMark, func() string { return strconv.FormatInt(serial.Add(1), 10) }},
	} {
		b.row(c.name, func(t harness.T) {
			addr, found := startRedis(t)
			if !found {
				return
			}
			exchanges(t, addr, redisCommand("EVAL", checkAndAdd, "1", "first", large), redisCount)(0)
			digest := fmt.Sprintf("%x", sha1.Sum([]byte(checkAndAdd)))
			redis := exchanges(t, addr, redisCommand("EVALSHA", digest, "1", c.redisKey, large), redisCount)
			l := newLedger(t)
			b.compare(c.name, "Redis script", together(t, func(int) error { return l.decide(c.key(), false) }), redis)
			fmt.Println()
		})
	}

	// A random key among a thousand would be busy, and one among a million would
	// not. So either no key earns a lead, or all requests are for one that has.
	for _, c := range []struct {
		name string
		step func(l *ledger, keys int) error
	}{
		{"engine, many keys, each charge committed", func(l *ledger, keys int) error { return l.decide(strconv.Itoa(rand.IntN(keys)), true) }},
		{"engine, many keys, one of them busy", func(l *ledger, _ int) error { return l.decide("0", false) }},
	} {
		b.row(c.name, func(t harness.T) {
			among := func(keys int) contender {
				l := newLedger(t)
				l.fill(t, keys)
				return together(t, func(int) error { return c.step(l, keys) })
			}
			b.compare(c.name, "1,000 keys", among(b.keys), among(1000))
			fmt.Println()
		})
	}
}
