package policy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"go.uber.org/zap"
	"golang.org/x/net/http/httpguts"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/origin"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// Body is a request's body, which is read when it is first needed.
type Body interface {
	// Bytes returns all of it, or a refusal.
	Bytes() ([]byte, error)
}

// Reading is a request, read as the upstream will read it. Each part is read when
// it is first needed, and is an error if the upstream might see something else.
type Reading struct {
	Request *http.Request
	Origin  origin.Origin
	// Bucket is the entry that the origin is listed under, and Size is empty until it is read.
	Bucket, Size string
	// Order is nil until it is read, and for a budget without an API.
	Order api.Order

	policy  *Policy
	body    Body
	read    bool
	readErr error
	members *members
	// unreadable is the first error of a placeholder that the server asked for.
	unreadable error
}

// Read begins to read a request.
func (p *Policy) Read(r *http.Request, body Body) Reading {
	from := p.senderOf(r)
	return Reading{Request: r, Origin: from.origin, Bucket: from.bucket, policy: p, body: body}
}

// ReadOrder returns the reading of an order that comes with no request.
func (p *Policy) ReadOrder(order api.Order) Reading {
	return Reading{Bucket: origin.Unlisted, Size: order.Value(budget.BySize), Order: order, policy: p, read: true}
}

// sender is an origin, and the entry that it is listed under.
type sender struct {
	origin origin.Origin
	bucket string
}

// senderOf reads a request's origin, which is empty if it is missing, repeated or malformed.
func (p *Policy) senderOf(r *http.Request) sender {
	var from origin.Origin
	if values := r.Header["Origin"]; len(values) == 1 {
		if known, listed := p.senders[values[0]]; listed {
			return known
		}
		from, _ = origin.Parse(values[0])
	}
	return sender{from, p.Bucket(nil, from)}
}

// listSenders reads the listed origins once, since most requests come from those.
func (p *Policy) listSenders() {
	p.senders = map[string]sender{}
	for _, entry := range p.Origins.Buckets() {
		if from, err := origin.Parse(entry); err == nil {
			p.senders[entry] = sender{from, p.Bucket(nil, from)}
		}
	}
}

// ForAPI returns the request as an API sees it.
func (r *Reading) ForAPI() api.Request {
	return api.Request{Method: r.Request.Method, Path: r.Request.URL.Path, Query: r.Request.URL.RawQuery, Header: r.Request.Header, Body: r.body}
}

// Finish reads what the request asks for: its Order and Size.
func (r *Reading) Finish() error {
	if r.read {
		return r.readErr
	}
	if r.read, r.readErr = true, r.checkInputs(); r.readErr != nil {
		return r.readErr
	}
	if upstream := r.policy.Upstream; upstream != nil {
		order, err := upstream.Read(r.ForAPI())
		if r.readErr = err; err != nil {
			return err
		}
		r.Order, r.Size = order, order.Value(budget.BySize)
	}
	if r.policy.size != nil {
		r.Size, r.readErr = r.readSize()
	}
	return r.readErr
}

func (r *Reading) readSize() (string, error) {
	sizes, from := r.policy.Sizes, *r.policy.size
	size, err := r.value(from)
	if err != nil || size == "" {
		return sizes[0], err
	}
	if i := slices.Index(sizes, size); i >= 0 {
		return sizes[i], nil
	}
	return "", fmt.Errorf("%s is %.40q, but must be one of %s", from.describe(), size, strings.Join(sizes, ", "))
}

// Matches asks one of a Matcher's methods about the request.
func (r *Reading) Matches(match MatchFunc) (bool, error) {
	matches, err := match(r.Request)
	if err != nil {
		err = errors.New("it cannot be compared with this gateway's conditions")
	}
	return matches, cmp.Or(r.Unreadable(), err)
}

// Unreadable returns the error of a placeholder that the server has asked for
// since the last call. The server itself can only treat such a one as empty.
func (r *Reading) Unreadable() (err error) {
	err, r.unreadable = r.unreadable, nil
	return err
}

