package harness

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/big"
	"mime"
	"net/http"
	"strconv"
	"strings"
)

// order is a request's body. What it leaves out is zero or nil.
type order struct {
	sizeDepth            int
	depth, hours, amount *big.Int
}

func readOrder(r *http.Request) (o order, err error) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return o, err
	}
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != "application/json" {
		return o, errors.New("the body is not JSON")
	}
	var members map[string]json.RawMessage // in a map, keys keep their case and the last wins
	if json.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), &members) != nil || members == nil {
		return o, errors.New("the body is not an object")
	}
	if raw := members["size"]; raw != nil && string(raw) != "null" {
		var size string
		if json.Unmarshal(raw, &size) != nil || sizeDepths[size] == 0 {
			return o, errors.New("size is not small, medium or large")
		}
		o.sizeDepth = sizeDepths[size]
	}
	for name, target := range map[string]**big.Int{"depth": &o.depth, "duration_hours": &o.hours, "amount": &o.amount} {
		if raw := members[name]; raw != nil && string(raw) != "null" {
			if *target = looseInteger(raw); *target == nil {
				return o, fmt.Errorf("%s is not an integer", name)
			}
		}
	}
	return o, nil
}

// looseInteger coerces a JSON value as pydantic does, or returns nil.
func looseInteger(raw json.RawMessage) *big.Int {
	text := string(raw)
	if json.Unmarshal(raw, &text) == nil {
		text = strings.TrimSuffix(strings.ReplaceAll(strings.TrimSpace(text), "_", ""), ".0")
	} else if text == "true" {
		text = "1"
	} else if f, err := strconv.ParseFloat(text, 64); err == nil && strings.ContainsAny(text, ".eE") {
		text = strconv.FormatFloat(f, 'f', -1, 64)
	}
	n, _ := new(big.Int).SetString(text, 10)
	return n
}
