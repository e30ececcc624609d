package boltstore

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"strconv"

	"go.etcd.io/bbolt"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Format is the version of the ledger's layout. Every later version of this
// package must open every earlier format.
const Format = 1

var (
	bucketMeta  = []byte("meta")
	keyFormat   = []byte("format")
	keyIdentity = []byte("identity")
	// bucketLog holds segments by number. Its sequence is the number of the last.
	bucketLog = []byte("log")
)

// identity is what a ledger is given when it is created.
type identity struct {
	secret  [budget.SecretSize]byte
	created budget.Micros
}

func initialise(tx *bbolt.Tx, id identity) error {
	for _, name := range [...][]byte{bucketMeta, bucketLog, shelves[shelfMain], shelves[shelfRefunds]} {
		if _, err := tx.CreateBucket(name); err != nil {
			return err
		}
	}
	var created budget.Encoder
	created.Int(int64(id.created))
	meta := tx.Bucket(bucketMeta)
	return errors.Join(meta.Put(keyFormat, []byte(strconv.Itoa(Format))), putSealed(meta, keyIdentity, created, id.secret[:]))
}

func readIdentity(tx *bbolt.Tx) (id identity, err error) {
	meta := tx.Bucket(bucketMeta)
	if meta == nil {
		return id, fmt.Errorf("%w: it is a bbolt file, but not a ledger", errDamaged)
	}
	switch format, _ := strconv.Atoi(string(meta.Get(keyFormat))); {
	case format > Format:
		return id, fmt.Errorf("%w: it has format %d, and this build reads up to format %d", errNewer, format, Format)
	case format != Format:
		return id, fmt.Errorf("%w: it has no format version", errDamaged)
	}
	value := meta.Get(keyIdentity)
	if checkSeal(keyIdentity, value) != nil || tx.Bucket(bucketLog) == nil {
		return id, fmt.Errorf("%w: its identity or its log is missing", errDamaged)
	}
	d := budget.Decoder{Data: unsealed(value)}
	id.created = budget.Micros(d.Int())
	copy(id.secret[:], d.Data)
	return id, nil
}

// readLog passes the rows of each segment to apply, oldest first.
func readLog(tx *bbolt.Tx, apply func(rows []byte) error) (first, next int64, err error) {
	log := tx.Bucket(bucketLog)
	last := int64(log.Sequence())
	read := func(number int64) (first int64, rows []byte, err error) {
		value := log.Get(keyOf(number))
		if err := checkSeal(keyOf(number), value); err != nil {
			return 0, nil, fmt.Errorf("segment %d of its log: %w", number, err)
		}
		d := budget.Decoder{Data: unsealed(value)}
		first = d.Int()
		return first, d.Data, d.Err
	}
	if key, _ := log.Cursor().Last(); numberOf(key) != last {
		return 0, 0, errors.New("its log does not end where it should")
	}
	if last == 0 {
		return 1, 1, nil
	}
	if first, _, err = read(last); err != nil {
		return 0, 0, err
	}
	for number := first; number <= last; number++ {
		_, rows, err := read(number)
		if err == nil {
			err = apply(rows)
		}
		if err != nil {
			return 0, 0, err
		}
	}
	return first, last + 1, nil
}

// maxOutdatedPerCommit bounds the time that a commit spends on deleting.
const maxOutdatedPerCommit = 512

// writeLog appends a segment, and deletes some of those that it outdates. It
// reports whether more of them are left.
func writeLog(log *bbolt.Bucket, seg *segment) (more bool, err error) {
	log.FillPercent = 1
	var head budget.Encoder
	head.Int(seg.first)
	if err := putSealed(log, keyOf(seg.number), head, seg.rows); err != nil {
		return false, err
	}
	key, _ := log.Cursor().First()
	oldest := numberOf(key)
	end := min(seg.first, oldest+maxOutdatedPerCommit)
	for number := oldest; number < end; number++ {
		if err := log.Delete(keyOf(number)); err != nil {
			return false, err
		}
	}
	return end < seg.first, log.SetSequence(uint64(seg.number))
}

func keyOf(number int64) []byte { return binary.BigEndian.AppendUint64(nil, uint64(number)) }

func numberOf(key []byte) int64 {
	if len(key) != 8 {
		return 0
	}
	return int64(binary.BigEndian.Uint64(key))
}

// A sealed value starts with a checksum of its key and of the rest of itself,
// because bbolt checks neither.
const sealSize = 4

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func seal(key, data []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, data)
}

func putSealed(b *bbolt.Bucket, key, head, body []byte) error {
	value := append(append(make([]byte, sealSize, sealSize+len(head)+len(body)), head...), body...)
	binary.BigEndian.PutUint32(value, seal(key, value[sealSize:]))
	return b.Put(key, value)
}

func checkSeal(key, value []byte) error {
	if len(value) < sealSize || binary.BigEndian.Uint32(value) != seal(key, value[sealSize:]) {
		return errors.New("a record is missing or fails its checksum")
	}
	return nil
}

func unsealed(value []byte) []byte { return value[min(sealSize, len(value)):] }
