package budget

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/internal/origin"
)

func TestSpellingsOfOneCallerAreOneValue(t *testing.T) {
	for _, c := range []struct {
		d          Dimension
		text, want string
	}{
		{ByIP, "::ffff:203.0.113.7", "203.0.113.7"},
		{ByIP, "2001:DB8:0:1:a:b:c:d", "2001:db8:0:1::/64"},
		{ByIP, "fe80::1%eth0", "fe80::/64"},
		{ByIP, "2001:db8:0:1::/64", "2001:db8:0:1::/64"},
		{ByAuthorization, "BEARER \t Secret", "bearer Secret"},
		{ByAuthorization, "Secret", "Secret"},
	} {
		if got := c.d.Normalize(c.text); got != c.want {
			t.Errorf("%q is %q, want %q", c.text, got, c.want)
		}
	}
}

func TestNoValueCanPassForAnotherKey(t *testing.T) {
	h := NewHasher([]byte("secret"))
	l := &Limit{By: []Dimension{"{a}", "{b}"}}
	seen := map[string][]string{}
	for _, values := range [][]string{{"x|y", "z"}, {"x", "y|z"}, {"", "x"}, {"x", ""}, {EmptyValue, "x"}, {h.Hash("x"), ""}} {
		key := l.Charge(h, values, One).Key
		if seen[key] != nil || strings.Contains(key, "x|y") {
			t.Errorf("%q has the key %q, as has %q", values, key, seen[key])
		}
		seen[key] = values
	}
}

func TestAnOperatorNamesACounterInPlainOrAsItIsShown(t *testing.T) {
	h := NewHasher([]byte("secret"))
	l := &Limit{Name: "share", By: []Dimension{ByOrigin, BySize, ByIP}}
	b := &Budget{Limits: []*Limit{l}, Sizes: []string{"small"}}
	entry, _ := origin.ParseEntry("https://*.example")
	b.Origins.Add(entry)
	want := "https://*.example|small|" + h.Hash("2001:db8::/64")
	for _, text := range []string{"HTTPS://a.example/ | Small | 2001:db8::7", want} {
		if c, err := b.ParseKey(h, l, text); err != nil || c.Key != want {
			t.Errorf("%q is %q, %v; want %q", text, c.Key, err, want)
		}
	}
	for text, cause := range map[string]string{
		"unlisted": "origin|size|ip", "unlisted|huge|::1": "the sizes are small", "unlisted|::1": "kept by size",
		"unlisted|small|10.0.0.0/8": "not an IP address", "https://other.test|small|::1": "not listed",
	} {
		if _, err := b.ParseKey(h, l, text); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q gave %v, want %q", text, err, cause)
		}
	}
}

func FuzzJournalEntry(f *testing.F) {
	var seed Encoder
	seed.Entry(&Entry{At: 1, Action: ActionCharge, Budget: "b", Lines: []Line{{Limit: "l", Key: "k", Amount: One}}, Status: 200})
	f.Add([]byte(seed))
	f.Fuzz(func(t *testing.T, data []byte) {
		d, skipping := Decoder{Data: data}, Decoder{Data: data}
		entry := d.Entry()
		if skipping.SkipEntry(); len(skipping.Data) != len(d.Data) || (skipping.Err == nil) != (d.Err == nil) {
			t.Fatal("skipping an entry and reading it end in different places")
		}
		var e Encoder
		e.Entry(&entry)
		if diff := cmp.Diff(entry, (&Decoder{Data: e}).Entry()); diff != "" {
			t.Fatal(diff)
		}
	})
}
