package boltstore

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"math"
	"strconv"

	"go.etcd.io/bbolt"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	chunkBytes = 16 << 10
	// maxBacklog is how many chunks may wait before requests wait with them.
	maxBacklog = 256
	// maxSpareChunks is how many written chunks are kept for their buffers.
	maxSpareChunks = 32
)

// journalTail is the changes to the journal that have not been handed to a commit yet.
type journalTail struct {
	// next numbers the next entry. Those before written are in the file.
	next, written int64
	chunks, spare []*chunk
	confirmations []confirmation
}

// confirmation is a call of Confirm.
type confirmation struct {
	entry   budget.Entry
	details budget.Details
}

func (j *journalTail) backlogged() bool { return len(j.chunks) > maxBacklog }

func (s *Store) recordLocked(b *book, entry *budget.Entry) {
	j, shelf := &s.journal, entry.Shelf()
	c := b.filling[shelf]
	if c == nil || len(c.entries) > chunkBytes-chunkBytes/16 {
		if n := len(j.spare); n > 0 {
			c, j.spare = j.spare[n-1], j.spare[:n-1]
		} else {
			c = new(chunk)
		}
		*c = chunk{budget: b.name, shelf: shelf, first: j.next, entries: c.entries[:0]}
		if b.filling[shelf], j.chunks = c, append(j.chunks, c); len(j.chunks) > maxBacklog/4 {
			s.hurryLocked()
		}
	}
	c.add(j.next, entry)
	j.next++
	s.changed, s.dirty = max(s.changed+1, s.clock.last.Wall), true
}

// takeJournalLocked moves the journal's tail into a segment.
func (s *Store) takeJournalLocked(seg *segment) {
	j := &s.journal
	for _, c := range j.chunks {
		s.book(c.budget).filling[c.shelf] = nil
	}
	seg.chunks, j.chunks = j.chunks, seg.chunks[:0]
	seg.confirmations, j.confirmations = j.confirmations, nil
	seg.nextEntry = j.next
}

// wrote notes that a segment is on disk, and keeps its chunks for reuse.
func (j *journalTail) wrote(seg *segment) {
	j.written = seg.nextEntry
	j.spare = append(j.spare, seg.chunks[:min(len(seg.chunks), maxSpareChunks-len(j.spare))]...)
	clear(seg.chunks)
	seg.chunks = seg.chunks[:0]
}

// Record implements budget.Store.
func (s *Store) Record(_ context.Context, e *budget.Entry) error {
	return s.change(func(now budget.Instant) {
		e.At = cmp.Or(e.At, now.Wall)
		s.recordLocked(s.book(e.Budget), e)
	})
}

// Confirm implements budget.Store.
func (s *Store) Confirm(_ context.Context, e *budget.Entry, details budget.Details) error {
	return s.change(func(budget.Instant) {
		s.journal.confirmations = append(s.journal.confirmations, confirmation{*e, details})
	})
}

// An entry's position is its number. A request in flight has its id plus inFlight.
const inFlight = 1 << 62

type placed = budget.Placed[int64]

// Journal implements budget.Store. A cursor is a position.
func (s *Store) Journal(_ context.Context, q budget.JournalQuery) (entries []budget.Entry, next string, err error) {
	before := int64(math.MaxInt64)
	if q.After != "" {
		if before, err = strconv.ParseInt(q.After, 10, 64); err != nil || before < 0 {
			return nil, "", budget.ErrBadCursor
		}
	}
	now, err := s.lock()
	if err != nil {
		return nil, "", err
	}
	q.Since = max(q.Since, now.Wall-s.retain)
	var pending []placed
	for res := s.newest; res != nil && len(pending) <= q.Count && before > inFlight; res = res.older {
		if position := inFlight + res.id; position < before && (q.Budget == "" || q.Budget == res.book.name) {
			if e := res.request.Entry(budget.Settlement{Outcome: budget.Pending}, nil); q.Selects(&e) {
				pending = append(pending, placed{Position: position, Entry: e})
			}
		}
	}
	// Later entries are left out, since they may be of requests that were just listed as pending.
	end := min(before, s.journal.next)
	var commit *batch
	if s.journal.written < end {
		commit = s.awaitLocked()
	}
	s.mu.Unlock()
	if err := commit.wait(); err != nil {
		return nil, "", err
	}
	err = s.file.view(func(tx *bbolt.Tx) error {
		sources := []budget.JournalSource[int64]{func() ([]placed, error) { return pending, io.EOF }}
		journal := tx.Bucket(bucketJournal)
		for _, prefix := range shelvesOf(journal, q.Budget) {
			sources = append(sources, s.readShelf(journal, prefix, q, end))
		}
		page, last, err := budget.JournalPage(q, before, cmp.Compare[int64], sources)
		if entries = page; last != nil {
			next = strconv.FormatInt(*last, 10)
		}
		return err
	})
	return entries, next, err
}

// readShelf reads the entries of one shelf that have a number below end.
func (s *Store) readShelf(journal *bbolt.Bucket, prefix []byte, q budget.JournalQuery, end int64) budget.JournalSource[int64] {
	previous := chunksBefore(journal, prefix, end)
	return func() (entries []placed, _ error) {
		key, value := previous()
		if key == nil {
			return nil, io.EOF
		}
		c := decodeChunk(key, value)
		if c.latest < q.Since || !bytes.Contains(c.entries, []byte(q.Key)) || !bytes.Contains(c.entries, []byte(q.Limit)) || !s.sound(key, value) {
			return nil, nil
		}
		for number, e := range c.all {
			if number < end {
				entries = append(entries, placed{Position: number, Entry: e})
			}
		}
		return entries, nil
	}
}

// sound checks a record of the journal or the report, which may have been
// damaged since the file was opened.
func (s *Store) sound(key, value []byte) bool {
	ok := sealed(key, value)
	if !ok && !s.warnedOfDamage.Swap(true) {
		s.log().Warn("part of the journal or the report is damaged, and is left out; the counters are not affected", zap.String("file", s.file.path))
	}
	return ok
}
