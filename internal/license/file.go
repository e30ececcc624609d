package license

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// settleTime is longer than the tick of any file system's timestamps. Two writes
// within one tick can look alike, so a file is read once more after this time.
// A file that could not be used is tried again as often.
const settleTime = 2 * time.Second

// File is a licence file that may change while it is in use. It is safe for
// concurrent use.
type File struct {
	path   string
	tiers  []string
	report func(count int, err error)

	reading sync.Mutex
	current atomic.Pointer[reading]
}

// reading is the outcome of one look at the file.
type reading struct {
	set     Set         // the last good one
	err     error       // what is wrong with the file now
	info    os.FileInfo // nil if there is no file
	recheck time.Time   // zero if only a change calls for another look
}

// Open reads the file at path. Later, report is told of each change: how many
// licences are in force, and why the new content is not, if it is broken.
func Open(path string, tiers []string, report func(count int, err error)) (*File, error) {
	f := &File{path: path, tiers: tiers, report: report}
	first := f.read(time.Now())
	if first.err != nil {
		return nil, first.err
	}
	f.current.Store(first)
	return f, nil
}

// Current returns the last good content of the file, and what is wrong with the
// file now, if anything. It looks for a change at every call, so a revocation
// applies to the next request. While one caller reads a changed file, the others
// get what was there before.
func (f *File) Current(now time.Time) (Set, error) {
	last := f.current.Load()
	info, _ := os.Stat(f.path) // reading it will say why it is missing
	changed := !sameVersion(last.info, info)
	due := !last.recheck.IsZero() && !now.Before(last.recheck)
	if !changed && !due || !f.reading.TryLock() {
		return last.set, last.err
	}
	defer f.reading.Unlock()
	last = f.current.Load()
	next := f.read(now)
	if next.err != nil {
		next.set = last.set
	}
	f.current.Store(next)
	if !sameVersion(last.info, next.info) || (last.err == nil) != (next.err == nil) {
		f.report(len(next.set), next.err)
	}
	return next.set, next.err
}

func (f *File) read(now time.Time) *reading {
	r := new(reading)
	r.info, _ = os.Stat(f.path) // first, so that a write during the read shows as a change
	data, err := os.ReadFile(f.path)
	if err == nil {
		r.set, err = Parse(data, f.tiers)
	}
	if err != nil {
		r.err = fmt.Errorf("licence file %s: %w", f.path, err)
	}
	if err != nil || r.info == nil || now.Sub(r.info.ModTime()).Abs() < settleTime {
		r.recheck = now.Add(settleTime)
	}
	return r
}

func sameVersion(a, b os.FileInfo) bool {
	if a == nil || b == nil {
		return a == nil && b == nil
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}
