package boltstore

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
)

// bbolt trusts its pages. A bad one can crash the process from a goroutine that
// nobody can guard, in its own Check too, and a bad meta page silently undoes
// the last commit. So the pages are walked here first, with plain reads.

// The layout of a bbolt file, version 2.
const (
	pageHeader  = 16 // id uint64, flags uint16, count uint16, overflow uint32
	elementSize = 16
	bucketSize  = 16 // root page uint64, sequence uint64
	branchPage  = 0x01
	leafPage    = 0x02

	metaPageSize = 8 // offsets within a meta page, after its header
	metaRoot     = 16
	metaPages    = 40
	metaTxID     = 48
	metaChecksum = 56
	metaSize     = 64

	maxTreeDepth = 32
)

var errMetaPage = errors.New("a meta page cannot be read or fails its checksum")

var native = binary.NativeEndian

// metaPage is one of the two pages that commits take turns to write.
type metaPage struct {
	sound                       bool
	pageSize, root, pages, txID uint64
}

// readMetaPages returns the meta page in force, which is sound unless neither is, and the other.
func readMetaPages(file *os.File) (latest, other metaPage) {
	read := func(offset uint64) metaPage {
		meta := make([]byte, metaSize)
		_, err := file.ReadAt(meta, int64(offset)+pageHeader)
		sum := fnv.New64a()
		sum.Write(meta[:metaChecksum])
		m := metaPage{
			pageSize: uint64(native.Uint32(meta[metaPageSize:])),
			root:     native.Uint64(meta[metaRoot:]), pages: native.Uint64(meta[metaPages:]), txID: native.Uint64(meta[metaTxID:]),
		}
		if m.sound = err == nil && sum.Sum64() == native.Uint64(meta[metaChecksum:]) && m.pageSize >= pageHeader+metaSize; !m.sound {
			m.pageSize = uint64(os.Getpagesize())
		}
		return m
	}
	first := read(0)
	second := read(first.pageSize)
	if second.sound && (!first.sound || second.txID > first.txID) {
		return second, first
	}
	return first, second
}

// pageWalk reads a bbolt file that may be damaged in any way.
type pageWalk struct {
	file           *os.File
	size, pageSize uint64
	seen           []bool // by page id
	// found is given each record, and the place of its value in the file.
	found func(bucket string, key, value []byte, offset uint64)
	// fault is told of each part that is not as bbolt left it. The tree's root has the bucket "".
	fault func(bucket string, err error)
	// sequences has the sequence of each bucket that was found.
	sequences map[string]uint64
}

// bucketWalk is the state of a walk through one bucket.
type bucketWalk struct {
	name    string
	root    bool // it holds the other buckets, which hold none
	lastKey []byte
}

// walk visits all that can be reached from a meta page.
func (w *pageWalk) walk(meta metaPage) {
	w.seen = make([]bool, min(meta.pages, w.size/w.pageSize))
	w.tree(meta.root, &bucketWalk{root: true}, 0)
}

// tree visits the pages from id down, and returns their first key.
func (w *pageWalk) tree(id uint64, bucket *bucketWalk, depth int) (first []byte) {
	page, ok := w.readPage(id)
	if !ok || depth > maxTreeDepth {
		w.fault(bucket.name, fmt.Errorf("page %d is not where it should be", id))
		return nil
	}
	return w.page(page, id*w.pageSize, bucket, depth)
}

func (w *pageWalk) readPage(id uint64) (page []byte, ok bool) {
	if id < 2 || id >= uint64(len(w.seen)) {
		return nil, false
	}
	if page = w.read(id*w.pageSize, w.pageSize); page == nil || native.Uint64(page) != id {
		return nil, false
	}
	span := 1 + uint64(native.Uint32(page[12:]))
	for n := id; n < id+span; n++ {
		if n >= uint64(len(w.seen)) || w.seen[n] {
			return nil, false
		}
		w.seen[n] = true
	}
	if span > 1 {
		page = w.read(id*w.pageSize, span*w.pageSize)
	}
	return page, page != nil
}

