package caddymodule

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// inspector decides about a response that a holder has stopped.
type inspector interface {
	// wantsBody is asked at the final status, and says whether to hold the body too.
	wantsBody(status int) bool
	// inspect is called once, before the caller sees anything. It may change the
	// headers. It is given the body if that was wanted and is whole, and returns
	// the one to send.
	inspect(status int, body []byte) []byte
}

// holder stops a response until it has been inspected. It lets a body go as soon
// as that turns out to be a stream, not JSON, or too long.
type holder struct {
	caddyhttp.ResponseWriterWrapper
	inspector inspector
	limit     int64

	status   int // 0 until the final status is written
	body     []byte
	released bool
}

func (h *holder) WriteHeader(status int) {
	switch {
	case h.status != 0:
	case status < http.StatusOK && status != http.StatusSwitchingProtocols:
		h.ResponseWriter.WriteHeader(status)
	default:
		h.status = status
		if status == http.StatusSwitchingProtocols || !h.inspector.wantsBody(status) || isStream(h.Header()) {
			_ = h.release(false) // it has no body to write yet
		}
	}
}

func isStream(header http.Header) bool {
	kind := strings.ToLower(header.Get("Content-Type"))
	for _, sign := range [...]string{"stream", "ndjson", "jsonl", "json-seq", "grpc"} {
		if strings.Contains(kind, sign) {
			return true
		}
	}
	return false
}

func (h *holder) Write(p []byte) (int, error) {
	h.WriteHeader(http.StatusOK)
	if !h.released {
		if int64(len(h.body)+len(p)) <= h.limit && (len(h.body) > 0 || mayBeJSON(p)) {
			if h.body == nil {
				announced, _ := strconv.ParseInt(h.Header().Get("Content-Length"), 10, 64)
				h.body = make([]byte, 0, min(max(announced, 0), h.limit))
			}
			h.body = append(h.body, p...)
			return len(p), nil
		}
		if err := h.release(false); err != nil {
			return 0, err
		}
	}
	return h.ResponseWriter.Write(p)
}

// mayBeJSON reports whether a body that starts so may be a JSON object or array,
// with a byte order mark or in gzip.
func mayBeJSON(start []byte) bool {
	return len(start) == 0 || strings.IndexByte("{[ \t\r\n\xef\x1f", start[0]) >= 0
}

// ReadFrom replaces the wrapper's own, which would go around Write.
func (h *holder) ReadFrom(r io.Reader) (int64, error) {
	if h.WriteHeader(http.StatusOK); h.released {
		return h.ResponseWriterWrapper.ReadFrom(r)
	}
	return io.Copy(struct{ io.Writer }{h}, r)
}

// FlushError is what http.ResponseController calls to flush.
func (h *holder) FlushError() error {
	if h.WriteHeader(http.StatusOK); !h.released {
		return nil
	}
	return http.NewResponseController(h.ResponseWriter).Flush()
}

// release has the response inspected, and sends what there is of it, unless that
// has been done or there is none.
func (h *holder) release(whole bool) error {
	if h.released || h.status == 0 {
		return nil
	}
	h.released = true
	body := h.body
	if h.body = nil; whole {
		body = h.inspector.inspect(h.status, body)
	} else {
		h.inspector.inspect(h.status, nil)
	}
	h.ResponseWriter.WriteHeader(h.status)
	if len(body) == 0 {
		return nil
	}
	_, err := h.ResponseWriter.Write(body)
	return err
}

// serve runs next with w, which is h or wraps it, and then lets the response go.
func (h *holder) serve(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	returned := false
	defer func() {
		// A body that is cut short ends in a panic. The caller still gets its start.
		if h.release(returned) == nil && !returned && h.released {
			_ = h.FlushError()
		}
	}()
	err := next.ServeHTTP(w, r)
	returned = true
	return err
}

// askPlain asks the upstream not to compress a response that must be read.
func askPlain(r *http.Request) {
	if r.Header["Accept-Encoding"] != nil {
		r.Header["Accept-Encoding"] = []string{"identity"}
	}
}

// decode undoes the gzip of an upstream that compresses all the same.
func (h *holder) decode(body []byte) ([]byte, error) {
	switch coding := strings.ToLower(h.Header().Get("Content-Encoding")); {
	case body == nil:
		return nil, errors.New("the body is a stream, is not JSON, is cut short or is larger than max_body")
	case coding == "" || coding == "identity":
		return body, nil
	case coding != "gzip":
		return nil, errors.New("the body has a Content-Encoding other than gzip")
	}
	reader, err := gzip.NewReader(bytes.NewReader(body))
	if err == nil {
		body, err = readUpTo(reader, -1, h.limit)
	}
	if err == nil && int64(len(body)) > h.limit {
		err = errors.New("the body is larger than max_body")
	}
	return body, err
}
