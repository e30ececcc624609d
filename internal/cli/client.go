package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

func addAdminFlags(cmd *cobra.Command) {
	cmd.Flags().String("address", "", "The address of the admin endpoint, if it is not the default")
	cmd.Flags().StringP("config", "c", "", "A config file to take the admin address from")
	cmd.Flags().StringP("adapter", "a", "", "The adapter for --config")
}

// askAdmin returns the body of a successful answer from one of our admin routes.
func askAdmin(cmd *cobra.Command, method, route string, body io.Reader) (io.ReadCloser, error) {
	flags := caddycmd.Flags{FlagSet: cmd.Flags()}
	address, err := caddycmd.DetermineAdminAPIAddress(flags.String("address"), nil, flags.String("config"), flags.String("adapter"))
	if err != nil {
		return nil, err
	}
	response, err := caddycmd.AdminAPIRequest(address, method, operator.RoutePrefix+route, nil, body)
	if err == nil {
		return response.Body, nil
	}
	// Caddy reports a refusal only as text, which ends with the body.
	_, refusal, answered := strings.Cut(err.Error(), "HTTP ")
	status, text, _ := strings.Cut(refusal, ": ")
	var cause struct{ Error string }
	switch {
	case !answered:
		return nil, fmt.Errorf("no answer from Caddy's admin endpoint at %s; is Caddy running, or is --address needed? (%w)", address, err)
	case json.Unmarshal([]byte(text), &cause) == nil && cause.Error != "":
		return nil, errors.New(budget.Printable(cause.Error))
	}
	return nil, fmt.Errorf("%s answered %s: it is not the admin endpoint of a Caddy that was built with caddy-budget", address, budget.Printable(status))
}
