package caddymodule

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

// What a Caddyfile says, its JSON must say too; and what it cannot say must be placed.
func FuzzCaddyfile(f *testing.F) {
	f.Add("api swarm_pool\nallowance https://*.a.example 2 large\nallowances https://b=1, http://c:8 = -1\nallowance unlisted 0\nceiling 3 per 2h")
	f.Add("api bee localhost:1633\nlimit one 0.5 BZZ per request\nmax_retry_after unlimited\nmax_body 2 KiB\ntimezone Asia/Tokyo\nalternative {\nnote x\n}")
	f.Add("size {http.request.header.S} a b\nlimit l 5 t per month {\nby origin size ip\nfor unlisted|::1 2\ncost 2 {budget.body.n}\n" +
		"settle {budget.response.header.N}\nmatch method POST\nrefund never {\nstatus 4xx\n}\nmessage {budget.used}\nreveal\n}\nstatus_path /s")
	f.Fuzz(func(t *testing.T, block string) {
		tokens, err := caddyfile.Tokenize([]byte("budget b {\n"+block+"\n}"), "Caddyfile")
		if err != nil || strings.Contains(block, "{env.") || strings.Contains(block, "{file.") {
			return
		}
		var parsed, loaded Handler
		if err = parsed.UnmarshalCaddyfile(caddyfile.NewDispenser(tokens)); err == nil {
			_, err = parsed.compile(nil)
		}
		if err != nil {
			if !strings.Contains(err.Error(), "Caddyfile:") {
				t.Fatalf("%q gave an error without its line: %v", block, err)
			}
			return
		}
		encoded, err := json.Marshal(&parsed)
		if err == nil {
			err = caddy.StrictUnmarshalJSON(encoded, &loaded)
		}
		if err == nil && utf8.ValidString(block) {
			_, err = loaded.compile(nil)
		}
		if err != nil {
			t.Fatalf("%q adapts to %s, which does not load: %v", block, encoded, err)
		}
	})
}
