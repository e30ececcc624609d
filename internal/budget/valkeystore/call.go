package valkeystore

import (
	"bytes"
	_ "embed" // the script
	"encoding/binary"
	"slices"

	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var (
	//go:embed counters.lua
	countersLua string
	//go:embed call.lua
	callLua string

	script = valkey.NewLuaScript(countersLua + callLua)
)

// The steps of a call, as call.lua numbers and describes them.
const (
	stepClose byte = iota + 1
	stepRelease
	stepExcess
	stepMove
	stepRequests
	stepJournal
	stepTally
	stepSet
	stepGrant
	stepClear
	stepCarry
	stepTidy
	stepAdopt
)

// The tests that the script can put a counter to.
const (
	testThreshold byte = iota
	testAlways
	testNever
)

// What the script says of a request, and of each of its charges.
const (
	verdictAdmitted = 1
	verdictPaused   = 2

	flagOverflowed = 1
	flagKnown      = 2
)

// call is one run of the script: all that a lane has to say at one moment. Its
// steps name tables, counters and owners by their number, from 1.
type call struct {
	lane     *lane
	tables   []*table
	limits   []callLimit
	owners   []string
	counters []counterID
	numbers  map[counterID]int
	// declared holds the counters as the script reads them.
	declared packer
	steps    packer
	// body describes the requests to reserve, for whoever must settle them in our place.
	body budget.Encoder

	// run is where the last stepRequests has its count, so that a request like
	// the one before it takes no step of its own.
	run      int
	verdicts int // how many bytes of them the script will return
	moves    int
}

type counterID struct {
	table *table
	key   string
}

// callLimit is a limit that the call charges.
type callLimit struct {
	limit *budget.Limit
	table int
}

// reset makes the call an empty one that keeps its buffers.
func (c *call) reset() {
	clear(c.numbers)
	*c = call{
		lane: c.lane, numbers: c.numbers, owners: append(c.owners[:0], c.lane.owner), counters: c.counters[:0],
		declared: c.declared[:0], steps: c.steps[:0], body: c.body[:0],
	}
}

func numberIn[T comparable](list *[]T, item T) int {
	if i := slices.Index(*list, item); i >= 0 {
		return i + 1
	}
	*list = append(*list, item)
	return len(*list)
}

// limit returns the index of l in c.limits.
func (c *call) limit(l *budget.Limit) int {
	for i := range c.limits {
		if c.limits[i].limit == l {
			return i
		}
	}
	c.limits = append(c.limits, callLimit{l, numberIn(&c.tables, c.lane.tableOf(l))})
	return len(c.limits) - 1
}

func (c *call) tableOf(l *budget.Limit) *table { return c.tables[c.limits[c.limit(l)].table-1] }

// counter returns the number of a counter, whose slots the reply will then hold.
func (c *call) counter(t *table, key, revealed string) int {
	id := counterID{t, key}
	number, ok := c.numbers[id]
	if !ok {
		c.counters = append(c.counters, id)
		number = len(c.counters)
		c.numbers[id] = number
		c.declared.count(numberIn(&c.tables, t))
		c.declared.flag(key == budget.OverflowKey)
		c.declared.text(key)
		c.declared.text(revealed)
	}
	return number
}

// step starts a step, and returns where to write its operands.
func (c *call) step(step byte) *packer {
	c.run = 0
	c.steps.byte(step)
	return &c.steps
}

// charge writes a charge as the test that its counter must pass and the cost to add.
func (c *call) charge(charge *budget.Charge) {
	l, p := charge.Limit, &c.steps
	number := c.limits[c.limit(l)].table
	t, counter, maxKeys := c.tables[number-1], 0, 0
	if counted(l) {
		counter = c.counter(t, charge.Key, charge.Revealed)
		if !l.Shared() && !charge.Listed && l.MaxKeys > 0 {
			maxKeys = l.MaxKeys
			c.counter(t, budget.OverflowKey, "")
		}
	}
	most, test := charge.Amount-max(charge.Cost, 1), testThreshold
	switch {
	case l.Shadow:
		test = testAlways
	case charge.Cost >= budget.TooMuch, counter == 0 && most < 0:
		test = testNever
	case charge.Amount == budget.Unlimited, counter == 0:
		test = testAlways
	}
	p.count(number)
	p.count(counter)
	p.number(int64(maxKeys))
	p.byte(test)
	p.amount(most)
	p.amount(charge.Cost)
	p.number(int64(charge.Member))
	p.flag(charge.Amount > 0)
}

// request adds a request to judge, and returns where its verdicts will be. All
// that are reserving must come before any that is not.
func (c *call) request(r *budget.Request, reserving bool) (offset int) {
	previous, start := c.run, len(c.steps)
	p := c.step(stepRequests)
	c.run = len(*p)
	p.count(1)
	p.flag(reserving)
	p.count(len(r.Charges))
	for i := range r.Charges {
		c.charge(&r.Charges[i])
	}
	if previous != 0 && bytes.Equal((*p)[previous+4:start], (*p)[c.run+4:]) {
		binary.LittleEndian.PutUint32((*p)[previous:], binary.LittleEndian.Uint32((*p)[previous:])+1)
		*p, c.run = (*p)[:start], previous
	}
	if reserving {
		c.describe(r)
	}
	offset = c.verdicts
	c.verdicts += 1 + len(r.Charges)
	return offset
}

func (c *call) journal(shelf, count int, entries []byte) {
	p := c.step(stepJournal)
	p.byte(byte(shelf + 1))
	p.count(count)
	p.count(len(entries))
	*p = append(*p, entries...)
}

// record adds one entry to the journal.
func (c *call) record(entry budget.Entry) {
	var e budget.Encoder
	e.Int(c.lane.entries.Add(1))
	e.Entry(&entry)
	c.journal(shelfMain, 1, e)
}

// tally adds to a figure of the history, and to the limit's total if it is spending.
func (c *call) tally(at budget.Micros, figure, limit string, amount budget.Amount) {
	if amount == 0 {
		return
	}
	p := c.step(stepTally)
	p.text(historyField(budget.HourOf(at), figure, limit))
	if figure == figureSpent && limit != "" {
		p.text(fieldSpent + limit)
	} else {
		p.text("")
	}
	p.amount(amount)
}

// set sets a field of the budget's state, or deletes it if value is empty.
func (c *call) set(field, value string) {
	p := c.step(stepSet)
	p.text(field)
	p.text(value)
}

// arguments completes the call, after a header, for a server whose time is about wall.
func (c *call) arguments(header packer, wall budget.Micros) (keys, args []string) {
	k, p := &c.lane.keys, &header
	keys = append(make([]string, 0, 6+3*len(c.tables)+len(c.owners)),
		k.state, c.owners[0]+":last", k.owners, k.history, k.shelves[shelfMain], k.shelves[shelfRefunds])
	p.count(len(c.tables))
	for _, t := range c.tables {
		p.count(len(keys) + 1)
		keys = append(keys, t.keys[:]...)
		p.text(t.field)
		p.text(t.refusedField)
		w := t.window.Load()
		if w == nil {
			p.count(0)
			p.times(0, 0, 0, 0, 0)
			continue
		}
		span, length := w.Span(wall), w.Length(wall)
		if w.Calendar() {
			length = 0
		}
		p.count(w.sum)
		p.times(span.From, span.To, span.Expires, length, w.Life(wall))
	}
	p.count(len(c.counters))
	*p = append(*p, c.declared...)
	p.count(len(c.owners))
	for _, owner := range c.owners {
		keys = append(keys, owner)
		p.count(len(keys))
	}
	p.number(int64(c.lane.store.options.journalCap))
	return keys, []string{valkey.BinaryString(header), string(c.steps), c.describedBody()}
}

// reply is the script's answer to a call.
type reply struct {
	call   *call
	status string
	clock  serverClock
	paused bool
	// previous is the number of the last call that the server remembers from this gateway.
	previous int64
	// head is the head of the call's flight, and moves has two bytes for each stepMove.
	head, moves string
	// slots holds each counter as the call left it.
	slots [][]budget.Slot
}

// The statuses of a reply. After the first two, nothing has been done.
const (
	statusEmpty    = "empty"    // the server has no state for the budget
	statusStale    = "stale"    // the call was dated for another day
	statusCreated  = "created"  // the call has made the budget's state
	statusRepeated = "repeated" // an earlier attempt did it
	statusMore     = "more"     // there is more to tidy
)

func (c *call) decode(result valkey.ValkeyResult) (*reply, error) {
	values, err := result.ToArray()
	if err != nil {
		return nil, err
	}
	text := func(i int) string {
		if i >= len(values) {
			return ""
		}
		s, _ := values[i].ToString() // the script returns nothing else there
		return s
	}
	r := &reply{call: c, status: text(0), clock: decodeClock(text(1)), paused: text(3) != ""}
	const fixed = 5
	if len(values) != fixed+len(c.counters) {
		if r.status != statusEmpty && r.status != statusStale {
			return nil, budget.ErrMalformed
		}
		return r, nil
	}
	if outcome := (unpacker{data: text(2)}); outcome.data != "" {
		r.head = outcome.text()
		r.moves = outcome.data
	}
	if r.previous, err = values[4].AsInt64(); err != nil {
		return nil, err
	}
	r.slots = make([][]budget.Slot, len(c.counters))
	for i := range r.slots {
		data := text(fixed + i)
		if _, r.slots[i], err = decodeCounter(make([]budget.Slot, 0, len(data)/slotSize), data, &r.clock); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// slotsOf returns the slots of a counter that the call names, and nil for any other.
func (r *reply) slotsOf(t *table, key string) []budget.Slot {
	if number, ok := r.call.numbers[counterID{t, key}]; ok {
		return r.slots[number-1]
	}
	return nil
}
