package boltstore

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// survey is what can be read of a ledger's file, without trusting any of it.
type survey struct {
	pages pageWalk
	// records holds those that pass their checksum, sorted by key.
	records []record
	// oldChunks is the journal of format 1, whose keys say nothing of their kind.
	oldChunks []record
	// journal is right only if there is no damage.
	journal journalSizes

	identity    identity
	hasIdentity bool
	// format is the one that the records have, and statedFormat the one under keyFormat.
	format, statedFormat int
	// The log is the segments from first to last. endKnown says that none came later.
	first, last int64
	endKnown    bool
	// lastInTree is the last segment that the tree leads to.
	lastInTree int64

	// damage is the first fault, or nil.
	damage error
	// recordDamaged says that some of the journal, the history or the report may be lost.
	recordDamaged bool
	cutShort      bool
	readError     error
}

// record is a sealed value in the file.
type record struct {
	key          string
	offset, size uint64
}

func surveyFile(file *os.File) (*survey, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	latest, other := readMetaPages(file)
	sv := &survey{journal: journalSizes{}}
	counts := map[string]uint64{}
	sv.pages = pageWalk{
		file: file, size: uint64(info.Size()), pageSize: latest.pageSize, sequences: map[string]uint64{}, fault: sv.fault,
		found: func(bucket string, key, value []byte, offset uint64) {
			counts[bucket]++
			sv.found(bucket, key, value, offset)
		},
	}
	if latest.sound {
		if sv.cutShort = latest.pages > sv.pages.size/latest.pageSize; sv.cutShort {
			sv.fault("", fmt.Errorf("it is cut short, at %d of %d bytes", sv.pages.size, latest.pages*latest.pageSize))
		}
		sv.pages.walk(latest)
	}
	sv.arrange()
	sv.checkTree(counts)
	treeSound := sv.damage == nil
	if !other.sound {
		sv.fault(string(bucketMeta), errMetaPage)
	}
	if sv.damage != nil {
		sv.search()
	}

	sequence, hasLog := sv.pages.sequences[string(bucketLog)]
	switch stated := int64(sequence); {
	case !hasLog:
	case other.sound:
		// A commit that a crash cut off may have left records beyond the end.
		if sv.endKnown = sv.last == stated || sv.last == stated+1 && sv.lastInTree == stated; sv.endKnown {
			sv.endAt(stated)
		}
	case treeSound:
		// The damaged meta page was either that of the commit before, or of the one after.
		sv.endKnown = sv.last == stated+1 || sv.last == stated && other.txID == latest.txID-1
	}
	return sv, nil
}

func (sv *survey) fault(bucket string, err error) {
	if sv.damage == nil {
		sv.damage = err
	}
	sv.recordDamaged = sv.recordDamaged || bucket != string(bucketLog) && bucket != string(bucketMeta)
}

// found takes a record that the tree leads to.
func (sv *survey) found(bucket string, key, value []byte, offset uint64) {
	r := record{string(key), offset, uint64(len(value))}
	switch {
	case bucket == string(bucketMeta) && r.key == string(keyFormat):
		sv.statedFormat, _ = strconv.Atoi(string(value))
	case !sealed(key, value):
		sv.fault(bucket, fmt.Errorf("a record in its %s fails its checksum", bucket))
	case isJournalOfFormat1(bucket, key):
		sv.oldChunks = append(sv.oldChunks, r)
	case bucket != string(bucketOf(key)):
		sv.fault(bucket, errors.New("a record is out of its place"))
	default:
		sv.records = append(sv.records, r)
		if name, shelf, ok := shelfInKey(key); ok {
			sv.journal.add(string(name), shelf, decodeChunk(key, value).count)
		} else if bucket == string(bucketLog) {
			sv.lastInTree = max(sv.lastInTree, numberOf(key))
		}
	}
}

// arrange sorts the records, and finds the identity and the extent of the log.
// Of two records with one key, it keeps the one that was found first.
func (sv *survey) arrange() {
	slices.SortStableFunc(sv.records, func(a, b record) int { return strings.Compare(a.key, b.key) })
	sv.records = slices.CompactFunc(sv.records, func(a, b record) bool { return a.key == b.key })
	id := sv.value(keyIdentity)
	if sv.hasIdentity = id != nil; sv.hasIdentity {
		sv.identity, sv.format = decodeIdentity(id)
	} else if sv.format = 1; slices.ContainsFunc(sv.records, func(r record) bool { return len(r.key) != numberSize }) {
		sv.format = Format
	}
	var last int64
	if log := sv.log(); len(log) > 0 {
		last = numberOf([]byte(log[len(log)-1].key))
	}
	sv.endAt(last)
}

// log returns the records of the log, whose keys sort before all others.
func (sv *survey) log() []record {
	end, _ := sv.find("\x01")
	return sv.records[:end]
}

// endAt makes a segment the log's last. The latest counters record says where the log starts.
func (sv *survey) endAt(last int64) {
	sv.first, sv.last = last+1, last
	for _, r := range slices.Backward(sv.log()) {
		if number := numberOf([]byte(r.key)); number <= last {
			if len(r.key) == numberSize {
				sv.first = (&budget.Decoder{Data: sv.read(r)}).Int()
				return
			}
			sv.first = max(1, number-1) // unless an earlier counters record says otherwise
		}
	}
}

