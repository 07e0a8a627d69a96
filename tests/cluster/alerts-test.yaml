# For `promtool test rules`.
rule_files: [../../deploy/helm/drainkeeper/files/alerts.yaml]
tests:
  # Two healthy replicas raise nothing, also when one of them is scraped twice.
  - interval: 1m
    input_series:
      - { series: 'drainkeeper_replicas{instance="a",job="pods"}', values: 2+0x60 }
      - { series: 'drainkeeper_replicas{instance="a",job="monitor"}', values: 2+0x60 }
      - { series: 'drainkeeper_replicas{instance="b"}', values: 2+0x60 }
      - { series: drainkeeper_store_failed, values: 0+0x60 }
      - { series: 'drainkeeper_proxies{connected="false"}', values: 0+0x60 }
      - { series: drainkeeper_sessions_lost_total, values: 3+0x60 }
      - { series: 'drainkeeper_sessions_lost_by_service_total{namespace="shop",service="chat"}', values: 3+0x60 }
      - { series: 'drainkeeper_requests_pinned_by_service_total{namespace="shop",service="chat"}', values: 0+1000x60 }
      - { series: 'drainkeeper_requests_landed_elsewhere_by_service_total{namespace="shop",service="chat"}', values: 0+1x60 }
    promql_expr_test:
      - { expr: count(ALERTS), eval_time: 50m, exp_samples: [] }
  # Each of the others fires, and those of a Service name it.
  - interval: 1m
    input_series:
      - { series: 'drainkeeper_replicas{instance="a"}', values: 1+0x60 }
      - { series: 'drainkeeper_replicas{instance="b"}', values: 1+0x60 }
      - { series: drainkeeper_store_failed, values: 1+0x60 }
      - { series: 'drainkeeper_fault{kind="store_full"}', values: 1+0x60 }
      - { series: 'drainkeeper_fault{kind="no_mesh_roots"}', values: 1+0x60 }
      - { series: 'drainkeeper_proxies{connected="false"}', values: 4+0x60 }
      - { series: 'pilot_total_xds_rejects{type="cds"}', values: _x40 1+0x20 }
      - { series: drainkeeper_sessions_lost_total, values: 0+1x60 }
      - { series: 'drainkeeper_sessions_lost_by_service_total{namespace="shop",service="chat"}', values: 0+1x60 }
      - { series: 'drainkeeper_pods_unprotected_by_service{namespace="shop",service="chat"}', values: 2+0x60 }
      - { series: 'drainkeeper_over_limit_by_service_total{namespace="shop",service="chat"}', values: 0+5x60 }
      - { series: 'drainkeeper_requests_pinned_by_service_total{namespace="shop",service="chat"}', values: 0+1000x60 }
      - { series: 'drainkeeper_requests_landed_elsewhere_by_service_total{namespace="shop",service="chat"}', values: 0+50x60 }
      - { series: drainkeeper_node_gate_nodes_overdue, values: 1+0x60 }
      - { series: drainkeeper_restart_guard_workloads_stopped, values: 1+0x60 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: [{ labels: "{}", value: 12 }]
      - expr: count(ALERTS{alertstate="firing", namespace="shop", service="chat"})
        eval_time: 50m
        exp_samples: [{ labels: "{}", value: 4 }]
  - interval: 1m
    input_series:
      - { series: drainkeeper_sessions_lost_total, values: 0+1x10 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing", alertname=~"DrainkeeperDown|DrainkeeperSessionsLostWithService"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 2 }]
