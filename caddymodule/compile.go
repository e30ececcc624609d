package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// Defaults.
const (
	defaultMaxBody = 1 << 20
	defaultTimeout = 15 * time.Minute
	// defaultPurchases is the hourly ceiling where each request is a purchase.
	defaultPurchases = 10 * budget.One
	// sdkPatience is the longest Retry-After for a client that sleeps for all of it.
	sdkPatience = time.Minute
)

// gate is a Config that has been checked, in the form that requests use.
type gate struct {
	*budget.Budget
	rules []*rule // one for each limit

	api    swarm.API // empty for a general budget
	router swarm.Router
	node   *swarm.Node
	size   *placeholder // nil unless a size line reads it

	// facts is what Bee must tell before it is known which limits apply, and their amounts.
	facts swarm.Fact

	zone          *time.Location
	form          refusal.Envelope
	wording       refusal.Wording
	alternative   *refusal.Alternative
	maxRetryAfter time.Duration // negative for any
	maxBody       int64
	timeout       time.Duration
	statusPath    string
	recent        recentAnswers
}

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)

func checkName(what, name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%q cannot be the name of a %s; use up to 64 letters, digits, dots, hyphens and underscores", name, what)
	}
	return nil
}

// compile checks a config. Unless the config is being loaded by the process that
// will run it, it leaves out what depends on that process's environment.
func compile(c *Config, source string, loading bool) (*gate, error) {
	g := &gate{
		Budget:  &budget.Budget{Name: c.Name, Source: source, API: c.API, Watch: c.Watch, Shadow: c.Shadow},
		maxBody: cmp.Or(c.MaxBody, defaultMaxBody), timeout: cmp.Or(time.Duration(c.Timeout), defaultTimeout),
		maxRetryAfter: -1, form: refusal.Problem,
	}
	for _, step := range []struct {
		keyword string
		run     func(*Config) error
	}{
		{"", checkBasics},
		{"api", g.compileAPI},
		{"size", g.compileSize},
		{"timezone", g.compileZone},
		{"status", func(c *Config) error { return checkStatus(c.Status) }},
		{"status_path", g.compileStatusPath},
		{"alternative", g.compileAlternative},
		{"watch", g.checkWatch},
		{"", func(c *Config) error { return g.compileLimits(c, loading) }},
	} {
		if err := step.run(c); err != nil {
			return nil, fmt.Errorf("budget %s: %w", c.Name, errorAt(cmp.Or(c.lines[step.keyword], source), err))
		}
	}
	if c.MaxRetryAfter != nil {
		g.maxRetryAfter = time.Duration(*c.MaxRetryAfter)
	}
	return g, nil
}

func checkBasics(c *Config) error {
	if c.MaxBody < 0 || c.Timeout < 0 {
		return errors.New("max_body and timeout must be above 0")
	}
	return checkName("budget", c.Name)
}

func checkStatus(status int) error {
	if status != 0 && (status < 400 || status > 599) {
		return fmt.Errorf("status %d is not that of a refusal; use one from 400 to 599", status)
	}
	return nil
}

func (g *gate) compileStatusPath(c *Config) error {
	if c.StatusPath == "" {
		return nil
	}
	if c.StatusPath[0] != '/' || strings.ContainsAny(c.StatusPath, "*?#{%") {
		return fmt.Errorf("status_path %q must be one plain path that starts with /", c.StatusPath)
	}
	g.statusPath = path.Clean(c.StatusPath)
	return nil
}

func (g *gate) compileAPI(c *Config) (err error) {
	switch g.api = swarm.API(c.API); g.api {
	case "":
	case swarm.Pool, swarm.Stamps:
		g.form, g.maxRetryAfter, g.wording = swarm.PoolEnvelope, sdkPatience, g.api.Wording()
	case swarm.Bee:
		g.form, g.wording = swarm.BeeEnvelope, g.api.Wording()
	default:
		return fmt.Errorf("api %q is unknown; the apis are %s, %s and %s", c.API, swarm.Pool, swarm.Stamps, swarm.Bee)
	}
	switch {
	case g.api.Buys() && c.Bee == "":
		return fmt.Errorf("api %s needs the address of Bee (is an environment variable unset?); write: api %s 127.0.0.1:1633", c.API, c.API)
	case g.api.Buys():
		g.node, err = swarm.NewNode(c.Bee)
	case c.Bee != "":
		return fmt.Errorf("only api %s and api %s take the address of Bee", swarm.Stamps, swarm.Bee)
	}
	if g.api != "" {
		g.router, g.Sizes = g.api.Router(), swarm.Sizes
	}
	return err
}

func (g *gate) compileSize(c *Config) error {
	if c.Size == nil {
		return nil
	}
	if g.api != "" {
		return fmt.Errorf("api %s knows the size of a request, so size has no effect", g.api)
	}
	if len(c.Size.Names) == 0 {
		return errors.New("size needs the names of the sizes")
	}
	for i, name := range c.Size.Names {
		if name == "" || strings.Contains(name, "|") || slices.Contains(c.Size.Names[:i], name) {
			return fmt.Errorf("size %q is empty, has a | in it, or is named twice", name)
		}
	}
	p, err := g.placeholder(c.Size.From, onRequest)
	g.size, g.Sizes = &p, c.Size.Names
	return err
}

