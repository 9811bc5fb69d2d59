# Example Prometheus rules for a scrape job named "pts".
groups:
  - name: pts
    rules:
      - alert: PtsLag
        expr: pts_subordinate_lag_seconds > 10
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subordinate }} is over 10 s behind; `pts top` names the bottleneck"
      - alert: PtsSubordinateDown
        expr: pts_subordinate_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.subordinate }} is not receiving; `pts status` says why"
      - alert: PtsMasterDown
        expr: pts_master_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "This subordinate has no master connected; `pts status` says why"
      - alert: PtsFilesFailing
        expr: pts_failing_files > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Some files cannot be replicated; `pts status` lists them"
      - alert: PtsHookLag
        expr: pts_hook_lag_seconds > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "ON_ARRIVAL is over ten minutes behind; `pts status` says why"
      - alert: PtsDaemonDown
        expr: up{job="pts"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "ptsd does not answer"
      - alert: PtsPoolShortOfCopies
        expr: max(pts_pool_tables_short_of_copies) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Some tables lack copies; `pts pool status` lists them"
      - alert: PtsPoolUnavailable
        expr: max(pts_pool_tables_unreadable) > 0 or max(pts_pool_frozen) > 0 or max(pts_pool_healthy) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Some tables cannot be read; `pts pool status` says why"
