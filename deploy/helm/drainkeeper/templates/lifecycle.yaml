{{- /* The enabled modules, with commas between them. */}}
{{- define "drainkeeper.modules" }}
{{- $names := list }}
{{- range list "jobs" "startup" "nodeGate" "restartGuard" }}
{{- if (index $.Values .).enabled }}
{{- $names = append $names (kebabcase .) }}
{{- end }}
{{- end }}
{{- join "," $names }}
{{- end }}

{{- /* The modules share nothing with the coordinator: their failure cannot stop routing, and it has none of their rights.
Each module's own template has its flags, its webhooks and its ClusterRole. */}}
{{- with include "drainkeeper.modules" . | splitList "," | compact }}
{{- $templates := list }}
{{- range . }}
{{- $templates = append $templates (camelcase . | untitle) }}
{{- end }}
{{- with $ }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: drainkeeper-lifecycle
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  replicas: {{ if .Values.ha.enabled }}2{{ else }}1{{ end }}
  strategy: { type: RollingUpdate, rollingUpdate: { maxUnavailable: 0, maxSurge: 1 } }
  selector:
    matchLabels: {{- include "drainkeeper.lifecycle" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "drainkeeper.lifecycle" . | nindent 8 }}
        {{- include "drainkeeper.outsideMesh" . | nindent 8 }}
      annotations: {{ include "drainkeeper.podAnnotations" . }}
    spec:
      serviceAccountName: drainkeeper-lifecycle
      {{- include "drainkeeper.placement" . | nindent 6 }}
      {{- include "drainkeeper.spread" (include "drainkeeper.lifecycle" .) | nindent 6 }}
      containers:
        - name: lifecycle
          image: {{ include "drainkeeper.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - lifecycle
            - {{ printf "--hook-image=%s" (include "drainkeeper.image" .) | quote }}
            - --hook-pull-policy={{ .Values.image.pullPolicy }}
            - --webhook-port={{ include "drainkeeper.webhookPort" . }}
            {{- range $templates }}
            {{- include (printf "drainkeeper.%s.args" .) $ | trim | nindent 12 }}
            {{- end }}
          env:
            - { name: RUST_LOG, value: {{ quote .Values.logLevel }} }
          ports:
            - { name: webhook, containerPort: {{ include "drainkeeper.webhookPort" . }} }
            - { name: metrics, containerPort: 9090 }
          {{- include "drainkeeper.probes" . | nindent 10 }}
          resources: {{ include "drainkeeper.lifecycle.resources" . }}
          {{- include "drainkeeper.restricted" . | nindent 10 }}
{{- if .Values.ha.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: drainkeeper-lifecycle
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "drainkeeper.lifecycle" . | nindent 6 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: drainkeeper-lifecycle
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  selector: {{- include "drainkeeper.lifecycle" . | nindent 4 }}
  ports:
    - { name: tls-webhook, port: 8443, targetPort: webhook }
    - { name: http-metrics, port: 9090, targetPort: metrics }
---
# The modules' pods fill in the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: drainkeeper-lifecycle
  {{- include "drainkeeper.webhookMetadata" . | nindent 2 }}
webhooks:
  {{- range $templates }}
  {{- include (printf "drainkeeper.%s.webhooks" .) $ | trim | nindent 2 }}
  {{- end }}
  {{- include "drainkeeper.probeWebhook" (dict "root" . "name" "drainkeeper-lifecycle") | nindent 2 }}
---
apiVersion: v1
kind: Secret
metadata:
  name: drainkeeper-lifecycle-authority
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: drainkeeper-lifecycle
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drainkeeper-lifecycle
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
rules:
  - { apiGroups: [events.k8s.io], resources: [events], verbs: [create] }
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [drainkeeper-lifecycle]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drainkeeper-lifecycle
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drainkeeper-lifecycle }
subjects: [{ kind: ServiceAccount, name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }} }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: drainkeeper-lifecycle
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [services], resourceNames: [drainkeeper-lifecycle], verbs: [get] }
  - { apiGroups: [""], resources: [secrets], resourceNames: [drainkeeper-lifecycle-authority], verbs: [get, update] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [drainkeeper-lifecycle], verbs: [get, update] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: drainkeeper-lifecycle
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: drainkeeper-lifecycle }
subjects: [{ kind: ServiceAccount, name: drainkeeper-lifecycle, namespace: {{ .Release.Namespace }} }]
{{- end }}
{{- end }}
