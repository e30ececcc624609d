package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// maxEdited is the longest response that is edited, unless max_body is more.
const maxEdited = 16 << 20

// serveEdited passes on a free request, and lets the API edit the response. One
// that cannot be edited is not sent, because it may hold what the edit hides.
func (g *Gateway) serveEdited(w http.ResponseWriter, v *Visit, next Next) error {
	r, limit := v.open.reading.Request, max(g.policy.MaxBody, maxEdited)
	v.edited = true
	askPlain(r.Header)
	for _, name := range [...]string{"Range", "If-None-Match", "If-Modified-Since"} {
		delete(r.Header, name)
	}
	asked := v.open.reading.ForAPI() // before a later handler rewrites it
	held := &heldResponse{ResponseWriter: w, body: boundedBuffer{limit: limit}}
	if screener, ok := g.policy.Upstream.(api.Screener); ok && !g.policy.Shadow {
		done, err := screener.Screen(asked)
		if err != nil {
			v.send(w, &v.open.ticket.refuse(err).answer)
			return nil
		}
		if done != nil {
			defer done()
			// The upstream goes on working after a hang-up, so its answer is still awaited.
			ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), g.policy.Timeout)
			defer cancel()
			r = r.WithContext(ctx)
		}
	}
	if err := next.ServeHTTP(held, r); err != nil || held.status != http.StatusOK {
		return err
	}
	header := w.Header()
	body, err := held.body.plain(header)
	if err == nil && len(body) > 0 {
		body, err = g.policy.Upstream.(api.Editor).Edit(asked, body, standing{v})
	}
	for _, name := range [...]string{"Content-Encoding", "Content-Length", "Etag", "Last-Modified"} {
		delete(header, name)
	}
	if err != nil {
		return g.Host.Error(http.StatusBadGateway, fmt.Errorf("budget %s cannot read the upstream's answer: %w", g.policy.Name, err))
	}
	if r.Method != http.MethodHead {
		header.Set("Content-Length", strconv.Itoa(len(body)))
	}
	refusal.Personal(header)
	w.WriteHeader(http.StatusOK)
	_, _ = w.Write(body) // a caller who has gone needs no answer
	return nil
}

// heldResponse keeps a response with status 200 back, and lets any other pass.
type heldResponse struct {
	http.ResponseWriter
	status int // 0 until the final status is written
	body   boundedBuffer
}

func (h *heldResponse) WriteHeader(status int) {
	if h.status != 0 {
		return
	}
	if status >= http.StatusOK {
		h.status = status
	}
	if status != http.StatusOK {
		h.ResponseWriter.WriteHeader(status)
	}
}

func (h *heldResponse) Write(p []byte) (int, error) {
	if h.WriteHeader(http.StatusOK); h.status != http.StatusOK {
		return h.ResponseWriter.Write(p)
	}
	_, _ = h.body.Write(p) // plain tells of it
	return len(p), nil
}

// boundedBuffer takes nothing more once it would grow past its limit.
type boundedBuffer struct {
	data     []byte
	limit    int64
	overflow bool
}

var errTooLong = errors.New("the body is larger than max_body")

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if b.overflow = b.overflow || int64(len(b.data)+len(p)) > b.limit; b.overflow {
		return 0, errTooLong
	}
	b.data = append(b.data, p...)
	return len(p), nil
}

// plain returns the buffer's response body, uncompressed.
func (b *boundedBuffer) plain(header http.Header) ([]byte, error) {
	if b.overflow {
		return nil, errTooLong
	}
	if !isEncoded(header) || len(b.data) == 0 {
		return b.data, nil
	}
	plain := &boundedBuffer{limit: b.limit}
	decoder := newDecoder(header, plain)
	_, _ = bytes.NewReader(b.data).WriteTo(decoder) // Close tells of it
	err := decoder.Close()
	return plain.data, err
}

// standing implements api.Standing.
type standing struct{ *Visit }

func (s standing) Left() []byte {
	status, _ := s.status() // Troubles tells of a ledger that is down
	return status
}

func (s standing) Troubles() (sentences []string) {
	g, ctx := s.gateway, s.open.reading.Request.Context()
	if withStore(ctx, g.Ledger, func(store budget.Store, _ *budget.Hasher) (err error) {
		sentences, err = g.troubles(ctx, store, append([]string{g.policy.Name}, g.policy.Watch...))
		return err
	}) != nil {
		return []string{"The gateway cannot read its budget ledger, so it refuses all spending."}
	}
	return sentences
}
