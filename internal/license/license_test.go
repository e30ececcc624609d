package license

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

var tiers = []string{"community", "pro"}

const clean = `[
	{"license_hash": "ab12", "account": "Müller", "tier": "pro", "revoked": true, "expires_at": "2028-01-01T00:00:00Z"}
]
`

func TestFilesAsPeopleWriteThemGiveTheSameLicence(t *testing.T) {
	want := License{Account: "Müller", Tier: "pro", Revoked: true, ExpiresAt: time.Date(2028, 1, 1, 0, 0, 0, 0, time.UTC)}
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	edits := [][2]string{
		{"", ""}, {"[", "\uFEFF["}, {"\n", "\r\n"}, {"\n", "\r"}, {clean, utf16},
		{`"ab12"`, `" AB12 "`}, {`"pro"`, `"Pro "`}, {`"Müller"`, `"Müller\u00a0"`},
		{"true", `"TRUE"`}, {"true", "1"}, {"true", `"yes"`},
		{"license_hash", "licenseHash"}, {"license_hash", "licence_hash"}, {"revoked", "Revoked"}, {"expires_at", "expiresAt"},
		{"{", `{"email": "m@example.com", "seats": [1, 2], `},
		{"\n]", "," + strings.Trim(clean, "[]\n") + "]"},
	}
	for _, date := range []string{
		"2028-01-01T01:00:00+01:00", "2028-01-01T00:00:00.000Z", "2028-01-01t00:00:00z", "2028-01-01 00:00:00", "2028-01-01 00:00",
		"2028-01-01 00:00:00+00", "2027-12-31 19:00:00 -0500", "2028-01-01 00:00:00 UTC", "1830297600", "1830297600000",
		"2027-12-31", "2027/12/31", "20271231", "31.12.2027", "31 Dec 2027", "31-Dec-2027", "December 31, 2027",
	} {
		edits = append(edits, [2]string{"2028-01-01T00:00:00Z", date})
	}
	edits = append(edits, [2]string{`"2028-01-01T00:00:00Z"`, "1830297600"})
	for _, edit := range edits {
		set, err := Parse([]byte(strings.ReplaceAll(clean, edit[0], edit[1])), tiers)
		if got, _ := set.Find("Ab12"); err != nil || got != want {
			t.Errorf("with %q: %+v, %v", edit[1], got, err)
		}
	}
}

func TestEmptyOptionalMembersMeanALicenceInForce(t *testing.T) {
	for _, members := range []string{``, `,"revoked":null,"expires_at":null`, `,"revoked":"","expires_at":""`, `,"revoked":"False"`} {
		set, err := Parse([]byte(`[{"license_hash":"ab12","account":42,"tier":"pro"`+members+`}]`), tiers)
		if got, _ := set.Find("ab12"); err != nil || got != (License{Account: "42", Tier: "pro"}) {
			t.Errorf("with %s: %+v, %v", members, got, err)
		}
	}
}

func TestAnAccountIsKeptAsItWouldBeTyped(t *testing.T) {
	set, err := Parse([]byte(strings.Replace(clean, "Müller", "Müller\u00a0 GmbH", 1)), tiers)
	if l, _ := set.Find("ab12"); l.Account != "Müller GmbH" {
		t.Errorf("%q, %v", l.Account, err)
	}
}

func TestLetterCaseCountsInAHashThatIsNotHex(t *testing.T) {
	set, _ := Parse([]byte(strings.Replace(clean, "ab12", "qZ12", 1)), tiers)
	_, same := set.Find("qZ12")
	if _, other := set.Find("qz12"); !same || other {
		t.Errorf("found as written: %t; found in lower case: %t", same, other)
	}
}

