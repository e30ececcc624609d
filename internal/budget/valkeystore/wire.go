package valkeystore

import (
	"encoding/binary"
	"math"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// packer appends values as Lua's struct library reads them, little-endian.
type packer []byte

func (p *packer) byte(b byte) { *p = append(*p, b) }

func (p *packer) flag(set bool) {
	if set {
		p.byte(1)
	} else {
		p.byte(0)
	}
}

// count appends an I4.
func (p *packer) count(n int) { *p = binary.LittleEndian.AppendUint32(*p, uint32(n)) }

// number appends a d. It is exact up to 2^53, which as a time is the year 2255.
func (p *packer) number(n int64) {
	*p = binary.LittleEndian.AppendUint64(*p, math.Float64bits(float64(n)))
}

func (p *packer) times(times ...budget.Micros) {
	for _, t := range times {
		p.number(int64(t))
	}
}

// amount appends an I4i4: the low half and the high half.
func (p *packer) amount(a budget.Amount) { *p = binary.LittleEndian.AppendUint64(*p, uint64(a)) }

// text appends an I4c0, which is all the pieces joined.
func (p *packer) text(pieces ...string) {
	p.count(0)
	start := len(*p)
	for _, piece := range pieces {
		*p = append(*p, piece...)
	}
	binary.LittleEndian.PutUint32((*p)[start-4:], uint32(len(*p)-start))
}

// decodeAmount reads an amount, or 0 from no data.
func decodeAmount(data string) budget.Amount { return (&unpacker{data: data}).amount() }

// unpacker reads what Lua's struct library or a packer wrote. Past the end of
// its data, it returns zeros and is broken.
type unpacker struct {
	data   string
	broken bool
}

func (u *unpacker) take(n int) string {
	if n > len(u.data) {
		u.data, u.broken = "", true
		return "\x00\x00\x00\x00\x00\x00\x00\x00"
	}
	taken := u.data[:n]
	u.data = u.data[n:]
	return taken
}

func (u *unpacker) count() int { return int(binary.LittleEndian.Uint32([]byte(u.take(4)))) }
func (u *unpacker) amount() budget.Amount {
	return budget.Amount(binary.LittleEndian.Uint64([]byte(u.take(8))))
}
func (u *unpacker) time() budget.Micros {
	return budget.Micros(math.Float64frombits(uint64(u.amount())))
}
func (u *unpacker) text() string { return u.take(u.count()) }

func (u *unpacker) err() error {
	if u.broken {
		return budget.ErrMalformed
	}
	return nil
}

// serverClock is the time of a budget, as the script keeps it.
type serverClock struct {
	budget.Instant
	// serial orders the messages. It is the server's time, made to rise with each.
	serial budget.Micros
	// Slots born in this range of serials were dated by a clock that ran behind.
	// Those that expire after suspectAfter count until suspectShift past their fading.
	suspectFrom, suspectTo, suspectAfter, suspectShift budget.Micros
}

func decodeClock(data string) serverClock {
	u := unpacker{data: data}
	c := serverClock{serial: u.time(), Instant: budget.Instant{Wall: u.time(), Running: u.time()}}
	u.take(2 * 8)
	c.suspectFrom, c.suspectTo, c.suspectAfter, c.suspectShift = u.time(), u.time(), u.time(), u.time()
	return c
}

// decodeCounter appends the slots of a stored counter to slots.
func decodeCounter(slots []budget.Slot, data string, clock *serverClock) (revealed string, _ []budget.Slot, _ error) {
	if data == "" {
		return "", slots, nil
	}
	u := unpacker{data: data}
	revealed = u.text()
	for len(u.data) > 0 {
		s := budget.Slot{Born: u.time()}
		u.time() // its name
		s.Expires, s.Fades, s.Member = u.time(), u.time(), uint64(u.time())
		u.count() // its window
		s.Used, s.Held = u.amount(), u.amount()
		if s.Born >= clock.suspectFrom && s.Born < clock.suspectTo && s.Expires > clock.suspectAfter && s.Expires < budget.Never {
			s.Expires = max(s.Expires, s.Fades+clock.suspectShift)
		}
		slots = append(slots, s)
	}
	return revealed, slots, u.err()
}
