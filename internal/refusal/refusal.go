// Package refusal words and writes the gateway's own answers: the sentence, the
// envelope that a client expects it in, and the headers around it.
package refusal

import (
	"errors"
	"html"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/munnerz/goautoneg"

	"github.com/caddy-budget/caddy-budget/internal/budget"
)

// Code tells a script why it was refused.
type Code string

// The codes that every budget has. An API may add its own.
const (
	BudgetExhausted  Code = "BUDGET_EXHAUSTED"
	CostExceedsLimit Code = "COST_EXCEEDS_LIMIT"
	Unreadable       Code = "REQUEST_UNREADABLE"
	RouteForbidden   Code = "ROUTE_FORBIDDEN"
	Paused           Code = "BUDGET_PAUSED"
	Unavailable      Code = "BUDGET_UNAVAILABLE"
)

// The refusals that are the same for every budget.
var (
	ErrPaused = &Refusal{
		Status: http.StatusServiceUnavailable, Code: Paused,
		Message: "The operator of this gateway has paused spending. Nothing was charged; try again later.",
	}
	ErrUnavailable = &Refusal{
		Status: http.StatusServiceUnavailable, Code: Unavailable,
		Message: "This gateway cannot read its ledger just now, so it spends nothing. Nothing was charged; try again in a minute.",
	}
)

// Invalid returns the refusal of a request that cannot be read exactly. Cause is
// a clause that tells the caller why, or is itself a refusal, which then stands.
func Invalid(status int, cause error) *Refusal {
	if why, ok := errors.AsType[*Refusal](cause); ok {
		return why
	}
	return &Refusal{Status: status, Code: Unreadable, Message: "This request cannot be accepted: " + cause.Error() + ". Nothing was charged."}
}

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
	// RetryAfter is the value of that header in seconds, or 0 for none.
	RetryAfter int64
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
	Enveloped Form = iota // JSON, in the envelope of the budget's API
	Page
	Text
)

// Negotiate returns Page or Text for a client that prefers one to JSON, and otherwise Enveloped.
func Negotiate(accept []string) Form {
	if len(accept) == 0 {
		return Enveloped
	}
	header := strings.ToLower(strings.Join(accept, ","))
	if !strings.Contains(header, "text/") {
		return Enveloped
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
		return Enveloped
	case page > text:
		return Page
	}
	return Text
}

// Envelope returns a refusal as the JSON that some clients read. It sets the
// answer's body and content type, and may set its Header.
type Envelope func(*Refusal) Answer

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

// Problem is the Envelope of RFC 9457, for a budget without an API.
func Problem(r *Refusal) Answer {
	p := &problem{
		Type: "about:blank", Title: http.StatusText(r.Status), Status: r.Status,
		Detail: r.Message, Code: r.Code, Violated: r.Violated, Counter: r.Counter,
	}
	if r.Counter != nil && r.Code != CostExceedsLimit {
		p.Type, p.Title = quotaExceeded, "Quota exceeded"
	}
	return Answer{ContentType: "application/problem+json", Body: JSON(p)}
}

// Render returns the refusal as an answer in the given form.
func (r *Refusal) Render(form Form, envelope Envelope) (a Answer) {
	switch form {
	case Enveloped:
		a = envelope(r)
	case Text:
		a = Answer{ContentType: "text/plain; charset=utf-8", Body: []byte(r.Message + "\n")}
	case Page:
		a = Answer{ContentType: "text/html; charset=utf-8", Body: []byte(`<!doctype html><html lang="en"><meta charset="utf-8">` +
			`<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">` +
			`<title>` + http.StatusText(r.Status) + `</title>` +
			`<p style="font:1.2rem/1.5 system-ui,sans-serif;max-width:36rem;margin:15vh auto;padding:0 1rem;overflow-wrap:anywhere">` +
			strings.ReplaceAll(html.EscapeString(r.Message), "&#39;", "'") + "</p></html>\n")}
	}
	if a.Status = r.Status; r.RetryAfter > 0 {
		a.RetryAfter = strconv.FormatInt(r.RetryAfter, 10)
	}
	return a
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
