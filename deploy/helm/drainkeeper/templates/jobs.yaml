{{- define "drainkeeper.jobs.args" }}
- --jobs
{{- if hasKey .Values.jobs "nativeSidecars" }}
- {{ printf "--jobs-native-sidecars=%v" .Values.jobs.nativeSidecars | quote }}
{{- end }}
{{- end }}

{{/* Selectors cannot say "or", so one entry is for a labelled pod and one for the other pods of a labelled namespace. */}}
{{- define "drainkeeper.jobs.webhooks" }}
{{- range $labelled := list "pod" "namespace" }}
- name: {{ $labelled }}.jobs.drainkeeper.io
  admissionReviewVersions: [v1]
  sideEffects: None
  # The controller ends the sidecars of a pod that missed this webhook.
  failurePolicy: Ignore
  timeoutSeconds: 3
  reinvocationPolicy: IfNeeded
  clientConfig:
    service: { name: drainkeeper-lifecycle, namespace: {{ $.Release.Namespace }}, port: 8443, path: /admit/jobs }
  rules:
    - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced }
  matchConditions:
    - { name: runs-to-an-end, expression: "has(object.spec.restartPolicy) && object.spec.restartPolicy != 'Always'" }
  objectSelector:
    matchExpressions:
      - { key: drainkeeper.io/finish-sidecars, operator: {{ eq $labelled "pod" | ternary "Exists" "DoesNotExist" }} }
  namespaceSelector:
    matchExpressions:
      {{- if eq $labelled "namespace" }}
      - { key: drainkeeper.io/finish-sidecars, operator: Exists }
      {{- end }}
      {{- include "drainkeeper.excludedNamespaces" $ | nindent 6 }}
{{- end }}
{{- end }}

{{- if .Values.jobs.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drainkeeper-jobs
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [pods, namespaces], verbs: [get, list, watch] }
  # Quit endpoints answer on loopback only. A port-forward over WebSocket needs get, and in newer clusters create too.
  - { apiGroups: [""], resources: [pods/portforward], verbs: [get, create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drainkeeper-jobs
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drainkeeper-jobs }
subjects: [{ kind: ServiceAccount, name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }} }]
{{- end }}
