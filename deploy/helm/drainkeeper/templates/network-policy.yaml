{{- if .Values.networkPolicy.enabled }}
{{- /* The default port stays open, for the old pods while webhook.port is being changed. */}}
{{- $webhookPorts := list (printf "{ port: %s }" (include "drainkeeper.webhookPort" .)) "{ port: 8443 }" | uniq | join ", " }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: drainkeeper
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "drainkeeper.coordinator" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # These ports are open to all, because any pod may have a hook or a proxy, and no selector can match the API server.
    # Both ports check their callers.
    - ports: [{{ $webhookPorts }}, { port: 7443 }]
    - ports: [{ port: 9090 }]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- if .Values.plainEnvoy.enabled }}
    - ports: [{ port: 7071 }]
      from: {{ toJson .Values.networkPolicy.plainEnvoyFrom }}
    {{- end }}
{{- if include "drainkeeper.modules" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: drainkeeper-lifecycle
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "drainkeeper.lifecycle" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{{ $webhookPorts }}]
    - ports: [{ port: 9090 }]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- if and .Values.ha.enabled (not .Values.valkey.url) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: drainkeeper-valkey
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "drainkeeper.valkey" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ port: 6379 }]
      from:
        - podSelector:
            matchLabels: {{- include "drainkeeper.coordinator" . | nindent 14 }}
{{- end }}
{{- end }}
