package gateway

import (
	"net/http"
	"strings"
	"sync"

	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// Visit is what a request remembers of having come to a budget. It outlives the
// budget's handler, for the error routes and logs that run afterwards.
type Visit struct {
	gateway *Gateway
	// The visits of one request form a list. One that began while an earlier one
	// was open runs inside that.
	earlier, later *Visit
	// open is nil once the handler has returned.
	open *workspace

	bucket, size string
	*course
	// judged is false for a request that the budget has found free so far, and
	// edited says that it is free but has its response edited.
	judged, edited bool
	// forwarded says that the request was charged and passed on, and kept that it succeeded.
	forwarded, kept bool
}

// course is what a later attempt is compared with.
type course struct {
	// asked is the request as the budget saw it, and sent as it first left.
	asked, sent target
	// header is the request's; for a free one a copy, from before later handlers change it.
	header http.Header
}

// noCourse is that of an ended visit after which no attempt can follow.
var noCourse course

// target is where a request goes.
type target struct{ method, host, path, query string }

func targetOf(r *http.Request) target {
	return target{method: r.Method, host: r.URL.Host, path: r.URL.Path, query: r.URL.RawQuery}
}

// workspace is the memory for the steps of an open visit. It is used again,
// because what a request allocates sets the pace of garbage collection.
type workspace struct {
	course   course
	body     requestBody
	reading  policy.Reading
	ticket   ticket
	exchange exchange
}

var spareWorkspaces = sync.Pool{New: func() any { return new(workspace) }}

func (g *Gateway) enter(w http.ResponseWriter, r *http.Request) *Visit {
	space := spareWorkspaces.Get().(*workspace)
	space.course = course{asked: targetOf(r), header: r.Header}
	v := &Visit{gateway: g, earlier: g.Host.LastVisit(r), open: space, course: &space.course}
	v.begin(w, r)
	if v.earlier != nil {
		v.earlier.later = v
	}
	g.Host.SetLastVisit(r, v, v.earlier == nil)
	return v
}

// begin starts to read a request.
func (v *Visit) begin(w http.ResponseWriter, r *http.Request) {
	g, space := v.gateway, v.open
	space.body = requestBody{shared: g.Shared, w: w, r: r, limit: g.policy.MaxBody}
	space.reading = g.policy.Read(r, &space.body)
	space.ticket.gateway, space.ticket.reading, space.ticket.accept = g, &space.reading, r.Header["Accept"]
	v.bucket = space.reading.Bucket
}

func (v *Visit) leave() {
	space := v.open
	if v.open, v.size, v.course = nil, space.reading.Size, &noCourse; !v.gateway.Direct {
		v.course = new(space.course)
	}
	space.ticket.releaseStore()
	space.body.release(v.forwarded && !v.kept)
	if space.ticket.stillReferred || space.exchange.stillReferred.Load() {
		return
	}
	timer := space.exchange.timer
	*space = workspace{}
	space.exchange.timer = timer
	spareWorkspaces.Put(space)
}

// back yields v and the visits before it.
func (v *Visit) back(yield func(*Visit) bool) {
	for ; v != nil && yield(v); v = v.earlier {
	}
}

// judgedBy reports whether the request is inside a visit that has dealt with it
// for the named budget.
func (v *Visit) judgedBy(budget string) bool {
	for at := range v.back {
		if at.open != nil && (at.judged || at.edited) && at.gateway.policy.Name == budget {
			return !at.open.exchange.trip.failed()
		}
	}
	return false
}

// superseded reports whether the request has come to the same budget again since.
func (v *Visit) superseded() bool {
	for at := v.later; at != nil; at = at.later {
		if at.gateway.Account == v.gateway.Account && at.judged {
			return true
		}
	}
	return false
}

// handedOver reports whether any budget has dealt with the request since, as in a
// deliberate fall-back to something cheaper.
func (v *Visit) handedOver() bool { return v.later != nil && (v.later.judged || v.later.handedOver()) }

// trip returns the trip of the innermost open visit that has passed the request on, or nil.
func (v *Visit) trip() *Trip {
	for at := range v.back {
		if at.open != nil && at.open.exchange.trip != nil {
			return at.open.exchange.trip
		}
	}
	return nil
}

// Provide gives the server a {budget.*} placeholder: that of the innermost open
// visit or, once all have ended, of the last. Visits that found the request free
// count only if there is no other.
func (v *Visit) Provide(name string) (any, bool) {
	if !strings.HasPrefix(name, "budget.") {
		return nil, false
	}
	for v.later != nil {
		v = v.later
	}
	best := v
	for at := range v.back {
		if at.rank() > best.rank() {
			best = at
		}
	}
	switch {
	case best.open != nil:
		return best.open.reading.Provide(name)
	case name == policy.OriginPlaceholder:
		return best.bucket, true
	case name == policy.SizePlaceholder:
		return best.size, true
	}
	return nil, false
}

func (v *Visit) rank() (rank int) {
	if v.open != nil {
		rank++
	}
	if v.judged || v.open != nil && v.open.exchange.trip == nil { // it may be asking its matcher
		rank += 2
	}
	return rank
}
