package policy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/pick"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Defaults.
const (
	DefaultMaxBody = 1 << 20
	defaultTimeout = 15 * time.Minute
)

// Setting is all that a config is compiled in.
type Setting struct {
	Server Server
	Kinds  []api.Kind
	// Source is where the budget is, as "file:line", if that is known.
	Source string
	// Match is the budget's own matcher, if it has one.
	Match MatcherSets
	// Loader is nil while the config is only being translated, perhaps on another machine.
	Loader Loader
}

// Loader does what only the process that will run a config can.
type Loader interface {
	// Expand replaces {env.*} and {file.*}.
	Expand(text string) (string, error)
	// LoadMatchers returns a test for each of the sets.
	LoadMatchers(MatcherSets) ([]MatchFunc, error)
}

// compiler fills in a Policy.
type compiler struct {
	*Policy
	Setting
	config *Config
}

// step checks one setting. Its errors are placed at that setting's line.
type step struct {
	keyword string
	run     func() error
}

func runSteps(lines Lines, elsewhere string, steps ...step) error {
	for _, s := range steps {
		if err := s.run(); err != nil {
			return ErrorAt(cmp.Or(lines[s.keyword], elsewhere), err)
		}
	}
	return nil
}

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)

// CheckName checks the name of a budget, a limit or the like.
func CheckName(what, name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%q cannot be the name of a %s; use up to 64 letters, digits, dots, hyphens and underscores", name, what)
	}
	return nil
}

// Compile checks a config. Its errors name the place and the fix.
func Compile(config *Config, in Setting) (*Policy, error) {
	p := &Policy{
		Budget:  &budget.Budget{Name: config.Name, Source: in.Source, API: config.API, Watch: config.Watch, Shadow: config.Shadow},
		Profile: &api.Profile{Envelope: refusal.Problem}, server: in.Server,
	}
	c := &compiler{Policy: p, Setting: in, config: config}
	if err := runSteps(config.Lines, in.Source,
		step{"", func() error { return CheckName("budget", config.Name) }},
		step{"api", c.compileAPI},
		step{"", c.compileBounds},
		step{"size", c.compileSize},
		step{"timezone", c.compileZone},
		step{"status", func() error { return checkStatus(config.Status) }},
		step{"status_path", c.compileStatusPath},
		step{"alternative", c.compileAlternative},
		step{"watch", c.checkWatch},
		step{"", func() (err error) { p.Match, err = c.matcher(in.Match); return err }},
		step{"", c.compileLimits},
	); err != nil {
		return nil, fmt.Errorf("budget %s: %w", config.Name, err)
	}
	p.listSenders()
	p.pickPaths = pick.NewPaths(p.picks...)
	return p, nil
}

func (c *compiler) compileBounds() error {
	if c.config.MaxBody < 0 || c.config.Timeout < 0 {
		return errors.New("max_body and timeout must be above 0")
	}
	c.MaxBody = cmp.Or(c.config.MaxBody, c.Profile.MaxBody, DefaultMaxBody)
	c.Timeout = cmp.Or(time.Duration(c.config.Timeout), defaultTimeout)
	if c.MaxRetryAfter = cmp.Or(c.Profile.MaxRetryAfter, -1); c.config.MaxRetryAfter != nil {
		c.MaxRetryAfter = time.Duration(*c.config.MaxRetryAfter)
	}
	return nil
}

func checkStatus(status int) error {
	if status != 0 && (status < 400 || status > 599) {
		return fmt.Errorf("status %d is not that of a refusal; use one from 400 to 599", status)
	}
	return nil
}

func (c *compiler) compileStatusPath() error {
	given := c.config.StatusPath
	if given == "" {
		return nil
	}
	if given[0] != '/' || strings.ContainsAny(given, "*?#{%") {
		return fmt.Errorf("status_path %q must be one plain path that starts with /", given)
	}
	c.StatusPath = path.Clean(given)
	return nil
}

