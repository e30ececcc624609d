package budget

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/caddy-budget/caddy-budget/internal/origin"
)

const (
	// OverflowKey is the counter that new keys share once a limit has MaxKeys.
	OverflowKey = "(overflow)"
	// EmptyValue stands in a key for a value that the caller did not give.
	EmptyValue = "(none)"

	separator = "|"
	// maxRevealed bounds the plain text that is kept beside a hashed key.
	maxRevealed = 256
	// patternMark, in a Revealed field, is followed by the stored key of the
	// pattern that a hashed key fits. It is not UTF-8, so no caller can write it.
	patternMark = "\xff"
)

// plainKey joins values so that no value can pass for two.
func plainKey(values []string) string { return string(appendPlainKey(nil, values)) }

func appendPlainKey(key []byte, values []string) []byte {
	for i, value := range values {
		if i > 0 {
			key = append(key, 0)
		}
		key = append(key, value...)
	}
	return key
}

func splitPlainKey(key string) []string { return strings.Split(key, "\x00") }

// Charge returns a charge of cost to the counter of values, which are
// normalised and in the order of By.
func (l *Limit) Charge(h *Hasher, values []string, cost Amount) Charge {
	c := Charge{Limit: l, Key: l.key(h, values), Cost: cost}
	var room [128]byte
	var pattern []byte
	c.Amount, c.Listed, pattern = l.lookUp(values, room[:0])
	if l.Reveal {
		c.Revealed = Clip(strings.Join(values, separator), maxRevealed)
	}
	if pattern != nil && l.Hashed() {
		c.Revealed += patternMark + l.key(h, splitPlainKey(string(pattern)))
	}
	return c
}

func (l *Limit) key(h *Hasher, values []string) string {
	var room [4]string
	parts := room[:0]
	for i, value := range values {
		switch {
		case value == "":
			value = EmptyValue
		case l.By[i].Hashed():
			value = h.Hash(value)
		}
		parts = append(parts, value)
	}
	return strings.Join(parts, separator)
}

// RevealedText returns the part of a Revealed field that is for people.
func RevealedText(revealed string) string {
	text, _, _ := strings.Cut(revealed, patternMark)
	return text
}

// split cuts a key into its values. Separators beyond those between the values
// belong to the last dimension that may hold them.
func (l *Limit) split(key string, mayHold func(Dimension) bool) []string {
	parts := strings.Split(key, separator)
	for i := len(l.By) - 1; i >= 0 && len(parts) > len(l.By); i-- {
		if end := i + 1 + len(parts) - len(l.By); mayHold(l.By[i]) {
			parts = slices.Replace(parts, i, end, strings.Join(parts[i:end], separator))
		}
	}
	return parts
}

// plainValues returns the values of a stored key, and whether all are known in
// plain. Those that are not stay hashes.
func (l *Limit) plainValues(key, revealed string) (values []string, known bool) {
	text := RevealedText(revealed)
	if l.Reveal && text != "" && len(text) <= maxRevealed-utf8.UTFMax { // longer text may have been clipped
		// With several values, a bar in one of them would leave it unclear which.
		if values = strings.Split(text, separator); len(values) == len(l.By) {
			return values, true
		} else if len(l.By) == 1 {
			return []string{text}, true
		}
	}
	values = l.split(key, Dimension.fromAPI)
	if len(values) != len(l.By) {
		return values, false
	}
	known = true
	for i, d := range l.By {
		if values[i] == EmptyValue {
			values[i] = ""
		} else if d.Hashed() {
			known = false
		}
	}
	return values, known
}

// splitTyped cuts a key as a person types it. Its size may be left out, and is then empty.
func (l *Limit) splitTyped(text string) ([]string, error) {
	values := l.split(text, Dimension.fromAPI)
	if len(values) > len(l.By) {
		values = l.split(text, func(d Dimension) bool { return d.open() && d != ByIP })
	}
	if i := slices.Index(l.By, BySize); i >= 0 && len(values) == len(l.By)-1 {
		values = slices.Insert(values, i, "")
	}
	if text == "" || len(values) != len(l.By) {
		return nil, fmt.Errorf("a key of limit %s has the form %s", l.Name, strings.ReplaceAll(l.Table().By, " ", separator))
	}
	for i := range values {
		values[i] = strings.TrimSpace(values[i])
	}
	return values, nil
}

