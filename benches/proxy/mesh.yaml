# One application and its caller. mesh.rs makes this twice, with and without the label.
apiVersion: v1
kind: Namespace
metadata: { name: $NAMESPACE, labels: { istio-injection: enabled } }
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
