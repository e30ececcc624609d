package caddymodule

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/dustin/go-humanize"
	"go.uber.org/zap"
	"golang.org/x/net/http/httpguts"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// A body has stalled once it is bodyPatience behind slowestBody bytes a second.
const (
	bodyPatience = 10 * time.Second
	slowestBody  = 8 << 10
)

// unreadable is the refusal of a request that cannot be read exactly.
func unreadable(status int, cause error) error {
	if why, ok := errors.AsType[*refusal.Refusal](cause); ok {
		return why
	}
	return &refusal.Refusal{
		Status: status, Code: refusal.Unreadable,
		Message: "This request cannot be accepted: " + cause.Error() + ". Nothing was charged.",
	}
}

var errForbidden = &refusal.Refusal{
	Status: http.StatusForbidden, Code: refusal.RouteForbidden,
	Message: "This route moves the node's funds in a way that no budget covers, so it is closed here. The operator can call it on the node itself.",
}

// read finds out what the request asks for, as the upstream will read it.
func (c *call) read(route swarm.Route) error {
	g := c.gate
	if route.Op == swarm.Forbidden {
		return errForbidden
	}
	if g.api == swarm.Bee && !g.Shadow {
		for _, name := range swarm.GasHeaders {
			delete(c.r.Header, name)
		}
	}
	var body []byte
	var err error
	if route.NeedsBody() {
		body, err = c.holdBody()
	}
	if err == nil && g.api != "" {
		c.order, err = route.Read(body)
		c.size = c.order.Size()
	}
	if err == nil && g.size != nil {
		c.size, err = c.readSize()
	}
	if err != nil {
		return unreadable(http.StatusBadRequest, err)
	}
	return nil
}

func (c *call) readSize() (string, error) {
	sizes := c.gate.Sizes
	size, err := c.value(*c.gate.size)
	if err != nil || size == "" {
		return sizes[0], err
	}
	if i := slices.Index(sizes, size); i >= 0 {
		return sizes[i], nil
	}
	return "", fmt.Errorf("%s is %.40q, but must be one of %s", c.gate.size.describe(), size, strings.Join(sizes, ", "))
}

// jsonBody reads the body when a placeholder first needs it, so that a request
// whose limits do not look at it passes unbuffered, whatever it holds.
func (c *call) jsonBody() (*strictjson.Document, error) {
	if c.body == nil && c.bodyErr == nil && c.exchange == nil {
		var body []byte
		if body, c.bodyErr = c.holdBody(); len(body) > 0 {
			c.body, c.bodyErr = strictjson.Parse(body)
		}
	}
	return c.body, c.bodyErr
}

// heldBody is a request body that has been read, to be read again.
type heldBody struct{ bytes.Reader }

func (*heldBody) Close() error { return nil }

// holdBody reads the request's body, and leaves it in place for the upstream.
func (c *call) holdBody() ([]byte, error) {
	r, limit := c.r, c.gate.maxBody
	for _, coding := range r.Header["Content-Encoding"] {
		if coding != "" && !strings.EqualFold(coding, "identity") {
			return nil, unreadable(http.StatusBadRequest, errors.New("the body is compressed (Content-Encoding); send plain JSON"))
		}
	}
	if r.ContentLength > limit {
		return nil, errTooLarge(limit)
	}
	if r.Body == nil || r.ContentLength == 0 {
		return nil, nil
	}
	restore := func() {}
	if idle, _ := caddyhttp.IdleTimeoutsFromContext(r.Context()); idle != nil && idle.Deadline.Timeout > bodyPatience {
		restore = idle.Override(bodyPatience, slowestBody)
	}
	body, err := readUpTo(r.Body, r.ContentLength, limit)
	restore()
	if err == nil && int64(len(body)) <= limit {
		held := new(heldBody)
		held.Reset(body)
		r.Body = held
		return body, nil
	}
	r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(body), r.Body)) // in shadow, it goes on all the same
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, errTooLarge(tooLarge.Limit)
	}
	switch {
	case err == nil:
		return nil, errTooLarge(limit)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, unreadable(http.StatusRequestTimeout, errors.New("the body stalled before it had all arrived"))
	}
	return nil, unreadable(http.StatusBadRequest, errors.New("the body broke off before it had all arrived"))
}

