{{- with .Values.monitoring }}
{{- if .serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: drainkeeper
  namespace: {{ $.Release.Namespace }}
  labels: {{ include "drainkeeper.labels" $ | fromYaml | merge (dict) .labels | toJson }}
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: drainkeeper }
  endpoints:
    - port: http-metrics
      # The labels namespace and service name the user's Service, and not the one that is scraped.
      honorLabels: true
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: drainkeeper
  namespace: {{ $.Release.Namespace }}
  labels: {{ include "drainkeeper.labels" $ | fromYaml | merge (dict) .labels | toJson }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: drainkeeper-dashboard
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "drainkeeper.labels" $ | nindent 4 }}
    grafana_dashboard: "1"
data:
  drainkeeper.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
