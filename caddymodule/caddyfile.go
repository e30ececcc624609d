package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/caddy-budget/caddy-budget/internal/policy"
)

func init() {
	httpcaddyfile.RegisterGlobalOption("budget", parseApp)
	httpcaddyfile.RegisterDirective("budget", parseBudget)
	// Any later, and a handle block that answers would skip the budget.
	httpcaddyfile.RegisterDirectiveOrder("budget", httpcaddyfile.Before, "invoke")
}

func parseApp(d *caddyfile.Dispenser, previous any) (any, error) {
	if d.Next(); previous != nil {
		return nil, d.Err("the global budget block is there twice; merge them")
	}
	if d.NextArg() {
		return nil, d.Err("the global budget block takes no name; a budget is defined inside a site")
	}
	app := new(App)
	seen, err := parseBlock(d, map[string]setting{
		"store": {Usage: "<bolt|valkey> <path|URL>", Parse: func(args []string) error {
			app.Store = map[string]string{args[0]: args[1]}
			return checkStoreKind(args[0])
		}},
		"retain": durationSetting(&app.Retain),
		"notify": {Usage: "<url>", Repeatable: true, Parse: func(args []string) error {
			app.Notify = append(app.Notify, args[0])
			return nil
		}},
		"max_buffer": sizeSetting(&app.MaxBuffer),
	})
	app.Source = seen["store"]
	return httpcaddyfile.App{Name: "budget", Value: caddyconfig.JSON(app, nil)}, err
}

func parseBudget(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	h.Next()
	matcher, err := h.ExtractMatcherSet()
	if err != nil {
		return nil, err
	}
	handler := new(Handler)
	if err := handler.UnmarshalCaddyfile(h.Dispenser); err != nil {
		return nil, err
	}
	// The budget applies its matcher itself, so that it can see its own placeholders,
	// other readings of the path, and what a request is rewritten to later.
	if matcher != nil {
		handler.Match = policy.MatcherSets{matcher}
	}
	// Only now can a mistake be traced to its own line.
	if _, err := handler.compile(nil); err != nil {
		return nil, err
	}
	return h.NewRoute(nil, handler), nil
}

// UnmarshalCaddyfile implements caddyfile.Unmarshaler. The syntax is in docs/configuration.md.
func (h *Handler) UnmarshalCaddyfile(d *caddyfile.Dispenser) (err error) {
	d.Next()
	h.Source = place(d)
	args := d.RemainingArgs()
	if len(args) != 1 {
		return d.Err("a budget has one name; write: budget [<matcher>] <name> { ... }")
	}
	h.Name = args[0]
	settings := budgetParser{&h.Config, d}.settings()
	ofAPIs := addAPIKeywords(settings, d)
	if h.Lines, err = parseBlock(d, settings); err != nil {
		return err
	}
	h.WatchSource = h.Lines["watch"]
	h.Options, err = apiOptions(h.API, *ofAPIs)
	return err
}

// budgetParser reads the block of a budget.
type budgetParser struct {
	*policy.Config
	d *caddyfile.Dispenser
}

func (c budgetParser) settings() map[string]setting {
	return map[string]setting{
		"api": {Usage: "<name> [<address>]", Parse: func(args []string) error {
			c.API, c.Address = args[0], strings.Join(args[1:], "")
			return nil
		}},
		"allowance": {Usage: "<origin|unlisted> <amount> [<size>...]", Repeatable: true, Parse: func(args []string) error {
			amount, err := parseAmount(args[1], "")
			c.Allowances = append(c.Allowances, policy.Allowance{Origin: args[0], Amount: amount, Sizes: args[2:], At: place(c.d)})
			return err
		}},
		"allowances": {Usage: "[<origin=amount,origin=amount>...]", Repeatable: true, Parse: c.parseAllowances},
		"ceiling":    {Usage: "<amount> [per <window>...]", Parse: c.parseCeiling},
		"limit": {Usage: limitUsage, Repeatable: true, Parse: func(args []string) error {
			l := new(policy.Limit)
			c.Limits = append(c.Limits, l)
			return limitParser{l, c.d}.parse(args)
		}},
		"size": {Usage: "<placeholder> <name>...", Parse: func(args []string) error {
			c.Size = &policy.Size{From: args[0], Names: args[1:]}
			return nil
		}},
		"alternative":     {Usage: "[off]", Parse: c.parseAlternative},
		"max_retry_after": {Usage: "<duration|unlimited>", Parse: c.parseMaxRetryAfter},
		"watch": {Usage: "<budget>...", Repeatable: true, Parse: func(args []string) error {
			c.Watch = append(c.Watch, args...)
			return nil
		}},
		"max_body":    sizeSetting(&c.MaxBody),
		"timezone":    textSetting("<IANA-name>", &c.Timezone),
		"status":      countSetting("<code>", &c.Status),
		"timeout":     durationSetting(&c.Timeout),
		"status_path": textSetting("<path>", &c.StatusPath),
		"shadow":      flagSetting(&c.Shadow),
	}
}

