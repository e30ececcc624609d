package caddymodule

import (
	"net/http"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/budget"
)

func TestKeepOrGiveBack(t *testing.T) {
	answered := func(status int) result { return result{sent: true, status: status} }
	receipt := Refund{Match: &caddyhttp.ResponseMatcher{Headers: http.Header{"Receipt": {"*"}}}}
	keep404 := Refund{Never: true, Match: &caddyhttp.ResponseMatcher{StatusCode: []int{404}}}
	never := Refund{Never: true}
	for name, c := range map[string]struct {
		api     swarm.API
		limit   string
		rules   []Refund
		result  result
		receipt bool
		outcome budget.Outcome
		back    bool
	}{
		"success":                    {result: answered(201), outcome: budget.Kept},
		"upgrade":                    {result: answered(101), outcome: budget.Kept},
		"redirect":                   {result: answered(307), outcome: budget.Refunded, back: true},
		"turned down":                {result: answered(429), outcome: budget.Refunded, back: true},
		"never sent":                 {outcome: budget.Refunded, back: true},
		"no answer":                  {result: result{sent: true}, outcome: budget.Uncertain},
		"503":                        {api: swarm.Stamps, result: answered(503), outcome: budget.Uncertain},
		"Bee's 500":                  {api: swarm.Bee, result: answered(500), outcome: budget.Uncertain},
		"Bee's 501":                  {api: swarm.Bee, result: answered(501), outcome: budget.Refunded, back: true},
		"Bee's 503":                  {api: swarm.Bee, result: answered(503), outcome: budget.Refunded, back: true},
		"pool's 502, allowance":      {api: swarm.Pool, limit: budget.Allowance, result: answered(502), outcome: budget.Uncertain, back: true},
		"pool's 502, ceiling":        {api: swarm.Pool, limit: budget.Ceiling, result: answered(502), outcome: budget.Uncertain},
		"pool is silent, allowance":  {api: swarm.Pool, limit: budget.Allowance, result: result{sent: true}, outcome: budget.Uncertain},
		"receipt":                    {rules: []Refund{receipt}, result: answered(200), receipt: true, outcome: budget.Kept, back: true},
		"no receipt":                 {rules: []Refund{receipt}, result: answered(200), outcome: budget.Kept},
		"never":                      {rules: []Refund{never}, result: answered(400), outcome: budget.Refunded},
		"never, but for a receipt":   {rules: []Refund{receipt, never}, result: answered(400), receipt: true, outcome: budget.Refunded, back: true},
		"never on 404, with receipt": {rules: []Refund{receipt, keep404}, result: answered(404), receipt: true, outcome: budget.Refunded},
		"never on 404, but a 400":    {rules: []Refund{keep404}, result: answered(400), outcome: budget.Refunded, back: true},
	} {
		header := http.Header{}
		if c.receipt {
			header.Set("Receipt", "paid")
		}
		if outcome, back := outcomeOf(c.api, c.result), givesBack(c.api, c.limit, c.rules, c.result, header); outcome != c.outcome || back != c.back {
			t.Errorf("%s: %s and given back %v, want %s and %v", name, outcome, back, c.outcome, c.back)
		}
	}
}
