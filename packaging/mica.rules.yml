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
