package boltstore

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var (
	errDamaged  = errors.New("the file is damaged")
	errLocked   = errors.New("the file is locked by another process")
	errNewer    = errors.New("the file is from a newer version")
	errReplaced = errors.New("the file was deleted, replaced or overwritten while in use")
)

func newerFormat(format int) error {
	return fmt.Errorf("%w: it has format %d, and this build reads up to format %d", errNewer, format, Format)
}

// remedy says what an operator can do about an error.
func remedy(err error) string {
	switch {
	case errors.Is(err, errDamaged):
		return "run caddy budget repair <this file> <new file>, and move the new file over this one; or copy a backup over the file; " +
			"or move the file away, which starts every budget afresh"
	case errors.Is(err, errLocked):
		return "stop the other process, or give each its own file; gateways that share a budget need store valkey"
	case errors.Is(err, errNewer):
		return "run the newer version again, or copy a backup from this version over the file"
	case errors.Is(err, errReplaced):
		return "put the file back; or restart Caddy to use the one that is there now"
	}
	return "check the disk's health and free space, and the permissions of the file and its folder"
}

// Failpoint, if it is set before any store opens, is called before and after
// each commit. Tests fail commits with it, and benchmarks slow them down.
var Failpoint func(committed bool) error

func failpoint(committed bool) error {
	if Failpoint == nil {
		return nil
	}
	return Failpoint(committed)
}

// file is the ledger's bbolt file. One goroutine opens and writes it, and any may view it.
type file struct {
	path     string
	log      func() *zap.Logger
	identity identity
	journal  journalSizes
	values   sealer
	// untidy says that the last commit left outdated records for the next to delete.
	untidy bool

	mu   sync.RWMutex // guards the rest against reopening
	db   boltFile
	info fs.FileInfo // as it was when it was opened
}

func (f *file) missing() bool {
	_, err := os.Lstat(f.path)
	return err != nil
}

// boltFile is a database and the file that it has open.
type boltFile struct {
	*bbolt.DB
	raw *os.File
}

func openBolt(path string, readOnly bool) (db boltFile, err error) {
	db.DB, err = bbolt.Open(path, 0o600, &bbolt.Options{
		Timeout: 60 * time.Millisecond, ReadOnly: readOnly, NoStatistics: true,
		// The list of free pages is rebuilt on opening, so no commit writes it.
		NoFreelistSync: true, FreelistType: bbolt.FreelistMapType,
		OpenFile: func(name string, flag int, mode fs.FileMode) (raw *os.File, err error) {
			db.raw, err = os.OpenFile(name, flag&^os.O_CREATE, mode)
			return db.raw, err
		},
	})
	var system *fs.PathError
	switch {
	case err == nil:
		db.AllocSize = 1 << 20
	case errors.Is(err, bolterrors.ErrTimeout):
		err = errLocked
	case !errors.As(err, &system):
		err = fmt.Errorf("%w: %w", errDamaged, err)
	}
	return db, err
}

// open opens the file for writing, once it is known to be sound. It first passes
// the file's survey to accept.
func (f *file) open(accept func(*survey) error) error {
	info, rebuilt, err := f.inspect(accept)
	if rebuilt {
		if info, rebuilt, err = f.inspect(accept); rebuilt {
			err = fmt.Errorf("%w: it is so again after it was rebuilt", errDamaged)
		}
	}
	if err != nil {
		return err
	}
	db, err := openBolt(f.path, false)
	if err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.db, f.info = db, info
	return nil
}

