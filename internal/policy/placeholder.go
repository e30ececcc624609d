package policy

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
)

// placeholder is a value that a config takes from the request or the response,
// or else a literal.
type placeholder struct {
	literal string
	name    string // without its braces
	source  source
	field   string // the header, query parameter, cookie or JSON path that source names
}

func (p placeholder) String() string { return "{" + p.name + "}" }

// source is where a placeholder's value is. Those that a caller can make
// ambiguous are read by us; the others are left to the server.
type source uint8

const (
	fromServer source = iota
	fromHeader
	fromQuery
	fromCookie
	fromBody
	fromResponseBody
	fromResponseHeader
)

var sourcePrefixes = [...]string{
	fromHeader:         "http.request.header.",
	fromQuery:          "http.request.uri.query.",
	fromCookie:         "http.request.cookie.",
	fromBody:           "budget.body.",
	fromResponseBody:   "budget.response.body.",
	fromResponseHeader: "budget.response.header.",
}

func newPlaceholder(name string) placeholder {
	p := placeholder{name: name}
	for s, prefix := range sourcePrefixes {
		if field, ok := strings.CutPrefix(name, prefix); ok && prefix != "" && field != "" {
			p.source, p.field = source(s), field
		}
	}
	if p.source == fromHeader || p.source == fromResponseHeader {
		p.field = http.CanonicalHeaderKey(p.field)
		p.name = sourcePrefixes[p.source] + p.field
	}
	return p
}

// The placeholders that outlast a request's visit to a budget.
const (
	OriginPlaceholder = "budget.origin"
	SizePlaceholder   = "budget.size"
)

// phase is when a placeholder is read.
type phase uint8

const (
	onRequest phase = iota
	onResponse
	inMessage
)

var (
	requestPlaceholders = []string{OriginPlaceholder, SizePlaceholder}
	messagePlaceholders = []string{"budget.allowance", "budget.used", "budget.remaining", "budget.resets_at", "budget.resets_in"}

	onePlaceholder = regexp.MustCompile(`^\{[^{}\s]+\}$`)
	ourPlaceholder = regexp.MustCompile(`\{budget\.[^{}\s]*\}`)
)

// placeholder reads a setting that must be exactly one placeholder.
func (c *compiler) placeholder(text string, when phase) (placeholder, error) {
	if !onePlaceholder.MatchString(text) {
		return placeholder{}, fmt.Errorf("%q is not a placeholder, such as {header.X-Api-Key}", text)
	}
	p := newPlaceholder(text[1 : len(text)-1])
	switch {
	case p.source == fromResponseBody || p.source == fromResponseHeader:
		if when != onResponse {
			return p, fmt.Errorf("%s is known only after the response, so only settle can use it", p)
		}
	case p.source != fromServer, slices.Contains(requestPlaceholders, p.name):
	case slices.Contains(messagePlaceholders, p.name):
		if when != inMessage {
			return p, fmt.Errorf("%s can be used only in a message", p)
		}
	case strings.HasPrefix(p.name, "http.request.body"):
		return p, fmt.Errorf("%s reads a body of any size; use {budget.body.<member>}", p)
	case c.misspelt(p.name):
		return p, fmt.Errorf("placeholder %s is unknown", p)
	}
	if when == onRequest {
		c.Reads = append(c.Reads, p.name)
	}
	return p, nil
}

// misspelt reports whether nothing can ever set a placeholder. Directives such as
// map set any name they like, so only the namespaces of Caddy and ours are checked.
func (c *compiler) misspelt(name string) bool {
	first, _, _ := strings.Cut(name, ".")
	return slices.Contains([]string{"budget", "header", "headers", "query", "cookie", "body"}, first) ||
		strings.HasPrefix(name, "http.request.") && !c.server.HasPlaceholder(name)
}

// checkText checks those of our placeholders that are in a text.
func (c *compiler) checkText(text string, when phase) error {
	for _, found := range ourPlaceholder.FindAllString(text, -1) {
		if _, err := c.placeholder(found, when); err != nil {
			return err
		}
	}
	return nil
}

// describe names a placeholder as a caller knows it.
func (p placeholder) describe() string {
	switch p.source {
	case fromHeader, fromResponseHeader:
		return "the header " + p.field
	case fromQuery:
		return "the query parameter " + p.field
	case fromCookie:
		return "the cookie " + p.field
	case fromBody, fromResponseBody:
		return `"` + p.field + `" in the body`
	}
	return p.String()
}

// inHead reports whether the value is known without the request's body. One that
// the config defines may be made from the body.
func (p placeholder) inHead() bool {
	return p.name == "" || strings.HasPrefix(p.name, "http.request.") || strings.HasPrefix(p.name, "http.auth.")
}
