# Alert rules for Treadle's metrics. Name this file under `rule_files`, and fit the thresholds to your jobs.
# The first rule expects the scrape job to be called `treadle`.
groups:
  - name: treadle
    rules:
      - alert: TreadleUnreachable
        expr: up{job="treadle"} == 0 or absent(up{job="treadle"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Treadle's metrics cannot be read. The store or the dashboard is down, and no other alert can fire.

      - alert: TreadleStoreFull
        expr: max_over_time(treadle_store_full[5m]) == 1
        labels: {severity: critical}
        annotations:
          summary: The store is out of memory or disk, and takes no new jobs.

      - alert: TreadleStoreNearlyFull
        expr: treadle_store_used_bytes / treadle_store_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store uses {{ $value | humanizePercentage }} of its memory or disk.

      - alert: TreadleNoWorker
        expr: treadle_unserved_tasks > 0 and treadle_queue_paused == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Queue {{ $labels.queue }} has ready jobs that no live worker would take.

      - alert: TreadleJobsWaiting
        expr: treadle_oldest_startable_age_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job in queue {{ $labels.queue }} could start, and has waited over 5 minutes.

      - alert: TreadleWorkerLost
        expr: treadle_lost_workers > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A worker stopped without shutting down. `treadle workers` names it.

      - alert: TreadleTaskFailing
        expr: |
          increase(treadle_task_failed_total[15m]) >= 5
          and increase(treadle_task_failed_total[15m]) > increase(treadle_task_completed_total[15m]) / 19
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the jobs of {{ $labels.task }} failed for good in the last 15 minutes.

      - alert: TreadleScheduleOverdue
        expr: treadle_overdue_schedules > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A schedule's time has passed, and no worker has made its job. `treadle schedules` names it.
