package boltstore

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// chunk is some entries of one shelf of a budget's journal. Its key is the
// budget, the shelf and the number of its first entry.
type chunk struct {
	budget       string
	shelf        budget.Shelf
	first, count int64
	latest       budget.Micros  // the latest time of any entry
	running      budget.Micros  // when the chunk was written
	entries      budget.Encoder // each after its number, less first
}

func (c *chunk) add(number int64, e *budget.Entry) {
	c.entries.Int(number - c.first)
	c.entries.Entry(e)
	c.count, c.latest = c.count+1, max(c.latest, e.At)
}

// all yields each entry with its number.
func (c *chunk) all(yield func(int64, budget.Entry) bool) {
	for d := (budget.Decoder{Data: c.entries}); len(d.Data) > 0; {
		if number, e := c.first+d.Int(), d.Entry(); d.Err != nil || !yield(number, e) {
			return
		}
	}
}

func (c *chunk) written() budget.Instant { return budget.Instant{Wall: c.latest, Running: c.running} }

func shelfPrefix(name string, shelf budget.Shelf) []byte {
	key := append(make(budget.Encoder, 0, len(name)+4+numberSize), keyStartChunk)
	key.Text(name)
	return append(key, byte(shelf))
}

func chunkKey(prefix []byte, first int64) []byte {
	return binary.BigEndian.AppendUint64(slices.Clip(prefix), uint64(first))
}

// shelfInKey is the reverse of shelfPrefix. It reports false unless key is a chunk's.
func shelfInKey(key []byte) (name []byte, shelf budget.Shelf, ok bool) {
	if len(key) == 0 || key[0] != keyStartChunk {
		return nil, 0, false
	}
	d := budget.Decoder{Data: key[1:]}
	if name = d.Bytes(); len(d.Data) != 1+numberSize || d.Data[0] >= byte(budget.Shelves) {
		return nil, 0, false
	}
	return name, budget.Shelf(d.Data[0]), true
}

// record returns the chunk as the file holds it.
func (c *chunk) record(values *sealer) (key, value []byte) {
	key = chunkKey(shelfPrefix(c.budget, c.shelf), c.first)
	head := make(budget.Encoder, 0, 3*binary.MaxVarintLen64)
	ints(&head, c.count, int64(c.latest), int64(c.running))
	return key, values.seal(key, head, c.entries)
}

// decodeChunk reads all of a chunk but its budget and shelf.
func decodeChunk(key, value []byte) chunk {
	d := budget.Decoder{Data: unsealed(value)}
	c := chunk{first: numberOf(key[max(0, len(key)-numberSize):]), count: d.Int(), latest: budget.Micros(d.Int()), running: budget.Micros(d.Int())}
	c.entries = d.Data
	return c
}

// shelvesOf returns the key prefixes of one budget's shelves, or with no name of all shelves.
func shelvesOf(journal *bbolt.Bucket, name string) (prefixes [][]byte) {
	if name != "" {
		for shelf := range budget.Shelves {
			prefixes = append(prefixes, shelfPrefix(name, shelf))
		}
		return prefixes
	}
	cursor := journal.Cursor()
	for key, _ := cursor.First(); len(key) > numberSize; {
		prefix := key[:len(key)-numberSize]
		if n := len(prefixes); n > 0 && bytes.Compare(prefix, prefixes[n-1]) <= 0 {
			break // only damage puts keys out of order
		}
		prefixes = append(prefixes, prefix)
		key, _ = cursor.Seek(chunkKey(prefix, math.MaxInt64))
	}
	return prefixes
}

// chunksBefore returns a function that steps back through the chunks of a shelf
// that start below a number. It returns a nil key at the end.
func chunksBefore(journal *bbolt.Bucket, prefix []byte, end int64) func() (key, value []byte) {
	cursor := journal.Cursor()
	step := cursor.Prev
	if key, _ := cursor.Seek(chunkKey(prefix, end)); key == nil {
		step = cursor.Last
	}
	return func() (key, value []byte) {
		key, value = step()
		if step = cursor.Prev; !bytes.HasPrefix(key, prefix) {
			return nil, nil
		}
		return key, value
	}
}

