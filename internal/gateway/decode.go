package gateway

import (
	"compress/gzip"
	"errors"
	"io"
	"iter"
	"net/http"
	"strings"
)

func isEncoded(header http.Header) bool {
	coding := header.Get("Content-Encoding")
	return coding != "" && !strings.EqualFold(coding, "identity")
}

// decoder is a writer that undoes the gzip of an upstream that compresses although
// it was asked not to. The library only reads, so it runs as a coroutine.
type decoder struct {
	unread []byte
	// yield returns to Write for more, and reports false once there is no more.
	yield  func(struct{}) bool
	resume func() (struct{}, bool)
	stop   func()
	err    error
}

func newDecoder(header http.Header, plain io.Writer) *decoder {
	d := &decoder{err: io.ErrUnexpectedEOF}
	known := strings.EqualFold(header.Get("Content-Encoding"), "gzip")
	d.resume, d.stop = iter.Pull(func(yield func(struct{}) bool) {
		if d.yield = yield; !known {
			d.err = errors.New("the body has a Content-Encoding other than gzip")
			return
		}
		var reader *gzip.Reader
		if reader, d.err = gzip.NewReader(d); d.err == nil {
			_, d.err = io.Copy(plain, reader)
		}
	})
	return d
}

// Write never fails: Close tells how the decoding went.
func (d *decoder) Write(p []byte) (int, error) {
	d.unread = p
	d.resume()
	return len(p), nil
}

func (d *decoder) Read(p []byte) (int, error) {
	for len(d.unread) == 0 {
		if !d.yield(struct{}{}) {
			return 0, io.EOF
		}
	}
	n := copy(p, d.unread)
	d.unread = d.unread[n:]
	return n, nil
}

func (d *decoder) Close() error {
	d.stop()
	return d.err
}
