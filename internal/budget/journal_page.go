package budget

import (
	"errors"
	"io"
	"slices"
)

// JournalQuery selects a page of the journal.
type JournalQuery struct {
	Budget string // empty for all
	Since  Micros
	After  string // the cursor that the previous page returned
	Count  int
	// Limit and Key, if set, select the entries that have a line with them.
	Limit, Key string
}

// Selects reports whether the query asks for an entry, on whichever page.
func (q *JournalQuery) Selects(e *Entry) bool {
	if e.At < q.Since || q.Budget != "" && e.Budget != q.Budget {
		return false
	}
	return q.Limit == "" && q.Key == "" || slices.ContainsFunc(e.Lines, func(line Line) bool {
		return (q.Limit == "" || line.Limit == q.Limit) && (q.Key == "" || line.Key == q.Key)
	})
}

// Placed is an entry with its position in the journal, whose form is the store's own.
type Placed[P any] struct {
	Position P
	Entry    Entry
}

// JournalSource reads one run of entries, such as a shelf, backwards. Each call
// returns some that come before all it has returned so far, in any order. It
// returns io.EOF with the last of them, or after it.
type JournalSource[P any] func() ([]Placed[P], error)

// JournalPage merges sources into the page that q selects among the entries
// before a position, the last first. If there are more, next is the position
// that the following page comes before; otherwise it is nil.
func JournalPage[P any](q JournalQuery, before P, compare func(a, b P) int, sources []JournalSource[P]) (entries []Entry, next *P, _ error) {
	sources = slices.Clone(sources)
	unread := make([][]Placed[P], len(sources)) // each in order, so that its next entry is its last
	for {
		var from *[]Placed[P]
		var latest *Placed[P]
		for i := range sources {
			for len(unread[i]) == 0 && sources[i] != nil {
				some, err := sources[i]()
				if errors.Is(err, io.EOF) {
					sources[i] = nil
				} else if err != nil {
					return nil, nil, err
				}
				unread[i] = slices.DeleteFunc(some, func(p Placed[P]) bool { return compare(p.Position, before) >= 0 || !q.Selects(&p.Entry) })
				slices.SortFunc(unread[i], func(a, b Placed[P]) int { return compare(a.Position, b.Position) })
			}
			if n := len(unread[i]); n > 0 && (latest == nil || compare(unread[i][n-1].Position, latest.Position) > 0) {
				from, latest = &unread[i], &unread[i][n-1]
			}
		}
		switch {
		case latest == nil:
			return entries, nil, nil
		case len(entries) >= q.Count:
			return entries, &before, nil
		}
		entries, before = append(entries, latest.Entry), latest.Position
		*from = (*from)[:len(*from)-1]
	}
}
