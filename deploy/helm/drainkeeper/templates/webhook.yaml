# The coordinator fills in the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: drainkeeper
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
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
    {{- with .Values.webhook.excludedNamespaces }}
    namespaceSelector:
      matchExpressions:
        - { key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }} }
    {{- end }}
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
    {{- with $.Values.webhook.excludedNamespaces }}
    namespaceSelector:
      matchExpressions:
        - { key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }} }
    {{- end }}
  {{- end }}
  {{- range $module := list "jobs" "startup" "nodeGate" "restartGuard" }}
  {{- if (index $.Values $module).enabled }}
  {{- include (printf "drainkeeper.%s.webhooks" $module) $ | trim | nindent 2 }}
  {{- end }}
  {{- end }}
