package llm

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"unicode/utf8"

	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// A request is read in one pass that jumps from quote to quote, because nearly
// all of it is text whose length alone matters. A decoder would look at each byte
// once for every level of nesting. What is wrong inside a string, such as a bad
// escape, is left to the provider: it cannot change where the string ends.

// Shape says how an object of a request is read.
type Shape struct {
	// Inside holds the members whose value is read too, if it is an object or an array of them.
	Inside map[string]*Shape
	// Read, if set, is called once the object has ended, so after those inside it.
	Read func(*Call, Object)
}

const (
	maxMembers = 64  // of an object that is read
	maxShapes  = 8   // objects that are read, inside one another
	maxNesting = 512 // containers of any kind
)

var errSyntax = errors.New("the body is not valid JSON")

type member struct {
	name  []byte
	value strictjson.Value
	at    int // where the value starts in the body
	// odd says that the name has capitals or is not ASCII, so some servers take it for another.
	odd bool
}

// scanner reads one body. It keeps its first error, and reads no further.
type scanner struct {
	body []byte
	at   int
	err  error
	// members holds those of the objects that are open.
	members         []member
	shapes, nesting int
}

// Fail refuses the request, with a clause that tells the caller why.
func (s *scanner) Fail(err error) {
	if s.err == nil {
		s.err = err
	}
}

// scan reads the whole body, and returns its object without calling shape.Read on it.
func (c *Call) scan(shape *Shape) (top Object) {
	c.at = len(c.body) - len(bytes.TrimPrefix(c.body, []byte("\uFEFF")))
	if c.peek() == '{' && utf8.Valid(c.body) {
		top = c.object(shape)
	}
	if c.peek(); top.call == nil || c.at < len(c.body) {
		c.Fail(errSyntax)
	}
	if errors.Is(c.err, errSyntax) {
		if why := strictjson.ParseObject(c.body, func([]byte, strictjson.Value) {}); why != nil {
			c.err = why
		}
	}
	return top
}

// peek skips white space and returns the next byte, or 0 at the end.
func (s *scanner) peek() byte {
	for ; s.at < len(s.body); s.at++ {
		if c := s.body[s.at]; c != ' ' && c != '\n' && c != '\t' && c != '\r' {
			return c
		}
	}
	return 0
}

// more reports whether a container has another element, and moves to it.
func (s *scanner) more(closer byte, first bool) bool {
	switch c := s.peek(); {
	case s.err != nil:
	case c == closer:
		s.at++
	case first:
		return true
	case c == ',':
		s.at++
		return true
	default:
		s.Fail(errSyntax)
	}
	return false
}

func (s *scanner) skipString() {
	if end := strictjson.StringEnd(s.body, s.at); end >= 0 {
		s.at = end
	} else {
		s.Fail(errSyntax)
	}
}

func (s *scanner) skipLiteral() {
	from := s.at
	for ; s.at < len(s.body); s.at++ {
		if c := s.body[s.at]; (c < '0' || c > '9') && (c < 'a' || c > 'z') && c != '-' && c != '+' && c != '.' && c != 'E' {
			break
		}
	}
	switch word := s.body[from:s.at]; string(word) {
	case "true", "false", "null":
	default:
		if len(word) == 0 || word[0] != '-' && (word[0] < '0' || word[0] > '9') {
			s.Fail(errSyntax)
		}
	}
}

// name reads a member's name, with its quotes, and moves to the value.
func (s *scanner) name() strictjson.Value {
	if s.peek() != '"' {
		s.Fail(errSyntax)
		return nil
	}
	from := s.at
	s.skipString()
	name := s.body[from:s.at]
	if s.err != nil || s.peek() != ':' {
		s.Fail(errSyntax)
		return nil
	}
	s.at++
	s.peek()
	return name
}

// value reads any value. With a nil shape, it only skips it.
func (c *Call) value(shape *Shape) {
	if c.nesting++; c.nesting > maxNesting {
		c.Fail(fmt.Errorf("the body nests more than %d levels deep", maxNesting))
	}
	switch next := c.peek(); {
	case c.err != nil:
	case next == '"':
		c.skipString()
	case next == '[':
		c.at++
		for first := true; c.more(']', first); first = false {
			c.value(shape)
		}
	case next == '{' && shape == nil:
		c.at++
		for first := true; c.more('}', first); first = false {
			c.name()
			c.value(nil)
		}
	case next == '{':
		outer := len(c.members)
		if o := c.object(shape); c.err == nil && shape.Read != nil {
			shape.Read(c, o)
		}
		c.members = c.members[:outer]
	default:
		c.skipLiteral()
	}
	c.nesting--
}

