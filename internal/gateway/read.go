package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/net/http/httpguts"

	"github.com/caddy-budget/caddy-budget/internal/body"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

const (
	// A body has stalled once it is bodyPatience behind slowestBody bytes a second.
	bodyPatience = 10 * time.Second
	slowestBody  = 8 << 10
	// duplexPatience is how long a body that may be one half of a stream is waited for.
	duplexPatience = time.Second
	// unwantedPatience is how long the body of a request that is refused is waited for.
	unwantedPatience = 250 * time.Millisecond
	// smallBody is the most that is read without first asking whether there is room.
	smallBody = 16 << 10
)

var errNoMemory = &refusal.Refusal{
	Status: http.StatusServiceUnavailable, Code: refusal.Unavailable, RetryAfter: heldWait,
	Message: "This gateway is holding too many large requests just now. Nothing was charged; try again shortly.",
}

// requestBody holds a request's body, or its start, when that is first needed.
// It leaves the body in place for the upstream.
type requestBody struct {
	shared *Shared
	w      http.ResponseWriter
	r      *http.Request
	limit  int64

	held *body.Body // nil until then
	// borrowed says that another budget holds the body, and releases it.
	borrowed, pinned bool
	err              error
}

// pending reports whether there is a body that has not been held yet.
func (b *requestBody) pending() bool {
	return b.held == nil && b.r.Body != nil && b.r.Body != http.NoBody && b.r.ContentLength != 0
}

func (b *requestBody) mayBeLarge() bool {
	return b.r.ContentLength < 0 || b.r.ContentLength > smallBody || b.r.Header["Expect"] != nil
}

// whole reports whether nothing of the request is still to come from the caller.
func (b *requestBody) whole() bool { return !b.pending() && (b.held == nil || b.held.Whole()) }

// Bytes returns all of the body, or a refusal.
func (b *requestBody) Bytes() ([]byte, error) {
	for _, coding := range b.r.Header["Content-Encoding"] {
		if coding != "" && !strings.EqualFold(coding, "identity") {
			return nil, refusal.Invalid(http.StatusBadRequest, errors.New("the body is compressed (Content-Encoding); send plain JSON"))
		}
	}
	if b.r.ContentLength > b.limit && !b.whole() {
		return nil, errTooLarge(b.limit)
	}
	if err := b.hold(b.r.Body); err != nil || b.held == nil {
		return nil, err
	}
	if !b.held.Whole() || b.borrowed && b.held.Len() > b.limit {
		return nil, errTooLarge(b.limit)
	}
	b.unpin()
	data, there := b.held.Pin()
	if b.pinned = true; !there {
		return nil, errNoMemory
	}
	return data, nil
}

func (b *requestBody) unpin() {
	if b.pinned {
		b.pinned = false
		b.held.Unpin()
	}
}

// await returns once the body has ended or its first max_body bytes are in, so
// that a request which breaks off before that costs nothing. It does not wait for
// a stream whose caller may be waiting for the response.
func (b *requestBody) await(mayStream bool) error {
	if !b.pending() || !mayStream {
		return b.hold(b.r.Body)
	}
	r := b.r
	kind := strings.ToLower(r.Header.Get("Content-Type"))
	switch {
	case r.ContentLength > 0 && !b.shared.Host.FullDuplex(r), r.ProtoMajor == 1 && !b.shared.Host.FullDuplex(r):
	case r.Method == http.MethodConnect, strings.HasPrefix(kind, "application/grpc"), strings.HasPrefix(r.Header.Get("Incremental"), "?1"):
		return nil
	case !isDocument(kind):
		return b.hold(body.UntilPause(r.Body, duplexPatience))
	}
	return b.hold(r.Body)
}

// isDocument reports whether a body of that type is of no use before it is whole.
func isDocument(contentType string) bool {
	kind, _, _ := strings.Cut(contentType, ";")
	kind = strings.TrimSpace(kind)
	return kind == "application/json" || kind == "application/x-www-form-urlencoded" || kind == "multipart/form-data"
}

