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
