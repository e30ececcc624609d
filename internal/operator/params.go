package operator

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/prometheus/common/model"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// maxBody bounds the body of a request. The longest key is a header's value.
const maxBody = 1 << 20

// params holds the parameters of all verbs. One that is missing or empty is zero.
type params struct {
	Target
	Period
	origin, size, ip, after, id string
	// amount and cost are text, because how to read them depends on a limit's unit.
	amount, cost string
	action       budget.Action
	top, count   int
	since        budget.Micros
	all, daily   bool
	// null holds the members of a body that are null.
	null []string
}

func (v Verb) read(r *http.Request) (*params, error) {
	p := new(params)
	given, err := url.ParseQuery(r.URL.RawQuery)
	switch {
	case err != nil:
		return nil, invalid("the query cannot be read: %v", err)
	case v.Method == http.MethodPost && len(given) > 0:
		return nil, invalid("%s takes a JSON body and no query, because Caddy logs admin URLs", v.Name)
	case v.Method == http.MethodPost:
		if given, p.null, err = v.members(r.Body); err != nil {
			return nil, err
		}
	}
	for name, values := range given {
		if !slices.Contains(v.Params, name) {
			return nil, invalid("%s does not take %q; it takes %s", v.Name, budget.Clip(name, 40), v.takes())
		}
		if len(values) > 1 {
			return nil, invalid("%s is given more than once", name)
		}
		if text := strings.TrimSpace(values[0]); text != "" {
			if err := p.set(name, text); err != nil {
				return nil, err
			}
		} else if name == "id" && !slices.Contains(p.null, name) {
			return nil, invalid("the id is empty (is a variable unset?); without one, a repeated grant would count twice")
		}
	}
	return p, nil
}

func (v Verb) takes() string { return cmp.Or(strings.Join(v.Params, ", "), "nothing") }

// members reads a JSON object of plain values as text. Its errors quote none of the body.
func (v Verb) members(body io.Reader) (values url.Values, null []string, err error) {
	data, err := io.ReadAll(io.LimitReader(body, maxBody+1))
	if err != nil {
		return nil, nil, invalid("the body cannot be read: %v", err)
	}
	if len(data) > maxBody {
		return nil, nil, &Error{http.StatusRequestEntityTooLarge, "the body is longer than 1 MiB"}
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return nil, nil, nil
	}
	var object map[string]jsontext.Value
	switch err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\uFEFF")), &object); {
	case errors.Is(err, jsontext.ErrDuplicateName):
		return nil, nil, invalid("the body gives a member more than once")
	case err != nil:
		return nil, nil, invalid("the body is not a JSON object in UTF-8; %s takes %s", v.Name, v.takes())
	}
	values = url.Values{}
	for name, value := range object {
		text := string(value)
		if value.Kind() == '"' || value.Kind() == 'n' {
			err = json.Unmarshal(value, &text)
		}
		if err != nil || value.Kind() == '{' || value.Kind() == '[' {
			return nil, nil, invalid("%q must be a string or a number", budget.Clip(name, 40))
		}
		if values.Set(name, text); value.Kind() == 'n' {
			null = append(null, name)
		}
	}
	return values, null, nil
}

func (p *params) set(name, text string) (err error) {
	switch name {
	case "top":
		p.top, err = parseCount(name, text)
	case "count":
		p.count, err = parseCount(name, text)
	case "since":
		p.since, err = parseSince(text, time.Now())
	case "all":
		p.all, err = parseSwitch(name, text)
	case "daily":
		p.daily, err = parseSwitch(name, text)
	case "action":
		p.action, err = parseAction(text)
	default:
		*map[string]*string{
			"budget": &p.Budget, "limit": &p.Limit, "key": &p.Key, "origin": &p.origin, "size": &p.size, "ip": &p.ip, "after": &p.after,
			"id": &p.id, "amount": &p.amount, "cost": &p.cost, "from": &p.From, "to": &p.To, "month": &p.Month,
		}[name] = text
	}
	return err
}

func parseCount(name, text string) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 || n > MaxPage {
		return 0, invalid("%s must be a whole number from 1 to %d", name, MaxPage)
	}
	return n, nil
}

func parseSwitch(name, text string) (bool, error) {
	on, err := strconv.ParseBool(text)
	if err != nil {
		return false, invalid("%s must be true or false", name)
	}
	return on, nil
}

var actions = []budget.Action{
	budget.ActionCharge, budget.ActionOutside, budget.ActionGap, budget.ActionGrant, budget.ActionSet, budget.ActionUnset,
	budget.ActionReset, budget.ActionPause, budget.ActionResume,
}

func parseAction(text string) (budget.Action, error) {
	action := budget.Action(strings.ToLower(text))
	if !slices.Contains(actions, action) {
		return "", invalid("there is no action %q; the actions are %s", budget.Clip(text, 40), strings.Trim(fmt.Sprint(actions), "[]"))
	}
	return action, nil
}

// parseAmount does not repeat the text, which is a secret key when arguments are swapped.
func parseAmount(text, unit string) (budget.Amount, error) {
	amount, err := budget.ParseAmountIn(text, unit)
	switch {
	case err == nil:
		return amount, nil
	case strings.EqualFold(unit, budget.UnitBytes):
		return 0, invalid("an amount or a cost in bytes must be a size like 200MB or 1GiB, and at most %s", budget.MaxAmount.In(unit))
	}
	return 0, invalid("an amount or a cost must be a number like 5 or 0.5: not negative, at most %s, with up to six decimal places", budget.MaxAmount)
}

var (
	// lostPlus finds the "+" of a time's offset, which a query string turns into a space.
	lostPlus = regexp.MustCompile(`(:\d\d(?:\.\d+)?) +\+?(\d\d:?\d\d)$`)
	layouts  = []string{
		time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly,
	}
)

// parseSince reads a time, a date, or a duration before now. Without an offset
// they are in UTC. Empty text is the beginning of the record.
func parseSince(text string, now time.Time) (budget.Micros, error) {
	if text == "" {
		return 0, nil
	}
	stamp := lostPlus.ReplaceAllString(strings.TrimSuffix(strings.ToUpper(text), " UTC"), "$1+$2")
	stamp = strings.Replace(stamp, " ", "T", 1)
	for _, layout := range layouts {
		if at, err := time.Parse(layout, stamp); err == nil {
			return max(budget.MicrosOf(at), 0), nil
		}
	}
	span := strings.TrimPrefix(strings.ToLower(strings.ReplaceAll(text, " ", "")), "-")
	ago, err := time.ParseDuration(span) // knows fractions
	if err != nil {
		var long model.Duration // knows days and weeks
		long, err = model.ParseDuration(span)
		ago = time.Duration(long)
	}
	if err != nil {
		return 0, invalid("since %q is not a time; write it like 2027-01-02T15:04:05Z, 2027-01-02, 90m or 7d", budget.Clip(text, 100))
	}
	return max(budget.MicrosOf(now.Add(-ago)), 0), nil
}
