package valkeystore

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// dayID names the totals of one limit on one day.
type dayID struct {
	limit string
	date  budget.Date
}

// total adds to what a key has spent on a day.
func (m *message) total(day dayID, key, revealed string, spent budget.Amount) {
	p := m.step(stepTotal)
	p.count(numberIn(&m.keys, m.lane.keys.day(day)))
	p.count(int(day.date))
	p.text(key)
	p.text(revealed)
	p.amount(spent)
}

// history adds to a figure of the history, and to the limit's total if it is spending.
func (m *message) history(at budget.Micros, figure, limit string, amount budget.Amount) {
	if amount == 0 {
		return
	}
	p := m.step(stepHistory)
	var hour [20]byte
	p.text(string(strconv.AppendInt(hour[:0], int64(budget.HourOf(at)), 10)), " ", figure, " ", limit)
	if figure == figureSpent && limit != "" {
		p.text(fieldSpent, limit)
	} else {
		p.text()
	}
	p.amount(amount)
}

// Report implements budget.Store.
func (s *Store) Report(ctx context.Context, q budget.ReportQuery) ([]budget.ReportRow, error) {
	l, err := s.lane(q.Limit.Budget)
	if err != nil {
		return nil, err
	}
	clock, state, err := l.readState()
	// The totals lack the old journal until an upgrade is complete, so help it along.
	if last := state[fieldUpgraded]; last != "" {
		err = l.totalOldJournal(ctx, last)
	}
	if err != nil {
		return nil, err
	}
	report := budget.NewReport(q, clock.Wall, s.retain())
	from, to := report.Days()
	days, err := l.days(ctx, from, to)
	if err != nil {
		return nil, err
	}
	days = slices.DeleteFunc(days, func(day valkey.ZScore) bool {
		return day.Member != l.keys.day(dayID{q.Limit.Name, budget.Date(day.Score)})
	})
	// A day may have ten thousand keys, so only so many are asked for at once.
	atOnce := 8
	if q.Key != "" || q.Limit.Shared() {
		atOnce = 1000
	}
	var mu sync.Mutex
	for some := range slices.Chunk(days, atOnce) {
		if err := concurrently(some, func(_ int, day valkey.ZScore) error {
			totals, err := s.dayTotals(ctx, day.Member, q.Key)
			mu.Lock()
			defer mu.Unlock()
			for key, value := range totals {
				u := unpacker{data: value}
				spent := u.amount()
				report.Add(budget.ReportRow{Day: budget.Date(day.Score), Key: key, Revealed: u.data, Spent: spent})
			}
			return err
		}); err != nil {
			return nil, err
		}
	}
	return report.Rows(), nil
}

// dayTotals returns the total of one key, or with no key, of all.
func (s *Store) dayTotals(ctx context.Context, hash, key string) (map[string]string, error) {
	if key == "" {
		return s.hash(ctx, hash)
	}
	return s.fields(ctx, hash, []string{key})
}

// days returns the keys of the day totals of all limits, each with its date.
func (l *lane) days(ctx context.Context, from, to budget.Date) ([]valkey.ZScore, error) {
	return ask(ctx, l.store, func(ctx context.Context, c valkey.Client) ([]valkey.ZScore, error) {
		return c.Do(ctx, c.B().Zrange().Key(l.keys.days).Min(strconv.Itoa(int(from))).Max(strconv.Itoa(int(to))).Byscore().Withscores().Build()).AsZScores()
	})
}

// History implements budget.Store.
func (s *Store) History(ctx context.Context, name string, since budget.Micros) ([]budget.Hour, error) {
	lanes, err := s.lanesOf(ctx, name)
	if err != nil {
		return nil, err
	}
	each := make([][]budget.Hour, len(lanes))
	if err := concurrently(lanes, func(i int, l *lane) (err error) {
		each[i], err = l.history(ctx, since)
		return err
	}); err != nil {
		return nil, err
	}
	hours := slices.Concat(each...)
	budget.SortHours(hours)
	return hours, nil
}

