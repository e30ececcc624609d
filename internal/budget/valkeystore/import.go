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
	for _, memo := range snapshot.Memos {
		names = append(names, memo.Budget)
	}
	slices.Sort(names)
	if err := concurrently(slices.Compact(names), func(_ int, name string) error {
		l, err := s.lane(name)
		if err != nil {
			return err
		}
		return l.importSnapshot(snapshot)
	}); err != nil {
		return err
	}
	s.imported.Store(true)
	s.snapshot.Store(nil)
	s.log().Info("the earlier ledger has been imported, so import can be taken out of the URL", zap.String("file", s.config.Import))
	return nil
}

// importSnapshot imports one budget, unless the file has not changed since it last was.
func (l *lane) importSnapshot(snapshot *budget.Snapshot) error {
	s, id := l.store, sha256.Sum256(snapshot.Secret)
	ledger, field, changed := *s.ledger.Load(), fieldImported+hex.EncodeToString(id[:8]), formatTime(snapshot.Changed)
	clock, state, err := l.readState()
	// Format 1 noted only that a file was imported, which is how most ledgers began.
	if err != nil || state[field] == changed || state[field] == "1" && snapshot.Changed <= parseTime(ledger[fieldCreated]) {
		return err
	}
	var steps []func(*message)
	for _, table := range snapshot.Tables {
		if table.ID.Budget != l.name {
			continue
		}
		hashed := slices.ContainsFunc(strings.Fields(table.ID.By), func(d string) bool { return budget.Dimension(d).Hashed() })
		if hashed && ledger[fieldSecret] != string(snapshot.Secret) {
			s.log().Warn("the server hashes keys with another secret than the imported ledger, so the use of one limit is left behind",
				zap.String("budget", l.name), zap.String("limit", table.ID.Limit), zap.Int("keys", len(table.Counters)))
			continue
		}
		for i := range table.Counters {
			steps = append(steps, func(m *message) { m.adopt(&table, &table.Counters[i], binary.LittleEndian.Uint32(id[:]), snapshot.Now) })
		}
		for key, amount := range table.Set {
			steps = append(steps, func(m *message) { m.setAmount(l.table(tableID{TableID: table.ID}), key, &amount) })
		}
	}
	for _, memo := range snapshot.Memos {
		if memo.Budget != l.name || memo.Expires <= clock.Wall {
			continue
		}
		keep := memo.Expires - clock.Wall
		if memo.Expires == budget.Never {
			keep = 0
		}
		steps = append(steps, func(m *message) { m.swapMemo(memoCaller+memo.Name, "", memo.Text, keep, func() {}) })
	}
	steps = append(steps, func(m *message) {
		if m.setState(field, changed); slices.Contains(snapshot.Paused, l.name) {
			m.setPaused(clock.Wall, true)
		}
	})
	for some := range slices.Chunk(steps, maxGroup) {
		if err := l.do(func(m *message) {
			for _, step := range some {
				step(m)
			}
		}, nil); err != nil {
			return err
		}
	}
	return nil
}

// adopt gives a counter the slots of another ledger, in place of any that it has from there.
func (m *message) adopt(table *budget.TableSnapshot, counter *budget.CounterSnapshot, ledger uint32, now budget.Instant) {
	p := m.step(stepAdopt)
	p.count(m.counter(m.lane.table(tableID{TableID: table.ID}), counter.Key, counter.Revealed))
	p.number(-int64(ledger) - 1) // no charge's slot has a name below zero
	p.count(signatureSum(table.Window))
	p.count(len(counter.Slots))
	for _, slot := range counter.Slots {
		life := slot.Fades - now.Running
		if slot.Expires == budget.Never {
			life = budget.Never
		}
		p.times(slot.Expires, life)
		p.number(int64(slot.Member))
		p.amount(slot.Used)
	}
}
