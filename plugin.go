// Package caddybudget adds the budget module to a Caddy build. It is the package
// to give xcaddy; the module itself is in caddymodule.
package caddybudget

import _ "github.com/caddy-budget/caddy-budget/caddymodule" // registers the modules
