package body

import (
	"errors"
	"io"
	"time"
)

// ErrPaused says that the sender has stopped for now, perhaps to wait for an answer.
var ErrPaused = errors.New("the body has paused")

// UntilPause returns a reader of src that fails once, with ErrPaused, when the
// patience is over and a read has to wait. After that it goes on where it was.
func UntilPause(src io.Reader, patience time.Duration) io.Reader {
	return &pausing{src: src, over: time.After(patience), arrived: make(chan error, 1)}
}

type pausing struct {
	src  io.Reader
	over <-chan time.Time // nil after the pause

	// waiting says that a read is under way, which will fill unread and then send on arrived.
	waiting        bool
	arrived        chan error
	buffer, unread []byte
	err            error
}

func (r *pausing) Read(p []byte) (int, error) {
	if !r.waiting && len(r.unread) == 0 && r.err == nil {
		if r.over == nil {
			return r.src.Read(p)
		}
		r.start()
	}
	if r.waiting {
		select {
		case r.err = <-r.arrived:
			r.waiting = false
		case <-r.over:
			r.over = nil
			return 0, ErrPaused
		}
	}
	n := copy(p, r.unread)
	if r.unread = r.unread[n:]; len(r.unread) > 0 {
		return n, nil
	}
	return n, r.err
}

func (r *pausing) start() {
	if r.waiting = true; r.buffer == nil {
		r.buffer = make([]byte, firstSize)
	}
	go func() {
		n, err := r.src.Read(r.buffer)
		r.unread = r.buffer[:n]
		r.arrived <- err
	}()
}
