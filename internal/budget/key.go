package budget

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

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

// AmountFor returns the limit's amount for values, which are normalised and in
// the order of By, and whether a For line names them.
func (l *Limit) AmountFor(values []string) (amount Amount, listed bool) {
	if len(l.For) > 0 {
		var room [128]byte
		if amount, ok := l.For[string(appendPlainKey(room[:0], values))]; ok {
			return amount, true
		}
	}
	return l.Amount, false
}

// Charge returns a charge of cost to the counter of values, which are
// normalised and in the order of By.
func (l *Limit) Charge(h *Hasher, values []string, cost Amount) Charge {
	c := Charge{Limit: l, Key: l.key(h, values), Cost: cost}
	c.Amount, c.Listed = l.AmountFor(values)
	if l.Reveal {
		c.Revealed = Clip(strings.Join(values, separator), maxRevealed)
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

// Amounts returns the limit's For lines by stored key.
func (l *Limit) Amounts(h *Hasher) map[string]Amount {
	amounts := make(map[string]Amount, len(l.For))
	for plain, amount := range l.For {
		amounts[l.key(h, splitPlainKey(plain))] = amount
	}
	return amounts
}

// ForLines returns a charge of nothing to each counter that a For line names, sorted by key.
func (l *Limit) ForLines(h *Hasher) []Charge {
	charges := make([]Charge, 0, len(l.For))
	for plain := range l.For {
		charges = append(charges, l.Charge(h, splitPlainKey(plain), 0))
	}
	slices.SortFunc(charges, func(a, b Charge) int { return strings.Compare(a.Key, b.Key) })
	return charges
}

// PlainKeys returns the keys of Limit.For that stand for values. An empty size
// stands for each of the given sizes.
func (l *Limit) PlainKeys(values, sizes []string) []string {
	i := slices.Index(l.By, BySize)
	if i < 0 || values[i] != "" {
		return []string{plainKey(values)}
	}
	values = slices.Clone(values)
	keys := make([]string, len(sizes))
	for n, size := range sizes {
		values[i] = size
		keys[n] = plainKey(values)
	}
	return keys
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
	values := strings.SplitN(text, separator, len(l.By))
	if i := slices.Index(l.By, BySize); i >= 0 && len(values) == len(l.By)-1 {
		values = slices.Insert(values, i, "")
	}
	if text == "" || len(values) != len(l.By) {
		return nil, fmt.Errorf("a key of limit %s has the form %s", l.Name, strings.ReplaceAll(l.Table().By, " ", separator))
	}
	for i, d := range l.By {
		value, err := b.parseValue(d, strings.TrimSpace(values[i]))
		if err != nil {
			return nil, err
		}
		values[i] = value
	}
	return values, nil
}

func (b *Budget) parseValue(d Dimension, value string) (string, error) {
	switch {
	case d == ByOrigin && strings.EqualFold(strings.Trim(value, "()"), "unlisted"):
		return origin.Unlisted, nil
	case d == ByOrigin:
		entry, err := origin.ParseEntry(value)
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
		return prefix.Bits() == 64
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
	parts := strings.Split(c.Key, separator)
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
