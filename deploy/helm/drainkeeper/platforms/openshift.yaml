# For OpenShift. It follows the provider's documentation, and has not been run there: see docs/platforms.md.
valkey:
  # OpenShift assigns users and groups itself. The chart finds that out too, unless it is rendered without a cluster.
  podSecurityContext: { runAsUser: null, runAsGroup: null, fsGroup: null }
nodeGate:
  # Where OpenShift Service Mesh 3 runs Istio's CNI.
  daemonSets: [istio-cni/istio-cni-node]
