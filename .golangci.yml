version: "2"
run:
  tests: true
linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - misspell
    - unconvert
    - unparam
    - usestdlibvars
  exclusions:
    presets:
      - std-error-handling
  settings:
    depguard:
      rules:
        caddy-stays-at-the-edge:
          files: ["**/internal/**", "**/budgetkey/**", "!**/internal/cli/**", "!**/internal/delivery/**"]
          deny:
            - pkg: github.com/caddyserver
              desc: only caddymodule, internal/cli and internal/delivery know Caddy
        upstreams-stay-behind-the-interface:
          files: ["**/internal/**", "!**/internal/api/*/**"]
          deny:
            - pkg: github.com/caddy-budget/caddy-budget/internal/api/
              desc: only caddymodule names an upstream
        apis-know-no-gateway:
          files: ["**/internal/api/**", "**/internal/policy/**", "!$test"]
          deny:
            - pkg: github.com/caddy-budget/caddy-budget/internal/gateway
              desc: the gateway calls these, and not the other way round
        the-domain-stands-alone:
          files: ["**/internal/budget/**", "!$test"]
          deny:
            - pkg: net/http
              desc: the domain knows no HTTP
            - pkg: github.com/caddy-budget/caddy-budget/internal/api
              desc: the domain knows no upstream
