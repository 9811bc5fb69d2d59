rule_files: [../packaging/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'pts_subordinate_lag_seconds{subordinate="west"}', values: 10x3 11x9}
      - {series: 'pts_subordinate_up{subordinate="west"}', values: 1x3 0x9}
      - {series: pts_master_up, values: 1x3 0x9}
      - {series: pts_failing_files, values: 0x3 2x9}
      - {series: pts_hook_lag_seconds, values: 600x3 601x9}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 3m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 10m, exp_samples: [{value: 5}]}
