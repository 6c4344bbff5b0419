rule_files: [../../packaging/mica.rules.yml]
tests:
  # The node `ill` has every fault, and the node `well` none.
  - interval: 1m
    input_series:
      - {series: 'up{job="mica",instance="ill"}', values: 0+0x20}
      - {series: 'up{job="mica",instance="well"}', values: 1+0x20}
      - {series: 'mica_disk_state{instance="ill",disk="a",state="fenced"}', values: 1+0x20}
      - {series: 'mica_disk_state{instance="ill",disk="b",state="behind"}', values: 1+0x20}
      - {series: 'mica_disk_state{instance="well",disk="c",state="behind"}', values: 0+0x17 1+0x2}
      - {series: 'mica_disk_state{instance="well",disk="c",state="failed"}', values: 0+0x20}
      - {series: 'mica_disk_errors_total{instance="ill",disk="a",op="read"}', values: 0+1x20}
      - {series: 'mica_disk_errors_total{instance="well",disk="c",op="read"}', values: 3+0x20}
      - {series: 'mica_log_bytes{instance="ill"}', values: 87+0x20}
      - {series: 'mica_log_bytes{instance="well"}', values: 50+0x20}
      - {series: 'mica_ephemeral_log_bytes{instance="ill"}', values: 87+0x20}
      - {series: 'mica_log_limit_bytes{instance="ill"}', values: 100+0x20}
      - {series: 'mica_log_limit_bytes{instance="well"}', values: 100+0x20}
      - {series: 'mica_store_requests_total{instance="ill",kind="put"}', values: 0+10x20}
      - {series: 'mica_store_errors_total{instance="ill",kind="put"}', values: 0+9x20}
      - {series: 'mica_store_requests_total{instance="well",kind="put"}', values: 0+100x20}
      - {series: 'mica_store_errors_total{instance="well",kind="put"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 20m
        exp_samples: [{labels: '{instance="ill"}', value: 7}]

  # All four disks are to have a snapshot every hour. Only `late` has changed and has none.
  - interval: 1m
    input_series:
      - {series: 'mica_disk_snapshot_interval_seconds{disk="late"}', values: 3600+0x60}
      - {series: 'mica_disk_snapshot_age_seconds{disk="late"}', values: 7000+60x60}
      - {series: 'mica_disk_bytes_total{disk="late",op="write"}', values: 0+1x60}
      - {series: 'mica_disk_snapshot_interval_seconds{disk="punctual"}', values: 3600+0x60}
      - {series: 'mica_disk_snapshot_age_seconds{disk="punctual"}', values: 0+60x60}
      - {series: 'mica_disk_bytes_total{disk="punctual",op="write"}', values: 0+1x60}
      - {series: 'mica_disk_snapshot_interval_seconds{disk="idle"}', values: 3600+0x60}
      - {series: 'mica_disk_snapshot_age_seconds{disk="idle"}', values: 90000+60x60}
      - {series: 'mica_disk_bytes_total{disk="idle",op="write"}', values: 5+0x60}
      - {series: 'mica_disk_bytes_total{disk="idle",op="read"}', values: 0+1x60}
      - {series: 'mica_disk_snapshot_interval_seconds{disk="woken"}', values: 3600+0x60}
      - {series: 'mica_disk_snapshot_age_seconds{disk="woken"}', values: 90000+60x55 0+60x4}
      - {series: 'mica_disk_bytes_total{disk="woken",op="write"}', values: 5+0x50 6+1x9}
    promql_expr_test:
      - expr: count by (alertname, disk) (max_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples: [{labels: '{alertname="MicaSnapshotOverdue",disk="late"}', value: 1}]

  # Store `old` is overdue and damaged. In store `kept`, node b has taken over from node a.
  - interval: 1m
    input_series:
      - {series: 'mica_copy_age_seconds{store="old",instance="c",destination="x"}', values: 100000+60x20}
      - {series: 'mica_gc_age_seconds{store="old",instance="c"}', values: 300000+60x20}
      - {series: 'mica_verify_age_seconds{store="old",instance="c"}', values: 1400000+60x20}
      - {series: 'mica_copy_runs_total{store="old",instance="c",result="failed"}', values: 0+1x20}
      - {series: 'mica_copy_runs_total{store="old",instance="c",result="ok"}', values: 5+0x20}
      - {series: 'mica_copy_runs_total{store="kept",instance="b",result="failed"}', values: 0+1x20}
      - {series: 'mica_copy_runs_total{store="kept",instance="b",result="ok"}', values: 0+1x20}
      - {series: 'mica_verify_problems{store="old",instance="c"}', values: 2+0x20}
      - {series: 'mica_copy_age_seconds{store="kept",instance="a",destination="x"}', values: 100000+60x20}
      - {series: 'mica_gc_age_seconds{store="kept",instance="a"}', values: 300000+60x20}
      - {series: 'mica_verify_age_seconds{store="kept",instance="a"}', values: 1400000+60x20}
      - {series: 'mica_copy_age_seconds{store="kept",instance="b",destination="x"}', values: 86400+60x20}
      - {series: 'mica_gc_age_seconds{store="kept",instance="b"}', values: 108000+60x20}
      - {series: 'mica_verify_age_seconds{store="kept",instance="b"}', values: 630000+60x20}
      - {series: 'mica_verify_problems{store="kept",instance="b"}', values: 0+0x20}
    promql_expr_test:
      - expr: count by (alertname, store) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MicaCopyOverdue",store="old"}', value: 1}
          - {labels: '{alertname="MicaCopyFailing",store="old"}', value: 1}
          - {labels: '{alertname="MicaGcOverdue",store="old"}', value: 1}
          - {labels: '{alertname="MicaVerifyOverdue",store="old"}', value: 1}
          - {labels: '{alertname="MicaStoreDamaged",store="old"}', value: 1}