// read returns part of the file, or nil if it cannot.
func (w *pageWalk) read(offset, size uint64) []byte {
	if offset+size > w.size {
		return nil
	}
	data := make([]byte, size)
	if _, err := w.file.ReadAt(data, int64(offset)); err != nil {
		return nil
	}
	return data
}

func (w *pageWalk) page(page []byte, offset uint64, bucket *bucketWalk, depth int) (first []byte) {
	malformed := func() { w.fault(bucket.name, fmt.Errorf("page %d is malformed", offset/w.pageSize)) }
	if len(page) < pageHeader {
		malformed()
		return nil
	}
	kind, count := native.Uint16(page[8:]), int(native.Uint16(page[10:]))
	if kind != branchPage && kind != leafPage || pageHeader+count*elementSize > len(page) ||
		count == 0 && (depth > 0 || kind == branchPage) {
		malformed()
		return nil
	}
	for i := range count {
		at := pageHeader + i*elementSize
		var key []byte
		var ok bool
		if kind == branchPage {
			key, ok = w.branchElement(page[at:], bucket, depth)
		} else {
			key, ok = w.leafElement(page[at:], offset+uint64(at), bucket)
		}
		if !ok {
			malformed()
		}
		if i == 0 {
			first = key
		}
	}
	return first
}

// branchElement visits an element of position, key size and child page.
func (w *pageWalk) branchElement(element []byte, bucket *bucketWalk, depth int) (key []byte, ok bool) {
	start := uint64(native.Uint32(element))
	end := start + uint64(native.Uint32(element[4:]))
	first := w.tree(native.Uint64(element[8:]), bucket, depth+1)
	return first, end <= uint64(len(element)) && bytes.Equal(first, element[start:end])
}

// leafBounds reads an element of a leaf. Its key is from start to middle, and its
// value from there to end, all counted from the element.
func leafBounds(element []byte) (flags uint32, start, middle, end uint64) {
	start = uint64(native.Uint32(element[4:]))
	middle = start + uint64(native.Uint32(element[8:]))
	return native.Uint32(element), start, middle, middle + uint64(native.Uint32(element[12:]))
}

func (w *pageWalk) leafElement(element []byte, offset uint64, bucket *bucketWalk) (key []byte, ok bool) {
	flags, start, middle, end := leafBounds(element)
	if end > uint64(len(element)) || bucket.root && end-middle < bucketSize {
		return nil, false
	}
	key, value := element[start:middle], element[middle:end]
	ok = int64(flags) == bit(bucket.root) && bytes.Compare(key, bucket.lastKey) > 0
	if bucket.lastKey = key; !bucket.root {
		w.found(bucket.name, key, value, offset+middle)
		return key, ok
	}
	inner := &bucketWalk{name: string(key)}
	w.sequences[inner.name] = native.Uint64(value[8:])
	if root := native.Uint64(value); root != 0 {
		w.tree(root, inner, 0)
	} else { // a small bucket is kept inline
		w.page(value[bucketSize:], offset+middle+bucketSize, inner, 0)
	}
	return key, ok
}

// search reads every page as if it were a leaf, whatever its header says and
// whether or not the tree leads to it. It passes on the records whose key is
// wanted, among them earlier copies in pages that are free.
func (w *pageWalk) search(wanted func(key []byte) bool, found func(key, value []byte, offset uint64)) {
	const longestKey = 4096
	var leaf func(page []byte, offset uint64, inline bool)
	leaf = func(page []byte, offset uint64, inline bool) {
		for at := uint64(pageHeader); at+elementSize <= uint64(len(page)); at += elementSize {
			flags, start, middle, end := leafBounds(page[at:])
			if flags > 1 || start == middle || middle-start > longestKey {
				continue
			}
			base := offset + at
			if flags == 1 && !inline && end-middle > bucketSize && end-middle < w.pageSize {
				leaf(w.read(base+middle+bucketSize, end-middle-bucketSize), base+middle+bucketSize, true)
			}
			if key := w.read(base+start, middle-start); wanted(key) {
				found(key, w.read(base+middle, end-middle), base+middle)
			}
		}
	}
	for offset := 2 * w.pageSize; offset < w.size; offset += w.pageSize {
		leaf(w.read(offset, min(w.pageSize, w.size-offset)), offset, false)
	}
}
