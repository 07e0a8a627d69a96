{{- define "drainkeeper.startup.args" }}
- --startup
{{- range .Values.webhook.imagePullSecrets }}
- {{ printf "--startup-pull-secret=%s" .name | quote }}
{{- end }}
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
    service: { name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }}, port: 8443, path: /admit/startup }
  rules:
    - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced }
  matchConditions:
    - name: annotated
      expression: >-
        has(object.metadata.annotations) &&
        ['drainkeeper.io/wait-for', 'drainkeeper.io/post-start'].exists(key, key in object.metadata.annotations)
  namespaceSelector:
    matchExpressions: {{- include "drainkeeper.excludedNamespaces" . | nindent 6 }}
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
subjects: [{ kind: ServiceAccount, name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }} }]
{{- end }}
