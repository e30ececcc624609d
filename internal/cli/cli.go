// Package cli adds the "caddy budget" commands to Caddy when it is imported.
package cli

import (
	"fmt"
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
			cmd.AddCommand(backupCommand(), repairCommand(), keygenCommand())
			for _, sub := range cmd.Commands() {
				names = append(names, sub.Name())
			}
			// Cobra would take the command after an unknown switch for that switch's value.
			for _, name := range []string{"json", "csv", "all", "daily"} {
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
