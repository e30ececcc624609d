package body

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"sync/atomic"
)

// ErrNoRoom says that the pool is full, or that the body has given way to others.
var ErrNoRoom = errors.New("there is no memory left for the body")

// firstSize is the most that is allocated on the strength of an announced length.
const firstSize = 16 << 10

// The states of a Body, as far as the pool cares.
const (
	arriving int32 = iota
	held
	// sent is held, read to its end and not pinned: only a retry would need it.
	sent
)

// Body is a request body whose start is in memory. Read gives all of it once: the
// start, and then the rest from where it came.
type Body struct {
	pool      *Pool
	accounted int64 // guarded by pool.mu
	state     atomic.Int32
	pins      atomic.Int32
	first     Reader

	// mu guards what follows, because a transport may read after its handler has returned.
	mu     sync.Mutex
	source Interrupter // nil once the start has arrived
	data   []byte
	// replaced, if set, is sent in place of data.
	replaced *[][]byte
	gone     bool

	probe [1]byte
	// rest is nil if the body is whole.
	rest io.Reader
}

// Interrupter can make a read that is waiting fail soon.
type Interrupter interface{ Interrupt() }

// Hold reads src until it ends, fails or goes past limit. Announced is its length,
// or negative if that is not known. The source is interrupted if the body has to
// give way.
//
// Whatever the error, the Body gives what src would have given, unless it is
// ErrNoRoom for having given way. The Body must be released.
func (p *Pool) Hold(src io.Reader, announced, limit int64, source Interrupter) (*Body, error) {
	b := &Body{pool: p, source: source}
	b.first.body = b
	data, extra, err := b.fill(src, announced, limit)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.state.Store(held)
	if b.source = nil; b.gone {
		recycle(data)
		return b, ErrNoRoom
	}
	ended := errors.Is(err, io.EOF)
	if b.data = data; !ended || len(extra) > 0 {
		b.rest = io.MultiReader(bytes.NewReader(extra), src)
	}
	if ended {
		return b, nil
	}
	return b, err
}

// fill returns what it has read: data, and perhaps one byte that did not fit.
// Memory follows what arrives, and not the length that was announced.
func (b *Body) fill(src io.Reader, announced, limit int64) (data, extra []byte, err error) {
	for err == nil {
		var n int
		if end := int(min(int64(cap(data)), limit)); len(data) < end {
			n, err = src.Read(data[len(data):end])
			data = data[:len(data)+n]
			continue
		}
		if data != nil { // it is full, and only another read tells whether there is more
			if n, err = src.Read(b.probe[:]); n == 0 {
				continue
			}
		}
		size := int64(len(data))
		if size >= limit {
			return data, b.probe[:n], err
		}
		wanted := max(8*size, firstSize)
		if announced > size {
			wanted = min(wanted, announced)
		} else if size == 0 {
			wanted = 1 << 10
		}
		capacity := capacityFor(min(wanted, limit), min(2*limit, b.pool.max.Load()))
		if !b.pool.resize(b, capacity) {
			return data, b.probe[:n], ErrNoRoom
		}
		grown := append(append(newBuffer(capacity), data...), b.probe[:n]...)
		recycle(data)
		data = grown
	}
	return data, nil, err
}

// evict makes the body give way. The pool has stopped counting it.
func (b *Body) evict() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.source != nil {
		b.source.Interrupt()
	} else if b.state.Load() != sent {
		return // it has just arrived, and may be in use
	}
	b.dropLocked()
}

func (b *Body) dropLocked() {
	if b.pins.Load() == 0 {
		recycle(b.data)
	}
	b.data, b.replaced, b.gone = nil, nil, true
}

// Release gives the memory back. What has not been read of the start by then is lost.
func (b *Body) Release() {
	b.mu.Lock()
	b.state.Store(held)
	b.dropLocked()
	b.mu.Unlock()
	b.pool.resize(b, 0)
}

// Whole reports whether all of the body is held.
func (b *Body) Whole() bool { return b.rest == nil }

// Pin returns a whole body as it is sent, and keeps those bytes valid until Unpin.
// It returns false if they are gone.
func (b *Body) Pin() ([]byte, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.pins.Add(1)
	if b.state.Store(held); b.replaced != nil {
		return bytes.Join(*b.replaced, nil), true
	}
	return b.data, !b.gone
}

// Unpin undoes one Pin.
func (b *Body) Unpin() { b.pins.Add(-1) }

// Replace makes a whole body that has not been read give these pieces instead,
// which may be parts of it.
func (b *Body) Replace(pieces [][]byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.replaced = &pieces
}

// piecesLocked returns what is sent. Room spares it an allocation.
func (b *Body) piecesLocked(room *[1][]byte) [][]byte {
	if b.replaced != nil {
		return *b.replaced
	}
	room[0] = b.data
	return room[:]
}

// Len returns the length of what is held.
func (b *Body) Len() (n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, piece := range b.piecesLocked(new([1][]byte)) {
		n += int64(len(piece))
	}
	return n
}

// Reader returns the body's first reader.
func (b *Body) Reader() *Reader { return &b.first }

// Again returns a new reader of a whole body.
func (b *Body) Again() (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.gone || !b.Whole() {
		return nil, ErrNoRoom
	}
	b.state.Store(held)
	return &Reader{body: b}, nil
}

// Send is Again for a transport. Go's writes a body that it knows to be in memory
// together with the head, which for a small one halves the writes.
func (b *Body) Send() (io.ReadCloser, error) {
	b.mu.Lock()
	small, data := !b.gone && b.Whole() && cap(b.data) < firstSize, b.data // a larger buffer is used again
	if small && b.replaced != nil {
		data = bytes.Join(*b.replaced, nil)
	}
	if b.mu.Unlock(); small {
		return io.NopCloser(bytes.NewReader(data)), nil
	}
	return b.Again()
}

// Reader reads a Body from its start.
type Reader struct {
	body          *Body
	piece, offset int
	pastStart     bool
}

// Body returns what the reader reads.
func (r *Reader) Body() *Body { return r.body }

func (r *Reader) Read(p []byte) (int, error) {
	b := r.body
	if !r.pastStart {
		n, err := r.readStart(p)
		if r.pastStart && !b.Whole() {
			b.Release() // a long upload must not hold memory all the while
		}
		if n > 0 || err != nil || !r.pastStart {
			return n, err
		}
	}
	if b.Whole() {
		return 0, io.EOF
	}
	return b.rest.Read(p)
}

func (r *Reader) readStart(p []byte) (n int, err error) {
	b := r.body
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.gone {
		return 0, ErrNoRoom
	}
	for pieces := b.piecesLocked(new([1][]byte)); r.piece < len(pieces); r.piece, r.offset = r.piece+1, 0 {
		copied := copy(p[n:], pieces[r.piece][r.offset:])
		if n, r.offset = n+copied, r.offset+copied; r.offset < len(pieces[r.piece]) {
			return n, nil
		}
	}
	if r.pastStart = true; b.pins.Load() == 0 {
		b.state.Store(sent)
	}
	return n, nil
}

// Close does nothing: the server closes the body that it made.
func (*Reader) Close() error { return nil }
