package caddymodule

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/origin"
)

// rule is a limit, and how a request is read and answered for it.
type rule struct {
	*budget.Limit
	config *Limit

	by           []placeholder // one for each dimension; the zero value for origin, size and ip
	cost, settle factors
	inBZZ        bool
	match        caddyhttp.MatcherSets
	status       int
}

// factors is a product of numbers and placeholders.
type factors []placeholder

const unitBZZ = "BZZ"

func (g *gate) compileLimit(c *Config, l *Limit, loading bool) error {
	r := &rule{
		Limit: &budget.Limit{
			Budget: c.Name, Name: l.Name, Unit: l.Unit, MaxKeys: cmp.Or(l.MaxKeys, budget.DefaultMaxKeys),
			Reveal: l.Reveal, Shadow: l.Shadow || c.Shadow,
			Terms: budget.Terms{Cost: l.Cost, Settle: l.Settle, Match: len(l.MatchRaw) > 0, Refund: len(l.Refund) > 0},
		},
		config: l, status: cmp.Or(l.Status, c.Status, http.StatusTooManyRequests),
	}
	for _, step := range []struct {
		keyword string
		run     func(*gate) error
	}{
		{"limit", r.compileHead},
		{"by", r.compileBy},
		{"cost", r.compileCost},
		{"settle", r.compileSettle},
		{"for", func(g *gate) error { return r.compileFor(g, loading) }},
		{"match", r.inspectMatchers},
		{"refund", r.checkRefunds},
		{"message", func(g *gate) error { return g.inspectText(l.Message, inMessage) }},
		{"status", func(*gate) error { return checkStatus(l.Status) }},
		{"max_keys", r.checkMaxKeys},
		{"reveal", r.checkReveal},
	} {
		if err := step.run(g); err != nil {
			return errorAt(cmp.Or(l.lines[step.keyword], l.lines["limit"]), err)
		}
	}
	r.Priced = r.inBZZ || r.cost != nil || r.settle != nil
	g.rules, g.Limits = append(g.rules, r), append(g.Limits, r.Limit)
	return nil
}

func (r *rule) compileHead(g *gate) (err error) {
	if err := checkName("limit", r.Name); err != nil {
		return err
	}
	if g.Limit(r.Name) != nil {
		return errors.New("the budget has two limits of this name")
	}
	if r.config.Amount == nil {
		return errors.New("the amount is missing")
	}
	r.Amount = *r.config.Amount
	if r.Unit != "" && strings.ContainsAny(r.Unit[:1], "0123456789.,") {
		return fmt.Errorf("%q is not a unit; write the amount without spaces", r.Unit)
	}
	if r.inBZZ = strings.EqualFold(r.Unit, unitBZZ) || strings.EqualFold(r.Unit, "x"+unitBZZ); r.inBZZ {
		r.Unit = unitBZZ
	}
	if r.inBZZ && !g.api.Buys() {
		return fmt.Errorf("only api %s and api %s know a price in BZZ", swarm.Stamps, swarm.Bee)
	}
	r.Window, err = parseWindow(r.config.Per, g.zone)
	return err
}

func parseWindow(text string, zone *time.Location) (*budget.Window, error) {
	const shortest, longest = time.Millisecond, 3660 * 24 * time.Hour
	name := strings.ToLower(text)
	switch period := budget.Period(name); period {
	case budget.Day, budget.Week, budget.Month:
		return budget.CalendarWindow(period, zone), nil
	case budget.PerRequest:
		return budget.RequestWindow(), nil
	case "second", "minute", "hour":
		name = "1" + name[:1]
	}
	length, err := caddy.ParseDuration(name)
	switch {
	case err != nil || strings.HasSuffix(text, "M"): // "1M" may well mean a month
		return nil, fmt.Errorf("window %q is unknown; write request, second, minute, hour, day, week, month, or a duration such as 90m or 30d", text)
	case length < shortest || length > longest:
		return nil, fmt.Errorf("window %q must be from 1ms to 3660d", text)
	}
	return budget.RollingWindow(length), nil
}

func (r *rule) compileBy(g *gate) error {
	for _, text := range r.config.By {
		var p placeholder
		d := budget.Dimension(strings.ToLower(text))
		switch d {
		case budget.ByOrigin, "{budget.origin}":
			d = budget.ByOrigin
		case budget.BySize, "{budget.size}":
			if d = budget.BySize; len(g.Sizes) == 0 {
				return errors.New("the budget has no sizes; give it an api or a size line")
			}
		case budget.ByIP:
		default:
			var err error
			if p, err = g.placeholder(text, onRequest); err != nil {
				return fmt.Errorf("%w; by takes origin, size, ip and placeholders", err)
			}
			d = budget.Dimension(p.String())
		}
		if r.Keeps(d) {
			return fmt.Errorf("by has %s twice", text)
		}
		r.By, r.by = append(r.By, d), append(r.by, p)
	}
	return nil
}

