package caddymodule

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddy-budget/caddy-budget/internal/issuer"
	"github.com/caddy-budget/caddy-budget/internal/license"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

func init() { caddy.RegisterModule(new(KeysHandler)) }

// KeysHandler issues short-lived signed keys, each good for some work on the
// caller's machine, and charges them to the limits of the caller's tier.
type KeysHandler struct {
	KeysConfig
	// Where the handler and the files that it names are configured, as
	// "file:line", for error messages.
	Sources map[string]string `json:"sources,omitempty"`

	issuer     *issuer.Issuer
	publicKeys []byte
	metrics    *keysMeter
	// base lends a call its ways to read a body, hold the ledger, log and answer.
	base *Handler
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
	if err == nil {
		h.issuer, err = issuer.New(config)
	}
	if err != nil {
		return fmt.Errorf("budget_keys %s: %w", h.Name, errorAt(h.Sources[keysDirective], err))
	}
	if h.Licenses == "" && len(h.Tiers) > 1 {
		ctx.Logger().Warn("without a licence file, only the anonymous tier is used", zap.String("budget", h.Name))
	}
	h.publicKeys = refusal.JSON(h.issuer.PublicKeys())

	b := h.issuer.Budget()
	b.Source = h.Sources[keysDirective]
	h.base = &Handler{Config: Config{Name: h.Name}, gate: &gate{Budget: b, form: refusal.Problem, maxBody: issuer.MaxRequestSize}}
	if h.base.app, err = appOf(ctx); err != nil {
		return err
	}
	if h.base.meter, err = h.base.app.register(b, h.KeysConfig); err != nil {
		return err
	}
	h.metrics, err = newKeysMeter(ctx.GetMetricsRegistry(), config)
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
			return config, errorAt(h.Sources[key.setting()], fmt.Errorf("%s: %w; caddy budget keygen makes a key", key.setting(), err))
		}
	}
	if h.Licenses != "" {
		config.Licenses, err = license.Open(h.Licenses, h.tierNames(), h.logLicenses)
	}
	return config, errorAt(h.Sources["licenses"], err)
}

func (h *KeysHandler) logLicenses(count int, err error) {
	fields := []zap.Field{zap.String("budget", h.Name), zap.String("file", h.Licenses), zap.Int("licenses", count)}
	if err != nil {
		log().Error("the licence file is broken, so its last good content stays in force", append(fields, zap.Error(err))...)
	} else {
		log().Info("the licence file was read again", fields...)
	}
}

// ServeHTTP implements caddyhttp.MiddlewareHandler. It answers every request.
func (h *KeysHandler) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	const methods = "GET, HEAD, POST, OPTIONS"
	c := &keysCall{keys: h, call: call{Handler: h.base, visit: new(visit), r: r, repl: r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)}}
	switch r.Method {
	case http.MethodPost:
		return c.issue(w)
	case http.MethodGet, http.MethodHead:
		return c.write(w, http.StatusOK, "application/json", h.publicKeys)
	case http.MethodOptions:
		return c.preflight(w, methods)
	}
	w.Header().Set("Allow", methods)
	return c.invalid(w, unreadable(http.StatusMethodNotAllowed, errors.New("a key is asked for with POST")))
}

var (
	_ caddy.Provisioner           = (*KeysHandler)(nil)
	_ caddyhttp.MiddlewareHandler = (*KeysHandler)(nil)
)
