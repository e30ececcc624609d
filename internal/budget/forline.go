package budget

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// AddFor adds a for line to l: text is a key or a pattern, as a config has it.
// Errors do not repeat values that may be secret.
func (b *Budget) AddFor(l *Limit, text string, amount Amount) error {
	if l.Shared() {
		return errors.New("for has no effect without by")
	}
	if text == OverflowKey {
		return fmt.Errorf("%s is no caller's key, so the line can never fit; that counter has the limit's own amount", OverflowKey)
	}
	values, err := l.splitTyped(text)
	if err != nil {
		return err
	}
	s := make(shape, len(values))
	for i, d := range l.By {
		if values[i], s[i], err = b.parsePattern(l, d, values[i]); err != nil {
			return err
		}
	}
	if err := l.addLine(values, b.Sizes, amount); err != nil {
		return err
	}
	if i := slices.Index(l.By, ByOrigin); i >= 0 && values[i] != origin.Unlisted && values[i] != wildcard {
		entry, _ := origin.ParseEntry(values[i]) // parsePattern has read it once
		l.Origins.Add(entry)
	}
	if s.patterns() > 0 && !slices.ContainsFunc(l.shapes, s.equal) {
		at, _ := slices.BinarySearchFunc(l.shapes, s, shape.compare)
		l.shapes = slices.Insert(l.shapes, at, s)
	}
	return nil
}

// AllowanceLine is the shorthand for a for line of the Allowance limit.
type AllowanceLine struct {
	// Origin is an entry, or "unlisted".
	Origin string
	Sizes  []string
	Amount Amount
	// AllPorts counts the other ports of the origin's host with it.
	AllPorts bool
}

// AddAllowance adds a line to l, which is kept by origin and perhaps then by
// size. A line without sizes stands for each of defaultSizes.
func (b *Budget) AddAllowance(l *Limit, line AllowanceLine, defaultSizes []string) error {
	text := strings.TrimSpace(line.Origin)
	if text == "" || strings.Contains(text, separator) {
		return fmt.Errorf("%q is not an origin; write it like https://app.example, or unlisted", line.Origin)
	}
	bucket, err := b.parseValue(ByOrigin, text)
	if err != nil {
		return err
	}
	sizes := []string{""}
	if len(line.Sizes) > 0 {
		sizes = make([]string, len(line.Sizes))
	}
	for i, name := range line.Sizes {
		if sizes[i], err = b.ParseSize(strings.Trim(name, ",")); err != nil {
			return err
		}
	}
	allPorts := line.AllPorts && bucket != origin.Unlisted
	for _, size := range sizes {
		err := l.addLine([]string{bucket, size}[:len(l.By)], defaultSizes, line.Amount)
		if err == nil && allPorts {
			err = l.claim([]string{bucket + ":*", size}[:len(l.By)])
		}
		if err != nil {
			return err
		}
	}
	if entry, err := origin.ParseEntry(bucket); allPorts {
		l.Origins.AddAllPorts(entry)
	} else if err == nil {
		l.Origins.Add(entry)
	}
	return nil
}

// NamesUnlisted reports whether a line of l is about the unlisted origins.
func (l *Limit) NamesUnlisted() bool {
	i := slices.Index(l.By, ByOrigin)
	for line := range l.written {
		if i >= 0 && splitPlainKey(line)[i] == origin.Unlisted {
			return true
		}
	}
	return false
}

// addLine sets the amount of values. An empty size stands for each of sizes
// that has no line of its own.
func (l *Limit) addLine(values, sizes []string, amount Amount) error {
	if err := l.claim(values); err != nil {
		return err
	}
	if l.For == nil {
		l.For = map[string]Amount{}
	}
	for _, key := range l.PlainKeys(values, sizes) {
		if key == plainKey(values) || !l.written[key] {
			l.For[key] = amount
		}
	}
	return nil
}

