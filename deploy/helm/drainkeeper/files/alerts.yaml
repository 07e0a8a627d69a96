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
        expr: max by (kind) (drainkeeper_fault) == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A drainkeeper replica has the fault {{ $labels.kind }}.
          description: That replica's log says what it means, and docs/operations.md says how it heals.
      - alert: DrainkeeperReplicasSplit
        expr: min(drainkeeper_replicas) < count(drainkeeper_replicas)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: drainkeeper's replicas do not all hear each other.
          description: Check that they use the same Valkey.
      - alert: DrainkeeperSessionsLost
        expr: max(increase(drainkeeper_sessions_lost_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A pod was released while it had live sessions.
          description: Run `kubectl get events -A --field-selector reason=SessionsLost`.
      - alert: DrainkeeperPodsUnprotected
        expr: max(drainkeeper_pods_unprotected) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} pods of labelled Services have no hook."
          description: Deleting them breaks their sessions. `drainkeeper doctor` names them.
      - alert: DrainkeeperOverLimit
        expr: >-
          sum(rate(drainkeeper_sessions_over_limit_total[5m])) + sum(rate(drainkeeper_requests_unfollowed_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: New sessions are being served unpinned.
          description: A Service has reached maxSessions or maxStreams, memory is short, or ids are longer than 4,096 bytes.
      - alert: DrainkeeperRequestsMissOwner
        expr: >-
          sum(rate(drainkeeper_requests_landed_elsewhere_total[5m]))
          > 0.01 * sum(rate(drainkeeper_requests_total{route="pinned"}[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than 1% of pinned requests are answered by another pod.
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