// abandonBody makes an HTTP/1 server answer without waiting for the rest of the
// body, and then close so gently that a caller who is still sending gets the
// answer. Only a MaxBytesReader on the server's own writer can ask for that.
func abandonBody(w http.ResponseWriter) {
	if wrapper, ok := w.(interface{ Unwrap() http.ResponseWriter }); ok {
		abandonBody(wrapper.Unwrap())
		return
	}
	_, _ = io.ReadAll(http.MaxBytesReader(w, io.NopCloser(strings.NewReader(" ")), 0))
}

func errTooLarge(limit int64) error {
	return unreadable(http.StatusRequestEntityTooLarge, fmt.Errorf("the body is larger than %s", humanize.IBytes(uint64(limit))))
}

// readUpTo reads all of r, or one byte more than limit. Memory follows what
// arrives, and not the length that the caller announces.
func readUpTo(r io.Reader, announced, limit int64) ([]byte, error) {
	const trusted = 16 << 10
	if announced < 0 {
		return io.ReadAll(io.LimitReader(r, limit+1))
	}
	body := make([]byte, 0, min(announced, trusted)+1)
	for {
		n, err := r.Read(body[len(body):min(int64(cap(body)), limit+1)])
		body = body[:len(body)+n]
		switch size := int64(len(body)); {
		case err == io.EOF || size > limit:
			return body, nil
		case err != nil:
			return body, err
		case len(body) < cap(body):
		case size <= announced:
			body = slices.Grow(body, int(min(7*size, announced-size)+1))
		default: // an earlier handler has changed the body and not its length
			body = slices.Grow(body, len(body))
		}
	}
}

// value returns the text of a placeholder. It fails if the upstream might see another.
func (c *call) value(p placeholder) (string, error) {
	var values []string
	switch p.source {
	case fromBody:
		body, err := c.jsonBody()
		if err != nil {
			return "", err
		}
		v, err := body.Find(p.field)
		return v.Text(), err
	case fromResponseBody, fromResponseHeader:
		return c.exchange.value(p)
	case fromHeader:
		if httpguts.HeaderValuesContainsToken(c.r.Header["Connection"], p.field) {
			return "", fmt.Errorf("the Connection header names %s, which would then not reach the upstream", p.field)
		}
		if values = c.r.Header[p.field]; p.field == "Host" {
			return c.r.Host, nil
		}
	case fromQuery:
		query, err := url.ParseQuery(c.r.URL.RawQuery)
		if err != nil {
			return "", errors.New("the query has a semicolon or a bad percent escape")
		}
		values = query[p.field]
	case fromCookie:
		for _, cookie := range c.r.Cookies() {
			if strings.EqualFold(cookie.Name, p.field) {
				values = append(values, cookie.Value)
			}
		}
	default:
		return c.caddyValue(p), nil
	}
	if len(values) > 1 {
		return "", fmt.Errorf("%s is repeated; send it once", p.describe())
	}
	return strings.Join(values, ""), nil
}

func (c *call) caddyValue(p placeholder) string {
	if p.name == "" {
		return p.literal
	}
	value, known := c.repl.GetString(p.name)
	if !known {
		throttleFor("placeholder", c.Name, p.name).log(zap.WarnLevel, "a placeholder is not set, so it counts as empty",
			func() []zap.Field { return []zap.Field{zap.String("budget", c.Name), zap.Stringer("placeholder", p)} })
	}
	return value
}

// describe names a placeholder as a caller knows it.
func (p placeholder) describe() string {
	switch p.source {
	case fromHeader, fromResponseHeader:
		return "the header " + p.field
	case fromQuery:
		return "the query parameter " + p.field
	case fromCookie:
		return "the cookie " + p.field
	case fromBody, fromResponseBody:
		return `"` + p.field + `" in the body`
	}
	return p.String()
}
