# Prometheus alert rules for Tideline. docs/metrics.md describes the metrics.
#
# A pipeline's gauges come from whichever workers ran its recent rounds, so the
# rules take the worst value over workers.
groups:
  - name: tideline
    rules:
      - alert: TidelineRetentionRunningOut
        # The shortest retention is a day, and status warns at a quarter of it.
        expr: min by (pipeline) (tideline_retention_headroom_seconds) < 6 * 3600
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.pipeline }} loses unread changes in {{ $value | humanizeDuration }}"
          description: "Raise the change stream's retention_period now. Then run `tideline status {{ $labels.pipeline }}`."

      - alert: TidelinePipelineSilent
        expr: max by (pipeline) (max_over_time(tideline_lag_seconds[6h])) unless on (pipeline) tideline_lag_seconds
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No worker reports on {{ $labels.pipeline }}"
          description: "It has stopped or completed, or has lost its workers, Temporal or its metadata database. Run `tideline status {{ $labels.pipeline }}`."

      - alert: TidelineLagHigh
        expr: max by (pipeline) (tideline_lag_seconds) > 300
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The watermark of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind"
          description: "`tideline status {{ $labels.pipeline }}` shows what it waits for."

      - alert: TidelineKeysHeld
        expr: max by (pipeline) (tideline_held_keys) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The sink of {{ $labels.pipeline }} refuses {{ $value }} of its rows"
          description: "Other rows flow. `tideline keys {{ $labels.pipeline }}` shows the rows and the sink's errors."

      - alert: TidelineDeadLetters
        expr: max by (pipeline) (tideline_dead_letters) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The dead-letter table has {{ $value }} of the changes of {{ $labels.pipeline }}"
          description: "They are not in the sink. Redrive or purge them with `tideline dead-letters`."

      - alert: TidelineSinkFailing
        # Bad changes are left to TidelineKeysHeld and TidelineDeadLetters.
        expr: sum by (pipeline, class) (rate(tideline_sink_errors_total{class!="badChange"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Writes of {{ $labels.pipeline }} keep failing, with errors of class {{ $labels.class }}"
          description: "`tideline status {{ $labels.pipeline }}` says what to fix. Delivery then resumes by itself."

      - alert: TidelineProblem
        expr: max by (pipeline) (tideline_problems) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The status of {{ $labels.pipeline }} lists a problem"
          description: "`tideline status {{ $labels.pipeline }}` gives its cause and what to do."
