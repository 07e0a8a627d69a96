# Every replica reports the same sessions and drains, so these rules take their max and not their sum.
groups:
  - name: drainkeeper
    rules:
      - alert: DrainkeeperDown
        expr: absent(drainkeeper_replicas)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No drainkeeper replica is serving.
          description: Proxies route by their cache or their hash, and terminating pods are let go after two quiet minutes.
      - alert: DrainkeeperStoreFailing
        expr: max(drainkeeper_store_failed) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A drainkeeper replica cannot write to its store.
          description: The store is away or full, so new sessions are kept only in memory. The replica's log has the cause.
      # A brief fault is shown for one minute, so this alert fires only for a fault that lasts or recurs.
      - alert: DrainkeeperFault
        expr: max by (kind) (drainkeeper_fault{kind!~"no_.*|handshakes_refused|webhook_unreachable|config_rejected"}) == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A drainkeeper replica has the fault {{ $labels.kind }}.
          description: That replica's log says what it means, and docs/operations.md says how it heals.
      - alert: DrainkeeperNotProtecting
        expr: max by (kind) (drainkeeper_fault{kind=~"no_.*|handshakes_refused|webhook_unreachable|config_rejected"}) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: drainkeeper is running, but sessions are not protected ({{ $labels.kind }}).
          description: "`drainkeeper doctor` has the cause and the fix."
      - alert: DrainkeeperProxiesUnconnected
        expr: min(drainkeeper_proxies{connected="false"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} of the mesh's proxies do not reach drainkeeper, and so pin nothing."
          description: "`drainkeeper doctor` names those that call a labelled Service."
      # Only istiod hears of a rejection, so this metric is istiod's.
      - alert: DrainkeeperConfigRejected
        # The series begins with the first rejection.
        expr: >-
          increase(pilot_total_xds_rejects{type=~"ecds|cds|lds|rds"}[30m]) > 0
          or (pilot_total_xds_rejects{type=~"ecds|cds|lds|rds"} unless pilot_total_xds_rejects offset 30m)
        labels: { severity: warning }
        annotations:
          summary: A proxy has rejected its configuration ({{ $labels.type }}), and may lack drainkeeper's.
          description: "`drainkeeper doctor` names the callers of labelled Services that lack drainkeeper's filters."
      - alert: DrainkeeperReplicasSplit
        expr: min(drainkeeper_replicas) < count(count by (instance) (drainkeeper_replicas))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: drainkeeper's replicas do not all hear each other.
          description: Check that they use the same Valkey.
      - alert: DrainkeeperSessionsLost
        expr: max by (namespace, service) (increase(drainkeeper_sessions_lost_by_service_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A pod of {{ $labels.namespace }}/{{ $labels.service }} was released while it had live sessions.
          description: Run `kubectl get events -A --field-selector reason=SessionsLost`.
      # A Service that was deleted has no series of its own any more.
      - alert: DrainkeeperSessionsLostWithService
        expr: >-
          max(increase(drainkeeper_sessions_lost_total[10m])) > 0
          unless max(increase(drainkeeper_sessions_lost_by_service_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A Service was deleted while its draining pods had live sessions.
          description: Run `kubectl get events -A --field-selector reason=SessionsLost`.
      - alert: DrainkeeperPodsUnprotected
        expr: max by (namespace, service) (drainkeeper_pods_unprotected_by_service) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} pods of {{ $labels.namespace }}/{{ $labels.service }} have no hook."
          description: Deleting them breaks their sessions. `drainkeeper doctor` names them.
      - alert: DrainkeeperOverLimit
        expr: sum by (namespace, service) (rate(drainkeeper_over_limit_by_service_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: New sessions of {{ $labels.namespace }}/{{ $labels.service }} are being served unpinned.
          description: It has reached maxSessions or maxStreams, memory is short, or ids are longer than 4,096 bytes.
      - alert: DrainkeeperRequestsMissOwner
        expr: >-
          sum by (namespace, service) (rate(drainkeeper_requests_landed_elsewhere_by_service_total[5m]))
          > 0.01 * sum by (namespace, service) (rate(drainkeeper_requests_pinned_by_service_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than 1% of the pinned requests to {{ $labels.namespace }}/{{ $labels.service }} are answered by another pod.
          description: A proxy lacks the owner among its endpoints. Run `drainkeeper doctor`.
      - alert: DrainkeeperNodeGateOverdue
        expr: max(drainkeeper_node_gate_nodes_overdue) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes have been gated for longer than nodeGate.warnAfter."
          description: "`drainkeeper status` says which DaemonSet each waits for."
      - alert: DrainkeeperWorkloadStopped
        expr: max(drainkeeper_restart_guard_workloads_stopped) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The restart guard has stopped {{ $value }} workloads.
          description: "`drainkeeper status` has the cause, and `drainkeeper resume` lifts a stop."
