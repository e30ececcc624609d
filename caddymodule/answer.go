package caddymodule

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/caddy-budget/caddy-budget/internal/origin"
	"github.com/caddy-budget/caddy-budget/internal/refusal"
)

// answer writes a refusal in the form that the caller reads best.
func (c *call) answer(w http.ResponseWriter, why *refusal.Refusal) error {
	answer := why.Render(refusal.Negotiate(c.r.Header["Accept"]), c.gate.form)
	if why.Status == http.StatusRequestEntityTooLarge || why.Status == http.StatusRequestTimeout {
		abandonBody(w)
	}
	return c.send(w, &answer)
}

// write gives one of the gateway's own answers.
func (c *call) write(w http.ResponseWriter, status int, contentType string, body []byte) error {
	return c.send(w, &refusal.Answer{Status: status, ContentType: contentType, Body: body})
}

// preflight answers for a path that the gateway serves itself. What the operator has set stands.
func (c *call) preflight(w http.ResponseWriter, methods string) error {
	for name, value := range map[string]string{
		"Access-Control-Allow-Methods": methods,
		"Access-Control-Allow-Headers": cmp.Or(c.r.Header.Get("Access-Control-Request-Headers"), "Content-Type"),
	} {
		if w.Header()[name] == nil {
			w.Header().Set(name, value)
		}
	}
	return c.write(w, http.StatusNoContent, "", nil)
}

func (c *call) send(w http.ResponseWriter, answer *refusal.Answer) error {
	for outer := range c.earlier.openCalls() {
		outer.stopped = true
	}
	reader := refusal.Reader{CrossOrigin: c.r.Header["Origin"] != nil}
	if c.origin.String() != "" {
		reader.Origin = strings.TrimSpace(c.r.Header["Origin"][0])
		reader.Listed = c.bucket != origin.Unlisted || c.gate.Origins.Bucket(c.origin) != origin.Unlisted
	}
	answer.Write(w, reader)
	return nil
}
