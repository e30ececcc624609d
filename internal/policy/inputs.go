package policy

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// An input is a header, query parameter or cookie that the server reads for a
// policy, in a matcher or through a directive such as map. The server joins
// repeated values, where an upstream takes one of them.

// repeated returns the values of an input that has several, and a way to give it only one.
func repeated(r *http.Request, input placeholder) (values []string, set func(string) (restore func())) {
	switch {
	case input.source == fromHeader && len(r.Header[input.field]) > 1:
		all := r.Header[input.field]
		return all, func(value string) func() {
			r.Header[input.field] = []string{value}
			return func() { r.Header[input.field] = all }
		}
	case input.source == fromQuery && strings.Contains(r.URL.RawQuery, "&"):
		if query, raw := r.URL.Query(), r.URL.RawQuery; len(query[input.field]) > 1 {
			return query[input.field], func(value string) func() {
				query.Set(input.field, value)
				r.URL.RawQuery = query.Encode()
				return func() { r.URL.RawQuery = raw }
			}
		}
	}
	return nil, nil
}

func appendInput(inputs []placeholder, name string) []placeholder {
	if p := newPlaceholder(name); (p.source == fromHeader || p.source == fromQuery || p.source == fromCookie) && !slices.Contains(inputs, p) {
		return append(inputs, p)
	}
	return inputs
}

// ReadsThrough tells the policy of placeholders that the server makes those which
// it reads from, as with map. It may be called before the first request.
func (p *Policy) ReadsThrough(names []string) {
	for _, name := range names {
		p.inputs = appendInput(p.inputs, name)
	}
}

// checkInputs fails if the upstream might see another value than the server has read for the policy.
func (r *Reading) checkInputs() error {
	for _, input := range r.policy.inputs {
		if _, err := r.value(input); err != nil {
			return err
		}
	}
	return nil
}

// QueryToCharge returns the query by which to charge a request that was rewritten
// after the budget saw it. It is the one sent, but the keys in it are the caller's.
func (p *Policy) QueryToCharge(asked, sent string) string {
	for _, name := range p.Reads {
		key := newPlaceholder(name)
		if key.source != fromQuery || asked == sent || slices.Contains(p.Costs, name) {
			continue
		}
		callers, err := url.ParseQuery(asked)
		if err != nil {
			return asked // which is then refused
		}
		if query, err := url.ParseQuery(sent); err == nil && callers.Has(key.field) {
			query[key.field] = callers[key.field]
			sent = query.Encode()
		}
	}
	return sent
}
