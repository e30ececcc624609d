package pick

import (
	"bytes"
	"io"
	"strings"
)

// For returns the writer for a body of that content type: the Picker itself, or
// for server-sent events one that passes it each event's data as a text.
func (p *Picker) For(contentType string) io.Writer {
	if strings.Contains(strings.ToLower(contentType), "event-stream") {
		return &events{picker: p}
	}
	return p
}

const dataField = "data:"

type events struct {
	picker *Picker
	// matched is how much of dataField the line starts with, or -1 if it starts otherwise.
	matched int
	afterCR bool
}

func (e *events) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		c, afterCR := rest[0], e.afterCR
		e.afterCR = c == '\r'
		length := 1
		switch {
		case c == '\n' && afterCR:
		case c == '\n' || c == '\r':
			e.endLine()
		case e.matched == 0 && c >= 0xbb: // a byte order mark
		case e.matched < 0 || e.matched == len(dataField):
			if length = lineLength(rest); e.matched > 0 {
				_, _ = e.picker.Write(rest[:length])
			}
		case c == dataField[e.matched]:
			e.matched++
		default:
			e.matched = -1
		}
		rest = rest[length:]
	}
	return len(data), nil
}

func (e *events) endLine() {
	switch e.matched {
	case 0:
		e.picker.Restart()
	case len(dataField):
		_, _ = e.picker.Write([]byte{'\n'})
	}
	e.matched = 0
}

func lineLength(data []byte) int {
	for _, end := range []byte{'\n', '\r'} {
		if at := bytes.IndexByte(data, end); at >= 0 {
			data = data[:at]
		}
	}
	return len(data)
}
