// Package pick takes a few values out of JSON as it passes, at any size and in
// constant memory. A decoder will not do for that: it holds each token whole, and
// one string can be most of an answer.
//
// It does not validate. What is not JSON yields no values, or ones that do not parse.
package pick

import (
	"bytes"
	"math/bits"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

const (
	// MaxPaths is how many paths one Picker can follow.
	MaxPaths = 64
	// maxValue and maxName bound what is kept. Anything longer counts as not there.
	maxValue = 64 << 10
	maxName  = 1 << 10
)

// Paths is a list of paths, each split into its steps.
type Paths [][]string

// NewPaths reads up to MaxPaths paths of names and array indexes, joined by dots.
// A last step of "#" asks for an array's length.
func NewPaths(paths ...string) Paths {
	split := make(Paths, len(paths))
	for i, path := range paths {
		split[i] = strings.Split(path, ".")
	}
	return split
}

// pathSet has a bit for each path.
type pathSet uint64

func (s pathSet) each(yield func(int) bool) {
	for ; s != 0 && yield(bits.TrailingZeros64(uint64(s))); s &= s - 1 {
	}
}

// Picker is a writer of JSON texts, one after another. Where several have a value
// at a path, the last one that is not null counts.
type Picker struct {
	paths  Paths
	values []value

	open []container
	// skipped counts the open containers that no path leads into.
	skipped int
	token   token
	escaped bool
	name    []byte
	// ending holds the paths that end at the scalar or skipped container being read.
	ending pathSet
	// copying holds the paths whose value is being read.
	copying pathSet
}

type value struct {
	picked, partial []byte
	from            int // where partial goes on in the current write
}

// container is an open object or array that some path leads into.
type container struct {
	array, atName bool
	length        int
	// ending, inside and member hold the paths that end at the container, that lead
	// into it, and that lead to its current member.
	ending, inside, member pathSet
}

type token uint8

const (
	betweenTokens token = iota
	inName
	inString
	inLiteral
	notJSON
)

// New returns a Picker that has seen nothing.
func New(paths Paths) *Picker { return &Picker{paths: paths, values: make([]value, len(paths))} }

// Value returns what was picked for the path with that index.
func (p *Picker) Value(path int) strictjson.Value { return p.values[path].picked }

// Restart drops a text that is unfinished, and keeps what was picked.
func (p *Picker) Restart() {
	p.open, p.skipped, p.token, p.escaped, p.ending, p.copying = p.open[:0], 0, betweenTokens, false, 0, 0
}

// Reset makes the Picker one that has seen nothing, and keeps its memory.
func (p *Picker) Reset() {
	p.Restart()
	for i := range p.values {
		p.values[i].picked = p.values[i].picked[:0]
	}
}

// Write never fails.
func (p *Picker) Write(data []byte) (int, error) {
	for at := 0; at < len(data) && p.token != notJSON; {
		switch {
		case p.token == inName || p.token == inString:
			at = p.readString(data, at)
		case p.token == inLiteral:
			at = p.readLiteral(data, at)
		case p.skipped > 0:
			at = p.skip(data, at)
		default:
			p.readByte(data, at)
			at++
		}
	}
	for i := range p.copying.each {
		p.values[i].add(data, len(data))
	}
	return len(data), nil
}

func (v *value) add(data []byte, to int) {
	v.partial = append(v.partial, data[v.from:min(to, v.from+max(maxValue+1-len(v.partial), 0))]...)
	v.from = 0
}

func (p *Picker) readString(data []byte, from int) int {
	end, closed := p.stringEnd(data, from)
	if p.token == inName && len(p.name) <= maxName {
		p.name = append(p.name, data[from:min(end, from+maxName)]...)
	}
	if !closed {
		return end
	}
	if p.token == inName {
		p.enterMember()
	} else if p.skipped == 0 {
		p.finish(p.ending, data, end)
	}
	p.token = betweenTokens
	return end
}

// stringEnd returns the offset after the closing quote, or else the end of data.
func (p *Picker) stringEnd(data []byte, at int) (end int, closed bool) {
	for at < len(data) {
		if p.escaped {
			at, p.escaped = at+1, false
			continue
		}
		length := bytes.IndexByte(data[at:], '"')
		if closed = length >= 0; !closed {
			length = len(data) - at
		}
		slashes := 0
		for slashes < length && data[at+length-1-slashes] == '\\' {
			slashes++
		}
		if at, p.escaped = at+length, slashes%2 == 1; closed && !p.escaped {
			return at + 1, true
		}
	}
	return len(data), false
}

func (p *Picker) readLiteral(data []byte, at int) int {
	length := bytes.IndexAny(data[at:], ",]} \t\r\n")
	if length < 0 {
		return len(data)
	}
	p.token = betweenTokens
	p.finish(p.ending, data, at+length)
	return at + length
}

// skip goes on to the next string, or to the end of the skipped container.
func (p *Picker) skip(data []byte, at int) int {
	for ; at < len(data); at++ {
		switch data[at] {
		case '"':
			p.token = inString
			return at + 1
		case '{', '[':
			p.skipped++
		case '}', ']':
			if p.skipped--; p.skipped == 0 {
				p.finish(p.ending, data, at+1)
				return at + 1
			}
		}
	}
	return at
}

func (p *Picker) readByte(data []byte, at int) {
	c := data[at]
	if len(p.open) == 0 {
		// A byte order mark or a record separator may come before a text.
		if c == '{' || c == '[' {
			p.open = append(p.open, container{array: c == '[', atName: c == '{', inside: 1<<len(p.paths) - 1})
		} else if strings.IndexByte(" \t\r\n\xef\xbb\xbf\x1e", c) < 0 {
			p.token = notJSON
		}
		return
	}
	switch top := &p.open[len(p.open)-1]; {
	case c == ' ' || c == '\t' || c == '\r' || c == '\n' || c == ':':
	case c == ',':
		top.atName = !top.array
	case c == '}' || c == ']':
		p.leave(data, at+1)
	case top.atName:
		top.atName, p.token, p.name = false, inName, append(p.name[:0], c)
	default:
		p.begin(top, c, at)
	}
}

// leadingTo returns the paths that lead into the innermost container and go on with step.
func (p *Picker) leadingTo(step []byte) (set pathSet) {
	depth := len(p.open) - 1
	for i := range p.open[depth].inside.each {
		if p.paths[i][depth] == string(step) {
			set |= 1 << i
		}
	}
	return set
}

func (p *Picker) enterMember() {
	var set pathSet
	if len(p.name) <= maxName {
		set = p.leadingTo(strictjson.Value(p.name).Unquoted())
	}
	p.open[len(p.open)-1].member = set
}

// begin starts a member's or an element's value, whose first byte is c.
func (p *Picker) begin(top *container, c byte, at int) {
	if top.array {
		var room [20]byte
		top.member = p.leadingTo(strconv.AppendInt(room[:0], int64(top.length), 10))
		top.length++
	}
	p.ending = 0
	for i := range top.member.each {
		if len(p.paths[i]) == len(p.open) {
			p.ending |= 1 << i
			p.values[i].partial, p.values[i].from = p.values[i].partial[:0], at
		}
	}
	p.copying |= p.ending
	switch inside := top.member &^ p.ending; {
	case c == '"':
		p.token = inString
	case c != '{' && c != '[':
		p.token = inLiteral
	case inside == 0:
		p.skipped = 1
	default:
		p.open = append(p.open, container{array: c == '[', atName: c == '{', ending: p.ending, inside: inside})
	}
}

func (p *Picker) leave(data []byte, end int) {
	top := p.open[len(p.open)-1]
	if top.array {
		for i := range p.leadingTo([]byte("#")).each {
			p.values[i].picked = strconv.AppendInt(p.values[i].picked[:0], int64(top.length), 10)
		}
	}
	p.open = p.open[:len(p.open)-1]
	p.finish(top.ending, data, end)
}

// finish ends the value of each path in set.
func (p *Picker) finish(set pathSet, data []byte, end int) {
	for i := range set.each {
		v := &p.values[i]
		if v.add(data, end); len(v.partial) <= maxValue && !strictjson.Value(v.partial).Null() {
			v.picked, v.partial = v.partial, v.picked
		}
	}
	p.copying &^= set
}
