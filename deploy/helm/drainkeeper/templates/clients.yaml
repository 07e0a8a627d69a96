{{- /* These rights let the drainkeeper command reach the API. The user's rights in each namespace decide what it may do there. */}}
{{- with .Values.api.clients }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drainkeeper-client
  labels: {{- include "drainkeeper.labels" $ | nindent 4 }}
rules:
  # The command reads this to find the coordinator's namespace.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [drainkeeper]
    verbs: [get]
  # The command proves who the user is by creating a signing request, in which the API server records its author.
  # This rule does not allow approving or signing one.
  - { apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drainkeeper-client
  labels: {{- include "drainkeeper.labels" $ | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drainkeeper-client }
subjects: {{ toJson . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: drainkeeper-client
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "drainkeeper.labels" $ | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list] }
  - { apiGroups: [""], resources: [pods/portforward], verbs: [get, create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: drainkeeper-client
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "drainkeeper.labels" $ | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: drainkeeper-client }
subjects: {{ toJson . }}
{{- end }}
