# The coordinator runs from this image, and every protected pod copies its hook from it.
# `make image` builds drainkeeper:dev; push it where all of the cluster's namespaces can pull it.
image:
  repository: drainkeeper
  tag: dev
  pullPolicy: IfNotPresent
# For the chart's own pods. webhook.imagePullSecrets is for protected pods.
imagePullSecrets: []

# The longest that any drain may last, even if a Service's max-drain is longer.
maxDrainCeiling: 24h
# How long a routing change may take to reach every proxy. A draining pod is held for this long even if it has no
# sessions.
settle: 2s
# The most sessions of one Service. Beyond that, a new session replaces one that its pod may have lost (dormant) or
# whose id no client has sent back (unreturned). If there is none, it is served unpinned, so the balancer picks its pod.
maxSessions: 1000000
# The most open requests that one replica follows for one Service. Past that, it still routes established sessions, but
# serves new sessions unpinned.
maxStreams: 100000
clusterDomain: cluster.local
logLevel: info

cache:
  # When true, proxies remember which pod has each session, and route most requests without asking a coordinator.
  enabled: true

ha:
  # When true, several replicas share a Valkey. When false, one replica keeps its store in a file.
  enabled: true
  replicas: 2

valkey:
  # The URL of your own Valkey, or Redis 6.2 or later; docs/store.md lists the URL formats. When empty, the chart
  # runs its own Valkey.
  url: ""
  # The name of a Secret with the key `password`, and `sentinel-password` if the Sentinels ask for one.
  passwordSecret: ""
  # The name of a Secret with the key `ca.crt`. A rediss:// URL needs it, since the image has no root certificates.
  caSecret: ""
  # The image of the chart's own Valkey. The cluster must be able to pull it, or no replica becomes ready.
  image:
    repository: docker.io/valkey/valkey
    tag: "8.1"
    pullPolicy: IfNotPresent
  # On OpenShift, which assigns users and groups itself, each 999 here is left out.
  podSecurityContext: { runAsUser: 999, runAsGroup: 999, fsGroup: 999 }
  # If you set limits.memory, Valkey counts as full at half of it, so that it is not killed.
  resources:
    requests: { cpu: 50m, memory: 64Mi }

api:
  # RBAC subjects, such as { kind: Group, name: developers }, who may use the drainkeeper command besides the cluster's
  # admins. They may then port-forward to any pod in this namespace.
  clients: []

networkPolicy:
  enabled: true
  # The NetworkPolicy peers that may read the metrics. When empty, every peer may.
  metricsFrom: []
  # The NetworkPolicy peers that may connect as plain Envoys.
  plainEnvoyFrom:
    - namespaceSelector: {}
      podSelector: { matchLabels: { drainkeeper.io/proxy: "true" } }

istio:
  # When true, drainkeeper configures Istio's proxies if the cluster has Istio, even if Istio is installed later.
  enabled: true
  rootNamespace: istio-system
  # The namespaces whose sidecars and gateways keep sessions on their pods. When empty, all namespaces do.
  # Adding or removing a namespace cuts the long-lived streams through its proxies, once.
  namespaces: []
  # A fresh install configures ambient mode's waypoints. After an upgrade from a version that did not, set this to true.
  # That cuts the long-lived streams through the waypoints, once. Setting it back to false changes nothing.
  ambient: false
  # Where the root certificates are that the proxies' own certificates chain to. Those of both places are trusted.
  roots:
    # Istio's global.trustBundleName.
    configMap: istio-ca-root-cert
    # A volume that has more roots, in PEM, as the file below. For SPIRE, or for a ClusterTrustBundle:
    #   projected: { sources: [{ clusterTrustBundle: { name: "istio.io:istiod-ca:root-cert", path: root-cert.pem } }] }
    volume: {}
    file: root-cert.pem

plainEnvoy:
  # When true, the coordinator serves xDS and ext_proc on port 7071. It does so in plain text, to any caller that
  # networkPolicy.plainEnvoyFrom lets in.
  enabled: false

webhook:
  # The port on which drainkeeper's pods answer the API server and the hooks. A private GKE cluster needs 10250.
  port: 8443
  # When true, an install, an upgrade or a rollback ends only once new pods get every enabled webhook. A Job checks that,
  # with or without --wait. Turn it off to install on a cluster that has no nodes yet.
  wait: true
  # Secrets, such as { name: registry }, that are added to each pod that gets the hook, so that it can pull the image
  # above. Each protected namespace needs its own copy.
  imagePullSecrets: []
  # Pods in these namespaces never get the hook.
  excludedNamespaces: [kube-system]
  # The setting drainkeeper.io/outlast-evictions applies to evictions that these users request, and to those of any user
  # whose name ends in cluster-autoscaler. For example: system:serviceaccount:kube-system:descheduler.
  outlastEvictionsBy: []

# A volume claim for the chart's Valkey, or for the single replica when ha.enabled is false. With it, sessions survive
# even if all of drainkeeper's pods are replaced at once.
persistence:
  enabled: false
  size: 1Gi
  storageClass: ""

monitoring:
  # These add a ServiceMonitor and a PrometheusRule for the Prometheus Operator, with the labels below.
  serviceMonitor: false
  alerts: false
  labels: {}
  # This adds a dashboard in a ConfigMap, which Grafana's sidecar picks up.
  dashboard: false

# The coordinator's resources. Unless you set limits.memory, the limit is 1Gi plus 2Ki for each of maxSessions, or twice
# requests.memory if that is more.
# Near the limit, new sessions are served unpinned. `resources: null` sets no request and no limit.
resources:
  requests: { cpu: 100m, memory: 128Mi }
priorityClassName: ""
nodeSelector: {}
tolerations: []
podAnnotations: {}

# The lifecycle modules. Each is off until you enable it, and has its rights only then. They run in a Deployment of their
# own, to which priorityClassName, nodeSelector, tolerations and podAnnotations apply too.
lifecycle:
  # For that Deployment and the chart's Jobs. When empty, they request 10m and 64Mi, and have any limits written above.
  resources: {}
jobs:
  # Ends a pod's sidecars when its work has ended, in pods and namespaces labelled drainkeeper.io/finish-sidecars.
  enabled: false
  # Whether sidecars are turned into native sidecars: true, false, or auto for Kubernetes 1.33 and later.
  nativeSidecars: auto
startup:
  # Turns on the annotations drainkeeper.io/wait-for and drainkeeper.io/post-start.
  enabled: false
  # Whether a mesh proxy that is a regular container may be turned into a native sidecar: true, false, or auto for
  # Kubernetes 1.33 and later.
  nativeSidecars: auto
nodeGate:
  # When true, a node takes new pods only while the DaemonSets below, each written NAMESPACE/NAME, are ready on it.
  enabled: false
  daemonSets: [istio-system/istio-cni-node]
  # A node is reported in an Event and a metric once it has been gated for this long.
  warnAfter: 5m
restartGuard:
  # Turns on the annotation drainkeeper.io/restart-unless.
  enabled: false
  # When true, the guard stops nothing, and only says in Events what it would stop.
  dryRun: false
  # Named CEL conditions for use in the annotation. A condition named security-denial replaces the built-in one.
  conditions: {}
  #   oom-loop: failures.filter(f, f.reason == 'OOMKilled' && f.age < duration('10m')).size() >= 3
  # Extra phrases that make a container's create or start error match the condition security-denial. Case is ignored.
  denialPhrases: []