// journalSize is what the file holds of one budget's journal.
type journalSize struct {
	entries [budget.Shelves]int64
	// oldest is when the first chunk of each shelf was written, or zero if that is not known.
	oldest [budget.Shelves]budget.Instant
}

type journalSizes map[string]*journalSize

func (sizes journalSizes) add(name string, shelf budget.Shelf, entries int64) {
	if sizes[name] == nil {
		sizes[name] = new(journalSize)
	}
	sizes[name].entries[shelf] += entries
}

// writeJournal applies a segment to the journal, and drops what is past a cap or
// too old. It reports whether more is left to drop.
func (f *file) writeJournal(tx *bbolt.Tx, seg *segment) (more bool, err error) {
	journal := counted{tx.Bucket(bucketJournal)}
	journal.FillPercent = 1
	for _, c := range seg.chunks {
		c.running = seg.at.Running
		if err := journal.add(c.record(&f.values)); err != nil {
			return false, err
		}
		f.journal.add(c.budget, c.shelf, c.count)
	}
	for i := range seg.confirmations {
		if err := f.confirm(journal.Bucket, &seg.confirmations[i]); err != nil {
			return false, err
		}
	}
	var dropped [][]byte
	for name, size := range f.journal {
		for _, shelf := range [...]budget.Shelf{budget.ShelfRefunds, budget.ShelfCharges, budget.ShelfActions} {
			dropped = size.trim(journal.Bucket, name, shelf, seg, dropped)
		}
	}
	return len(dropped) >= maxDeletedPerCommit, journal.remove(dropped)
}

// trim appends the keys of the chunks that must leave a shelf to dropped, and counts them as gone.
func (size *journalSize) trim(journal *bbolt.Bucket, name string, shelf budget.Shelf, seg *segment, dropped [][]byte) [][]byte {
	due := func() bool {
		if full, over := budget.OverCap(size.entries); over && full == shelf {
			return true
		}
		return size.entries[shelf] > 0 && len(dropped) < maxDeletedPerCommit &&
			(size.oldest[shelf] == budget.Instant{} || outlived(size.oldest[shelf], seg.retain, seg.at))
	}
	if !due() {
		return dropped
	}
	prefix, cursor := shelfPrefix(name, shelf), journal.Cursor()
	for key, value := cursor.Seek(prefix); bytes.HasPrefix(key, prefix); key, value = cursor.Next() {
		if sealed(key, value) {
			c := decodeChunk(key, value)
			if size.oldest[shelf] = c.written(); !due() {
				return dropped
			}
			size.entries[shelf] -= c.count
		}
		dropped = append(dropped, key)
	}
	size.entries[shelf], size.oldest[shelf] = 0, budget.Instant{}
	return dropped
}

// confirm rewrites the chunk that holds an uncertain entry.
func (f *file) confirm(journal *bbolt.Bucket, asked *confirmation) error {
	shelf := asked.entry.Shelf()
	previous := chunksBefore(journal, shelfPrefix(asked.entry.Budget, shelf), math.MaxInt64)
	for key, value := previous(); key != nil; key, value = previous() {
		old := decodeChunk(key, value)
		if old.latest < asked.entry.At || !bytes.Contains(old.entries, []byte(budget.Uncertain)) || !sealed(key, value) {
			continue
		}
		c, found := chunk{budget: asked.entry.Budget, shelf: shelf, first: old.first, running: old.running}, false
		for number, e := range old.all {
			found = found || e.Confirm(&asked.entry, asked.details)
			c.add(number, &e)
		}
		if found {
			return journal.Put(c.record(&f.values))
		}
	}
	return nil
}
