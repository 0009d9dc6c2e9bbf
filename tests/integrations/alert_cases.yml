# For `promtool test rules`. Each case has series on both sides of its rules' thresholds.
rule_files: [../../examples/prometheus/alerts.yml]
tests:
  - name: all is well, with a held backlog, a paused queue and a few failures
    interval: 1m
    input_series:
      - {series: 'up{job="treadle"}', values: 1x20}
      - {series: treadle_store_full, values: 0x20}
      - {series: treadle_store_used_bytes, values: 89x20}
      - {series: treadle_store_limit_bytes, values: 100x20}
      - {series: 'treadle_unserved_tasks{queue="q"}', values: 1x20}
      - {series: 'treadle_queue_paused{queue="q"}', values: 1x20}
      - {series: 'treadle_oldest_ready_age_seconds{queue="q"}', values: 9000x20}
      - {series: 'treadle_oldest_startable_age_seconds{queue="q"}', values: 299x20}
      - {series: treadle_lost_workers, values: 0x20}
      - {series: treadle_overdue_schedules, values: 0x20}
      - {series: 'treadle_task_failed_total{task="busy"}', values: 0+4x20}
      - {series: 'treadle_task_completed_total{task="busy"}', values: 0+96x20}
      - {series: 'treadle_task_failed_total{task="rare"}', values: 0x10 1x9}
      - {series: 'treadle_task_completed_total{task="rare"}', values: 0x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: all is wrong
    interval: 1m
    input_series:
      - {series: 'up{job="treadle"}', values: 0x20}
      - {series: treadle_store_full, values: 0x17 1 0 0}
      - {series: treadle_store_used_bytes, values: 91x20}
      - {series: treadle_store_limit_bytes, values: 100x20}
      - {series: 'treadle_unserved_tasks{queue="q"}', values: 1x20}
      - {series: 'treadle_queue_paused{queue="q"}', values: 0x20}
      - {series: 'treadle_oldest_startable_age_seconds{queue="q"}', values: 301x20}
      - {series: treadle_lost_workers, values: 1x20}
      - {series: treadle_overdue_schedules, values: 1x20}
      - {series: 'treadle_task_failed_total{task="busy"}', values: 0+6x20}
      - {series: 'treadle_task_completed_total{task="busy"}', values: 0+94x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TreadleUnreachable"}', value: 1}
          - {labels: '{alertname="TreadleStoreFull"}', value: 1}
          - {labels: '{alertname="TreadleStoreNearlyFull"}', value: 1}
          - {labels: '{alertname="TreadleNoWorker"}', value: 1}
          - {labels: '{alertname="TreadleJobsWaiting"}', value: 1}
          - {labels: '{alertname="TreadleWorkerLost"}', value: 1}
          - {labels: '{alertname="TreadleTaskFailing"}', value: 1}
          - {labels: '{alertname="TreadleScheduleOverdue"}', value: 1}
    alert_rule_test:
      - alertname: TreadleStoreNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The store uses 91% of its memory or disk.}
