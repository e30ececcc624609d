package body

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"testing/iotest"
	"time"

	"pgregory.net/rapid"
)

type pipe struct {
	*io.PipeReader
	*io.PipeWriter
}

func newPipe() pipe {
	r, w := io.Pipe()
	return pipe{r, w}
}

func (p pipe) Interrupt() { p.PipeReader.CloseWithError(errors.New("interrupted")) }

func TestABodyGivesWhatCameWhateverWasAnnounced(t *testing.T) {
	sizes := rapid.SampledFrom([]int{1, 100, firstSize - 1, firstSize, firstSize + 1, 200_000})
	rapid.Check(t, func(t *rapid.T) {
		size, limit := sizes.Draw(t, "size"), sizes.Draw(t, "limit")
		announced := rapid.OneOf(sizes, rapid.Just(size), rapid.Just(-1)).Draw(t, "announced")
		data := bytes.Repeat([]byte("0123456"), size)[:size]
		wrap := rapid.SampledFrom([]func(io.Reader) io.Reader{iotest.DataErrReader, iotest.HalfReader}).Draw(t, "reader")
		pool := NewPool()
		b, err := pool.Hold(wrap(bytes.NewReader(data)), int64(announced), int64(limit), newPipe())
		if err != nil || b.Whole() != (size <= limit) {
			t.Fatalf("it is whole: %v, with the error %v", b.Whole(), err)
		}
		if got, err := io.ReadAll(b.Reader()); err != nil || !bytes.Equal(got, data) {
			t.Fatalf("%d bytes came back: %v", len(got), err)
		}
		if b.Release(); pool.used != 0 || len(pool.big) != 0 {
			t.Fatalf("%d bytes are still accounted for", pool.used)
		}
	})
}

func TestLargeBodiesGiveWay(t *testing.T) {
	const size = 1 << 20
	pool := NewPool()
	pool.SetMax(size)
	hold := func(n int) (*Body, error) {
		return pool.Hold(bytes.NewReader(make([]byte, n)), int64(n), size, newPipe())
	}

	slow, cutOff := newPipe(), make(chan error)
	go func() {
		_, err := pool.Hold(slow, size, size, slow)
		cutOff <- err
	}()
	_, _ = slow.Write(make([]byte, size-1))
	small, err := hold(10)
	if slowErr := <-cutOff; err != nil || !errors.Is(slowErr, ErrNoRoom) {
		t.Fatalf("the small body got %v, and the unfinished one %v", err, slowErr)
	}
	small.Release()

	unsent, _ := hold(size)
	if _, err := hold(size); !errors.Is(err, ErrNoRoom) {
		t.Fatalf("beside a body that has yet to be sent, another got %v", err)
	}
	if n, err := io.Copy(io.Discard, unsent.Reader()); n != size {
		t.Fatalf("%d bytes were sent: %v", n, err)
	}
	if _, err := hold(size); err != nil {
		t.Fatalf("beside a body that has been sent, another got %v", err)
	}
	if _, err := unsent.Again(); err == nil {
		t.Error("a body that has given way can be read again")
	}
}

func TestAStreamThatPausesLosesNothing(t *testing.T) {
	stream := newPipe()
	answered := make(chan struct{})
	go func() {
		_, _ = stream.Write([]byte("ping "))
		<-answered
		_, _ = stream.Write([]byte("ping "))
		stream.PipeWriter.Close()
	}()
	b, err := NewPool().Hold(UntilPause(stream, 10*time.Millisecond), -1, 100, stream)
	if !errors.Is(err, ErrPaused) {
		t.Fatal(err)
	}
	close(answered)
	if got, err := io.ReadAll(b.Reader()); string(got) != "ping ping " {
		t.Errorf("got %q, %v", got, err)
	}
}
