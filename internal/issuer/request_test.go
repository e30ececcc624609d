package issuer

import (
	"strings"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/google/go-cmp/cmp"

	"github.com/caddy-budget/caddy-budget/budgetkey"
)

const cleanRequest = `{"device_hash":"d1","version":"2","requested_combos":20,"key_versions":[1,2]}`

func TestRequestsInOtherSpellingsAreTheSame(t *testing.T) {
	want := budgetkey.Request{DeviceHash: "d1", Version: "2", RequestedCombos: 20, KeyVersions: []int{1, 2}}
	for _, edit := range [][2]string{
		{"", ""}, {"{", "\uFEFF\r\n{ "}, {"20", "20.0"}, {"20", `"20"`}, {"20", "2e1"}, {`"2"`, "2"}, {"[1,", `["1",`},
		{`"d1"`, `"d1\n"`}, {"{", `{"license_hash":null,"nonce":null,"os":{"name":"linux"},`}, {"{", `{"license_hash":" ",`},
	} {
		got, err := ParseRequest([]byte(strings.Replace(cleanRequest, edit[0], edit[1], 1)))
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("with %q: %v\n%s", edit[1], err, diff)
		}
	}
}

func TestBadRequestsAreRefusedByCause(t *testing.T) {
	for _, c := range []struct{ from, to, cause string }{
		{cleanRequest, "", "empty"},
		{cleanRequest, "[]", "JSON object"},
		{cleanRequest, "device_hash=d1", "not valid JSON"},
		{"{", `{"device_hash":"d2",`, "duplicate"},
		{"device_hash", "deviceHash", "device_hash is missing"},
		{"{", `{"licenseHash":"ab12",`, "must be spelled license_hash"},
		{`"d1"`, `["d1"]`, "device_hash must be a string"},
		{"d1", "account acme", "without spaces"},
		{"d1", strings.Repeat("d", 257), "at most 256 bytes"},
		{`"2"`, "null", "version is missing"},
		{"20", "0", "requested_combos"}, {"20", "-1", "requested_combos"}, {"20", "1.5", "requested_combos"},
		{"20", "true", "requested_combos"}, {"20", "1e999999", "requested_combos"},
		{"[1,2]", "1", "key_versions must be a list"}, {"[1,", "[257,", "0 to 255"}, {"[1,", "[null,", "0 to 255"},
	} {
		_, err := ParseRequest([]byte(strings.Replace(cleanRequest, c.from, c.to, 1)))
		if err == nil || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("with %q: want %q, got %v", c.to, c.cause, err)
		}
	}
}

func TestAHugeCountDoesNotWrap(t *testing.T) {
	r, err := ParseRequest([]byte(strings.Replace(cleanRequest, "20", "18446744073709551617", 1)))
	if err != nil || r.RequestedCombos <= 1e12 {
		t.Errorf("got %d, %v", r.RequestedCombos, err)
	}
}

func FuzzARequestThatIsReadSurvivesTheClientsEncoding(f *testing.F) {
	f.Add([]byte(cleanRequest))
	f.Add([]byte(`{"device_hash":1,"version":1.0,"requested_combos":"1e40","nonce":"\u2028","license_hash":" é ","key_versions":[]}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		first, err := ParseRequest(body)
		if err != nil {
			return
		}
		encoded, err := json.Marshal(first)
		if err != nil {
			t.Fatal(err)
		}
		second, err := ParseRequest(encoded)
		if diff := cmp.Diff(first, second); err != nil || diff != "" {
			t.Errorf("%v\n%s", err, diff)
		}
	})
}
