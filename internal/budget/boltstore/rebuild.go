package boltstore

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// A ledger is created, migrated and repaired in the same way: a new file is
// written under a temporary name, synced, and renamed. So whenever the process is
// killed, the ledger's path holds either the old file or the new one, whole.

const temporarySuffix = ".new-"

// builder writes a new ledger.
type builder struct {
	db boltFile
	// waiting holds the records of the next transaction.
	waiting []builtRecord
	bytes   int
	err     error
}

type builtRecord struct{ key, value []byte }

// build writes a ledger beside path, with the records that fill puts, and returns its name.
func build(path string, id identity, fill func(*builder) error) (name string, err error) {
	temp, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+temporarySuffix+"*")
	if err != nil {
		return "", err
	}
	defer func() {
		if err != nil {
			_ = os.Remove(temp.Name()) // the error that matters is the first
		}
	}()
	if err := temp.Close(); err != nil {
		return "", err
	}
	b := new(builder)
	if b.db, err = openBolt(temp.Name(), false); err != nil {
		return "", err
	}
	b.db.NoSync = true
	b.err = b.db.Update(func(tx *bbolt.Tx) error {
		for _, name := range [...][]byte{bucketMeta, bucketLog, bucketJournal, bucketDays} {
			if _, err := tx.CreateBucket(name); err != nil {
				return err
			}
		}
		return tx.Bucket(bucketMeta).Put(keyFormat, []byte(strconv.Itoa(Format)))
	})
	b.put(keyIdentity, id.encode())
	err = fill(b)
	b.flush()
	return temp.Name(), errors.Join(err, b.err, b.db.Sync(), b.db.Close())
}

// put adds a record. Segments must come in order.
func (b *builder) put(key, contents []byte) { b.putSealed(key, new(sealer).seal(key, contents)) }

func (b *builder) putSealed(key, value []byte) {
	const mostRecords, mostBytes = 2048, 8 << 20
	b.waiting, b.bytes = append(b.waiting, builtRecord{key, value}), b.bytes+len(value)
	if len(b.waiting) == mostRecords || b.bytes > mostBytes {
		b.flush()
	}
}

func (b *builder) flush() {
	if b.err == nil {
		b.err = b.db.Update(func(tx *bbolt.Tx) error {
			for _, r := range b.waiting {
				name := bucketOf(r.key)
				bucket := tx.Bucket(name)
				bucket.FillPercent = 1
				sequence := bucket.Sequence() + 1
				if string(name) == string(bucketLog) {
					sequence = uint64(numberOf(r.key))
				}
				if err := errors.Join(bucket.Put(r.key, r.value), bucket.SetSequence(sequence)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	b.waiting, b.bytes = b.waiting[:0], 0
}

// putLast ends the log with a segment of what r holds beside its counters and history.
func (b *builder) putLast(r *replay) {
	var settings, counters, history budget.Encoder
	encodeClock(&settings, r.clock, r.journal.next, r.changed)
	r.encodeSettings(&settings)
	counters.Int(r.firstSegment)
	history.Int(0)
	for a := range r.eachAccount {
		encodeTotals(&history, a)
	}
	b.put(countersKey(r.nextSegment), append(counters, settings...))
	b.put(historyKey(r.nextSegment), append(history, settings...))
}

// copyTo puts all that the survey found, in the current format. It brings r, the
// log's memory, up to date with the journal, and returns the number of entries.
func (sv *survey) copyTo(b *builder, r *replay) (entries int) {
	for number := sv.first; number <= sv.last; number++ {
		counters := budget.Encoder(sv.value(countersKey(number)))
		if counters == nil {
			counters.Int(sv.first)
		}
		b.put(countersKey(number), counters)
		b.put(historyKey(number), sv.history(number))
	}
	putChunk := func(key, value []byte) {
		c := decodeChunk(key, value)
		for number := range c.all {
			r.journal.next = max(r.journal.next, number+1)
		}
		entries += int(c.count)
		b.putSealed(key, value)
	}
	for _, record := range sv.records[len(sv.log()):] {
		switch key := []byte(record.key); key[0] {
		case keyStartChunk:
			putChunk(key, new(sealer).seal(key, sv.read(record)))
		case keyStartDay:
			b.put(key, sv.read(record))
		}
	}
	sv.migrateJournal(b, r, putChunk)
	return entries
}

// create makes an empty ledger.
func (f *file) create(now budget.Micros) error {
	if err := os.MkdirAll(filepath.Dir(f.path), 0o700); err != nil {
		return err
	}
	temp, err := build(f.path, newIdentity(now), func(*builder) error { return nil })
	if err != nil {
		return err
	}
	if err := install(temp, f.path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil // another process was quicker
}

// install renames a new ledger to a path that is free.
func install(temp, path string) error {
	defer os.Remove(temp)
	if _, err := os.Lstat(path); err == nil {
		return &fs.PathError{Op: "create", Path: path, Err: fs.ErrExist}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return rename(temp, path)
}

// rebuild replaces a file whose counters are whole, but which has an older format
// or other damage. old holds the file's lock. A damaged file is kept beside the new one.
func (f *file) rebuild(old boltFile, sv *survey) error {
	path, err := filepath.EvalSymlinks(f.path)
	if err != nil {
		return err
	}
	r, _, err := sv.replay()
	if err != nil {
		return err
	}
	removeTemporaries(path)
	temp, err := build(path, sv.identity, func(b *builder) error {
		if sv.copyTo(b, r); sv.format != Format {
			b.putLast(r)
		}
		return errors.Join(sv.readError, failpoint(false))
	})
	if err != nil {
		return err
	}
	defer os.Remove(temp)
	if err := failpoint(false); err != nil {
		return err
	}
	// Readers share the lock, so another process may have done the same meanwhile.
	held, heldErr := old.raw.Stat()
	if now, err := os.Stat(path); err != nil || heldErr != nil || !os.SameFile(held, now) {
		return errLocked
	}
	if sv.damage != nil {
		// It is only evidence, so a file system without links does without it.
		_ = os.Remove(path + damagedSuffix)
		_ = os.Link(path, path+damagedSuffix)
	}
	if runtime.GOOS == "windows" {
		_ = old.Close() // it cannot replace a file that is open
	}
	return errors.Join(rename(temp, path), failpoint(true))
}

const damagedSuffix = ".damaged"

// removeTemporaries deletes what a process that was killed while it rebuilt the ledger left behind.
func removeTemporaries(path string) {
	dir, prefix := filepath.Dir(path), filepath.Base(path)+temporarySuffix
	files, _ := os.ReadDir(dir) // they only take up space
	for _, file := range files {
		if rest, ok := strings.CutPrefix(file.Name(), prefix); ok && strings.Trim(rest, "0123456789") == "" {
			_ = os.Remove(filepath.Join(dir, file.Name()))
		}
	}
}

// rename renames a file durably.
func rename(from, to string) error {
	if err := os.Rename(from, to); err != nil || runtime.GOOS == "windows" {
		return err // Windows cannot open a folder for syncing
	}
	dir, err := os.Open(filepath.Dir(to))
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
