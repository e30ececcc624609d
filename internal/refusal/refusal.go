// Package refusal words and writes the gateway's own answers: the sentence, the
// envelope that a client expects it in, and the headers around it.
package refusal

import (
	"html"
	"net/http"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/munnerz/goautoneg"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Code tells a script why it was refused.
type Code string

// The codes.
const (
	AllowanceExhausted Code = "DAILY_STAMP_ALLOWANCE_EXHAUSTED"
	CeilingReached     Code = "HOURLY_PURCHASE_CEILING_REACHED"
	BudgetExhausted    Code = "BUDGET_EXHAUSTED"
	CostExceedsLimit   Code = "COST_EXCEEDS_LIMIT"
	Unreadable         Code = "REQUEST_UNREADABLE"
	RouteForbidden     Code = "ROUTE_FORBIDDEN"
	BatchNotFound      Code = "BATCH_NOT_FOUND"
	Paused             Code = "BUDGET_PAUSED"
	Unavailable        Code = "BUDGET_UNAVAILABLE"
)

// The sentences that are the same for every budget.
const (
	PausedMessage      = "The operator of this gateway has paused spending. Nothing was charged; try again later."
	UnavailableMessage = "This gateway cannot read its ledger just now, so it spends nothing. Nothing was charged; try again in a minute."
)

// Alternative is another way to get what was refused.
type Alternative struct {
	Endpoint string `json:"endpoint,omitempty"`
	Payment  string `json:"payment,omitempty"`
	Note     string `json:"note,omitempty"`
}

// Refusal is one of the gateway's own refusals.
type Refusal struct {
	Status  int
	Code    Code
	Message string
	// Counter is nil unless a limit refused.
	Counter *Counter
	// Violated names every limit that refused.
	Violated []string
}

func (r *Refusal) Error() string { return r.Message }

// Counter is the state of the counter that refused.
type Counter struct {
	Limit       string        `json:"limit"`
	Origin      Nullable      `json:"origin"`
	Bucket      string        `json:"bucket"`
	Size        string        `json:"size,omitempty"`
	Allowance   budget.Amount `json:"allowance"`
	Used        budget.Amount `json:"used"`
	Remaining   budget.Amount `json:"remaining"`
	ResetsAt    Nullable      `json:"resets_at"`
	RetryAfter  *int64        `json:"retry_after"`
	Alternative *Alternative  `json:"alternative,omitempty"`
}

// Nullable is text that is null in JSON when it is empty.
type Nullable string

// MarshalJSONTo implements json.MarshalerTo.
func (n Nullable) MarshalJSONTo(e *jsontext.Encoder) error {
	if n == "" {
		return e.WriteToken(jsontext.Null)
	}
	return e.WriteToken(jsontext.String(string(n)))
}

// Timestamp returns a time of reset, rounded up to the second, or nothing for 0.
func Timestamp(at budget.Micros) Nullable {
	if at == 0 {
		return ""
	}
	return Nullable(time.Unix(at.Seconds(), 0).UTC().Format(time.RFC3339))
}

// Form is the shape of an answer's body.
type Form uint8

// The forms.
const (
	Problem      Form = iota // RFC 9457
	SwarmConnect             // what swarm_connect's clients read
	Bee                      // what Bee's clients read
	Page
	Text
)

// Negotiate returns Page or Text for a client that prefers one to JSON, and otherwise usual.
func Negotiate(accept []string, usual Form) Form {
	if len(accept) == 0 {
		return usual
	}
	header := strings.ToLower(strings.Join(accept, ","))
	if !strings.Contains(header, "text/") {
		return usual
	}
	clauses := goautoneg.ParseAccept(header)
	liking := func(kind, subtype string) (best float64) {
		exactness := -1
		for _, c := range clauses {
			e := 2 - strings.Count(c.Type+c.SubType, "*")
			if (c.Type == kind || c.Type == "*") && (c.SubType == subtype || c.SubType == "*") && e > exactness {
				exactness, best = e, c.Q*(1+float64(e)/1e4) // of two equal weights, the one named wins
			}
		}
		return best
	}
	page, text := liking("text", "html"), liking("text", "plain")
	switch {
	case max(page, text) <= max(liking("application", "json"), liking("application", "problem+json")):
		return usual
	case page > text:
		return Page
	}
	return Text
}

type detail struct {
	Code     Code   `json:"code"`
	Message  string `json:"message"`
	*Counter `json:",embed"`
}

type envelope[C Code | int] struct {
	Code    C      `json:"code"`
	Message string `json:"message"`
	Detail  detail `json:"detail"`
}

type problem struct {
	Type     string   `json:"type"`
	Title    string   `json:"title"`
	Status   int      `json:"status"`
	Detail   string   `json:"detail"`
	Code     Code     `json:"code"`
	Violated []string `json:"violated-policies,omitempty"`
	*Counter `json:",embed"`
}

// quotaExceeded is the problem type of the draft that defines the RateLimit headers.
const quotaExceeded = "https://iana.org/assignments/http-problem-types#quota-exceeded"

// Render returns the refusal as an answer in the given form.
func (r *Refusal) Render(form Form) Answer {
	body, contentType := r.body(form)
	return Answer{Status: r.Status, ContentType: contentType, Body: body}
}

func (r *Refusal) body(form Form) (body []byte, contentType string) {
	inner := detail{Code: r.Code, Message: r.Message, Counter: r.Counter}
	switch form {
	case SwarmConnect:
		return JSON(&envelope[Code]{Code: r.Code, Message: r.Message, Detail: inner}), "application/json"
	case Bee:
		return JSON(&envelope[int]{Code: r.Status, Message: r.Message, Detail: inner}), "application/json"
	case Text:
		return []byte(r.Message + "\n"), "text/plain; charset=utf-8"
	case Page:
		return []byte(`<!doctype html><html lang="en"><meta charset="utf-8">` +
			`<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">` +
			`<title>` + http.StatusText(r.Status) + `</title>` +
			`<p style="font:1.2rem/1.5 system-ui,sans-serif;max-width:36rem;margin:15vh auto;padding:0 1rem">` +
			strings.ReplaceAll(html.EscapeString(r.Message), "&#39;", "'") + "</p></html>\n"), "text/html; charset=utf-8"
	}
	p := &problem{
		Type: "about:blank", Title: http.StatusText(r.Status), Status: r.Status,
		Detail: r.Message, Code: r.Code, Violated: r.Violated, Counter: r.Counter,
	}
	if r.Counter != nil {
		p.Type, p.Title = quotaExceeded, "Quota exceeded"
	}
	return JSON(p), "application/problem+json"
}

var safeAnywhere = json.JoinOptions(jsontext.EscapeForHTML(true), jsontext.AllowInvalidUTF8(true))

// JSON encodes one of the gateway's answers, with a final newline.
func JSON(answer any) []byte {
	body, err := json.Marshal(answer, safeAnywhere)
	if err != nil {
		panic(err) // answers are plain structs, and no text can make them fail
	}
	return append(body, '\n')
}
