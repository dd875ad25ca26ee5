# Prometheus rules for the watchdog's metrics. Add this file to rule_files.
groups:
  - name: meshcore
    rules:
      - alert: TrainingFault
        expr: increase(meshcore_faults_total{kind!~"straggler|stalled|terminated"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} has a fault of kind {{ $labels.kind }}. Run meshcore explain on its report."

      # Choose a time above your longest evaluation. A job that was killed leaves its last values.
      - alert: TrainingMakesNoCalls
        expr: >
          min by (job_id) (meshcore_last_call_age_seconds) > 900
          and on (job_id) time() - meshcore_update_timestamp_seconds < 300
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "No rank of job {{ $labels.job_id }} has made a call for {{ $value | humanizeDuration }}."

      - alert: TrainingStraggler
        expr: >
          meshcore_straggler_cost_seconds > 0.1
          and on (job_id) time() - meshcore_update_timestamp_seconds < 300
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.rank_host }} adds {{ $value | humanizeDuration }} to each step of job {{ $labels.job_id }}."
