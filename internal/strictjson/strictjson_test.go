package strictjson

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
)

func TestABodyThatParsersReadDifferentlyIsRefusedWithItsCause(t *testing.T) {
	for body, cause := range map[string]string{
		"": "empty", `{"a":1,"\u0061":2}`: `duplicate key "a"`, `{"x":[{"a":1,"a":1}]}`: "duplicate key", `{}{}`: "goes on after",
		`{"a":`: "ends in the middle", `{"a":1,}`: "not valid JSON", `{"a":NaN}`: "not valid JSON", `{"a":"\ud800"}`: "not valid JSON",
		"{\"a\":\"\xff\"}": "not UTF-8", "{\x00}\x00": "not UTF-8", "\x1f\x8b\x08": "not UTF-8", `[1]`: "must be a JSON object",
		`{"a":` + strings.Repeat("[", 20_000): "depth",
	} {
		if err := ParseObject([]byte(body), func([]byte, Value) {}); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.30q gave %v, want %q", body, err, cause)
		}
	}
}

func TestFindFollowsNamesAndIndexes(t *testing.T) {
	v, err := Parse([]byte("\uFEFF\r\n" + `{"a": {"\u0062": [7, {"c": "x\ty"}]}, "n": null, "Up": 1} `))
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{"a.b.0": "7", "a.b.1.c": "x\ty", "a.b.2": "", "n": "", "n.x": "", "missing.x": ""} {
		if got, err := v.Find(path); err != nil || got.Text() != want {
			t.Errorf("%s is %q, %v; want %q", path, got, err, want)
		}
	}
	var many strings.Builder
	for i := range 2 * maxIndexed {
		fmt.Fprintf(&many, `"%d":0,`, i)
	}
	wide, _ := Parse([]byte("{" + many.String() + `"last":7}`))
	if got, err := wide.Find("last"); err != nil || got.Text() != "7" {
		t.Errorf("the last of many members is %q, %v", got, err)
	}
	if _, err := v.Find("up"); err == nil {
		t.Error("a name in another case was passed over, though some parsers would take it")
	}
}

func FuzzMembersAgreeWithTheStandardParser(f *testing.F) {
	f.Add([]byte(` {"a": [1, {}], "\u0062": "c"}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		got, want := map[string]json.RawMessage{}, map[string]json.RawMessage{}
		if ParseObject(body, func(name []byte, v Value) { got[string(name)] = []byte(v) }) != nil {
			return
		}
		if err := json.Unmarshal([]byte(strings.TrimPrefix(string(body), "\uFEFF")), &want); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("%q was read as %q, but is %q, %v", body, got, want, err)
		}
	})
}

func FuzzLongStringsAreReadAsShortOnesAre(f *testing.F) {
	for _, text := range []string{`é\n\"\\`, `\u00e9`, `\ud83d\ude00`, `\ud83d`, `\u12`, `\x`, "\x1f", "\xff", `","a":"`, `":1,"b":"`, `\`, `\u0000`} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		padding := strings.Repeat("x", thinFrom)
		body := []byte(`{"a":"` + padding + text + `","c":["` + text + padding + `"],"n":7}`)
		got, err := Parse(body)
		want, wantErr := parseWhole(body)
		if fmt.Sprint(err) != fmt.Sprint(wantErr) {
			t.Fatalf("with %q the error is %v, want %v", text, err, wantErr)
		}
		for _, path := range []string{"a", "c", "c.0", "c.#", "n"} {
			if value, _ := got.Find(path); err == nil {
				if wanted, _ := want.Find(path); !bytes.Equal(value, wanted) {
					t.Errorf("with %q, %s is %.40q", text, path, value)
				}
			}
		}
	})
}
