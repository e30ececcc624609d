package boltstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// The journal has two shelves, so that charges that were given back can be
// dropped first. Each is a bucket of chunks, keyed by the number of their first
// entry, whose sequence is the number of entries on the shelf.
const (
	shelfMain = iota
	shelfRefunds
)

var shelves = [...][]byte{shelfMain: []byte("journal"), shelfRefunds: []byte("refunds")}

const (
	chunkBytes = 16 << 10
	// maxBacklog is how many chunks may wait before requests wait with them.
	maxBacklog = 256
	// maxAgedPerCommit bounds the time that a commit spends on deleting.
	maxAgedPerCommit = 512
)

// chunk is some consecutive entries of one shelf, each after its number.
type chunk struct {
	first, count int64
	latest       budget.Micros // the latest time of any entry
	running      budget.Micros // when the chunk was written
	entries      budget.Encoder
}

// journalTail is the entries that have not been handed to a commit yet.
type journalTail struct {
	next   int64
	chunks [len(shelves)][]chunk
}

func (j *journalTail) backlog() int { return len(j.chunks[shelfMain]) + len(j.chunks[shelfRefunds]) }

func (j *journalTail) backlogged() bool { return j.backlog() > maxBacklog }

func (j *journalTail) take() (chunks [len(shelves)][]chunk) {
	chunks, j.chunks = j.chunks, chunks
	return chunks
}

func (s *Store) recordLocked(entry *budget.Entry) {
	j := &s.journal
	shelf := &j.chunks[shelfMain]
	if entry.Outcome == budget.Refunded {
		shelf = &j.chunks[shelfRefunds]
	}
	if n := len(*shelf); n == 0 {
		*shelf = append(*shelf, chunk{first: j.next, entries: make([]byte, 0, chunkBytes/8)})
	} else if len((*shelf)[n-1].entries) > chunkBytes-chunkBytes/16 {
		*shelf = append(*shelf, chunk{first: j.next, entries: make([]byte, 0, chunkBytes)})
		if j.backlog() > maxBacklog/4 {
			s.hurryLocked()
		}
	}
	c := &(*shelf)[len(*shelf)-1]
	c.entries.Int(j.next - c.first)
	c.entries.Entry(entry)
	c.count, c.latest = c.count+1, max(c.latest, entry.At)
	j.next++
	s.dirty = true
}

func decodeChunk(key, value []byte) (chunk, error) {
	d := budget.Decoder{Data: unsealed(value)}
	c := chunk{first: numberOf(key), count: d.Int(), latest: budget.Micros(d.Int()), running: budget.Micros(d.Int())}
	c.entries = d.Data
	return c, d.Err
}

// writeJournal appends a segment's chunks, and drops what is past the cap or
// too old. It reports whether more is left to drop.
func writeJournal(tx *bbolt.Tx, seg *segment) (more bool, err error) {
	var buckets [len(shelves)]*bbolt.Bucket
	var counts [len(shelves)]int64
	for shelf, name := range shelves {
		b := tx.Bucket(name)
		b.FillPercent = 1
		buckets[shelf], counts[shelf] = b, int64(b.Sequence())
		for _, c := range seg.journal[shelf] {
			var head budget.Encoder
			ints(&head, c.count, int64(c.latest), int64(seg.at.Running))
			if err := putSealed(b, keyOf(c.first), head, c.entries); err != nil {
				return false, err
			}
			counts[shelf] += c.count
		}
	}
	aged := 0
	for _, shelf := range [...]int{shelfRefunds, shelfMain} {
		b := buckets[shelf]
		var doomed []int64
		cursor := b.Cursor()
		for key, value := cursor.First(); key != nil; key, value = cursor.Next() {
			c, err := decodeChunk(key, value)
			if err != nil {
				return false, err
			}
			if counts[shelfMain]+counts[shelfRefunds] <= budget.JournalCap {
				if aged == maxAgedPerCommit || !outlived(budget.Instant{Wall: c.latest, Running: c.running}, seg.retain, seg.at) {
					break
				}
				aged++
			}
			doomed, counts[shelf] = append(doomed, c.first), counts[shelf]-c.count
		}
		for _, first := range doomed {
			if err := b.Delete(keyOf(first)); err != nil {
				return false, err
			}
		}
		if uint64(counts[shelf]) != b.Sequence() {
			if err := b.SetSequence(uint64(counts[shelf])); err != nil {
				return false, err
			}
		}
	}
	return aged == maxAgedPerCommit, nil
}

