package valkeystore

import (
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"
)

// outageLog logs when the store stops working, and when it works again, however
// many lanes notice.
type outageLog struct {
	log      func() *zap.Logger
	mu       sync.Mutex
	sources  map[any]bool
	loggedAt time.Time
	unfit    string // the last logged reason to refuse the server
}

func (t *outageLog) begin(source any, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	newlyUnfit := errors.Is(err, errUnfit) && err.Error() != t.unfit
	if newlyUnfit {
		t.unfit = err.Error()
	}
	if len(t.sources) == 0 {
		t.sources = map[any]bool{}
	}
	if len(t.sources) == 0 || newlyUnfit || time.Since(t.loggedAt) > time.Minute {
		t.loggedAt = time.Now()
		t.log().Error("the ledger cannot be used, so spending requests get 503", zap.Error(err))
	}
	t.sources[source] = true
}

func (t *outageLog) end(source any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.sources[source] {
		return
	}
	if delete(t.sources, source); len(t.sources) == 0 {
		t.unfit = ""
		t.log().Info("the ledger works again")
	}
}
