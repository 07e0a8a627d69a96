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
