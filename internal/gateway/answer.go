package gateway

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/origin"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// send gives one of the gateway's own answers, in place of the upstream's.
func (v *Visit) send(w http.ResponseWriter, answer *refusal.Answer) {
	if outer := v.earlier.trip(); outer != nil {
		outer.turnedBack = true
	}
	v.open.body.answer(w, answer, v.reader())
}

func (v *Visit) reader() refusal.Reader {
	reading := &v.open.reading
	listed := reading.Bucket != origin.Unlisted || v.gateway.policy.Origins.Bucket(reading.Origin) != origin.Unlisted
	return readerOf(reading.Request, reading.Origin, listed)
}

func readerOf(r *http.Request, from origin.Origin, listed bool) refusal.Reader {
	reader := refusal.Reader{CrossOrigin: r.Header["Origin"] != nil}
	if from.String() != "" && reader.CrossOrigin {
		reader.Origin, reader.Listed = strings.TrimSpace(r.Header["Origin"][0]), listed
	}
	return reader
}

func jsonAnswer(body []byte) *refusal.Answer {
	return &refusal.Answer{Status: http.StatusOK, ContentType: "application/json", Body: body}
}

// preflight answers for a path that the gateway serves itself. What the operator has set stands.
func preflight(w http.ResponseWriter, r *http.Request, methods string) *refusal.Answer {
	for name, value := range map[string]string{
		"Access-Control-Allow-Methods": methods,
		"Access-Control-Allow-Headers": cmp.Or(r.Header.Get("Access-Control-Request-Headers"), "Content-Type"),
	} {
		if w.Header()[name] == nil {
			w.Header().Set(name, value)
		}
	}
	return &refusal.Answer{Status: http.StatusNoContent}
}