func TestMistakesAreRefusedWithLineAndCause(t *testing.T) {
	for _, c := range []struct{ from, to, want string }{
		{clean, " \n", "the file is empty"},
		{clean, `{"licenses": []}`, "line 1: the file must be one list"},
		{clean, "[\n\"ab12\"]", "line 2: the file must be one list"},
		{clean, "[]\n[]", "line 2: there is more after the list"},
		{"\n]\n", "", "line 2: this is not valid JSON: the file ends too early"},
		{"}", "},", "line 2: this is not valid JSON: remove the comma"},
		{"}", ",}", "line 2: this is not valid JSON: remove the comma"},
		{"[", "# ours\n[", "line 1: this is not valid JSON: it cannot have comments"},
		{"[", "[ // ours", "line 1: this is not valid JSON: it cannot have comments"},
		{"Müller", "M\xfcller", "line 2: this is not valid JSON: invalid UTF-8"},
		{`"revoked": true`, `"revoked": true, "Revoked": false`, "line 2: this is not valid JSON: duplicate"},
		{`"pro"`, `"gold"`, `line 2: tier "gold" is unknown; the tiers are community, pro`},
		{`"pro"`, `["pro"]`, "line 2: tier must be a single value"},
		{`"ab12"`, `""`, "line 2: license_hash is missing"},
		{"ab12", strings.Repeat("ab12", 65), "line 2: license_hash is longer"},
		{`"account"`, `"customer"`, "line 2: account is missing"},
		{"Müller", `a\u0000b`, "line 2: account has a control character"},
		{"true", `"soon"`, `line 2: revoked is "soon"`},
		{"revoked", "revoke", `line 2: the member "revoke" would have no effect`},
		{"expires_at", "expires", `line 2: the member "expires" would have no effect`},
		{"2028-01-01T00:00:00Z", "01/02/2028", `line 2: expires_at "01/02/2028"`},
		{"2028-01-01T00:00:00Z", "2028-02-30", `line 2: expires_at "2028-02-30"`},
		{"2028-01-01T00:00:00Z", "2028-01-01 00:00:00 PST", `line 2: expires_at`},
		{"}", "},\n" + `{"license_hash":"AB12","account":"Müller","tier":"pro"}`, "line 3: an earlier entry has the same license_hash"},
	} {
		_, err := Parse([]byte(strings.Replace(clean, c.from, c.to, 1)), tiers)
		if err == nil || !strings.HasPrefix(err.Error(), c.want) || strings.Contains(err.Error(), "ab12") {
			t.Errorf("with %q: want %q, got %v", c.to, c.want, err)
		}
	}
}

func TestAFileIsFollowedAndABrokenRewriteKeepsTheLastGoodOne(t *testing.T) {
	path, now := filepath.Join(t.TempDir(), "licenses.json"), time.Now()
	write := func(content string) {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		// Every write falls in the same tick of the file system's clock.
		if err := os.Chtimes(path, now, now); err != nil {
			t.Fatal(err)
		}
	}
	var reports []string
	report := func(count int, err error) { reports = append(reports, fmt.Sprint(count, err == nil)) }
	if _, err := Open(path, tiers, report); err == nil || !strings.Contains(err.Error(), path) {
		t.Fatalf("opening a missing file: %v", err)
	}
	write(clean)
	file, err := Open(path, tiers, report)
	if err != nil {
		t.Fatal(err)
	}
	want := func(at time.Time, account string, broken bool) {
		t.Helper()
		set, err := file.Current(at)
		if l, _ := set.Find("ab12"); l.Account != account || (err != nil) != broken {
			t.Fatalf("got %+v, %v", l, err)
		}
	}
	write(strings.Replace(clean, "Müller", "acme", 1))
	want(now, "acme", false)
	write(strings.Replace(clean, "Müller", "ecma", 1))
	want(now.Add(settleTime), "ecma", false)
	write("[{")
	want(now, "ecma", true)
	want(now.Add(time.Hour), "ecma", true)
	os.Remove(path)
	want(now, "ecma", true)
	write("[]")
	want(now, "", false)
	if want := []string{"1 true", "1 false", "1 false", "0 true"}; !slices.Equal(reports, want) {
		t.Errorf("reported %q, want %q", reports, want)
	}
}

func FuzzAFileIsReadWholeOrRefused(f *testing.F) {
	f.Add([]byte(clean))
	f.Add([]byte("\xff\xfe[\x00]\x00"))
	f.Add([]byte(`[{"license_hash":1,"account":true,"tier":"PRO","expires_at":1830297600,"x":{}},null]`))
	f.Fuzz(func(t *testing.T, data []byte) {
		set, err := Parse(data, tiers)
		if (err == nil) == (set == nil) {
			t.Fatalf("got %v and %v", set, err)
		}
		for hash, l := range set {
			if found, _ := set.Find(hash); found != l || hash == "" || l.Account == "" || !slices.Contains(tiers, l.Tier) {
				t.Errorf("%q is %+v", hash, l)
			}
		}
	})
}
