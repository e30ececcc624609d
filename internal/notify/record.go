package notify

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

const (
	// memoBudget cannot be the name of a real budget.
	memoBudget = ".notify"
	memoName   = "record"

	// maxTold bounds the record. Past it, those that would lapse first are forgotten.
	maxTold = 5000
)

// record is what all gateways of a ledger agree on.
type record struct {
	// Told holds what has been told, by digest, and the second until which it is not told again.
	Told map[string]int64 `json:"told"`
	// Warned holds the allowance at which each counter in Told was nearly spent.
	Warned map[string]int64 `json:"warned"`
	// Floods holds the groups that were told of within the hour.
	Floods []*flood `json:"floods,omitempty"`
	// Refusals holds the counters that were told as refusing, and not yet as recovered.
	Refusals []refusal `json:"refusals,omitempty"`
	// Queues holds what each webhook has yet to get, by its id.
	Queues map[string]*queue `json:"queues"`
}

func parseRecord(text string) *record {
	r := newRecord()
	if json.Unmarshal([]byte(text), r) != nil {
		return newRecord()
	}
	return r
}

func newRecord() *record {
	return &record{Told: map[string]int64{}, Warned: map[string]int64{}, Queues: map[string]*queue{}}
}

// String returns the same text for the same record.
func (r *record) String() string {
	text, _ := json.Marshal(r) // it has only plain types
	return string(text)
}

func digest(parts ...any) string {
	hash := sha256.Sum256(fmt.Appendf(nil, "%#v", parts))
	return base64.RawURLEncoding.EncodeToString(hash[:9])
}

// claim notes that something is being told, and reports false if it has been already.
func (r *record) claim(id string, now, until budget.Micros) bool {
	if r.Told[id] > now.Seconds() {
		return false
	}
	r.Told[id] = until.Seconds()
	return true
}

// lastWarning returns the id under which a counter is told as nearly spent, and
// its allowance when that was last done in this window, or 0.
func (r *record) lastWarning(s *sighting) (id string, allowance budget.Amount) {
	id = digest(budget.EventNearlySpent, s.charge.Limit.Budget, s.charge.Limit.Name, s.charge.Key)
	if r.Told[id] <= s.at.Seconds() {
		return id, 0
	}
	return id, budget.Amount(r.Warned[id])
}

func (r *record) prune(now budget.Micros) {
	maps.DeleteFunc(r.Told, func(_ string, until int64) bool { return until <= now.Seconds() })
	if extra := len(r.Told) - maxTold; extra > 0 {
		for _, id := range slices.SortedFunc(maps.Keys(r.Told), func(a, b string) int { return cmp.Compare(r.Told[a], r.Told[b]) })[:extra] {
			delete(r.Told, id)
		}
	}
	maps.DeleteFunc(r.Warned, func(id string, _ int64) bool { return r.Told[id] == 0 })
}

// flood limits the messages of one group: maxSingles an hour, and then a summary an hour.
type flood struct {
	Group group         `json:"group"`
	Until budget.Micros `json:"until"`
	// Singles is how many have been told one by one. A summary counts as all there may be.
	Singles int `json:"singles"`
	// Held is how many wait for the next summary, More says that there are others
	// beyond counting, and Examples holds the first few.
	Held     int      `json:"held,omitempty"`
	More     bool     `json:"more,omitempty"`
	Examples []string `json:"examples,omitempty"`
}

// refusal is a counter that is refusing, and the request that it refused.
type refusal struct {
	Group group  `json:"group"`
	Key   string `json:"key"`
	// Revealed is bytes, because it need not be UTF-8.
	Revealed        []byte `json:"revealed,omitempty"`
	Cost, Allowance int64
	// Until is when to stop waiting for it to recover.
	Until budget.Micros `json:"until"`
}
