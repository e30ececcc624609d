package gateway

import (
	"compress/gzip"
	"errors"
	"io"
	"iter"
	"net/http"
	"strings"

	"github.com/klauspost/compress/zstd"
)

func isEncoded(header http.Header) bool {
	coding := header.Get("Content-Encoding")
	return coding != "" && !strings.EqualFold(coding, "identity")
}

// decoder is a writer that undoes the compression of an upstream that was asked
// for none, or of a later handler. The libraries only read, so it runs as a coroutine.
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
	coding := strings.ToLower(header.Get("Content-Encoding"))
	d.resume, d.stop = iter.Pull(func(yield func(struct{}) bool) {
		d.yield = yield
		d.err = decode(coding, d, plain)
	})
	return d
}

func decode(coding string, encoded io.Reader, plain io.Writer) error {
	switch coding {
	case "gzip":
		reader, err := gzip.NewReader(encoded)
		if err == nil {
			_, err = io.Copy(plain, reader)
		}
		return err
	case "zstd":
		const largestWindow = 8 << 20 // that HTTP allows
		reader, err := zstd.NewReader(encoded, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(largestWindow))
		if err == nil {
			defer reader.Close()
			_, err = io.Copy(plain, reader)
		}
		return err
	}
	return errors.New("the body has a Content-Encoding other than gzip or zstd")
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
