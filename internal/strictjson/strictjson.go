// Package strictjson reads JSON bodies that every parser reads alike, and
// refuses the others: those that repeat a name, are not UTF-8, or hold more
// than one value.
package strictjson

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
)

// Value is valid JSON, or empty for a member that is not there.
type Value []byte

// Null reports whether the value is null or not there.
func (v Value) Null() bool { return len(v) == 0 || v[0] == 'n' }

// Quoted reports whether the value is a string.
func (v Value) Quoted() bool { return len(v) > 0 && v[0] == '"' }

// Text returns a string's contents, nothing for null, and other values as written.
func (v Value) Text() string {
	if v.Null() {
		return ""
	}
	return string(v.Unquoted())
}

// Unquoted returns a string's contents, and other values as written.
func (v Value) Unquoted() []byte {
	switch {
	case !v.Quoted():
		return v
	case bytes.IndexByte(v, '\\') < 0:
		return v[1 : len(v)-1]
	}
	text, _ := jsontext.AppendUnquote(nil, v) // it is valid
	return text
}

type reader struct {
	jsontext.Decoder
	input bytes.Buffer
}

var readers = sync.Pool{New: func() any { return new(reader) }}

func read(data []byte) *reader {
	r := readers.Get().(*reader)
	r.input = *bytes.NewBuffer(data)
	r.Reset(&r.input)
	return r
}

func (r *reader) done() {
	r.input = bytes.Buffer{}
	r.Reset(&r.input)
	readers.Put(r)
}

// Document is a body that has been checked. The nil Document has no members.
type Document struct {
	value Value
	// members spares Find a second pass over an object, unless it has very many.
	members []member
	// whole is the body, if value has its long strings left out.
	whole []byte
}

type member struct {
	name  []byte
	value Value
}

const maxIndexed = 64

// Parse checks a body. Its errors are clauses that start with "the body".
func Parse(body []byte) (*Document, error) {
	if len(body) >= thinFrom {
		if d, err := parseWhole(thin(body)); err == nil {
			d.whole = body
			return d, nil
		}
	}
	return parseWhole(body)
}

func parseWhole(body []byte) (*Document, error) {
	members := make([]member, 0, 4)
	value, err := parse(body, func(name []byte, value Value) {
		if len(members) <= maxIndexed {
			members = append(members, member{name, value})
		}
	})
	if err != nil {
		return nil, err
	}
	if value[0] != '{' || len(members) > maxIndexed {
		members = nil
	}
	return &Document{value: value, members: members}, nil
}

// ParseObject is Parse for a body that must be an object. It passes each member to visit.
func ParseObject(body []byte, visit func(name []byte, value Value)) error {
	v, err := parse(body, visit)
	if err == nil && v[0] != '{' {
		return errors.New("the body must be a JSON object")
	}
	return err
}

func parse(body []byte, visit func(name []byte, value Value)) (Value, error) {
	body = bytes.Trim(bytes.TrimPrefix(body, []byte("\uFEFF")), " \t\r\n")
	if len(body) == 0 {
		return nil, errors.New("the body is empty, and must be JSON, such as {}")
	}
	r := read(body)
	defer r.done()
	var err error
	if body[0] == '{' {
		err = r.each(body, visit)
	} else {
		_, err = r.ReadValue()
	}
	switch {
	case err == nil && r.InputOffset() == int64(len(body)):
		return body, nil
	case !utf8.Valid(body) || bytes.IndexByte(body, 0) >= 0:
		return nil, errors.New("the body is not UTF-8 text; send plain, uncompressed JSON")
	case err == nil:
		return nil, fmt.Errorf("the body goes on after its JSON value, at byte %d", r.InputOffset())
	}
	return nil, explain(err)
}

func explain(err error) error {
	syntax, ok := errors.AsType[*jsontext.SyntacticError](err)
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF) || !ok:
		return errors.New("the body ends in the middle of its JSON")
	case errors.Is(err, jsontext.ErrDuplicateName):
		return fmt.Errorf("the body has the duplicate key %.40q", syntax.JSONPointer.LastToken())
	}
	return fmt.Errorf("the body is not valid JSON at byte %d: %w", syntax.ByteOffset, syntax.Err)
}

// each visits the members of the object, or the elements of the array, that data holds.
func (r *reader) each(data []byte, visit func(name []byte, value Value)) error {
	// What the decoder returns lasts only until its next call; data does not change.
	next := func() (Value, error) {
		v, err := r.ReadValue()
		if err != nil {
			return nil, err
		}
		end := int(r.InputOffset())
		return data[end-len(v) : end], nil
	}
	if _, err := r.ReadToken(); err != nil {
		return err
	}
	for r.PeekKind() != '}' && r.PeekKind() != ']' {
		var name, value Value
		var err error
		if data[0] == '{' {
			name, err = next()
		}
		if err == nil {
			value, err = next()
		}
		if err != nil {
			return err
		}
		visit(name.Unquoted(), value)
	}
	_, err := r.ReadToken()
	return err
}

// Each visits the members of an object, or the elements of an array, which have
// no names. Other values have neither.
func (v Value) Each(visit func(name []byte, value Value)) {
	if len(v) == 0 || v[0] != '{' && v[0] != '[' {
		return
	}
	r := read(v)
	defer r.done()
	_ = r.each(v, visit) // it is valid
}

// Find returns the value at a path of names and array indexes, joined by dots,
// in which "#" is an array's length. Asking an array for a member is an error.
// Some parsers ignore the case of names, so a name that differs from the one
// asked for only in case is an error.
func (d *Document) Find(path string) (Value, error) {
	if d == nil {
		return nil, nil
	}
	v, members := d.value, d.members
	for step := range strings.SplitSeq(path, ".") {
		var found Value
		var err error
		array, index := len(v) > 0 && v[0] == '[', 0
		if array && step != "#" && strings.Trim(step, "0123456789") != "" {
			return nil, fmt.Errorf("the body has an array where an object with %q is expected; send one at a time", step)
		}
		visit := func(name []byte, value Value) {
			switch {
			case array && strconv.Itoa(index) == step, !array && string(name) == step:
				found = value
			case bytes.EqualFold(name, []byte(step)):
				err = fmt.Errorf("the body has the key %.40q, which must be spelled %q", name, step)
			}
			index++
		}
		for _, m := range members {
			visit(m.name, m.value)
		}
		if members == nil {
			v.Each(visit)
		}
		switch {
		case step == "#" && array:
			found = strconv.AppendInt(nil, int64(index), 10)
		case step == "#" && !v.Null():
			err = fmt.Errorf("the body must have an array for %q", path)
		}
		if err != nil {
			return nil, err
		}
		v, members = found, nil
	}
	if d.whole != nil && bytes.Contains(v, []byte(leftOut)) {
		whole, _ := parseWhole(d.whole) // it is valid
		*d = *whole
		return d.Find(path)
	}
	return v, nil
}
