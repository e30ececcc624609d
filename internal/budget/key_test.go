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

// forLimit returns a limit of 1 with lines such as "big-*=2".
func forLimit(t *testing.T, by []Dimension, lines ...string) (*Budget, *Limit) {
	t.Helper()
	l := &Limit{Name: "l", Amount: One, By: by}
	b := &Budget{Limits: []*Limit{l}, Sizes: []string{"small", "large"}}
	for _, line := range lines {
		key, text, _ := strings.Cut(line, "=")
		amount, _ := ParseAmount(text)
		if err := b.AddFor(l, key, amount); err != nil {
			t.Fatalf("%s: %v", line, err)
		}
	}
	return b, l
}

func TestTheMostSpecificForLineWins(t *testing.T) {
	h := NewHasher([]byte("secret"))
	for _, c := range []struct {
		by    []Dimension
		lines []string
		want  map[string]Amount // by values joined with commas; negative if the key is listed
	}{
		{
			[]Dimension{"{key}"},
			[]string{"*=9", "big-*=2", "big-eu-*=3", "big-eu-1=4", "*@corp.example=5", "*te*st*=6", "a*=8", "*z=7", "10.1.2.3/16=10"},
			map[string]Amount{
				"big-1": 2, "big-": 2, "big-eu-2": 3, "big-eu-1": -4, "big-*": -2, "big-x@corp.example": 5, "x/te-st": 6, "stte": 9,
				"az": 7, "ab": 8, "": 1, "Big-1": 9, "10.1.9.9": 10, "10.2.0.1": 9,
			},
		},
		{
			[]Dimension{ByIP},
			[]string{"10.0.0.0/8=2", "10.1.0.0/16=5", "10.1.0.7/32=6", "2001:db8::/32=3", "2001:db8:0:1::5/64=4", "::ffff:192.0.2.0/120=7"},
			map[string]Amount{
				"10.1.2.3": 5, "10.2.0.1": 2, "10.1.0.7": -6, "11.0.0.1": 1, "2001:db8:9::/64": 3, "2001:db8:0:1::/64": -4, "192.0.2.9": 7, "a00::/64": 1,
			},
		},
		{
			[]Dimension{ByOrigin, BySize, ByIP},
			[]string{"*|large|10.0.0.0/8=3", "*|10.0.0.0/8=2", "https://a.example|*|*=4"},
			map[string]Amount{"(unlisted),small,10.0.0.1": 2, "(unlisted),large,10.0.0.1": 3, "https://a.example,large,10.0.0.1": 4},
		},
		{
			[]Dimension{"model", ByOrigin},
			[]string{"ft:a/b|c*|unlisted=2"},
			map[string]Amount{"ft:a/b|c|d,(unlisted)": 2, "ft:a/b,(unlisted)": 1},
		},
	} {
		_, l := forLimit(t, c.by, c.lines...)
		for _, l.Reveal = range []bool{false, true} {
			for values, want := range c.want {
				got := l.Charge(h, strings.Split(values, ","), One)
				if got.Amount != max(want, -want)*One || got.Listed != (want < 0) {
					t.Errorf("%q has %s, listed %t; want %d", values, got.Amount, got.Listed, want)
				}
				if stored := l.AmountOf(l.Amounts(h), got.Key, got.Revealed); stored != got.Amount {
					t.Errorf("the counter of %q is shown with %s, not %s", values, stored, got.Amount)
				}
				if !l.Reveal && (RevealedText(got.Revealed) != "" || strings.Contains(got.Revealed, "-") || strings.Contains(got.Revealed, "0/")) {
					t.Errorf("%q leaves %q in the ledger", values, got.Revealed)
				}
			}
		}
	}
}

func TestAPatternIsNamedAsFarAsItIsNoSecret(t *testing.T) {
	h := NewHasher([]byte("secret"))
	_, l := forLimit(t, []Dimension{BySize, "{key}"}, "small|*=2", "small|10.1.0.0/16=3", "large|sk-*=4", "large|ann=5")
	want := map[string]string{
		"small|" + h.Hash("*"): "small|*", "small|" + h.Hash("10.1.0.0/16"): "small|10.1.0.0/16", "large|" + h.Hash("sk-*"): "large|" + h.Hash("sk-*"),
	}
	if diff := cmp.Diff(want, l.PatternNames(h)); diff != "" {
		t.Error(diff)
	}
}

