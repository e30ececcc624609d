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

var native = binary.NativeEndian

type pageWalk struct {
	file     *os.File
	pageSize uint64
	seen     []bool // by page id
}

// latestMeta returns the meta page in force, if both are sound.
func latestMeta(file *os.File) (latest []byte, err error) {
	var pageSize int64
	for id := range int64(2) {
		meta := make([]byte, metaSize)
		_, err := file.ReadAt(meta, id*pageSize+pageHeader)
		sum := fnv.New64a()
		sum.Write(meta[:metaChecksum])
		if err != nil || sum.Sum64() != native.Uint64(meta[metaChecksum:]) {
			return nil, fmt.Errorf("%w: meta page %d cannot be read or fails its checksum", errDamaged, id)
		}
		pageSize = int64(native.Uint32(meta[metaPageSize:]))
		if latest == nil || native.Uint64(meta[metaTxID:]) > native.Uint64(latest[metaTxID:]) {
			latest = meta
		}
	}
	return latest, nil
}

// verifyPages reports whether a bbolt file is a well-formed tree.
func verifyPages(file *os.File) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	meta, err := latestMeta(file)
	if err != nil {
		return err
	}
	w := pageWalk{file: file, pageSize: uint64(native.Uint32(meta[metaPageSize:]))}
	if err := w.verify(meta, uint64(info.Size())); err != nil {
		return fmt.Errorf("%w: %w", errDamaged, err)
	}
	return nil
}

func (w *pageWalk) verify(meta []byte, fileSize uint64) error {
	pages := native.Uint64(meta[metaPages:])
	if w.pageSize < pageHeader || pages > fileSize/w.pageSize {
		return fmt.Errorf("it is cut short, at %d of %d bytes", fileSize, pages*w.pageSize)
	}
	w.seen = make([]bool, pages)
	_, err := w.tree(native.Uint64(meta[metaRoot:]), &bucketWalk{root: true}, 0)
	return err
}

// bucketWalk is the state of a walk through one bucket.
type bucketWalk struct {
	root    bool // it holds the other buckets, which hold none
	lastKey []byte
}

// tree checks the pages from id down, and returns their first key.
func (w *pageWalk) tree(id uint64, bucket *bucketWalk, depth int) (first []byte, err error) {
	page, ok := w.read(id)
	if !ok || depth > maxTreeDepth {
		return nil, fmt.Errorf("page %d is not where it should be", id)
	}
	first, err = w.page(page, bucket, depth)
	if errors.Is(err, errBadPage) {
		err = fmt.Errorf("page %d is malformed", id)
	}
	return first, err
}

func (w *pageWalk) read(id uint64) (page []byte, ok bool) {
	if id < 2 || id >= uint64(len(w.seen)) {
		return nil, false
	}
	page = make([]byte, pageHeader)
	if _, err := w.file.ReadAt(page, int64(id*w.pageSize)); err != nil || native.Uint64(page) != id {
		return nil, false
	}
	span := 1 + uint64(native.Uint32(page[12:]))
	for n := id; n < id+span; n++ {
		if n >= uint64(len(w.seen)) || w.seen[n] {
			return nil, false
		}
		w.seen[n] = true
	}
	page = make([]byte, span*w.pageSize)
	_, err := w.file.ReadAt(page, int64(id*w.pageSize))
	return page, err == nil
}

var errBadPage = errors.New("a page is malformed")

func (w *pageWalk) page(page []byte, bucket *bucketWalk, depth int) (first []byte, err error) {
	if len(page) < pageHeader {
		return nil, errBadPage
	}
	kind, count := native.Uint16(page[8:]), int(native.Uint16(page[10:]))
	if kind != branchPage && kind != leafPage || pageHeader+count*elementSize > len(page) ||
		count == 0 && (depth > 0 || kind == branchPage) {
		return nil, errBadPage
	}
	for i := range count {
		element := page[pageHeader+i*elementSize:]
		var key []byte
		if kind == branchPage {
			key, err = w.branchElement(element, bucket, depth)
		} else {
			key, err = w.leafElement(element, bucket)
		}
		if err != nil {
			return nil, err
		}
		if i == 0 {
			first = key
		}
	}
	return first, nil
}

// branchElement checks an element of position, key size and child page.
func (w *pageWalk) branchElement(element []byte, bucket *bucketWalk, depth int) ([]byte, error) {
	start := uint64(native.Uint32(element))
	end := start + uint64(native.Uint32(element[4:]))
	if end > uint64(len(element)) {
		return nil, errBadPage
	}
	first, err := w.tree(native.Uint64(element[8:]), bucket, depth+1)
	if err == nil && !bytes.Equal(first, element[start:end]) {
		err = errBadPage
	}
	return first, err
}

// leafElement checks an element of flags, position, key size and value size.
func (w *pageWalk) leafElement(element []byte, bucket *bucketWalk) ([]byte, error) {
	flags, start := native.Uint32(element), uint64(native.Uint32(element[4:]))
	middle := start + uint64(native.Uint32(element[8:]))
	end := middle + uint64(native.Uint32(element[12:]))
	if end > uint64(len(element)) || flags > 1 || (flags == 1) != bucket.root {
		return nil, errBadPage
	}
	key, value := element[start:middle], element[middle:end]
	if bytes.Compare(key, bucket.lastKey) <= 0 || bucket.root && len(value) < bucketSize {
		return nil, errBadPage
	}
	bucket.lastKey = key
	var err error
	switch {
	case !bucket.root:
	case native.Uint64(value) != 0:
		_, err = w.tree(native.Uint64(value), &bucketWalk{}, 0)
	default: // a small bucket is kept inline
		_, err = w.page(value[bucketSize:], &bucketWalk{}, 0)
	}
	return key, err
}
