package caddymodule

import (
	"errors"
	"fmt"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/dustin/go-humanize"

	"github.com/caddy-budget/caddy-budget/internal/origin"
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
		"store": {usage: "<bolt|valkey> <path|URL>", parse: func(args []string) error {
			app.Store = map[string]string{args[0]: args[1]}
			return checkStoreKind(args[0])
		}},
		"retain": durationSetting(&app.Retain),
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
	values := h.NewRoute(matcher, handler)
	if matcher != nil && handler.StatusPath != "" {
		// The matcher is for spending requests, and must not hide the status path.
		route := values[0].Value.(caddyhttp.Route)
		route.MatcherSetsRaw = append(route.MatcherSetsRaw, caddy.ModuleMap{"path": h.JSON(caddyhttp.MatchPath{handler.StatusPath})})
		values[0].Value = route
	}
	return values, nil
}

// UnmarshalCaddyfile implements caddyfile.Unmarshaler. The syntax is in docs/configuration.md.
func (h *Handler) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	h.Source = place(d)
	args := d.RemainingArgs()
	if len(args) != 1 {
		return d.Err("a budget has one name; write: budget [<matcher>] <name> { ... }")
	}
	c := &h.Config
	c.Name = args[0]
	var err error
	if c.lines, err = parseBlock(d, c.settings(d)); err != nil {
		return err
	}
	h.WatchSource = c.lines["watch"]
	// Only now can a mistake be traced to its own line.
	_, err = compile(c, h.Source, false)
	return err
}

func (c *Config) settings(d *caddyfile.Dispenser) map[string]setting {
	return map[string]setting{
		"api": {usage: "<swarm_pool|swarm_stamps|bee> [<bee-address>]", parse: func(args []string) error {
			c.API, c.Bee = args[0], strings.Join(args[1:], "")
			return nil
		}},
		"allowance": {usage: "<origin|unlisted> <amount> [<size>...]", repeatable: true, parse: func(args []string) error {
			amount, err := parseAmount(args[1])
			c.Allowances = append(c.Allowances, Allowance{Origin: args[0], Amount: amount, Sizes: args[2:], at: place(d)})
			return err
		}},
		"allowances": {usage: "[<origin=amount,origin=amount>...]", repeatable: true, parse: func(args []string) error {
			return c.parseAllowances(strings.Join(args, " "), place(d))
		}},
		"ceiling": {usage: "<amount> [per <window>]", parse: c.parseCeiling},
		"limit": {usage: limitUsage, repeatable: true, parse: func(args []string) error {
			l := new(Limit)
			c.Limits = append(c.Limits, l)
			return l.parse(d, args)
		}},
		"size": {usage: "<placeholder> <name>...", parse: func(args []string) error {
			c.Size = &Size{From: args[0], Names: args[1:]}
			return nil
		}},
		"alternative":     {usage: "[off]", parse: func(args []string) error { return c.parseAlternative(d, args) }},
		"max_retry_after": {usage: "<duration|unlimited>", parse: c.parseMaxRetryAfter},
		"max_body": {usage: "<size> [<unit>]", parse: func(args []string) error {
			text := strings.Join(args, " ")
			size, err := humanize.ParseBytes(text)
			if c.MaxBody = int64(size); err != nil || c.MaxBody <= 0 || strings.Contains(text, ",") {
				return fmt.Errorf("%q is not a size above 0, such as 64KiB or 1MiB", text)
			}
			return nil
		}},
		"watch": {usage: "<budget>...", repeatable: true, parse: func(args []string) error {
			c.Watch = append(c.Watch, args...)
			return nil
		}},
		"timezone":    textSetting("<IANA-name>", &c.Timezone),
		"status":      countSetting("<code>", &c.Status),
		"timeout":     durationSetting(&c.Timeout),
		"status_path": textSetting("<path>", &c.StatusPath),
		"shadow":      flagSetting(&c.Shadow),
	}
}

// parseAllowances reads swarm_connect's POOL_DAILY_ALLOWANCES, with or without
// spaces around its commas and equals signs.
func (c *Config) parseAllowances(value, at string) error {
	words := strings.Fields(strings.NewReplacer(",", " , ", "=", " = ").Replace(value))
	for len(words) > 0 {
		if words[0] == "," {
			words = words[1:]
			continue
		}
		if len(words) < 3 || words[1] != "=" || words[2] == "," {
			return fmt.Errorf("the entry %q of allowances has no amount; write it like https://app.example=20", words[0])
		}
		amount, err := parseAmount(words[2])
		if err != nil {
			return fmt.Errorf("the entry %q of allowances: %w", words[0], err)
		}
		c.Allowances = append(c.Allowances, Allowance{Origin: words[0], Amount: amount, AllPorts: !origin.HasPort(words[0]), at: at})
		words = words[3:]
	}
	return nil
}

