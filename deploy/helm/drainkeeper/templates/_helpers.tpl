{{/* Objects have fixed names, since a cluster has only one drainkeeper. */}}

{{- define "drainkeeper.labels" -}}
app.kubernetes.io/name: drainkeeper
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "drainkeeper.coordinator" -}}
app.kubernetes.io/name: drainkeeper
app.kubernetes.io/component: coordinator
{{- end }}

{{- define "drainkeeper.lifecycle" -}}
app.kubernetes.io/name: drainkeeper
app.kubernetes.io/component: lifecycle
{{- end }}

{{- define "drainkeeper.valkey" -}}
app.kubernetes.io/name: drainkeeper
app.kubernetes.io/component: valkey
{{- end }}

{{/* drainkeeper's own pods must work while the mesh does not. */}}
{{- define "drainkeeper.outsideMesh" -}}
sidecar.istio.io/inject: "false"
istio.io/dataplane-mode: none
{{- end }}

{{- define "drainkeeper.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag }}
{{- end }}

{{- define "drainkeeper.placement" -}}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- /* drainkeeper's pods tolerate the node gate's taint even when the gate is off, because the pods that remove the
taint must be able to start when every node has it. */}}
{{- $gate := dict "key" (include "drainkeeper.nodeGate.taint" .) "operator" "Exists" "effect" "NoSchedule" }}
tolerations: {{ append (.Values.tolerations | default list) $gate | toJson }}
{{- end }}

{{- define "drainkeeper.restricted" -}}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- /* A Kubernetes quantity, such as 2.5Gi, in bytes. */}}
{{- define "drainkeeper.bytes" }}
{{- $quantity := . | default 0 | toString }}
{{- $unit := regexFind "[A-Za-z]*$" $quantity }}
{{- $units := dict "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (trimSuffix $unit $quantity | float64) (get $units $unit | default 1) | int64 }}
{{- end }}

{{- /* `helm upgrade --reuse-values` leaves out the values that the previous version lacked, so those have defaults here. */}}
{{- define "drainkeeper.webhookPort" }}{{ .Values.webhook.port | default 8443 | int }}{{ end }}

{{- /* For the lifecycle modules and the chart's Jobs. */}}
{{- define "drainkeeper.lifecycle.resources" }}
{{- $default := dict }}
{{- with .Values.resources }}
{{- $default = merge (dict "requests" (dict "cpu" "10m" "memory" "64Mi")) (pick . "limits") }}
{{- end }}
{{- (.Values.lifecycle).resources | default $default | toJson }}
{{- end }}

{{- /* OpenShift gives each namespace a range of users and groups, and refuses a pod that names another. */}}
{{- define "drainkeeper.isOpenShift" }}{{ if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}{{ end }}

{{- define "drainkeeper.podAnnotations" }}
{{- /* With a ServiceMonitor as well, each pod would be scraped twice. */}}
{{- $scrape := .Values.monitoring.serviceMonitor | ternary (dict) (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9090") }}
{{- merge (dict) (.Values.podAnnotations | default dict) $scrape | toJson }}
{{- end }}

{{- /* Keeps a Deployment's replicas on different nodes and zones. The argument is its selector's labels. */}}
{{- define "drainkeeper.spread" -}}
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels: {{- $ | nindent 8 }}
  {{- end }}
# The zone spread above ignores nodes that have no zone, so this rule keeps the replicas apart on those.
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- . | nindent 14 }}
{{- end }}

{{- define "drainkeeper.probes" -}}
startupProbe:
  httpGet: { path: /readyz, port: metrics }
  periodSeconds: 1
  failureThreshold: 600
readinessProbe:
  httpGet: { path: /readyz, port: metrics }
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: { path: /healthz, port: metrics }
  timeoutSeconds: 5
{{- end }}
