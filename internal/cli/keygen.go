package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/issuer"
)

func keygenCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "keygen <file>",
		Short: "Makes a signing key for budget_keys",
		Long: `Writes a new Ed25519 private key to <file>, as PKCS#8 that only its owner can
read, and prints the public key in unpadded base64url.

Name the file in a signing_key line, and build the public key into your clients.
A file that exists is never replaced. No server needs to be running.`,
		Example: "  caddy budget keygen /etc/caddy/sweeps-1.pem",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			cmd.SilenceUsage = true
			private, err := issuer.CreateSigningKey(args[0])
			if err != nil {
				return err
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), budgetkey.PublicKeyOf(0, private).Key)
			return err
		},
	}
}