func (g *gate) compileZone(c *Config) (err error) {
	name := c.Timezone
	if strings.EqualFold(name, "UTC") {
		name = "UTC"
	}
	if g.zone, err = time.LoadLocation(name); err != nil || name == "Local" {
		return fmt.Errorf("timezone %q is unknown; use an IANA name with its capitals, such as Europe/Berlin", name)
	}
	return nil
}

func (g *gate) compileAlternative(c *Config) error {
	var a refusal.Alternative
	if g.api == swarm.Pool {
		a = swarm.StampPurchase
	}
	if set := c.Alternative; set != nil {
		given := set.Endpoint+set.Payment+set.Note != ""
		switch {
		case set.Off && given:
			return errors.New("the alternative is off, so its settings have no effect")
		case set.Off:
			return nil
		case !given && g.api != swarm.Pool:
			return errors.New("the alternative needs an endpoint, a payment or a note")
		case swarm.Pool.Router().Route(http.MethodPost, set.Endpoint).Op.Spends():
			return errors.New("the alternative cannot be the pool itself, whose stamps are not for sale")
		}
		a = refusal.Alternative{Endpoint: cmp.Or(set.Endpoint, a.Endpoint), Payment: set.Payment, Note: cmp.Or(set.Note, a.Note)}
	}
	if a != (refusal.Alternative{}) {
		g.alternative = &a
	}
	return nil
}

func (g *gate) checkWatch(c *Config) error {
	if len(c.Watch) > 0 && g.api != swarm.Pool && g.alternative == nil {
		return fmt.Errorf("watch has no effect without api %s or an alternative", swarm.Pool)
	}
	return nil
}

// compileLimits turns the shorthands into limits, and compiles all alike.
func (g *gate) compileLimits(c *Config, loading bool) error {
	written := func(name string) bool {
		return slices.ContainsFunc(c.Limits, func(l *Limit) bool { return l != nil && l.Name == name })
	}
	var limits []*Limit
	if len(c.Allowances) > 0 || g.api != "" && !written(budget.Allowance) {
		l := &Limit{Name: budget.Allowance, Amount: new(budget.Unlimited), Per: "day", By: []string{"origin"}}
		if g.ListsAllowances = len(c.Allowances) > 0; g.ListsAllowances {
			*l.Amount = 0
		}
		if len(g.Sizes) > 0 {
			l.By = append(l.By, "size")
		}
		limits = append(limits, l)
	}
	if c.Ceiling != nil || g.api != "" && !written(budget.Ceiling) {
		ceiling := cmp.Or(c.Ceiling, &Ceiling{Amount: new(budget.Unlimited)})
		if c.Ceiling == nil && g.api.Buys() {
			*ceiling.Amount = defaultPurchases
		}
		if strings.EqualFold(ceiling.Per, string(budget.PerRequest)) {
			return errorAt(c.lines["ceiling"], errors.New("a ceiling counts requests, so it cannot be per request"))
		}
		limits = append(limits, &Limit{
			Name: budget.Ceiling, Amount: ceiling.Amount, Per: cmp.Or(ceiling.Per, "hour"), lines: lines{"limit": c.lines["ceiling"]},
		})
	}
	if limits = append(limits, c.Limits...); len(limits) == 0 {
		return errors.New("it limits nothing; give it an api, an allowance, a ceiling or a limit")
	}
	for _, l := range limits {
		if l == nil {
			return errors.New("a limit is null")
		}
		if err := g.compileLimit(c, l, loading); err != nil {
			return fmt.Errorf("limit %s: %w", l.Name, err)
		}
	}
	if err := g.listAllowances(c.Allowances); err != nil {
		return err
	}
	for _, r := range g.rules {
		g.Origins.Merge(r.Origins)
		if r.Keeps(budget.BySize) && r.everFinite() {
			g.facts |= swarm.FactSize
		}
	}
	return nil
}

// listAllowances makes each allowance a For line of the allowance limit.
func (g *gate) listAllowances(allowances []Allowance) error {
	if len(allowances) == 0 {
		return nil
	}
	l := g.Limit(budget.Allowance)
	list := newAmountList(l, slices.DeleteFunc(slices.Clone(g.Sizes), func(size string) bool { return g.api != "" && size == swarm.Oversize }))
	statesUnlisted := false
	for _, a := range allowances {
		if a.Amount == nil {
			return fmt.Errorf("the allowance of %s has no amount", a.Origin)
		}
		if strings.TrimSpace(a.Origin) == "" || strings.Contains(a.Origin, "|") {
			return errorAt(a.at, fmt.Errorf("%q is not an origin; write it like https://app.example, or unlisted", a.Origin))
		}
		values, err := g.ParseValues(l, a.Origin)
		if err != nil {
			return errorAt(a.at, err)
		}
		statesUnlisted = statesUnlisted || values[0] == origin.Unlisted
		if len(a.Sizes) == 0 {
			err = list.add(values, *a.Amount, a.AllPorts)
		}
		for _, name := range a.Sizes {
			size, unknown := g.ParseSize(strings.Trim(name, ","))
			if err = unknown; err == nil {
				err = list.add([]string{values[0], size}, *a.Amount, a.AllPorts)
			}
			if err != nil {
				break
			}
		}
		if err != nil {
			return errorAt(a.at, err)
		}
	}
	if !statesUnlisted {
		return errorAt(allowances[0].at, errors.New(
			"origins are listed, but not what all other callers share; add a line such as: allowance unlisted 0"))
	}
	return nil
}
