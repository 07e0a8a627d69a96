{{- define "drainkeeper.startup.args" }}
- --startup
{{- if hasKey .Values.startup "nativeSidecars" }}
- {{ printf "--startup-native-sidecars=%v" .Values.startup.nativeSidecars | quote }}
{{- end }}
{{- end }}

{{- define "drainkeeper.startup.webhooks" }}
- name: startup.drainkeeper.io
  admissionReviewVersions: [v1]
  sideEffects: None
  # A pod that misses this webhook starts as it would without drainkeeper, and gets an Event.
  failurePolicy: Ignore
  timeoutSeconds: 3
  reinvocationPolicy: IfNeeded
  clientConfig:
    service: { name: drainkeeper, namespace: {{ .Release.Namespace }}, port: 8443, path: /admit/startup }
  rules:
    - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced }
  matchConditions:
    - name: annotated
      expression: >-
        has(object.metadata.annotations) &&
        ['drainkeeper.io/wait-for', 'drainkeeper.io/post-start'].exists(key, key in object.metadata.annotations)
  {{- with .Values.webhook.excludedNamespaces }}
  namespaceSelector:
    matchExpressions:
      - { key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }} }
  {{- end }}
{{- end }}

{{- if .Values.startup.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drainkeeper-startup
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
rules:
  # The module watches pods to publish an Event when an annotation has no effect.
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drainkeeper-startup
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drainkeeper-startup }
subjects: [{ kind: ServiceAccount, name: drainkeeper, namespace: {{ .Release.Namespace }} }]
{{- end }}
