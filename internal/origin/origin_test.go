package origin

import (
	"strings"
	"testing"
)

func TestSpellingsOfOneOriginAreOne(t *testing.T) {
	for want, spellings := range map[string][]string{
		"https://app.example":           {"HTTPS://App.Example", " https://app.example/ ", "https://app.example.:443", "https://app.example:0443/", "https://ａｐｐ。example"},
		"https://app.example:80":        {"https://app.example:80"},
		"http://localhost":              {"http://localhost:80"},
		"https://xn--bcher-kva.example": {"https://BÜCHER.example", "https://XN--BCHER-KVA.example"},
		"https://xn--fa-hia.example":    {"https://faß.example"},
		"http://[::1]:3000":             {"http://[0:0::0001]:3000"},
		"capacitor://localhost":         {"Capacitor://LOCALHOST"},
		"chrome-extension://abcdef":     {"chrome-extension://abcdef/"},
		"https://pr--1_a.example":       {"https://PR--1_a.example"},
	} {
		for _, spelling := range spellings {
			if got, err := Parse(spelling); err != nil || got.String() != want {
				t.Errorf("%q is %q, %v; want %q", spelling, got, err, want)
			}
		}
	}
}

func TestWhatIsNoOriginIsRefusedWithItsCause(t *testing.T) {
	for text, cause := range map[string]string{
		"app.example": "no scheme", "null": "no scheme", "": "no scheme", "*://a": "no scheme",
		"https://a/b": "no path", "https://u@a": "no path", "https://a, https://b": "no path",
		"https://a:0": "port", "https://a:65536": "port", "https://a:": "port",
		"https://": "host", "https://a..b": "host", "https://a b": "host", "https://a|b": "host", "https://a*.b": "host", "http://[1.2.3.4]": "IPv6",
		"https://*.a": "wildcard", "https://a:*": "wildcard", "https://" + strings.Repeat("a", MaxLength): "at most",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.40q gave %v, want %q", text, err, cause)
		}
	}
}

func TestTheMostSpecificEntryWins(t *testing.T) {
	var list List
	for _, text := range []string{"https://*.x.example", "https://*.a.x.example:*", "https://b.a.x.example", "http://localhost:*", "http://localhost:3000"} {
		entry, err := ParseEntry(text)
		if err != nil {
			t.Fatal(err)
		}
		list.Add(entry)
	}
	moved, _ := ParseEntry("https://moved.example")
	list.AddAllPorts(moved)
	for text, want := range map[string]string{
		"https://a.x.example": "https://*.x.example", "https://p.q.x.example": "https://*.x.example",
		"https://c.a.x.example": "https://*.a.x.example:*", "https://b.a.x.example": "https://b.a.x.example",
		"https://b.a.x.example:8": "https://*.a.x.example:*", "https://moved.example:8443": "https://moved.example",
		"http://localhost": "http://localhost:*", "http://localhost:3000": "http://localhost:3000",
		"https://x.example": Unlisted, "https://ax.example": Unlisted, "http://a.x.example": Unlisted, "https://a.x.example:8": Unlisted, "null": Unlisted,
	} {
		o, _ := Parse(text)
		if got := list.Bucket(o); got != want {
			t.Errorf("%s is counted under %s, want %s", text, got, want)
		}
	}
}

func FuzzNormalFormIsFinalAndPlain(f *testing.F) {
	for _, seed := range []string{"HTTPS://Bücher.example.:443/", "http://[::1]:*", "https://*.a.b", "x://xn--a"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		first, err := ParseEntry(text)
		if err != nil {
			return
		}
		if again, err := ParseEntry(first.String()); err != nil || again != first {
			t.Fatalf("%q became %q, and then %q, %v", text, first, again, err)
		}
		if strings.ContainsAny(first.String(), "|<>\"'\\ \r\n\x00") {
			t.Fatalf("%q became %q", text, first)
		}
	})
}
