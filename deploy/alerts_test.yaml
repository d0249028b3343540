# Run with `promtool test rules alerts_test.yaml`.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy pipeline raises nothing, though its rounds move between workers
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="orders"}', values: 1x40}
      - {series: 'tideline_lag_seconds{pipeline="orders",instance="a"}', values: 3x10 stale}
      - {series: 'tideline_lag_seconds{pipeline="orders",instance="b"}', values: _x10 4x30}
      - {series: 'tideline_retention_headroom_seconds{pipeline="orders"}', values: 86390x40}
      - {series: 'tideline_held_keys{pipeline="orders"}', values: 0x20 1x3 0x20}
      - {series: 'tideline_dead_letters{pipeline="orders"}', values: 0x40}
      - {series: 'tideline_problems{pipeline="orders"}', values: 0x20 1x3 0x20}
      - {series: 'tideline_sink_errors_total{pipeline="orders",class="transient"}', values: 0x20 5x20}
      - {series: 'tideline_sink_errors_total{pipeline="orders",class="badChange"}', values: 0+1x40}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[40m])
        eval_time: 40m
        exp_samples: []

  - name: retention that runs out is critical
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="orders"}', values: 1x40}
      - {series: 'tideline_retention_headroom_seconds{pipeline="orders",instance="a"}', values: 21900-60x20}
      - {series: 'tideline_retention_headroom_seconds{pipeline="other",instance="a"}', values: 86000x20}
    alert_rule_test:
      - {alertname: TidelineRetentionRunningOut, eval_time: 10m}
      - alertname: TidelineRetentionRunningOut
        eval_time: 15m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: critical}
            exp_annotations:
              summary: orders loses unread changes in 5h 50m 0s
              description: "Raise the change stream's retention_period now. Then run `tideline status orders`."

  - name: retention that runs out under a paused or stopped pipeline is critical, long after its last report
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="paused"}', values: 0x200}
      - {series: 'tideline_retention_deadline_seconds{pipeline="paused"}', values: 50400x200}
      - {series: 'tideline_running{pipeline="stopped"}', values: 1x5 0x10 stale}
      - {series: 'tideline_retention_deadline_seconds{pipeline="stopped"}', values: 50400x16 stale}
      - {series: 'tideline_running{pipeline="completed"}', values: 1x5 0x10 stale}
      - {series: 'tideline_retention_deadline_seconds{pipeline="completed"}', values: 50400x5 +Inf +Inf +Inf stale}
      - {series: 'tideline_running{pipeline="running"}', values: 1x200}
      - {series: 'tideline_retention_deadline_seconds{pipeline="running"}', values: 50400x200}
    alert_rule_test:
      - {alertname: TidelineIdleRetentionRunningOut, eval_time: 1h}
      - alertname: TidelineIdleRetentionRunningOut
        eval_time: 3h
        exp_alerts:
          - exp_labels: {pipeline: paused, severity: critical}
            exp_annotations:
              summary: paused is not running, and loses unread changes in 11h 0m 0s
              description: "Resume or start it, or raise the change stream's retention_period. If it was deleted, silence this."
          - exp_labels: {pipeline: stopped, severity: critical}
            exp_annotations:
              summary: stopped is not running, and loses unread changes in 11h 0m 0s
              description: "Resume or start it, or raise the change stream's retention_period. If it was deleted, silence this."

  - name: a pipeline that no worker reports on is critical
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="orders",instance="a"}', values: 1x10 stale}
      - {series: 'tideline_running{pipeline="other",instance="a"}', values: 1x20}
    alert_rule_test:
      - {alertname: TidelinePipelineSilent, eval_time: 10m}
      - alertname: TidelinePipelineSilent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: critical}
            exp_annotations:
              summary: No worker reports on orders
              description: "Start tideline-worker, or see why it cannot be scraped. Then run `tideline status orders`."

  - name: a held key and its lag raise one alert each, whatever the number of workers
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="orders"}', values: 1x40}
      - {series: 'tideline_held_keys{pipeline="orders",instance="a"}', values: 2x20}
      - {series: 'tideline_held_keys{pipeline="orders",instance="b"}', values: 2x20}
      - {series: 'tideline_lag_seconds{pipeline="orders",instance="a"}', values: 0+60x20}
      - {series: 'tideline_lag_seconds{pipeline="orders",instance="b"}', values: 0+59x20}
    alert_rule_test:
      - alertname: TidelineKeysHeld
        eval_time: 6m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: warning}
            exp_annotations:
              summary: The sink of orders refuses 2 of its rows
              description: "Other rows flow. `tideline keys orders` shows the rows and the sink's errors."
      - {alertname: TidelineLagHigh, eval_time: 14m}
      - alertname: TidelineLagHigh
        eval_time: 20m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: warning}
            exp_annotations:
              summary: The watermark of orders is 20m 0s behind
              description: "`tideline status orders` shows what it waits for."

  - name: dead letters raise an alert until they are gone
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="orders"}', values: 1x40}
      - {series: 'tideline_dead_letters{pipeline="orders"}', values: 3x10 0x5}
    alert_rule_test:
      - alertname: TidelineDeadLetters
        eval_time: 10m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: warning}
            exp_annotations:
              summary: The dead-letter table has 3 of the changes of orders
              description: "They are not in the sink. Redrive or purge them with `tideline dead-letters`."
      - {alertname: TidelineDeadLetters, eval_time: 12m}

  - name: a sink that keeps failing raises an alert
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="orders"}', values: 1x40}
      - {series: 'tideline_sink_errors_total{pipeline="orders",class="operator"}', values: 0+3x20}
      - {series: 'tideline_problems{pipeline="orders"}', values: 1x20}
    alert_rule_test:
      - alertname: TidelineSinkFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {pipeline: orders, class: operator, severity: warning}
            exp_annotations:
              summary: Writes of orders keep failing, with errors of class operator
              description: "`tideline status orders` says what to fix. Delivery then resumes by itself."
      - alertname: TidelineProblem
        eval_time: 15m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: warning}
            exp_annotations:
              summary: The status of orders lists a problem
              description: "`tideline status orders` gives its cause and what to do."

  - name: a stall and a held table raise their alerts
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="orders"}', values: 1x5}
      - {series: 'tideline_healthy{pipeline="orders"}', values: 1 0x4}
      - {series: 'tideline_held_tables{pipeline="orders"}', values: 0 1x4}
      - {series: 'tideline_problem_age_seconds{pipeline="orders",kind="stalled"}', values: _ 22+60x4}
    alert_rule_test:
      - {alertname: TidelineUnhealthy, eval_time: 0m}
      - alertname: TidelineUnhealthy
        eval_time: 1m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: warning}
            exp_annotations:
              summary: orders needs attention
              description: "`tideline status orders` says what waits, on what, and the command that helps."
      - alertname: TidelineStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {pipeline: orders, kind: stalled, severity: critical}
            exp_annotations:
              summary: orders has not moved for 22s
              description: "`tideline status orders` says what waits, on what, and the command that helps."
      - alertname: TidelineTablesHeld
        eval_time: 3m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: warning}
            exp_annotations:
              summary: The sink of orders refuses 1 of its tables
              description: "Other tables flow. `tideline status orders` names the tables and the cause."

  - name: a table that is not proved equal in time is named
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="orders"}', values: 1x40}
      - {series: 'tideline_audit_deadline_seconds{pipeline="orders",table="Late"}', values: 600x40}
      - {series: 'tideline_audit_deadline_seconds{pipeline="orders",table="Proved"}', values: 600+60x40}
    alert_rule_test:
      - {alertname: TidelineAuditOverdue, eval_time: 15m}
      - alertname: TidelineAuditOverdue
        eval_time: 25m
        exp_alerts:
          - exp_labels: {pipeline: orders, table: Late, severity: warning}
            exp_annotations:
              summary: Table Late of orders has not been proved equal for two audits
              description: "`tideline status orders` shows the audits. If they are too slow, raise audit.rate or audit.every."

  - name: a paused pipeline raises nothing else, and nor does one that was stopped
    interval: 1m
    input_series:
      - {series: 'tideline_running{pipeline="paused"}', values: 0x40}
      - {series: 'tideline_healthy{pipeline="paused"}', values: 0x40}
      - {series: 'tideline_lag_seconds{pipeline="paused"}', values: 600+60x40}
      - {series: 'tideline_retention_headroom_seconds{pipeline="paused"}', values: 9000-60x40}
      - {series: 'tideline_held_keys{pipeline="paused"}', values: 1x40}
      - {series: 'tideline_held_tables{pipeline="paused"}', values: 1x40}
      - {series: 'tideline_dead_letters{pipeline="paused"}', values: 1x40}
      - {series: 'tideline_problems{pipeline="paused"}', values: 1x40}
      - {series: 'tideline_running{pipeline="stopped"}', values: 1x5 0x10 stale}
    promql_expr_test:
      - expr: count_over_time(ALERTS[40m])
        eval_time: 40m
        exp_samples: []