func (b *requestBody) hold(src io.Reader) error {
	if !b.pending() {
		return b.err
	}
	r := b.r
	if earlier, ok := r.Body.(*body.Reader); ok {
		if again, err := earlier.Body().Again(); err == nil {
			b.held, b.borrowed, r.Body = earlier.Body(), true, again
			return nil
		}
	}
	restore := b.shared.Host.LimitStalls(r, bodyPatience, slowestBody)
	held, err := b.shared.Bodies.Hold(src, r.ContentLength, b.limit, b)
	restore()
	b.held, r.Body = held, held.Reader()
	if err != nil && !errors.Is(err, body.ErrPaused) {
		b.err = brokenBody(err)
	} else if held.Whole() {
		b.err = checkTrailer(r.Trailer)
	}
	return b.err
}

// checkTrailer refuses a request that the server accepts and no proxy can send.
func checkTrailer(trailer http.Header) error {
	for name := range trailer {
		if !httpguts.ValidHeaderFieldName(name) {
			return refusal.Invalid(http.StatusBadRequest, fmt.Errorf("its trailer %.40q is no valid header name", name))
		}
	}
	return nil
}

// brokenBody returns the refusal of a request whose body could not be read.
func brokenBody(err error) *refusal.Refusal {
	switch tooLarge, isTooLarge := errors.AsType[*http.MaxBytesError](err); {
	case errors.Is(err, body.ErrNoRoom):
		return errNoMemory
	case isTooLarge:
		return errTooLarge(tooLarge.Limit)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return refusal.Invalid(http.StatusRequestTimeout, errors.New("the body stalled before it had all arrived"))
	}
	return refusal.Invalid(http.StatusBadRequest, errors.New("the body broke off before it had all arrived"))
}

// Interrupt implements body.Interrupter.
func (b *requestBody) Interrupt() {
	_ = http.NewResponseController(b.w).SetReadDeadline(time.Now()) // without deadlines, the body ends in its own time
}

// replace makes the request carry these pieces in place of its whole body.
func (b *requestBody) replace(pieces [][]byte) {
	b.held.Replace(pieces)
	b.r.ContentLength, b.r.TransferEncoding = b.held.Len(), nil
	delete(b.r.Header, "Content-Length")
}

// release gives the memory back. After a failure that waits for the request's
// end, because an error route may send the body elsewhere.
func (b *requestBody) release(failed bool) {
	switch b.unpin(); {
	case b.held == nil || b.borrowed:
	case failed:
		context.AfterFunc(b.r.Context(), b.held.Release)
	default:
		b.held.Release()
	}
}

// answer sends one of the gateway's own answers without waiting for what is left
// of the body, which an HTTP/1 server would do.
func (b *requestBody) answer(w http.ResponseWriter, answer *refusal.Answer, reader refusal.Reader) {
	switch {
	case b.r.ProtoMajor != 1 || b.whole():
	case b.held != nil || b.mayBeLarge():
		closeGently(w)
	default: // the connection is worth keeping, if the body comes at once
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(unwantedPatience)) // without one, the answer only comes later
	}
	answer.Write(w, reader)
}

// closeGently closes a connection after the answer in such a way that a caller who
// is still sending gets that. A MaxBytesReader on the server's own writer asks for it.
func closeGently(w http.ResponseWriter) {
	if wrapper, ok := w.(interface{ Unwrap() http.ResponseWriter }); ok {
		closeGently(wrapper.Unwrap())
		return
	}
	_, _ = io.ReadAll(http.MaxBytesReader(w, io.NopCloser(strings.NewReader(" ")), 0))
}

func errTooLarge(limit int64) *refusal.Refusal {
	return refusal.Invalid(http.StatusRequestEntityTooLarge, fmt.Errorf("the body is larger than %s", humanize.IBytes(uint64(limit))))
}
