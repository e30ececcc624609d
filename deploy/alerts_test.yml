# Run with: promtool test rules deploy/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a shared limit fires while it is refusing, and not for refusals that are over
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
        exp_alerts:
          - exp_labels: {severity: critical, budget: wallet, limit: ceiling}
            exp_annotations:
              summary: Limit ceiling of budget wallet is refusing
              description: See who spent it with `caddy budget journal wallet`.
      - {alertname: BudgetCeilingRefusing, eval_time: 10m}

  - name: a shared limit fires at 80%, and a caller's, an unlimited one and one of 0 never do
    interval: 1m
    input_series:
      - series: caddy_budget_used{budget="pool", limit="allowance", key="https://app.example|small"}
        values: 15x4 16x5
      - series: caddy_budget_max{budget="pool", limit="allowance", key="https://app.example|small"}
        values: 20x10
      - series: caddy_budget_used{budget="wallet", limit="daily"}
        values: 3x4 4x5
      - series: caddy_budget_max{budget="wallet", limit="daily"}
        values: 5x10
      - series: caddy_budget_used{budget="stamps", limit="daily"}
        values: 2x10
      - series: caddy_budget_max{budget="stamps", limit="daily"}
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
          - exp_labels: {severity: warning, budget: wallet, limit: daily}
            exp_annotations:
              summary: Limit daily of budget wallet is 80% used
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

  - name: an upstream that stays down fires, and a blip does not
    interval: 1m
    input_series:
      - series: caddy_budget_failing{budget="wallet", cause="price"}
        values: 0 1 0 1x5 0
    alert_rule_test:
      - {alertname: BudgetUpstreamFailing, eval_time: 2m}
      - {alertname: BudgetUpstreamFailing, eval_time: 9m}
      - alertname: BudgetUpstreamFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, budget: wallet, cause: price}
            exp_annotations:
              summary: Requests of budget wallet keep failing (price)
              description: The upstream, or the server that knows its prices, is down. See `caddy budget status`.

  - name: money that goes around the gateway fires once in a fleet
    interval: 1m
    input_series:
      - series: caddy_budget_outside{budget="wallet", instance="a"}
        values: 0 4.9x3
      - series: caddy_budget_outside{budget="wallet", instance="b"}
        values: 0 4.9x3
    alert_rule_test:
      - {alertname: BudgetSpentOutside, eval_time: 0m}
      - alertname: BudgetSpentOutside
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, budget: wallet}
            exp_annotations:
              summary: The wallet of budget wallet paid 4.9 around the gateway in the last 24 hours
              description: See what was bought with `caddy budget journal wallet --action outside`.

  - name: a false payment fires until the budget is resumed
    interval: 1m
    input_series:
      - series: caddy_budget_distrusting{budget="wallet"}
        values: 0 1 0
    alert_rule_test:
      - {alertname: BudgetFalsePayment, eval_time: 0m}
      - {alertname: BudgetFalsePayment, eval_time: 2m}
      - alertname: BudgetFalsePayment
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, budget: wallet}
            exp_annotations:
              summary: The upstream of budget wallet served a false payment
              description: Requests that claim to pay count as free ones until `caddy budget resume wallet`.

  - name: a wallet fires under three days, and one that spends nothing does not
    interval: 1m
    input_series:
      - series: caddy_budget_wallet_days_left{budget="wallet"}
        values: 3x9 2.9x10
      - series: caddy_budget_wallet_days_left{budget="idle"}
        values: Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf
      - series: caddy_budget_wallet_gas{budget="idle"}
        values: 0.5x20
    alert_rule_test:
      - {alertname: BudgetWalletLow, eval_time: 9m}
      - alertname: BudgetWalletLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, budget: wallet}
            exp_annotations:
              summary: The wallet of budget wallet lasts under three days, or has no gas
              description: See its balances with `caddy budget reconcile wallet`, and fund it.

  - name: a wallet that cannot be read fires, and a start does not
    interval: 1m
    input_series:
      - series: caddy_budget_reconciled_timestamp_seconds{budget="wallet"}
        values: 0x7 480+60x12 1200x30
    alert_rule_test:
      - {alertname: BudgetNotReconciled, eval_time: 7m}
      - {alertname: BudgetNotReconciled, eval_time: 20m}
      - alertname: BudgetNotReconciled
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, budget: wallet}
            exp_annotations:
              summary: The wallet of budget wallet cannot be read
              description: Spending around the gateway is not seen. `caddy budget reconcile wallet` names the cause.

  - name: messages that wait for a quarter of an hour fire
    interval: 1m
    input_series:
      - series: caddy_budget_notifications_waiting{instance="gateway"}
        values: 1x9 0 2x20
    alert_rule_test:
      - {alertname: BudgetNotificationsStuck, eval_time: 25m}
      - alertname: BudgetNotificationsStuck
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gateway}
            exp_annotations:
              summary: A webhook of gateway does not take its messages
              description: Try it with `caddy budget notify`, which names the cause.