// Provide returns the value of a {budget.*} placeholder for the server.
func (r *Reading) Provide(name string) (value string, known bool) {
	var err error
	switch p := newPlaceholder(name); {
	case name == OriginPlaceholder:
		return r.Bucket, true
	case name == SizePlaceholder:
		if !r.read && r.policy.Route(r.Request.Method, r.Request.URL.Path) == api.Spends {
			err = r.Finish()
		}
		value = r.Size
	case p.source == fromBody:
		value, err = r.value(p)
	default:
		return "", false
	}
	r.unreadable = cmp.Or(r.unreadable, err)
	return value, true
}

// KeepsBody reports whether the reading still refers to the body's bytes.
func (r *Reading) KeepsBody() bool { return r.members != nil }

// value returns the text of a placeholder of the request.
func (r *Reading) value(p placeholder) (string, error) {
	var values []string
	switch p.source {
	case fromBody:
		return r.readMembers().find(p.field)
	case fromHeader:
		if httpguts.HeaderValuesContainsToken(r.Request.Header["Connection"], p.field) {
			return "", fmt.Errorf("the Connection header names %s, which would then not reach the upstream", p.field)
		}
		if values = r.Request.Header[p.field]; p.field == "Host" {
			return r.Request.Host, nil
		}
	case fromQuery:
		query, err := url.ParseQuery(r.Request.URL.RawQuery)
		if err != nil {
			return "", errors.New("the query has a semicolon or a bad percent escape")
		}
		values = query[p.field]
	case fromCookie:
		for _, cookie := range r.Request.Cookies() {
			if strings.EqualFold(cookie.Name, p.field) {
				values = append(values, cookie.Value)
			}
		}
	default:
		return r.serverValue(p)
	}
	if len(values) > 1 {
		return "", fmt.Errorf("%s is repeated; send it once", p.describe())
	}
	return strings.Join(values, ""), nil
}

func (r *Reading) serverValue(p placeholder) (string, error) {
	if p.name == "" {
		return p.literal, nil
	}
	value, known := r.policy.server.Placeholder(r.Request, p.name)
	if !known {
		logs.Throttled(zap.WarnLevel, "a placeholder is not set, so it counts as empty",
			zap.String("budget", r.policy.Name), zap.String("placeholder", p.String())).Log(nil)
	}
	return value, r.Unreadable()
}

// members is a body that placeholders can be found in: JSON, a form or, since
// curl labels JSON as a form, both.
type members struct {
	json *strictjson.Document
	form url.Values
	err  error
}

func (r *Reading) readMembers() *members {
	if r.members != nil {
		return r.members
	}
	m := new(members)
	r.members = m
	body, err := r.body.Bytes()
	if m.err = err; len(body) == 0 {
		return m
	}
	kind, _, _ := strings.Cut(r.Request.Header.Get("Content-Type"), ";")
	isForm := strings.EqualFold(strings.TrimSpace(kind), "application/x-www-form-urlencoded")
	if isForm {
		m.form, err = url.ParseQuery(string(body))
	}
	if start := bytes.TrimLeft(body, " \t\r\n\uFEFF"); !isForm || bytes.HasPrefix(start, []byte("{")) || bytes.HasPrefix(start, []byte("[")) {
		m.json, m.err = strictjson.Parse(body)
	} else if err != nil {
		m.err = errors.New("the form in the body has a semicolon, a bad percent escape or too many fields")
	}
	return m
}

func (m *members) find(path string) (string, error) {
	fields := m.form[path]
	switch {
	case m.err != nil:
		return "", m.err
	case len(fields) > 1:
		return "", fmt.Errorf("%q in the body is repeated; send it once", path)
	case len(fields) == 1 && m.json != nil:
		return "", fmt.Errorf("the body has %q as a form's field, but is JSON too; send the Content-Type that fits it", path)
	case len(fields) == 1:
		return fields[0], nil
	}
	value, err := m.json.Find(path)
	return value.Text(), err
}
