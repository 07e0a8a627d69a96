# The client in ambient mode. Tests reach its relay from outside the mesh, and the relay calls on through ztunnel.
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: { name: ambient-client }
spec: { selector: { matchLabels: { app: ambient-client } }, mtls: { mode: PERMISSIVE } }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: ambient-client }
---
apiVersion: v1
kind: Pod
metadata:
  name: ambient-client
  labels: { app: ambient-client, istio.io/dataplane-mode: ambient }
spec:
  nodeName: node1
  serviceAccountName: ambient-client
  containers: [{ name: relay, image: "test-app:1", args: [relay] }]