// FindKind returns the API of that name.
func FindKind(kinds []api.Kind, name string) (api.Kind, error) {
	var names []string
	for _, kind := range kinds {
		if kind.Name == name {
			return kind, nil
		}
		names = append(names, kind.Name)
	}
	return api.Kind{}, fmt.Errorf("api %q is unknown; the apis are %s", name, strings.Join(names, ", "))
}

func (c *compiler) compileAPI() error {
	config := c.config
	if config.API == "" {
		if config.Address != "" || config.Options != nil {
			return errors.New("an address or options have no effect without an api")
		}
		return nil
	}
	kind, err := FindKind(c.Kinds, config.API)
	setup := api.Setup{Budget: config.Name, Address: config.Address, Adapting: c.Loader == nil}
	switch {
	case err != nil:
		return err
	case kind.AddressOf != "" && config.Address == "":
		return fmt.Errorf("api %s needs the address of %s (is an environment variable unset?); write: api %[1]s <host:port>", kind.Name, kind.AddressOf)
	case kind.AddressOf == "" && config.Address != "":
		return fmt.Errorf("api %s takes no address", kind.Name)
	case kind.Options == nil && config.Options != nil:
		return fmt.Errorf("api %s has no options", kind.Name)
	case kind.Options != nil:
		setup.Options = kind.Options()
	}
	if config.Options != nil {
		decoder := json.NewDecoder(bytes.NewReader(config.Options))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(setup.Options); err != nil {
			return fmt.Errorf("the options of api %s: %w", kind.Name, err)
		}
	}
	if c.Upstream, err = kind.New(setup); err != nil {
		return err
	}
	c.Profile = c.Upstream.Profile()
	c.Sizes = c.Profile.Sizes
	return nil
}

func (c *compiler) compileSize() error {
	size := c.config.Size
	switch {
	case size == nil:
		return nil
	case len(c.Profile.Sizes) > 0:
		return fmt.Errorf("api %s knows the size of a request, so size has no effect", c.API)
	case len(size.Names) == 0:
		return errors.New("size needs the names of the sizes")
	}
	for i, name := range size.Names {
		if name == "" || strings.Contains(name, "|") || slices.Contains(size.Names[:i], name) {
			return fmt.Errorf("size %q is empty, has a | in it, or is named twice", name)
		}
	}
	p, err := c.placeholder(size.From, onRequest)
	if p.name == SizePlaceholder {
		err = fmt.Errorf("size cannot be read from %s, which it sets", p)
	}
	c.size, c.Sizes, c.Costs = &p, size.Names, append(c.Costs, p.name)
	return err
}

func (c *compiler) compileZone() (err error) {
	name := c.config.Timezone
	if strings.EqualFold(name, "UTC") {
		name = "UTC"
	}
	if c.Zone, err = time.LoadLocation(name); err != nil || name == "Local" {
		return fmt.Errorf("timezone %q is unknown; use an IANA name with its capitals, such as Europe/Berlin", name)
	}
	return nil
}

func (c *compiler) compileAlternative() error {
	set, usual := c.config.Alternative, c.Profile.Alternative
	if set == nil {
		c.Alternative = usual
		return nil
	}
	given := set.Endpoint+set.Payment+set.Note != ""
	switch {
	case set.Off && given:
		return errors.New("the alternative is off, so its settings have no effect")
	case set.Off:
		return nil
	case !given && usual == nil:
		return errors.New("the alternative needs an endpoint, a payment or a note")
	}
	usual = cmp.Or(usual, new(refusal.Alternative))
	c.Alternative = &refusal.Alternative{
		Endpoint: cmp.Or(set.Endpoint, usual.Endpoint), Payment: cmp.Or(set.Payment, usual.Payment), Note: cmp.Or(set.Note, usual.Note),
	}
	if checker, ok := c.Upstream.(api.AlternativeChecker); ok {
		return checker.CheckAlternative(c.Alternative)
	}
	return nil
}

func (c *compiler) checkWatch() error {
	if len(c.Watch) > 0 && c.Profile.Alternative == nil && c.Alternative == nil {
		return errors.New("watch has no effect without an alternative, or an api that has one")
	}
	return nil
}
