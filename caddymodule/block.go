package caddymodule

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// setting is one keyword of a Caddyfile block.
type setting struct {
	// usage shows the arguments. Those in square brackets are optional, and "..." allows more.
	usage string
	// parse is given as many arguments as usage allows. It reads a block, if there may be one.
	parse      func(args []string) error
	repeatable bool
}

// parseBlock reads the block at the dispenser's position, and returns where each keyword was.
func parseBlock(d *caddyfile.Dispenser, settings map[string]setting) (lines, error) {
	seen := lines{}
	for nesting, previous := d.Nesting(), ""; d.NextBlock(nesting); {
		keyword, at := d.Val(), place(d)
		s, known := settings[keyword]
		switch {
		case keyword == "{":
			return nil, errorAt(at, fmt.Errorf("%s takes no block", previous))
		case !known:
			return nil, errorAt(at, fmt.Errorf("%q is unknown here; the settings are %s",
				keyword, strings.Join(slices.Sorted(maps.Keys(settings)), ", ")))
		case seen[keyword] != "" && !s.repeatable:
			return nil, errorAt(at, fmt.Errorf("%s is set twice (first at %s)", keyword, seen[keyword]))
		}
		seen[keyword], previous = at, keyword
		args := d.RemainingArgs()
		err := checkArgs(keyword, s.usage, args)
		if err == nil {
			err = s.parse(args)
		}
		if err != nil {
			return nil, errorAt(at, err)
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

// placedError is an error that names its place in the config.
type placedError struct {
	error
	at string
}

func (e placedError) Error() string { return e.error.Error() + ", at " + e.at }

// errorAt adds a place to an error, if one is known and it has none yet.
func errorAt(at string, err error) error {
	if _, placed := errors.AsType[placedError](err); placed || at == "" || err == nil {
		return err
	}
	return placedError{err, at}
}

func place(d *caddyfile.Dispenser) string { return d.File() + ":" + strconv.Itoa(d.Line()) }

func textSetting(usage string, into *string) setting {
	return setting{usage: usage, parse: func(args []string) error {
		*into = args[0]
		return nil
	}}
}

func listSetting(usage string, into *[]string) setting {
	return setting{usage: usage, parse: func(args []string) error {
		*into = args
		return nil
	}}
}

func flagSetting(into *bool) setting {
	return setting{parse: func([]string) error {
		*into = true
		return nil
	}}
}

func countSetting(usage string, into *int) setting {
	return setting{usage: usage, parse: func(args []string) (err error) {
		if *into, err = strconv.Atoi(strings.ReplaceAll(args[0], "_", "")); err != nil || *into <= 0 {
			return fmt.Errorf("%q is not a whole number above 0", args[0])
		}
		return nil
	}}
}

func durationSetting(into *caddy.Duration) setting {
	return setting{usage: "<duration>", parse: func(args []string) error {
		d, err := caddy.ParseDuration(strings.ToLower(args[0]))
		if *into = caddy.Duration(d); err != nil || d <= 0 {
			return fmt.Errorf("%q is not a duration above 0, such as 30s, 15m or 90d", args[0])
		}
		return nil
	}}
}

func parseAmount(text string) (*budget.Amount, error) {
	amount, err := budget.ParseAmount(text)
	if err != nil && text != "" && !strings.ContainsAny(text, "0123456789") {
		// An unset variable leaves the next word in the amount's place.
		err = fmt.Errorf("%w (is it missing, because an environment variable is unset?)", err)
	}
	return &amount, err
}