func (c *Call) object(shape *Shape) Object {
	if c.shapes++; c.shapes > maxShapes {
		c.Fail(fmt.Errorf("the body has content inside content more than %d levels deep", maxShapes))
	}
	c.at++
	o, outer := Object{call: c, at: c.at}, len(c.members)
	for first := true; c.more('}', first); first = false {
		m := member{name: c.name().Unquoted(), at: c.at}
		for _, letter := range m.name {
			m.odd = m.odd || letter >= utf8.RuneSelf || 'A' <= letter && letter <= 'Z'
		}
		for _, earlier := range c.members[outer:] {
			if bytes.Equal(earlier.name, m.name) {
				c.Fail(fmt.Errorf("the body has the duplicate key %.40q", m.name))
			}
		}
		if m.odd {
			for name := range shape.Inside {
				c.checkSpelling(&m, name)
			}
		}
		c.value(shape.Inside[string(m.name)])
		m.value = c.body[m.at:c.at]
		if c.members = append(c.members, m); len(c.members)-outer > maxMembers {
			c.Fail(fmt.Errorf("the body has an object with more than %d members", maxMembers))
		}
	}
	c.shapes--
	o.members = c.members[outer:]
	return o
}

func (s *scanner) checkSpelling(m *member, name string) {
	if bytes.EqualFold(m.name, []byte(name)) {
		s.Fail(fmt.Errorf("the body has the key %.40q, which must be spelled %q", m.name, name))
	}
}

// Object is an object of a request. It lasts until the Read that it was passed to
// returns. A member of the wrong type refuses the request, and reads as absent.
type Object struct {
	call    *Call
	members []member
	at      int // just after the opening brace, or 0 if the object is absent
}

func (o Object) find(name string) (found member) {
	for i := range o.members {
		if m := &o.members[i]; m.odd {
			o.call.checkSpelling(m, name)
		} else if string(m.name) == name {
			found = *m
		}
	}
	return found
}

// Get returns a member's value.
func (o Object) Get(name string) strictjson.Value { return o.find(name).value }

// Has reports whether a member is there and not null.
func (o Object) Has(name string) bool { return !o.Get(name).Null() }

// Word returns a short string, such as a type, or nothing if it is absent. It is a part of the body.
func (o Object) Word(name string) []byte {
	const longest = 256
	v := o.Get(name)
	if v.Null() {
		return nil
	}
	if !v.Quoted() || len(v) > longest {
		o.call.Fail(fmt.Errorf("%q must be a string of at most %d bytes", name, longest))
		return nil
	}
	return v.Unquoted()
}

// Flag reports whether a member is true.
func (o Object) Flag(name string) bool {
	v := o.Get(name)
	if !v.Null() && string(v) != "true" && string(v) != "false" {
		o.call.Fail(fmt.Errorf("%q must be true or false", name))
	}
	return string(v) == "true"
}

// Count returns a whole number that is at least least, and whether it is there.
func (o Object) Count(name string, least int64) (int64, bool) {
	v := o.Get(name)
	if v.Null() {
		return 0, false
	}
	n, err := strconv.ParseFloat(string(v[:min(len(v), 32)]), 64)
	if err != nil || len(v) > 32 || n < float64(least) || n != 0 && !isCount(n) {
		o.call.Fail(fmt.Errorf("%q must be a whole number from %d to %d", name, least, maxCount))
		return 0, false
	}
	return int64(n), true
}

var noShape Shape

// Child returns a member that is an object. It has no members if it is absent.
func (o Object) Child(name string) Object {
	c, m := o.call, o.find(name)
	if m.value.Null() {
		return Object{call: c}
	}
	if m.value[0] != '{' {
		c.Fail(fmt.Errorf("%q must be an object", name))
		return Object{call: c}
	}
	resume := c.at
	c.at = m.at
	child := c.object(&noShape)
	c.at = resume
	return child
}
