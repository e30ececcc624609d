// Package body holds request bodies in memory, within one bound for all of them.
package body

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// DefaultMax is the bound of a Pool unless one is configured.
const DefaultMax = 256 << 20

// large is the size above which a body gives way to smaller ones.
const large = 64 << 10

// Pool accounts for the memory of held bodies. Beside any one large body, the
// others get only half of it, because the garbage collector lets the process
// grow to twice what is in use.
//
// When it is full, bodies that have been sent already are dropped first. Then the
// largest ones that are still arriving are cut off, for the sake of smaller ones.
type Pool struct {
	max atomic.Int64

	mu          sync.Mutex
	used, inBig int64
	big         map[*Body]struct{}
}

// NewPool returns a pool with the bound DefaultMax.
func NewPool() *Pool {
	p := &Pool{big: map[*Body]struct{}{}}
	p.SetMax(DefaultMax)
	return p
}

// SetMax changes the bound, for the bodies that grow from now on.
func (p *Pool) SetMax(size int64) { p.max.Store(size) }

// resize changes what b is accounted for, and reports whether there was room.
func (p *Pool) resize(b *Body, size int64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.forget(b)
	bound := p.max.Load()
	for size > 0 && (p.used+size > bound || size > large && p.inBig > bound/2) {
		victim := p.victim(size)
		if victim == nil || size > bound {
			return false
		}
		p.forget(victim)
		victim.evict()
	}
	if b.accounted, p.used = size, p.used+size; size > large {
		p.big[b], p.inBig = struct{}{}, p.inBig+size
	}
	return true
}

func (p *Pool) forget(b *Body) {
	if p.used -= b.accounted; b.accounted > large {
		p.inBig -= b.accounted
		delete(p.big, b)
	}
	b.accounted = 0
}

// victim returns the body that should give way to one of that size, or nil.
func (p *Pool) victim(size int64) (largest *Body) {
	for b := range p.big {
		switch b.state.Load() {
		case sent:
			return b
		case arriving:
			if b.accounted > size && (largest == nil || b.accounted > largest.accounted) {
				largest = b
			}
		}
	}
	return largest
}

// spareBuffers holds large buffers by the binary logarithm of their size.
// Allocating one for each request would set the pace of garbage collection.
var spareBuffers [64]sync.Pool

// capacityFor returns the size of the buffer that newBuffer gives for so many bytes.
func capacityFor(size, most int64) int64 {
	if rounded := int64(1) << bits.Len64(uint64(size-1)); size > firstSize && rounded <= most {
		return rounded
	}
	return size
}

func newBuffer(capacity int64) []byte {
	if class, reused := classOf(capacity); reused {
		if buffer, ok := spareBuffers[class].Get().(*[]byte); ok {
			return (*buffer)[:0]
		}
	}
	return make([]byte, 0, capacity)
}

func recycle(buffer []byte) {
	if class, reused := classOf(int64(cap(buffer))); reused {
		spareBuffers[class].Put(new(buffer))
	}
}

func classOf(capacity int64) (class int, reused bool) {
	return bits.Len64(uint64(capacity)), capacity >= firstSize && capacity&(capacity-1) == 0
}