func (c *Config) parseCeiling(args []string) error {
	amount, err := parseAmount(args[0])
	c.Ceiling = &Ceiling{Amount: amount}
	switch {
	case err != nil || len(args) == 1:
		return err
	case len(args) == 3 && strings.EqualFold(args[1], "per"):
		c.Ceiling.Per = args[2]
		return nil
	}
	return errors.New("the window of ceiling is missing or misplaced; write: ceiling <amount> [per <window>]")
}

func (c *Config) parseMaxRetryAfter(args []string) error {
	c.MaxRetryAfter = new(caddy.Duration)
	switch strings.ToLower(args[0]) {
	case "unlimited", "-1":
		*c.MaxRetryAfter = -1
		return nil
	case "0", "0s":
		return nil
	}
	return durationSetting(c.MaxRetryAfter).parse(args)
}

func (c *Config) parseAlternative(d *caddyfile.Dispenser, args []string) error {
	a := &Alternative{Off: len(args) == 1}
	if a.Off && !strings.EqualFold(args[0], "off") {
		return errors.New("write: alternative off, or alternative with a block of endpoint, payment and note")
	}
	c.Alternative = a
	_, err := parseBlock(d, map[string]setting{
		"endpoint": proseSetting(&a.Endpoint), "payment": proseSetting(&a.Payment), "note": proseSetting(&a.Note),
	})
	return err
}

// proseSetting takes text that may have been written without quotes.
func proseSetting(into *string) setting {
	return setting{usage: "<text>...", parse: func(args []string) error {
		*into = strings.Join(args, " ")
		return nil
	}}
}

const limitUsage = "<name> <amount> [<unit>] per <window>"

func (l *Limit) parse(d *caddyfile.Dispenser, args []string) (err error) {
	at := place(d)
	l.Name = args[0]
	if l.Amount, err = parseAmount(args[1]); err != nil {
		return err
	}
	last := len(args) - 1
	if last < 3 || !strings.EqualFold(args[last-1], "per") {
		return errors.New("the window of the limit is missing or misplaced; write: limit " + limitUsage)
	}
	l.Unit, l.Per = strings.Join(args[2:last-1], ""), args[last]
	if l.lines, err = parseBlock(d, l.settings(d)); err == nil {
		l.lines["limit"] = at
	}
	return err
}

func (l *Limit) settings(d *caddyfile.Dispenser) map[string]setting {
	return map[string]setting{
		"by":     listSetting("<origin|size|ip|placeholder>...", &l.By),
		"cost":   listSetting("<factor>...", &l.Cost),
		"settle": listSetting("<factor>...", &l.Settle),
		"for": {usage: "<key> <amount>", repeatable: true, parse: func(args []string) error {
			amount, err := parseAmount(args[1])
			l.For = append(l.For, KeyAmount{Key: args[0], Amount: amount, at: place(d)})
			return err
		}},
		"match": {usage: "[<matcher>...]", repeatable: true, parse: func(args []string) error {
			unread(d, args)
			matchers, err := caddyhttp.ParseCaddyfileNestedMatcherSet(d)
			if l.MatchRaw = append(l.MatchRaw, matchers); err == nil && len(matchers) == 0 {
				return errors.New("match has no matchers")
			}
			return err
		}},
		"refund":   {usage: "[never] [<matcher>...]", repeatable: true, parse: func(args []string) error { return l.parseRefund(d, args) }},
		"message":  proseSetting(&l.Message),
		"status":   countSetting("<code>", &l.Status),
		"max_keys": countSetting("<n>", &l.MaxKeys),
		"reveal":   flagSetting(&l.Reveal),
		"shadow":   flagSetting(&l.Shadow),
	}
}

// unread puts arguments back for one of Caddy's own parsers.
func unread(d *caddyfile.Dispenser, args []string) {
	for range args {
		d.Prev()
	}
}

func (l *Limit) parseRefund(d *caddyfile.Dispenser, args []string) error {
	rule := Refund{Never: len(args) > 0 && args[0] == "never"}
	if rule.Never {
		args = args[1:]
	}
	unread(d, args)
	named := map[string]caddyhttp.ResponseMatcher{}
	if err := caddyhttp.ParseNamedResponseMatcher(d.NewFromNextSegment(), named); err != nil {
		return err
	}
	for _, matcher := range named {
		if matcher.StatusCode != nil || matcher.Headers != nil {
			rule.Match = &matcher
		}
	}
	l.Refund = append(l.Refund, rule)
	return nil
}

var _ caddyfile.Unmarshaler = (*Handler)(nil)
