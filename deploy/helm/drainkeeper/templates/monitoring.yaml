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
spec: {{- $.Files.Get "files/alerts.yaml" | trim | nindent 2 }}
        {{- if include "drainkeeper.modules" $ }}
        - alert: DrainkeeperModulesDown
          expr: absent(drainkeeper_module_webhooks_reachable == 1)
          for: 5m
          labels: { severity: critical }
          annotations:
            summary: The lifecycle modules have no running pod, or the API server cannot reach them.
            description: Gated nodes stay gated, and new pods miss the modules. `drainkeeper doctor` has the cause.
        {{- end }}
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
