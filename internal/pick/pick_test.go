package pick

import (
	"slices"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

func picked(contentType, body string, step int, paths ...string) (values []string) {
	p := New(NewPaths(paths...))
	w := p.For(contentType)
	for part := range slices.Chunk([]byte(body), step) {
		_, _ = w.Write(part)
	}
	for i := range paths {
		values = append(values, string(p.Value(i)))
	}
	return values
}

func TestValuesArePickedHoweverTheBodyIsCut(t *testing.T) {
	paths := []string{"usage.total", "usage", "list.#", "list.1.n"}
	for _, c := range []struct {
		kind, body string
		want       []string
	}{
		{"", "\uFEFF" + `{"x":"\\\"}{\\","y":{"usage":{"total":1}},"us\u0061ge": {"total" : 600 },"list":[[1],{"n":"a"},3]}`, []string{"600", `{"total" : 600 }`, "3", `"a"`}},
		{"", `{"usage":{"total":1}}` + "\n" + `{"usage":{"total":2}}` + "\n" + `{"usage":null,"list":[]}`, []string{"2", `{"total":2}`, "0", ""}},
		{"", `{"usage":{"total":60`, []string{"", "", "", ""}},
		{"", `<p>{"usage":{"total":1}}`, []string{"", "", "", ""}},
		{"", `{"usage":{"total":7,"pad":"` + strings.Repeat("x", maxValue) + `"}}`, []string{"7", "", "", ""}},
		{"text/event-stream", ": {\"usage\":1}\r\ndata: {\"cut\":\"\r\n\r\nevent: e\rdata:{\"usage\":\ndata: {\"total\":9}}\n\ndata: [DONE]\n\n", []string{"9", `{"total":9}`, "", ""}},
	} {
		for _, step := range []int{1, 2, 7, len(c.body)} {
			if got := picked(c.kind, c.body, step, paths...); !slices.Equal(got, c.want) {
				t.Errorf("%.80q in steps of %d: got %q, want %q", c.body, step, got, c.want)
			}
		}
	}
}

func FuzzAPickerAgreesWithAParser(f *testing.F) {
	f.Add(`{"a":[1,{"b":"x\"\\"}],"c":{"d":[[]]}}`, uint8(3))
	f.Fuzz(func(t *testing.T, body string, step uint8) {
		paths := []string{"a", "a.1.b", "a.0", "c.d", "c.d.0.#"}
		got := picked("", body, int(step)+1, paths...)
		picked("text/event-stream", body, int(step)+1, paths...)
		document, err := strictjson.Parse([]byte(body))
		for i, path := range paths {
			if err != nil || len(body) > maxValue {
				return
			}
			if want, err := document.Find(path); err == nil && !want.Null() && got[i] != string(want) {
				t.Errorf("%s of %q is %q, want %q", path, body, got[i], want)
			}
		}
	})
}
