package cli

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
)

func repairCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "repair <damaged> <new>",
		Short: "Saves all that can be read of a damaged ledger file",
		Long: `Writes all that can be read of a damaged ledger to a new file, and says what was
lost. The damaged file is not changed. Stop Caddy first.

A limit whose counters may be lost starts used up, until its window ends or you
reset it. So nobody can spend the same room twice.`,
		Example: "  caddy budget repair ledger.db repaired.db",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 2 || args[0] == "" || args[1] == "" {
				return errors.New("name the damaged ledger, and a new file: caddy budget repair <damaged> <new>")
			}
			result, err := boltstore.Repair(args[0], args[1])
			if err != nil {
				return err
			}
			_, err = io.WriteString(cmd.OutOrStdout(), describeRepair(result, args[0], args[1]))
			return err
		},
	}
}

func describeRepair(r boltstore.RepairResult, damaged, fresh string) string {
	var text strings.Builder
	say := func(format string, args ...any) {
		text.WriteString(budget.Printable(fmt.Sprintf(format, args...)) + "\n")
	}
	say("Wrote %s. Counters saved: %d. Journal entries saved: %d.", fresh, r.Counters, r.Entries)
	if r.RecordLost {
		say("Some of the journal, the history or the daily totals could not be read.")
	}
	if r.NewSecret {
		say("The secret for hashed keys was lost, so each address and API key starts a new counter.")
	}
	const until = "used up until the window ends. To free one sooner, once Caddy runs:"
	switch {
	case r.AllUsedUp:
		say("It is not known what else was lost: check pauses, set amounts and grants. Every limit starts %s", until)
		say("  caddy budget reset <budget> <limit>")
	case len(r.UsedUp) > 0:
		say("These limits may have lost counters, so they start %s", until)
		for _, id := range r.UsedUp {
			say("  caddy budget reset %s %s", id.Budget, id.Limit)
		}
	default:
		say("No counter was lost.")
	}
	say("Now put %s in the place of %s, owned by the user that runs Caddy, and start Caddy.", fresh, damaged)
	return text.String()
}