func TestAForLineThatCanNeverFitIsAnError(t *testing.T) {
	for _, c := range []struct {
		by          Dimension
		text, cause string
	}{
		{ByIP, "10.1.*", "like 203.0.113.7 or 10.1.0.0/16"}, {ByIP, "10.0.0.0/33", "not an IP address"}, {ByIP, "2001:db8::/80", "counted by /64"},
		{ByIP, "192.0.2.1/24", "same key"}, {"{key}", "h:abcdefghijklmn", "caddy budget set"}, {"{key}", OverflowKey, "never fit"},
		{ByOrigin, "*", "no scheme"}, {ByOrigin, "https://big-*", "wildcard is written"}, {BySize, "sm*", "the sizes are"},
	} {
		b, l := forLimit(t, []Dimension{c.by})
		_ = b.AddFor(l, "192.0.2.0/24", One)
		if err := b.AddFor(l, c.text, One); err == nil || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("%q gave %v, want %q", c.text, err, c.cause)
		}
	}
}

func TestADimensionIsHashedUnlessItIsKnownToBePublic(t *testing.T) {
	for d, want := range map[Dimension]bool{ByIP: true, "{a}": true, "account": true, ByOrigin: false, BySize: false, ByModel: false, ByBuyer: false} {
		if d.Hashed() != want {
			t.Errorf("%s is hashed: %t, want %t", d, !want, want)
		}
	}
}

func TestAnAPIsDimensionIsPlainAndMayHoldABar(t *testing.T) {
	h := NewHasher([]byte("secret"))
	b, l := forLimit(t, []Dimension{"model", ByIP})
	want := "ft:a/b|c|" + h.Hash("10.0.0.1")
	for _, text := range []string{"ft:a/b|c|10.0.0.1", want} {
		if c, err := b.ParseKey(h, l, text); err != nil || c.Key != want {
			t.Errorf("%q is %q, %v; want %q", text, c.Key, err, want)
		}
	}
}

func TestACallerHasOneNameThatCommandsTake(t *testing.T) {
	h := NewHasher([]byte("secret"))
	const apiKey = "{http.request.header.X-Api-Key}"
	for want, c := range map[string]struct {
		limit  Limit
		values []string
	}{
		"everyone":           {},
		"(unlisted)|small":   {Limit{By: []Dimension{ByOrigin, BySize}}, []string{origin.Unlisted, "small"}},
		"(none)":             {Limit{By: []Dimension{apiKey}}, []string{""}},
		"a|b|" + h.Hash("k"): {Limit{By: []Dimension{"model", apiKey}}, []string{"a|b", "k"}},
		h.Hash("a\n\u202eb"): {Limit{By: []Dimension{apiKey}, Reveal: true}, []string{"a\n\u202eb"}},
		"x|y":                {Limit{By: []Dimension{apiKey}, Reveal: true}, []string{"x|y"}},

		"https://*.bücher.example (xn--bcher-kva.example)": {Limit{By: []Dimension{ByOrigin}}, []string{"https://*.xn--bcher-kva.example"}},
	} {
		charge := c.limit.Charge(h, c.values, One)
		if got := c.limit.CallerName(charge.Key, charge.Revealed); got != want {
			t.Errorf("%q is called %q, want %q", c.values, got, want)
		}
		b := &Budget{Sizes: []string{"small"}}
		entry, _ := origin.ParseEntry("https://*.bücher.example")
		b.Origins.Add(entry)
		if again, err := b.ParseKey(h, &c.limit, want); !c.limit.Shared() && (err != nil || again.Key != charge.Key) {
			t.Errorf("the name %q is the key %q, %v; want %q", want, again.Key, err, charge.Key)
		}
	}
}

func FuzzJournalEntry(f *testing.F) {
	var seed Encoder
	seed.Entry(&Entry{At: 1, Action: ActionCharge, Budget: "b", Lines: []Line{{Limit: "l", Key: "k", Amount: One}}, Status: 200})
	f.Add([]byte(seed))
	f.Fuzz(func(t *testing.T, data []byte) {
		d := Decoder{Data: data}
		entry := d.Entry()
		var e Encoder
		e.Entry(&entry)
		if diff := cmp.Diff(entry, (&Decoder{Data: e}).Entry()); diff != "" {
			t.Fatal(diff)
		}
	})
}
