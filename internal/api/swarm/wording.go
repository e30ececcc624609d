package swarm

import "github.com/caddy-budget/caddy-budget/internal/refusal"

// The codes that only the Swarm APIs have.
const (
	AllowanceExhausted refusal.Code = "DAILY_STAMP_ALLOWANCE_EXHAUSTED"
	CeilingReached     refusal.Code = "HOURLY_PURCHASE_CEILING_REACHED"
	BatchNotFound      refusal.Code = "BATCH_NOT_FOUND"
)

// StampPurchase is the alternative to a pooled stamp.
var StampPurchase = refusal.Alternative{Endpoint: "POST /api/v1/stamps/", Note: "Usable after about a minute."}

// Wording returns the API's words for refusals.
func (api API) Wording() refusal.Wording {
	w := refusal.Wording{Request: "purchase", Allowance: "stamp", AllowanceCode: AllowanceExhausted, CeilingCode: CeilingReached}
	if api == Pool {
		w.Request, w.Offer = "stamp", offerPurchase
	}
	return w
}

func offerPurchase(a *refusal.Alternative) string {
	text := "To go on now, buy one" + refusal.Phrase(" with ", a.Payment) + refusal.Phrase(" at ", a.Endpoint)
	if a.Note == StampPurchase.Note {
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

// PoolEnvelope is what swarm_connect's clients read.
func PoolEnvelope(r *refusal.Refusal) refusal.Answer { return envelop(r.Code, r) }

// BeeEnvelope is what Bee's clients read.
func BeeEnvelope(r *refusal.Refusal) refusal.Answer { return envelop(r.Status, r) }
