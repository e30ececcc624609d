package valkeystore

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// fieldImported, in a budget's state, ends in the id of a ledger whose use it has taken over.
const fieldImported = "imported:"

var errImporting = fmt.Errorf("%w: it is taking over the use in an earlier ledger", budget.ErrUnavailable)

// readImport reads the ledger to import, once. Until then no ledger is made on
// the server, since a new one takes over the secret.
func (s *Store) readImport() error {
	if s.snapshot.Load() != nil || s.imported.Load() {
		return nil
	}
	snapshot, err := s.options.Import()
	if err != nil {
		return fmt.Errorf("the ledger to import cannot be read yet: %w", err)
	}
	s.snapshot.Store(snapshot)
	return nil
}

// importSnapshot adds another ledger's live use to this one's. It may be repeated.
func (s *Store) importSnapshot() error {
	if s.imported.Load() {
		return nil
	}
	if _, err := s.Hasher(s.ctx); err != nil {
		return err
	}
	snapshot := s.snapshot.Load()
	names := slices.Clone(snapshot.Paused)
	for _, t := range snapshot.Tables {
		names = append(names, t.ID.Budget)
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		l, err := s.lane(name)
		if err == nil {
			err = l.importSnapshot(snapshot)
		}
		if err != nil {
			return err
		}
	}
	s.imported.Store(true)
	s.snapshot.Store(nil)
	s.log().Info("the earlier ledger has been imported, so import can be taken out of the URL", zap.String("file", s.config.Import))
	return nil
}

func (l *lane) importSnapshot(snapshot *budget.Snapshot) error {
	s, id := l.store, sha256.Sum256(snapshot.Secret)
	done := fieldImported + hex.EncodeToString(id[:8])
	clock, state, err := l.readState(s.ctx)
	if err != nil || state[done] != "" {
		return err
	}
	sameSecret := (*s.ledger.Load())[fieldSecret] == string(snapshot.Secret)
	for _, table := range snapshot.Tables {
		if table.ID.Budget != l.name {
			continue
		}
		if !sameSecret && slices.ContainsFunc(strings.Fields(table.ID.By), func(d string) bool { return budget.Dimension(d).Hashed() }) {
			s.log().Warn("the server hashes keys with another secret than the imported ledger, so the use of one limit is left behind",
				zap.String("budget", l.name), zap.String("limit", table.ID.Limit), zap.Int("keys", len(table.Counters)))
			continue
		}
		for counters := range slices.Chunk(table.Counters, maxBatch) {
			if err := l.do(func(c *call) {
				for _, counter := range counters {
					c.adopt(&table, &counter, binary.LittleEndian.Uint32(id[:]), snapshot.Now)
				}
			}, nil); err != nil {
				return err
			}
		}
	}
	return l.do(func(c *call) {
		if c.set(done, "1"); slices.Contains(snapshot.Paused, l.name) {
			c.set(fieldPaused, "1")
			c.record(budget.PauseEntry(clock.Wall, l.name, true))
		}
	}, nil)
}

// adopt gives a counter the slots of another ledger, in place of any that it has from there.
func (c *call) adopt(table *budget.TableSnapshot, counter *budget.CounterSnapshot, ledger uint32, now budget.Instant) {
	p := c.step(stepAdopt)
	p.count(c.counter(c.lane.table(table.ID), counter.Key, counter.Revealed))
	p.number(-int64(ledger) - 1) // no charge's slot has a name below zero
	p.count(signatureSum(table.Window))
	p.count(len(counter.Slots))
	for _, slot := range counter.Slots {
		p.times(slot.Expires, slot.Fades-now.Running)
		p.number(int64(slot.Member))
		p.amount(slot.Used)
	}
}
