package issuer

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/budgetkey"
	"github.com/caddy-budget/caddy-budget/internal/budget"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// MaxRequestSize is more than the largest valid request takes, in bytes.
const MaxRequestSize = 16 << 10

// ParseRequest reads the body of a request for a key, in the spellings that
// other languages' encoders produce: 20.0 or "20" for a count, a number for a
// version, null for what is left out.
func ParseRequest(body []byte) (r budgetkey.Request, err error) {
	var wrong error
	text := func(name []byte, value strictjson.Value) string {
		if !value.Null() && !value.Quoted() && strings.ContainsRune("{[tf", rune(value[0])) {
			wrong = fmt.Errorf("%s must be a string", name)
		}
		return value.Text()
	}
	err = strictjson.ParseObject(body, func(name []byte, value strictjson.Value) {
		switch string(name) {
		case "device_hash":
			r.DeviceHash = strings.TrimSpace(text(name, value))
		case "license_hash":
			r.LicenseHash = strings.TrimSpace(text(name, value))
		case "version":
			r.Version = text(name, value)
		case "nonce":
			r.Nonce = text(name, value)
		case "requested_combos":
			r.RequestedCombos = count(value)
		case "key_versions":
			if !value.Null() && value[0] != '[' {
				wrong = errors.New("key_versions must be a list")
			}
			value.Each(func(_ []byte, version strictjson.Value) {
				r.KeyVersions = append(r.KeyVersions, int(min(count(version), 256)))
			})
		default:
			// Ignoring it would put a paying user on the free tier without a word.
			if folded := bytes.ReplaceAll(bytes.ToLower(name), []byte("_"), nil); string(folded) == "licensehash" || string(folded) == "licencehash" {
				wrong = fmt.Errorf("the key %q must be spelled license_hash", name)
			}
		}
	})
	return r, cmp.Or(err, wrong, r.Validate())
}

// count returns -1 for what is not a whole number. Past the largest amount it
// stops growing, since only an unlimited key covers it either way.
func count(value strictjson.Value) int64 {
	text := value.Text()
	if n, err := strconv.ParseUint(text, 10, 32); err == nil {
		return int64(n)
	}
	amount, _, err := budget.Product(text)
	switch {
	case amount == budget.TooMuch:
		return budget.MaxAmount.Whole() + 1
	case err != nil || amount%budget.One != 0:
		return -1
	}
	return amount.Whole()
}
