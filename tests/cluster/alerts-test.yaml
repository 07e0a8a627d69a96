# For `promtool test rules`.
rule_files: [../../deploy/helm/drainkeeper/files/alerts.yaml]
tests:
  # Two healthy replicas raise nothing.
  - interval: 1m
    input_series:
      - { series: 'drainkeeper_replicas{pod="a"}', values: 2+0x60 }
      - { series: 'drainkeeper_replicas{pod="b"}', values: 2+0x60 }
      - { series: drainkeeper_store_failed, values: 0+0x60 }
      - { series: drainkeeper_sessions_lost_total, values: 3+0x60 }
      - { series: 'drainkeeper_requests_total{route="pinned"}', values: 0+1000x60 }
      - { series: drainkeeper_requests_landed_elsewhere_total, values: 0+1x60 }
    promql_expr_test:
      - { expr: count(ALERTS), eval_time: 50m, exp_samples: [] }
  # Each of the others fires.
  - interval: 1m
    input_series:
      - { series: 'drainkeeper_replicas{pod="a"}', values: 1+0x60 }
      - { series: 'drainkeeper_replicas{pod="b"}', values: 1+0x60 }
      - { series: drainkeeper_store_failed, values: 1+0x60 }
      - { series: drainkeeper_sessions_lost_total, values: 0+1x60 }
      - { series: drainkeeper_pods_unprotected, values: 2+0x60 }
      - { series: 'drainkeeper_fault{kind="store_full"}', values: 1+0x60 }
      - { series: drainkeeper_sessions_over_limit_total, values: 0+5x60 }
      - { series: drainkeeper_requests_unfollowed_total, values: 0+0x60 }
      - { series: 'drainkeeper_requests_total{route="pinned"}', values: 0+1000x60 }
      - { series: drainkeeper_requests_landed_elsewhere_total, values: 0+50x60 }
      - { series: drainkeeper_node_gate_nodes_overdue, values: 1+0x60 }
      - { series: drainkeeper_restart_guard_workloads_stopped, values: 1+0x60 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: [{ labels: "{}", value: 9 }]
  - interval: 1m
    input_series:
      - { series: up, values: 0+0x10 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing", alertname="DrainkeeperDown"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 1 }]
