{{- /* The kubelet expands $(NAME) in an argument, and turns $$ into $. */}}
{{- define "drainkeeper.restartGuard.args" }}
- --restart-guard
- {{ printf "--restart-guard-dry-run=%v" .Values.restartGuard.dryRun | quote }}
{{- range $name, $condition := .Values.restartGuard.conditions }}
- {{ printf "--restart-guard-condition=%s=%v" $name $condition | replace "$" "$$" | toJson }}
{{- end }}
{{- range .Values.restartGuard.denialPhrases }}
- {{ printf "--restart-guard-denial-phrase=%v" . | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}

{{- define "drainkeeper.restartGuard.webhooks" }}
- name: restarts.drainkeeper.io
  admissionReviewVersions: [v1]
  sideEffects: None
  # While drainkeeper is down, pods are made and restarted as they would be without it.
  failurePolicy: Ignore
  timeoutSeconds: 3
  clientConfig:
    service: { name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }}, port: 8443, path: /admit/restarts }
  rules:
    - { apiGroups: [""], apiVersions: [v1], resources: [pods, replicationcontrollers], operations: [CREATE, UPDATE] }
    - apiGroups: [apps, batch]
      apiVersions: [v1]
      resources: [deployments, replicasets, statefulsets, daemonsets, jobs, cronjobs]
      operations: [CREATE, UPDATE]
  namespaceSelector:
    matchExpressions: {{- include "drainkeeper.managedNamespaces" . | nindent 6 }}
  matchConditions:
    - name: condition-is-new-or-changed
      expression: >-
        {{- range list "" ".?spec.?template" ".?spec.?jobTemplate.?spec.?template" }}
        {{- $condition := printf "%s.?metadata.?annotations[?'drainkeeper.io/restart-unless']" . }}
        object{{ $condition }}.hasValue() &&
        (oldObject == null || object{{ $condition }} != oldObject{{ $condition }}) ||
        {{- end }}
        false
{{- end }}

{{- if .Values.restartGuard.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drainkeeper-restart-guard
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
rules:
  # The guard patches a pod with the deadline that fails it, the cause, and its recent failures.
  - { apiGroups: [""], resources: [pods], verbs: [list, watch, patch] }
  # The guard patches an owner with the label and the annotation that record a stop.
  - { apiGroups: [""], resources: [replicationcontrollers], verbs: [get, list, watch, patch] }
  - { apiGroups: [apps], resources: [replicasets, statefulsets, daemonsets], verbs: [get, list, watch, patch] }
  - { apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, patch] }
  # The guard reads these to find the top owner, and to see that a Deployment has a newer ReplicaSet.
  - { apiGroups: [apps], resources: [deployments], verbs: [get] }
  - { apiGroups: [batch], resources: [cronjobs], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drainkeeper-restart-guard
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drainkeeper-restart-guard }
subjects: [{ kind: ServiceAccount, name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }} }]
{{- end }}
