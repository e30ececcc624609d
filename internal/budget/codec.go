package budget

import (
	"encoding/binary"
	"errors"
)

// Encoder appends values in the form that stores keep them in: numbers as
// varints, and text after its length. That form is part of the ledger's format.
type Encoder []byte

// Int appends a number.
func (e *Encoder) Int(n int64) { *e = binary.AppendVarint(*e, n) }

// Text appends a string.
func (e *Encoder) Text(s string) {
	e.Int(int64(len(s)))
	*e = append(*e, s...)
}

// Entry appends a journal entry. Details, if there are any, come before the
// lines, after their number negated. So an entry of format 1, which had no
// details, is also one of format 2.
func (e *Encoder) Entry(entry *Entry) {
	e.Int(int64(entry.At))
	e.Text(entry.Budget)
	e.Text(string(entry.Action))
	e.Text(string(entry.Outcome))
	e.Text(entry.Origin)
	e.Text(entry.Size)
	e.Text(entry.RequestID)
	e.Int(int64(entry.Cost))
	e.Int(int64(entry.Status))
	if len(entry.Details) > 0 {
		e.Int(-int64(len(entry.Details)))
		for _, detail := range entry.Details {
			e.Text(detail.Name)
			e.Text(detail.Value)
		}
	}
	e.Int(int64(len(entry.Lines)))
	for i := range entry.Lines {
		line := &entry.Lines[i]
		e.Text(line.Limit)
		e.Text(line.Key)
		e.Text(line.Revealed)
		e.Int(int64(line.Amount))
	}
}

// ErrMalformed is a Decoder's error for data that no Encoder wrote.
var ErrMalformed = errors.New("a record is malformed")

// Decoder reads what an Encoder wrote. After a failure, it has no Data left and
// returns zero values, so Err needs checking only once.
type Decoder struct {
	Data []byte
	Err  error
}

// Fail marks the data as malformed.
func (d *Decoder) Fail() { d.Data, d.Err = nil, ErrMalformed }

// Int reads a number.
func (d *Decoder) Int() int64 {
	n, size := binary.Varint(d.Data)
	if size <= 0 {
		d.Fail()
		return 0
	}
	d.Data = d.Data[size:]
	return n
}

// Count reads the length of a list whose items each take a byte or more.
func (d *Decoder) Count() int { return d.count(d.Int()) }

func (d *Decoder) count(n int64) int {
	if n < 0 || n > int64(len(d.Data)) {
		d.Fail()
		return 0
	}
	return int(n)
}

// Bytes reads a string without copying it.
func (d *Decoder) Bytes() []byte {
	n := d.Count()
	b := d.Data[:n]
	d.Data = d.Data[n:]
	return b
}

// Text reads a string.
func (d *Decoder) Text() string { return string(d.Bytes()) }

// Entry reads a journal entry.
func (d *Decoder) Entry() Entry {
	entry := Entry{
		At: Micros(d.Int()), Budget: d.Text(), Action: Action(d.Text()), Outcome: Outcome(d.Text()),
		Origin: d.Text(), Size: d.Text(), RequestID: d.Text(), Cost: Amount(d.Int()), Status: int(d.Int()),
	}
	n := d.Int()
	if n < 0 {
		for range d.count(-n) {
			entry.Details = append(entry.Details, Detail{Name: d.Text(), Value: d.Text()})
		}
		n = d.Int()
	}
	for range d.count(n) {
		entry.Lines = append(entry.Lines, Line{Limit: d.Text(), Key: d.Text(), Revealed: d.Text(), Amount: Amount(d.Int())})
	}
	return entry
}
