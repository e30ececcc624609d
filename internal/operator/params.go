package operator

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// maxBody bounds the body of a request. The longest key is a header's value.
const maxBody = 1 << 20

// params holds the parameters of all verbs. One that is missing or empty is zero.
type params struct {
	Target
	origin, size, ip, after string
	top, count              int
	amount, cost            budget.Amount
	since                   budget.Micros
	all                     bool
}

func (v Verb) read(r *http.Request) (*params, error) {
	given, err := url.ParseQuery(r.URL.RawQuery)
	switch {
	case err != nil:
		return nil, invalid("the query cannot be read: %v", err)
	case v.Method == http.MethodPost && len(given) > 0:
		return nil, invalid("%s takes a JSON body and no query, because Caddy logs admin URLs", v.Name)
	case v.Method == http.MethodPost:
		if given, err = v.members(r.Body); err != nil {
			return nil, err
		}
	}
	p := new(params)
	for name, values := range given {
		if !slices.Contains(v.Params, name) {
			return nil, invalid("%s does not take %q; it takes %s", v.Name, budget.Clip(name, 40), strings.Join(v.Params, ", "))
		}
		if len(values) > 1 {
			return nil, invalid("%s is given more than once", name)
		}
		if text := strings.TrimSpace(values[0]); text != "" {
			if err := p.set(name, text); err != nil {
				return nil, err
			}
		}
	}
	return p, nil
}

// members reads a JSON object of plain values as text. Its errors quote none of the body.
func (v Verb) members(body io.Reader) (url.Values, error) {
	data, err := io.ReadAll(io.LimitReader(body, maxBody+1))
	if err != nil {
		return nil, invalid("the body cannot be read: %v", err)
	}
	if len(data) > maxBody {
		return nil, &Error{http.StatusRequestEntityTooLarge, "the body is longer than 1 MiB"}
	}
	var object map[string]jsontext.Value
	switch err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\uFEFF")), &object); {
	case errors.Is(err, jsontext.ErrDuplicateName):
		return nil, invalid("the body gives a member more than once")
	case err != nil:
		return nil, invalid("the body is not a JSON object in UTF-8; %s takes the members %s", v.Name, strings.Join(v.Params, ", "))
	}
	values := url.Values{}
	for name, value := range object {
		text := string(value)
		if value.Kind() == '"' || value.Kind() == 'n' {
			err = json.Unmarshal(value, &text)
		}
		if err != nil || value.Kind() == '{' || value.Kind() == '[' {
			return nil, invalid("%q must be a string or a number", budget.Clip(name, 40))
		}
		values.Set(name, text)
	}
	return values, nil
}

func (p *params) set(name, text string) (err error) {
	switch name {
	case "top":
		p.top, err = parseCount(name, text)
	case "count":
		p.count, err = parseCount(name, text)
	case "amount":
		p.amount, err = parseFigure(text)
	case "cost":
		p.cost, err = parseFigure(text)
	case "since":
		p.since, err = parseSince(text, time.Now())
	case "all":
		if p.all, err = strconv.ParseBool(text); err != nil {
			err = invalid("all must be true or false")
		}
	default:
		*map[string]*string{
			"budget": &p.Budget, "limit": &p.Limit, "key": &p.Key, "origin": &p.origin, "size": &p.size, "ip": &p.ip, "after": &p.after,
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

// parseFigure does not repeat the text, which is a secret key when arguments are swapped.
func parseFigure(text string) (budget.Amount, error) {
	amount, err := budget.ParseAmount(text)
	if err != nil || amount == budget.Unlimited {
		return 0, invalid("an amount or a cost must be a number like 5 or 0.5: not negative, at most %s, with up to six decimal places", budget.MaxAmount)
	}
	return amount, nil
}
