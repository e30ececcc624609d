package origin

import (
	"maps"
	"slices"
	"strings"
)

// Unlisted is the one bucket of every caller that no entry covers.
const Unlisted = "(unlisted)"

// List sorts origins into buckets, one for each entry. A look-up takes time in
// proportion to the labels of the host, however long the list. The zero value
// is an empty list.
type List struct {
	buckets map[pattern]string
}

type pattern struct {
	scheme, host, port string
	subdomains         bool
}

// Add lists entry, as the bucket of the same name.
func (l *List) Add(entry Origin) { l.add(entry, entry.port) }

// AddAllPorts lists entry, and sends the other ports of its host to its bucket.
func (l *List) AddAllPorts(entry Origin) {
	l.add(entry, entry.port)
	l.add(entry, anyPort)
}

func (l *List) add(entry Origin, port string) {
	if l.buckets == nil {
		l.buckets = map[pattern]string{}
	}
	l.buckets[pattern{entry.scheme, entry.host, port, entry.subdomains}] = entry.text
}

// Merge adds the entries of other.
func (l *List) Merge(other List) {
	if l.buckets == nil {
		l.buckets = map[pattern]string{}
	}
	maps.Copy(l.buckets, other.buckets)
}

// Buckets returns the name of every entry, sorted.
func (l *List) Buckets() []string {
	return slices.Compact(slices.Sorted(maps.Values(l.buckets)))
}

// Bucket returns the most specific entry that covers o, or Unlisted. A longer
// host is more specific than a shorter one; then a port is more so than "*".
func (l *List) Bucket(o Origin) string {
	if len(l.buckets) == 0 {
		return Unlisted
	}
	for host, wild := o.host, o.subdomains; host != ""; wild = true {
		for _, port := range [...]string{o.port, anyPort} {
			if bucket, ok := l.buckets[pattern{o.scheme, host, port, wild}]; ok {
				return bucket
			}
		}
		_, host, _ = strings.Cut(host, ".")
	}
	return Unlisted
}