// ParseValues splits and normalises a key as a person types it. Its size may be
// left out, and is then empty. Errors do not repeat values that may be secret.
func (b *Budget) ParseValues(l *Limit, text string) ([]string, error) {
	if l.Shared() {
		if text != "" {
			return nil, fmt.Errorf("limit %s has one counter for everyone, so it takes no key", l.Name)
		}
		return nil, nil
	}
	values, err := l.splitTyped(text)
	if err != nil {
		return nil, err
	}
	for i, d := range l.By {
		if values[i], err = b.parseValue(d, values[i]); err != nil {
			return nil, err
		}
	}
	return values, nil
}

func (b *Budget) parseValue(d Dimension, value string) (string, error) {
	switch {
	case d == ByOrigin && strings.EqualFold(strings.Trim(value, "()"), "unlisted"):
		return origin.Unlisted, nil
	case d == ByOrigin:
		entry, err := origin.ParseName(value)
		return entry.String(), err
	case d == BySize && value != "":
		return b.ParseSize(value)
	case value == EmptyValue:
		return "", nil
	case d == ByIP && !isHash(value) && !validIP(value):
		return "", errors.New("the key is not an IP address; give one address, or an IPv6 /64")
	}
	return d.Normalize(value), nil
}

func validIP(text string) bool {
	if prefix, err := netip.ParsePrefix(text); err == nil {
		return prefix.Bits() == callerBits
	}
	_, err := netip.ParseAddr(text)
	return err == nil
}

// ParseSize returns the size that an operator means by name.
func (b *Budget) ParseSize(name string) (string, error) {
	if slices.Contains(b.Sizes, name) {
		return name, nil
	}
	if i := slices.IndexFunc(b.Sizes, func(size string) bool { return strings.EqualFold(size, name) }); i >= 0 {
		return b.Sizes[i], nil
	}
	if len(b.Sizes) == 0 {
		return "", fmt.Errorf("size %q is unknown: the budget has no api and no size line", name)
	}
	return "", fmt.Errorf("size %q is unknown; the sizes are %s", name, strings.Join(b.Sizes, ", "))
}

// ParseKey finds the counter that an operator means by text: plain values, or a
// key as it is shown. An origin stands for the entry that it is counted under.
func (b *Budget) ParseKey(h *Hasher, l *Limit, text string) (Charge, error) {
	if text == OverflowKey && !l.Shared() {
		return Charge{Limit: l, Key: OverflowKey, Amount: l.Amount, Listed: true}, nil
	}
	values, err := b.ParseValues(l, text)
	if err != nil {
		return Charge{}, err
	}
	for i, d := range l.By {
		if d == BySize && values[i] == "" {
			return Charge{}, fmt.Errorf("limit %s is kept by size, so its key needs one of %s, joined by %q",
				l.Name, strings.Join(b.Sizes, ", "), separator)
		}
		if d == ByOrigin && values[i] != origin.Unlisted {
			entry, _ := origin.ParseEntry(values[i]) // ParseValues has read it once
			if values[i] = b.Bucket(l, entry); values[i] == origin.Unlisted {
				return Charge{}, fmt.Errorf("%s is not listed, so it shares the counter %s; name that one to change it", entry, origin.Unlisted)
			}
		}
	}
	c := l.Charge(h, values, 0)
	if !slices.ContainsFunc(values, isHash) {
		return c, nil
	}
	parts := l.split(c.Key, Dimension.fromAPI)
	for i, value := range values {
		if isHash(value) {
			parts[i] = value
		}
	}
	c = Charge{Limit: l, Key: strings.Join(parts, separator), Amount: l.Amount}
	if amount, ok := l.Amounts(h)[c.Key]; ok {
		c.Amount, c.Listed = amount, true
	}
	return c, nil
}

// Clip returns text as valid UTF-8 of about limit bytes at most.
func Clip(text string, limit int) string {
	if len(text) > limit {
		return strings.ToValidUTF8(text[:limit], "") + "…"
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}
