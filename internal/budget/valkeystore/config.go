package valkeystore

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/valkey-io/valkey-go"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// DefaultPrefix starts the name of every key unless the URL gives another.
const DefaultPrefix = "caddy-budget"

// parameters lists what the query of a URL may hold.
var parameters = []string{"addr", "master_set", "sentinel_username", "sentinel_password", "prefix", "ca_file", "require_aof", "import"}

// Config says where a ledger is, and how to reach it.
type Config struct {
	// Import is the path of a bbolt ledger whose use is to be taken over, or empty.
	Import string

	client     valkey.ClientOption
	prefix     string
	requireAOF bool
}

// ParseURL reads a redis:// or rediss:// URL. Its errors never quote the URL,
// which may hold a password.
func ParseURL(text string) (Config, error) {
	const example = "redis://:{env.VALKEY_PASSWORD}@10.0.0.5:6379"
	if text = strings.TrimSpace(text); text == "" {
		return Config{}, errors.New("the URL is empty (is an environment variable unset?)")
	}
	u, err := url.Parse(text)
	var query url.Values
	if err == nil {
		query, err = url.ParseQuery(u.RawQuery)
	}
	switch {
	case err != nil || u.Fragment != "" || strings.Contains(u.Path, "@"):
		return Config{}, errors.New("the URL is malformed; write it like " + example + ", or percent-encode its password")
	case !slices.Contains([]string{"redis", "rediss", "valkey", "valkeys"}, u.Scheme):
		return Config{}, errors.New("the URL must start with redis://, or with rediss:// for TLS, like " + example)
	case u.Hostname() == "":
		return Config{}, errors.New("the URL has no host; write it like " + example)
	}
	if password, given := u.User.Password(); u.User != nil && password == "" && (given || u.User.Username() == "") {
		return Config{}, errors.New("the password in the URL is empty (is an environment variable unset?)")
	} else if u.User != nil && !given {
		return Config{}, errors.New("the URL has a user but no password; a password comes after a colon, like " + example)
	}
	for name, values := range query {
		switch {
		case !slices.Contains(parameters, name) && strings.Contains(u.RawQuery, "@"):
			return Config{}, errors.New("the URL is malformed; percent-encode its password")
		case !slices.Contains(parameters, name):
			return Config{}, fmt.Errorf("the URL has the unknown parameter %q; the parameters are %s", name, strings.Join(parameters, ", "))
		case len(values) > 1 && name != "addr":
			return Config{}, fmt.Errorf("the URL gives %s more than once", name)
		case slices.Contains(values, ""):
			return Config{}, fmt.Errorf("%s in the URL is empty (is an environment variable unset?)", name)
		}
	}
	c := Config{Import: query.Get("import"), prefix: DefaultPrefix, requireAOF: true}
	if c.client, err = valkey.ParseURL(text); err != nil || c.client.SelectDB < 0 {
		return Config{}, errors.New("the path of the URL must be the number of a database, or empty")
	}
	return c, c.apply(query)
}

func (c *Config) apply(query url.Values) (err error) {
	if query.Has("prefix") {
		if c.prefix = strings.TrimSuffix(query.Get("prefix"), ":"); strings.ContainsAny(c.prefix, "{}") {
			return errors.New("prefix may not hold { or }, which would put every budget on one node of a cluster")
		}
	}
	if query.Has("require_aof") {
		if c.requireAOF, err = strconv.ParseBool(query.Get("require_aof")); err != nil {
			return errors.New("require_aof must be true or false")
		}
	}
	o := &c.client
	if query.Has("ca_file") {
		if o.TLSConfig == nil {
			return errors.New("ca_file has no effect without TLS; start the URL with rediss://")
		}
		pem, err := os.ReadFile(query.Get("ca_file"))
		if err != nil {
			return fmt.Errorf("ca_file: %w", err)
		}
		if o.TLSConfig.RootCAs = x509.NewCertPool(); !o.TLSConfig.RootCAs.AppendCertsFromPEM(pem) {
			return fmt.Errorf("ca_file %s holds no PEM certificate", query.Get("ca_file"))
		}
	}
	if o.TLSConfig != nil && (query.Has("addr") || query.Has("master_set")) {
		o.TLSConfig.ServerName = "" // each server is then verified under its own address
	}
	if !query.Has("master_set") && (query.Has("sentinel_username") || query.Has("sentinel_password")) {
		return errors.New("sentinel_username and sentinel_password have no effect without master_set")
	}

	// A lane has one message under way, and repeats it itself.
	o.DisableRetry, o.DisableCache, o.PipelineMultiplex = true, true, -1
	o.Dialer.Timeout, o.ConnWriteTimeout = budget.Patience, attemptTimeout
	o.ClusterOption.ShardsRefreshInterval = 5 * time.Second
	s := &o.Sentinel
	s.Dialer, s.TLSConfig, s.TopologyRefreshInterval = o.Dialer, o.TLSConfig, 2*time.Second
	s.Username, s.Password = query.Get("sentinel_username"), query.Get("sentinel_password")
	return nil
}

// String returns the addresses of the servers, without any secret.
func (c Config) String() string { return strings.Join(c.client.InitAddress, ", ") }

// Passwords returns the secrets that the URL holds.
func (c Config) Passwords() []string {
	return slices.DeleteFunc([]string{c.client.Password, c.client.Sentinel.Password}, func(s string) bool { return s == "" })
}
