# Prometheus alert rules for Tideline. docs/reference/metrics.md describes the metrics.
#
# Several workers can report one pipeline, so the rules take the worst value. Only
# TidelineIdleRetentionRunningOut fires for a pipeline that is paused or stopped.
groups:
  - name: tideline
    rules:
      - alert: TidelineUnhealthy
        # The verdict of `tideline status`, as soon as it is given.
        expr: min by (pipeline) (tideline_healthy) == 0 and on (pipeline) max by (pipeline) (tideline_running) == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pipeline }} needs attention"
          description: "`tideline status {{ $labels.pipeline }}` says what waits, on what, and the command that helps."

      - alert: TidelineStalled
        expr: max by (pipeline, kind) (tideline_problem_age_seconds{kind=~"stalled|metadata"}) and on (pipeline) max by (pipeline) (tideline_running) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.pipeline }} has not moved for {{ $value | humanizeDuration }}"
          description: "`tideline status {{ $labels.pipeline }}` says what waits, on what, and the command that helps."

      - alert: TidelineRetentionRunningOut
        # The shortest retention is a day, and status warns at a quarter of it.
        expr: min by (pipeline) (tideline_retention_headroom_seconds) < 6 * 3600 and on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.pipeline }} loses unread changes in {{ $value | humanizeDuration }}"
          description: "Raise the change stream's retention_period now. Then run `tideline status {{ $labels.pipeline }}`."

      - record: pipeline:retention_deadline_seconds:last
        # No worker reports a stopped pipeline for long, so this repeats its last report until a day past the deadline.
        expr: >-
          min by (pipeline) (tideline_retention_deadline_seconds)
          or on (pipeline) last_over_time(pipeline:retention_deadline_seconds:last[1d]) > time() - 86400 < +Inf

      - alert: TidelineIdleRetentionRunningOut
        # Someone has to notice and start it, so this warns earlier than for a pipeline that runs.
        expr: pipeline:retention_deadline_seconds:last - time() < 12 * 3600 unless on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.pipeline }} is not running, and loses unread changes in {{ $value | humanizeDuration }}"
          description: "Resume or start it, or raise the change stream's retention_period. If it was deleted, silence this."

      - alert: TidelinePipelineSilent
        # It was running when it was last reported.
        expr: last_over_time((max by (pipeline) (tideline_running))[6h:15s]) == 1 unless on (pipeline) tideline_running
        for: 15s
        labels:
          severity: critical
        annotations:
          summary: "No worker reports on {{ $labels.pipeline }}"
          description: "Start tideline-worker, or see why it cannot be scraped. Then run `tideline status {{ $labels.pipeline }}`."

      - alert: TidelineLagHigh
        expr: max by (pipeline) (tideline_lag_seconds) > 300 and on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The watermark of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind"
          description: "`tideline status {{ $labels.pipeline }}` shows what it waits for."

      - alert: TidelineKeysHeld
        expr: max by (pipeline) (tideline_held_keys) > 0 and on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The sink of {{ $labels.pipeline }} refuses {{ $value }} of its rows"
          description: "Other rows flow. `tideline keys {{ $labels.pipeline }}` shows the rows and the sink's errors."

      - alert: TidelineTablesHeld
        expr: max by (pipeline) (tideline_held_tables) > 0 and on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The sink of {{ $labels.pipeline }} refuses {{ $value }} of its tables"
          description: "Other tables flow. `tideline status {{ $labels.pipeline }}` names the tables and the cause."

      - alert: TidelineDeadLetters
        expr: max by (pipeline) (tideline_dead_letters) > 0 and on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The dead-letter table has {{ $value }} of the changes of {{ $labels.pipeline }}"
          description: "They are not in the sink. Redrive or purge them with `tideline dead-letters`."

      - alert: TidelineSinkFailing
        # Bad changes are left to TidelineKeysHeld and TidelineDeadLetters.
        expr: sum by (pipeline, class) (rate(tideline_sink_errors_total{class!="badChange"}[5m])) > 0 and on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Writes of {{ $labels.pipeline }} keep failing, with errors of class {{ $labels.class }}"
          description: "`tideline status {{ $labels.pipeline }}` says what to fix. Delivery then resumes by itself."

      - alert: TidelineAuditOverdue
        expr: max by (pipeline, table) (tideline_audit_deadline_seconds) < time() and on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Table {{ $labels.table }} of {{ $labels.pipeline }} has not been proved equal for two audits"
          description: "`tideline status {{ $labels.pipeline }}` shows the audits. If they are too slow, raise audit.rate or audit.every."

      - alert: TidelineProblem
        expr: max by (pipeline) (tideline_problems) > 0 and on (pipeline) max by (pipeline) (tideline_running) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The status of {{ $labels.pipeline }} lists a problem"
          description: "`tideline status {{ $labels.pipeline }}` gives its cause and what to do."
