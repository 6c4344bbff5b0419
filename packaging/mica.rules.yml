# Alert rules for Prometheus. They expect the daemons to be scraped as the job `mica`.
groups:
  - name: mica
    rules:
      - alert: MicaDown
        expr: up{job="mica"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} does not answer, so its disks may be paused."
      - alert: MicaDiskStopped
        expr: mica_disk_state{state=~"fenced|failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Disk {{ $labels.disk }} is {{ $labels.state }}. Run `mica status`."
      - alert: MicaDiskBehind
        expr: mica_disk_state{state="behind"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The newest writes to disk {{ $labels.disk }} exist only on {{ $labels.instance }}."
      - alert: MicaDiskWithoutMirror
        expr: mica_disk_mirror_state{state="in-sync"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Disk {{ $labels.disk }} has no mirror in sync, so its flushes are slow. Run `mica status` and `mica node ls`."
      - alert: MicaMirrorNearlyFull
        expr: mica_mirrored_log_bytes / mica_log_limit_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will soon have no room for the logs of other nodes. Raise its log-limit, or add a node."
      - alert: MicaDiskErrors
        expr: increase(mica_disk_errors_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A {{ $labels.op }} of disk {{ $labels.disk }} has failed. Run `mica status` and `mica verify --data`."
      - alert: MicaLogNearlyFull
        expr: mica_log_bytes / mica_log_limit_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Uploads on {{ $labels.instance }} do not keep up, and writes will wait."
      - alert: MicaEphemeralLogNearlyFull
        expr: mica_ephemeral_log_bytes / mica_log_limit_bytes > 0.8
        labels: {severity: warning}
        annotations:
          summary: "Writes to the ephemeral disks on {{ $labels.instance }} will wait until one is detached."
      - alert: MicaStoreFailing
        expr: sum without (kind) (rate(mica_store_errors_total[5m])) / sum without (kind) (rate(mica_store_requests_total[5m])) > 0.3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Many requests from {{ $labels.instance }} to the store fail. Run `mica doctor`."
      # A schedule skips a disk that has not changed, so this needs recent writes.
      - alert: MicaSnapshotOverdue
        expr: >-
          mica_disk_snapshot_age_seconds > 2 * mica_disk_snapshot_interval_seconds
          and ignoring (op) increase(mica_disk_bytes_total{op="write"}[2h]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Disk {{ $labels.disk }} has had no snapshot for {{ $value | humanizeDuration }}. Run `mica service logs`."
      # Any one node of a store can do these three, so the newest run counts.
      - alert: MicaCopyOverdue
        expr: min by (store, destination) (mica_copy_age_seconds) > 26 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Store {{ $labels.store }} has not been copied to {{ $labels.destination }} for {{ $value | humanizeDuration }}. Run `mica store copy`."
      - alert: MicaCopyFailing
        expr: >-
          increase(mica_copy_runs_total{result="failed"}[6h]) > 0
          unless ignoring (result) increase(mica_copy_runs_total{result="ok"}[6h]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No copy from {{ $labels.instance }} has succeeded in 6 hours. Run `journalctl -u mica-copy`."
      - alert: MicaGcOverdue
        expr: min by (store) (mica_gc_age_seconds) > 3 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Store {{ $labels.store }} has had no GC for {{ $value | humanizeDuration }}. Run `mica gc`."
      - alert: MicaVerifyOverdue
        expr: min by (store) (mica_verify_age_seconds) > 15 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Store {{ $labels.store }} has not been verified for {{ $value | humanizeDuration }}. Run `mica verify`."
      - alert: MicaGcNeverRan
        expr: max by (store) (mica_store_info) unless on (store) mica_gc_age_seconds
        for: 3d
        labels: {severity: warning}
        annotations:
          summary: "No node reports a GC of store {{ $labels.store }}. Run `mica gc`, and scrape the node that does."
      - alert: MicaVerifyNeverRan
        expr: max by (store) (mica_store_info) unless on (store) mica_verify_age_seconds
        for: 8d
        labels: {severity: warning}
        annotations:
          summary: "No node reports a verification of store {{ $labels.store }}. Run `mica verify`."
      - alert: MicaStoreDamaged
        expr: mica_verify_problems > 0
        labels: {severity: critical}
        annotations:
          summary: "The last `mica verify` on {{ $labels.instance }} has found damage. Run it there again for the details."
