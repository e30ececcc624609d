package meter

import (
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Activity is what this process has seen of one budget and the ledger does not
// record: who was refused, and whether the upstream works. The zero value is
// ready, and is safe for concurrent use.
type Activity struct {
	upstream, price streak
	refusals        refusalLog
}

var activities sync.Map

// ActivityOf returns the process's record of a budget, which a reload does not reset.
func ActivityOf(budgetName string) *Activity {
	activity, _ := activities.LoadOrStore(budgetName, new(Activity))
	return activity.(*Activity)
}

// Failure is a run of requests that failed, with no success since.
type Failure struct {
	// Count is 0 if there is no such run.
	Count int64
	// Last is the time of the last one, and Status the upstream's answer to it, or 0 for none.
	Last   budget.Micros
	Status int
}

const (
	// failureMemory is how long a failure counts if no request follows it.
	failureMemory = 3600 * budget.Second
	// failuresToBeDown is how many failures in a row are more than bad luck.
	failuresToBeDown = 3
)

// Down reports whether the run is long enough to call its cause down.
func (f Failure) Down() bool { return f.Count >= failuresToBeDown }

// NoteAnswer records the upstream's status, or 0 if it gave none, for a request that was admitted.
func (a *Activity) NoteAnswer(status int, now func() budget.Micros) {
	if status == 0 || status >= http.StatusInternalServerError {
		a.upstream.fail(status, now())
	} else {
		a.upstream.end()
	}
}

// NoteNoPrice records a request that was turned away because its price could not be found out.
func (a *Activity) NoteNoPrice(now budget.Micros) { a.price.fail(0, now) }

// NotePrice records a request whose price was known.
func (a *Activity) NotePrice() { a.price.end() }

// Failures returns the present runs of failures, of the upstream and of finding out a price.
func (a *Activity) Failures(now budget.Micros) (upstream, price Failure) {
	return a.upstream.at(now), a.price.at(now)
}

// streak holds a Failure. Ending one that has not begun is a single load, as most requests do it.
type streak struct{ failure atomic.Pointer[Failure] }

func (s *streak) fail(status int, now budget.Micros) {
	for {
		before := s.failure.Load()
		if s.failure.CompareAndSwap(before, &Failure{Count: remembered(before, now).Count + 1, Last: now, Status: status}) {
			return
		}
	}
}

func (s *streak) end() {
	if s.failure.Load() != nil {
		s.failure.Store(nil)
	}
}

func (s *streak) at(now budget.Micros) Failure { return remembered(s.failure.Load(), now) }

func remembered(f *Failure, now budget.Micros) Failure {
	if f == nil || now-f.Last > failureMemory {
		return Failure{}
	}
	return *f
}
