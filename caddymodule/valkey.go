package caddymodule

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/budget/boltstore"
	"github.com/caddy-budget/caddy-budget/internal/budget/valkeystore"
	"github.com/caddy-budget/caddy-budget/internal/logs"
)

func valkeyOpener(location string) (storeOpener, error) {
	expanded, err := expandValkeyURL(location)
	var config valkeystore.Config
	if err == nil {
		config, err = valkeystore.ParseURL(expanded)
	}
	if err != nil {
		return storeOpener{}, fmt.Errorf("store valkey: %w", err)
	}
	options := valkeystore.Options{Log: logs.Logger, Recovered: countRecovered}
	if config.Import != "" {
		if _, err := os.Stat(config.Import); err != nil {
			return storeOpener{}, fmt.Errorf("store valkey: %w; if that ledger has been imported, take import out of the URL", err)
		}
		options.Import = func() (*budget.Snapshot, error) { return boltstore.ReadSnapshot(config.Import) }
	}
	return storeOpener{key: "valkey " + expanded, open: func() (budget.Store, error) {
		if hasLiteralPassword(location) {
			logs.Logger().Warn("the store's password is part of the config, which Caddy saves and its admin API shows; write {env.NAME} in its place, not {$NAME}")
		}
		if _, err := os.Stat(defaultLedgerPath()); err == nil && config.Import == "" {
			logs.Logger().Warn("the use in this gateway's own ledger does not count on the server unless it has been imported; add import=<file> to the URL once, or delete the file",
				zap.String("file", defaultLedgerPath()))
		}
		return valkeystore.Open(config, options), nil
	}}, nil
}

// passwordInURL matches what comes before a password, and the password.
var passwordInURL = regexp.MustCompile(`(^\s*\w+://[^:/@]*:)([^@]+)@|([?&]sentinel_password=)([^&]+)`)

var lonePlaceholder = regexp.MustCompile(`^\{[^{}]+\}$`)

func hasLiteralPassword(location string) bool {
	return slices.ContainsFunc(passwordInURL.FindAllStringSubmatch(location, -1), func(match []string) bool {
		return !lonePlaceholder.MatchString(match[2] + match[4])
	})
}

// expandValkeyURL replaces placeholders. One that stands for a password may hold
// any characters, so it is percent-encoded.
func expandValkeyURL(location string) (expanded string, failure error) {
	expand := func(text string) string {
		text, err := caddy.NewReplacer().ReplaceOrErr(text, true, true)
		if err != nil && !strings.Contains(err.Error(), "{env.") && !strings.Contains(err.Error(), "{file.") {
			err = errors.New("the URL has braces that are not {env.NAME} or {file.PATH}") // they may be part of a password
		}
		failure = errors.Join(failure, err)
		return text
	}
	location = passwordInURL.ReplaceAllStringFunc(location, func(text string) string {
		match := passwordInURL.FindStringSubmatch(text)
		password := match[2] + match[4]
		if !lonePlaceholder.MatchString(password) {
			return text
		}
		return strings.Replace(text, password, strings.ReplaceAll(url.QueryEscape(expand(password)), "+", "%20"), 1)
	})
	expanded = expand(location)
	return expanded, failure
}