func (l *Limit) claim(values []string) error {
	switch line := plainKey(values); {
	case l.written == nil:
		l.written = map[string]bool{line: true}
	case !l.written[line]:
		l.written[line] = true
	case l.Hashed():
		return errors.New("two for lines name the same key")
	default:
		return fmt.Errorf("%s is listed twice", strings.TrimSpace(strings.Join(values, " ")))
	}
	return nil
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

// EverFinite reports whether the config limits any key at all.
func (l *Limit) EverFinite() bool {
	for _, amount := range l.For {
		if amount != Unlimited {
			return true
		}
	}
	return l.Amount != Unlimited
}

// AmountFor returns the limit's amount for values, which are normalised and in
// the order of By, and whether a for line names them. A pattern names no key,
// so the keys that fit it stay subject to MaxKeys.
func (l *Limit) AmountFor(values []string) (amount Amount, listed bool) {
	amount, listed, _ = l.lookUp(values, nil)
	return amount, listed
}

// lookUp is AmountFor, and also appends to room the plain key of the pattern
// that gave the amount, if one did.
func (l *Limit) lookUp(values []string, room []byte) (amount Amount, listed bool, pattern []byte) {
	if len(l.For) == 0 {
		return l.Amount, false, nil
	}
	var scratch [128]byte
	if amount, ok := l.For[string(appendPlainKey(scratch[:0], values))]; ok {
		return amount, true, nil
	}
	amount = l.Amount
	var best shape
	for _, s := range l.shapes {
		if best != nil && s.compare(best) != 0 {
			break
		}
		key, fits := s.appendPattern(scratch[:0], values)
		// Of two lines that are equally specific, the smaller amount wins.
		if found, ok := l.For[string(key)]; fits && ok && (best == nil || found < amount) {
			if amount, best = found, s; room != nil {
				pattern = append(room[:0], key...)
			}
		}
	}
	return amount, false, pattern
}

// AmountOf returns the config's amount for a counter as a store has it, given
// what Amounts returns. A hash cannot be tried against patterns, so a hashed key
// has the amount of the pattern that it fitted when it was last charged.
func (l *Limit) AmountOf(amounts map[string]Amount, key, revealed string) Amount {
	if amount, ok := amounts[key]; ok {
		return amount
	}
	if len(l.shapes) == 0 || key == OverflowKey {
		return l.Amount
	}
	if values, known := l.plainValues(key, revealed); known {
		amount, _ := l.AmountFor(values)
		return amount
	}
	_, pattern, _ := strings.Cut(revealed, patternMark)
	if amount, ok := amounts[pattern]; ok {
		return amount
	}
	return l.Amount
}

// RecallAmount corrects a charge from ParseKey whose key was given as a hash. Only
// its counter in the store knows which pattern such a key fits.
func (c *Charge) RecallAmount(ctx context.Context, store Store, h *Hasher) error {
	l := c.Limit
	if len(l.shapes) == 0 || !l.Hashed() || c.Listed || c.Revealed != "" || !l.Window.HasCounters() {
		return nil
	}
	amounts := l.Amounts(h)
	counters, err := store.Counters(ctx, CounterQuery{Limit: l, Amounts: amounts, Count: 1, Containing: c.Key})
	if len(counters) == 1 && counters[0].Key == c.Key {
		c.Revealed = counters[0].Revealed
		c.Amount = l.AmountOf(amounts, c.Key, c.Revealed)
	}
	return err
}

// Amounts returns the limit's for lines by stored key. A pattern has the key of
// a caller who sent its very text.
func (l *Limit) Amounts(h *Hasher) map[string]Amount {
	amounts := make(map[string]Amount, len(l.For))
	for plain, amount := range l.For {
		amounts[l.key(h, splitPlainKey(plain))] = amount
	}
	return amounts
}

// ForLines returns a charge of nothing for each for line, sorted by key. Like
// any value, a pattern is hashed where it may be secret.
func (l *Limit) ForLines(h *Hasher) []Charge {
	charges := make([]Charge, 0, len(l.For))
	for plain := range l.For {
		charges = append(charges, l.Charge(h, splitPlainKey(plain), 0))
	}
	slices.SortFunc(charges, func(a, b Charge) int { return cmp.Compare(a.Key, b.Key) })
	return charges
}

// PatternNames names each for line that is a pattern, by its key in ForLines. A
// lone star and a network are no secret. Other values that are hashed stay so,
// unless the limit reveals them.
func (l *Limit) PatternNames(h *Hasher) map[string]string {
	names := map[string]string{}
	for plain := range l.For {
		values := splitPlainKey(plain)
		i := slices.IndexFunc(l.shapes, func(s shape) bool {
			pattern, fits := s.appendPattern(nil, values)
			return fits && string(pattern) == plain
		})
		if i < 0 {
			continue
		}
		key := l.key(h, values)
		parts := l.split(key, Dimension.fromAPI)
		for n, value := range values {
			if value == wildcard || l.shapes[i][n].kind == network || l.Reveal && value != "" {
				parts[n] = value
			}
		}
		names[key] = Printable(strings.Join(parts, separator))
	}
	return names
}
