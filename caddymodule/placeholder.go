package caddymodule

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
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
// ambiguous are read by us; the others are left to Caddy.
type source uint8

const (
	fromCaddy source = iota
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

// phase is when a placeholder is read.
type phase uint8

const (
	onRequest phase = iota
	onResponse
	inMessage
)

var (
	requestPlaceholders = []string{"budget.origin", "budget.size"}
	messagePlaceholders = []string{"budget.allowance", "budget.used", "budget.remaining", "budget.resets_at", "budget.resets_in"}

	onePlaceholder = regexp.MustCompile(`^\{[^{}\s]+\}$`)
	ourPlaceholder = regexp.MustCompile(`\{budget\.[^{}\s]*\}`)
)

// placeholder reads a setting that must be exactly one placeholder.
func (g *gate) placeholder(text string, when phase) (placeholder, error) {
	if !onePlaceholder.MatchString(text) {
		return placeholder{}, fmt.Errorf("%q is not a placeholder, such as {header.X-Api-Key}", text)
	}
	p := newPlaceholder(text[1 : len(text)-1])
	switch {
	case p.source == fromResponseBody || p.source == fromResponseHeader:
		if when != onResponse {
			return p, fmt.Errorf("%s is known only after the response, so only settle can use it", p)
		}
	case p.source != fromCaddy, slices.Contains(requestPlaceholders, p.name):
	case slices.Contains(messagePlaceholders, p.name):
		if when != inMessage {
			return p, fmt.Errorf("%s can be used only in a message", p)
		}
	case strings.HasPrefix(p.name, "http.request.body"):
		return p, fmt.Errorf("%s reads a body of any size; use {budget.body.<member>}", p)
	case misspelt(p.name):
		return p, fmt.Errorf("placeholder %s is unknown", p)
	}
	return p, nil
}

// misspelt reports whether nothing can ever set a placeholder. Directives such as
// map set any name they like, so only the namespaces of Caddy and ours are checked.
func misspelt(name string) bool {
	first, _, _ := strings.Cut(name, ".")
	switch {
	case slices.Contains([]string{"budget", "header", "headers", "query", "cookie", "body"}, first):
		return true
	case !strings.HasPrefix(name, "http.request.") || strings.HasPrefix(name, "http.request.tls."):
		return false
	}
	probe, _ := http.NewRequest(http.MethodGet, "http://localhost/", nil)
	probe.RemoteAddr = "127.0.0.1:1"
	known := slices.ContainsFunc([]string{"http.request.local", "http.request.uuid", "http.request.duration", "http.request.orig_"},
		func(prefix string) bool { return strings.HasPrefix(name, prefix) }) // these need a real request
	if !known {
		_, known = caddyhttp.NewTestReplacer(probe).Get(name)
	}
	return !known
}

// inspectText checks those of our placeholders that are in a text.
func (g *gate) inspectText(text string, when phase) error {
	for _, found := range ourPlaceholder.FindAllString(text, -1) {
		if _, err := g.placeholder(found, when); err != nil {
			return err
		}
	}
	return nil
}
