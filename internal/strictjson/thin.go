package strictjson

import (
	"bytes"
	"encoding/binary"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Nearly all of a large body is text that nobody asks for, and the decoder looks at
// it byte by byte. So long strings are checked here, several times faster, and the
// decoder is given the body without them.

const (
	// thinFrom is the size of a body from which that pays, and longString that of a string.
	thinFrom   = 16 << 10
	longString = 256
	// leftOut stands for a long string. A body that has it anyway is only read more slowly.
	leftOut = `"\u0000"`
)

// thin returns a body with leftOut for each long value that is certainly a valid
// string, or nil if it has none.
func thin(body []byte) (thinned []byte) {
	copied := 0
	for at := 0; ; {
		length := bytes.IndexByte(body[at:], '"')
		if length < 0 {
			break
		}
		start := at + length
		if at = StringEnd(body, start); at < 0 {
			break
		}
		if at-start > longString && !bytes.HasPrefix(bytes.TrimLeft(body[at:], " \t\r\n"), []byte(":")) && isPlain(body[start+1:at-1]) {
			thinned, copied = append(append(thinned, body[copied:start]...), leftOut...), at
		}
	}
	if thinned == nil {
		return nil
	}
	return append(thinned, body[copied:]...)
}

// StringEnd returns the offset after the string whose opening quote is at start,
// or -1 if it does not end. It does not check what is between the quotes.
func StringEnd(body []byte, start int) int {
	for at := start + 1; ; {
		length := bytes.IndexByte(body[at:], '"')
		if length < 0 {
			return -1
		}
		at += length + 1
		slashes := 0
		for body[at-2-slashes] == '\\' {
			slashes++
		}
		if slashes%2 == 0 {
			return at
		}
	}
}

// isPlain reports whether text is valid between quotes. It leaves escaped surrogates to the decoder.
func isPlain(text []byte) bool {
	if hasControl(text) || !utf8.Valid(text) {
		return false
	}
	for {
		_, escape, found := bytes.Cut(text, []byte{'\\'})
		if !found {
			return true
		}
		if text = escape[1:]; strings.IndexByte(`"\/bfnrt`, escape[0]) >= 0 {
			continue
		}
		if escape[0] != 'u' || len(text) < 4 {
			return false
		}
		if code, err := strconv.ParseUint(string(text[:4]), 16, 16); err != nil || !utf8.ValidRune(rune(code)) {
			return false
		}
	}
}

// hasControl reports whether a byte is below 0x20. It looks at eight at a time.
func hasControl(text []byte) bool {
	const ones = 0x0101010101010101
	var below uint64
	for ; len(text) >= 8; text = text[8:] {
		word := binary.LittleEndian.Uint64(text)
		below |= (word - 0x20*ones) &^ word
	}
	return below&(0x80*ones) != 0 || bytes.ContainsFunc(text, func(c rune) bool { return c < 0x20 })
}
