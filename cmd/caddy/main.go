// Command caddy is Caddy with its standard modules and the budget module.
package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddy-budget/caddy-budget/caddymodule"
)

func main() { caddycmd.Main() }
