# The alerts that wait for days. Evaluating every rule once a minute would take too long.
rule_files: [../../packaging/mica.rules.yml]
evaluation_interval: 1h
tests:
  # Nobody has ever looked after store `new`. For store `kept`, one of two nodes does.
  - interval: 1h
    input_series:
      - {series: 'mica_store_info{store="new",instance="c"}', values: 1+0x200}
      - {series: 'mica_store_info{store="kept",instance="a"}', values: 1+0x200}
      - {series: 'mica_store_info{store="kept",instance="b"}', values: 1+0x200}
      - {series: 'mica_gc_age_seconds{store="kept",instance="b"}', values: 9+0x200}
      - {series: 'mica_verify_age_seconds{store="kept",instance="b"}', values: 9+0x200}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 2d, exp_samples: []}
      - expr: count by (alertname, store) (ALERTS{alertstate="firing"})
        eval_time: 8d1h
        exp_samples:
          - {labels: '{alertname="MicaGcNeverRan",store="new"}', value: 1}
          - {labels: '{alertname="MicaVerifyNeverRan",store="new"}', value: 1}
