# The coordinator fills in the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: drainkeeper
  {{- include "drainkeeper.webhookMetadata" . | nindent 2 }}
webhooks:
  - name: pods.drainkeeper.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # While drainkeeper is down, pods are created without the hook and not refused.
    failurePolicy: Ignore
    timeoutSeconds: 3
    # The API server calls this webhook again after Istio has added its proxy.
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: { name: drainkeeper, namespace: {{ .Release.Namespace }}, port: 8443, path: /admit/pods }
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced }
    objectSelector:
      matchExpressions:
        - { key: app.kubernetes.io/name, operator: NotIn, values: [drainkeeper] }
    namespaceSelector:
      matchExpressions: {{- include "drainkeeper.excludedNamespaces" . | nindent 8 }}
  {{- /* The coordinator recognises the listed users by the webhook's path, so a change to the list restarts nothing. */}}
  {{- $listed := .Values.webhook.outlastEvictionsBy | default list }}
  {{- $isListed := printf "request.userInfo.username in %s" (toJson $listed) }}
  {{- $routes := list (dict "name" "evictions" "path" "/admit/evictions" "users" (printf "!(%s)" $isListed)) }}
  {{- if $listed }}
  {{- $routes = append $routes (dict "name" "listed-evictions" "path" "/admit/evictions/listed" "users" $isListed) }}
  {{- end }}
  {{- range $routes }}
  - name: {{ .name }}.drainkeeper.io
    admissionReviewVersions: [v1]
    # This webhook publishes an Event.
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service: { name: drainkeeper, namespace: {{ $.Release.Namespace }}, port: 8443, path: {{ .path }} }
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE], scope: Namespaced }
    matchConditions:
      - name: names-a-grace-period
        expression: has(object.deleteOptions) && has(object.deleteOptions.gracePeriodSeconds)
      {{- if $listed }}
      - name: users
        expression: {{ quote .users }}
      {{- end }}
    namespaceSelector:
      matchExpressions: {{- include "drainkeeper.excludedNamespaces" $ | nindent 8 }}
  {{- end }}
  {{- include "drainkeeper.probeWebhook" (dict "root" . "name" "drainkeeper") | nindent 2 }}

{{- define "drainkeeper.webhookMetadata" -}}
labels: {{- include "drainkeeper.labels" . | nindent 2 }}
annotations:
  # AKS would add terms to each namespaceSelector, with which the next upgrade conflicts.
  admissions.enforcer/disabled: "true"
{{- end }}

{{- /* AKS's own namespaces, which it would have excluded. */}}
{{- define "drainkeeper.managedNamespaces" -}}
- { key: kubernetes.azure.com/managedby, operator: NotIn, values: [aks] }
{{- end }}

{{- define "drainkeeper.excludedNamespaces" -}}
{{ include "drainkeeper.managedNamespaces" . }}
{{- with .Values.webhook.excludedNamespaces }}
- { key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }} }
{{- end }}
{{- end }}

{{- /* It matches only a dry run of drainkeeper's own, whose answer shows that the API server reaches the Service.
Arguments: root and name. */}}
{{- define "drainkeeper.probeWebhook" -}}
- name: probe.drainkeeper.io
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 3
  clientConfig:
    service: { name: {{ .name }}, namespace: {{ .root.Release.Namespace }}, port: 8443, path: /admit/probe }
  rules:
    - { apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE], scope: Namespaced }
  namespaceSelector:
    matchLabels: { kubernetes.io/metadata.name: {{ quote .root.Release.Namespace }} }
  objectSelector:
    matchLabels: { drainkeeper.io/probe: {{ .name }} }
{{- end }}
