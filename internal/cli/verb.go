package cli

import (
	"bufio"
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

	"github.com/spf13/cobra"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/operator"
)

// verbCommand calls one admin route. Each of the verb's parameters is a flag.
type verbCommand struct {
	operator.Verb
	manualPage
}

type csvWriter interface{ WriteCSV(io.Writer) error }

func (v verbCommand) paged() bool { return slices.Contains(v.Params, "after") }

func (v verbCommand) cobra() *cobra.Command {
	cmd := &cobra.Command{
		Use: v.Name + " " + v.arguments, Short: v.short, Long: strings.TrimSpace(v.long), Example: v.example, RunE: v.run,
	}
	for _, name := range v.Params {
		if name == "all" || name == "daily" {
			cmd.Flags().Bool(name, false, flagHelp[name])
		} else {
			cmd.Flags().String(name, "", flagHelp[name])
		}
	}
	if v.paged() {
		if cmd.Flag("all") == nil {
			cmd.Flags().Bool("all", false, "")
		}
		cmd.Flag("all").Usage = "Fetch every page"
	}
	cmd.Flags().Bool("json", false, "Print the admin route's JSON, one line for each page")
	if _, ok := v.answer().(csvWriter); ok {
		cmd.Flags().Bool("csv", false, "Print CSV with a header line, for a spreadsheet")
		cmd.MarkFlagsMutuallyExclusive("csv", "json")
	}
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
	case all && params["top"] != "":
		delete(params, "all") // the top is whole already
	case all && params["count"] == "":
		params["count"] = strconv.Itoa(operator.MaxPage)
	case !asJSON && v.brief != nil:
		v.brief(params)
	}
	for {
		next, err := v.printPages(cmd, params)
		if err != nil || next == "" {
			return err
		}
		if !all {
			cmd.PrintErrf("There is more: add --all, or --after %s for the next page.\n", budget.Printable(next))
			return nil
		}
		params["after"] = next
	}
}

// printPages makes one request, whose answer has a line for each page, and returns the last page's cursor.
func (v verbCommand) printPages(cmd *cobra.Command, params map[string]string) (next string, _ error) {
	body, err := v.call(cmd, params)
	if err != nil {
		return "", err
	}
	defer body.Close()
	for lines, pages := bufio.NewReader(body), 0; ; pages++ {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) && len(line) == 0 && pages > 0 {
			return next, nil
		}
		if err != nil && !errors.Is(err, io.EOF) {
			return "", fmt.Errorf("the answer broke off: %w", err)
		}
		var page struct{ Next, Warning string }
		if err := json.Unmarshal(line, &page); err != nil {
			return "", fmt.Errorf("the answer is not from Caddy's admin endpoint (see --address): %w", err)
		}
		if err := v.print(cmd, line); err != nil {
			return "", err
		}
		if next = page.Next; page.Warning != "" {
			cmd.PrintErrln(budget.Printable(page.Warning))
		}
	}
}

func (v verbCommand) print(cmd *cobra.Command, page []byte) error {
	if asJSON, _ := cmd.Flags().GetBool("json"); asJSON {
		_, err := cmd.OutOrStdout().Write(page)
		return err
	}
	answer := v.answer()
	if err := operator.Decode(page, answer); err != nil {
		return fmt.Errorf("the answer cannot be read; is the running Caddy another version? %w", err)
	}
	// A table is written a cell at a time.
	out, write := bufio.NewWriter(cmd.OutOrStdout()), answer.Print
	if asCSV, _ := cmd.Flags().GetBool("csv"); asCSV {
		write = answer.(csvWriter).WriteCSV
	}
	return errors.Join(write(out), out.Flush())
}

func (v verbCommand) call(cmd *cobra.Command, params map[string]string) (io.ReadCloser, error) {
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
	return askAdmin(cmd, v.Method, route, body)
}
