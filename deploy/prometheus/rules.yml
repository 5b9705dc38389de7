groups:
  - name: permafrost
    rules:
      - record: job:permafrost_hit_tokens:rate30m
        expr: sum by (job) (rate(permafrost_cache_hit_tokens_total[30m]))
      - record: job:permafrost_prompt_tokens:rate30m
        expr: >-
          job:permafrost_hit_tokens:rate30m
          + sum by (job) (rate(permafrost_cache_miss_tokens_total[30m]))
          + sum by (job) (rate(permafrost_cache_write_tokens_total[30m]))
      - record: job:permafrost_hit_rate:ratio30m
        expr: job:permafrost_hit_tokens:rate30m / (job:permafrost_prompt_tokens:rate30m > 0)
      - record: job:permafrost_hit_rate:ratio1d
        expr: >-
          sum_over_time(job:permafrost_hit_tokens:rate30m[1d])
          / (sum_over_time(job:permafrost_prompt_tokens:rate30m[1d]) > 0)
      - record: client:permafrost_prompt_tokens:increase1h
        expr: sum by (job, client) (increase(permafrost_client_prompt_tokens_total[1h]))
      - record: client:permafrost_avoidable_tokens:ratio1h
        expr: >-
          sum by (job, client) (increase(permafrost_client_avoidable_tokens_total[1h]))
          / (client:permafrost_prompt_tokens:increase1h > 0)
      - record: name:permafrost_budget_used:ratio
        expr: >-
          max without (instance) (permafrost_budget_spent_usd)
          / (max without (instance) (permafrost_budget_limit_usd) > 0)
      - record: name:permafrost_token_budget_used:ratio
        expr: >-
          max without (instance) (permafrost_budget_spent_tokens)
          / (max without (instance) (permafrost_budget_limit_tokens) > 0)
      - record: upstream:permafrost_account_balance:max
        expr: max by (job, upstream) (permafrost_account_balance)

      - alert: PermafrostHitRateFell
        expr: >-
          job:permafrost_hit_rate:ratio30m < (job:permafrost_hit_rate:ratio1d offset 1h) - 0.15
          and job:permafrost_prompt_tokens:rate30m > 500
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The hit rate is over 15 points below the last day's.
          action: Run `permafrost report --by cause`, and have those affected run `permafrost doctor`.

      - alert: PermafrostNewClientBreaksCache
        expr: >-
          client:permafrost_avoidable_tokens:ratio1h{client!="other"} > 0.1
          and client:permafrost_prompt_tokens:increase1h > 1e6
          unless max_over_time(client:permafrost_prompt_tokens:increase1h[7d] offset 1d) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.client }} is new, and misses over a tenth of its tokens avoidably."
          action: Hold back the upgrade, and ask one who has it for the output of `permafrost doctor`.

      - alert: PermafrostNewClientStartsCold
        expr: max by (job, client, previous) (permafrost_booked_start_drift_tokens) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A first request of {{ $labels.client }} misses {{ $value }} tokens more than one of {{ $labels.previous }}."
          action: Have someone who uses it run `permafrost doctor`. Hold back the upgrade until the line that it quotes is gone, or a rule in the config covers it.

      - alert: PermafrostBudgetNearlySpent
        expr: >-
          (name:permafrost_budget_used:ratio >= 0.9 or name:permafrost_token_budget_used:ratio >= 0.9)
          unless (name:permafrost_budget_used:ratio >= 1 or name:permafrost_token_budget_used:ratio >= 1)
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.period }} budget of {{ $labels.scope }} {{ $labels.name }} is over 90% spent."
          action: See `permafrost report --by session`, and raise it with `permafrost budgets set` if that is right.

      - alert: PermafrostBudgetSpent
        expr: name:permafrost_budget_used:ratio >= 1 or name:permafrost_token_budget_used:ratio >= 1
        labels:
          severity: '{{ if eq $labels.scope "developer" }}warning{{ else }}critical{{ end }}'
        annotations:
          summary: "The {{ $labels.period }} budget of {{ $labels.scope }} {{ $labels.name }} is used up, and requests are refused."
          action: Raise it with `permafrost budgets set`, or wait for the next period.

      - alert: PermafrostBalanceNearlySpent
        expr: >-
          upstream:permafrost_account_balance:max < 5
          or predict_linear(upstream:permafrost_account_balance:max[6h], 86400) < 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "The account of {{ $labels.upstream }} is nearly empty, or will be within a day."
          action: Top it up at the provider, or every issued key will get 402.

      - alert: PermafrostUpstreamErrors
        expr: >-
          (sum by (job) (increase(permafrost_upstream_failures_total{blame!="caller"}[10m])) >= 5)
          / sum by (job) (increase(permafrost_requests_total{route=~"messages|chat|responses|gemini"}[10m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail at the provider, through no fault of their callers.
          action: Find the status in the log. 401 and 402 are your key and balance; for 429 and 5xx, set a `fallback`.

      - alert: PermafrostUnpricedModel
        expr: >-
          sum by (job, upstream) (increase(permafrost_unpriced_requests_total[1h])) > 0
          unless on (job, upstream) permafrost_upstream_self_hosted == 1
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.upstream }} are being booked at $0."
          action: Find the model with `permafrost report --by model`, add it to `prices`, and reload.

      - alert: PermafrostLedgerBehind
        expr: permafrost_store_up == 0 or permafrost_ledger_pending_rows > 500
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write the ledger."
          action: Restore the database or free the disk. Keep the node's state_dir, since its rows wait there.

      - alert: PermafrostNodeDown
        expr: up{job="permafrost"} == 0 or absent(up{job="permafrost"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A node does not answer.
          action: Read `journalctl -u permafrost` on it, and start it again.
