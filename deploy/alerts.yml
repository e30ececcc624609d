# Prometheus alert rules for caddy-budget. List this file under rule_files.
groups:
  - name: caddy-budget
    rules:
      # The gauge covers every shared limit and outlives a restart. The counter
      # catches a ceiling that admits a request just before each scrape.
      - alert: BudgetCeilingRefusing
        expr: |
          max by (job, budget, limit) (
            caddy_budget_refusing == 1
            or increase(caddy_budget_refusals_total{limit="ceiling"}[10m]) > 0
          )
        labels:
          severity: critical
        annotations:
          summary: Limit {{ $labels.limit }} of budget {{ $labels.budget }} is refusing everyone
          description: See who spent it with `caddy budget journal {{ $labels.budget }}`.

      # An unlimited amount is +Inf, so it never fires. Nor does an amount of 0.
      - alert: BudgetNearlySpent
        expr: max by (job, budget, limit, key) (caddy_budget_used / (caddy_budget_max > 0)) >= 0.8
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Limit {{ $labels.limit }} of budget {{ $labels.budget }} is {{ $value | humanizePercentage }} used{{ with $labels.key }} by {{ . }}{{ end }}
          description: Give more room for now with `caddy budget grant`, or raise the amount.

      - alert: BudgetStoreDown
        expr: caddy_budget_store_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The ledger of {{ $labels.instance }} is unavailable
          description: Spending requests get 503. Caddy's log names the cause and the remedy.

      - alert: BudgetLedgerNew
        expr: time() - caddy_budget_ledger_created_timestamp_seconds < 3600
        labels:
          severity: warning
        annotations:
          summary: The ledger of {{ $labels.instance }} was created within the last hour
          description: Unless this is a first start, the old one was lost and every limit began again at zero.

      - alert: BudgetChargesUncertain
        expr: sum by (job, budget) (increase(caddy_budget_settlements_total{outcome="uncertain"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Budget {{ $labels.budget }} kept charges whose outcome is unknown
          description: Compare `caddy budget journal {{ $labels.budget }}` with the upstream's own record.

      - alert: BudgetStillPaused
        expr: max by (job, budget) (caddy_budget_paused) == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Budget {{ $labels.budget }} has been paused for an hour
          description: It stays paused until `caddy budget resume {{ $labels.budget }}`.

      - alert: BudgetMetricsMissing
        expr: absent(caddy_budget_store_up)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No gateway reports on its budgets
          description: Caddy is down, is not scraped, or runs a config without budgets. No other budget alert can fire.