// inspect passes a sound file of the current format to accept. Any other file
// whose counters are whole it rebuilds instead.
func (f *file) inspect(accept func(*survey) error) (info fs.FileInfo, rebuilt bool, err error) {
	if info, err = os.Stat(f.path); err != nil {
		return nil, false, err
	}
	if info.Size() == 0 {
		return nil, false, fmt.Errorf("%w: it is empty", errDamaged)
	}
	// Opening it to read takes the lock, and touches no page that could crash us.
	db, err := openBolt(f.path, true)
	if err != nil {
		return nil, false, err
	}
	defer db.Close()
	sv, err := surveyFile(db.raw)
	switch {
	case err != nil:
		return nil, false, err
	case max(sv.format, sv.statedFormat) > Format:
		return nil, false, newerFormat(max(sv.format, sv.statedFormat))
	case sv.cutShort || !sv.countersWhole(): // a short file may be a backup that is still being copied
		return nil, false, fmt.Errorf("%w, and counters may be lost; the first fault: %w", errDamaged, sv.damage)
	case sv.damage == nil && sv.format == Format:
		f.journal = sv.journal
		return info, false, accept(sv)
	}
	if err := f.rebuild(db, sv); err != nil {
		return nil, false, fmt.Errorf("it cannot be rewritten: %w", err)
	}
	if sv.damage != nil {
		f.log().Warn("the ledger was damaged, but not its counters, so it was rebuilt and spending goes on",
			zap.String("file", f.path), zap.Error(sv.damage), zap.Bool("journal_or_history_may_have_gaps", sv.recordDamaged),
			zap.String("old_file", f.path+damagedSuffix))
	}
	if sv.format != Format {
		f.log().Info("migrated the ledger", zap.String("file", f.path), zap.Int("from_format", sv.format), zap.Int("to_format", Format))
	}
	return nil, true, nil
}

func (f *file) close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	db := f.db.DB
	if f.db.DB = nil; db == nil {
		return nil
	}
	return db.Close()
}

// check makes sure that what is written now will be found by the next start.
func (f *file) check() error {
	info, err := os.Stat(f.path)
	if err != nil || f.db.DB == nil || !os.SameFile(info, f.info) || info.Size() < f.info.Size() {
		return errReplaced
	}
	return nil
}

// guard turns a fault in the memory map, or a panic over a bad page, into an
// error. Either takes another program writing to the file while it is open.
func guard(use func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v", errDamaged, cause)
		}
	}()
	return use()
}

func (f *file) view(read func(*bbolt.Tx) error) error {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if err := f.check(); err != nil {
		return fmt.Errorf("%w: %w", budget.ErrUnavailable, err)
	}
	return guard(func() error { return f.db.View(read) })
}

// write commits a segment, unless the file has it already.
func (f *file) write(seg *segment) error {
	if err := f.check(); err != nil {
		return err
	}
	// bbolt panics over a bad meta page while it holds locks that Close needs.
	if _, other := readMetaPages(f.db.raw); !other.sound {
		return fmt.Errorf("%w: %w", errDamaged, errMetaPage)
	}
	if err := failpoint(false); err != nil {
		return err
	}
	f.values = emptied(f.values)
	var tx *bbolt.Tx
	err := guard(func() (err error) {
		// Not Update, whose recovery from a panic walks the damaged file, and dies of it.
		if tx, err = f.db.Begin(true); err != nil {
			return err
		}
		if err := f.put(tx, seg); err != nil {
			return err
		}
		return tx.Commit()
	})
	if err != nil && tx != nil {
		_ = guard(tx.Rollback) // it only lets go of the lock, if a failed commit has not
	}
	if err == nil {
		return failpoint(true)
	}
	return err
}

func (f *file) put(tx *bbolt.Tx, seg *segment) error {
	log := tx.Bucket(bucketLog)
	switch {
	case log != nil && int64(log.Sequence()) == seg.number && bytes.Equal(unsealed(log.Get(countersKey(seg.number))), seg.counters):
		return nil // an attempt that seemed to fail got through; this commit syncs it
	case log == nil || int64(log.Sequence()) != seg.number-1:
		return errReplaced
	}
	moreLog, err := f.writeLog(log, seg)
	if err != nil {
		return err
	}
	moreJournal, err := f.writeJournal(tx, seg)
	if f.untidy = moreLog || moreJournal; err != nil {
		return err
	}
	return f.writeDays(tx, seg)
}

// rewrite tries a failed commit again. After a failure bbolt's picture of the
// file cannot be trusted, so it opens the file anew.
func (f *file) rewrite(seg *segment) error {
	_ = f.close() // whatever it says, opening will say too
	err := f.open(func(sv *survey) error {
		if sv.identity != f.identity {
			return errReplaced
		}
		return nil
	})
	if errors.Is(err, fs.ErrNotExist) {
		err = errReplaced
	}
	if err != nil {
		return err
	}
	return f.write(seg)
}
