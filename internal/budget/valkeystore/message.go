package valkeystore

import (
	"bytes"
	"context"
	_ "embed" // the script
	"encoding/binary"
	"slices"

	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

var (
	//go:embed counters.lua
	countersLua string
	//go:embed steps.lua
	stepsLua string
	//go:embed apply.lua
	applyLua string

	script = valkey.NewLuaScript("#!lua\n" + countersLua + stepsLua + applyLua)
	// fullScript is the same script for a server that is out of memory, which refuses the other.
	fullScript = valkey.NewLuaScript("#!lua flags=allow-oom\n" + countersLua + stepsLua + applyLua)
)

// The steps of a message, as steps.lua numbers and describes them.
const (
	stepClose byte = iota + 1
	stepRelease
	stepExcess
	stepMove
	stepRequests
	stepJournal
	stepHistory
	stepState
	stepGrant
	stepClear
	stepCarry
	stepTidy
	stepAdopt
	stepTotal
	stepMemo
	stepAmount
	stepRefused
	stepGrow
	stepRenew
	stepInherit
	stepShrink
)

// The tests that the script can put a charge to.
const (
	testRoom byte = iota
	testPasses
	testFails
)

// message is the input for one run of the script: all that a lane has to say at
// one moment. Its steps name keys, tables, counters and owners by their number, from 1.
type message struct {
	lane     *lane
	keys     []string
	tables   []*table
	limits   []messageLimit
	owners   []string
	counters []messageCounter
	numbers  map[counterID]int
	// header and steps are the script's first two arguments.
	header, steps packer
	// requests describes the requests to reserve, for whoever must settle them in
	// our place. body is the script's third argument, which holds that.
	requests, body budget.Encoder

	// run is where the last stepRequests has its count, so that a request like
	// the one before it takes no step of its own.
	run int
	// verdicts is how many bytes of them the script will return, and results how many results.
	verdicts, results int
	// amended holds the flights to which a step may add parts.
	amended []amendment

	reply reply
}

type counterID struct {
	table *table
	key   string
}

type messageCounter struct {
	counterID
	revealed string
}

// messageLimit is a limit that the message charges.
type messageLimit struct {
	limit *budget.Limit
	table int
}

// reset empties the message, and keeps its buffers.
func (m *message) reset() {
	clear(m.numbers)
	l, k := m.lane, &m.lane.keys
	*m = message{
		lane: l, numbers: m.numbers, tables: m.tables[:0], limits: m.limits[:0], owners: append(m.owners[:0], l.owner), counters: m.counters[:0],
		keys: append(append(m.keys[:0], k.state, l.last, k.owners, k.history, k.days, k.memos, k.memoEnds), k.shelves[:]...),

		header: m.header, steps: m.steps[:0], requests: m.requests[:0], body: m.body[:0], reply: m.reply,
	}
}

func numberIn[T comparable](list *[]T, item T) int {
	if i := slices.Index(*list, item); i >= 0 {
		return i + 1
	}
	*list = append(*list, item)
	return len(*list)
}

// limit returns the index of l in m.limits.
func (m *message) limit(l *budget.Limit) int {
	for i := range m.limits {
		if m.limits[i].limit == l {
			return i
		}
	}
	m.limits = append(m.limits, messageLimit{l, numberIn(&m.tables, m.lane.tableOf(l))})
	return len(m.limits) - 1
}

func (m *message) tableOf(l *budget.Limit) *table { return m.tables[m.limits[m.limit(l)].table-1] }

// counter returns the number of a counter, which the reply will then hold.
func (m *message) counter(t *table, key, revealed string) int {
	id := counterID{t, key}
	number, ok := m.numbers[id]
	if !ok {
		m.counters = append(m.counters, messageCounter{counterID: id})
		number = len(m.counters)
		m.numbers[id] = number
		numberIn(&m.tables, t)
	}
	if revealed != "" {
		m.counters[number-1].revealed = revealed
	}
	return number
}

// step starts a step, and returns where to write its operands.
func (m *message) step(step byte) *packer {
	m.run = 0
	m.steps.byte(step)
	return &m.steps
}

// result returns the index in reply.results of the result of the step just written.
func (m *message) result() int {
	m.results++
	return m.results - 1
}

// guard ends a step that may skip others: those that write adds. They return no results.
func (m *message) guard(write func()) {
	m.steps.count(0)
	start := len(m.steps)
	write()
	binary.LittleEndian.PutUint32(m.steps[start-4:], uint32(len(m.steps)-start))
}

// charge writes a cost, and what the script needs to judge it on the counter of c.
func (m *message) charge(c *budget.Charge, cost budget.Amount) {
	l, p := c.Limit, &m.steps
	number := m.limits[m.limit(l)].table
	t, counter, maxKeys := m.tables[number-1], 0, 0
	if counted(l) {
		counter = m.counter(t, c.Key, c.Revealed)
		if mayShare(c) {
			maxKeys = l.MaxKeys
			m.counter(t, budget.OverflowKey, "")
		}
	}
	test := testRoom
	switch {
	case l.Shadow:
		test = testPasses
	case cost >= budget.TooMuch, counter == 0 && max(cost, 1) > c.Amount:
		test = testFails
	case counter == 0:
		test = testPasses
	}
	p.count(number)
	p.count(counter)
	p.number(int64(maxKeys))
	p.byte(test)
	p.amount(c.Amount)
	p.amount(cost)
	p.number(int64(c.Member))
}

// mayShare is Charge.MayShare, for a limit that has a MaxKeys.
func mayShare(c *budget.Charge) bool { return c.Limit.MaxKeys > 0 && c.MayShare() }

// inherit comes before a step that may make a counter without judging a request.
func (m *message) inherit(t *table, key, revealed string) {
	m.counter(t, budget.OverflowKey, "")
	m.step(stepInherit).count(m.counter(t, key, revealed))
}

// request adds a request to judge, and returns where its verdicts will be. All
// that are reserving must come before any that is not.
func (m *message) request(r *budget.Request, reserving bool) (offset int) {
	previous, start := m.run, len(m.steps)
	p := m.step(stepRequests)
	m.run = len(*p)
	p.count(1)
	p.flag(reserving)
	p.count(len(r.Charges))
	for i := range r.Charges {
		m.charge(&r.Charges[i], r.Charges[i].Cost)
	}
	if previous != 0 && bytes.Equal((*p)[previous+4:start], (*p)[m.run+4:]) {
		binary.LittleEndian.PutUint32((*p)[previous:], binary.LittleEndian.Uint32((*p)[previous:])+1)
		*p, m.run = (*p)[:start], previous
	}
	if reserving {
		m.describe(r)
	}
	offset = m.verdicts
	m.verdicts += 1 + len(r.Charges)
	return offset
}

// setState sets a field of the budget's state, or deletes it if value is empty.
func (m *message) setState(field, value string) {
	p := m.step(stepState)
	p.text(field)
	p.text(value)
}

// send completes the header for a server whose time is about wall, and makes one attempt.
func (m *message) send(ctx context.Context, wall budget.Micros, full bool) (*reply, error) {
	s, p, keys := m.lane.store, &m.header, m.keys
	p.count(len(m.tables))
	for _, t := range m.tables {
		p.count(len(keys) + 1)
		keys = append(keys, t.counters, t.live, t.fading, t.order, t.amounts)
		p.text(t.field)
		p.text(t.amountsField)
		t.window.Load().write(p, wall)
	}
	p.count(len(m.counters))
	for _, c := range m.counters {
		p.count(numberIn(&m.tables, c.table))
		p.flag(c.key == budget.OverflowKey)
		p.text(c.key)
		p.text(c.revealed)
	}
	p.count(len(m.owners))
	for _, owner := range m.owners {
		p.count(numberIn(&keys, owner))
	}
	m.keys = keys[:len(m.keys)] // the buffer, for the next message
	p.number(int64(s.options.journalCap))
	p.count(budget.ReportedKeys)
	p.text(budget.OtherKey)

	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	client, err := s.usable(ctx)
	if err != nil {
		return nil, err
	}
	run := script
	if full {
		run = fullScript
	}
	args := []string{valkey.BinaryString(m.header), valkey.BinaryString(m.steps), valkey.BinaryString(m.flightBody())}
	values, err := run.Exec(ctx, client, keys, args).ToArray()
	if err != nil {
		// The client may still hold the command, so its bytes must not be written over.
		m.header, m.steps, m.body = nil, slices.Clone(m.steps), slices.Clone(m.body)
		return nil, err
	}
	return &m.reply, m.reply.decode(m, values, full)
}
