package boltstore

import (
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// The segments of format 1 are valid counters records, and its entries are valid
// entries. It differs in having one journal for all budgets, in the buckets
// "journal" and "refunds", and in having no day totals.

func isJournalOfFormat1(bucket string, key []byte) bool {
	return len(key) == numberSize && (bucket == "journal" || bucket == "refunds")
}

// migrateJournal sorts the entries of format 1 onto the shelves of their budgets,
// and adds them up into closed days.
func (sv *survey) migrateJournal(b *builder, r *replay, putChunk func(key, value []byte)) {
	type shelfID struct {
		budget string
		shelf  budget.Shelf
	}
	if sv.format != 1 {
		return
	}
	r.inferZones()
	days := map[*openDay]bool{}
	for _, record := range sv.oldChunks {
		key := []byte(record.key)
		old, chunks := decodeChunk(key, new(sealer).seal(key, sv.read(record))), map[shelfID]*chunk{}
		for number, e := range old.all {
			id := shelfID{e.Budget, e.Shelf()}
			if chunks[id] == nil {
				chunks[id] = &chunk{budget: id.budget, shelf: id.shelf, first: number, running: old.running}
			}
			chunks[id].add(number, &e)
			r.changed = max(r.changed, e.At)
			for _, line := range e.Lines {
				if line.Amount > 0 && (e.Outcome == budget.Kept || e.Outcome == budget.Uncertain) {
					a := r.book(e.Budget).account(line.Limit)
					day := a.openDay(a.dayOf(e.At), 0)
					day.Add(line.Key, line.Revealed, line.Amount)
					days[day] = true
				}
			}
		}
		for _, c := range chunks {
			putChunk(c.record(new(sealer)))
		}
	}
	for day := range days {
		b.put(day.key(), day.closed(r.clock.last.Running))
	}
}

// inferZones gives each account the time zone of its budget, which format 1
// recorded only in the signatures of calendar windows.
func (r *replay) inferZones() {
	for _, t := range r.tables {
		if _, zone, _ := strings.Cut(t.signature, " "); zone != "UTC" && zone != "" {
			for _, a := range t.account.book.accounts {
				a.loadZone(zone)
			}
		}
	}
}
