# The coordinator runs from this image, and every protected pod copies its hook from it.
# `make image` builds drainkeeper:dev; push it where all of the cluster's namespaces can pull it.
image:
  repository: drainkeeper
  tag: dev
  pullPolicy: IfNotPresent
imagePullSecrets: []

# No drain lasts longer, whatever a Service's max-drain says.
maxDrainCeiling: 24h
# How long a routing change may take to reach the last proxy. No pod is released sooner.
settle: 2s
# Past this many sessions in one Service, new ones are served unpinned.
maxSessions: 1000000
# Past this many open requests to one Service, on one replica, new ones are routed but not followed.
maxStreams: 100000
clusterDomain: cluster.local
logLevel: info

cache:
  # Proxies remember each session's owner for 5 s, and for longer while no coordinator answers.
  enabled: true

ha:
  # Several replicas on a Valkey. When false, one replica with an embedded store.
  enabled: true
  replicas: 2

valkey:
  # Your own Valkey or Redis, 6.2 or later; docs/store.md has the forms. When empty, the chart runs one.
  url: ""
  # A Secret with the key `password`, and `sentinel-password` if the Sentinels ask for one.
  passwordSecret: ""
  # A Secret with the key `ca.crt`. A rediss:// URL needs it, since the image has no roots of its own.
  caSecret: ""
  image:
    repository: valkey/valkey
    tag: "8.1"
    pullPolicy: IfNotPresent
  podSecurityContext: { runAsUser: 999, runAsGroup: 999, fsGroup: 999 }
  resources:
    requests: { cpu: 50m, memory: 64Mi }

api:
  # RBAC subjects, such as { kind: Group, name: developers }, who may use the drainkeeper command besides the cluster's
  # admins. They may then port-forward to any pod in this namespace.
  clients: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers. Empty for any.
  metricsFrom: []
  plainEnvoyFrom:
    - namespaceSelector: {}
      podSelector: { matchLabels: { drainkeeper.io/proxy: "true" } }

istio:
  # When true, drainkeeper uses Istio if and when it finds one.
  enabled: true
  rootNamespace: istio-system
  # The namespaces whose sidecars and gateways keep sessions; empty for the whole mesh.
  # Adding or removing one cuts the long streams of its proxies, once.
  namespaces: []

plainEnvoy:
  # Serves xDS and ext_proc on port 7071, in plain text and to any caller that networkPolicy.plainEnvoyFrom lets in.
  enabled: false

webhook:
  # Pods here never get the hook.
  excludedNamespaces: [kube-system]
  # Users whose evictions drainkeeper.io/outlast-evictions lengthens, besides those whose name ends in
  # cluster-autoscaler. For example: system:serviceaccount:kube-system:descheduler.
  outlastEvictionsBy: []

# A volume claim for the chart's Valkey, or for the one replica. It keeps the sessions when all of drainkeeper's pods are
# replaced at once.
persistence:
  enabled: false
  size: 1Gi
  storageClass: ""

monitoring:
  # For the Prometheus Operator: a ServiceMonitor and a PrometheusRule, with these labels.
  serviceMonitor: false
  alerts: false
  labels: {}
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false

# Unless you set limits.memory, it is 1Gi plus 2Ki for each of maxSessions, or twice requests.memory if that is more.
# Near the limit, new sessions are served unpinned. `resources: null` sets no request and no limit.
resources:
  requests: { cpu: 100m, memory: 128Mi }
priorityClassName: ""
nodeSelector: {}
tolerations: []
podAnnotations: {}

# The rest of a pod's life. Each module is off until enabled, and has only its own RBAC.
jobs:
  # Sidecars end when the work has, in pods and namespaces labelled drainkeeper.io/finish-sidecars.
  enabled: false
  # Whether sidecars are made native: true, false, or auto for Kubernetes 1.33 and later.
  nativeSidecars: auto
startup:
  # The annotations drainkeeper.io/wait-for and drainkeeper.io/post-start.
  enabled: false
  nativeSidecars: auto
nodeGate:
  # A node takes pods only while these DaemonSets, each NAMESPACE/NAME, are ready on it.
  enabled: false
  daemonSets: [istio-system/istio-cni-node]
  # A node that is gated for longer raises an Event and a metric.
  warnAfter: 5m
restartGuard:
  # The annotation drainkeeper.io/restart-unless.
  enabled: false
  # Only say, in Events, what would be stopped.
  dryRun: false
  # CEL conditions that the annotation can name. One called security-denial replaces the built-in one.
  conditions: {}
  #   oom-loop: failures.filter(f, f.reason == 'OOMKilled' && f.age < duration('10m')).size() >= 3
  # More text that marks a create or start error as a security-denial, in any letter case.
  denialPhrases: []
