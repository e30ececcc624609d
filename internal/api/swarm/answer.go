package swarm

import (
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// answer holds the members that matter in an answer of Bee or swarm_connect.
type answer struct {
	batch, tx, depth, message, code strictjson.Value
}

// readAnswer returns no members of a body that is not a JSON object.
func readAnswer(body []byte) (a answer, err error) {
	err = strictjson.ParseObject(body, func(name []byte, value strictjson.Value) {
		switch string(name) {
		case "batchID", "batch_id":
			a.batch = value
		case "txHash":
			a.tx = value
		case "depth":
			a.depth = value
		case "message":
			a.message = value
		case "code":
			a.code = value
		case "detail":
			value.Each(func(name []byte, value strictjson.Value) {
				if string(name) == "code" {
					a.code = value
				}
			})
		}
	})
	if err != nil {
		return answer{}, err
	}
	return a, nil
}

// hexText returns a batch id or a transaction's hash in lower case, or "" for anything longer.
func hexText(v strictjson.Value) string {
	if len(v) > len(`"0x"`)+64 {
		return ""
	}
	return strings.ToLower(v.Text())
}

// unspentCodes holds the codes of the 503s that swarm_connect gives before it spends.
var unspentCodes = []string{
	"GATEWAY_DAILY_SPEND_CEILING", "PURCHASE_CAPACITY", "SIGNER_BUSY", "BEE_BUSY", "SIGNER_INSUFFICIENT_FUNDS",
	"SPEND_BUDGET_UNAVAILABLE", "POOL_ALLOWANCE_UNAVAILABLE", "PAYMENTS_UNAVAILABLE", "IDEMPOTENCY_UNAVAILABLE",
}

// spentNothing reports whether swarm_connect says that it did not act, though the
// status does not: it turned the request down, or repeated an earlier answer.
func spentNothing(r api.Response, a answer) bool {
	replayed, _ := strconv.ParseBool(r.Header.Get("Idempotent-Replayed"))
	return replayed || r.Status == http.StatusServiceUnavailable && slices.Contains(unspentCodes, a.code.Text())
}

func succeeded(status int) bool { return status/100 == 2 }
