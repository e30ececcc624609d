package swarm

import (
	"net/http"

	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// The codes that only the Swarm APIs have.
const (
	codeAllowance     refusal.Code = "DAILY_STAMP_ALLOWANCE_EXHAUSTED"
	codeCeiling       refusal.Code = "HOURLY_PURCHASE_CEILING_REACHED"
	codeBatchNotFound refusal.Code = "BATCH_NOT_FOUND"
	codeBeeRefused    refusal.Code = "BEE_REFUSED"
)

var (
	errNoPrice = &refusal.Refusal{
		Status: http.StatusServiceUnavailable, Code: refusal.Unavailable,
		Message: "This gateway cannot get a price from its Bee node just now, so it spends nothing. Nothing was charged; try again in a minute.",
	}
	errBatchNotFound = &refusal.Refusal{
		Status: http.StatusNotFound, Code: codeBatchNotFound,
		Message: "The Bee node does not know this batch. Check its id; a new batch takes about a minute to appear.",
	}
)

func forbidden(message string) *refusal.Refusal {
	return &refusal.Refusal{Status: http.StatusForbidden, Code: refusal.RouteForbidden, Message: message}
}

var (
	purchaseWording = refusal.Wording{Request: "purchase", Allowance: "stamp", AllowanceCode: codeAllowance, CeilingCode: codeCeiling}
	poolWording     = refusal.Wording{Request: "stamp", Allowance: "stamp", AllowanceCode: codeAllowance, CeilingCode: codeCeiling, Offer: offerPurchase}
)

// stampPurchase is the alternative to a pooled stamp.
var stampPurchase = refusal.Alternative{Endpoint: "POST /api/v1/stamps/", Note: "Usable after about a minute."}

func offerPurchase(a *refusal.Alternative) string {
	text := "To go on now, buy one" + refusal.Phrase(" with ", a.Payment) + refusal.Phrase(" at ", a.Endpoint)
	if a.Note == stampPurchase.Note {
		return text + "; it takes about a minute to become usable."
	}
	return text + "." + refusal.Phrase(" ", a.Note)
}

type detail struct {
	Code             refusal.Code `json:"code"`
	Message          string       `json:"message"`
	*refusal.Counter `json:",embed"`
}

type envelope[C refusal.Code | int] struct {
	Code    C      `json:"code"`
	Message string `json:"message"`
	Detail  detail `json:"detail"`
}

func envelop[C refusal.Code | int](code C, r *refusal.Refusal) refusal.Answer {
	body := &envelope[C]{Code: code, Message: r.Message, Detail: detail{Code: r.Code, Message: r.Message, Counter: r.Counter}}
	return refusal.Answer{ContentType: "application/json", Body: refusal.JSON(body)}
}

// poolEnvelope is what swarm_connect's clients read.
func poolEnvelope(r *refusal.Refusal) refusal.Answer { return envelop(r.Code, r) }

// beeEnvelope is what Bee's clients read.
func beeEnvelope(r *refusal.Refusal) refusal.Answer { return envelop(r.Status, r) }
