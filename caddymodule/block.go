package caddymodule

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/dustin/go-humanize"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// setting is one keyword of a Caddyfile block. Its Parse reads a block, if there may be one.
type setting = api.Keyword

// parseBlock reads the block at the dispenser's position, and returns where each keyword was.
func parseBlock(d *caddyfile.Dispenser, settings map[string]setting) (policy.Lines, error) {
	seen := policy.Lines{}
	for nesting, previous := d.Nesting(), ""; d.NextBlock(nesting); {
		keyword, at := d.Val(), place(d)
		s, known := settings[keyword]
		switch {
		case keyword == "{":
			return nil, policy.ErrorAt(at, fmt.Errorf("%s takes no block", previous))
		case !known:
			return nil, policy.ErrorAt(at, fmt.Errorf("%q is unknown here; the settings are %s",
				keyword, strings.Join(slices.Sorted(maps.Keys(settings)), ", ")))
		case seen[keyword] != "" && !s.Repeatable:
			return nil, policy.ErrorAt(at, fmt.Errorf("%s is set twice (first at %s)", keyword, seen[keyword]))
		}
		seen[keyword], previous = at, keyword
		args := d.RemainingArgs()
		err := checkArgs(keyword, s.Usage, args)
		if err == nil {
			err = s.Parse(args)
		}
		if err != nil {
			return nil, policy.ErrorAt(at, err)
		}
	}
	return seen, nil
}

func checkArgs(keyword, usage string, args []string) error {
	required, _, _ := strings.Cut(usage, "[")
	if len(args) < strings.Count(required, "<") || slices.Contains(args, "") && !strings.HasPrefix(usage, "[") {
		return fmt.Errorf("%s has a missing or empty value (is an environment variable unset?); write: %s %s", keyword, keyword, usage)
	}
	if most := len(strings.Fields(usage)); len(args) > most && !strings.Contains(usage, "...") {
		return fmt.Errorf("%s has too many values; write: %s", keyword, strings.TrimSpace(keyword+" "+usage))
	}
	return nil
}

func place(d *caddyfile.Dispenser) string { return d.File() + ":" + strconv.Itoa(d.Line()) }

func textSetting(usage string, into *string) setting {
	return setting{Usage: usage, Parse: func(args []string) error {
		*into = args[0]
		return nil
	}}
}

func listSetting(usage string, into *[]string) setting {
	return setting{Usage: usage, Parse: func(args []string) error {
		*into = args
		return nil
	}}
}

func flagSetting(into *bool) setting {
	return setting{Parse: func([]string) error {
		*into = true
		return nil
	}}
}

func countSetting(usage string, into *int) setting {
	return setting{Usage: usage, Parse: func(args []string) (err error) {
		if *into, err = strconv.Atoi(strings.ReplaceAll(args[0], "_", "")); err != nil || *into <= 0 {
			return fmt.Errorf("%q is not a whole number above 0", args[0])
		}
		return nil
	}}
}

func durationSetting[D ~int64](into *D) setting {
	return setting{Usage: "<duration>", Parse: func(args []string) error {
		d, err := caddy.ParseDuration(strings.ToLower(args[0]))
		if *into = D(d); err != nil || d <= 0 {
			return fmt.Errorf("%q is not a duration above 0, such as 30s, 15m or 90d", args[0])
		}
		return nil
	}}
}

func parseAmount(text, unit string) (*budget.Amount, error) {
	amount, err := budget.ParseAmountIn(text, unit)
	if err != nil && text != "" && !strings.ContainsAny(text, "0123456789") {
		// An unset variable leaves the next word in the amount's place.
		err = fmt.Errorf("%w (is it missing, because an environment variable is unset?)", err)
	}
	return &amount, err
}

func sizeSetting(into *int64) setting {
	return setting{Usage: "<size> [<unit>]", Parse: func(args []string) error {
		text := strings.Join(args, " ")
		size, err := humanize.ParseBytes(text)
		if *into = int64(size); err != nil || *into <= 0 || strings.Contains(text, ",") {
			return fmt.Errorf("%q is not a size above 0, such as 64KiB or 1MiB", text)
		}
		return nil
	}}
}
