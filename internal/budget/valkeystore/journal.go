package valkeystore

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/valkey-io/valkey-go"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// position orders the journal of all budgets. Requests in flight come after all
// entries, and the journal is read from its end.
type position struct {
	pending bool
	serial  budget.Micros // of the message that wrote the entry
	budget  string
	number  int64 // within that message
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

type (
	placedEntry = budget.Placed[position]
	source      = budget.JournalSource[position]
)

func (m *message) journal(shelf budget.Shelf, c *chunk) {
	if c.count > 0 {
		p := m.step(stepJournal)
		p.byte(byte(shelf + 1))
		p.count(c.count)
		p.text(valkey.BinaryString(c.entries))
	}
}

// record adds one entry to the journal.
func (m *message) record(entry budget.Entry) {
	var c chunk
	c.add(m.lane, &entry)
	m.journal(entry.Shelf(), &c)
}

// Journal implements budget.Store.
func (s *Store) Journal(ctx context.Context, q budget.JournalQuery) ([]budget.Entry, string, error) {
	before, err := parseCursor(q.After)
	if err != nil {
		return nil, "", err
	}
	lanes, err := s.lanesOf(ctx, q.Budget)
	if err != nil {
		return nil, "", err
	}
	sources := make([][]source, len(lanes))
	if err := concurrently(lanes, func(i int, l *lane) (err error) {
		sources[i], err = l.journalSources(ctx, q.Since, before)
		return err
	}); err != nil {
		return nil, "", err
	}
	entries, next, err := budget.JournalPage(q, before, position.compare, slices.Concat(sources...))
	if next == nil {
		return entries, "", err
	}
	return entries, next.cursor(), nil
}

// journalSources returns the budget's requests in flight and its shelves. Each has
// made its first read, so that merging many budgets does not wait for each in turn.
func (l *lane) journalSources(ctx context.Context, since budget.Micros, before position) ([]source, error) {
	clock, err := l.sync()
	if err != nil {
		return nil, err
	}
	since = max(since, clock.Wall-l.store.retain())
	var pending []placedEntry
	last := before.serial
	if before.pending {
		var open []reservation
		if open, last, err = l.inFlightAnywhere(ctx); err != nil {
			return nil, err
		}
		for _, res := range open {
			if res.request.At >= since {
				pending = append(pending, placedEntry{Position: res.position(), Entry: res.request.Entry(budget.Settlement{Outcome: budget.Pending}, nil)})
			}
		}
	}
	sources := make([]source, budget.Shelves, budget.Shelves+1)
	err = concurrently(l.keys.shelves[:], func(i int, stream string) error {
		read := l.shelf(ctx, stream, since, formatTime(last))
		first, err := read()
		used := false
		sources[i] = func() ([]placedEntry, error) {
			if used {
				return read()
			}
			used = true
			return first, err
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
	return append(sources, func() ([]placedEntry, error) { return pending, io.EOF }), err
}

// flightsScript returns the clock and the given hashes of flights, as of one moment.
var flightsScript = valkey.NewLuaScript(`#!lua flags=no-writes
local out = {redis.call('HGET', KEYS[1], 'time') or ''}
for i = 2, #KEYS do out[i] = redis.call('HGETALL', KEYS[i]) end
return out`)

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

// shelf reads a stream backwards from the chunk with the id end.
func (l *lane) shelf(ctx context.Context, stream string, since budget.Micros, end string) source {
	count := int64(16)
	return func() (entries []placedEntry, _ error) {
		chunks, err := ask(ctx, l.store, func(ctx context.Context, c valkey.Client) ([]valkey.XRangeEntry, error) {
			return c.Do(ctx, c.B().Xrevrange().Key(stream).End(end).Start("-").Count(count).Build()).AsXRange()
		})
		if err != nil {
			return nil, err
		}
		over := int64(len(chunks)) < count
		count = min(2*count, 256)
		for _, chunk := range chunks {
			if end = "(" + chunk.ID; parseTime(chunk.FieldValues["at"]) < since {
				over = true // no entry is later than its chunk
				break
			}
			entries = append(entries, l.readChunk(chunk)...)
		}
		entries = slices.DeleteFunc(entries, func(e placedEntry) bool { return e.Entry.At < since })
		if err := l.applyConfirmations(ctx, entries); err != nil || !over {
			return entries, err
		}
		return entries, io.EOF
	}
}

// readChunk returns the entries of a chunk, as far as they can be read.
func (l *lane) readChunk(chunk valkey.XRangeEntry) (entries []placedEntry) {
	serial, _, _ := strings.Cut(chunk.ID, "-")
	for d := (budget.Decoder{Data: []byte(chunk.FieldValues["entries"])}); len(d.Data) > 0; {
		e := placedEntry{Position: position{serial: parseTime(serial), budget: l.name, number: d.Int()}, Entry: d.Entry()}
		if d.Err != nil {
			l.store.log().Warn("some journal entries are damaged, and are left out", zap.String("budget", l.name), zap.String("chunk", chunk.ID))
			break
		}
		if e.Entry.Outcome == budget.Refunded {
			e.Entry.Cost = 0 // format 1 has what was given back there
		}
		entries = append(entries, e)
	}
	return entries
}

// confirmation returns the name of the memo that confirms an entry, since a stream cannot be changed.
func (p position) confirmation() string {
	return fmt.Sprint(memoConfirmed, int64(p.serial), "-", p.number)
}

func (l *lane) applyConfirmations(ctx context.Context, entries []placedEntry) error {
	uncertain := map[string]*budget.Entry{}
	for i := range entries {
		if e := &entries[i]; e.Entry.Outcome == budget.Uncertain {
			uncertain[e.Position.confirmation()] = &e.Entry
		}
	}
	memos, err := l.store.fields(ctx, l.keys.memos, slices.Collect(maps.Keys(uncertain)))
	for name, memo := range memos {
		d := budget.Decoder{Data: []byte(memo[min(memoEndSize, len(memo)):])}
		uncertain[name].Confirm(uncertain[name], readDetails(&d))
	}
	return err
}

// Confirm implements budget.Store.
func (s *Store) Confirm(ctx context.Context, e *budget.Entry, details budget.Details) error {
	l, err := s.lane(e.Budget)
	if err != nil {
		return err
	}
	if _, err := l.sync(); err != nil {
		return err
	}
	for read := l.shelf(ctx, l.keys.shelves[e.Shelf()], e.At, "+"); ; {
		entries, err := read()
		for _, found := range entries {
			if found.Entry.Confirm(e, nil) {
				var memo budget.Encoder
				writeDetails(&memo, details)
				_, err := l.swapMemo(found.Position.confirmation(), "", string(memo), s.retain()+budget.Micros(grace.Microseconds()))
				return err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
