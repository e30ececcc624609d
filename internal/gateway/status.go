package gateway

import (
	"errors"
	"net/http"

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
func (g *Gateway) serveStatus(w http.ResponseWriter, v *Visit) error {
	const allowed = "GET, HEAD, OPTIONS"
	var why *refusal.Refusal
	switch r := v.open.reading.Request; r.Method {
	case http.MethodOptions:
		v.send(w, preflight(w, r, allowed))
	case http.MethodGet, http.MethodHead:
		status, err := v.status()
		if err == nil {
			v.send(w, jsonAnswer(status))
		} else if !errors.As(err, &why) {
			why = refusal.ErrUnavailable
		}
	default:
		w.Header().Set("Allow", allowed)
		why = &refusal.Refusal{Status: http.StatusMethodNotAllowed, Code: refusal.Unreadable, Message: "This path only tells what is left; ask it with GET."}
	}
	if why != nil {
		v.send(w, &v.open.ticket.render(why).answer)
	}
	return nil
}

// status looks up each counter that the caller can draw on, and returns JSON.
func (v *Visit) status() (encoded []byte, err error) {
	p, reading := v.gateway.policy, &v.open.reading
	ctx := reading.Request.Context()
	err = withStore(ctx, v.gateway.Ledger, func(store budget.Store, hasher *budget.Hasher) error {
		charges, sizes, err := reading.Counters(hasher)
		if err != nil {
			return err
		}
		state, err := store.State(ctx, p.Name)
		if err == nil {
			err = store.Peek(ctx, &budget.Request{Budget: p.Name, Charges: charges}, budget.Current)
		}
		if err != nil {
			return err
		}
		status := &callerStatus{Origin: refusal.Nullable(reading.Origin.String()), Bucket: reading.Bucket, Paused: state.Paused}
		for i, charge := range charges {
			l, s := charge.Limit, charge.Standing
			if sizes[i] == "" || sizes[i] != p.Profile.Oversize || s.Allowance > 0 {
				status.Limits = append(status.Limits, limitStatus{
					Limit: l.Name, Size: refusal.Nullable(sizes[i]), Allowance: s.Allowance, Used: s.Used, Remaining: s.Remaining(),
					ResetsAt: refusal.Timestamp(s.ResetsAt), Unit: l.Unit, Per: l.Window.String(), Shadow: l.Shadow,
				})
			}
		}
		encoded = refusal.JSON(status)
		return nil
	})
	return encoded, err
}
