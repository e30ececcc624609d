package issuer

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// MaxRequestSize is far more than the largest valid request takes, in bytes.
const MaxRequestSize = 16 << 10

// wireRequest is a budgetkey.Request in the spellings that other languages'
// encoders produce: 20.0 or "20" for a count, and a number for a version.
type wireRequest struct {
	budgetkey.Request
	Version         label   `json:"version"`
	RequestedCombos count   `json:"requested_combos"`
	KeyVersions     []count `json:"key_versions"`
}

var errWrongType = errors.New("wrong type")

type label string

func (l *label) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	token, err := d.ReadToken()
	switch {
	case err != nil || token.Kind() == 'n':
		return err
	case token.Kind() != '"' && token.Kind() != '0':
		return errWrongType
	}
	*l = label(token.String())
	return nil
}

// count is a whole number that is not negative. Past the largest amount it
// stops growing, since only an unlimited key covers it either way.
type count int64

func (c *count) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	var text label
	if err := text.UnmarshalJSONFrom(d); err != nil {
		return err
	}
	if n, err := strconv.ParseUint(string(text), 10, 32); err == nil {
		*c = count(n)
		return nil
	}
	amount, _, err := budget.Product(string(text))
	switch {
	case amount == budget.TooMuch:
		*c = count(budget.MaxAmount.Whole() + 1)
	case err != nil || amount%budget.One != 0:
		return errWrongType
	default:
		*c = count(amount.Whole())
	}
	return nil
}

var memberForms = map[string]string{
	"device_hash":      "a string",
	"license_hash":     "a string",
	"version":          "a string",
	"nonce":            "a string",
	"requested_combos": "a whole number of 1 or more",
	"key_versions":     "a list of numbers from 0 to 255",
}

// ParseRequest reads the body of a request for a key. Its error completes the
// sentence "The request cannot be read:", and repeats nothing of the body.
func ParseRequest(body []byte) (budgetkey.Request, error) {
	var wire wireRequest
	if err := json.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), &wire); err != nil {
		return budgetkey.Request{}, explain(err)
	}
	r := wire.Request
	r.Version, r.RequestedCombos = string(wire.Version), int64(wire.RequestedCombos)
	r.LicenseHash = strings.TrimSpace(r.LicenseHash)
	for _, version := range wire.KeyVersions {
		r.KeyVersions = append(r.KeyVersions, int(min(version, 256)))
	}
	return r, r.Validate()
}

func explain(err error) error {
	if errors.Is(err, jsontext.ErrDuplicateName) {
		return errors.New("a member appears twice")
	}
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("the body is not valid JSON in UTF-8, at byte %d", syntax.ByteOffset)
	}
	if meaning, ok := errors.AsType[*json.SemanticError](err); ok {
		for member := range meaning.JSONPointer.Tokens() {
			if form, known := memberForms[member]; known {
				return fmt.Errorf("%s must be %s", member, form)
			}
		}
	}
	return errors.New("the body must be a JSON object")
}
