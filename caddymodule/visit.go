package caddymodule

import (
	"cmp"
	"iter"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// visit is what a request remembers of having come to a budget. It outlives the
// call, for the handlers and logs that run afterwards.
type visit struct {
	budget       string
	bucket, size string
	call         *call // nil once the call has ended
	// The visits of one request form a list. One that began while an earlier
	// call had not ended runs inside that.
	earlier, later *visit
}

// visitVar holds a request's last visit among Caddy's variables.
const visitVar = "budget.visit"

func lastVisit(r *http.Request) *visit {
	v, _ := caddyhttp.GetVar(r.Context(), visitVar).(*visit)
	return v
}

// openCalls yields the calls that have not ended, from v back to the outermost.
func (v *visit) openCalls() iter.Seq[*call] {
	return func(yield func(*call) bool) {
		for at := v; at != nil; at = at.earlier {
			if at.call != nil && !yield(at.call) {
				return
			}
		}
	}
}

// inside reports whether the request is within a call of the named budget.
func (v *visit) inside(budget string) bool {
	for c := range v.openCalls() {
		if c.Name == budget {
			return true
		}
	}
	return false
}

// provide gives Caddy the {budget.*} placeholders of the innermost call or, once
// all have ended, of the last.
func (v *visit) provide(name string) (any, bool) {
	if !strings.HasPrefix(name, "budget.") {
		return nil, false
	}
	for v.later != nil {
		v = v.later
	}
	for c := range v.openCalls() {
		v = c.visit
		break
	}
	switch p := newPlaceholder(name); {
	case name == "budget.origin":
		return v.bucket, true
	case name == "budget.size":
		return v.size, true
	case p.source == fromCaddy || v.call == nil:
		return nil, false
	default:
		value, err := v.call.value(p)
		v.call.unreadable = cmp.Or(v.call.unreadable, err)
		return value, true
	}
}
