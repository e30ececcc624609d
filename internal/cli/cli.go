// Package cli adds the "caddy budget" commands to Caddy when it is imported.
package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddy-budget/caddy-budget/internal/operator"
)

func init() {
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:  "budget",
		Usage: "<command>",
		Short: "Shows and steers the budgets of a running Caddy",
		Long: `
Shows what the budgets of a running Caddy have spent, and steers them.

The commands ask the running process through its admin endpoint, so they show
what is really in force, whatever any file says. Times are in UTC.`,
		CobraFunc: func(cmd *cobra.Command) {
			var names []string
			for _, verb := range operator.Verbs {
				cmd.AddCommand(verbCommand{verb, manual[verb.Name]}.cobra())
			}
			cmd.AddCommand(backupCommand(), keygenCommand())
			for _, sub := range cmd.Commands() {
				names = append(names, sub.Name())
			}
			// Cobra would take the command after an unknown switch for that switch's value.
			for _, name := range []string{"json", "all"} {
				cmd.Flags().Bool(name, false, "")
				cmd.Flag(name).Hidden = true
			}
			// Without this, a mistyped "pause" would print the help and succeed.
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
				if len(args) == 0 {
					return cmd.Help()
				}
				return fmt.Errorf("there is no command %q; the commands are %s", args[0], strings.Join(names, ", "))
			}
		},
	})
}

// verbCommand calls one admin route. Each of the verb's parameters is a flag.
type verbCommand struct {
	operator.Verb
	manualPage
}

func (v verbCommand) paged() bool { return slices.Contains(v.Params, "after") }

func (v verbCommand) cobra() *cobra.Command {
	cmd := &cobra.Command{
		Use: v.Name + " " + v.arguments, Short: v.short, Long: strings.TrimSpace(v.long), Example: v.example, RunE: v.run,
	}
	for _, name := range v.Params {
		if name == "all" {
			cmd.Flags().Bool(name, false, flagHelp[name])
		} else {
			cmd.Flags().String(name, "", flagHelp[name])
		}
	}
	if v.paged() {
		cmd.Flags().Bool("all", false, "Fetch every page")
	}
	cmd.Flags().Bool("json", false, "Print the admin route's JSON, one line for each page")
	addAdminFlags(cmd)
	return cmd
}

// params gathers the flags, and gives the arguments to those that are not set.
func (v verbCommand) params(cmd *cobra.Command, args []string) (map[string]string, error) {
	params := map[string]string{}
	for _, name := range v.Params {
		if cmd.Flags().Changed(name) {
			params[name] = cmd.Flag(name).Value.String()
		}
	}
	open := slices.DeleteFunc(strings.FieldsFunc(v.arguments, func(r rune) bool { return strings.ContainsRune("[<>] ", r) }), cmd.Flags().Changed)
	if len(args) > len(open) {
		return nil, fmt.Errorf("too many arguments; write: caddy budget %s", cmd.Use)
	}
	if len(args) < len(open) {
		open = slices.DeleteFunc(open, func(name string) bool { return name == "key" })
	}
	for i, arg := range args {
		params[open[i]] = arg
	}
	if params["key"] == "-" {
		key, err := io.ReadAll(cmd.InOrStdin())
		if err != nil {
			return nil, fmt.Errorf("reading the key from standard input: %w", err)
		}
		params["key"] = strings.TrimPrefix(string(key), "\uFEFF")
	}
	return params, nil
}

func (v verbCommand) run(cmd *cobra.Command, args []string) error {
	params, err := v.params(cmd, args)
	if err != nil {
		return err
	}
	asJSON, _ := cmd.Flags().GetBool("json")
	all, _ := cmd.Flags().GetBool("all")
	switch all = all && v.paged(); {
	case all && params["count"] == "" && params["top"] == "":
		params["count"] = strconv.Itoa(operator.MaxPage)
	case !asJSON && v.brief != nil:
		v.brief(params)
	}
	for {
		body, err := v.call(cmd, params)
		if err != nil {
			return err
		}
		var page struct{ Next string }
		if err := json.Unmarshal(body, &page); err != nil {
			return fmt.Errorf("the answer is not from Caddy's admin endpoint (see --address): %w", err)
		}
		if err := v.print(cmd.OutOrStdout(), body, asJSON); err != nil || page.Next == "" {
			return err
		}
		if !all {
			cmd.PrintErrf("There is more: add --all, or --after %s for the next page.\n", operator.Printable(page.Next))
			return nil
		}
		params["after"] = page.Next
	}
}

func (v verbCommand) print(w io.Writer, body []byte, asJSON bool) error {
	if asJSON {
		_, err := w.Write(body)
		return err
	}
	answer := v.answer()
	if err := operator.Decode(body, answer); err != nil {
		return fmt.Errorf("the answer cannot be read; is the running Caddy another version? %w", err)
	}
	return answer.Print(w)
}

func (v verbCommand) call(cmd *cobra.Command, params map[string]string) ([]byte, error) {
	route := v.Name
	var body io.Reader
	if v.Method == http.MethodPost {
		data, _ := json.Marshal(params) // text always encodes
		body = bytes.NewReader(data)
	} else {
		query := url.Values{}
		for name, value := range params {
			query.Set(name, value)
		}
		route += "?" + query.Encode()
	}
	answer, err := askAdmin(cmd, v.Method, route, body)
	if err != nil {
		return nil, err
	}
	defer answer.Close()
	return io.ReadAll(answer)
}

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
		return nil, errors.New(operator.Printable(cause.Error))
	}
	return nil, fmt.Errorf("%s answered %s: it is not the admin endpoint of a Caddy that was built with caddy-budget", address, operator.Printable(status))
}
