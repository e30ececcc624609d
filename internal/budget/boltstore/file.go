package boltstore

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"sync"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var (
	errDamaged  = errors.New("the file is damaged")
	errLocked   = errors.New("the file is locked by another process")
	errNewer    = errors.New("the file is from a newer version")
	errReplaced = errors.New("the file was deleted, replaced or overwritten while in use")
)

// remedy says what an operator can do about an error.
func remedy(err error) string {
	switch {
	case errors.Is(err, errDamaged):
		return "copy a backup over the file; or move the file away, which starts every budget afresh"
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

// file is the ledger's bbolt file. One goroutine opens and writes it, and any may view it.
type file struct {
	path     string
	identity identity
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

// create makes a new ledger under another name and renames it, so that a file
// at the ledger's path is always whole.
func (f *file) create(now budget.Micros) error {
	dir := filepath.Dir(f.path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	temp, err := os.CreateTemp(dir, filepath.Base(f.path)+".new-*")
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	if err := temp.Close(); err != nil {
		return err
	}
	db, err := openBolt(temp.Name(), false)
	if err != nil {
		return err
	}
	id := identity{created: now}
	rand.Read(id.secret[:])
	if err := errors.Join(db.Update(func(tx *bbolt.Tx) error { return initialise(tx, id) }), db.Close()); err != nil {
		return err
	}
	if _, err := os.Lstat(f.path); !errors.Is(err, fs.ErrNotExist) {
		return err // or nil, if another process was quicker
	}
	if err := os.Rename(temp.Name(), f.path); err != nil {
		return err
	}
	return syncDir(dir)
}

func syncDir(path string) error {
	if runtime.GOOS == "windows" {
		return nil // it cannot open a folder for syncing
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

// open opens the file for writing, once it is known to be sound.
func (f *file) open() (id identity, err error) {
	info, err := os.Stat(f.path)
	if err != nil {
		return id, err
	}
	if info.Size() == 0 {
		return id, fmt.Errorf("%w: it is empty", errDamaged)
	}
	// Opening it to read takes the lock, and touches no page that could crash us.
	db, err := openBolt(f.path, true)
	if err != nil {
		return id, err
	}
	if err = verifyPages(db.raw); err == nil {
		err = db.View(func(tx *bbolt.Tx) (err error) {
			id, err = readIdentity(tx)
			return err
		})
	}
	if err := errors.Join(err, db.Close()); err != nil {
		return id, err
	}
	if db, err = openBolt(f.path, false); err != nil {
		return id, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.db, f.info = db, info
	return id, nil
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
	if _, err := latestMeta(f.db.raw); err != nil {
		return err
	}
	if Failpoint != nil {
		if err := Failpoint(false); err != nil {
			return err
		}
	}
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
	if err == nil && Failpoint != nil {
		return Failpoint(true)
	}
	return err
}

func (f *file) put(tx *bbolt.Tx, seg *segment) error {
	log := tx.Bucket(bucketLog)
	switch {
	case log != nil && int64(log.Sequence()) == seg.number:
		return nil // an attempt that seemed to fail got through; this commit syncs it
	case log == nil || int64(log.Sequence()) != seg.number-1:
		return errReplaced
	}
	moreLog, err := writeLog(log, seg)
	if err != nil {
		return err
	}
	moreJournal, err := writeJournal(tx, seg)
	f.untidy = moreLog || moreJournal
	return err
}

// rewrite tries a failed commit again. After a failure bbolt's picture of the
// file cannot be trusted, so it opens the file anew.
func (f *file) rewrite(seg *segment) error {
	_ = f.close() // whatever it says, opening will say too
	id, err := f.open()
	if errors.Is(err, fs.ErrNotExist) || err == nil && id != f.identity {
		err = errReplaced
	}
	if err != nil {
		return err
	}
	return f.write(seg)
}
