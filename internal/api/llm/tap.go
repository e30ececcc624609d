package llm

import (
	"bytes"
	"fmt"
	"io"
	"strconv"

	"github.com/caddy-budget/caddy-budget/internal/pick"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// tap fills in a report from a response's body as it passes to the caller. It
// holds back only the start of an event that it may have to hide.
type tap struct {
	endpoint *Endpoint
	report   *Report
	// hides says that the caller did not ask for the usage event.
	hides bool

	caller io.Writer
	picker *pick.Picker
	// input takes the body, or an event, to the picker. It is nil until the body has shown which it has.
	input io.Writer
	// begun says that the picker has a part of the body, or of an event.
	begun bool
	// emptyLine says that the stream's current line has no text so far.
	emptyLine bool
	held      []byte
	// released says that the current event grew too long to be hidden.
	released bool
	// tail is the end of the stream so far.
	tail [16]byte
}

// maxHeld is many times the length of a usage event.
const maxHeld = 16 << 10

// usageMark is the end of every name of a count, such as "prompt_tokens". It starts
// with a rare letter, so searching for it is far quicker than parsing each event.
var usageMark = []byte(`kens"`)

func (t *tap) open(caller io.Writer) *tap {
	t.caller, t.picker = caller, t.endpoint.picker()
	return t
}

// chooseInput tells JSON from a stream by the body's first letter, because some
// servers send the wrong Content-Type. It returns false while there is only white space.
func (t *tap) chooseInput(data []byte) bool {
	text := bytes.TrimLeft(data, " \t\r\n")
	if len(text) == 0 {
		return false
	}
	switch text[0] {
	case '{':
		t.report.Streams = false
	case 'd', 'e', 'i', 'r', ':': // data, event, id, retry or a comment
		t.report.Streams = true
	}
	if t.input = t.picker; t.report.Streams {
		t.input = t.picker.For("text/event-stream")
	}
	return true
}

func (t *tap) Write(data []byte) (int, error) {
	if t.input == nil && !t.chooseInput(data) {
		return t.caller.Write(data)
	}
	if !t.report.Streams {
		t.parse(data)
		return t.caller.Write(data)
	}
	fresh := min(len(data), len(t.tail))
	copy(t.tail[:], t.tail[fresh:])
	copy(t.tail[len(t.tail)-fresh:], data[len(data)-fresh:])

	passed, at := 0, 0 // data[passed:at] is still to be written, in one piece
	for at < len(data) {
		length, ended := t.eventEnd(data[at:])
		event := data[at : at+length]
		if t.begun || !ended || !t.report.Answered || bytes.Contains(event, usageMark) {
			t.parse(event)
			onlyUsage := ended && t.observe()
			switch hideable := t.hides && !t.released; {
			case hideable && onlyUsage:
				t.pass(data[passed:at])
				t.held, passed = t.held[:0], at+length
			case hideable && !ended && len(t.held)+length <= maxHeld:
				t.pass(data[passed:at])
				t.held, passed = append(t.held, event...), at+length
			default:
				t.pass(t.held) // only the first event in data can have a held start, so the order is kept
				t.held, t.released = t.held[:0], !ended
			}
		}
		at += length
	}
	t.pass(data[passed:])
	return len(data), nil
}

// eventEnd returns the length of data up to the end of the empty line that ends an event.
func (t *tap) eventEnd(data []byte) (length int, ended bool) {
	for length < len(data) {
		rest := data[length:]
		end := 0
		if rest[0] != '\n' {
			if end = bytes.IndexByte(rest, '\n'); end < 0 {
				t.emptyLine = t.emptyLine && string(rest) == "\r"
				break
			}
		}
		ended, t.emptyLine = t.emptyLine && (end == 0 || end == 1 && rest[0] == '\r'), true
		if length += end + 1; ended {
			return length, true
		}
	}
	return len(data), false
}

func (t *tap) pass(data []byte) {
	if len(data) > 0 {
		_, _ = t.caller.Write(data) // it never fails
	}
}

func (t *tap) parse(data []byte) {
	t.begun = true
	_, _ = t.input.Write(data) // it never fails
}

func (t *tap) observe() (onlyUsage bool) {
	onlyUsage = t.endpoint.Observe(t.report, t.picker)
	t.picker.Reset()
	t.begun = false
	return onlyUsage
}

func (t *tap) Close() error {
	if t.picker == nil {
		return nil
	}
	if !t.begun || !t.observe() {
		t.pass(t.held)
	}
	// A running count is the final one if the stream has come to its proper end.
	if r := t.report; r.Usage.Output > 0 && bytes.HasSuffix(bytes.TrimSpace(t.tail[:]), []byte("[DONE]")) {
		r.Final = true
	}
	t.endpoint.pickers.Put(t.picker)
	t.picker, t.input, t.held = nil, nil, nil
	return nil
}

func (e *Endpoint) picker() *pick.Picker {
	if p, ok := e.pickers.Get().(*pick.Picker); ok {
		return p
	}
	return pick.New(e.Paths)
}

// Count returns a reported number of tokens, or 0 if there is none.
func (r *Report) Count(v strictjson.Value) int64 {
	if v.Null() {
		return 0
	}
	n, err := strconv.ParseFloat(string(v), 64)
	if err != nil || n != 0 && !isCount(n) {
		r.Err = fmt.Errorf("%.40q is not a number of tokens", string(v))
		return 0
	}
	return int64(n)
}