// checkJournal makes sure that every entry is there, and is as it was written.
func checkJournal(tx *bbolt.Tx) error {
	for _, name := range shelves {
		b := tx.Bucket(name)
		if b == nil {
			return errors.New("the journal is missing")
		}
		var count int64
		if err := b.ForEach(func(key, value []byte) error {
			if err := checkSeal(key, value); err != nil {
				return err
			}
			c, err := decodeChunk(key, value)
			count += c.count
			return err
		}); err != nil {
			return err
		}
		if uint64(count) != b.Sequence() {
			return fmt.Errorf("the journal has %d of its %d entries", count, b.Sequence())
		}
	}
	return nil
}

// Journal implements budget.Store. A cursor is the number of the last entry
// returned, or "p" and the id of the last request in flight.
func (s *Store) Journal(_ context.Context, q budget.JournalQuery) (entries []budget.Entry, next string, err error) {
	pendingBefore, before, err := parseCursor(q.After)
	if err != nil {
		return nil, "", err
	}
	now, err := s.lock()
	if err != nil {
		return nil, "", err
	}
	q.Since, before = max(q.Since, now.Wall-s.retain), min(before, s.journal.next)
	for res := s.newest; res != nil && len(entries) < q.Count; res = res.older {
		if r := res.request; res.id < pendingBefore && r.At >= q.Since && (q.Budget == "" || q.Budget == r.Budget) {
			entries = append(entries, r.Entry(budget.Settlement{Outcome: budget.Pending}, nil))
			next = "p" + strconv.FormatInt(res.id, 10)
		}
	}
	s.mu.Unlock()
	if err := s.flush(); err != nil {
		return nil, "", err
	}
	err = s.file.view(func(tx *bbolt.Tx) error {
		main, refunds := readShelf(tx, shelfMain, q, before), readShelf(tx, shelfRefunds, q, before)
		for {
			from := main
			if refunds.peek() > main.peek() {
				from = refunds
			}
			if from.peek() < 0 {
				next = ""
			}
			if from.peek() < 0 || len(entries) >= q.Count {
				return errors.Join(main.err, refunds.err)
			}
			next = strconv.FormatInt(from.peek(), 10)
			entries = append(entries, from.pop())
		}
	})
	return entries, next, err
}

func parseCursor(cursor string) (pendingBefore, before int64, err error) {
	pendingBefore, before = math.MaxInt64, math.MaxInt64
	switch {
	case cursor == "":
	case cursor[0] == 'p':
		pendingBefore, err = strconv.ParseInt(cursor[1:], 10, 64)
	default:
		pendingBefore = 0
		before, err = strconv.ParseInt(cursor, 10, 64)
	}
	if err != nil || before < 0 {
		return 0, 0, budget.ErrBadCursor
	}
	return pendingBefore, before, nil
}

// shelfReader yields the entries of one shelf that match a query, the last first.
type shelfReader struct {
	query      budget.JournalQuery
	before     int64
	cursor     *bbolt.Cursor
	key, value []byte
	matches    []match // in the chunk that was read last
	err        error
}

type match struct {
	number int64
	entry  []byte
}

func readShelf(tx *bbolt.Tx, shelf int, q budget.JournalQuery, before int64) *shelfReader {
	r := &shelfReader{query: q, before: before, cursor: tx.Bucket(shelves[shelf]).Cursor()}
	if r.key, r.value = r.cursor.Seek(keyOf(before)); r.key == nil {
		r.key, r.value = r.cursor.Last()
	}
	return r
}

// peek returns the number of the next entry, or -1 at the end.
func (r *shelfReader) peek() int64 {
	for ; len(r.matches) == 0; r.key, r.value = r.cursor.Prev() {
		if r.key == nil || r.err != nil {
			return -1
		}
		var c chunk
		c, r.err = decodeChunk(r.key, r.value)
		if c.latest < r.query.Since || !bytes.Contains(c.entries, []byte(r.query.Budget)) {
			continue
		}
		d := budget.Decoder{Data: c.entries}
		for len(d.Data) > 0 {
			m := match{number: c.first + d.Int(), entry: d.Data}
			at, name := d.SkipEntry()
			if m.number < r.before && at >= r.query.Since && (r.query.Budget == "" || r.query.Budget == string(name)) {
				r.matches = append(r.matches, m)
			}
		}
		r.err = errors.Join(r.err, d.Err)
	}
	return r.matches[len(r.matches)-1].number
}

func (r *shelfReader) pop() budget.Entry {
	last := len(r.matches) - 1
	d := budget.Decoder{Data: r.matches[last].entry}
	r.matches = slices.Delete(r.matches, last, last+1)
	return d.Entry()
}