// checkTree looks for what is missing from a tree that may be well formed.
func (sv *survey) checkTree(counts map[string]uint64) {
	if !sv.hasIdentity || sv.statedFormat != sv.format {
		sv.fault(string(bucketMeta), errors.New("it is not a ledger, or its identity or format is missing"))
	}
	if sequence, ok := sv.pages.sequences[string(bucketLog)]; !ok || int64(sequence) != sv.last {
		sv.fault(string(bucketLog), errors.New("its log does not end where it should"))
	}
	if number := sv.firstMissing(countersKey); number != 0 {
		sv.fault(string(bucketLog), fmt.Errorf("segment %d of its log is missing", number))
	}
	if sv.format == 1 {
		return
	}
	if number := sv.firstMissing(historyKey); number != 0 {
		sv.fault("history", fmt.Errorf("the history in segment %d is missing", number))
	}
	for _, name := range [...]string{string(bucketJournal), string(bucketDays)} {
		if sequence, ok := sv.pages.sequences[name]; !ok || sequence != counts[name] {
			sv.fault(name, fmt.Errorf("some records of its %s are missing", name))
		}
	}
}

// search adds the records that the tree does not lead to.
func (sv *survey) search() {
	inTree := slices.Clone(sv.records)
	var more []record
	sv.pages.search(func(key []byte) bool {
		_, have := sv.find(string(key))
		return !have && bucketOf(key) != nil
	}, func(key, value []byte, offset uint64) {
		if sealed(key, value) {
			more = append(more, record{string(key), offset, uint64(len(value))})
		}
	})
	sv.records = append(sv.records, more...)
	if sv.arrange(); sv.format == 1 { // a segment cannot be told from a chunk
		sv.records = append(inTree, slices.DeleteFunc(more, func(r record) bool { return r.key != string(keyIdentity) })...)
		sv.arrange()
	}
}

// firstMissing returns the first segment that lacks one of its records, or 0.
func (sv *survey) firstMissing(keyOf func(int64) []byte) int64 {
	for number := sv.first; number <= sv.last; number++ {
		if _, ok := sv.find(string(keyOf(number))); !ok {
			return number
		}
	}
	return 0
}

// countersWhole reports whether all that spending depends on can be read.
func (sv *survey) countersWhole() bool {
	if !sv.hasIdentity || !sv.endKnown {
		return false
	}
	if sv.firstMissing(countersKey) == 0 {
		return true
	}
	r, lost, err := sv.replay()
	return err == nil && !lost.all && len(r.markLost(lost)) == 0
}

func (sv *survey) find(key string) (int, bool) {
	return slices.BinarySearchFunc(sv.records, key, func(r record, key string) int { return cmp.Compare(r.key, key) })
}

// value returns the contents of a record, or nil if there is none.
func (sv *survey) value(key []byte) []byte {
	if i, ok := sv.find(string(key)); ok {
		return sv.read(sv.records[i])
	}
	return nil
}

// read returns the contents of a record. If it can no longer be read, it
// returns nil and sets readError.
func (sv *survey) read(r record) []byte {
	value := sv.pages.read(r.offset, r.size)
	if !sealed([]byte(r.key), value) {
		sv.readError = fmt.Errorf("%w: it changed or failed while it was read", errDamaged)
		return nil
	}
	return unsealed(value)
}

// losses is what the segments without a counters record may have changed.
type losses struct {
	// tables holds the last such segment for each table.
	tables map[budget.TableID]int64
	all    bool
}

// replay returns the memory that the log describes.
func (sv *survey) replay() (*replay, losses, error) {
	r, lost := newReplay(), losses{tables: map[budget.TableID]int64{}, all: !sv.endKnown || !sv.hasIdentity}
	r.created, r.firstSegment, r.nextSegment = sv.identity.created, sv.first, sv.last+1
	for r.number = sv.first; r.number <= sv.last; r.number++ {
		counters := sv.value(countersKey(r.number))
		var err error
		if counters != nil {
			err = r.counters(counters)
		}
		changed, known, historyErr := r.history(sv.history(r.number))
		if err := cmp.Or(err, historyErr); err != nil {
			return nil, lost, fmt.Errorf("%w: segment %d of its log: %w", errDamaged, r.number, err)
		}
		if counters == nil {
			lost.all = lost.all || !known
			for _, id := range changed {
				lost.tables[id] = r.number
			}
		}
	}
	for a := range r.eachAccount {
		a.days = slices.DeleteFunc(a.days, func(d *openDay) bool {
			_, closed := sv.find(string(d.key()))
			return closed
		})
	}
	r.journal.written = r.journal.next
	return r, lost, sv.readError
}

// history returns a segment's history record, or one to stand in for it.
func (sv *survey) history(number int64) []byte {
	if value := sv.value(historyKey(number)); value != nil {
		return value
	}
	var standIn budget.Encoder
	if standIn.Int(unknownTables); sv.format != 1 {
		standIn.Int(rowHole)
	}
	return standIn
}
