package caddymodule

import (
	"errors"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

const limitUsage = "<name> <amount> [<unit>] per <window>..."

// limitParser reads a limit line and its block.
type limitParser struct {
	*policy.Limit
	d *caddyfile.Dispenser
}

func (l limitParser) parse(args []string) (err error) {
	at, last := place(l.d), len(args)-1
	per := slices.IndexFunc(args[2:], func(word string) bool { return strings.EqualFold(word, "per") }) + 2
	switch {
	case per >= 2 && per < last:
		l.Unit, l.Per = strings.Join(args[2:per], " "), strings.Join(args[per+1:], " ")
	case last >= 2 && strings.EqualFold(args[last], string(budget.Concurrent)):
		l.Unit, l.Per = strings.Join(args[2:last], " "), args[last]
	}
	if l.Unit == "" && budget.IsByteSize(args[1]) {
		l.Unit = budget.UnitBytes
	}
	l.Name = args[0]
	if l.Amount, err = parseAmount(args[1], l.Unit); err != nil {
		return err
	}
	if l.Per == "" || len(args) > 5 && strings.Contains(l.Unit, " ") {
		return errors.New("the window of the limit is missing or misplaced; write: limit <name> <amount> [<unit>] per <window>, or: limit <name> <amount> concurrent")
	}
	if l.Lines, err = parseBlock(l.d, l.settings()); err == nil {
		l.Lines["limit"] = at
	}
	return err
}

func (l limitParser) settings() map[string]setting {
	d := l.d
	return map[string]setting{
		"by":     listSetting("<origin|size|ip|placeholder>...", &l.By),
		"cost":   listSetting("<factor>...", &l.Cost),
		"settle": listSetting("<factor>...", &l.Settle),
		"for": {Usage: "<key> <amount>", Repeatable: true, Parse: func(args []string) error {
			amount, err := parseAmount(args[1], l.Unit)
			l.For = append(l.For, policy.KeyAmount{Key: args[0], Amount: amount, At: place(d)})
			return err
		}},
		"match": {Usage: "[<matcher>...]", Repeatable: true, Parse: func(args []string) error {
			unread(d, args)
			matchers, err := caddyhttp.ParseCaddyfileNestedMatcherSet(d)
			if l.Match = append(l.Match, matchers); err == nil && len(matchers) == 0 {
				return errors.New("match has no matchers")
			}
			return err
		}},
		"refund":    {Usage: "[never] [<matcher>...]", Repeatable: true, Parse: l.parseRefund},
		"message":   proseSetting(&l.Message),
		"status":    countSetting("<code>", &l.Status),
		"max_keys":  countSetting("<n>", &l.MaxKeys),
		"free_only": flagSetting(&l.FreeOnly),
		"reveal":    flagSetting(&l.Reveal),
		"shadow":    flagSetting(&l.Shadow),
	}
}

// unread puts arguments back for one of Caddy's own parsers.
func unread(d *caddyfile.Dispenser, args []string) {
	for range args {
		d.Prev()
	}
}

func (l limitParser) parseRefund(args []string) error {
	d, rule := l.d, policy.Refund{Never: len(args) > 0 && args[0] == "never"}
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
			rule.Match = new(policy.ResponseMatcher(matcher))
		}
	}
	l.Refund = append(l.Refund, rule)
	return nil
}
