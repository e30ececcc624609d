package caddymodule

import (
	"crypto/ed25519"
	"fmt"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/gateway"
	"github.com/caddy-budget/caddy-budget/internal/issuer"
	"github.com/caddy-budget/caddy-budget/internal/license"
	"github.com/caddy-budget/caddy-budget/internal/logs"
	"github.com/caddy-budget/caddy-budget/internal/meter"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

func init() { caddy.RegisterModule(new(KeysHandler)) }

// KeysHandler issues short-lived signed keys, each good for some work on the
// caller's machine, and charges them to the limits of the caller's tier.
type KeysHandler struct {
	KeysConfig
	// Where the handler and the files that it names are configured, as
	// "file:line", for error messages.
	Sources map[string]string `json:"sources,omitempty"`

	keys *gateway.Keys
}

// CaddyModule implements caddy.Module.
func (*KeysHandler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.budget_keys", New: func() caddy.Module { return new(KeysHandler) }}
}

// Provision implements caddy.Provisioner.
func (h *KeysHandler) Provision(ctx caddy.Context) error {
	if err := h.check(h.Sources); err != nil {
		return err
	}
	config, err := h.readFiles()
	var keys *issuer.Issuer
	if err == nil {
		keys, err = issuer.New(config)
	}
	if err != nil {
		return fmt.Errorf("budget_keys %s: %w", h.Name, policy.ErrorAt(h.Sources[keysDirective], err))
	}
	if h.Licenses == "" && len(h.Tiers) > 1 {
		ctx.Logger().Warn("without a licence file, only the anonymous tier is used", zap.String("budget", h.Name))
	}
	keys.Budget().Source = h.Sources[keysDirective]
	app, err := appOf(ctx)
	if err != nil {
		return err
	}
	account, err := app.register(keys.Budget(), nil, h.KeysConfig)
	if err != nil {
		return err
	}
	metrics, err := meter.NewKeys(ctx.GetMetricsRegistry(), config)
	h.keys = gateway.NewKeys(keys, account, metrics)
	return err
}

func (h *KeysHandler) readFiles() (config issuer.Config, err error) {
	config = issuer.Config{
		Name: h.Name, Anonymous: h.Anonymous, UpgradeURL: h.UpgradeURL, Shadow: h.Shadow,
		SigningKeys: map[uint8]ed25519.PrivateKey{},
	}
	for _, t := range h.Tiers {
		config.Tiers = append(config.Tiers, t.terms())
	}
	for _, key := range h.SigningKeys {
		if config.SigningKeys[key.Version], err = issuer.ReadSigningKey(key.File); err != nil {
			return config, policy.ErrorAt(h.Sources[key.setting()], fmt.Errorf("%s: %w; caddy budget keygen makes a key", key.setting(), err))
		}
	}
	if h.Licenses != "" {
		config.Licenses, err = license.Open(h.Licenses, h.tierNames(), h.logLicenses)
	}
	return config, policy.ErrorAt(h.Sources["licenses"], err)
}

func (h *KeysHandler) logLicenses(count int, err error) {
	fields := []zap.Field{zap.String("budget", h.Name), zap.String("file", h.Licenses), zap.Int("licenses", count)}
	if err != nil {
		logs.Logger().Error("the licence file is broken, so its last good content stays in force", append(fields, zap.Error(err))...)
	} else {
		logs.Logger().Info("the licence file was read again", fields...)
	}
}

// ServeHTTP implements caddyhttp.MiddlewareHandler. It answers every request.
func (h *KeysHandler) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	return h.keys.Serve(w, r)
}

var (
	_ caddy.Provisioner           = (*KeysHandler)(nil)
	_ caddyhttp.MiddlewareHandler = (*KeysHandler)(nil)
)
