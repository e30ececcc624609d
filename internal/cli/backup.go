package cli

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
)

func backupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup <file>",
		Short: "Saves a consistent copy of the ledger",
		Long: `Saves a consistent copy of the ledger while Caddy keeps serving. The file must
not exist yet, and appears only once it is whole. "-" is standard output.

To restore it, stop Caddy and put the copy in the ledger's place.`,
		Example: "  caddy budget backup ledger-$(date +%F).db",
		RunE:    runBackup,
	}
	addAdminFlags(cmd)
	return cmd
}

func runBackup(cmd *cobra.Command, args []string) error {
	if len(args) != 1 || args[0] == "" {
		return errors.New("name one file to write, or - for standard output: caddy budget backup <file>")
	}
	path := args[0]
	// The file might be the live ledger, or the last good copy of a lost one.
	if _, err := os.Lstat(path); err == nil && path != "-" {
		return fmt.Errorf("%s exists already, and a backup replaces nothing; name a new file", path)
	}
	ledger, err := askAdmin(cmd, http.MethodGet, "backup", nil)
	if err != nil {
		return err
	}
	defer ledger.Close()
	if path == "-" {
		_, err := io.Copy(cmd.OutOrStdout(), ledger)
		return err
	}
	size, err := saveWhole(path, ledger)
	if err != nil {
		return fmt.Errorf("no backup was saved to %s: %w", path, err)
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "Saved the ledger to %s (%s).\n", path, humanize.Bytes(uint64(size)))
	return err
}

// saveWhole writes a file that only its owner can read, and that has its name only if all of it is on disk.
func saveWhole(path string, content io.Reader) (size int64, err error) {
	temp, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".partial-*")
	if err != nil {
		return 0, err
	}
	defer os.Remove(temp.Name())
	size, err = io.Copy(temp, content)
	if err := errors.Join(err, temp.Sync(), temp.Close()); err != nil {
		return 0, err
	}
	return size, os.Rename(temp.Name(), path)
}
