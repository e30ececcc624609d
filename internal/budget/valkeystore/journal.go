package valkeystore

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// position orders the journal of all budgets. Requests in flight come after all
// entries, and the journal is read from its end.
type position struct {
	pending bool
	serial  budget.Micros // of the call that wrote the entry
	budget  string
	number  int64 // within that call
}

func (p position) compare(q position) int {
	if p.pending != q.pending {
		if p.pending {
			return 1
		}
		return -1
	}
	return cmp.Or(cmp.Compare(p.serial, q.serial), cmp.Compare(p.budget, q.budget), cmp.Compare(p.number, q.number))
}

func (res *reservation) position() position {
	return position{pending: true, serial: res.flight.serial, budget: res.request.Budget, number: int64(res.offset)}
}

const cursorFormat = "%t-%d-%d-x%s"

func (p position) cursor() string {
	return fmt.Sprintf(cursorFormat, p.pending, p.serial, p.number, hex.EncodeToString([]byte(p.budget)))
}

func parseCursor(cursor string) (p position, _ error) {
	if cursor == "" {
		return position{pending: true, serial: math.MaxInt64}, nil
	}
	// Whatever fails to be read makes another cursor than the one given.
	var name string
	_, _ = fmt.Sscanf(cursor, cursorFormat, &p.pending, &p.serial, &p.number, &name)
	decoded, _ := hex.DecodeString(name)
	if p.budget = string(decoded); p.cursor() != cursor || p.serial < 0 {
		return p, budget.ErrBadCursor
	}
	return p, nil
}

type placedEntry struct {
	position
	entry budget.Entry
}

// source yields the entries that match a query from one place, the last first.
type source struct {
	entries []placedEntry // the next is at the end
	// more reads further entries. It is nil if there are none.
	more func() error
}

// Journal implements budget.Store.
func (s *Store) Journal(ctx context.Context, q budget.JournalQuery) (entries []budget.Entry, next string, _ error) {
	before, err := parseCursor(q.After)
	if err != nil {
		return nil, "", err
	}
	lanes, err := s.lanesOf(ctx, q.Budget)
	if err != nil {
		return nil, "", err
	}
	var sources []*source
	for _, l := range lanes {
		some, err := l.journalSources(ctx, q.Since, before)
		if err != nil {
			return nil, "", err
		}
		sources = append(sources, some...)
	}
	for {
		var from *source
		for _, src := range sources {
			for len(src.entries) == 0 && src.more != nil {
				if err := src.more(); err != nil {
					return nil, "", err
				}
			}
			if len(src.entries) > 0 && (from == nil || src.next().compare(from.next().position) > 0) {
				from = src
			}
		}
		switch {
		case from == nil:
			return entries, "", nil
		case len(entries) >= q.Count:
			return entries, before.cursor(), nil
		}
		entries, before = append(entries, from.next().entry), from.next().position
		from.entries = from.entries[:len(from.entries)-1]
	}
}

func (s *source) next() *placedEntry { return &s.entries[len(s.entries)-1] }

func (s *source) sort() {
	slices.SortFunc(s.entries, func(a, b placedEntry) int { return a.compare(b.position) })
}

// flightsScript returns the clock and the given hashes of flights, as of one moment.
var flightsScript = valkey.NewLuaScript(`#!lua flags=no-writes
local out = {redis.call('HGET', KEYS[1], 'clock') or ''}
for i = 2, #KEYS do out[i] = redis.call('HGETALL', KEYS[i]) end
return out`)

// journalSources returns the budget's requests in flight and its two shelves.
func (l *lane) journalSources(ctx context.Context, since budget.Micros, before position) ([]*source, error) {
	clock, err := l.sync()
	if err != nil {
		return nil, err
	}
	since = max(since, clock.Wall-l.store.retain())
	pending, last := new(source), before.serial
	if before.pending {
		var open []reservation
		if open, last, err = l.inFlightAnywhere(ctx); err != nil {
			return nil, err
		}
		for _, res := range open {
			if res.request.At >= since && res.position().compare(before) < 0 {
				pending.entries = append(pending.entries, placedEntry{res.position(), res.request.Entry(budget.Settlement{Outcome: budget.Pending}, nil)})
			}
		}
		pending.sort()
	}
	return []*source{pending, l.shelf(ctx, shelfMain, since, last, before), l.shelf(ctx, shelfRefunds, since, last, before)}, nil
}

// inFlightAnywhere returns the open requests of all gateways, and the serial as of which they are open.
func (l *lane) inFlightAnywhere(ctx context.Context) (open []reservation, serial budget.Micros, _ error) {
	owners, err := l.owners(ctx)
	if err != nil {
		return nil, 0, err
	}
	keys := []string{l.keys.state}
	for _, owner := range owners {
		keys = append(keys, owner.Member)
	}
	values, err := ask(ctx, l.store, func(ctx context.Context, c valkey.Client) ([]valkey.ValkeyMessage, error) {
		return flightsScript.Exec(ctx, c, keys, nil).ToArray()
	})
	if err != nil {
		return nil, 0, err
	}
	for i, owner := range keys[1:] {
		fields, _ := values[1+i].AsStrMap() // it is what HGETALL returned
		some, err := l.restoreAll(owner, fields)
		if err != nil {
			return nil, 0, err
		}
		open = append(open, some...)
	}
	clock, _ := values[0].ToString()
	return open, decodeClock(clock).serial, nil
}

// shelf reads a stream backwards from the chunk with the serial last.
func (l *lane) shelf(ctx context.Context, shelf int, since, last budget.Micros, before position) *source {
	src, end, count := new(source), formatTime(last), int64(16)
	src.more = func() error {
		chunks, err := ask(ctx, l.store, func(ctx context.Context, c valkey.Client) ([]valkey.XRangeEntry, error) {
			return c.Do(ctx, c.B().Xrevrange().Key(l.keys.shelves[shelf]).End(end).Start("-").Count(count).Build()).AsXRange()
		})
		if err != nil {
			return err
		}
		if int64(len(chunks)) < count {
			src.more = nil
		}
		count = min(2*count, 256)
		for _, chunk := range chunks {
			if end = "(" + chunk.ID; parseTime(chunk.FieldValues["at"]) < since {
				src.more = nil // no entry is later than its chunk
				break
			}
			serial, _, _ := strings.Cut(chunk.ID, "-")
			d := budget.Decoder{Data: []byte(chunk.FieldValues["entries"])}
			for len(d.Data) > 0 {
				e := placedEntry{position{serial: parseTime(serial), budget: l.name, number: d.Int()}, d.Entry()}
				if e.entry.At >= since && e.compare(before) < 0 {
					src.entries = append(src.entries, e)
				}
			}
			if d.Err != nil {
				return l.store.unavailable(d.Err)
			}
		}
		src.sort()
		return nil
	}
	return src
}
