package policy

import (
	"encoding/json"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/caddy-budget/caddy-budget/internal/api"
)

// MatchFunc is one set of the server's request matchers.
type MatchFunc func(*http.Request) (bool, error)

// Matcher passes a request if one of its sets does, in any way that an upstream
// may read the request's path.
type Matcher struct {
	sets []MatchFunc
	// selecting holds the sets that name what spends, and not just what does not.
	selecting []MatchFunc
	// inputs holds the headers and query parameters that the sets read as placeholders.
	inputs []placeholder
	// HasPlaceholders says that the matcher may read {budget.*} placeholders.
	HasPlaceholders bool
}

var anyPlaceholder = regexp.MustCompile(`\{([A-Za-z][^{}\s"]*)\}`)

func (c *compiler) matcher(sets MatcherSets) (*Matcher, error) {
	if len(sets) == 0 {
		return nil, nil
	}
	text, err := json.Marshal(sets)
	if err == nil {
		err = c.checkText(string(text), onRequest)
	}
	if err != nil {
		return nil, err
	}
	m := &Matcher{HasPlaceholders: slices.ContainsFunc(sets, func(set map[string]json.RawMessage) bool { return set["expression"] != nil })}
	for _, found := range anyPlaceholder.FindAllSubmatch(text, -1) {
		name := string(found[1])
		if m.HasPlaceholders = true; name == SizePlaceholder {
			c.needs |= api.NeedSize
		}
		m.inputs = appendInput(m.inputs, name)
		c.inputs = appendInput(c.inputs, name)
	}
	if c.Loader == nil {
		return m, nil
	}
	m.sets, err = c.Loader.LoadMatchers(sets)
	for i := range m.sets {
		if set := sets[i]; set["not"] == nil || set["path"] != nil || set["path_regexp"] != nil {
			m.selecting = append(m.selecting, m.sets[i])
		}
	}
	return m, err
}

// Matches reports whether the matcher passes the request.
func (m *Matcher) Matches(r *http.Request) (bool, error) { return m.matchAnyValue(m.sets, r) }

// MatchesRewritten is Matches for a request that did not match before it was
// rewritten. "not path /free/*" must not catch it for losing that prefix.
func (m *Matcher) MatchesRewritten(r *http.Request) (bool, error) {
	return m.matchAnyValue(m.selecting, r)
}

// matchAnyValue also tries each value of a repeated input by itself, since a
// placeholder joins them. If one matches, the request is then refused as ambiguous.
func (m *Matcher) matchAnyValue(sets []MatchFunc, r *http.Request) (bool, error) {
	matches, err := matchAnyReading(sets, r)
	for _, input := range m.inputs {
		values, set := repeated(r, input)
		for i := 0; i < len(values) && !matches && err == nil; i++ {
			if i == 0 || i == len(values)-1 { // upstreams take the first or the last
				restore := set(values[i])
				matches, err = matchAnyReading(sets, r)
				restore()
			}
		}
	}
	return matches, err
}

func matchAnyReading(sets []MatchFunc, r *http.Request) (bool, error) {
	matches, err := matchAny(sets, r)
	if matches || err != nil {
		return matches, err
	}
	// The URL is changed in place, because placeholders read it there too.
	path, rawPath := r.URL.Path, r.URL.RawPath
	readings := otherReadings(path)
	if kept := keepEncodedSlashes(rawPath); kept != "" {
		readings = slices.Concat(readings, []string{kept}, otherReadings(kept))
	}
	for _, reading := range readings {
		r.URL.Path, r.URL.RawPath = reading, ""
		matches, err = matchAny(sets, r)
		r.URL.Path, r.URL.RawPath = path, rawPath
		if matches || err != nil {
			break
		}
	}
	return matches, err
}

func matchAny(sets []MatchFunc, r *http.Request) (bool, error) {
	for _, set := range sets {
		if matches, err := set(r); matches || err != nil {
			return matches, err
		}
	}
	return false, nil
}

var (
	pathParameters = regexp.MustCompile(`;[^/]*`)
	dotSegments    = regexp.MustCompile(`/\.\.?(/|$)`)
)

// pathHabits holds what some upstreams do to a path before they route it, and
// what others leave undone.
var pathHabits = []func(string) string{
	func(path string) string {
		if !strings.Contains(path, ";") {
			return path
		}
		return pathParameters.ReplaceAllString(path, "")
	},
	func(path string) string { // a matcher resolves dots, so they are hidden from it
		for strings.Contains(path, "/.") && dotSegments.MatchString(path) {
			path = dotSegments.ReplaceAllString(path, "/_$1")
		}
		return path
	},
	func(path string) string { return strings.TrimRightFunc(path, unicode.IsSpace) },
	func(path string) string {
		kept := len(strings.TrimRightFunc(path, func(c rune) bool { return c == '/' || unicode.IsSpace(c) }))
		return path[:max(kept, min(len(path), 1))]
	},
}

// keepEncodedSlashes returns a path as upstreams read it that split it before they
// decode it, or "" if that makes no difference.
func keepEncodedSlashes(rawPath string) string {
	if rawPath == "" || !strings.Contains(strings.ToUpper(rawPath), "%2F") {
		return ""
	}
	path, _ := url.PathUnescape(encodedSlashes.Replace(rawPath)) // it was decoded once already
	return path
}

var encodedSlashes = strings.NewReplacer("%2F", "%252F", "%2f", "%252F")

// otherReadings returns what each combination of pathHabits makes of a path. For
// an ordinary path, that is nothing.
func otherReadings(path string) (readings []string) {
	for _, habit := range pathHabits {
		for i, known := -1, len(readings); i < known; i++ {
			from := path
			if i >= 0 {
				from = readings[i]
			}
			if to := habit(from); to != path && !slices.Contains(readings, to) {
				readings = append(readings, to)
			}
		}
	}
	return readings
}
