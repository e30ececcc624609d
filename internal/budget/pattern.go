package budget

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

const (
	wildcard = "*"
	// callerBits is how much of an IPv6 address is one caller.
	callerBits = 64
)

// shape is what some for lines have in common, with a mask for each dimension:
// 10.1.0.0/16 and 10.2.0.0/16 have one shape, and so have big-* and pro-*. It
// turns a caller's values into the only such line that they could fit. So a
// request takes one look-up for each shape, however many lines there are.
type shape []mask

// mask is one dimension of a shape. The zero value keeps the whole value.
type mask struct {
	kind maskKind
	// head is the bits of a network, or the bytes before the star. tail is the bytes after it.
	head, tail int
	// glob is the pattern itself, if it has several stars. head is then its other bytes.
	glob string
}

type maskKind uint8

const (
	wholeValue maskKind = iota
	network
	oneStar
	manyStars
)

// parsePattern normalises one value of a for line.
func (b *Budget) parsePattern(l *Limit, d Dimension, text string) (string, mask, error) {
	switch {
	case d == BySize && text == wildcard && !slices.Contains(b.Sizes, wildcard):
		return "", mask{}, nil
	case text == wildcard && (d == ByIP || d == ByOrigin && slices.ContainsFunc(l.By, Dimension.open)):
		return wildcard, mask{kind: oneStar}, nil
	case !d.open():
		value, err := b.parseValue(d, text)
		return value, mask{}, err
	case d.Hashed() && isHash(text):
		return "", mask{}, errors.New("a for line takes a plain value, so a hash can never fit; give a hashed key its amount with: caddy budget set")
	}
	if prefix, err := netip.ParsePrefix(text); err == nil {
		return parseNetwork(d, prefix)
	}
	value, err := b.parseValue(d, text)
	if err != nil {
		return "", mask{}, errors.New("the key is not an IP address or a network; write it like 203.0.113.7 or 10.1.0.0/16")
	}
	switch stars := strings.Count(value, wildcard); stars {
	case 0:
		return value, mask{}, nil
	case 1:
		head, tail, _ := strings.Cut(value, wildcard)
		return value, mask{kind: oneStar, head: len(head), tail: len(tail)}, nil
	default:
		return value, mask{kind: manyStars, head: len(value) - stars, glob: value}, nil
	}
}

func parseNetwork(d Dimension, prefix netip.Prefix) (string, mask, error) {
	const mappedBits = 96
	addr, bits := prefix.Addr(), prefix.Bits()
	if addr.Is4In6() && bits >= mappedBits {
		addr, bits = addr.Unmap(), bits-mappedBits
	}
	switch {
	case d == ByIP && bits > callerBits:
		return "", mask{}, fmt.Errorf("IPv6 callers are counted by /%d, so a /%d can never fit", callerBits, bits)
	case d == ByIP && bits == min(addr.BitLen(), callerBits):
		return d.Normalize(addr.String()), mask{}, nil
	}
	return netip.PrefixFrom(addr, bits).Masked().String(), mask{kind: network, head: bits}, nil
}

// patterns returns the number of dimensions in which more than one value fits.
func (s shape) patterns() (n int) {
	for _, m := range s {
		if m.kind != wholeValue {
			n++
		}
	}
	return n
}

// fixed returns how many bytes and bits the patterns fix.
func (s shape) fixed() (n int) {
	for _, m := range s {
		n += m.head + m.tail
	}
	return n
}

// compare puts the more specific shape first.
func (s shape) compare(other shape) int {
	return cmp.Or(cmp.Compare(s.patterns(), other.patterns()), cmp.Compare(other.fixed(), s.fixed()))
}

func (s shape) equal(other shape) bool { return slices.Equal(s, other) }

// appendPattern appends the plain key of the line of this shape that values
// would fit. A value that the caller did not give fits no pattern.
func (s shape) appendPattern(key []byte, values []string) (_ []byte, fits bool) {
	for i, m := range s {
		if i > 0 {
			key = append(key, 0)
		}
		switch value := values[i]; {
		case m.kind == wholeValue:
			key = append(key, value...)
		case value == "":
			return key, false
		case m.kind == network:
			host, _, _ := strings.Cut(value, "/")
			addr, err := netip.ParseAddr(host)
			if err != nil || m.head > addr.Unmap().BitLen() {
				return key, false
			}
			key = netip.PrefixFrom(addr.Unmap(), m.head).Masked().AppendTo(key)
		case m.kind == oneStar && len(value) >= m.head+m.tail:
			key = append(append(append(key, value[:m.head]...), wildcard...), value[len(value)-m.tail:]...)
		case m.kind == manyStars && fitsGlob(m.glob, value):
			key = append(key, m.glob...)
		default:
			return key, false
		}
	}
	return key, true
}

// fitsGlob reports whether value fits glob, in which each star stands for any
// text. path.Match would stop at a slash, and give ? and [ a meaning.
func fitsGlob(glob, value string) bool {
	piece, glob, _ := strings.Cut(glob, wildcard)
	value, fits := strings.CutPrefix(value, piece)
	for fits {
		var more bool
		if piece, glob, more = strings.Cut(glob, wildcard); !more {
			return strings.HasSuffix(value, piece)
		}
		_, value, fits = strings.Cut(value, piece)
	}
	return false
}