func (g *gate) factors(texts []string, when phase) (factors, error) {
	var all factors
	for _, text := range texts {
		p := placeholder{literal: text}
		var err error
		if strings.HasPrefix(text, "{") {
			p, err = g.placeholder(text, when)
		} else if _, _, bad := budget.Product(text); bad != nil {
			err = fmt.Errorf("the factor %q %w; list numbers and placeholders, and they are multiplied", text, bad)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, p)
	}
	return all, nil
}

func (r *rule) compileCost(g *gate) (err error) {
	if r.inBZZ && len(r.config.Cost) > 0 {
		return errors.New("a limit in BZZ charges the request's price, so it takes no cost")
	}
	r.cost, err = g.factors(r.config.Cost, onRequest)
	return err
}

func (r *rule) perRequest() bool { return r.Window.Period() == budget.PerRequest }

var errNoCounter = errors.New("a limit per request has no counter, so this has no effect")

func (r *rule) compileSettle(g *gate) (err error) {
	if r.perRequest() && len(r.config.Settle) > 0 {
		return errNoCounter
	}
	r.settle, err = g.factors(r.config.Settle, onResponse)
	return err
}

func (r *rule) compileFor(g *gate, loading bool) error {
	list := newAmountList(r.Limit, g.Sizes)
	for _, line := range r.config.For {
		key, err := line.Key, error(nil)
		if strings.Contains(key, "{env.") || strings.Contains(key, "{file.") {
			if !loading {
				continue
			}
			key, err = caddy.NewReplacer().ReplaceOrErr(key, true, true)
		}
		var values []string
		if err == nil {
			values, err = g.ParseValues(r.Limit, key)
		}
		switch {
		case err != nil:
		case line.Amount == nil:
			err = errors.New("a for line has no amount")
		case r.Shared():
			err = errors.New("for has no effect without by")
		default:
			err = list.add(values, *line.Amount, false)
		}
		if err != nil {
			return errorAt(line.at, err)
		}
	}
	return nil
}

// inspectMatchers looks for our placeholders in the limit's matchers.
func (r *rule) inspectMatchers(g *gate) error {
	if len(r.config.MatchRaw) == 0 {
		return nil
	}
	text, err := json.Marshal(r.config.MatchRaw)
	if err != nil {
		return err
	}
	if bytes.Contains(text, []byte("{budget.size}")) {
		g.facts |= swarm.FactSize
	}
	return g.inspectText(string(text), onRequest)
}

func (r *rule) checkRefunds(*gate) error {
	if r.perRequest() && len(r.config.Refund) > 0 {
		return errNoCounter
	}
	if slices.ContainsFunc(r.config.Refund, func(rule Refund) bool { return !rule.Never && rule.Match == nil }) {
		return errors.New("refund needs response matchers, such as status or header, or the word never")
	}
	return nil
}

func (r *rule) checkMaxKeys(*gate) error {
	switch n := r.config.MaxKeys; {
	case n < 0:
		return errors.New("max_keys must be above 0")
	case n > 0 && r.Shared():
		return errors.New("max_keys has no effect without by")
	case n > 0 && r.perRequest():
		return errNoCounter
	}
	return nil
}

func (r *rule) checkReveal(*gate) error {
	if r.Reveal && !r.Hashed() {
		return errors.New("reveal has no effect, because the limit is not kept by ip or a placeholder")
	}
	return nil
}

// everFinite reports whether the limit binds any key at all.
func (r *rule) everFinite() bool {
	for _, amount := range r.For {
		if amount != budget.Unlimited {
			return true
		}
	}
	return r.Amount != budget.Unlimited
}

// amountList fills in the For lines of a limit, and lists the origins in them.
type amountList struct {
	limit *budget.Limit
	sizes []string // what a line without a size stands for
	seen  map[string]bool
	sized map[string]bool // the keys that a line with a size has set
}

func newAmountList(l *budget.Limit, sizes []string) *amountList {
	l.For = map[string]budget.Amount{}
	return &amountList{limit: l, sizes: sizes, seen: map[string]bool{}, sized: map[string]bool{}}
}

func (a *amountList) add(values []string, amount budget.Amount, allPorts bool) error {
	l := a.limit
	if err := a.claim(values); err != nil {
		return err
	}
	if i := slices.Index(l.By, budget.ByOrigin); i >= 0 && values[i] != origin.Unlisted {
		entry, err := origin.ParseEntry(values[i])
		if l.Origins.Add(entry); allPorts {
			l.Origins.AddAllPorts(entry)
			everyPort := slices.Clone(values)
			everyPort[i] += ":*"
			err = a.claim(everyPort)
		}
		if err != nil {
			return err
		}
	}
	i := slices.Index(l.By, budget.BySize)
	for _, key := range l.PlainKeys(values, a.sizes) {
		if sized := i >= 0 && values[i] != ""; sized || !a.sized[key] {
			l.For[key], a.sized[key] = amount, sized
		}
	}
	return nil
}

func (a *amountList) claim(values []string) error {
	line := fmt.Sprintf("%q", values)
	if !a.seen[line] {
		a.seen[line] = true
		return nil
	}
	if a.limit.Hashed() {
		return errors.New("two for lines name the same key")
	}
	return fmt.Errorf("%s is listed twice", strings.TrimSpace(strings.Join(values, " ")))
}
