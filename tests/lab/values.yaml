webhook: { outlastEvictionsBy: [upgrader] }
jobs: { enabled: true }
startup: { enabled: true }
# The tests make these DaemonSets, and each selects only its own test's nodes.
nodeGate:
  enabled: true
  daemonSets: [gate-join/cni, gate-rules/cni, gate-rules/intolerant]
  warnAfter: 3s
restartGuard:
  enabled: true
  conditions:
    oom-loop: failures.filter(f, f.reason == 'OOMKilled' && f.age < duration('10m')).size() >= 3