func (l *lane) history(ctx context.Context, since budget.Micros) (hours []budget.Hour, _ error) {
	clock, err := l.sync()
	if err != nil {
		return nil, err
	}
	fields, err := l.store.hash(ctx, l.keys.history)
	if err != nil {
		return nil, err
	}
	since = budget.HourOf(max(since, clock.Wall-l.store.retain()))
	index := map[hourID]int{}
	for field, value := range fields {
		start, figure, limit := parseHistoryField(field)
		if start < since {
			continue
		}
		i, ok := index[hourID{start, limit}]
		if !ok {
			i, hours = len(hours), append(hours, budget.Hour{Start: start, Budget: l.name, Limit: limit})
			index[hourID{start, limit}] = i
		}
		switch amount := decodeAmount(value); figure {
		case figureSpent:
			hours[i].Spent = amount
		case figureRefused:
			hours[i].Refused = int64(amount)
		case figureShadowRefused:
			hours[i].ShadowRefused = int64(amount)
		}
	}
	return hours, nil
}

// prune deletes the history and the day totals from before horizon.
func (l *lane) prune(ctx context.Context, horizon budget.Micros) error {
	days, err := l.days(ctx, 0, math.MaxInt32)
	if err != nil {
		return err
	}
	oldest := budget.DateOf(horizon, time.UTC) - 1 // which is not over yet in some time zone
	_, err = ask(ctx, l.store, func(ctx context.Context, c valkey.Client) (int64, error) {
		var changes valkey.Commands
		for _, day := range days {
			if budget.Date(day.Score) < oldest {
				changes = append(changes, c.B().Unlink().Key(day.Member).Build(), c.B().Zrem().Key(l.keys.days).Member(day.Member).Build())
			} else if retain := l.store.retain().Seconds(); retain > int64(grace.Seconds()) {
				// retain may have been raised by more than the expiry allows for.
				changes = append(changes, c.B().Expire().Key(day.Member).Seconds(retain+int64(grace.Seconds())).Build())
			}
		}
		fields, err := c.Do(ctx, c.B().Hkeys().Key(l.keys.history).Build()).AsStrSlice()
		fields = slices.DeleteFunc(fields, func(field string) bool {
			start, _, _ := parseHistoryField(field)
			return start >= budget.HourOf(horizon)
		})
		if len(fields) > 0 {
			changes = append(changes, c.B().Hdel().Key(l.keys.history).Field(fields...).Build())
		}
		for _, result := range c.DoMulti(ctx, changes...) {
			err = cmp.Or(err, result.Error())
		}
		return 0, err
	})
	return err
}

// totalOldJournal adds the charges that format 1 journalled, up to the chunk with
// the serial last, to the day totals. A memo makes each count once, whichever
// gateways do this and wherever they are killed.
func (l *lane) totalOldJournal(ctx context.Context, last string) error {
	for {
		done, err := l.memo(ctx, memoTotalled)
		if err != nil {
			return err
		}
		chunks, err := ask(ctx, l.store, func(ctx context.Context, c valkey.Client) ([]valkey.XRangeEntry, error) {
			return c.Do(ctx, c.B().Xrange().Key(l.keys.shelves[budget.ShelfCharges]).Start("("+cmp.Or(done, "0-0")).End(last).Count(64).Build()).AsXRange()
		})
		if err != nil {
			return err
		} else if len(chunks) == 0 {
			return l.do(func(m *message) { m.setState(fieldUpgraded, "") }, nil)
		}
		if err := l.do(func(m *message) {
			m.swapMemo(memoTotalled, done, chunks[len(chunks)-1].ID, 0, func() { m.totalChunks(chunks) })
		}, nil); err != nil {
			return err
		}
	}
}

func (m *message) totalChunks(chunks []valkey.XRangeEntry) {
	for _, chunk := range chunks {
		for _, placed := range m.lane.readChunk(chunk) {
			e := &placed.Entry
			for _, line := range e.Lines {
				if e.Action == budget.ActionCharge && line.Amount > 0 {
					m.total(dayID{line.Limit, budget.DateOf(e.At, m.lane.zoneOf(line.Limit))}, line.Key, line.Revealed, line.Amount)
				}
			}
		}
	}
}
