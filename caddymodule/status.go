package caddymodule

import (
	"net/http"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// callerStatus is what a caller has left.
type callerStatus struct {
	Origin refusal.Nullable `json:"origin"`
	Bucket string           `json:"bucket"`
	Limits []limitStatus    `json:"limits"`
	Paused bool             `json:"paused,omitzero"`
}

type limitStatus struct {
	Limit     string           `json:"limit"`
	Size      refusal.Nullable `json:"size"`
	Allowance budget.Amount    `json:"allowance"`
	Used      budget.Amount    `json:"used"`
	Remaining budget.Amount    `json:"remaining"`
	ResetsAt  refusal.Nullable `json:"resets_at"`
	Unit      string           `json:"unit,omitempty"`
	Per       string           `json:"per"`
	Shadow    bool             `json:"shadow,omitzero"`
}

// serveStatus answers at the status path.
func (c *call) serveStatus(w http.ResponseWriter) error {
	const allowed = "GET, HEAD, OPTIONS"
	switch c.r.Method {
	case http.MethodGet, http.MethodHead:
	case http.MethodOptions:
		return c.preflight(w, allowed)
	default:
		w.Header().Set("Allow", allowed)
		return c.answer(w, &refusal.Refusal{
			Status: http.StatusMethodNotAllowed, Code: refusal.Unreadable, Message: "This path only tells what is left; ask it with GET.",
		})
	}
	status, err := c.status()
	if err != nil {
		return c.answer(w, refusalFor(err))
	}
	return c.write(w, http.StatusOK, "application/json", refusal.JSON(status))
}

// status looks up each counter that the caller can draw on.
func (c *call) status() (_ *callerStatus, err error) {
	g, ctx := c.gate, c.r.Context()
	if err = c.acquireStore(); err != nil {
		return nil, err
	}
	var sizes []string // of each charge
	request := budget.Request{Budget: g.Name}
	for _, r := range g.rules {
		if slices.ContainsFunc(r.by, func(p placeholder) bool { return p.source == fromBody }) {
			continue // only a spending request says which counter is the caller's
		}
		kept := []string{""}
		if r.Keeps(budget.BySize) {
			kept = g.Sizes
		}
		for _, size := range kept {
			charge, err := c.counter(r, size, 0)
			if err != nil {
				return nil, unreadable(http.StatusBadRequest, err)
			}
			sizes, request.Charges = append(sizes, size), append(request.Charges, charge)
		}
	}
	state, err := c.store.State(ctx, g.Name)
	if err == nil {
		err = c.store.Peek(ctx, &request, budget.Current)
	}
	status := &callerStatus{Origin: refusal.Nullable(c.origin.String()), Bucket: c.bucket, Paused: state.Paused}
	for i, charge := range request.Charges {
		l, s := charge.Limit, charge.Standing
		if g.api == "" || sizes[i] != swarm.Oversize || s.Allowance > 0 {
			status.Limits = append(status.Limits, limitStatus{
				Limit: l.Name, Size: refusal.Nullable(sizes[i]), Allowance: s.Allowance, Used: s.Used, Remaining: s.Remaining(),
				ResetsAt: refusal.Timestamp(s.ResetsAt), Unit: l.Unit, Per: l.Window.String(), Shadow: l.Shadow,
			})
		}
	}
	return status, err
}

// poolStatus adds the budget to the pool's own status.
type poolStatus struct {
	holder
	call *call
}

func (c *call) servePoolStatus(w http.ResponseWriter, next caddyhttp.Handler) error {
	p := &poolStatus{call: c}
	p.ResponseWriter, p.inspector, p.limit = w, p, max(c.gate.maxBody, defaultMaxBody)
	askPlain(c.r)
	// A part of the status could not be merged, and would show the ids.
	for _, name := range [...]string{"Range", "If-None-Match", "If-Modified-Since"} {
		delete(c.r.Header, name)
	}
	return p.serve(p, c.r, next)
}

func (p *poolStatus) wantsBody(status int) bool { return status == http.StatusOK }

// inspect returns what cannot be merged as it came.
func (p *poolStatus) inspect(_ int, body []byte) []byte {
	plain, err := p.decode(body)
	if err != nil {
		return body
	}
	merged, err := p.call.statusAdditions().Merge(plain)
	if err != nil {
		return body
	}
	header := p.Header()
	for _, name := range [...]string{"Content-Encoding", "Etag", "Last-Modified"} {
		delete(header, name)
	}
	header.Set("Content-Length", strconv.Itoa(len(merged)))
	refusal.Personal(header)
	return merged
}

func (c *call) statusAdditions() swarm.StatusAdditions {
	defer c.releaseStore()
	add := swarm.StatusAdditions{BlankIDs: c.gate.ListsAllowances}
	status, err := c.status()
	if err == nil {
		add.Budget = refusal.JSON(status)
	}
	if err == nil || refusalFor(err) != errUnavailable {
		add.Errors, err = c.trouble(append([]string{c.Name}, c.gate.Watch...))
	}
	if err != nil {
		add.Errors = []string{"The gateway cannot read its budget ledger, so it refuses all spending."}
	}
	return add
}
