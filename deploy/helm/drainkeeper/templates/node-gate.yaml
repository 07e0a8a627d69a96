{{- define "drainkeeper.nodeGate.taint" }}startup-taint.cluster-autoscaler.kubernetes.io/drainkeeper{{ end }}

{{- /* A JSON list of NAMESPACE/NAME, from a list or from text with commas. */}}
{{- define "drainkeeper.nodeGate.daemonSets" }}
{{- $sets := list }}
{{- range join "," .Values.nodeGate.daemonSets | lower | nospace | splitList "," | compact }}
{{- if not (regexMatch "^[a-z0-9][a-z0-9-]*/[a-z0-9][a-z0-9.-]*$" .) }}
{{- fail (printf "nodeGate.daemonSets: %q is not NAMESPACE/NAME; write one such as istio-system/istio-cni-node" .) }}
{{- end }}
{{- $sets = append $sets . }}
{{- end }}
{{- toJson $sets }}
{{- end }}

{{- define "drainkeeper.nodeGate.args" }}
- --node-gate
- {{ printf "--node-gate-warn-after=%v" .Values.nodeGate.warnAfter | quote }}
{{- range include "drainkeeper.nodeGate.daemonSets" . | fromJsonArray }}
- --node-gate-daemon-set={{ . }}
{{- end }}
{{- end }}

{{- define "drainkeeper.nodeGate.webhooks" }}
- name: nodes.drainkeeper.io
  admissionReviewVersions: [v1]
  sideEffects: None
  # Nodes must be able to register while drainkeeper is down, or drainkeeper might have no node to restart on.
  failurePolicy: Ignore
  timeoutSeconds: 3
  reinvocationPolicy: IfNeeded
  clientConfig:
    service: { name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }}, port: 8443, path: /admit/nodes }
  rules:
    - { apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [CREATE, UPDATE], scope: Cluster }
  matchConditions:
    - name: new-or-relabelled-or-untainted
      expression: >-
        oldObject == null ||
        !oldObject.spec.?taints.orValue([]).exists(t, t.key == '{{ include "drainkeeper.nodeGate.taint" . }}') && (
          object.metadata.?labels.orValue({}) != oldObject.metadata.?labels.orValue({}) ||
          oldObject.spec.?taints.orValue([]).exists(t, !(t in object.spec.?taints.orValue([]))))
{{- end }}

{{- if .Values.nodeGate.enabled }}
{{- $names := list }}
{{- range include "drainkeeper.nodeGate.daemonSets" . | fromJsonArray }}
{{- $names = append $names (base .) }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drainkeeper-node-gate
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch] }
  {{- with $names }}
  - { apiGroups: [apps], resources: [daemonsets], resourceNames: {{ uniq . | toJson }}, verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drainkeeper-node-gate
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drainkeeper-node-gate }
subjects: [{ kind: ServiceAccount, name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }} }]
{{- end }}
