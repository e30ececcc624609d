package operator

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Trial says how many webhooks accepted a trial.
type Trial struct {
	Delivered int `json:"delivered"`
}

// Notify sends a trial to each webhook, and fails unless all accept it. Webhooks
// are known by their place in the config, because their URLs are secrets.
func (c *Console) Notify(ctx context.Context) (*Trial, error) {
	trials, err := c.options.Notify(ctx)
	if err != nil {
		return nil, invalid("%v", err)
	}
	var failures []string
	for _, trial := range trials {
		if trial.Err != nil {
			failures = append(failures, fmt.Sprintf("webhook %d: %v", trial.Webhook, trial.Err))
		}
	}
	if len(failures) > 0 {
		return nil, &Error{http.StatusBadGateway, fmt.Sprintf("%d of %d webhooks took the trial; %s",
			len(trials)-len(failures), len(trials), strings.Join(failures, "; "))}
	}
	return &Trial{Delivered: len(trials)}, nil
}

// Print implements Answer.
func (t *Trial) Print(w io.Writer) error {
	_, err := fmt.Fprintf(w, "Delivered a trial to %s.\n", (budget.Amount(t.Delivered) * budget.One).In("webhooks"))
	return err
}
