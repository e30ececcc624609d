package budget

import (
	"strconv"
	"strings"
	"unicode"

	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// CallerName names the callers behind a counter for people: with revealed values
// in place of hashes, and origins as origin.Name has them. It is one line of
// printable text, which Budget.ParseKey takes for the same counter. The one
// counter of a shared limit has no key, and is called "everyone".
func (l *Limit) CallerName(key, revealed string) string {
	if l.Shared() {
		return "everyone"
	}
	if text := RevealedText(revealed); Printable(text) != text {
		revealed = "" // it could not be typed
	}
	values, _ := l.plainValues(key, revealed)
	if len(values) != len(l.By) || key == OverflowKey {
		return Printable(key)
	}
	for i, d := range l.By {
		switch {
		case d == ByOrigin:
			values[i] = origin.Name(values[i])
		case values[i] == "":
			values[i] = EmptyValue
		}
	}
	return Printable(strings.Join(values, separator))
}

// KeptBy lists the limit's dimensions in English: "origin, size and IP address".
func (l *Limit) KeptBy() string {
	var text string
	for i, d := range l.By {
		switch i {
		case 0:
		case len(l.By) - 1:
			text += " and "
		default:
			text += ", "
		}
		text += d.Noun()
	}
	return text
}

// Noun returns the dimension's name in a sentence.
func (d Dimension) Noun() string {
	if d == ByIP {
		return "IP address"
	}
	if header, ok := strings.CutPrefix(string(d), "{http.request.header."); ok {
		return strings.TrimSuffix(header, "}")
	}
	return string(d)
}

// Printable escapes what could break a line, hide text or turn its direction.
func Printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}