// parseAllowances reads swarm_connect's POOL_DAILY_ALLOWANCES as that does: only an
// entry's scheme and host count, and of two that differ in no more the later one.
func (c budgetParser) parseAllowances(args []string) error {
	at, first, written := place(c.d), len(c.Allowances), map[string]bool{}
	for _, entry := range allowanceEntry.FindAllString(aroundEquals.ReplaceAllString(strings.Join(args, " "), "="), -1) {
		cut := strings.LastIndexByte(entry, '=')
		if cut <= 0 || cut == len(entry)-1 {
			return fmt.Errorf("the entry %q of allowances has no amount; write it like https://app.example=20", strings.TrimSuffix(entry, "="))
		}
		amount, err := parseAmount(entry[cut+1:], "")
		if err != nil {
			return fmt.Errorf("the entry %q of allowances: %w", entry[:cut], err)
		}
		name := strings.ToLower(entry[:cut])
		if written[name] {
			return fmt.Errorf("%s is listed twice", name)
		}
		written[name] = true
		site := cmp.Or(schemeAndHost.FindString(name), name)
		earlier := slices.DeleteFunc(c.Allowances[first:], func(a policy.Allowance) bool { return a.Origin == site })
		c.Allowances = append(c.Allowances[:first+len(earlier)], policy.Allowance{Origin: site, Amount: amount, AllPorts: true, At: at})
	}
	return nil
}

var (
	aroundEquals   = regexp.MustCompile(`\s*=\s*`)
	allowanceEntry = regexp.MustCompile(`[^,\s]+`)
	schemeAndHost  = regexp.MustCompile(`^[^:/]+://(\[[^\]]*\]|[^:/?#]+)`)
)

func (c budgetParser) parseCeiling(args []string) error {
	amount, err := parseAmount(args[0], "")
	c.Ceiling = &policy.Ceiling{Amount: amount}
	switch {
	case err != nil || len(args) == 1:
		return err
	case len(args) > 2 && strings.EqualFold(args[1], "per"):
		c.Ceiling.Per = strings.Join(args[2:], " ")
		return nil
	}
	return errors.New("the window of ceiling is missing or misplaced; write: ceiling <amount> [per <window>]")
}

func (c budgetParser) parseMaxRetryAfter(args []string) error {
	c.MaxRetryAfter = new(policy.Duration)
	switch strings.ToLower(args[0]) {
	case "unlimited", "-1":
		*c.MaxRetryAfter = -1
		return nil
	case "0", "0s":
		return nil
	}
	return durationSetting(c.MaxRetryAfter).Parse(args)
}

func (c budgetParser) parseAlternative(args []string) error {
	a := &policy.Alternative{Off: len(args) == 1}
	if a.Off && !strings.EqualFold(args[0], "off") {
		return errors.New("write: alternative off, or alternative with a block of endpoint, payment and note")
	}
	c.Alternative = a
	_, err := parseBlock(c.d, map[string]setting{
		"endpoint": proseSetting(&a.Endpoint), "payment": proseSetting(&a.Payment), "note": proseSetting(&a.Note),
	})
	return err
}

// proseSetting takes text that may have been written without quotes.
func proseSetting(into *string) setting {
	return setting{Usage: "<text>...", Parse: func(args []string) error {
		*into = strings.Join(args, " ")
		return nil
	}}
}

var _ caddyfile.Unmarshaler = (*Handler)(nil)
