package boltstore

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Format is the version of the ledger's layout. Every later version of this
// package must open every earlier format.
const Format = 2

var (
	bucketMeta  = []byte("meta")
	keyFormat   = []byte("format")
	keyIdentity = []byte("identity")
	// bucketLog holds two records for each segment. Its sequence is the number of the last.
	bucketLog = []byte("log")
	// The sequence of these two is the number of records in them.
	bucketJournal = []byte("journal")
	bucketDays    = []byte("days")
)

// A key says by itself what its record is, so that a record can be saved from a
// file whose tree is damaged.
const (
	numberSize    = 8
	keyEndHistory = 'h'
	keyStartChunk = 'j'
	keyStartDay   = 'd'
)

// countersKey names the record of a segment that spending depends on.
func countersKey(number int64) []byte {
	return binary.BigEndian.AppendUint64(make([]byte, 0, numberSize+1), uint64(number))
}

// historyKey names the record of a segment that spending can do without.
func historyKey(number int64) []byte { return append(countersKey(number), keyEndHistory) }

func numberOf(key []byte) int64 {
	if len(key) < numberSize {
		return 0
	}
	return int64(binary.BigEndian.Uint64(key))
}

// bucketOf returns the bucket that a key belongs in, or nil.
func bucketOf(key []byte) []byte {
	switch _, _, isChunk := shelfInKey(key); {
	case isChunk:
		return bucketJournal
	case string(key) == string(keyIdentity):
		return bucketMeta
	case len(key) < numberSize:
	case key[0] == keyStartDay:
		return bucketDays
	case key[0] == 0 && (len(key) == numberSize || string(key[numberSize:]) == string(keyEndHistory)):
		return bucketLog
	}
	return nil
}

// identity is what a ledger is given when it is created.
type identity struct {
	secret  [budget.SecretSize]byte
	created budget.Micros
}

func newIdentity(now budget.Micros) identity {
	id := identity{created: now}
	rand.Read(id.secret[:])
	return id
}

// encode ends with the format, which has no checksum under its own key.
func (id identity) encode() (e budget.Encoder) {
	e.Int(int64(id.created))
	e = append(e, id.secret[:]...)
	e.Int(Format)
	return e
}

func decodeIdentity(data []byte) (id identity, format int) {
	d := budget.Decoder{Data: data}
	id.created = budget.Micros(d.Int())
	if d.Data = d.Data[copy(id.secret[:], d.Data):]; len(d.Data) == 0 {
		return id, 1
	}
	return id, int(d.Int())
}

// maxDeletedPerCommit bounds the time that a commit spends on deleting from one bucket.
const maxDeletedPerCommit = 512

// writeLog appends a segment, and deletes some of those that it outdates. It
// reports whether more of them are left.
func (f *file) writeLog(log *bbolt.Bucket, seg *segment) (more bool, err error) {
	log.FillPercent = 1
	counters, history := countersKey(seg.number), historyKey(seg.number)
	if err := errors.Join(log.Put(counters, f.values.seal(counters, seg.counters)), log.Put(history, f.values.seal(history, seg.history))); err != nil {
		return false, err
	}
	key, _ := log.Cursor().First()
	oldest := numberOf(key)
	end := min(seg.first, oldest+maxDeletedPerCommit)
	for number := oldest; number < end; number++ {
		if err := errors.Join(log.Delete(countersKey(number)), log.Delete(historyKey(number))); err != nil {
			return false, err
		}
	}
	return end < seg.first, log.SetSequence(uint64(seg.number))
}

// counted is a bucket whose sequence is the number of its records, so that a missing one shows.
type counted struct{ *bbolt.Bucket }

func (b counted) add(key, value []byte) error {
	return errors.Join(b.Put(key, value), b.SetSequence(b.Sequence()+1))
}

func (b counted) remove(keys [][]byte) error {
	for _, key := range keys {
		if err := errors.Join(b.Delete(key), b.SetSequence(b.Sequence()-1)); err != nil {
			return err
		}
	}
	return nil
}

// A sealed value starts with a checksum of its key and of the rest of itself,
// because bbolt checks neither.
const sealSize = 4

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(key, data []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, data)
}

// sealer holds the values of one transaction, which bbolt needs until it ends.
type sealer []byte

// seal returns the sealed value that is made of parts.
func (s *sealer) seal(key []byte, parts ...[]byte) []byte {
	size := sealSize
	for _, part := range parts {
		size += len(part)
	}
	if cap(*s)-len(*s) < size {
		*s = make([]byte, 0, max(size, min(2*cap(*s), keptBuffer)))
	}
	value := (*s)[len(*s) : len(*s)+sealSize]
	for _, part := range parts {
		value = append(value, part...)
	}
	*s = (*s)[:len(*s)+size]
	binary.BigEndian.PutUint32(value, checksum(key, value[sealSize:]))
	return value
}

func sealed(key, value []byte) bool {
	return len(value) >= sealSize && binary.BigEndian.Uint32(value) == checksum(key, value[sealSize:])
}

func unsealed(value []byte) []byte { return value[min(sealSize, len(value)):] }

// keptBuffer is the largest buffer that one commit leaves to the next.
const keptBuffer = 1 << 20

// emptied returns a buffer for use by the next commit.
func emptied[B ~[]byte](buffer B) B {
	if cap(buffer) > keptBuffer {
		return nil
	}
	return buffer[:0]
}
