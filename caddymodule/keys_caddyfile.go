package caddymodule

import (
	"errors"
	"maps"
	"strconv"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

const keysDirective = "budget_keys"

func init() {
	httpcaddyfile.RegisterHandlerDirective(keysDirective, func(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
		handler := new(KeysHandler)
		return handler, handler.UnmarshalCaddyfile(h.Dispenser)
	})
	httpcaddyfile.RegisterDirectiveOrder(keysDirective, httpcaddyfile.Before, "invoke")
}

// UnmarshalCaddyfile implements caddyfile.Unmarshaler. The syntax is in docs/keys.md.
func (h *KeysHandler) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	h.Sources = policy.Lines{keysDirective: place(d)}
	args := d.RemainingArgs()
	if len(args) != 1 {
		return d.Err("budget_keys has one name; write: budget_keys [<matcher>] <name> { ... }")
	}
	h.Name = args[0]
	seen, err := parseBlock(d, map[string]setting{
		"signing_key": {Usage: "<version> <file>", Repeatable: true, Parse: func(args []string) error {
			version, err := strconv.ParseUint(args[0], 10, 8)
			if err != nil {
				return errors.New("the version of a signing_key is a number from 0 to 255; write: signing_key <version> <file>")
			}
			key := SigningKey{Version: uint8(version), File: args[1]}
			h.SigningKeys, h.Sources[key.setting()] = append(h.SigningKeys, key), place(d)
			return nil
		}},
		"tier": {Usage: "<name>", Repeatable: true, Parse: func(args []string) error {
			t := &Tier{Name: args[0]}
			h.Tiers = append(h.Tiers, t)
			return t.parse(d)
		}},
		"licenses":    textSetting("<file>", &h.Licenses),
		"anonymous":   textSetting("<tier>", &h.Anonymous),
		"upgrade_url": textSetting("<url>", &h.UpgradeURL),
		"shadow":      flagSetting(&h.Shadow),
	})
	if err != nil {
		return err
	}
	if h.Licenses != "" {
		h.Sources["licenses"] = seen["licenses"]
	}
	maps.Copy(seen, h.Sources)
	return h.check(seen)
}

func (t *Tier) parse(d *caddyfile.Dispenser) (err error) {
	amount := func(into **budget.Amount) setting {
		return setting{Usage: "<amount>", Parse: func(args []string) (err error) {
			*into, err = parseAmount(args[0], "")
			return err
		}}
	}
	at := place(d)
	t.lines, err = parseBlock(d, map[string]setting{
		"combos": amount(&t.Combos), "daily": amount(&t.Daily), "per_ip": amount(&t.PerIP), "devices": amount(&t.Devices),
		"ttl": durationSetting(&t.TTL), "every": durationSetting(&t.Every),
	})
	if err == nil {
		t.lines["tier"] = at
	}
	return err
}

var _ caddyfile.Unmarshaler = (*KeysHandler)(nil)
