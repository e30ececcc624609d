package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

func TestTextFromCallersStaysText(t *testing.T) {
	t.Parallel()
	const secret = "the-operators-secret"
	c := harness.Start(t, guardedSite("api", `
		size {header.Size} one
		limit calls 0 per day {
			by origin {budget.body.name}
			reveal
			message "No room for {budget.body.name} at {budget.origin}."
		}`, mirrorAPI(t)), "SECRET="+secret)
	secretFile := c.WriteFile("secret", secret)
	for _, text := range []string{
		`<script>alert(1)</script>`, `"},"code":"FORGED`, "{env.SECRET}", "{file." + secretFile + "}", "{budget.used}",
		"a\r\nSet-Cookie: forged=1", "\n{\"level\":\"error\",\"msg\":\"forged\"}\n", "\x1b[2J", "%s%n",
	} {
		body, _ := json.Marshal(map[string]string{"name": text})
		inHeader := strings.NewReplacer("\r", "", "\n", "", "\x1b", "").Replace(text)
		r := c.Post("/", string(body), "Origin: https://"+inHeader).Want(t, 429, "code", "BUDGET_EXHAUSTED")
		if inHeader == text {
			wantWords(t, r.Field("detail"), "No room for "+text+" at ")
		}
		for _, accept := range []string{"application/json", "text/html", "text/plain"} {
			for _, header := range []string{"Origin: https://" + inHeader, "Size: " + inHeader} {
				r := c.Post("/", string(body), header, "Accept: "+accept)
				wantNoWords(t, fmt.Sprint(r.Header, r.Body), secret)
				wantHeaderValue(t, r, "Set-Cookie")
				switch accept {
				case "text/html":
					wantNoWords(t, r.Body, "<script")
				case "text/plain":
					wantHeaderValue(t, r, "X-Content-Type-Options", "nosniff")
				}
			}
		}
	}
	c.Stop()
	wantNoWords(t, c.Output(), secret, "\x1b", "\n{\"level\":\"error\",\"msg\":\"forged\"}")
}

func TestKeysAndAddressesAreNeitherStoredNorLogged(t *testing.T) {
	t.Parallel()
	const key, listedKey, address, listedAddress = "sk-caller-4f9a1c", "sk-listed-77be02", "203.0.113.57", "203.0.113.99"
	api := mirrorAPI(t)
	config := func(extra string) string {
		return guardedSite("api", fmt.Sprintf(`
			limit key 2 per month {
				by {header.Authorization}
				for "Bearer %s" 3
				%s
			}
			limit address 100 per day {
				by ip
				for %s 200
			}
			limit all 4 per day`, listedKey, extra, listedAddress), api, trustLoopback)
	}
	c := harness.Start(t, config(""))
	caller := getting(c, "/", "Authorization: Bearer "+key, "X-Forwarded-For: "+address)
	wantNoWords(t, wantRoom(t, 2, caller).Body, key)
	wantRoom(t, 2, getting(c, "/", "Authorization: Bearer "+listedKey, "X-Forwarded-For: "+listedAddress))
	c.WaitLog(`"error"`, `"all"`)
	seen := fmt.Sprint(c.Metrics())
	for _, route := range []string{"usage", "limits", "journal", "history"} {
		seen += c.Admin("GET", "/budget/"+route, "").Want(t, 200).Body
	}
	c.Stop()
	for _, text := range []string{seen, c.Output(), string(mustRead(t, c.LedgerPath()))} {
		wantNoWords(t, text, key, listedKey, address, listedAddress)
	}

	c.Configure(strings.Replace(config("reveal"), "limit all 4", "limit all 9", 1))
	c.Start()
	wantRoom(t, 0, caller).Want(t, 429, "limit", "key")
	wantRoom(t, 1, getting(c, "/", "Authorization: Bearer "+listedKey))
	wantWords(t, c.Admin("GET", "/budget/usage?budget=api&limit=key", "").Want(t, 200).Body, listedKey)
}
