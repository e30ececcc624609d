# Run with: promtool test rules deploy/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a shared limit that refuses fires once, and an allowance does not
    interval: 1m
    input_series:
      - series: caddy_budget_refusing{budget="wallet", limit="ceiling"}
        values: 0x4 1x4 0x30
      - series: caddy_budget_refusals_total{budget="wallet", limit="ceiling"}
        values: 0x4 3x35
      - series: caddy_budget_refusals_total{budget="pool", limit="allowance"}
        values: 0+5x40
    alert_rule_test:
      - {alertname: BudgetCeilingRefusing, eval_time: 4m}
      - alertname: BudgetCeilingRefusing
        eval_time: 5m
        exp_alerts: &refusing
          - exp_labels: {severity: critical, budget: wallet, limit: ceiling}
            exp_annotations:
              summary: Limit ceiling of budget wallet is refusing everyone
              description: See who spent it with `caddy budget journal wallet`.
      - {alertname: BudgetCeilingRefusing, eval_time: 12m, exp_alerts: *refusing}
      - {alertname: BudgetCeilingRefusing, eval_time: 30m}

  - name: an allowance fires at 80%, and unlimited and zero amounts never do
    interval: 1m
    input_series:
      - series: caddy_budget_used{budget="pool", limit="allowance", key="https://app.example|small"}
        values: 15x4 16x5
      - series: caddy_budget_max{budget="pool", limit="allowance", key="https://app.example|small"}
        values: 20x10
      - series: caddy_budget_used{budget="pool", limit="allowance", key="(unlisted)|small"}
        values: 2x10
      - series: caddy_budget_max{budget="pool", limit="allowance", key="(unlisted)|small"}
        values: 0x10
      - series: caddy_budget_used{budget="pool", limit="ceiling"}
        values: 1000x10
      - series: caddy_budget_max{budget="pool", limit="ceiling"}
        values: Inf Inf Inf Inf Inf Inf Inf Inf
    alert_rule_test:
      - {alertname: BudgetNearlySpent, eval_time: 4m}
      - alertname: BudgetNearlySpent
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, budget: pool, limit: allowance, key: "https://app.example|small"}
            exp_annotations:
              summary: Limit allowance of budget pool is 80% used by https://app.example|small
              description: Give more room for now with `caddy budget grant`, or raise the amount.

  - name: a store that stays down fires, and so does a gateway that vanishes
    interval: 1m
    input_series:
      - series: caddy_budget_store_up{instance="gateway"}
        values: 1 0 1 0 0 0
    alert_rule_test:
      - {alertname: BudgetStoreDown, eval_time: 1m}
      - alertname: BudgetStoreDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gateway}
            exp_annotations:
              summary: The ledger of gateway is unavailable
              description: Spending requests get 503. Caddy's log names the cause and the remedy.
      - {alertname: BudgetMetricsMissing, eval_time: 5m}
      - alertname: BudgetMetricsMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gateway reports on its budgets
              description: Caddy is down, is not scraped, or runs a config without budgets. No other budget alert can fire.

  - name: a ledger that is replaced fires for an hour
    interval: 1m
    input_series:
      - series: caddy_budget_ledger_created_timestamp_seconds{instance="gateway"}
        values: 0x119 7200x120
    alert_rule_test:
      - {alertname: BudgetLedgerNew, eval_time: 119m}
      - alertname: BudgetLedgerNew
        eval_time: 121m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gateway}
            exp_annotations:
              summary: The ledger of gateway was created within the last hour
              description: Unless this is a first start, the old one was lost and every limit began again at zero.
      - {alertname: BudgetLedgerNew, eval_time: 181m}

  - name: one uncertain charge fires, and kept ones do not
    interval: 1m
    input_series:
      - series: caddy_budget_settlements_total{budget="wallet", outcome="uncertain"}
        values: 0x9 1x30
      - series: caddy_budget_settlements_total{budget="wallet", outcome="kept"}
        values: 0+1x40
    alert_rule_test:
      - {alertname: BudgetChargesUncertain, eval_time: 9m}
      - alertname: BudgetChargesUncertain
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, budget: wallet}
            exp_annotations:
              summary: Budget wallet kept charges whose outcome is unknown
              description: Compare `caddy budget journal wallet` with the upstream's own record.
      - {alertname: BudgetChargesUncertain, eval_time: 30m}

  - name: a pause fires after an hour
    interval: 1m
    input_series:
      - series: caddy_budget_paused{budget="wallet"}
        values: 1x70
    alert_rule_test:
      - {alertname: BudgetStillPaused, eval_time: 59m}
      - alertname: BudgetStillPaused
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, budget: wallet}
            exp_annotations:
              summary: Budget wallet has been paused for an hour
              description: It stays paused until `caddy budget resume wallet`.
