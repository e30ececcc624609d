# Prometheus alert rules for caddy-budget. List this file under rule_files.
groups:
  - name: caddy-budget
    rules:
      # This is what the dashboard and the commands call refusing. It covers every
      # shared limit, and ends as soon as the refused request would fit.
      - alert: BudgetCeilingRefusing
        expr: max by (job, budget, limit) (caddy_budget_refusing) == 1
        labels:
          severity: critical
        annotations:
          summary: Limit {{ $labels.limit }} of budget {{ $labels.budget }} is refusing
          description: See who spent it with `caddy budget journal {{ $labels.budget }}`.

      # One caller who uses up an allowance is normal, so this is for shared limits,
      # whose key is empty. An unlimited amount never fires, nor does an amount of 0.
      - alert: BudgetNearlySpent
        expr: max by (job, budget, limit) (caddy_budget_used{key=""} / (caddy_budget_max > 0)) >= 0.8
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Limit {{ $labels.limit }} of budget {{ $labels.budget }} is {{ $value | humanizePercentage }} used
          description: Give more room for now with `caddy budget grant`, or raise the amount.

      - alert: BudgetUpstreamFailing
        expr: max by (job, budget, cause) (caddy_budget_failing) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Requests of budget {{ $labels.budget }} keep failing ({{ $labels.cause }})
          description: The upstream, or the server that knows its prices, is down. See `caddy budget status`.

      - alert: BudgetSpentOutside
        expr: max by (job, budget) (caddy_budget_outside) > 0
        labels:
          severity: critical
        annotations:
          summary: The wallet of budget {{ $labels.budget }} paid {{ $value }} around the gateway in the last 24 hours
          description: See what was bought with `caddy budget journal {{ $labels.budget }} --action outside`.

      - alert: BudgetFalsePayment
        expr: max by (job, budget) (caddy_budget_distrusting) == 1
        labels:
          severity: critical
        annotations:
          summary: The upstream of budget {{ $labels.budget }} served a false payment
          description: Requests that claim to pay count as free ones until `caddy budget resume {{ $labels.budget }}`.

      - alert: BudgetWalletLow
        expr: max by (job, budget) (caddy_budget_wallet_days_left < 3 or caddy_budget_wallet_balance == 0 or caddy_budget_wallet_gas == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The wallet of budget {{ $labels.budget }} lasts under three days, or has no gas
          description: See its balances with `caddy budget reconcile {{ $labels.budget }}`, and fund it.

      - alert: BudgetNotReconciled
        expr: time() - max by (job, budget) (caddy_budget_reconciled_timestamp_seconds) > 300
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The wallet of budget {{ $labels.budget }} cannot be read
          description: Spending around the gateway is not seen. `caddy budget reconcile {{ $labels.budget }}` names the cause.

      - alert: BudgetNotificationsStuck
        expr: caddy_budget_notifications_waiting > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A webhook of {{ $labels.instance }} does not take its messages
          description: Try it with `caddy budget notify`, which names the cause.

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
