# One application and its caller. mesh.rs makes this once for each row.
apiVersion: v1
kind: Namespace
metadata: { name: $NAMESPACE, labels: { $MODE } }
---
apiVersion: v1
kind: Service
metadata:
  name: chat
  namespace: $NAMESPACE
  labels: { $LABELS }
  annotations: { drainkeeper.io/session: "header:x-session-id" }
spec: { selector: { app: chat }, ports: [{ name: http, port: 80, targetPort: 8080 }] }
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: { name: chat, namespace: $NAMESPACE }
spec: { host: chat, trafficPolicy: { loadBalancer: { consistentHash: { httpHeaderName: x-session-id } } } }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: chat, namespace: $NAMESPACE }
spec:
  replicas: 2
  selector: { matchLabels: { app: chat } }
  template:
    metadata: { labels: { app: chat } }
    spec: { containers: [{ name: app, image: "test-app:1", args: [serve] }] }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: caller, namespace: $NAMESPACE }
spec:
  selector: { matchLabels: { app: caller } }
  template:
    metadata: { labels: { app: caller }, annotations: { traffic.sidecar.istio.io/excludeInboundPorts: "7000" } }
    spec: { containers: [{ name: relay, image: "test-app:1", args: [relay] }] }
---
# In ambient mode, this lets the benchmark reach the relay from outside the mesh.
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: { name: caller, namespace: $NAMESPACE }
spec: { selector: { matchLabels: { app: caller } }, mtls: { mode: PERMISSIVE } }
---
# Through Istio 1.30, a waypoint hashes only on a route.
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: { name: chat, namespace: $NAMESPACE }
spec: { hosts: [chat], http: [{ route: [{ destination: { host: chat } }] }] }
